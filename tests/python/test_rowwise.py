"""The sums, softmaxes, norms and activations."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, KINDS, SEEDS, WIDTHS, assert_bits, layouts, same, to, values

import samebits as sb
from samebits import reference
from samebits.ops._activations import ACTIVATIONS


def operand(name, x):
    return torch.cat([x, x.flip(-1)], -1) if ACTIVATIONS[name].is_gated else x


OPS = {
    "sum": lambda x: sb.sum(x, -1),
    "mean": lambda x: sb.mean(x, -1),
    "softmax": sb.softmax,
    "log_softmax": sb.log_softmax,
    **{name: lambda x, name=name: getattr(sb, name)(operand(name, x)) for name in ACTIVATIONS},
    "rms_norm": sb.rms_norm,
    "add_rms_norm": lambda x: torch.cat(sb.add_rms_norm(x, x.flip(-1)), -1),
    "add_layer_norm": lambda x: torch.cat(sb.add_layer_norm(x, x.flip(-1)), -1),
    "softcap": lambda x: sb.softcap(x, 3),
}
every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
rows_of_any_kind = given(
    rows=st.integers(0, 4), width=WIDTHS, dtype=st.sampled_from(FLOATS), kind=KINDS, seed=SEEDS
)


@rows_of_any_kind
def test_sum_and_mean_equal_the_reference(device, rows, width, dtype, kind, seed):
    x = values((rows, width), dtype, kind, seed)
    assert_bits(sb.sum(x.to(device), -1, keepdim=True), reference.row_sum(x).to(dtype))
    assert_bits(sb.mean(x.to(device), -1, keepdim=True), reference.row_mean(x).to(dtype))


@rows_of_any_kind
def test_softmaxes_equal_the_reference(device, rows, width, dtype, kind, seed):
    x = values((rows, width + 1), dtype, kind, seed) * (1, 40)[seed % 3 == 0]
    out_dtype = (None, torch.float32)[seed % 2]
    assert_bits(sb.softmax(x.to(device), dtype=out_dtype), reference.softmax(x, out_dtype))
    assert_bits(sb.log_softmax(x.to(device), dtype=out_dtype), reference.log_softmax(x, out_dtype))


@rows_of_any_kind
def test_norms_equal_the_reference(device, rows, width, dtype, kind, seed):
    x = values((rows, width), dtype, kind, seed)
    residual = values((rows, width), (dtype, dtype, torch.float32)[seed % 3], kind, seed + 2)
    weight = values((width,), (dtype, torch.float32)[seed % 2], seed=seed + 4)
    y, total = sb.add_rms_norm(*to(device, x, residual, weight), 1e-5)
    expected = reference.add_rms_norm(x, residual, weight, 1e-5)
    assert_bits(y, expected[0])
    assert_bits(total, expected[1])
    assert same(sb.rms_norm(total, weight.to(device), 1e-5), y)


@rows_of_any_kind
def test_norms_that_round_once_equal_the_reference(target, rows, width, dtype, kind, seed):
    x, residual = (values((rows, width), dtype, kind, seed + i) for i in (0, 2))
    weight, bias = (
        values((width,), (dtype, torch.float32)[seed % 2], seed=i) if seed >> i & 3 else None
        for i in (1, 3)
    )
    for name, parameters, zero_centered in [
        ("rms_norm", [weight], True),
        ("layer_norm", [weight, bias], seed % 3 == 0),
    ]:
        options, placed = {"eps": 1e-4, "zero_centered": zero_centered}, to(target, *parameters)
        y, total = getattr(sb, f"add_{name}")(*to(target, x, residual), *placed, **options)
        expected = getattr(reference, f"add_{name}")(x, residual, *parameters, **options)
        assert_bits(y, expected[0])
        assert_bits(total, expected[1])
        assert same(getattr(sb, name)(total, *placed, **options), y)


@pytest.mark.parametrize("quant", ["token", "tensor", "group", "block", "mxfp8"])
@pytest.mark.parametrize("shape", [(3, 77), (130, 2304), (2, 70_000)], ids=str)
def test_layer_norm_has_the_same_bits_fused_with_a_quantizer(device, quant, shape):
    x, residual = (values(shape, torch.bfloat16, seed=i) + i for i in (0, 1))
    parameters = [values(shape[1:], torch.bfloat16, seed=i) for i in (2, 3)]
    y, total = sb.add_layer_norm(x, residual, *parameters)
    fused, fused_total = sb.add_layer_norm(*to(device, x, residual, *parameters), quant=quant)
    wanted = sb.quantize(y, quant)
    assert same(fused.data, wanted.data)
    assert same(fused.scale, wanted.scale)
    assert same(fused_total, total)


def test_norm_modules_start_as_the_identity_and_take_pytorchs_state():
    x, stock = values((3, 40), torch.float32), torch.nn.LayerNorm(40)
    assert same(sb.nn.RMSNorm(40, zero_centered=True)(x), sb.rms_norm(x))
    assert same(sb.nn.LayerNorm(40, zero_centered=True)(x), sb.layer_norm(x))
    for parameter in stock.parameters():
        torch.nn.init.normal_(parameter)
    (ours := sb.nn.LayerNorm(40)).load_state_dict(stock.state_dict())
    torch.testing.assert_close(ours(x, x), (stock(2 * x), 2 * x))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_softcap_equals_the_reference_for_every_16_bit_value(target, dtype):
    every = torch.arange(2**16).to(torch.int16)
    x = every.view(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype)
    assert_bits(sb.softcap(x.to(target), 30), reference.softcap(x, 30))


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activation_equals_the_reference_for_every_16_bit_value(target, name, dtype):
    every = torch.arange(2**16).to(torch.int16)
    x = every.view(torch.bfloat16 if dtype == torch.float32 else dtype).to(dtype).view(64, -1)
    x = operand(name, x)
    assert_bits(getattr(sb, name)(x.to(target)), getattr(reference, name)(x))
    fused = getattr(sb, name)(x.to(target), quant="group")
    assert same(fused.data, sb.quantize(getattr(sb, name)(x.to(target)), "group").data)


def test_exp_is_the_references_over_its_whole_range(device):
    x = torch.stack([torch.zeros(300_000), torch.linspace(-106, 0, 300_000)], 1)
    assert_bits(sb.softmax(x.to(device)), reference.softmax(x))


@pytest.mark.parametrize("dim", [None, (), 0, 1, -1, (0, 2), (2, 0), (-1, 1), (0, 1, 2)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_dimensions_are_flattened_row_major(device, dim, keepdim):
    x = values((5, 6, 7), torch.float32)
    dims = sorted(d % 3 for d in ([dim] if isinstance(dim, int) else dim or range(3)))
    rows = x.movedim(dims, [*range(-len(dims), 0)]).flatten(-len(dims))
    shape = x.sum(dims, keepdim).shape
    assert_bits(sb.sum(x.to(device), dim, keepdim), reference.row_sum(rows).view(shape))
    assert_bits(sb.mean(x.to(device), dim, keepdim), reference.row_mean(rows).view(shape))


@pytest.mark.parametrize("width", [2**18 + 1, 2**19, 1_000_003])
def test_very_long_rows_keep_the_tree(device, width):
    x = values((2, width), torch.bfloat16)
    assert_bits(sb.sum(x.float().to(device), 1, True), reference.row_sum(x))
    assert_bits(sb.sum(x.T.contiguous().to(device), 0), reference.row_sum(x)[:, 0].bfloat16())
    assert_bits(sb.mean(x.to(device)), reference.row_mean(x.flatten())[0].bfloat16())


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_softmax_takes_any_dimension_and_casts_first(device, dim):
    x = values((5, 6, 7), torch.float32)
    for name in ("softmax", "log_softmax"):
        got = getattr(sb, name)(x.to(device), dim, torch.bfloat16)
        assert got.is_contiguous()
        assert_bits(got, getattr(reference, name)(x.bfloat16().movedim(dim, -1)).movedim(-1, dim))
        torch.testing.assert_close(getattr(sb, name)(x, dim), getattr(torch, name)(x, dim))


def test_masked_values_get_zero_and_a_masked_row_nan(device):
    x = torch.tensor([[0, -math.inf, 0], [-math.inf] * 3], device=device)
    assert sb.softmax(x)[0].tolist() == [0.5, 0, 0.5]
    assert sb.log_softmax(x)[0, 1] == -math.inf
    assert sb.softmax(x)[1].isnan().all()


@every_op
@pytest.mark.parametrize("width", [100, 4096, 40_000, 151_936])
def test_row_is_the_same_alone_batched_and_on_the_cpu(device, op, width):
    x = values((20, width), torch.bfloat16) * 4
    assert same(op(x.to(device)), op(x))
    assert same(op(x[7:8].to(device)), op(x[7:8]))
    assert same(op(x)[7:8], op(x[7:8]))


@every_op
def test_strides_and_alignment_change_nothing(device, op):
    x = values((3, 9, 200), torch.float16).to(device)
    for other in layouts(x):
        assert same(op(other), op(x))
    assert same(op(x[:1].expand(4, -1, -1)), op(x[:1].repeat(4, 1, 1)))


@every_op
def test_no_rows_give_no_rows(device, op):
    assert len(op(torch.empty(0, 128, device=device))) == 0


def test_scalars_empty_rows_and_zeros(device):
    scalar, empty = torch.tensor(3.0, device=device), torch.empty(2, 0, device=device)
    results = [sb.sum(scalar), sb.mean(scalar, 0, True), sb.softmax(scalar), sb.log_softmax(scalar)]
    assert [result.tolist() for result in results] == [3, 3, 1, 0]
    assert sb.sum(empty, 1).tolist() == [0, 0]
    assert sb.mean(empty).isnan()
    assert sb.softmax(empty).shape == sb.rms_norm(empty).shape == (2, 0)
    assert sb.rms_norm(torch.zeros(1, 4, device=device)).tolist() == [[0] * 4]


def test_errors_name_the_operation_and_the_values(device):
    x = torch.ones(2, 4, device=device)
    for call, words in [
        (lambda: sb.sum(x, 2), r"sum: dim=2 .* shape \[2, 4\]"),
        (lambda: sb.mean(x, (1, -1)), r"mean: dim=\(1, -1\) is out of range or repeated"),
        (lambda: sb.sum(x.int()), "sum: x is int32; expected bf16, fp16 or fp32"),
        (lambda: sb.softmax(x, -3), r"softmax: dim=-3, but x has shape \[2, 4\]"),
        (lambda: sb.log_softmax(x.double()), "log_softmax: x is float64"),
        (lambda: sb.rms_norm(x, x), r"rms_norm: weight has shape \[2, 4\]; expected \[4\]"),
        (lambda: sb.layer_norm(x, x[0], x[0].half()), "layer_norm: bias is fp16; expected fp32"),
        (lambda: sb.add_layer_norm(x, x, bias=x), r"add_layer_norm: bias has shape \[2, 4\]"),
        (lambda: sb.softcap(x, 0), "softcap: cap=0"),
        (lambda: sb.rms_norm(x, eps=-1), "rms_norm: eps=-1"),
        (lambda: sb.add_rms_norm(x, x[0]), r"add_rms_norm: residual has shape \[4\]"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()
