"""`sb.nn.Experts`, and the steps that it is made of."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import error
from hypothesis import given
from hypothesis import strategies as st
from ranks import THREADS, arrange
from support import FLOATS, HALVES, KINDS, SEEDS, assert_bits, gradients_of, same, to, values

import samebits as sb
from samebits import reference
from samebits.ops._grouped import ExpertRows

COUNT, WIDTH, FEATURES = 16, 40, 24


def layer_of(group=None, device="cpu", dtype=torch.bfloat16, **options):
    layer = sb.nn.Experts(COUNT, WIDTH, FEATURES, group, device, dtype, **{"shards": 8} | options)
    shapes = {"gate_up_proj": (COUNT, 2 * FEATURES, WIDTH), "down_proj": (COUNT, WIDTH, FEATURES)}
    layer.load_state_dict({name: values(shape, dtype) / 4 for name, shape in shapes.items()})
    return layer


def inputs(tokens, dtype=torch.bfloat16, seed=0):
    weights, experts = sb.route(values((tokens, COUNT), torch.float32, seed=seed + 1), 5)
    return values((tokens, WIDTH), dtype, seed=seed), experts, weights


def random_choices(tokens, k, count, seed):
    """With repeats, and some of no expert."""
    return torch.randint(-1, count + 1, (tokens, k), generator=torch.Generator().manual_seed(seed))


@given(
    tokens=st.sampled_from([0, 1, 7, 257, 700, 20_000]),
    k=st.sampled_from([1, 3, 8]),
    count=st.sampled_from([1, 5, 128, 300, 1024]),
    first=st.sampled_from([0, 2]),
    seed=SEEDS,
)
def test_rows_are_sorted_by_expert_and_then_by_token(device, tokens, k, count, first, seed):
    choices = random_choices(tokens, k, first + count, seed)
    rows = ExpertRows.of(choices.to(device), range(first, first + count))
    own = (choices - first).flatten()
    is_kept = (own >= 0) & (own < count)
    order = own.where(is_kept, count).argsort(stable=True)
    assert rows.offsets.tolist() == [0, *own[is_kept].bincount(minlength=count).cumsum(0).tolist()]
    assert torch.equal(rows.tokens.cpu().long(), (order // k).where(is_kept[order], -1))
    assert torch.equal(rows.places.cpu().long().flatten(), order.argsort().where(is_kept, -1))


@given(
    tokens=st.integers(0, 4),
    k=st.sampled_from([1, 2, 8, 13, 32]),
    width=st.sampled_from([0, 1, 24, 263, 2056]),
    shards=st.sampled_from([1, 2, 3, 6, 8, 12, 64]),
    dtype=st.sampled_from(FLOATS),
    kind=KINDS,
    seed=SEEDS,
)
def test_combine_and_its_gradients_equal_the_reference(
    device, tokens, k, width, shards, dtype, kind, seed
):
    choices = random_choices(tokens, k, 192, seed)
    rows = ExpertRows.of(choices.to(device), range(192))
    places = rows.places.cpu().long()
    results, upstream = (values((n, width), dtype, kind, seed + n) for n in (tokens * k, tokens))
    weights = values((tokens, k), torch.float32, seed=seed)
    found = rows.combine(*to(device, results, weights), shards)
    assert_bits(found, reference.combine(results[places], choices, weights, 192, shards))

    given = to(device, results, weights)
    of_rows, of_weights = gradients_of(lambda *x: rows.combine(*x, shards), given, upstream)
    wanted = reference.combine_backward(upstream, results[places], weights)
    assert_bits(of_rows.cpu()[places[places >= 0]], wanted[0][places >= 0])
    assert not of_rows[rows.tokens < 0].any()
    assert_bits(of_weights, wanted[1].where(places >= 0, 0))


@pytest.mark.parametrize("dtype", HALVES)
def test_fused_gate_is_silu_mul_for_every_value(device, dtype):
    gates = torch.arange(1 << 16).to(torch.int16).view(dtype)
    x = F.pad(gates[:, None], (0, 7)).index_fill_(1, torch.tensor(1), 1)
    weight = torch.eye(8, dtype=dtype)[[0] * 8 + [1] * 8][None]
    rows = ExpertRows.of(torch.zeros(len(x), 1, dtype=torch.int64, device=device), range(1))
    x, weight = to(device, x, weight)
    assert same(rows.first_product(x, weight, gates=True), sb.silu_mul(sb.linear(x, weight[0])))


@pytest.mark.parametrize("dtype", FLOATS)
def test_layer_equals_the_reference_with_and_without_a_gradient(device, dtype):
    layer, (x, experts, weights) = layer_of(None, device, dtype), inputs(37, dtype)
    experts[0], experts[1, 2], experts[2] = 3, -1, COUNT
    whole = (parameter.detach().cpu() for parameter in layer.parameters())
    wanted = reference.experts(x, experts, weights, *whole, shards=8)
    for records in False, True:
        with torch.set_grad_enabled(records):
            for rows in slice(None), slice(5, 6), slice(0):
                given = to(device, x[rows], experts[rows], weights[rows])
                assert_bits(layer(*given).detach(), wanted[rows])


def all_gradients(layer, x, experts, weights, upstream, **options):
    x, weights = (t.detach().requires_grad_() for t in (x, weights))
    result = layer(x, experts, weights, **options)
    return result.detach(), *torch.autograd.grad(
        result, [x, weights, *layer.parameters()], upstream
    )


def test_gradients_are_close_to_float64_and_have_the_cpus_bits(device):
    (x, experts, weights), upstream = inputs(150), values((150, WIDTH), torch.bfloat16, seed=9)

    def exact(x, weights, gate_up, down):
        gate, up = torch.einsum("th,tkfh->tkf", x, gate_up[experts]).chunk(2, -1)
        return torch.einsum("tk,tkf,tkhf->th", weights, F.silu(gate) * up, down[experts])

    wide = [t.double() for t in (x, weights, *layer_of().parameters())]
    _, *found = all_gradients(layer_of(None, device), *to(device, x, experts, weights, upstream))
    assert all(
        error(a.cpu(), b) < 6e-3
        for a, b in zip(found, gradients_of(exact, wide, upstream), strict=True)
    )
    assert all(map(same, found, all_gradients(layer_of(), x, experts, weights, upstream)[1:]))


def divided_layer_is_the_whole(g):
    given = *inputs(29), values((29, WIDTH), torch.bfloat16, seed=9)
    result, of_x, of_weights, *of_parameters = all_gradients(layer_of(), *given)
    # One rank has no tokens of its own.
    ends = [0, 11, 11, 12, 29]
    own = slice(ends[g.rank], ends[g.rank + 1])
    for rows, is_own, options in (
        (slice(None), False, {}),
        (own, True, {}),
        (own, True, {"max_tokens": 20}),
    ):
        layer = layer_of(g, g.device, sequence_parallel=is_own)
        mine = to(g.device, *(t[rows] for t in given))
        found = all_gradients(layer, *mine, **options)
        with torch.no_grad():
            assert same(layer(*mine[:3], **options), result[rows])
        assert same(found[0], result[rows])
        torch.testing.assert_close(found[1].cpu(), of_x[rows], atol=0.05, rtol=0.02)
        assert same(found[2], of_weights[rows])
        assert all(map(same, found[3:], map(layer.local_slice, of_parameters)))


def test_ranks_give_the_bits_of_one_with_the_same_tokens_or_their_own(ranks):
    ranks.run(divided_layer_is_the_whole)


@pytest.mark.parametrize("name", THREADS)
def test_layer_compiles_with_its_router_and_backward(name):
    x, logits = values((9, WIDTH), torch.bfloat16), values((9, COUNT), torch.float32)

    def body(g):
        layer = layer_of(g, g.device, sequence_parallel=True)

        def routed(x, logits):
            weights, experts = sb.route(logits, 3)
            return layer(x, experts, weights, max_tokens=12)

        given = to(g.device, x, logits)
        both = routed, torch.compile(routed, fullgraph=True, backend="aot_eager")
        assert all(map(same, *(gradients_of(function, given, x) for function in both)))

    arrange(name, 2).run(body)


@pytest.mark.gpu
@torch.no_grad()
def test_graph_follows_the_routing():
    layer, graph = layer_of(None, "cuda"), torch.cuda.CUDAGraph()
    held = to("cuda", *inputs(600))
    layer(*held)
    with torch.cuda.graph(graph):
        result = layer(*held)
    x, experts, weights = inputs(600, seed=5)
    for now in experts, torch.full_like(experts, 7), torch.full_like(experts, -1):
        for place, new in zip(held, (x, now, weights), strict=True):
            place.copy_(new)
        graph.replay()
        assert same(result, layer_of()(x, now, weights))


def test_masters_follow_autocast():
    x, experts, weights = inputs(9)
    with torch.autocast("cpu", torch.bfloat16):
        found = layer_of().float()(x.float()[None], experts[None], weights[None])
    assert same(found[0].detach(), layer_of()(x, experts, weights).detach())


def test_ranks_with_one_seed_draw_parts_of_one_layer():
    class Rank:
        rank, world_size, device = 1, 2, "cpu"

    def drawn(group):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return sb.nn.Experts(4, 8, 8, group, shards=2)

    assert all(
        same(a[2:], b)
        for a, b in zip(drawn(None).parameters(), drawn(Rank).parameters(), strict=True)
    )


def test_bad_argument_is_refused():
    layer, (x, experts, weights) = layer_of(), inputs(3)
    for call, words in [
        (lambda: layer(x, weights, experts), "x, experts and weights, in that order"),
        (lambda: layer(x[:2], experts, weights), r"expected \[\.\.\., 40\], \[\.\.\., k\]"),
        (lambda: layer(x, experts, weights.bfloat16()), "cast_forward_inputs=False"),
        (lambda: layer(x.half(), experts, weights), "weight is bf16; expected fp16"),
        (lambda: layer_of(shards=3), r"shards=3 does not cut 16 experts.*\[1, 2, 4, 8, 16\]"),
        (lambda: sb.launch(lambda g: layer_of(g, shards=None), 2), "with a group, give shards"),
        (lambda: sb.launch(lambda g: layer_of(g, shards=2), 4), "cannot be dealt evenly"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()

    def with_too_many(g):
        layer_of(g, sequence_parallel=True)(x, experts, weights, max_tokens=2)

    with pytest.raises(RuntimeError, match="3 tokens, but max_tokens=2"):
        sb.launch(with_too_many, 2)
