"""The reference's quantized operations, on `sb.Quantized` tensors of the CPU."""

import torch
from support import assert_bits, same

import samebits as sb
from samebits import reference

COMPUTED = ["tensor", "token", "group", "block", "mxfp8"]
SCHEMES = ["static", *COMPUTED]
STATIC_SCALE = 0.03


def quant_for(scheme, device="cpu"):
    """What to pass as `quant`."""
    return torch.tensor([[STATIC_SCALE]], device=device) if scheme == "static" else scheme


def quantized(x, scheme):
    if scheme == "static":
        scale = quant_for(scheme)
        return sb.Quantized(reference.to_e4m3(x, scale), scale, scheme, x.dtype)
    return sb.Quantized(*reference.quantize(x, scheme), scheme, x.dtype)


def dequantized(q, dtype):
    return reference.dequantize(q.data, q.scale, q.scheme.replace("static", "tensor"), dtype)


def quantized_linear(x, w, bias=None, shards=1, out_dtype=None):
    out_dtype = out_dtype or x.dtype
    if w.scheme == "mxfp8":
        wide = (reference.dequantize_mxfp8(q.data, q.scale) for q in (x, w))
        return reference.linear(*wide, bias, shards, out_dtype)
    grouped = bool({x.scheme, w.scheme} & {"group", "block"})
    return reference.fp8_linear(x.data, x.scale, w.data, w.scale, bias, shards, out_dtype, grouped)


def assert_quantized(actual, expected):
    """`expected` comes from the reference."""
    assert (actual.scheme, actual.dtype) == (expected.scheme, expected.dtype)
    assert_bits(actual.scale, expected.scale)
    assert_bits(actual.data, expected.data)


def same_quantized(a, b):
    return a.scheme == b.scheme and same(a.data, b.data) and same(a.scale, b.scale)
