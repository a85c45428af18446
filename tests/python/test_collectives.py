"""The collectives, held to the reference in every arrangement of ranks."""

import random
import time

import pytest
import torch
from fp8_support import SCHEMES, assert_quantized, quant_for, quantized
from hypothesis import given
from hypothesis import strategies as st
from ranks import ON_GPU, arrange, arrangements, own_rows, padded
from support import FLOATS, KINDS, SEEDS, assert_bits, layouts, same, to, values

import samebits as sb
from samebits import compat, reference
from samebits.distributed._heap import HeapTransport
from samebits.distributed._transport import Transport

on_gpu = pytest.mark.parametrize("ranks", ON_GPU, indirect=True)


def addends(g, shape, dtype=torch.bfloat16, kind="ordinary", seed=0, accumulate=None):
    """This rank's input, and the sum of all."""
    xs = [values(shape, dtype, kind, seed + 2 * rank) for rank in range(g.world_size)]
    total = reference.tree([x.to(accumulate or dtype) for x in xs]).to(dtype)
    return xs[g.rank].to(g.device), total


def follow_the_tree(g, shape, dtype, kind="special", seed=0, accumulate=None):
    x, total = addends(g, shape, dtype, kind, seed, accumulate)
    before = x.clone()
    rows = g.reduce_scatter(x, accumulate=accumulate)
    assert_bits(rows, own_rows(g, total))
    assert_bits(g.all_gather(rows), padded(g, total))
    assert_bits(g.all_reduce(x, accumulate=accumulate), total)
    assert same(x, before)


@given(
    world=st.integers(2, 16),
    shape=st.tuples(st.integers(0, 40), st.integers(0, 300)),
    dtype=st.sampled_from(FLOATS),
    kind=KINDS,
    seed=SEEDS,
    accumulate=st.sampled_from([None, torch.float32]),
)
def test_any_world_follows_the_tree(device, world, shape, dtype, kind, seed, accumulate):
    scenario = follow_the_tree, shape, dtype, kind, seed, accumulate
    arrange("cpu-threads" if device == "cpu" else "gpu-streams", world).run(
        *scenario, heap_size=1 << 16
    )


def any_shape(g):
    for seed, shape in enumerate([(1,), (0, 128), (5, 0), (3, 5), (19, 77), (6, 2, 9), (9, 70001)]):
        for dtype in FLOATS:
            follow_the_tree(g, shape, dtype, seed=seed)
        follow_the_tree(g, shape, torch.bfloat16, accumulate=torch.float32)
    x, total = addends(g, ())
    assert_bits(g.all_reduce(x), total)


def test_any_shape_follows_the_tree(ranks):
    ranks.run(any_shape)


def in_place_or_strided(g):
    for shape in (8, 33), (8, 70000):
        x, total = addends(g, shape)
        y = x.clone()
        assert g.all_reduce(y, out=y) is y
        assert_bits(y, total)
        y = x.clone()
        own = y.chunk(g.world_size)[g.rank]
        g.all_gather(g.reduce_scatter(y, out=own), out=y)
        assert_bits(y, total)
    x, total = addends(g, (8, 33))
    for y in layouts(x):
        assert_bits(g.reduce_scatter(y), own_rows(g, total))
        g.all_reduce(y, out=y)
        assert_bits(y, total)
    assert_bits(g.all_reduce(x[:1, 3]), total[:1, 3])
    assert_bits(g.reduce_scatter(x[:1, 3]), own_rows(g, total[:1, 3]))
    assert same(g.all_gather(x[0, 0].expand(1))[g.rank], x[0, 0])
    assert_bits(g.all_reduce(x[:1].expand(3, -1)), total[:1].expand(3, -1))


def test_in_place_or_strided(ranks):
    ranks.run(in_place_or_strided)


def repeated_rows(g):
    group = compat.GroupCoordinator(g)
    assert (group.rank_in_group, group.world_size) == (g.rank, 4)
    if group.device_group is not None:
        assert group.device_group.rank() == g.rank
    for dtype in FLOATS:
        row, total = addends(g, (1, 2048), dtype)
        for rows in 1, 2, 3, 8, 32, 128:
            x, out = row.repeat(4 * rows, 1), row.new_empty(rows, 2048)
            group.reduce_scatter_tensor(out, x)
            assert_bits(out, total.expand(rows, -1))
            if x.is_cuda:
                graph = torch.cuda.CUDAGraph()
                with group.graph_capture() as c, torch.cuda.graph(graph, stream=c.stream):
                    group.reduce_scatter_tensor(out, x)
                out.zero_()
                g.barrier()
                graph.replay()
                g.barrier()
                assert_bits(out, total.expand(rows, -1))
            assert same(x, row.expand_as(x))


def test_every_row_on_every_rank_at_every_size_is_the_same(ranks):
    ranks.run(repeated_rows)


def padded_tokens(g):
    x, total = addends(g, (5, 16))
    compat.set_tp_group(g)
    assert compat.get_tp_group().rank_in_group == g.rank
    assert_bits(compat.sp_reduce_scatter(x), own_rows(g, total))
    stacked, total = addends(g, (4, 2, 3))
    out = g.reduce_scatter_tensor(stacked.new_empty(2, 3), stacked)
    assert_bits(out, total[g.rank])
    gathered = compat.get_tp_group().all_gather_into_tensor(torch.empty_like(stacked), out)
    assert_bits(gathered, total)
    g.barrier()
    compat.set_tp_group(None)


def test_compat_pads_tokens_and_takes_stacked_parts(ranks):
    ranks.run(padded_tokens)


def cancelling(g):
    x = torch.full((4, 9), [2.0**24, 1.0, -(2.0**24), 1.0][g.rank], device=g.device)
    return [result.unique().tolist() for result in (g.all_reduce(x), g.reduce_scatter(x))]


def test_order_does_not_follow_the_rank(ranks):
    assert ranks.run(cancelling) == [[[1.0], [1.0]]] * 4


def growing(g):
    row, total = addends(g, (1, 4096))
    for rows in 1, 4, 16, 128, 300:
        assert_bits(g.all_reduce(row.expand(rows, -1)), total.expand(rows, -1))


def test_order_does_not_follow_the_size(ranks):
    ranks.run(growing, heap_size=2 << 20)


def delayed(g, rounds=200):
    delays = random.Random(g.rank)
    results = []
    for seed in range(rounds):
        x, total = addends(g, (g.world_size, 1 + seed % 50), FLOATS[seed % 3], seed=100 * seed)
        time.sleep(delays.random() / 2000)
        if x.is_cuda:
            torch.cuda._sleep(delays.randrange(400_000))
        results.append(
            (g.reduce_scatter(x), own_rows(g, total)) if seed % 2 else (g.all_reduce(x), total)
        )
    for result in results:
        assert_bits(*result)


def test_order_does_not_follow_arrival(ranks):
    ranks.run(delayed, 50 if ranks.takes_turns else 200)


@pytest.mark.parametrize("name", arrangements("cpu-threads", "cpu-processes", "gpu-streams"))
def test_order_does_not_follow_arrival_on_eight_ranks(name):
    with arrange(name, 8) as ranks:
        ranks.run(delayed)


def from_the_heap(g):
    x, total = addends(g, (64, 10000))
    lent = g.empty(x.shape, x.dtype).copy_(x)
    for y in lent, lent if g.rank % 2 else x:
        assert_bits(g.all_reduce(y), total)
        assert_bits(g.reduce_scatter(y), own_rows(g, total))
        assert same(g.all_gather(y).chunk(g.world_size)[g.rank], x)
    assert_bits(g.all_reduce(lent, out=lent), total)


def test_tensors_in_the_heap_give_the_same(ranks):
    ranks.run(from_the_heap)


def test_a_tensor_in_the_heap_outlives_its_group(device):
    kept = sb.launch(lambda g: g.empty(1000, torch.float32).fill_(g.rank), 2, device=device)
    assert [tensor.sum().item() for tensor in kept] == [0, 1000]


def normalized(g, x, weight, residual, gather):
    """What `reduce_scatter_norm` gives if x is the sum, and `residual` has all ranks' rows."""
    total = padded(g, x) if residual is None else padded(g, x) + residual
    y = reference.rms_norm(total, weight)
    return y[: len(x)] if gather else own_rows(g, y), own_rows(g, total)


def fused_norm(g):
    draw = random.Random(0)
    for seed, (shape, scheme) in enumerate(
        (shape, scheme)
        for shape in [(3, 77), (131, 256), (6, 7168), (0, 128)]
        for scheme in [None, *SCHEMES] * 2
    ):
        dtype, gather = draw.choice(FLOATS), seed // 7 % 2 == 1
        x, summed = addends(g, shape, dtype, seed=seed)
        weight = values(shape[-1:], draw.choice(FLOATS), seed=1) if draw.random() < 0.8 else None
        residual = values(padded(g, summed).shape, dtype, seed=3) if draw.random() < 0.5 else None
        y, total = normalized(g, summed, weight, residual, gather)
        result = g.reduce_scatter_norm(
            x,
            *to(g.device, weight),
            residual=None if residual is None else own_rows(g, residual).to(g.device),
            quant=scheme and quant_for(scheme, g.device),
            gather=gather,
        )
        if residual is not None:
            result, new_residual = result
            assert_bits(new_residual, total)
        if scheme is None:
            assert_bits(result, y)
        else:
            assert_quantized(result, quantized(y, scheme))


def test_fused_norm_equals_its_stages(ranks):
    ranks.run(fused_norm)


def test_a_transport_needs_only_the_primitives(monkeypatch):
    def body(g):
        fused_norm(g)
        x, weight = values((5, 64), torch.bfloat16), values((8, 64), torch.bfloat16, seed=1)
        own = x.chunk(2, 1)[g.rank], weight.chunk(2, 1)[g.rank]
        assert_bits(g.linear_all_reduce(*own, shards=2), sb.linear(x, weight, shards=2))

    for name in "fused_norm", "fused_linear":
        monkeypatch.setattr(HeapTransport, name, getattr(Transport, name))
    sb.launch(body, 2)


@pytest.mark.parametrize("scheme", ["static", "token", "block"])
@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float16])
def test_norm_with_a_gradient_or_a_mixed_residual_equals_its_stages(scheme, residual_dtype):
    def body(g):
        x, summed = addends(g, (6, 128))
        residual, quant = values((6, 128), residual_dtype, seed=3), quant_for(scheme, "cpu")
        expected, total = sb.add_rms_norm(summed, residual, quant=quant)
        y, own_total = g.reduce_scatter_norm(
            x.requires_grad_(), residual=own_rows(g, residual), quant=quant, gather=True
        )
        assert own_total.requires_grad
        assert_bits(own_total.detach(), own_rows(g, total))
        assert_bits(y.dequantize(), expected.dequantize())

    sb.launch(body, 2)


def one_scale_for_each_rank(g):
    x, summed = addends(g, (32, 7168), torch.float16)
    q = g.reduce_scatter_norm(x, quant="tensor")
    data, scales = g.all_gather(q.data), g.all_gather(q.scale.view(1))
    for rank, y in enumerate(reference.rms_norm(summed).chunk(g.world_size)):
        scale = (y.float().abs().max() / 448).clamp(min=1e-8)
        assert_bits(scales[rank], scale)
        assert_bits(data.chunk(g.world_size)[rank], reference.to_e4m3(y, scale))


def test_rows_of_a_rank_can_share_a_scale(ranks):
    ranks.run(one_scale_for_each_rank)


def gradients(g):
    def pipeline(xs, weight, residual):
        """The sum of all ranks' losses, on one."""
        total = padded(g, sum(xs)) + residual
        y = torch.nn.functional.rms_norm(total, (24,), weight, 1e-6)[:6]
        return sum((y * direction).sum() for direction in directions) + total.square().sum()

    directions = [values((6, 24), torch.float32, seed=50 + rank) for rank in range(g.world_size)]
    xs = [values((6, 24), torch.float32, seed=rank).requires_grad_() for rank in range(4)]
    weight = values((24,), torch.float32, seed=9).requires_grad_()
    residual = values((8, 24), torch.float32, seed=8).requires_grad_()
    pipeline(xs, weight, residual).backward()

    own = xs[g.rank], weight, own_rows(g, residual)
    x, w, r = (t.detach().to(g.device).requires_grad_() for t in own)
    y, total = g.reduce_scatter_norm(x, w, residual=r, gather=True)
    with torch.no_grad():
        assert same(y.detach(), g.reduce_scatter_norm(x, w, residual=r, gather=True)[0])
    ((y * directions[g.rank].to(g.device)).sum() + total.square().sum()).backward()
    close = {"atol": 1e-4, "rtol": 1e-4, "check_device": False}
    torch.testing.assert_close(x.grad, xs[g.rank].grad, **close)
    torch.testing.assert_close(g.all_reduce(w.grad), weight.grad, **close)
    torch.testing.assert_close(r.grad, own_rows(g, residual.grad), **close)

    x.grad = None
    g.all_reduce(x).backward(directions[g.rank].to(g.device))
    assert_bits(x.grad, reference.tree(directions))


def test_gradients_are_those_of_the_sum_of_all_losses(ranks):
    ranks.run(gradients)


def compiled(g):
    def steps(a, b):
        # The ranks need these in different orders, and only one needs the third at all.
        first, second, third = g.all_reduce(a), g.reduce_scatter(b), g.all_reduce(b)
        q = g.reduce_scatter_norm(a, quant="token", gather=True)
        again = g.all_reduce(a) if g.rank % 2 else g.all_reduce(a.view(a.shape))
        return [second, first, q.data, again] if g.rank else [first, third, second, q.scale]

    (a, _), (b, _) = addends(g, (8, 64)), addends(g, (12, 8), seed=9)
    expected = steps(a, b)
    actual = torch.compile(steps, fullgraph=True)(a, b)
    assert all(same(*pair) for pair in zip(actual, expected, strict=True))


def test_compiled_collectives_keep_their_order(ranks):
    ranks.run(compiled)


def replayed(g):
    def steps():
        q = g.reduce_scatter_norm(large, quant="token", gather=True)
        return g.all_reduce(small), g.all_reduce(large), q

    shapes = (4, 64), (200, 2048)
    small, large = (addends(g, shape)[0] for shape in shapes)
    graph = torch.cuda.CUDAGraph()
    with g.graph_capture() as capture:
        steps()
        with torch.cuda.graph(graph, stream=capture.stream):
            results = steps()
    for seed in 10, 20, 30:
        xs, sums = zip(*(addends(g, shape, seed=seed) for shape in shapes), strict=True)
        small.copy_(xs[0])
        large.copy_(xs[1])
        g.barrier()
        graph.replay()
        assert_bits(g.all_reduce(small), sums[0])
        g.barrier()
        assert_bits(results[0], sums[0])
        assert_bits(results[1], sums[1])
        assert_quantized(results[2], quantized(reference.rms_norm(sums[1]), "token"))


@on_gpu
def test_graphs_replay_with_new_inputs(ranks):
    ranks.run(replayed)


@pytest.mark.parametrize("name", arrangements("gpu-processes"))
def test_graphs_replay_with_expandable_segments(name):
    with arrange(name, 2, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True") as ranks:
        ranks.run(replayed)


def on_two_streams(g):
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    cases = [addends(g, (8, 512), seed=10 * i) for i in range(6)]
    g.barrier()
    results = []
    for i, (x, _) in enumerate(cases):
        with torch.cuda.stream(streams[i % 2]):
            torch.cuda._sleep(2_000_000 * ((i + g.rank) % 2))
            results.append(g.all_reduce(x))
    g.synchronize()
    for result, (_, total) in zip(results, cases, strict=True):
        assert_bits(result, total)


@on_gpu
def test_two_streams_without_ordering_get_the_right_sums(ranks):
    ranks.run(on_two_streams)


def test_one_rank_keeps_its_input(device):
    x = values((5, 16), torch.float16).to(device)

    def alone(g):
        return g.all_reduce(x), g.reduce_scatter(x), g.all_gather(x), g.reduce_scatter_norm(x)

    [(*copies, y)] = sb.launch(alone, 1, device=device)
    assert all(same(copy, x) and copy.data_ptr() != x.data_ptr() for copy in copies)
    assert_bits(y, reference.rms_norm(x.cpu()))
