"""`sb.grouped_linear`, and `torch._grouped_mm` under the mode."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FLOATS,
    HALVES,
    KINDS,
    SEEDS,
    assert_bits,
    gradients_of,
    layouts,
    same,
    to,
    values,
)

import samebits as sb
from samebits import reference

OFFSETS = [0, 0, 1, 18, 18, 150, 153]


def by_expert(x, weight, offsets, bias=None):
    """`sb.linear` of each expert's rows."""
    spans = enumerate(itertools.pairwise(offsets))
    return torch.cat(
        [sb.linear(x[a:b], weight[e], bias if bias is None else bias[e]) for e, (a, b) in spans]
    )


@given(
    counts=st.lists(st.sampled_from([0, 0, 1, 2, 17]), min_size=3, max_size=7),
    n=st.sampled_from([0, 1, 8, 13, 72]),
    k=st.sampled_from([0, 5, 16, 72]),
    dtype=st.sampled_from(FLOATS),
    has_bias=st.booleans(),
    integers=st.sampled_from([torch.int32, torch.int64]),
    kind=KINDS,
    seed=SEEDS,
)
def test_grouped_linear_equals_the_reference(
    device, counts, n, k, dtype, has_bias, integers, kind, seed
):
    """The first count and the last are of no expert."""
    offsets = torch.tensor(counts[:-1]).cumsum(0).to(integers)
    x = values((sum(counts), k), dtype, kind, seed)
    weight = values((len(offsets) - 1, n, k), dtype, seed=seed + 1)
    bias = values(weight.shape[:2], dtype, seed=seed + 2) if has_bias else None
    found = sb.grouped_linear(*to(device, x, weight, offsets, bias))
    assert_bits(found, reference.grouped_linear(x, weight, offsets, bias))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_rows_and_their_gradients_are_those_of_linear(device, dtype, transposed):
    x, weight, bias, upstream = (
        values(shape, dtype, seed=seed).to(device)
        for seed, shape in enumerate([(153, 72), (6, 40, 72), (6, 40), (153, 40)])
    )
    weight = weight.mT.contiguous().mT if transposed else weight
    offsets = torch.tensor(OFFSETS, device=device)
    functions = (
        lambda x, w, b: sb.grouped_linear(x, w, offsets, b),
        lambda x, w, b: by_expert(x, w, OFFSETS, b),
    )
    assert same(*(function(x, weight, bias) for function in functions))
    found, wanted = (gradients_of(f, [x, weight, bias], upstream) for f in functions)
    assert same(found[0], wanted[0])
    assert same(found[1], wanted[1])
    torch.testing.assert_close(found[2], wanted[2])


@pytest.mark.parametrize("dtype", HALVES)
def test_fp8_rows_are_those_of_linear(device, dtype):
    x = values((153, 256), dtype).to(device).requires_grad_()
    weight = sb.quantize(values((6, 136, 256), dtype, seed=1).to(device), "block")
    each = [sb.Quantized(*pair, "block") for pair in zip(weight.data, weight.scale, strict=True)]
    offsets, wanted = torch.tensor(OFFSETS, device=device), by_expert(x, each, OFFSETS)
    assert same(sb.grouped_linear(sb.quantize(x.detach(), "group"), weight, offsets), wanted)
    assert same(found := sb.grouped_linear(x, weight, offsets), wanted)
    assert same(*(torch.autograd.grad(y, x, wanted.detach())[0] for y in (found, wanted)))


def test_layout_changes_no_bit(device):
    x, weight = to(device, values((153, 24), torch.bfloat16), values((6, 16, 24), torch.bfloat16))
    offsets = torch.tensor(OFFSETS, device=device)
    wanted = sb.grouped_linear(x, weight, offsets)
    assert all(same(sb.grouped_linear(other, weight, offsets), wanted) for other in layouts(x))
    assert all(same(sb.grouped_linear(x, other, offsets), wanted) for other in layouts(weight))
    assert same(
        sb.grouped_linear(x, weight[:1].expand(6, -1, -1), offsets), sb.linear(x, weight[0])
    )


def test_second_derivative_is_that_of_linear():
    def penalty(function):
        x, weight = (
            values(shape, torch.float32).requires_grad_() for shape in [(153, 8), (6, 4, 8)]
        )
        first = torch.autograd.grad(
            function(x, weight).square().sum(), [x, weight], create_graph=True
        )
        return torch.autograd.grad(sum(g.square().sum() for g in first), [x, weight])

    found = penalty(lambda x, w: sb.grouped_linear(x, w, torch.tensor(OFFSETS)))
    torch.testing.assert_close(
        found, penalty(lambda x, w: by_expert(x, w, OFFSETS)), rtol=1e-4, atol=1
    )


@pytest.mark.gpu
def test_graph_follows_the_offsets_and_survives_wrong_ones():
    x, weight = to("cuda", values((153, 64), torch.bfloat16), values((6, 72, 64), torch.bfloat16))
    offsets, graph = torch.tensor(OFFSETS, device="cuda"), torch.cuda.CUDAGraph()
    sb.grouped_linear(x, weight, offsets)
    with torch.cuda.graph(graph):
        result = sb.grouped_linear(x, weight, offsets)
    for now in [0] * 7, [0] * 6 + [153], [9, -5, 1 << 40, 3, 200, 0, 77], OFFSETS:
        offsets.copy_(torch.tensor(now))
        graph.replay()
        if now == sorted(now):
            assert same(result, sb.grouped_linear(x.cpu(), weight.cpu(), offsets.cpu()))


@pytest.mark.parametrize("strict", [False, True])
def test_mode_covers_every_form_of_grouped_mm(device, strict):
    x, weight, upstream = (
        values(shape, torch.bfloat16, seed=seed).to(device)
        for seed, shape in enumerate([(153, 72), (6, 40, 72), (153, 40)])
    )
    ends = torch.tensor(OFFSETS[1:], dtype=torch.int32, device=device)
    wanted = by_expert(x, weight, OFFSETS)
    gradients = gradients_of(lambda x, w: by_expert(x, w, OFFSETS), [x, weight], upstream)
    with sb.mode(strict=strict):
        assert same(torch._grouped_mm(x, weight.mT, ends), wanted)
        assert same(torch._grouped_mm(weight, x.T, ends), wanted.T.contiguous())
        assert same(torch._grouped_mm(upstream.T, x, ends), gradients[1])
        assert same(torch._grouped_mm(weight, weight.mT), sb.matmul(weight, weight.mT))
        found = gradients_of(lambda x, w: torch._grouped_mm(x, w.mT, ends), [x, weight], upstream)
    assert all(map(same, found, gradients))


def test_bad_argument_is_refused():
    x, weight, offsets = torch.ones(4, 128), torch.ones(2, 8, 128), torch.tensor([0, 1, 4])
    for arguments, words in [
        ((x, weight[0], offsets), r"expected \[rows, K\] and \[experts, N, K\]"),
        ((x, weight, offsets[1:]), r"offsets has shape \[2\]; expected \[3\]"),
        ((x, weight, offsets + 1), r"offsets\[2\] is 5; expected 2 to 4"),
        ((x, weight, offsets.float()), "offsets is fp32; expected int32 or int64"),
        ((x, weight.half(), offsets), "weight is fp16; expected fp32"),
        ((x, weight, offsets, torch.ones(8)), r"bias has shape \[8\]; expected \[2, 8\]"),
        ((x, sb.quantize(weight, "token"), offsets), "weight is 'token'; expected 'block'"),
        ((sb.quantize(x, "group"), weight, offsets), "x is quantized and weight is not"),
    ]:
        with pytest.raises(RuntimeError, match=f"grouped_linear: .*{words}"):
            sb.grouped_linear(*arguments)
