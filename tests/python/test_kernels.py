"""The kernels, held to the reference on every target."""

import ctypes

import bridge
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import FLOATS, HALVES, KINDS, ROOT, SEEDS, WIDTHS, assert_bits, to, values

import samebits as sb
from samebits import reference


def test_sweep_of_instruction_sets_switches_the_library_that_the_package_runs():
    """A library's handle finds a symbol in whichever of its dependencies has it."""
    set_num_threads = "_ZN8samebits15set_num_threadsEi"
    paths = f"{sb.cmake_prefix_path}/lib/libsamebits_torch.so", bridge.PATH
    of_package, of_bridge = (
        ctypes.cast(getattr(ctypes.CDLL(path), set_num_threads), ctypes.c_void_p).value
        for path in paths
    )
    assert of_package == of_bridge


def test_reference_reproduces_the_hardware():
    vectors = load_file(ROOT / "tests/data/hopper_vectors.safetensors")
    compared, one = 0, torch.ones(1, 1)
    for name, recorded in vectors.items():
        case, _, role = name.rpartition(".")
        if role not in ("y", "promoted"):
            continue
        x, w = vectors[f"{case}.x"], vectors[f"{case}.w"]
        if role == "y":
            got = reference.chain(x, w)
        else:
            got = reference.fp8_linear(x, one, w, one, out_dtype=torch.float32)
        assert torch.equal(reference.bits(got), recorded.view(torch.int32)), name
        compared += recorded.numel()
    assert compared == 17216


@pytest.mark.parametrize("name", ["exp", "log"])
def test_reference_exp_and_log_are_within_two_ulp(name):
    x = torch.cat(
        [values((200_000,), torch.float32, "patterns"), torch.linspace(-110, 90, 200_001)]
    )
    got, exact = getattr(reference, name)(x), getattr(torch, name)(x.double())
    finite = exact.float().isfinite()
    ulp = 2.0 ** (torch.frexp(exact).exponent.double() - 24).where(exact != 0, -149).clamp(min=-149)
    assert ((got - exact).abs() / ulp)[finite].max() < 2
    assert torch.equal(reference.bits(got[~finite]), reference.bits(exact.float()[~finite]))
    assert reference.exp(torch.tensor([0, -torch.inf])).tolist() == [1, 0]
    assert reference.log(torch.tensor([1.0, 0.0])).tolist() == [0, -torch.inf]


@given(
    m=st.integers(0, 20),
    n=st.integers(0, 70),
    length=st.one_of(st.integers(0, 150), st.sampled_from([8, 16, 64, 136, 264])),
    shards=st.sampled_from([1, 1, 2, 3, 5, 8]),
    dtype=st.sampled_from(FLOATS),
    out_dtype=st.sampled_from([None, *FLOATS]),
    bias_dtype=st.sampled_from([None, *FLOATS]),
    kinds=st.tuples(KINDS, KINDS),
    seed=SEEDS,
)
def test_linear_equals_the_reference(
    target, m, n, length, shards, dtype, out_dtype, bias_dtype, kinds, seed
):
    x = values((m, length * shards), dtype, kinds[0], seed)
    w = values((n, length * shards), dtype, kinds[1], seed + 2)
    bias = bias_dtype and values((n,), bias_dtype, kinds[0], seed + 4)
    got = bridge.linear(*to(target, x, w, bias), shards=shards, out_dtype=out_dtype)
    assert_bits(got, reference.linear(x, w, bias, shards, out_dtype))


@given(
    rows=st.integers(0, 5),
    width=WIDTHS,
    dtype=st.sampled_from(FLOATS),
    weight_dtype=st.sampled_from([None, *FLOATS]),
    eps=st.sampled_from([0.0, 1e-6, 1e-5, 1e-40]),
    kinds=st.tuples(KINDS, KINDS),
    seed=SEEDS,
)
def test_rms_norm_equals_the_reference(target, rows, width, dtype, weight_dtype, eps, kinds, seed):
    x = values((rows, width), dtype, kinds[0], seed)
    weight = weight_dtype and values((width,), weight_dtype, kinds[1], seed + 1)
    assert_bits(bridge.rms_norm(*to(target, x, weight), eps), reference.rms_norm(x, weight, eps))


@pytest.mark.parametrize("dtype", [*HALVES, reference.E4M3])
def test_conversions_round_to_nearest_even(dtype):
    every = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype in HALVES else torch.int8)
    every = every.view(dtype)
    assert_bits(bridge.convert(every, torch.float32), every.float())
    ties = ((every[:-1].double() + every[1:].double()) / 2).float()
    beside = [torch.nextafter(ties, torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    x = torch.cat([every.float(), ties, *beside, values((99999,), torch.float32, "patterns")])
    saturated = x if dtype in HALVES else x.clamp(-448, 448)
    assert_bits(bridge.convert(x, dtype), saturated.to(dtype))
