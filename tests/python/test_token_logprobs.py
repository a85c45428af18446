from functools import partial

import pytest
import torch
from attention_support import error
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOATS, KINDS, SEEDS, assert_bits, gradients_of, same, to, values
from torch.utils._python_dispatch import TorchDispatchMode

import samebits as sb
from samebits import reference
from samebits.ops import _logprobs

OPS = torch.ops.samebits


def head(rows, vocabulary, width=64, dtype=torch.bfloat16, seed=0):
    """Hidden states, a weight and tokens."""
    tokens = torch.randint(vocabulary, (rows,), generator=torch.Generator().manual_seed(seed))
    weight = values((vocabulary, width), dtype, seed=seed + 1) / 4
    return values((rows, width), dtype, seed=seed), weight, tokens


@settings(max_examples=25)
@given(
    width=st.one_of(st.integers(1, 300), st.sampled_from([2049, 49152, 151936])),
    dtype=st.sampled_from(FLOATS),
    temperature=st.sampled_from([0.0, 0.7, 1.0, 3.0]),
    results=st.integers(1, 2),
    kind=KINDS,
    seed=SEEDS,
)
def test_scores_and_their_gradient_equal_the_reference(
    target, width, dtype, temperature, results, kind, seed
):
    logits, tokens = values((3, width), dtype, kind, seed), torch.tensor([seed % width, -100, 0])
    logits[0, 1::3] = -torch.inf
    upstream = values((results, 3), torch.float32, seed=seed)

    def scores(x):
        return OPS.logprobs(x, tokens.to(target), None, temperature, results == 2)[:results]

    for pair in zip(
        scores(logits.to(target)), reference.logprobs(logits, tokens, temperature), strict=False
    ):
        assert_bits(*pair)
    wanted = reference.logprobs_backward(upstream, logits, tokens, temperature).to(dtype)
    assert_bits(*gradients_of(scores, to(target, logits), upstream), wanted)


@pytest.mark.parametrize("head_dtype", [None, torch.float32], ids=str)
def test_logprobs_have_the_samplers_bits(device, head_dtype):
    hidden, weight, rows = to(device, *head(1100, 1000))
    logits = sb.linear(hidden, weight, out_dtype=head_dtype)
    each = torch.tensor([0.0, 0.7, 1.0, 1.3], device=device).repeat(275)
    for temperature in 0.7, each:
        tokens, wanted = sb.sample(logits, rows, rows, temperature=temperature, top_p=0.9)
        options = {"temperature": temperature, "head_dtype": head_dtype}
        assert same(sb.token_logprobs(hidden, weight, tokens, **options), wanted)
    drawn, of_capped = sb.sample(sb.softcap(logits, 2), rows, rows)
    assert same(
        sb.token_logprobs(hidden, weight, drawn, head_dtype=head_dtype, softcap=2), of_capped
    )
    batch = hidden.view(275, 4, -1), weight, tokens.view(275, 4).int()
    got = sb.token_logprobs(*batch, temperature=each[:4], head_dtype=head_dtype)
    assert same(got, wanted.view(275, 4))


@pytest.mark.parametrize(
    ("rows", "vocabulary", "dtype", "head_dtype", "softcap"),
    [
        (5, 16400, torch.bfloat16, None, None),
        (8200, 8, torch.float16, torch.float32, None),
        (7, 33, torch.float32, None, None),
        (7, 33, torch.bfloat16, None, 1.5),
        (7, 33, torch.bfloat16, torch.float32, 1.5),
    ],
    ids=str,
)
def test_gradients_equal_the_reference(device, rows, vocabulary, dtype, head_dtype, softcap):
    hidden, weight, tokens = head(rows, vocabulary, 16, dtype)
    tokens[1], upstream = -100, values((2, rows), torch.float32)
    options = {"temperature": 0.7, "head_dtype": head_dtype, "softcap": softcap}
    scores = partial(sb.token_logprobs, tokens=tokens.to(device), return_entropy=True, **options)
    wanted = reference.token_logprobs_backward(upstream, hidden, weight, tokens, **options)
    hidden, weight = to(device, hidden, weight)
    for pair in zip(gradients_of(scores, [hidden, weight], upstream), wanted, strict=True):
        assert_bits(*pair)
    assert_bits(*gradients_of(partial(scores, weight=weight), [hidden], upstream), wanted[0])
    assert_bits(*gradients_of(partial(scores, hidden), [weight], upstream), wanted[1])


def test_results_and_gradients_are_as_close_to_float64_as_pytorchs(device):
    hidden, weight, tokens = to(device, *head(96, 20000))
    upstream = values((2, 96), torch.float32)

    def stock(hidden, weight):
        logits = hidden @ weight.T
        every = (logits.to(torch.promote_types(logits.dtype, torch.float32)) / 0.7).log_softmax(1)
        return every.gather(1, tokens[:, None])[:, 0], -(every.exp() * every).sum(1)

    def results(function, *inputs):
        return *function(*inputs), *gradients_of(function, inputs, upstream)

    ours = partial(sb.token_logprobs, tokens=tokens, temperature=0.7, return_entropy=True)
    found = (results(function, hidden, weight) for function in (ours, stock))
    for got, peer, best in zip(
        *found, results(stock, hidden.double(), weight.double()), strict=True
    ):
        assert error(got, best) < 1.5 * error(peer, best)


def test_no_tensor_has_more_than_a_block_of_the_logits():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, op, types, arguments, options=None):
            result = op(*arguments, **options or {})
            if isinstance(result, torch.Tensor):
                self.largest = max(self.largest, result.numel())
            return result

    hidden, weight, tokens = head(600, 40000, 8)
    with Sizes() as sizes:  # which sees only inside the kernels if they are called directly
        own, _, normalizers = _logprobs._scores(
            hidden, weight, tokens, None, 1.0, False, None, None
        )
        given_ = tokens, None, normalizers, own, None, None
        _logprobs._gradients(hidden, weight, *given_, 1.0, None, None, True, True)
    assert sizes.largest == 256 * 40000


def test_compiled_and_autocast_have_the_same_bits(device):
    torch.compiler.reset()
    compiled = torch.compile(sb.token_logprobs, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in 9, 20:
        hidden, weight, tokens = to(device, *head(rows, 300))
        assert same(
            compiled(hidden, weight, tokens), wanted := sb.token_logprobs(hidden, weight, tokens)
        )
        pair = (partial(f, tokens=tokens) for f in (compiled, sb.token_logprobs))
        assert all(map(same, *(gradients_of(f, [hidden, weight], wanted) for f in pair)))
    with torch.autocast(device, torch.bfloat16):
        assert same(sb.token_logprobs(hidden.float(), weight.float(), tokens), wanted)


def test_no_rows_give_nothing_and_a_gradient_of_zero(device):
    hidden, weight, tokens = to(device, *head(0, 40))
    scores = partial(sb.token_logprobs, tokens=tokens)
    of_hidden, of_weight = gradients_of(scores, [hidden, weight], torch.zeros(0))
    assert of_hidden.shape == hidden.shape
    assert same(of_weight, torch.zeros_like(weight))


@pytest.mark.parametrize("token", [40, -1])
def test_token_out_of_range_is_refused_on_the_cpu_and_is_nan_on_a_gpu(device, token):
    hidden, weight, tokens = to(device, *head(2, 40))
    tokens[1] = token
    if device == "cpu":
        with pytest.raises(RuntimeError, match=f"a token is {token}; expected 0 to 39, or -100"):
            sb.token_logprobs(hidden, weight, tokens)
    else:
        assert sb.token_logprobs(hidden, weight, tokens).isnan().tolist() == [False, True]


def test_bad_arguments_are_refused_by_name(device):
    hidden, weight, tokens = to(device, *head(2, 40))
    for words, arguments, options in [
        (r"tokens \[1\]; expected", (hidden, weight, tokens[:1]), {}),
        (r"weight \[64, 40\]", (hidden, weight.T, tokens), {}),
        ("weight is torch.float32; pass weight.to", (hidden, weight.float(), tokens), {}),
        ("weight is a Quantized", (hidden, sb.quantize(weight, "token"), tokens), {}),
        ("tokens is fp32; expected int32 or int64", (hidden, weight, tokens.float()), {}),
        ("temperature=-1; expected", (hidden, weight, tokens), {"temperature": -1}),
        ("head_dtype=torch.float16", (hidden, weight, tokens), {"head_dtype": torch.float16}),
    ]:
        with pytest.raises(RuntimeError, match=f"logprobs: .*{words}"):
            sb.token_logprobs(*arguments, **options)
