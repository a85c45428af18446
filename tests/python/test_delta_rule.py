"""`sb.gated_delta_rule`."""

import itertools

import pytest
import torch
from delta_support import delta_inputs, in_float64, offsets_of
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOATS, KINDS, SEEDS, assert_bits, gradients_of, layouts, same, to, values

import samebits as sb
from samebits import reference

FP32 = torch.float32
SIZES = st.sampled_from([8, 16, 40, 64, 128])


def rule(*inputs, **options):
    return sb.gated_delta_rule(*inputs, normalize=True, **options)


def error(found, exact):
    return ((found.cpu().double() - exact).norm() / exact.norm()).item()


def assert_equal_the_reference(device, inputs, state, gates, seed=0, **options):
    def function(*given):
        own = {"gates": given[-2:] if gates else None, "state": given[5] if has_state else None}
        return sb.gated_delta_rule(*given[:5], **own, **options)

    has_state = state is not None
    everything = to(device, *inputs, *([state[None]] if has_state else []), *gates or ())
    wanted = reference.gated_delta_rule(*inputs, state=state, gates=gates, **options)
    result, final = function(*everything)
    assert_bits(result, wanted[0])
    assert_bits(final[0], wanted[1])

    upstream = [values(x.shape, x.dtype, seed=seed) for x in (result, final)]
    expected = reference.gated_delta_rule_backward(
        upstream[0], *inputs, state=state, of_final=upstream[1][0], gates=gates, **options
    )
    expected[5:6] = [expected[5][None]] if has_state else []
    for found, one in zip(gradients_of(function, everything, upstream), expected, strict=True):
        assert torch.equal(reference.bits(found.cpu()), reference.bits(one))


@settings(max_examples=25)
@given(
    tokens=st.integers(0, 35),
    heads=st.sampled_from([(1, 1), (1, 2), (2, 6), (1, 9)]),
    sizes=st.tuples(SIZES, SIZES),
    dtype=st.sampled_from(FLOATS),
    kind=KINDS,
    has_state=st.booleans(),
    has_gates=st.booleans(),
    options=st.fixed_dictionaries(
        {"normalize": st.booleans(), "scale": st.sampled_from([None, 1.0, -0.3])}
    ),
    seed=SEEDS,
)
def test_rule_and_its_gradients_equal_the_reference(
    device, tokens, heads, sizes, dtype, kind, has_state, has_gates, options, seed
):
    inputs = delta_inputs(tokens, heads, sizes, dtype, kind, seed)
    state = values((heads[1], *sizes), FP32, seed=seed) if has_state else None
    gates = values((2, heads[1]), dtype, seed=seed).unbind() if has_gates else None
    assert_equal_the_reference(device, inputs, state, gates, seed, **options)


def test_gradients_past_an_anchor_equal_the_reference(target):
    inputs = delta_inputs(270, sizes=(8, 8))
    assert_equal_the_reference(target, inputs, None, None, normalize=True)


def test_sequence_that_is_cut_anywhere_has_the_bits_of_the_whole(device):
    inputs = to(device, *delta_inputs(40, (2, 4), (128, 128)))
    whole, final = rule(*inputs)
    for cut in range(41):
        first, state = rule(*(x[:cut] for x in inputs))
        second, state = rule(*(x[cut:] for x in inputs), state=state)
        assert same(torch.cat([first, second]), whole)
        assert same(state, final)
    state = None
    for token in range(40):
        result, state = rule(*(x[token : token + 1] for x in inputs), state=state)
        assert same(result[0], whole[token])


def everything_of(inputs, state, upstream, **options):
    """The two results, and the gradients."""

    def function(*given):
        return rule(*given[:5], state=given[5], **options)

    return *function(*inputs, state), *gradients_of(function, [*inputs, state], upstream)


def test_sequence_is_the_same_alone_packed_and_padded(device):
    lengths = [17, 0, 300, 1, 0, 530, 16]
    offsets, count = offsets_of(lengths, device, 3), sum(lengths) + 5
    inputs = to(device, *delta_inputs(count))
    state, of_final = (values((7, 2, 16, 40), FP32, seed=seed).to(device) for seed in (1, 2))
    gradient = values((count, 2, 40), torch.bfloat16, seed=3).to(device)
    packed = everything_of(inputs, state, [gradient, of_final], cu_seqlens=offsets)

    draw = torch.Generator().manual_seed(0)
    mask = torch.stack([torch.randperm(540, generator=draw) < n for n in lengths]).to(device)

    def padded(x):
        rows = x.new_full((7, 540, *x.shape[1:]), torch.nan)
        rows[mask] = x[3:-2]
        return rows

    masked = everything_of(
        list(map(padded, inputs)), state, [padded(gradient), of_final], mask=mask
    )
    for i, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        own, row = slice(start, end), slice(i, i + 1)
        alone = everything_of([x[own] for x in inputs], state[row], [gradient[own], of_final[row]])
        for index, one in enumerate(alone):
            is_state = index in (1, 7)
            assert same(packed[index][row if is_state else own], one)
            assert same(masked[index][row] if is_state else masked[index][i, mask[i]], one)
    assert same(packed[1][1], state[1])
    for index in 0, *range(2, 7):
        assert not masked[index][~mask].any()
        assert not torch.cat([packed[index][:3], packed[index][-2:]]).any()


@pytest.mark.parametrize("sizes", [(128, 128), (40, 72)])
@pytest.mark.parametrize("lengths", [[270, *range(19)], [3, 1, 0, 2] * 5], ids=["long", "short"])
def test_batch_that_fills_a_gpu_has_the_bits_of_each_sequence_on_the_cpu(device, sizes, lengths):
    inputs, offsets = delta_inputs(sum(lengths), (2, 8), sizes), offsets_of(lengths)
    state, of_final = (values((20, 8, *sizes), FP32, seed=seed) for seed in (1, 2))
    gradient = values(inputs[2].shape, torch.bfloat16, seed=3)
    *given, own_state, own_offsets = to(device, *inputs, state, offsets)
    packed = everything_of(given, own_state, to(device, gradient, of_final), cu_seqlens=own_offsets)
    for i, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        own, row = slice(start, end), slice(i, i + 1)
        alone = everything_of([x[own] for x in inputs], state[row], [gradient[own], of_final[row]])
        for index, one in enumerate(alone):
            assert same(packed[index][row if index in (1, 7) else own], one)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("lengths", [[1, 1, 0, 1, 1], [5, 1, 0, 70, 2], [1, 0, 2] * 100])
def test_pool_is_updated_in_place_and_only_at_the_slots(device, lengths, is_transposed):
    count = len(lengths)
    inputs, offsets = to(device, *delta_inputs(sum(lengths))), offsets_of(lengths, device)
    before = values((count + 3, 2, 16, 40), FP32, seed=1).to(device)
    slots = torch.arange(count, device=device).flip(0) + 2
    slots[1] = -1
    past = torch.arange(count, device=device) % 3
    before[slots[0]] = torch.nan
    pool = before.mT.contiguous().mT if is_transposed else before.clone()
    result, returned = rule(*inputs, state=pool, cu_seqlens=offsets, slots=slots, past=past)

    starts = before[slots].where(((slots >= 0) & (past > 0))[:, None, None, None], 0.0)
    expected, finals = rule(*inputs, state=starts, cu_seqlens=offsets)
    is_kept = (slots >= 0) & (offsets.diff() > 0)
    before[slots[is_kept]] = finals[is_kept]
    assert returned is pool
    assert same(result, expected)
    assert same(pool, before)


@pytest.mark.gpu
def test_graph_follows_the_lengths_and_the_slots():
    inputs = to("cuda", *delta_inputs(24))
    pool, expected = (torch.zeros(5, 2, 16, 40, device=device) for device in ("cuda", "cpu"))
    offsets, slots = offsets_of([0, 0, 0], "cuda"), torch.arange(3, device="cuda")
    rule(*inputs, state=pool, cu_seqlens=offsets, slots=slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result, _ = rule(*inputs, state=pool, cu_seqlens=offsets, slots=slots)
    for lengths, chosen in ([20, 1, 3], [4, 0, 2]), ([1, 1, 0], [2, 4, 4]):
        given = {"cu_seqlens": offsets_of(lengths), "slots": torch.tensor(chosen)}
        offsets.copy_(given["cu_seqlens"])
        slots.copy_(given["slots"])
        graph.replay()
        assert same(result, rule(*to("cpu", *inputs), state=expected, **given)[0])
        assert same(pool, expected)


def test_layout_of_an_input_changes_nothing(device):
    inputs = to(device, *delta_inputs(9), values((1, 2, 16, 40), FP32))
    expected = rule(*inputs[:5], state=inputs[5])
    for *others, state in zip(*map(layouts, inputs), strict=True):
        assert all(map(same, rule(*others, state=state), expected))


def test_results_and_gradients_are_close_to_float64(device):
    """One head forgets at once, which leaves its decay a gradient that drift would drown."""
    inputs = *delta_inputs(600, (2, 4), (32, 24), FP32), values((1, 4, 32, 24), FP32)
    inputs = *inputs, torch.tensor([-6.0, -2.0, 0.0, 1.5]), values((4,), FP32, seed=1)
    upstream = [values(x.shape, FP32, seed=9) for x in (inputs[2], inputs[5])]

    def ours(*given):
        return rule(*given[:5], state=given[5], gates=given[6:])

    def exact(*given):
        result, state = in_float64(*given[:5], given[5][0], *given[6:])
        return result, state[None]

    given, wide = to(device, *inputs), [x.double() for x in inputs]
    for found, expected in zip(ours(*given), exact(*wide), strict=True):
        assert error(found, expected) < 1e-6
    pairs = zip(
        gradients_of(ours, given, upstream), gradients_of(exact, wide, upstream), strict=True
    )
    *of_tokens, of_a_log, of_dt_bias = pairs
    assert all(error(*pair) < 2e-5 for pair in of_tokens)
    for found, expected in of_a_log, of_dt_bias:
        assert torch.allclose(found.cpu().double(), expected, 2e-2, 0)


def test_long_sequence_is_as_close_to_float64_as_transformers_own(device):
    """Its heads remember for a token, for ten, and for ever. In fp32 the last one shows that a
    recurrence rounds at every token, where transformers' chunked form rounds at every 64th."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    q, k, v, decay, beta = delta_inputs(32768, (3, 3), (64, 8))
    gates = decay.float() * torch.tensor([10.0, 1.0, 1e-4]), beta.float()
    exact = in_float64(q, k, v, *gates, torch.zeros(3, 64, 8))[0]
    for dtype, limits in (torch.bfloat16, [1.0001] * 3), (FP32, [1, 1, 1.6]):
        inputs = [x[None] for x in (q.to(dtype), k.to(dtype), v.to(dtype), *gates)]
        theirs = torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0][0]
        ours = rule(*to(device, *inputs))[0][0]
        for head, limit in enumerate(limits):
            found, allowed = (error(x[:, head], exact[:, head]) for x in (ours, theirs))
            assert found <= limit * allowed


def test_compiled_rule_has_the_same_bits_at_any_size(device):
    def function(*inputs):
        return rule(*inputs[:5], mask=inputs[5])

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for batch, tokens in (3, 5), (4, 7):
        inputs = [x.unflatten(0, (batch, tokens)).to(device) for x in delta_inputs(batch * tokens)]
        inputs.append(inputs[4][..., 0] > 0.3)
        assert all(map(same, compiled(*inputs), function(*inputs)))


STATES = torch.zeros(2, 2, 16, 40)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": torch.ones(6, 1, 8)}, "have shapes .*; expected .batch, tokens, key heads, K"),
        ({"v": torch.ones(6, 2, 40)}, "v is fp32"),
        (
            {"v": torch.ones(6, 2, 136).bfloat16()},
            "head sizes are 16 and 136; expected at most 128",
        ),
        ({"v": torch.ones(6, 2, 12).bfloat16()}, "v has vectors of 12; expected .* multiple of 8"),
        (dict.fromkeys("qk", torch.ones(6, 3, 16).bfloat16()), "a whole number of heads"),
        ({"state": STATES[:1].bfloat16()}, "state is bf16"),
        ({"state": STATES}, "state has shape .2, 2, 16, 40.; expected .1, 2, 16, 40."),
        (
            {"cu_seqlens": torch.tensor([0, 4, 3])},
            "offset 2 of the sequences is 3; expected 4 to 6",
        ),
        ({"cu_seqlens": torch.tensor([0, 7])}, "is 7; expected 0 to 6"),
        ({"cu_seqlens": torch.tensor([0])}, "there are 0 sequences and 6 tokens"),
        ({"cu_seqlens": torch.tensor([0.0, 6.0])}, "cu_seqlens is"),
        ({"mask": torch.ones(5)}, "mask has shape .5.; expected .6."),
        ({"slots": torch.tensor([0])}, "pass that as state"),
        ({"past": torch.tensor([0])}, "give slots too"),
        ({"state": STATES, "slots": torch.tensor([2])}, "slots has 2, but there are 2 states"),
        (
            {"state": STATES, "slots": torch.tensor([1, 1]), "cu_seqlens": torch.tensor([0, 2, 6])},
            "slots has 1 twice",
        ),
        (
            {"state": STATES.clone().requires_grad_(), "slots": torch.tensor([1])},
            "a pool is updated in place and has no gradient",
        ),
        ({"gates": (torch.ones(3), torch.ones(2))}, "a_log has shape .3.; expected .2."),
        ({"scale": float("inf")}, "must be finite"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, message):
    arguments = dict(zip(["q", "k", "v", "decay", "beta"], delta_inputs(6), strict=True))
    with pytest.raises(RuntimeError, match=f"gated_delta_rule: .*{message}"):
        sb.gated_delta_rule(**arguments | changes)
