"""The quantizers, alone and fused, and `Quantized`."""

import re

import pytest
import torch
from fp8_support import (
    COMPUTED,
    SCHEMES,
    assert_quantized,
    dequantized,
    quant_for,
    quantized,
    same_quantized,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOATS, HALVES, KINDS, SEEDS, WIDTHS, assert_bits, layouts, same, values
from torch._dynamo.testing import CompileCounterWithBackend

import samebits as sb
from samebits import reference


def weight_for(x):
    return torch.linspace(-1, 2, x.shape[-1]).to(x.device)


def doubled(x):
    return torch.cat([x, x.flip(-1)], -1)


# Ours, which takes x, a norm's weight and `quant`, and the reference's.
PRODUCERS = {
    "quantize": (lambda x, w, quant: x if quant is None else sb.quantize(x, quant), lambda x, w: x),
    "relu2": (lambda x, w, quant: sb.relu2(x, quant=quant), lambda x, w: reference.relu2(x)),
    "silu_mul": (
        lambda x, w, quant: sb.silu_mul(doubled(x), quant=quant),
        lambda x, w: reference.silu_mul(doubled(x)),
    ),
    "rms_norm": (lambda x, w, quant: sb.rms_norm(x, w, quant=quant), reference.rms_norm),
    "add_rms_norm": (
        lambda x, w, quant: sb.add_rms_norm(x, x.flip(-1), w, quant=quant)[0],
        lambda x, w: reference.add_rms_norm(x, x.flip(-1), w)[0],
    ),
}
every_producer = pytest.mark.parametrize("name", PRODUCERS)
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


@every_producer
@every_scheme
@settings(max_examples=15)
@given(
    shape=st.one_of(
        st.tuples(st.integers(0, 4), WIDTHS), st.tuples(st.just(131), st.integers(1, 300))
    ),
    dtype=st.sampled_from(FLOATS),
    kind=KINDS,
    seed=SEEDS,
)
def test_fused_equals_unfused_equals_the_reference(device, name, scheme, shape, dtype, kind, seed):
    ours, exact = PRODUCERS[name]
    x = values(shape, dtype, kind, seed)
    weight = weight_for(x).to((dtype, torch.float32)[seed % 2])
    inputs, quant = (x.to(device), weight.to(device)), quant_for(scheme, device)
    expected = quantized(exact(x, weight), scheme)
    assert_quantized(ours(*inputs, quant), expected)
    assert_quantized(sb.quantize(ours(*inputs, None), quant), expected)


def every_pair(x, weight, scale):
    return [ours(x, weight, q) for ours, _ in PRODUCERS.values() for q in (scale, *COMPUTED)]


def test_every_pair_compiles_once_with_the_same_bits(device):
    counter = CompileCounterWithBackend("inductor")
    torch.compiler.reset()
    compiled = torch.compile(every_pair, backend=counter, fullgraph=True)
    for rows in (17, 31, 63):
        x = values((rows, 264), torch.bfloat16, seed=rows).to(device)
        torch._dynamo.mark_dynamic(x, 0)
        inputs = x, weight_for(x).requires_grad_(), quant_for("static", device)
        assert all(map(same_quantized, compiled(*inputs), every_pair(*inputs)))
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 700])
def test_every_pair_replays_with_new_inputs_and_a_new_scale(rows):
    x = torch.zeros(rows, 1024, dtype=torch.bfloat16, device="cuda")
    weight, scale, graph = weight_for(x), quant_for("static", "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = every_pair(x, weight, scale)
    for shrink in (1, 4, 16):  # a scale left over from the replay before would be too large
        x.copy_(values(x.shape, x.dtype, seed=shrink) / shrink)
        scale.fill_(0.1 / shrink)
        graph.replay()
        assert all(map(same_quantized, outputs, every_pair(x.cpu(), weight.cpu(), scale.cpu())))


@pytest.mark.parametrize("dtype", HALVES)
def test_every_value_goes_as_in_the_reference(device, dtype):
    every = torch.arange(2**16).to(torch.int16).view(dtype)[:, None]
    assert_bits(sb.relu2(every.to(device)), reference.relu2(every))
    neighbours = torch.cat([every.view(-1, 8), torch.ones(2**13, 8, dtype=dtype)], 1)
    assert_bits(sb.silu_mul(neighbours.to(device)), reference.silu_mul(neighbours))
    for other in (1.0, -3.0e-3, 448.0):  # what a gate multiplies, or what sets the scale
        x = torch.cat([every, torch.full_like(every, other)], 1)
        assert_bits(sb.silu_mul(x.to(device)), reference.silu_mul(x))
        for scheme in ("token", "mxfp8"):
            assert_quantized(sb.quantize(x.to(device), scheme), quantized(x, scheme))


def test_silu_is_the_references_and_close_to_exact_over_its_whole_range(device):
    x = torch.stack([torch.linspace(-110, 110, 400_001), torch.ones(400_001)], 1)
    got = sb.silu_mul(x.to(device))
    assert_bits(got, reference.silu_mul(x))
    exact = torch.nn.functional.silu(x[:, :1].double())
    torch.testing.assert_close(got.cpu().double(), exact, rtol=4e-7, atol=1e-36)


def test_mxfp8_scale_is_the_next_power_of_two_at_every_edge(device):
    edges = 448 * 2.0 ** torch.arange(-140, 120).double()
    x = torch.cat([torch.nextafter(edges.float(), torch.tensor(to)) for to in (0.0, 1e39)])
    x = torch.cat([x, edges.float(), torch.tensor([torch.finfo().max, torch.inf])])[:, None]
    assert_quantized(sb.quantize(x.to(device), "mxfp8"), quantized(x, "mxfp8"))


@every_scheme
@settings(max_examples=15)
@given(width=WIDTHS, dtype=st.sampled_from(FLOATS), kind=KINDS, seed=SEEDS)
def test_dequantize_equals_the_reference(device, scheme, width, dtype, kind, seed):
    q = quantized(values((3, width), dtype, kind, seed), scheme)
    assert_bits(q.to(device).dequantize(), dequantized(q, dtype))
    assert_bits(q.to(device).dequantize(torch.float16), dequantized(q, torch.float16))


def test_scale_bytes_at_the_ends_of_their_range(device):
    data = torch.ones(3, 1).to(reference.E4M3)
    scale = torch.tensor([[0], [134], [255]], dtype=torch.uint8)
    q = sb.Quantized(data, scale.view(torch.float8_e8m0fnu), "mxfp8").to(device)
    expected = torch.tensor([[2.0**-127], [128], [torch.nan]])
    assert_bits(q.dequantize(), expected.bfloat16())
    one = sb.quantize(torch.ones(1, 1, device=device), "mxfp8")
    assert_bits(sb.linear(one, q), expected.T)
    largest = torch.full((1, 32), torch.finfo(torch.bfloat16).max, dtype=torch.bfloat16)
    assert same(sb.quantize(largest.to(device), "mxfp8").dequantize(), largest)


@every_scheme
def test_zeros_get_a_finite_scale(device, scheme):
    x, quant = torch.zeros(3, 200, device=device), quant_for(scheme, device)
    for q in (sb.quantize(x, quant), sb.relu2(x - 1, quant=quant), sb.rms_norm(x, quant=quant)):
        assert not q.data.view(torch.uint8).any()
        assert q.scale.max() < 1
        assert same(q.dequantize(), x)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("scheme", "rows", "columns"),
    [
        ("static", slice(130, 131), slice(170, 171)),
        ("token", slice(130, 131), slice(None)),
        ("group", slice(130, 131), slice(128, 256)),
        ("block", slice(128, 256), slice(128, 256)),
        ("mxfp8", slice(130, 131), slice(160, 192)),
    ],
)
def test_nan_or_infinity_spoils_only_what_shares_its_scale(device, bad, scheme, rows, columns):
    x, quant = values((300, 300), torch.float32).to(device), quant_for(scheme, device)
    clean = sb.quantize(x, quant).dequantize()
    x[130, 170] = bad
    shares = torch.zeros(300, 300, dtype=torch.bool, device=device)
    shares[rows, columns] = True
    assert torch.equal(sb.quantize(x, quant).dequantize() != clean, shares)


@every_scheme
def test_strides_and_leading_dimensions_change_nothing(device, scheme):
    x, quant = values((2, 130, 272), torch.float16).to(device), quant_for(scheme, device)
    for op in (sb.quantize, sb.relu2, sb.silu_mul, sb.rms_norm):
        expected = op(x, quant=quant)
        assert all(same_quantized(op(view, quant=quant), expected) for view in layouts(x))
        repeated = op(x[:1].expand(2, -1, -1), quant=quant)
        assert same(repeated.data[1], op(x[0], quant=quant).data)
        if scheme != "tensor":
            assert same(expected.dequantize()[1], op(x[1], quant=quant).dequantize())
    assert same(
        sb.quantize(x[0, 0], quant).dequantize(), sb.quantize(x[0, :1], quant).dequantize()[0]
    )


@pytest.mark.gpu
def test_last_row_past_32_bit_offsets_is_the_same_as_alone():
    x = torch.empty(65536, 34816, dtype=torch.bfloat16, device="cuda").normal_()
    for op in (sb.relu2, sb.silu_mul):
        for quant in (quant_for("static", "cuda"), "token", "group", "block", "mxfp8"):
            last = op(x, quant=quant)[-128:]
            assert same_quantized(last, op(x[-128:], quant=quant))
    assert same(sb.quantize(x, "group").dequantize()[-1], sb.quantize(x[-1], "group").dequantize())


@every_scheme
def test_slices_keep_their_scales_and_share_memory(device, scheme):
    q = sb.quantize(values((2, 300, 512), torch.float16).to(device), quant_for(scheme, device))
    whole = q.dequantize()
    for index in [
        (slice(1, 2),),
        (..., slice(128, -128)),
        (slice(None), slice(256, None), slice(0, 0)),
    ]:
        assert same(q[index].dequantize(), whole[index])
    for part, expected in zip(q.chunk(4, -1), whole.chunk(4, -1), strict=True):
        assert part.data.untyped_storage().data_ptr() == q.data.untyped_storage().data_ptr()
        assert same(part.contiguous().cpu().dequantize(), expected)
    assert same(q.narrow(1, -44, 44).dequantize(), whole[:, -44:])


def test_bad_input_says_what_was_expected(device):
    x = torch.zeros(200, 300, dtype=torch.bfloat16, device=device)
    data, one = x.to(reference.E4M3), torch.ones(1, device=device)
    blocks, mx = sb.quantize(x, "block"), sb.quantize(x, "mxfp8")
    cases = {
        "quantize: quant='row'; expected an fp32 tensor": lambda: sb.quantize(x, "row"),
        "relu2: quant=0.5; expected": lambda: sb.relu2(x, quant=0.5),
        "quant='static'": lambda: sb.rms_norm(x, quant="static"),
        "quant=None": lambda: sb.quantize(x, None),
        "relu2: scale is fp16; expected fp32": lambda: sb.relu2(x, quant=one.half()),
        "scale has shape [2]; expected one element": lambda: sb.quantize(x, one.repeat(2)),
        "x is float8_e4m3fn; expected bf16": lambda: sb.quantize(data, "token"),
        "x is a scalar": lambda: sb.quantize(one[0], "token"),
        "expected [..., 2 * N]": lambda: sb.silu_mul(x[:, :5]),
        "scheme is 'channel'; expected one of": lambda: sb.Quantized(data, one, "channel"),
        "expected torch.float8_e4m3fn": lambda: sb.Quantized(x, one, "tensor"),
        "expected torch.float32 of [200, 3]": lambda: sb.Quantized(data, blocks.scale, "group"),
        "expected torch.float32 of [2, 3]": lambda: sb.Quantized(
            data, blocks.scale.half(), "block"
        ),
        "expected torch.uint8 of [200, 10]": lambda: sb.Quantized(data, mx.scale.float(), "mxfp8"),
        "dtype is torch.int8": lambda: sb.Quantized(data, one, "tensor", torch.int8),
        "cut at 100 of dimension 0 is inside a 'block' scale": lambda: blocks.chunk(2),
        "cut at 48 of dimension 1 is inside a 'mxfp8' scale; use a multiple of 32": lambda: mx[
            :, :48
        ],
        "does not make 7 equal chunks": lambda: mx.chunk(7),
    }
    for words, call in cases.items():
        with pytest.raises(RuntimeError, match=re.escape(words)):
            call()
    for call in (lambda: mx[::2], lambda: mx[0], lambda: mx.to(torch.float16)):
        with pytest.raises(TypeError, match="expected"):
            call()


@pytest.mark.gpu
def test_scale_on_another_device_is_refused():
    with pytest.raises(RuntimeError, match="scale is on cpu, but the operation runs on cuda"):
        sb.quantize(torch.ones(2, 2, device="cuda"), torch.ones(1))


def test_gradient_ends_at_a_quantized_result_but_reaches_the_total(device):
    x, residual = (torch.ones(2, 8, device=device, requires_grad=True) for _ in range(2))
    q, total = sb.add_rms_norm(x, residual, quant="token")
    assert not any(t.requires_grad for t in (q.data, q.scale, q.dequantize()))
    for gradient in torch.autograd.grad(3 * total.sum(), (x, residual)):
        assert torch.equal(gradient, torch.full_like(x, 3))


def test_modules_are_the_functions_with_pytorchs_state(device):
    x, residual = values((2, 5, 64), torch.bfloat16).to(device)
    stock = torch.nn.RMSNorm(64, 1e-5)
    torch.nn.init.normal_(stock.weight)
    norm = sb.nn.RMSNorm(64, 1e-5, device=device)
    norm.load_state_dict(stock.state_dict())
    assert_bits(norm(x), reference.rms_norm(x.cpu(), stock.weight.detach(), 1e-5))
    q, total = norm(x, residual, quant="group")
    assert same(total, x + residual)
    assert same_quantized(q, sb.quantize(norm(total), "group"))
    assert same(sb.nn.RMSNorm(64, elementwise_affine=False)(x), sb.rms_norm(x))
    assert same_quantized(sb.nn.ReLUSquared()(x, quant="token"), sb.relu2(x, quant="token"))
    with pytest.raises(RuntimeError, match=re.escape("expected [..., 64]")):
        norm(x.T)
