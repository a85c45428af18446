"""The C++ library on PyTorch tensors, through ctypes, for what the package does not expose:
the choice of instruction set, and operations that only C++ has."""

import ctypes
import os
from pathlib import Path

import torch

BUILD = Path(os.environ.get("SAMEBITS_BUILD", Path(__file__).parents[2] / "build" / "release"))
PATH = str(BUILD / "lib" / "libsamebits_bridge.so")
_LIBRARY = ctypes.CDLL(PATH)
_DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn]
_Dims = ctypes.c_int64 * 16


class _View(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("dtype", ctypes.c_int),
        ("cuda_index", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("shape", _Dims),
        ("strides", _Dims),
    )


def _views(*tensors):
    return (_View * len(tensors))(
        *(
            (t.data_ptr(), _DTYPES.index(t.dtype), t.get_device(), t.dim(), (*t.shape,), t.stride())
            for t in tensors
        )
    )


def _invoke(name, *arguments):
    function = getattr(_LIBRARY, f"bridge_{name}")
    function.restype = ctypes.c_char_p
    return function(*(_views(a) if isinstance(a, torch.Tensor) else a for a in arguments))


def _call(name, *arguments):
    if error := _invoke(name, *arguments):
        raise RuntimeError(error.decode())


def _stream(x):
    return ctypes.c_void_p(torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0)


def gpu_count():
    return _LIBRARY.bridge_gpu_count()


def instruction_sets():
    return _invoke("instruction_sets").decode().split()


def instruction_set():
    return _invoke("instruction_set").decode()


def force_instruction_set(name):
    _call("force_instruction_set", name.encode())


def linear(x, weight, bias=None, *, shards=1, out_dtype=None):
    out = x.new_empty((*x.shape[:-1], len(weight)), dtype=out_dtype)
    _call("linear", out, x, weight, bias, shards, _stream(x))
    return out


def rms_norm(x, weight=None, eps=1e-6):
    out = x.new_empty(x.shape)
    _call("rms_norm", out, x, weight, ctypes.c_float(eps), _stream(x))
    return out


def convert(x, dtype):
    out = x.new_empty(x.shape, dtype=dtype)
    _call("convert", out, x)
    return out
