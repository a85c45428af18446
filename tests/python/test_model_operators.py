"""RoPE, and the operators that only converted models call."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FLOATS, KINDS, SEEDS, WIDTHS, assert_bits, layouts, same, to, values

import samebits as sb
from samebits import reference

OPS = torch.ops.samebits


def exact_rope(x, positions, frequencies, factor):
    angles = positions.double()[..., None, None] * frequencies.double()
    turned = torch.complex(*x.double().tensor_split(2, -1)) * factor * (1j * angles).exp()
    return torch.cat([turned.real, turned.imag], -1)


def test_reference_rope_is_accurate_at_any_position():
    positions, frequencies = torch.arange(0, 4_000_000, 997), 0.8 ** torch.arange(64.0)
    x = F.pad(torch.ones(len(positions), 1, 64), (0, 64))
    got = reference.rope(x, positions, frequencies)
    assert (got - exact_rope(x, positions, frequencies, 1)).abs().max() < 1.2e-7
    assert torch.equal(got[0], x[0])


@settings(max_examples=20)
@given(
    shape=st.tuples(*(st.integers(0, n) for n in (2, 5, 9)), st.sampled_from([2, 6, 64, 128])),
    dtype=st.sampled_from(FLOATS),
    factor=st.sampled_from([1.0, 1.1386]),
    kind=KINDS,
    seed=SEEDS,
)
def test_rope_equals_the_reference(target, shape, dtype, factor, kind, seed):
    q, k = values(shape, dtype, kind, seed), values((*shape[:2], 1, shape[3]), dtype, seed=seed)
    positions = (values(shape[:2], torch.float32, seed=seed) * 10 ** (seed % 8)).long()
    frequencies = values((shape[3] // 2,), torch.float32, seed=seed + 1)
    for got, x in zip(
        OPS.rope(*to(target, q, k, positions, frequencies), factor), (q, k), strict=True
    ):
        assert_bits(got, reference.rope(x, positions, frequencies, factor))


def test_rope_takes_any_strides_and_has_the_exact_gradient(device):
    q = values((2, 3, 5, 64), torch.float32).to(device).requires_grad_()
    angles = *to(device, torch.arange(3).int().expand(2, 3), 0.9 ** torch.arange(32.0)), 1.5
    result = OPS.rope(q, q[:, :, :2], *angles)[0]
    assert all(same(OPS.rope(x, x, *angles)[1], result) for x in layouts(q.detach()))
    gradients = (torch.autograd.grad(y.sin().sum(), q) for y in (result, exact_rope(q, *angles)))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("pairs", [32, 8, 3])
def test_public_rope_turns_the_first_values_and_copies_the_rest(device, pairs):
    q, k = (values((2, 5, heads, 64), torch.bfloat16, seed=heads) for heads in (4, 2))
    positions, frequencies = torch.arange(7, 12), 0.8 ** torch.arange(float(pairs))
    results = sb.rope(*to(device, q, k, positions, frequencies), factor=1.25)
    packed = sb.rope(*to(device, q[1], k[1], positions, frequencies), factor=1.25)
    for x, got, alone in zip((q, k), results, packed, strict=True):
        turned = reference.rope(x[..., : 2 * pairs], positions, frequencies, 1.25)
        assert_bits(got, torch.cat([turned, x[..., 2 * pairs :]], -1))
        assert same(alone, got[1])


def test_public_rope_compiles_and_has_the_exact_gradient():
    q, angles = values((3, 2, 16), torch.float32).requires_grad_(), (torch.arange(3), torch.ones(4))
    got = torch.compile(sb.rope, backend="aot_eager", fullgraph=True)(q, q, *angles)[0]
    exact = torch.cat([exact_rope(q[..., :8], *angles, 1), q[..., 8:]], -1)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), q) for y in (got, exact)))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"k": torch.ones(3, 1, 4)}, "with the same dim"),
        ({"positions": torch.arange(4)}, r"positions has shape \[4\]; expected \[3\]"),
        ({"positions": torch.ones(3)}, "positions"),
        ({"frequencies": torch.ones(5)}, "expected 1 to 4 values"),
        ({"frequencies": torch.ones(4).half()}, "frequencies is fp16"),
        ({"frequencies": torch.ones(4, requires_grad=True)}, "requires a gradient"),
    ],
)
def test_public_rope_refuses(changes, words):
    x = torch.ones(3, 1, 8)
    arguments = {"q": x, "k": x, "positions": torch.arange(3), "frequencies": torch.ones(4)}
    with pytest.raises(RuntimeError, match=f"rope: .*{words}"):
        sb.rope(**arguments | changes)


@settings(max_examples=20)
@given(width=WIDTHS, dtype=st.sampled_from(FLOATS), kind=KINDS, seed=SEEDS)
def test_add_and_silu_mul_of_two_tensors_equal_the_reference(device, width, dtype, kind, seed):
    a, b = (values((3, width), dtype, kind, seed + i) for i in (0, 2))
    assert_bits(OPS.add(*to(device, a, b)), a + b)
    assert_bits(OPS.silu_mul_apart(*to(device, a, b)), reference.silu_mul(torch.cat([a, b], 1)))


def test_two_tensors_have_to_match():
    with pytest.raises(RuntimeError, match=r"add: residual has shape \[3\]; expected \[2\]"):
        OPS.add(torch.ones(2), torch.ones(3))
    with pytest.raises(RuntimeError, match="silu_mul: up is fp16; expected fp32"):
        OPS.silu_mul_apart(torch.ones(2), torch.ones(2).half())
