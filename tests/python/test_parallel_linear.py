"""Products whose K the ranks divide, in every arrangement of ranks."""

import random

import pytest
import torch
from fp8_support import quantized, quantized_linear
from ranks import ON_GPU, THREADS, arrange, error_of, own_rows
from support import assert_bits, layouts, same, values

import samebits as sb
from samebits import reference

# (M, K per rank), of which the CPU takes the first few.
SHAPES = [
    (1, 512),
    (7, 768),
    (129, 512),
    (129, 768),
    (257, 768),
    (1023, 4224),
    (1024, 4224),
    (8191, 4224),
]


def own_slice(g, whole):
    return whole.chunk(g.world_size, -1)[g.rank].to(g.device)


def both(g, *arguments, **options):
    return g.linear_all_reduce(*arguments, **options), g.linear_reduce_scatter(
        *arguments, **options
    )


def assert_both(g, results, expected):
    assert_bits(results[0], expected)
    assert_bits(results[1], own_rows(g, expected))


def follows_the_reference(g, shards):
    for seed, (shape, dtype, out_dtype) in enumerate(
        [
            ((1, 96), torch.bfloat16, None),
            ((13, 96), torch.float16, None),
            ((5, 2, 192), torch.bfloat16, torch.float32),
            ((3, 24), torch.float32, None),
            ((0, 48), torch.bfloat16, None),
            ((3, 0), torch.float16, None),
        ]
    ):
        x, w = values(shape, dtype, seed=seed), values((24, shape[-1]), dtype, seed=10 + seed)
        bias = values((24,), dtype, seed=20) if seed % 2 else None
        expected = reference.linear(x.flatten(0, -2), w, bias, shards, out_dtype).view(
            *shape[:-1], 24
        )
        operands = own_slice(g, x), own_slice(g, w), None if bias is None else bias.to(g.device)
        assert_both(g, both(g, *operands, shards=shards, out_dtype=out_dtype), expected)


def test_every_transport_gives_the_references_bits(ranks):
    ranks.run(follows_the_reference, 8)


@pytest.mark.parametrize("name", THREADS)
@pytest.mark.parametrize(("world", "shards"), [(1, 8), (2, 8), (8, 8), (3, 6)])
def test_every_world_gives_the_references_bits(name, world, shards):
    arrange(name, world).run(follows_the_reference, shards)


def quantized_operands(g):
    x, w = values((5, 512), torch.bfloat16), values((16, 512), torch.bfloat16, seed=1)
    bias = values((16,), torch.float32, seed=2)
    for x_scheme, w_scheme in (
        ("token", "token"),
        ("static", "tensor"),
        ("group", "block"),
        ("mxfp8", "mxfp8"),
    ):
        qx, qw = quantized(x, x_scheme), quantized(w, w_scheme)
        expected = quantized_linear(qx, qw, bias, shards=4)
        for left in [qx, x][: 1 + (x_scheme in ("group", "mxfp8"))]:
            operands = own_slice(g, left), own_slice(g, qw), bias.to(g.device)
            assert_both(g, both(g, *operands, shards=4), expected)


def test_quantized_operands_keep_the_scales_of_the_whole(ranks):
    ranks.run(quantized_operands)


def laid_out_differently(g):
    for k in 64, 20:
        x, w = values((9, 4 * k), torch.bfloat16), values((16, 4 * k), torch.bfloat16, seed=1)
        expected = reference.linear(x, w, shards=4)
        xs, ws = ([t, *layouts(t)] for t in (own_slice(g, x), own_slice(g, w)))
        for i in range(len(xs)):
            operands = xs[(i + g.rank) % len(xs)], ws[(i + 2 * g.rank) % len(ws)]
            assert_both(g, both(g, *operands, shards=4), expected)


@pytest.mark.parametrize("name", THREADS)
def test_each_rank_may_have_its_own_strides(name):
    arrange(name, 4).run(laid_out_differently)


def row_parallel_case(g, m, k, mxfp8, seed):
    """This rank's operands, one rank's result, and each rank's fp32 product rounded and summed."""
    generator = torch.Generator(g.device).manual_seed(seed)
    x, w = (
        (
            torch.randn(rows, k * g.world_size, generator=generator, device=g.device) * size
        ).bfloat16()
        for rows, size in ((m, 1), (512, 0.1))
    )
    w = sb.quantize(w, "mxfp8") if mxfp8 else w
    wide = (sb.quantize(x, "mxfp8").dequantize(), w.dequantize()) if mxfp8 else (x, w)
    parts = zip(*(t.float().chunk(g.world_size, 1) for t in wide), strict=True)
    oracle = sum((a @ b.T).bfloat16().float() for a, b in parts)
    return (own_slice(g, x), own_slice(g, w)), sb.linear(x, w, shards=4), oracle


def assert_row_parallel(g, results, alone, oracle):
    assert same(results[0], alone)
    assert same(results[1], own_rows(g, alone))
    torch.testing.assert_close(results[0].float(), oracle, rtol=5e-2, atol=0.4)
    assert (results[0] - oracle).norm() <= 5e-3 * oracle.norm()


def row_parallel(g, mxfp8):
    shapes = SHAPES if g.device.type == "cuda" else SHAPES[:3]
    kept = []
    for seed, (m, k) in enumerate(shapes + shapes[::-1]):
        operands, alone, oracle = row_parallel_case(g, m, k, mxfp8, seed)
        kept.append((both(g, *operands, shards=4), alone, oracle))
        assert same(g.all_reduce(sb.linear(*operands, shards=4 // g.world_size)), alone)
    for case in kept:
        assert_row_parallel(g, *case)


@pytest.mark.parametrize("name", THREADS)
@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("mxfp8", [False, True])
def test_fused_equals_unfused_equals_one_rank(name, world, mxfp8):
    arrange(name, world).run(row_parallel, mxfp8)


def among_collectives(g):
    """Products write to the very outboxes that the collectives read from."""
    (x, w), alone, _ = row_parallel_case(g, 3000, 256, False, 0)
    partial = sb.linear(x, w)
    shared, own, is_wrong = random.Random(0), random.Random(g.rank), x.new_zeros((), dtype=bool)
    for _ in range(1000):
        first = shared.randrange(1000)
        rows = slice(first, first + int(2000 ** shared.random()))
        torch.cuda._sleep(own.choice([0, 0, 100_000, 1_000_000]))
        fuses, scatters = shared.random() < 0.5, shared.random() < 0.5
        if fuses:
            y = (g.linear_reduce_scatter if scatters else g.linear_all_reduce)(x[rows], w, shards=4)
        else:
            y = (g.reduce_scatter if scatters else g.all_reduce)(partial[rows])
        is_wrong |= (y != (own_rows(g, alone[rows]) if scatters else alone[rows])).any()
    return is_wrong.item()


@pytest.mark.gpu
def test_products_and_collectives_mix_whatever_the_delays():
    assert arrange("gpu-streams", 4).run(among_collectives) == [False] * 4


def replayed(g, mxfp8):
    (x, w), _, _ = row_parallel_case(g, 1025, 4224, mxfp8, 0)
    graph = torch.cuda.CUDAGraph()
    with g.graph_capture() as capture:
        both(g, x, w, shards=4)
        with torch.cuda.graph(graph, stream=capture.stream):
            results = both(g, x, w, shards=4)
    for seed in 1, 2, 3:
        (new_x, new_w), alone, oracle = row_parallel_case(g, 1025, 4224, mxfp8, seed)
        x.copy_(new_x)
        for part in ("data", "scale") if mxfp8 else ("data",):
            getattr(w, part).copy_(getattr(new_w, part))
        g.barrier()
        graph.replay()
        g.barrier()
        assert_row_parallel(g, results, alone, oracle)


@pytest.mark.parametrize("ranks", ON_GPU, indirect=True)
@pytest.mark.parametrize("mxfp8", [False, True])
def test_a_graph_replays_with_new_inputs(ranks, mxfp8):
    ranks.run(replayed, mxfp8)


def gradients(g):
    whole = [
        values(shape, torch.float32, seed=i) for i, shape in enumerate([(6, 32), (8, 32), (8,)])
    ]
    x, w, bias = (t.clone().requires_grad_() for t in whole)
    direction = values((6, 8), torch.float32, seed=9)
    torch.nn.functional.linear(x, w, bias).backward(direction)
    expected = [own_slice(g, x.grad), own_slice(g, w.grad), bias.grad.to(g.device)]
    own = own_slice(g, whole[0]), own_slice(g, whole[1]), whole[2].to(g.device)
    leaves = [t.clone().requires_grad_() for t in own]
    for y, of_y in zip(
        both(g, *leaves, shards=4), (direction, own_rows(g, direction)), strict=True
    ):
        torch.testing.assert_close(
            list(torch.autograd.grad(y, leaves, of_y.to(g.device))), expected
        )


def test_gradients_are_those_of_the_undivided_layer(ranks):
    ranks.run(gradients)


def refusals(g):
    x, w = torch.ones(3, 48, device=g.device), torch.ones(8, 48, device=g.device)
    for operands, shards, words in [
        ((x, w), 12, "leaves 3 on each, .* use 4, 8 or 16"),
        ((x, w), 2, "cannot be dealt evenly to 4 ranks; use 4, 8 or 16"),
        ((x, w[:, :40]), 4, r"expected \[..., K\] and \[N, K\]"),
        ((x, w, w[0]), 4, r"bias has shape \[48\]; expected \[8\]"),
        ((x, w.half()), 4, "weight"),
        ((x, sb.quantize(w, "mxfp8")), 4, "inside a group of 32"),
        ((x, sb.quantize(w, "token")), 4, "cut K=192 inside a group of 128"),
        ((sb.quantize(x, "token"), w), 4, "x is quantized and weight is not"),
    ] * (g.rank == 1):
        with pytest.raises(RuntimeError, match=words):
            g.linear_reduce_scatter(*operands, shards=shards)
    with pytest.raises(TypeError, match="shards"):
        g.linear_all_reduce(x, w)
    return g.linear_all_reduce(x, w, shards=4).unique().tolist()


def test_refusals_leave_a_rank_in_step(ranks):
    assert ranks.run(refusals) == [[192]] * 4


def faulty(g, fault):
    x, w = (torch.ones(rows, 64, dtype=torch.bfloat16, device=g.device) for rows in (1001, 512))
    both(g, x, w, shards=4)
    g.barrier()
    if g.rank == 2 and fault == "has already returned":
        return None
    if g.rank == 2:
        return error_of(g, lambda: g.linear_reduce_scatter(x, w, shards=8)) and None
    return error_of(g, lambda: g.linear_reduce_scatter(x, w, shards=4))


@pytest.mark.parametrize("fault", ["has already returned", "asked for linear_reduce_scatter"])
def test_a_fault_is_named_and_gives_no_result(ranks, fault):
    errors = ranks.run_on_new_group(faulty, fault)
    assert errors.pop(2) is None
    assert all(f"rank 2 {fault}" in error for error in errors)
