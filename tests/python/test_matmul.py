"""sb.matmul and sb.linear."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, HALVES, KINDS, SEEDS, assert_bits, layouts, same, to, values

import samebits as sb
from samebits import reference

SHAPES = [
    ((32, 64), (64, 16)),
    ((32, 64), (4, 64, 16)),
    ((4, 32, 64), (64, 16)),
    ((2, 3, 32, 64), (64, 16)),
    ((4, 32, 64), (4, 64, 16)),
    ((2, 32, 64), (3, 2, 64, 16)),
    ((1, 2, 32, 64), (2, 64, 16)),
    ((1, 2, 32, 64), (4, 2, 64, 16)),
    ((32, 64), (2, 3, 64, 16)),
    ((32, 64), (2, 1, 3, 64, 16)),
    ((2, 1, 3, 32, 64), (64, 16)),
    ((2, 1, 3, 7, 64), (1, 2, 3, 64, 5)),
    ((5, 1, 64), (5, 64, 1)),
    ((32, 64), (64,)),
    ((3, 5, 64), (64,)),
    ((64,), (64, 16)),
    ((64,), (3, 64, 16)),
    ((64,), (64,)),
    ((0, 128), (128, 8)),
    ((3, 128), (128, 0)),
    ((0, 3, 8), (1, 8, 8)),
    ((3, 0), (0, 5)),
]


def reference_matmul(a, b, shards=1):
    left, right = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left, right = (t.expand(*batch, -1, -1)[None].flatten(0, -3) for t in (left, right))
    out = a.new_empty(len(left), left.shape[1], right.shape[2])
    for item, x, w in zip(out, left, right, strict=True):
        item.copy_(reference.linear(x, w.T, shards=shards))
    return out.view((a.float() @ b.float()).shape)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_rank_and_broadcast_equals_the_reference(device, dtype):
    for shapes in SHAPES:
        a, b = (values(shape, dtype, seed=i) for i, shape in enumerate(shapes))
        got = sb.compat.matmul_batch_invariant(*to(device, a, b))
        assert_bits(got, reference_matmul(a, b))
        torch.testing.assert_close(got.cpu().float(), a.float() @ b.float(), rtol=1e-2, atol=1e-2)
        assert_bits(sb.matmul(*to(device, a, b), shards=4), reference_matmul(a, b, 4))


@given(
    sizes=st.tuples(st.integers(0, 9), st.integers(0, 40), st.integers(0, 50)),
    shards=st.sampled_from([1, 2, 3, 8]),
    dtype=st.sampled_from(FLOATS),
    out_dtype=st.sampled_from([None, *FLOATS]),
    kind=KINDS,
    seed=SEEDS,
)
def test_linear_equals_the_reference(device, sizes, shards, dtype, out_dtype, kind, seed):
    m, n, k = *sizes[:2], sizes[2] * shards
    shapes = [(m, k), (n, k), (n,)]
    x, w, bias = (values(shape, dtype, kind, seed + 2 * i) for i, shape in enumerate(shapes))
    got = sb.linear(*to(device, x, w, bias), shards=shards, out_dtype=out_dtype)
    assert_bits(got, reference.linear(x, w, bias, shards, out_dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_item_is_the_same_alone_and_in_a_batch(device, dtype):
    a, b = to(device, values((8, 48, 256), dtype), values((8, 256, 72), dtype, seed=1))
    assert same(sb.matmul(a, b)[3], sb.matmul(a[3], b[3]))


@pytest.mark.parametrize("dtype", HALVES)
def test_row_is_the_same_in_any_batch(device, dtype):
    a, b = to(device, values((2048, 2048), dtype), values((2048, 2048), dtype, seed=1))
    alone = sb.matmul(a[:1], b)
    for right in (b, b.T.contiguous().T):
        for m in (1, 8, 32, 256, 2048):
            assert same(sb.matmul(a[:m], right)[:1], alone)


@pytest.mark.parametrize("dtype", FLOATS)
def test_row_is_the_same_at_any_position_on_both_sides_of_every_tile(device, dtype):
    row, w = to(device, values((1, 256), dtype), values((264, 256), dtype, seed=1))
    alone = sb.linear(row, w, shards=2)
    for m in [edge + step for edge in (8, 16, 64, 128, 256, 512, 1024) for step in (-1, 0, 1)]:
        assert same(sb.linear(row.repeat(m, 1), w, shards=2), alone.expand(m, -1))


@pytest.mark.parametrize(("m", "n", "k"), [(256, 1076, 1152), (256, 1152, 1076), (40, 24, 64)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_strides_and_alignment_change_nothing(device, m, n, k, dtype):
    a, b = values((m, k), dtype), values((k, n), dtype, seed=1)
    expected = sb.matmul(a, b)
    a, b = to(device, a, b)
    assert same(sb.matmul(a, b), expected)
    for other_a, other_b, out in zip(*map(layouts, (a, b, expected.to(device) * 0)), strict=True):
        assert same(sb.matmul(other_a, b), expected)
        assert same(sb.matmul(a, other_b), expected)
        assert same(sb.matmul(a, b, out=out), expected)
    assert same(sb.matmul(a[:1].expand(3, 5, -1), b), expected[:1].expand(3, 5, -1))
    assert same(sb.matmul(a, b[:, :1].expand(-1, 9)), expected[:, :1].expand(-1, 9))


def test_fp32_output_hides_no_rounding(device):
    a, b = to(device, torch.tensor([256.0, 1.0]).bfloat16(), torch.ones(2).bfloat16())
    assert sb.matmul(a, b, out_dtype=torch.float32).item() == 257


def test_out_may_be_empty_or_an_input_and_counts_as_a_write(device):
    a, b = to(device, *(values((64, 64), torch.bfloat16, seed=seed) for seed in (0, 1)))
    expected = sb.matmul(a, b)
    out = a.new_empty(0)
    assert sb.matmul(a, b, out=out) is out
    assert same(out, expected)
    version = a._version
    assert same(sb.matmul(a, b, out=a), expected)
    assert a._version > version


def test_autocast_applies_as_it_does_to_torch(device):
    x, w = to(device, values((4, 64), torch.float32), values((8, 64), torch.float32, seed=1))
    expected = sb.linear(x.bfloat16(), w.bfloat16())
    with torch.autocast(device, torch.bfloat16):
        assert same(sb.linear(x, w), expected)
        assert same(sb.matmul(x, w.T), expected)


def test_offsets_past_32_bits(device):
    """The rows are far apart, and nothing between them is touched."""
    x, w = to(device, values((3, 64), torch.bfloat16), values((16, 64), torch.bfloat16, seed=1))
    memory = x.new_empty(2**32 + 4096)
    for stride in (2**31 + 8, 2**31 + 9):
        spread = memory.as_strided((3, 64), (stride, 1)).copy_(x)
        out = memory.as_strided((3, 16), (stride, 1), 1024)
        assert same(sb.linear(spread, w), sb.linear(x, w))
        assert same(sb.linear(w, spread), sb.linear(w, x))
        assert same(sb.matmul(x, w.T, out=out), sb.linear(x, w))
        assert same(sb.matmul(w[:2], spread[:, :, None]), sb.matmul(w[:2], x[:, :, None]))
        for op in (sb.rms_norm, sb.softmax, lambda t: sb.sum(t, 0)):
            assert same(op(spread), op(x))


@pytest.mark.gpu
def test_output_of_more_than_2_to_the_31_elements():
    x = torch.randn(65536, 64, device="cuda").bfloat16()
    w = torch.randn(34816, 64, device="cuda").bfloat16()
    y = sb.linear(x, w)
    assert same(y[-1:], sb.linear(x[-1:], w))
    assert same(sb.rms_norm(y)[-1:], sb.rms_norm(y[-1:]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FLOATS)
def test_batch_is_one_launch_with_no_copy_in_either_layout(dtype):
    a = torch.randn(4, 1, 96, 128, device="cuda").to(dtype)
    b = torch.randn(3, 128, 256, device="cuda").to(dtype)
    for right in (b, b.mT.contiguous().mT):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            sb.matmul(a, right)
            torch.cuda.synchronize()
        (kernel,) = (e.name for e in profile.events() if e.device_type.name == "CUDA")
        assert ("fma" if dtype == torch.float32 else "wgmma") in kernel


def test_errors_name_the_operation_and_the_values(device):
    x = torch.ones(2, 12, device=device)
    w = torch.ones(3, 12, device=device)
    for call, words in [
        (lambda: sb.matmul(x, w), r"matmul: a has shape \[2, 12\] and b has shape \[3, 12\]"),
        (lambda: sb.matmul(x.expand(2, 2, 12), w.T.expand(3, 12, 3)), "do not broadcast"),
        (lambda: sb.matmul(x[0, 0], x), r"matmul: a has shape \[\]"),
        (lambda: sb.matmul(x, w.T.half()), "matmul: b is fp16; expected fp32"),
        (lambda: sb.matmul(x.long(), w.T.long()), "matmul: . is int64; expected bf16, fp16 or"),
        (lambda: sb.matmul(x, w.T, out_dtype=torch.float64), "matmul: out_dtype is float64"),
        (lambda: sb.matmul(x, w.T, out=x), r"matmul: out has shape \[2, 12\]; expected \[2, 3\]"),
        (lambda: sb.matmul(x, w.T, out=x[:, :3].half()), "matmul: out is torch.float16"),
        (lambda: sb.matmul(x, w.T, out=x[:, :1].clone().expand(2, 3)), "share one address"),
        (lambda: sb.matmul(x.clone().requires_grad_(), w.T, out=x[:, :3]), "no gradient"),
        (lambda: sb.linear(x, w.T), r"linear: x has shape \[2, 12\] and weight has shape \[12, 3"),
        (lambda: sb.linear(x, w[0]), r"linear: .* weight has shape \[12\]"),
        (lambda: sb.linear(x, w, x[0]), r"linear: bias has shape \[12\]; expected \[3\]"),
        (lambda: sb.linear(x, w, shards=5), "linear: shards=5 does not divide K=12; use 3, 4 or"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()


@pytest.mark.gpu
def test_tensors_on_two_devices_are_refused():
    x = torch.ones(2, 8)
    with pytest.raises(RuntimeError, match=r"linear: weight is on cpu, but .* on cuda:0"):
        sb.linear(x.cuda(), x)
    with pytest.raises(RuntimeError, match=r"rms_norm: weight is on cuda:0, but .* on cpu"):
        sb.rms_norm(x, x[0].cuda())


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "is_copied"), [(512, False), (516, True)])
def test_operands_of_a_weights_gradient_are_read_where_they_lie(m, is_copied):
    a, b = values((2000, m), torch.bfloat16), values((2000, 256), torch.bfloat16, seed=1)
    wanted = sb.matmul(a.mT, b)
    a, b = to("cuda", a, b)
    for product in sb.matmul, lambda x, y: sb.linear(x, y.mT):
        torch.cuda.reset_peak_memory_stats()
        got = product(a.mT, b)
        scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        assert (scratch >= a.nbytes) == is_copied
        assert same(got.cpu(), wanted)
