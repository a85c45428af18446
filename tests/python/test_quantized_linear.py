"""`sb.linear` with quantized operands."""

import re

import pytest
import torch
from fp8_support import SCHEMES, quant_for, quantized, quantized_linear
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import FLOATS, KINDS, ROOT, SEEDS, assert_bits, same, to, values

import samebits as sb
from samebits import reference

FP8 = SCHEMES[:-1]
PAIRINGS = [*((x, w) for x in FP8 for w in FP8), ("mxfp8", "mxfp8")]
usual_pairings = pytest.mark.parametrize(
    ("x_scheme", "w_scheme"),
    [("static", "tensor"), ("token", "token"), ("group", "block"), ("mxfp8", "mxfp8")],
)


@pytest.mark.parametrize(("x_scheme", "w_scheme"), PAIRINGS)
@settings(max_examples=8)
@given(
    m=st.sampled_from([0, 1, 5, 131]),
    n=st.sampled_from([1, 24, 136]),
    length=st.sampled_from([0, 7, 48, 128, 200, 384]),
    shards=st.sampled_from([1, 1, 2, 3]),
    dtypes=st.tuples(st.sampled_from(FLOATS), *[st.sampled_from([None, *FLOATS])] * 2),
    kind=KINDS,
    seed=SEEDS,
)
def test_equals_the_reference(device, x_scheme, w_scheme, m, n, length, shards, dtypes, kind, seed):
    dtype, bias_dtype, out_dtype = dtypes
    if {x_scheme, w_scheme} & {"group", "block"} and length % 128:
        shards = 1
    x = quantized(values((m, length * shards), dtype, kind, seed), x_scheme)
    w = quantized(values((n, length * shards), dtype, seed=seed + 2), w_scheme)
    bias = bias_dtype and values((n,), bias_dtype, seed=seed + 4)
    got = sb.linear(*to(device, x, w, bias), shards=shards, out_dtype=out_dtype)
    assert_bits(got, quantized_linear(x, w, bias, shards, out_dtype))


def test_reproduces_the_hardware(device):
    vectors, one = load_file(ROOT / "tests/data/hopper_vectors.safetensors"), torch.ones(())
    cases = [name.removesuffix("promoted") for name in vectors if name.endswith("promoted")]
    assert len(cases) == 17
    for case in cases:
        x, w = (sb.Quantized(vectors[case + role], one, "tensor").to(device) for role in "xw")
        assert same(sb.linear(x, w, out_dtype=torch.float32), vectors[case + "promoted"])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_plain_x_becomes_groups_or_mxfp8_and_is_close(device, scheme):
    x, w = values((2, 9, 300), torch.float16), values((72, 300), torch.bfloat16, seed=1)
    weight = quantized(w, scheme)
    got = sb.linear(x.to(device), weight.to(device)).flatten(0, 1)
    rows = quantized(x.flatten(0, 1), "mxfp8" if scheme == "mxfp8" else "group")
    assert_bits(got, quantized_linear(rows, weight))
    exact = x.flatten(0, 1).double() @ w.double().T
    assert (got.cpu() - exact).norm() < 0.05 * exact.norm()


def test_blocks_of_x_start_anew_in_each_item(device):
    x = values((3, 130, 256), torch.bfloat16) * torch.tensor([1, 8, 64])[:, None, None]
    w = sb.quantize(values((40, 256), torch.bfloat16, seed=1).to(device), "block")
    batched = sb.linear(sb.quantize(x.to(device), "block"), w)
    for item, got in zip(x, batched, strict=True):
        assert same(got, sb.linear(sb.quantize(item.to(device), "block"), w))


@usual_pairings
def test_row_is_the_same_in_any_batch(device, x_scheme, w_scheme):
    sizes = (1, 8, 17, 64, 65, 129, 300) + (2048,) * (device == "cuda")
    x = values((sizes[-1] + 7, 1024), torch.bfloat16).to(device)
    w = sb.quantize(values((520, 1024), torch.bfloat16, seed=1).to(device), w_scheme)
    whole = sb.linear(sb.quantize(x, quant_for(x_scheme, device)), w, shards=2)
    for rows in sizes:
        part = sb.quantize(x[7 : 7 + rows], quant_for(x_scheme, device))
        assert same(sb.linear(part, w, shards=2), whole[7 : 7 + rows])


@usual_pairings
def test_ranks_slices_give_the_bits_of_the_whole(device, x_scheme, w_scheme):
    plain, w, bias = to(
        device, *(values(s, torch.bfloat16) for s in [(9, 1024), (256, 1024), (256,)])
    )
    w = sb.quantize(w, w_scheme)
    for x in (plain, sb.quantize(plain, quant_for(x_scheme, device))):
        whole = sb.linear(x, w, bias, shards=8)
        for world in (2, 4, 8):
            slices = enumerate(zip(x.chunk(world, 1), w.chunk(world, 1), strict=True))
            parts = [
                sb.linear(*pair, None if rank else bias, shards=8 // world) for rank, pair in slices
            ]
            assert same(reference.tree(parts), whole)
        columns = [
            sb.linear(x, *pair, shards=8) for pair in zip(w.chunk(2), bias.chunk(2), strict=True)
        ]
        assert same(torch.cat(columns, 1), whole)


def mlp(x, up, down, bias):
    y = sb.linear(sb.rms_norm(x, quant="mxfp8" if up.scheme == "mxfp8" else "token"), up)
    return sb.linear(sb.silu_mul(y), down, bias, shards=2)


def mlp_inputs(device, scheme, seed=0):
    shapes = [(70, 128), (512, 128), (128, 256), (128,)]
    x, up, down, bias = (
        values(s, torch.bfloat16, seed=seed + i).to(device) for i, s in enumerate(shapes)
    )
    return x, sb.quantize(up, scheme), sb.quantize(down, scheme), bias


@pytest.mark.parametrize("scheme", ["token", "block", "mxfp8"])
def test_compiled_has_the_eager_bits(device, scheme):
    torch.compiler.reset()
    inputs = mlp_inputs(device, scheme)
    assert same(torch.compile(mlp, fullgraph=True)(*inputs), mlp(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["token", "block", "mxfp8"])
def test_graph_replays_with_new_weights(scheme):
    """The weights are quantized in the graph, just before the kernels that prefetch them."""
    x, up, down, bias = mlp_inputs("cuda", scheme)
    wide, graph = down.dequantize(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = mlp(x, up, sb.quantize(wide, scheme), bias)
    for seed in (4, 8, 12):
        x.copy_(values(x.shape, x.dtype, seed=seed))
        wide.copy_(values(wide.shape, wide.dtype, seed=seed + 1) * seed)
        graph.replay()
        assert same(out, mlp(x.cpu(), up.cpu(), sb.quantize(wide.cpu(), scheme), bias.cpu()))


@pytest.mark.gpu
@usual_pairings
def test_last_row_past_32_bit_offsets_is_the_same_as_alone(x_scheme, w_scheme):
    x = torch.empty(66000, 32768, dtype=torch.bfloat16, device="cuda").normal_()
    w, quant = sb.quantize(x[:128], w_scheme), quant_for(x_scheme, "cuda")
    assert same(sb.linear(sb.quantize(x, quant), w)[-1:], sb.linear(sb.quantize(x[-1:], quant), w))


def test_plain_x_and_the_bias_have_gradients(device):
    x, w, bias = to(device, *(values(s, torch.float32) for s in [(2, 5, 128), (8, 128), (8,)]))
    inputs, w = (x.requires_grad_(), bias.requires_grad_()), sb.quantize(w, "token")
    seed = values((2, 5, 8), torch.float32, seed=3).to(device)
    got = torch.autograd.grad(sb.linear(x, w, bias), inputs, seed)
    stock = torch.autograd.grad(torch.nn.functional.linear(x, w.dequantize(), bias), inputs, seed)
    torch.testing.assert_close(got, stock, rtol=1e-4, atol=1e-4)


def test_bad_input_says_what_was_expected(device):
    x = torch.zeros(4, 768, dtype=torch.bfloat16, device=device)
    token, block, mx = (sb.quantize(x, scheme) for scheme in ("token", "block", "mxfp8"))
    cases = {
        'x is "token" and weight is "mxfp8"; expected both': lambda: sb.linear(token, mx),
        'x is "mxfp8" and weight is "block"': lambda: sb.linear(mx, block),
        "x is quantized and weight is not": lambda: sb.linear(token, x),
        "shards=4 cuts K=768 inside a group of 128 that shares a scale; use 2, 3 or 6": lambda: (
            sb.linear(token, block, shards=4)
        ),
        "shards=12 cuts K=768": lambda: sb.linear(x, token, shards=12),
        "expected [..., K] and [N, K]": lambda: sb.linear(x[:, :128], mx),
        "bias has shape [768]; expected [4]": lambda: sb.linear(x, mx, x[0]),
        "x is int32": lambda: sb.linear(x.int(), mx),
        "x is a scalar": lambda: sb.linear(x[0, 0], mx),
    }
    for words, call in cases.items():
        with pytest.raises(RuntimeError, match=re.escape(words)):
            call()
