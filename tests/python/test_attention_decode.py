"""Calls with one query in each sequence, which have a kernel of their own on the GPU."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import alone, every_form, indices, sequence, two_forms
from support import layouts, same, to, values

import samebits as sb


@every_form
@pytest.mark.parametrize("group", [1, 7, 8, 9, 16, 17])
def test_decode_has_the_bits_of_prefill_in_any_group(device, dtype, dim, group):
    q, k, v = sequence(1100, 2 * group, 2, dim, dtype, device=device)
    for end in 3, 130, 1100:
        keys = k[:, :end], v[:, :end]
        assert same(alone(q[:, :1], *keys), alone(q[:, :2].flip(1), *keys)[:, 1:]), end


@two_forms
@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("operand", range(3))
def test_what_is_not_finite_spoils_decode_as_it_does_prefill(device, dtype, dim, spoiler, operand):
    q, k, v = tensors = sequence(700, dim=dim, dtype=dtype, device=device)
    tensors[operand][0, [5, 600], [7, 9]] = spoiler
    whole = alone(q, k, v)
    for i in 4, 5, 300, 599, 600, 699:
        end = indices([i + 1], device)
        assert same(alone(q[:, i : i + 1], k, v, key_end=end), whole[:, i : i + 1]), i


@two_forms
def test_strides_and_alignment_change_nothing_in_decode(device, dtype, dim):
    q, k, v = (x[None] for x in sequence(600, dim=dim, dtype=dtype, device=device))
    q = q[:, :, -1:]
    expected = sb.attention(q, k, v)
    for index, x in enumerate((q, k, v)):
        for moved in layouts(x):
            tensors = [moved if i == index else own for i, own in enumerate((q, k, v))]
            assert same(sb.attention(*tensors).contiguous(), expected)
    for out in layouts(torch.zeros_like(expected)):
        assert same(sb.attention(q, k, v, out=out).contiguous(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [100, 700])
def test_decode_has_the_gradients_of_the_cpu(keys):
    q, k, v = sequence(keys)

    def gradients(*tensors):
        inputs = [x.detach().requires_grad_() for x in tensors]
        result = alone(*inputs)
        return torch.autograd.grad(result, inputs, result.detach())

    tensors = q[:, :1], k, v
    assert all(map(same, gradients(*to("cuda", *tensors)), gradients(*tensors)))


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "longest"), [(6, 400), (6, 3000), (70, 3000), (300, 600)])
def test_one_graph_takes_decode_and_prefill_as_an_engine_gives_them(rows, longest):
    q = values((rows, 8, 64), torch.bfloat16)
    k, v = (values((50, 16, 2, 64), torch.bfloat16, seed=seed) for seed in (1, 2))
    generator = torch.Generator().manual_seed(0)
    table = torch.randint(50, (rows, -(-longest // 16)), generator=generator)
    ends = torch.randint(longest, (rows,), generator=generator)
    offsets = torch.arange(rows + 1)

    def attend(q, k, v, offsets, ends, table):
        return sb.attention(q, k, v, cu_seqlens_q=offsets, key_end=ends, block_table=table)

    on_gpu = to("cuda", q, k, v, offsets, ends, table)
    attend(*on_gpu)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = attend(*on_gpu)
    row = torch.arange(rows)
    for counts in row >= 0, (row == 1) * rows, row < 4, (row < 3) * row, row % 3 > 0, row < 0:
        offsets = F.pad(counts.cumsum(0), (1, 0))
        on_gpu[3].copy_(offsets)
        graph.replay()
        assert same(result, attend(q, k, v, offsets, ends, table)), counts


@pytest.mark.gpu
@pytest.mark.parametrize(("kv_heads", "least", "most"), [(4, 0, 40960), (8, 1100, 1600)])
def test_sequences_whose_segments_stay_together_get_the_same_bits(kv_heads, least, most):
    """The first batch has about 4000 segments, and the workspace holds 2048 of these 64 heads. The
    second fills the GPU evenly."""
    q = values((100, 64, 1, 128), torch.bfloat16).cuda()
    k, v = (values((64, 64, kv_heads, 128), torch.bfloat16, seed=seed).cuda() for seed in (1, 2))
    generator = torch.Generator().manual_seed(0)
    table = torch.randint(64, (100, most // 64), generator=generator).cuda()
    ends = torch.randint(least, most, (100,), generator=generator).cuda()

    def attend(rows):
        return sb.attention(q[rows], k, v, key_end=ends[rows], block_table=table[rows])

    apart = torch.cat([attend(slice(first, first + 10)) for first in range(0, 100, 10)])
    assert same(attend(slice(None)), apart)


@pytest.mark.gpu
def test_decode_sees_lengths_that_the_kernel_before_it_writes():
    """It starts while that one, a long product that copies their bits, still runs."""
    q, k, v = (x[None].cuda() for x in sequence(2000))
    q, lengths = q[:, :, :1], [2000, 130, 1024, 300]
    expected = [sb.attention(q, k[:, :, :n], v[:, :, :n]) for n in lengths]
    ones, weights = q.new_ones(1, 1 << 14), q.new_zeros(len(lengths), 8, 1 << 14)
    weights[:, 0, 0] = indices(lengths, "cuda", torch.int16).view(q.dtype)
    end = sb.matmul(ones, weights[0].T)
    graph, results = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for weight in weights:
            sb.matmul(ones, weight.T, out=end)
            results.append(sb.attention(q, k, v, key_end=end.view(torch.int32)[:, 0]))
    for _ in range(20):
        graph.replay()
        assert all(map(same, results, expected))
