"""Seeded random calls of every kernel. A new kernel needs a case here, or test_soak.py fails."""

import itertools
import math
import os
import random
from collections.abc import Callable
from typing import NamedTuple

import torch

import samebits as sb
from samebits._tracing._digest import of_rows
from samebits.distributed._integers import own_sum
from samebits.ops._activations import ACTIVATIONS
from samebits.ops._embedding import embedding
from samebits.ops._exact_sums import READ_SUMS, Spans, Sums
from samebits.ops._grouped import ExpertRows

OPS = torch.ops.samebits
HALVES = [torch.bfloat16, torch.float16]
SCHEMES = ["token", "tensor", "group", "block", "mxfp8"]
IS_PORTABLE = os.environ.get("SAMEBITS_PORTABLE") == "1"  # which has no FP8 products


class Case(NamedTuple):
    name: str
    run: Callable  # gives a list of tensors


class Draw(random.Random):
    """`shrink` divides the large sizes, for a device that is slow."""

    def __init__(self, seed, device, shrink=1):
        super().__init__(seed)
        self.device, self.shrink = device, shrink
        self.generator = torch.Generator(device).manual_seed(seed)

    def size(self, low, high, multiple=1):
        """Each power of two is as likely as the next."""
        drawn = math.exp(self.uniform(math.log(low), math.log(high + 1))) / self.shrink
        return max(int(drawn) // multiple, 1) * multiple

    def tensor(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=dtype)

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def flat(results):
    if isinstance(results, sb.Quantized):
        return [results.data, results.scale]
    return [results] if isinstance(results, torch.Tensor) else [x for r in results for x in flat(r)]


def case(function, *arguments, backward=False, **options):
    def run():
        if not backward:
            return flat(function(*arguments, **options))
        inputs = [x.detach().requires_grad_() for x in arguments]
        results = flat(function(*inputs, **options))
        given = [result.detach() for result in results]
        return [*given, *torch.autograd.grad(results, inputs, given)]

    def shown(x):
        return f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else repr(x)

    settings = [*map(shown, arguments), *(f"{k}={shown(v)}" for k, v in options.items())]
    name = f"{function.__name__}({', '.join(settings)}){' and its backward' * backward}"
    return Case(name, run)


def products(draw):
    # Blocks that have little to do between their first load and their exit.
    for out_dtype in torch.float32, torch.float32, torch.float32, None:
        k, dtype = draw.choice([64, 128, 128, 128, 256]), draw.choice(HALVES)
        x, weight = (draw.tensor(draw.size(2000, 6000, n), k, dtype=dtype) for n in (1, 8))
        yield case(sb.linear, x, weight, out_dtype=out_dtype)
    for _ in range(6):
        shards, dtype = draw.choice([1, 1, 2, 3, 8]), draw.choice(HALVES)
        m, n, k = draw.size(1, 4096), draw.size(8, 6000, 8), draw.size(64, 4096, 8 * shards)
        operands = [draw.tensor(*shape, dtype=dtype) / 8 for shape in [(m, k), (n, k), (n,)]]
        if draw.random() < 0.3:
            operands[1] = operands[1].T.contiguous().T
        yield case(sb.linear, *operands[: draw.choice([2, 3])], shards=shards, backward=True)
    for dtype in torch.float32, draw.choice(HALVES):  # an odd K is not for TMA
        batch, m, n, k = draw.randint(1, 3), *(draw.size(2, 500) | 1 for _ in range(3))
        a, b = draw.tensor(batch, m, k, dtype=dtype), draw.tensor(batch, k, n, dtype=dtype)
        yield case(sb.matmul, a, b, backward=True)


def quantized_products(draw):
    for of_x, of_weight in [
        ("token",) * 2,
        ("group", "block"),
        (None, "token"),
        (None, "mxfp8"),
    ][3 * IS_PORTABLE :] * 2:
        shards = draw.choice([1, 2, 4])
        k = draw.size(128, 4096, 128 * shards)
        x, weight = draw.tensor(draw.size(1, 4096), k), draw.tensor(draw.size(8, 6000, 8), k)
        x = x if of_x is None else sb.quantize(x, of_x)
        out_dtype = draw.choice([None, torch.float32])
        yield case(sb.linear, x, sb.quantize(weight, of_weight), shards=shards, out_dtype=out_dtype)
    k = draw.size(2, 500) | 1
    scheme = "mxfp8" if IS_PORTABLE else "token"
    k *= 32 if IS_PORTABLE else 1
    yield case(sb.linear, *(sb.quantize(draw.tensor(draw.size(2, 300), k), scheme) for _ in "xw"))


def rows(draw):
    def matrix():
        width = draw.size(8, 200_000, draw.choice([2, 8, 256]))  # the widest take a cluster
        dtype = draw.choice([*HALVES, torch.float32])
        return draw.tensor(draw.size(1, min(4096, 8_000_000 // width)), width, dtype=dtype)

    for function in sb.softmax, sb.log_softmax, sb.sum, sb.mean:
        yield case(function, matrix(), dim=-1, backward=True)
    for function in *(getattr(sb, name) for name in ACTIVATIONS), sb.rms_norm:
        yield case(function, matrix(), backward=True)
        yield case(function, matrix(), quant=draw.choice(SCHEMES))
    x = matrix()
    yield case(sb.add_rms_norm, x, x.flip(0), x[0], backward=True)
    yield case(sb.add_rms_norm, x, x.flip(0), x[0], quant=draw.choice(SCHEMES))
    yield case(sb.add_layer_norm, x, x.flip(0), x[0], x[-1], backward=True)
    yield case(sb.rms_norm, x, x[0], zero_centered=True, quant=draw.choice(SCHEMES))
    yield case(sb.layer_norm, matrix(), quant=draw.choice(SCHEMES))
    yield case(sb.softcap, matrix(), cap=2.0, backward=True)
    yield case(OPS.add, x, x.flip(0))
    yield case(sb.Quantized.dequantize, sb.quantize(matrix(), draw.choice(SCHEMES)))

    def sum_parts(parts):
        OPS.sum_parts(out := torch.empty_like(parts[0]), parts, False)
        return out

    yield case(sum_parts, draw.tensor(draw.randint(1, 20), draw.size(1, 100_000)))


def attention(draw):
    dtype, dim = draw.choice(HALVES), draw.choice([64, 128])
    kv_heads = draw.choice([1, 2, 8])
    heads = kv_heads * draw.choice([1, 3, 4, 12])

    def qkv(of_q, of_keys):
        return [draw.tensor(*shape, dim, dtype=dtype) for shape in (of_q, of_keys, of_keys)]

    batch, tokens = draw.randint(1, 3), draw.size(1, 1500)
    prefill = qkv((batch, heads, tokens), (batch, kv_heads, tokens))
    yield case(sb.attention, *prefill, causal=draw.random() < 0.8, backward=True)
    for batch, slots in (1, draw.size(2048, 16384)), (draw.size(2, 64), draw.size(16, 2048)):
        ends = draw.indices([draw.randint(slots // 2, slots) for _ in range(batch)])
        yield case(sb.attention, *qkv((batch, heads, 1), (batch, kv_heads, slots)), key_end=ends)

    lengths = [draw.size(1, 1500) for _ in range(draw.randint(1, 6))]
    offsets = draw.indices([sum(lengths[:row]) for row in range(len(lengths) + 1)])
    packed = qkv((sum(lengths), heads), (sum(lengths), kv_heads))
    by_offsets = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    yield case(sb.attention, *packed, **by_offsets, backward=True)
    page = draw.choice([1, 5, 16, 128])
    pages = len(lengths) * -(-max(lengths) // page)
    table = draw.indices(draw.sample(range(pages), pages)).view(len(lengths), -1)
    paged = qkv((sum(lengths), heads), (pages, page, kv_heads))
    yield case(sb.attention, *paged, **by_offsets, block_table=table, backward=True)
    # Sequences take turns at the pages that they share.
    yield case(sb.attention, *paged, **by_offsets, block_table=table // 3, backward=True)

    # So many sequences that a counter deals them out.
    many = draw.size(600, 900)
    steps = {"cu_seqlens_q": draw.indices(range(many + 1))}
    steps["block_table"] = draw.indices(draw.choices(range(pages), k=many))[:, None]
    yield case(sb.attention, draw.tensor(2 * many, heads, dim, dtype=dtype), *paged[1:], **steps)
    # As many tokens as sequences: the decode kernel takes one each, and declines two.
    steps["block_table"] = steps["block_table"].expand(-1, -(-600 // page))
    for each in 1, 2:
        steps["cu_seqlens_q"] = draw.indices([min(each * row, many) for row in range(many + 1)])
        yield case(sb.attention, draw.tensor(many, heads, dim, dtype=dtype), *paged[1:], **steps)

    def rope(q, k):
        return OPS.rope(q, k, positions, frequencies, 1.0)

    positions = draw.indices(range(tokens)).expand(len(prefill[0]), -1)
    frequencies = draw.tensor(dim // 2, dtype=torch.float32)
    yield case(rope, *(x.transpose(1, 2) for x in prefill[:2]), backward=True)

    def rope_and_cache(q, k, weight):
        pages = k.new_zeros(2, slots.numel(), 1, kv_heads, dim)
        turn = positions, frequencies[:turning], 1.0
        return OPS.rope_and_cache(q, k, k, *pages, slots, *turn, weight, weight, *norm), pages

    slots = draw.indices(draw.sample(range(positions.numel()), positions.numel())).view(-1, tokens)
    turning, norm = draw.choice([None, 8]), (1e-6, draw.random() < 0.5)
    for weight in None, draw.tensor(dim, dtype=dtype):
        yield case(rope_and_cache, *(x.transpose(1, 2) for x in prefill[:2]), weight)


def attention_variants(draw):
    for dim in draw.choice([48, 64, 96, 128]), draw.choice([128, 160, 256]), 256:
        dtype, kv_heads = draw.choice(HALVES), draw.choice([1, 4])
        heads, page = kv_heads * draw.choice([1, 2, 9]), draw.choice([5, 16, 128])
        lengths = [draw.size(1, 2000) for _ in range(draw.randint(1, 4))]
        offsets = draw.indices([sum(lengths[:row]) for row in range(len(lengths) + 1)])
        pages = len(lengths) * -(-max(lengths) // page)
        table = draw.indices(draw.sample(range(pages), pages)).view(len(lengths), -1)
        options = {
            "window": draw.choice([None, draw.size(1, 1500)]),
            "softcap": draw.choice([None, 5.0]),
            "keys_dropped": draw.indices([draw.choice([0, 16, 77]) for _ in lengths]),
            "cu_seqlens_k": offsets,
            "block_table": table // draw.choice([1, 3]),
        }

        def attention(q, k, v, sinks, **options):
            return sb.attention(q, k, v, sinks=sinks, return_lse=True, **options)

        q, sinks = draw.tensor(sum(lengths), heads, dim, dtype=dtype), draw.tensor(heads)
        k, v = draw.tensor(2, pages, page, kv_heads, dim, dtype=dtype)
        yield case(attention, q, k, v, sinks, cu_seqlens_q=offsets, **options, backward=True)
        yield case(attention, q[: len(lengths), :, None], k, v, sinks, **options)


def sampling(draw):
    for vocabulary in draw.size(8, 200_000, draw.choice([1, 8])), draw.size(40_000, 200_000, 8):
        count = draw.size(1, 64)
        logits = draw.tensor(count, vocabulary, dtype=draw.choice([*HALVES, torch.float32]))
        settings = {
            name: torch.tensor(draw.choices(choices, k=count), device=draw.device)
            for name, choices in [
                ("temperature", [0.0, 0.7, 1.0]),
                ("top_k", [0, 20]),
                ("top_p", [0.1, 0.9, 1.0]),
            ]
        }
        numbers = draw.indices(range(count))
        yield case(sb.sample, logits, numbers, numbers, **settings)

    def token_logprobs(hidden, weight):
        return sb.token_logprobs(hidden, weight, tokens, temperature=0.7, return_entropy=True)

    def embed(weight):
        return embedding(tokens // 7 % 100, weight, None)

    vocabulary, width = draw.size(4000, 200_000, draw.choice([1, 8, 8])), draw.size(64, 256, 8)
    tokens = draw.indices(draw.choices(range(vocabulary), k=draw.size(1, 600)))
    hidden, weight = draw.tensor(len(tokens), width), draw.tensor(vocabulary, width)
    yield case(token_logprobs, hidden, weight / 8, backward=True)
    yield case(embed, weight, backward=True)


def experts(draw):
    def layer(x, logits, gate_up, down):
        weights, chosen = sb.route(logits, k, scoring=scoring)
        rows = ExpertRows.of(chosen, range(len(down)))
        if x.requires_grad:
            hidden = sb.silu_mul(rows.first_product(x, gate_up))
        else:
            hidden = rows.first_product(x, gate_up, gates=True)
        return rows.combine(rows.last_product(hidden, down), weights, min(len(down), 16))

    k, scoring = draw.choice([2, 4]), draw.choice(["softmax", "sigmoid"])
    for tokens, unit in (draw.size(1, 64), 8), (draw.size(1100, 6000), 8), (draw.size(64, 999), 1):
        count, dtype = draw.choice([4, 8, 64]), draw.choice(HALVES)
        width, features = draw.size(64, 1024, unit), draw.size(32, 512, unit)
        shapes = (tokens, width), (count, 2 * features, width), (count, width, features)
        x, *weights = (draw.tensor(*shape, dtype=dtype) / 8 for shape in shapes)
        logits = draw.tensor(tokens, count + 1) + draw.tensor(count + 1)  # one is another rank's
        yield case(layer, x, logits, *weights)
        yield case(layer, x, logits, *weights, backward=True)
    for _ in range(2 * (not IS_PORTABLE)):
        x = draw.tensor(draw.size(1, 6000), draw.size(128, 2048, draw.choice([128, 512])))
        offsets = draw.indices(sorted(draw.choices(range(len(x) + 1), k=draw.randint(2, 20))))
        weight = draw.tensor(len(offsets) - 1, draw.size(8, 1024, 8), x.shape[1])
        yield case(sb.grouped_linear, x, sb.quantize(weight, "block"), offsets)


def linear_attention(draw):
    def layer(x, weight, decay, beta, *gates, offsets, pools=(None, None), slots=None):
        options = {"cu_seqlens": offsets, "slots": slots}
        recent, states = (pool if pool is None else pool.clone() for pool in pools)
        x, recent = sb.short_convolution(x, weight, state=recent, **options)
        q, k, v = x.unflatten(1, (-1, size)).split([heads, heads, 2 * heads], 1)
        options |= {"state": states, "normalize": True, "gates": gates}
        return *sb.gated_delta_rule(q, k, v, decay, beta, **options), recent

    size, heads = draw.choice([40, 128, 128]), draw.size(1, 8)
    for count, longest in (draw.size(1, 300), 2), (draw.size(1, 12), draw.size(40, 1500)):
        lengths = [1 + draw.randrange(longest), *draw.choices(range(longest), k=count - 1)]
        offsets, channels = draw.indices([0, *itertools.accumulate(lengths)]), 4 * heads * size
        shapes = (sum(lengths), channels), (channels, 4), *[(sum(lengths), 2 * heads)] * 2
        inputs = [draw.tensor(*shape) for shape in (*shapes, *[(2 * heads,)] * 2)]
        states = draw.tensor(count, 2 * heads, size, size, dtype=torch.float32)
        pools = draw.tensor(count, 3, channels), draw.choice([states, states.mT])
        slots = draw.indices(draw.sample(range(count), count))
        yield case(layer, *inputs, offsets=offsets, pools=pools, slots=slots)
    yield case(layer, *inputs, offsets=offsets, backward=True)


def training(draw):
    def step(gradient, x, edges):
        """The products' sums are the gradient of a weight, and the rows' that of a bias."""
        weight = x.new_ones(len(edges), gradient.shape[1], x.shape[1])
        model = torch.nn.ParameterList([weight, x.new_ones(x.shape[1])])
        sums = [Sums(parameter.shape, -30) for parameter in model]
        sums[0].add_products(gradient, x, Spans(edges[:, :-1], edges[:, 1:]))
        sums[1].add_rows(x)
        of_x = sums[1].add_norm_terms(x, x, model[1].detach(), None, 1e-6, False, False)
        for parameter, each in zip(model, sums, strict=True):
            overflow = each.overflow
            parameter.grad = READ_SUMS(each.take(), overflow, -30, x.dtype)
        norm = sb.clip_grad_norm_(model, 1.0)[None]
        sb.optim.AdamW(model.parameters(), lr=0.1).step()
        return of_x, norm, of_rows(x), [(parameter.detach(), parameter.grad) for parameter in model]

    for groups, unit in (1, 8), (draw.randint(2, 8), 8), (2, 1):
        tokens, dtype, count = draw.size(64, 8192), draw.choice(HALVES), draw.randint(1, 12)
        widths = (draw.size(64, 3072 // groups, unit) | unit % 2 for _ in range(2))
        edges = sorted(draw.choices(range(tokens + 1), k=groups * (count + 1)))
        operands = [draw.tensor(tokens, width, dtype=dtype) / 8 for width in widths]
        yield case(step, *operands, draw.indices(edges).view(groups, -1))


def on_one_rank(draw):
    families = products, quantized_products, rows, attention, attention_variants, sampling, experts
    return [c for family in (*families, linear_attention, training) for c in family(draw)]


def collectives(draw, g):
    """Every rank has the same draw, and takes its own part of each tensor."""

    def own(*shape):
        return draw.tensor(g.world_size, *shape)[g.rank]

    yield case(g.all_reduce, own(draw.size(8, 4096, 8)))
    for function in g.all_reduce, g.reduce_scatter, g.all_gather:
        yield case(function, own(draw.size(1, 2_000_000)), backward=True)
    for quant in None, draw.choice(SCHEMES):
        x = own(draw.size(1, 600), draw.size(32, 8192, 32))
        yield case(g.reduce_scatter_norm, x, quant=quant, gather=draw.random() < 0.5)
    for function in g.linear_all_reduce, g.linear_reduce_scatter:
        for scheme in None, draw.choice(["block", "mxfp8"][IS_PORTABLE:]):
            k = draw.size(512, 2048, 512)
            x, weight = own(draw.size(1, 2048), k), own(draw.size(8, 4096, 8), k)
            weight = weight if scheme is None else sb.quantize(weight, scheme)
            yield case(function, x, weight, shards=8, backward=scheme is None)
    integers = own(draw.size(4, 2_000_000, 4)).view(torch.int64)
    yield case(lambda: own_sum(g, integers).view(torch.int16))
    # Every other rank's x is not aligned.
    x = own(16 * 256 + 1)[g.rank % 2 :][: 16 * 256].view(16, 256)
    yield case(g.linear_all_reduce, x, own(draw.size(8, 512, 8), 256), shards=8)
