"""The backward passes of the row operations, of products and of an embedding."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attention_support import error
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    FLOATS,
    KINDS,
    SEEDS,
    WIDTHS,
    assert_bits,
    gradients_of,
    layouts,
    same,
    to,
    values,
)

import samebits as sb
from samebits import reference
from samebits.ops._activations import ACTIVATIONS
from samebits.ops._embedding import embedding

TYPES = st.sampled_from(FLOATS)
fewer = settings(max_examples=25)


@pytest.mark.parametrize("name", ACTIVATIONS)
@fewer
@given(rows=st.integers(0, 5), width=WIDTHS, dtype=TYPES, kind=KINDS, seed=SEEDS)
def test_activations_gradient_equals_the_reference(target, name, rows, width, dtype, kind, seed):
    x = values((rows, width * (1 + ACTIVATIONS[name].is_gated)), dtype, kind, seed)
    upstream = values((rows, width), dtype, seed=seed + 1)
    wanted = getattr(reference, f"{name}_backward")(upstream, x)
    assert_bits(*gradients_of(getattr(sb, name), to(target, x), upstream), wanted)
    if ACTIVATIONS[name].is_gated:
        apart = gradients_of(ACTIVATIONS[name].apart, x.to(target).tensor_split(2, 1), upstream)
        assert_bits(torch.cat(apart, 1), wanted)


@fewer
@given(width=WIDTHS, dtype=TYPES, kind=KINDS, seed=SEEDS)
def test_softcaps_gradient_equals_the_reference(target, width, dtype, kind, seed):
    x, upstream = values((3, width), dtype, kind, seed), values((3, width), dtype, seed=seed + 1)
    got = gradients_of(partial(sb.softcap, cap=1.7), to(target, x), upstream)
    assert_bits(*got, reference.softcap_backward(upstream, x, 1.7))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@fewer
@given(width=WIDTHS.filter(bool), dtype=TYPES, widens=st.booleans(), kind=KINDS, seed=SEEDS)
def test_softmaxs_gradient_equals_the_reference(target, name, width, dtype, widens, kind, seed):
    x = values((3, width), dtype, kind, seed)
    y = getattr(reference, name)(x, torch.float32 if widens else dtype)
    upstream = values(x.shape, y.dtype, seed=seed + 1)
    wanted = getattr(reference, f"{name}_backward")(upstream, y, dtype)
    function = partial(getattr(sb, name), dtype=y.dtype)
    assert_bits(*gradients_of(function, to(target, x), upstream), wanted)
    assert_bits(*gradients_of(partial(function, dim=0), to(target, x.T), upstream.T), wanted.T)


@fewer
@given(
    shape=st.one_of(
        st.tuples(st.integers(0, 9), WIDTHS),
        st.tuples(st.sampled_from([255, 257, 1100]), st.sampled_from([5, 128, 200])),
    ),
    dtypes=st.tuples(TYPES, TYPES),
    kind=KINDS,
    seed=SEEDS,
)
def test_norms_gradients_equal_the_reference(target, shape, dtypes, kind, seed):
    x = values(shape, dtypes[0], kind, seed)
    residual, upstream, of_total = (values(shape, dtypes[0], seed=seed + i) for i in (1, 2, 3))
    weight = values(shape[1:], dtypes[1], seed=seed + 4)
    centered = {"zero_centered": seed % 2 == 0}
    layer_norm = partial(sb.add_layer_norm, **centered)
    got = [
        *gradients_of(sb.rms_norm, to(target, x), upstream),
        *gradients_of(sb.rms_norm, to(target, x, weight), upstream),
        *gradients_of(sb.add_rms_norm, to(target, x, residual, weight), [upstream, of_total])[1:],
        *gradients_of(partial(sb.rms_norm, zero_centered=True), to(target, x, weight), upstream),
        *gradients_of(layer_norm, to(target, x, residual, weight, weight), [upstream, of_total])[
            1:
        ],
    ]
    wanted = [
        reference.rms_norm_backward(upstream, x)[0],
        *reference.rms_norm_backward(upstream, x, weight),
        *reference.rms_norm_backward(upstream, x + residual, weight, of_total=of_total),
        *reference.rms_norm_backward(upstream, x, weight, zero_centered=True),
        *reference.layer_norm_backward(upstream, x + residual, weight, 1e-5, of_total, **centered),
        reference.row_sum(upstream.T)[:, 0].to(weight.dtype),
    ]
    for pair in zip(got, wanted, strict=True):
        assert_bits(*pair)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_rows_gradient_is_the_same_in_any_batch_and_layout(device, dtype):
    x, upstream = (values((6, 1040), dtype, seed=seed).to(device) for seed in range(2))
    weight = values((1040,), dtype, seed=2).to(device)
    for function in sb.relu2, sb.softmax, sb.log_softmax, partial(sb.rms_norm, weight=weight):
        (wanted,) = gradients_of(function, [x], upstream)
        assert same(*gradients_of(function, [x[4]], upstream[4]), wanted[4])
        for moved, given_ in zip(layouts(x), [*layouts(upstream)][::-1], strict=True):
            assert same(gradients_of(function, [moved], given_)[0].contiguous(), wanted)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shape", [(70, 136, 264), (300, 8, 128), (33, 77, 50), (1, 520, 392)], ids=str
)
def test_linears_gradients_are_products_and_a_tree(device, dtype, shape):
    m, n, k = shape
    x, weight, upstream = (values(s, dtype, seed=i) for i, s in enumerate([(m, k), (n, k), (m, n)]))
    inputs = to(device, x, weight, weight[:, 0])
    of_x, of_weight, of_bias = gradients_of(partial(sb.linear, shards=2), inputs, upstream)
    assert_bits(of_x, reference.linear(upstream, weight.T))
    assert_bits(of_weight, reference.linear(upstream.T, x.T))
    assert_bits(of_bias, reference.row_sum(upstream.T)[:, 0].to(dtype))


def test_means_gradient_is_a_true_division(device):
    upstream = values((4000,), torch.float32)
    (got,) = gradients_of(partial(sb.mean, dim=1), [torch.ones(4000, 7, device=device)], upstream)
    assert_bits(got[:, 0], upstream / torch.full_like(upstream, 7))


@fewer
@given(
    rows=st.sampled_from([0, 1, 9, 400]),
    width=st.sampled_from([1, 24, 77, 2100]),
    vocabulary=st.sampled_from([1, 5, 1000]),
    dtype=TYPES,
    seed=SEEDS,
)
def test_embeddings_gradient_equals_the_reference(target, rows, width, vocabulary, dtype, seed):
    tokens = torch.randint(vocabulary, (rows,), generator=torch.Generator().manual_seed(seed))
    upstream, padding = values((rows, width), dtype, seed=seed), [None, 0][seed % 2]
    table = torch.zeros(vocabulary, width, dtype=dtype, device=target)
    wanted = reference.embedding_backward(upstream, tokens, vocabulary)
    wanted[: seed % 2] = 0
    got = gradients_of(lambda w: embedding(tokens.to(target), w, padding), [table], upstream)
    assert_bits(*got, wanted)


@pytest.mark.parametrize(
    ("ours", "stock", "shapes"),
    [
        (sb.linear, F.linear, [(300, 512), (264, 512), (264,)]),
        (sb.relu2, lambda x: x.relu().square(), [(64, 512)]),
        (sb.silu_mul, lambda x: F.silu(x[:, :256]) * x[:, 256:], [(64, 512)]),
        (sb.rms_norm, lambda x, w: F.rms_norm(x, (512,), w, 1e-6), [(300, 512), (512,)]),
        (sb.layer_norm, lambda x, w: F.layer_norm(x, (512,), w), [(300, 512), (512,)]),
        (
            sb.gelu_tanh_mul,
            lambda x: F.gelu(x[:, :256], approximate="tanh") * x[:, 256:],
            [(64, 512)],
        ),
        (sb.softmax, lambda x: x.softmax(-1), [(64, 512)]),
        (sb.log_softmax, lambda x: x.log_softmax(-1), [(64, 512)]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_gradients_are_as_close_to_float64_as_pytorchs(device, ours, stock, shapes):
    inputs = [values(s, torch.bfloat16, seed=i).to(device) for i, s in enumerate(shapes)]
    upstream = values(ours(*inputs).shape, torch.bfloat16, seed=9)
    wanted = gradients_of(stock, [x.double() for x in inputs], upstream)
    found = (gradients_of(function, inputs, upstream) for function in (ours, stock))
    for got, peer, best in zip(*found, wanted, strict=True):
        assert error(got, best) <= 1.5 * error(peer, best)
