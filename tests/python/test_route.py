"""`sb.route`."""

import pytest
import torch
from attention_support import error
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, KINDS, SEEDS, assert_bits, gradients_of, layouts, same, values

import samebits as sb
from samebits import reference

SCORINGS = ["softmax", "sigmoid"]


@given(
    tokens=st.integers(0, 11),
    count=st.one_of(st.integers(1, 70), st.sampled_from([128, 160, 513, 1024])),
    k=st.integers(1, 32),
    dtype=st.sampled_from(FLOATS),
    kind=KINDS,
    has_ties=st.booleans(),
    has_bias=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "scoring": st.sampled_from(SCORINGS),
            "renormalize": st.booleans(),
            "scale": st.sampled_from([1.0, 2.5, 0.3]),
        }
    ),
    seed=SEEDS,
)
def test_route_and_its_gradient_equal_the_reference(
    device, tokens, count, k, dtype, kind, has_ties, has_bias, options, seed
):
    k, logits = min(k, count), values((tokens, count), dtype, kind, seed)
    logits = logits.round() if has_ties else logits
    bias = (values((count,), torch.float32, seed=seed) * 2).round() / 8 if has_bias else None
    wanted = reference.route(logits, k, bias=bias, **options)
    given = logits.to(device, copy=True).requires_grad_()
    weights, experts = sb.route(given, k, bias=None if bias is None else bias.to(device), **options)
    assert torch.equal(experts.cpu(), wanted[1])
    assert_bits(weights.detach(), wanted[0])
    upstream = values((tokens, k), torch.float32, seed=seed + 1)
    weights.backward(upstream.to(device))
    of_logits = reference.route_backward(upstream, logits, *wanted, **options)
    assert torch.equal(reference.bits(given.grad.cpu()), reference.bits(of_logits))


def test_tie_goes_to_the_lower_expert_and_nan_comes_first(device):
    logits = torch.tensor([[1.0, -0.0, 3.0, 0.0, 3.0], [-200, -300, 0, -150, torch.nan]])
    for scoring in SCORINGS:
        weights, experts = sb.route(logits.to(device), 4, scoring=scoring)
        assert experts.tolist() == [[2, 4, 0, 1], [4, 2, 3, 0]]
        assert weights.isnan().tolist() == [[False] * 4, [True] * 4]


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("renormalize", [False, True])
def test_weights_and_gradients_are_close_to_float64(scoring, renormalize):
    logits, bias = values((3, 9, 40), torch.float32), values((40,), torch.float32, seed=1) / 20
    upstream = values((3, 9, 6), torch.float32, seed=2)

    def ours(x):
        return sb.route(x, 6, scoring=scoring, renormalize=renormalize, bias=bias, scale=2.5)[0]

    def exact(x):
        scores = x.softmax(-1) if scoring == "softmax" else x.sigmoid()
        weights = scores.gather(-1, (scores + bias).topk(6).indices)
        return 2.5 * (weights / weights.sum(-1, keepdim=True) if renormalize else weights)

    assert error(ours(logits), exact(logits.double())) < 1e-6
    found, wanted = (
        gradients_of(ours, [logits], upstream),
        gradients_of(exact, [logits.double()], upstream),
    )
    assert error(found[0], wanted[0]) < 1e-6


def test_layout_changes_no_bit(device):
    logits = values((19, 60), torch.bfloat16).to(device)
    weights, experts = sb.route(logits, 4)
    for other in layouts(logits):
        found = sb.route(other, 4)
        assert same(found[0], weights)
        assert torch.equal(found[1], experts)


@pytest.mark.parametrize(
    ("shape", "k", "options", "words"),
    [
        ((3, 8), 9, {}, "k=9 of 8 experts; expected 1 to 8"),
        ((3, 64), 33, {}, "expected 1 to 32"),
        ((3, 1025), 2, {}, "1025 experts; expected 1 to 1024"),
        ((), 1, {}, "logits is a scalar"),
        ((3, 8), 2, {"scoring": "relu"}, "scoring='relu'; expected one of"),
        ((3, 8), 2, {"bias": torch.ones(7)}, r"bias has shape \[7\]; expected \[8\]"),
        ((3, 8), 2, {"scale": 0.0}, "scale=0; it must be above 0"),
    ],
)
def test_bad_argument_is_refused(shape, k, options, words):
    with pytest.raises(RuntimeError, match=f"route: .*{words}"):
        sb.route(torch.ones(shape), k, **options)
