"""ReLU² with a static FP8 scale, through the names that vLLM's users call."""

from types import SimpleNamespace

import pytest
import torch
from support import assert_bits, same, values
from torch._dynamo.testing import CompileCounterWithBackend

import samebits as sb
from samebits import reference
from samebits.compat import (
    GroupShape,
    QuantFP8,
    QuantizedActivation,
    ReLUSquaredActivation,
    kFp8StaticTensorSym,
    maybe_fused_act_quant,
)

SCALES = [
    0.00435965,
    0.007149832788854837,
    0.03125,
    0.0714285746216774,
    0.1495535671710968,
    0.1517857164144516,
    6.03571415,
]


def layer(scale, key=kFp8StaticTensorSym):
    return SimpleNamespace(input_scale=scale, _input_quant_key=key)


def assert_fuses(x, scale):
    activation, linear = ReLUSquaredActivation(), layer(scale)
    fused = maybe_fused_act_quant(activation, x, linear)
    assert isinstance(fused, QuantizedActivation)
    assert fused.scale is scale
    assert fused.quant_key is linear._input_quant_key
    assert (fused.orig_dtype, fused.orig_shape) == (x.dtype, x.shape)
    data, returned = QuantFP8(static=True, group_shape=GroupShape.PER_TENSOR)(activation(x), scale)
    assert returned is scale
    assert same(fused.data, data)
    assert_bits(data, reference.to_e4m3(reference.relu2(x.cpu()), scale.cpu()))


@pytest.mark.parametrize("shape", [(1, 1), (1, 16), (17, 5120), (128, 10240), (0,)])
def test_fused_has_the_bytes_of_the_two_steps(device, shape):
    assert_fuses(values(shape, torch.bfloat16).to(device), torch.tensor([0.05], device=device))


@pytest.mark.parametrize("scale", SCALES)
def test_every_bf16_value(device, scale):
    every = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).to(device)
    assert_fuses(every, torch.tensor(scale, device=device))


def test_anything_else_gets_the_plain_activation(device):
    x, scale = values((17, 64), torch.bfloat16).to(device), torch.tensor([0.05], device=device)
    for rows, linear in [
        (x.half(), layer(scale)),
        (x.T, layer(scale)),
        (x, layer(scale.half())),
        (x, layer(scale.repeat(2))),
        (x, layer(None)),
        (x, layer(scale, None)),
        (x, torch.nn.Linear(1, 1)),
    ]:
        assert_bits(
            maybe_fused_act_quant(ReLUSquaredActivation(), rows, linear),
            reference.relu2(rows.cpu()),
        )
    assert same(maybe_fused_act_quant(torch.nn.ReLU(), x, layer(scale)), x.relu())
    for rows in (x.half(), x.T):
        assert same(sb.relu2(rows, quant=scale).data, sb.quantize(sb.relu2(rows), scale).data)


@pytest.mark.parametrize("static", [True, False])
def test_another_librarys_key_is_read_by_its_fields(static):
    scale = SimpleNamespace(static=static, group_shape=(-1, -1))
    key = SimpleNamespace(dtype=torch.float8_e4m3fn, scale=scale, symmetric=True)
    x = torch.ones(2, 8, dtype=torch.bfloat16)
    result = maybe_fused_act_quant(ReLUSquaredActivation(), x, layer(torch.ones(1), key))
    assert isinstance(result, QuantizedActivation) == static


def test_compiles_once_for_any_rows(device):
    activation, linear = ReLUSquaredActivation(), torch.nn.Module()
    linear.input_scale = torch.nn.Parameter(torch.tensor([0.05], device=device), False)
    linear._input_quant_key = kFp8StaticTensorSym
    counter = CompileCounterWithBackend("inductor")
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: maybe_fused_act_quant(activation, x, linear), backend=counter, fullgraph=True
    )
    for rows in (17, 31, 63):
        x = values((rows, 512), torch.bfloat16, seed=rows).to(device)
        torch._dynamo.mark_dynamic(x, 0)
        fused = compiled(x)
        assert (fused.orig_shape, fused.scale is linear.input_scale) == (x.shape, True)
        assert same(fused.data, sb.relu2(x, quant=linear.input_scale).data)
    assert counter.frame_count == 1


def test_dynamic_quantizers_and_their_refusals(device):
    x = values((130, 300), torch.bfloat16).to(device)
    shapes = {
        "tensor": GroupShape.PER_TENSOR,
        "token": GroupShape.PER_TOKEN,
        "group": GroupShape(1, 128),
        "block": GroupShape(128, 128),
    }
    for scheme, shape in shapes.items():
        for got, expected in zip(
            QuantFP8(False, shape)(x), reference.quantize(x.cpu(), scheme), strict=True
        ):
            assert_bits(got, expected)
    with pytest.raises(RuntimeError, match="expected one of"):
        QuantFP8(True, GroupShape.PER_TOKEN)
    with pytest.raises(RuntimeError, match="takes a scale"):
        QuantFP8(True, GroupShape.PER_TENSOR)(x)
