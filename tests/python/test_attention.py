import itertools

import pytest
import torch
from attention_support import (
    FORMS,
    alone,
    error,
    every_form,
    exact,
    indices,
    mixed_batch,
    packed,
    padded,
    paged,
    sequence,
    two_forms,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from support import KINDS, SEEDS, assert_bits, layouts, same, to, values

import samebits as sb
from samebits import reference


def test_reference_weight_is_a_close_exponential():
    x, zero, rate = torch.linspace(-125, 0, 400_001), torch.zeros(1), torch.tensor([1 / 128])
    assert (reference.attention_weight(x, zero, rate) / x.double().exp2() - 1).abs().max() < 1.1e-4
    ends = torch.tensor([0, -127, -1e30, -torch.inf, torch.nan])
    assert reference.attention_weight(ends, zero, rate).tolist() == [1, 0, 0, 0, 0]


@settings(max_examples=25)
@given(
    queries=st.integers(1, 3),
    keys=st.one_of(st.integers(0, 40), st.sampled_from([127, 128, 129, 300, 513, 1100])),
    group=st.sampled_from([1, 3]),
    form=st.sampled_from(FORMS),
    causal=st.booleans(),
    scale=st.sampled_from([None, None, 0.0, 1.0, 40.0]),
    kinds=st.tuples(KINDS, KINDS, KINDS),
    seed=SEEDS,
)
def test_attention_equals_the_reference(
    target, queries, keys, group, form, causal, scale, kinds, seed
):
    dtype, dim = form
    q = values((group, queries, dim), dtype, kinds[0] if seed % 3 == 0 else "ordinary", seed)
    k = values((1, keys, dim), dtype, kinds[1] if seed % 3 == 0 else "ordinary", seed + 2)
    v = values((1, keys, dim), dtype, kinds[2], seed + 4)
    got = alone(*to(target, q, k, v), causal=causal, scale=scale)
    for i in range(queries):
        seen = max(keys - (queries - 1 - i), 0) if causal else keys
        assert_bits(got[:, i], reference.attention(q[:, i], k[0, :seen], v[0, :seen], scale))


@every_form
@pytest.mark.parametrize("causal", [True, False])
def test_attention_is_close_to_float64(device, dtype, dim, causal):
    q, k, v = sequence(700, dim=dim, dtype=dtype, device=device)
    limit = 2.5e-3 if dtype == torch.bfloat16 else 3.5e-4
    assert error(alone(q, k, v, causal=causal), exact(q, k, v, causal)) < limit
    assert error(alone(q, k, v, causal=causal, scale=-0.1), exact(q, k, v, causal, -0.1)) < limit


def test_largest_scores_give_the_mean_of_their_values(device):
    q = torch.full((1, 1, 64), 60000.0, dtype=torch.float16, device=device)
    k = torch.cat([-q, q, q / 2, q], 1)
    v = torch.arange(4.0, device=device).half()[None, :, None].expand(1, 4, 64)
    assert alone(q, k, v).unique().tolist() == [2.0]


@every_form
def test_query_is_the_same_in_prefill_in_a_chunk_and_in_decode(device, dtype, dim):
    q, k, v = sequence(1300, dim=dim, dtype=dtype, device=device)
    whole = alone(q, k, v)
    chunks = [(0, 100), (100, 357), (500, 530), (1000, 1300)]
    for first, end in [*chunks, *((i, i + 1) for i in (0, 15, 127, 128, 511, 512, 1024, 1299))]:
        part = q[:, first:end], k[:, :end], v[:, :end]
        assert same(alone(*part), whole[:, first:end]), (first, end)
        assert same(alone(*part, causal=False)[:, -1], whole[:, end - 1])


@pytest.mark.parametrize("group", [1, 3, 7, 160])
def test_query_is_the_same_in_any_group(device, group):
    q, k, v = sequence(140, 2 * group, 2, device=device)
    assert same(alone(q, k, v), alone(q, *(x.repeat_interleave(group, 0) for x in (k, v))))


@two_forms
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("queries", [[1] * 5, [40] * 5, [150, 3, 0, 64, 1]], ids=str)
def test_query_is_the_same_wherever_its_keys_are(device, dtype, dim, causal, queries):
    lengths, starts = [1100, 0, 129, 17, 512], [3, 20, 0, 1100, 128]
    rows = [sequence(1100, 6, 2, dim, dtype, seed, device) for seed in range(5)]
    qs = [row[0][:, :n] for row, n in zip(rows, queries, strict=True)]
    ks, vs = ([row[i][:, :n] for row, n in zip(rows, lengths, strict=True)] for i in (1, 2))
    expected = [alone(*row, causal=causal) for row in zip(qs, ks, vs, strict=True)]
    assert not expected[1].any()

    q, offsets = packed(qs)
    of_queries = [(q, {"cu_seqlens_q": offsets}, packed(expected)[0])]
    if len(set(queries)) == 1:
        of_queries.append((torch.stack(qs), {}, torch.stack(expected)))
    start, offsets = indices(starts, device), packed(ks)[1]
    ranges = {"key_start": start, "key_end": start + indices(lengths, device, torch.int64)}
    of_keys = [
        (padded(ks, 1200, starts), padded(vs, 1200, starts), ranges),
        (packed(ks)[0], packed(vs)[0], {"cu_seqlens_k": offsets}),
    ]
    for size in 1, 16, 200:
        (k, table), (v, _) = (paged(x, size, starts) for x in (ks, vs))
        of_keys.append((k, v, {"block_table": table, **ranges}))
    (k, table), (v, _) = (paged(x, 256, [0] * 5) for x in (ks, vs))
    of_keys.append((k, v, {"block_table": table.int(), "cu_seqlens_k": offsets}))
    for (q, first, wanted), (k, v, second) in itertools.product(of_queries, of_keys):
        assert same(sb.attention(q, k, v, causal=causal, **first, **second), wanted), (
            first,
            second,
        )


@two_forms
def test_strides_and_alignment_change_nothing(device, dtype, dim):
    q, k, v = (x[None] for x in sequence(300, dim=dim, dtype=dtype, device=device))
    expected = sb.attention(q, k, v)
    for moved in zip(layouts(q), layouts(k), layouts(v), strict=True):
        assert same(sb.attention(*moved).contiguous(), expected)
    fused = torch.cat([q, k, v], 1).transpose(1, 2).contiguous().transpose(1, 2)
    result = sb.attention(*fused.split([4, 2, 2], 1))
    assert result.transpose(1, 2).is_contiguous()
    assert same(result, expected)
    shared = sb.attention(*(x.expand(3, -1, -1, -1) for x in (q, k, v)))
    assert same(shared, expected.expand(3, -1, -1, -1))


@two_forms
@pytest.mark.parametrize("spoiler", [torch.nan, torch.inf])
@pytest.mark.parametrize("key", [1, 130, 299, 520])
def test_later_key_that_is_not_finite_spoils_only_who_sees_it(device, dtype, dim, spoiler, key):
    q, k, v = sequence(560, 2, 2, dim, dtype, device=device)
    clean, bad_k, bad_v = alone(q, k, v), k.clone(), v.clone()
    bad_v[1, key, 37] = bad_v[1, key + 3, 37] = bad_v[1, key + 2, 5] = bad_k[0, key] = spoiler
    expected = clean.cpu().clone()
    expected[1, key:, 37] = expected[1, key + 2 :, 5] = expected[0, key:] = torch.nan
    assert_bits(alone(q, bad_k, bad_v), expected)


def test_packed_tokens_that_are_left_over_give_zeros(device):
    q, k, v = (x.transpose(0, 1) for x in sequence(700, device=device))
    offsets = indices([0, 0, 600, 600, 600], device)
    got = sb.attention(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets).transpose(0, 1)
    assert same(got[:, :600], alone(*(x[:600].transpose(0, 1) for x in (q, k, v))))
    assert not got[:, 600:].any()


@pytest.mark.parametrize("shape", [(0, 2, 3, 3), (2, 0, 3, 3), (2, 2, 0, 3), (2, 2, 3, 0)], ids=str)
def test_empty_input_gives_empty_or_zeros(device, shape):
    q = torch.ones(*shape[:3], 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    k = q.new_ones(*shape[:2], shape[3], 64)
    result = sb.attention(q, k, k)
    assert same(result, torch.zeros_like(q))
    assert same(torch.autograd.grad(result.sum(), q)[0], torch.zeros_like(q))


@pytest.mark.gpu
@every_form
def test_many_works_give_the_bits_of_few_and_of_the_cpu(dtype, dim):
    generator = torch.Generator("cuda").manual_seed(0)
    q, k, v = (
        torch.randn(3, heads, 2500, dim, generator=generator, dtype=dtype, device="cuda")
        for heads in (12, 4, 4)
    )
    start = indices([0, 77, 1500], "cuda")
    whole = sb.attention(q, k, v, key_start=start)
    assert all(same(sb.attention(q, k, v, key_start=start), whole) for _ in range(5))
    assert same(sb.attention(q[:, :, -1:], k, v, key_start=start), whole[:, :, -1:])
    assert same(
        sb.attention(*to("cpu", q[:, :, -300:], k, v), key_start=start.cpu()), whole[:, :, -300:]
    )
    assert same(alone(q[1, :3, 77:], k[1, :1, 77:], v[1, :1, 77:]).cpu(), whole[1, :3, 77:])
    assert same(alone(*to("cpu", q[0, :3], k[0, :1], v[0, :1])), whole[0, :3])


@pytest.mark.gpu
@pytest.mark.parametrize("longest", [300, 6000])
def test_ragged_decode_in_a_large_cache_gives_the_bits_of_the_cpu(longest):
    q = values((40, 8, 1, 64), torch.bfloat16)
    k, v = (values((1, 4, 6000, 64), torch.bfloat16, seed=seed) for seed in (1, 2))
    end = torch.arange(40) ** 3 * longest // 39**3

    def decode(q, k, v, end):
        return sb.attention(q, k.repeat(40, 1, 1, 1), v.repeat(40, 1, 1, 1), key_end=end)

    assert same(decode(*to("cuda", q, k, v, end)), decode(q, k, v, end))


@pytest.mark.gpu
@given(
    rows=st.sampled_from([1, 3, 20, 70]),
    most_queries=st.sampled_from([1, 4, 150]),
    most_keys=st.sampled_from([100, 700, 5000]),
    group=st.sampled_from([1, 4, 7]),
    page_size=st.sampled_from([1, 8, 48, 256]),
    form=st.sampled_from(FORMS),
    causal=st.booleans(),
    seed=SEEDS,
)
def test_any_mixed_batch_gives_the_bits_of_the_cpu(
    rows, most_queries, most_keys, group, page_size, form, causal, seed
):
    batch = rows, most_queries, most_keys, group, page_size, form, causal, seed
    q, k, v, attention = mixed_batch(*batch)

    def on(device):
        return attention(*to(device, q, k, v))

    assert same(on("cuda"), on("cpu"))


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    q, k, v = sequence(256, dim=128, device="cuda")
    cache = k.new_empty((1 << 20) + 64, 16, 2, 128)
    table = len(cache) - 1 - torch.arange(32, device="cuda")[None]
    cache[table[0]] = torch.cat([k, v], 1).transpose(0, 1).unflatten(0, (32, 16))
    got = sb.attention(q[None], cache[16:], cache[:-16], block_table=table[:, :16] - 16)
    assert same(got[0], alone(q, k, v))


@pytest.mark.gpu
def test_graph_follows_the_lengths_on_the_device():
    q, k, v = (x[None] for x in sequence(3000, device="cuda"))
    end = indices([1], "cuda")
    sb.attention(q[:, :, :1], k, v, key_end=end)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = sb.attention(q[:, :, :1], k, v, key_end=end)
    for length in 3000, 0, 513, 5:
        end.fill_(length)
        graph.replay()
        assert same(result, sb.attention(q[:, :, :1], k[:, :, :length], v[:, :, :length]))


BAD_INDICES = [
    ({"key_end": [9, 601]}, "row 1 .* key_end gives 601.* 600 slots"),
    ({"key_start": [0, -1]}, "row 1 .* key_start gives -1"),
    ({"key_start": [0, 5], "key_end": [9, 2**40]}, "row 1 .* key_end gives 1099511627776"),
    ({"key_start": [0, 5], "key_end": [9, 4]}, "row 1 .* runs backward"),
    ({"keys_dropped": [0, -1]}, "row 1 .* keys_dropped gives -1"),
    ({"block_table": [[0], [2]]}, r"block_table\[1, 0\] is 2, but k has 2"),
]


@pytest.mark.parametrize(("options", "words"), BAD_INDICES)
def test_index_out_of_range_is_refused_on_the_cpu_and_is_nan_on_a_gpu(device, options, words):
    q = torch.ones(2, 2, 1, 64, dtype=torch.bfloat16, device=device)
    k = q.new_ones((2, 600, 2, 64) if "block_table" in options else (2, 2, 600, 64))
    options = {name: indices(value, device, torch.int64) for name, value in options.items()}
    if device == "cpu":
        with pytest.raises(RuntimeError, match=words):
            sb.attention(q, k, k, **options)
    else:
        good, bad = sb.attention(q, k, k, **options)
        assert (good == 1).all()
        assert bad.isnan().all()


def test_bad_arguments_are_refused_by_name(device):
    q, k, v = (x[None] for x in sequence(4, device=device))
    two = indices([0, 4], device)
    tokens = [x[0].transpose(0, 1) for x in (q, k, v)]
    for words, tensors, options in [
        ("q is fp32; expected bf16 or fp16", (q.float(), k.float(), v.float()), {}),
        ("v is fp16; expected bf16", (q, k, v.half()), {}),
        ("head size of 24 .* multiple of 16", (q[..., :24], k[..., :24], v[..., :24]), {}),
        ("head size of 320", [x.repeat(1, 1, 1, 5) for x in (q, k, v)], {}),
        ("window=0; .* at least 1", (q, k, v), {"window": 0}),
        ("window=-1; .* be left out", (q, k, v), {"window": -1}),
        (r"window=\(4, 0\); expected a number", (q, k, v), {"window": (4, 0)}),
        ("window=2 .* needs causal", (q, k, v), {"window": 2, "causal": False}),
        ("softcap=0; it must be above 0", (q, k, v), {"softcap": 0.0}),
        ("softcap=inf", (q, k, v), {"softcap": torch.inf}),
        (r"sinks has shape \[2\]; expected \[4\]", (q, k, v), {"sinks": two.float()}),
        ("sinks is int", (q, k, v), {"sinks": two.repeat(2)}),
        ("k's 2 heads do not divide q's 3", (q[:, :3], k, v), {}),
        ("v has shape", (q, k, v[:, :, :3]), {}),
        ("the batch has 2 rows", (torch.cat([q, q]), k, v), {}),
        (r"expected \[batch, heads, tokens, dim\]", tokens, {}),
        (r"expected \[tokens, heads, dim\]", (q, k, v), {"cu_seqlens_q": two}),
        (r"key_end has shape \[2\]; expected \[1\]", (q, k, v), {"key_end": two}),
        ("key_end is fp32; expected int32 or int64", (q, k, v), {"key_end": two[1:].float()}),
        ("cu_seqlens_q is empty", tokens, {"cu_seqlens_q": two[:0], "cu_seqlens_k": two}),
        ("scale=nan", (q, k, v), {"scale": torch.nan}),
    ]:
        with pytest.raises(RuntimeError, match=f"attention: .*{words}"):
            sb.attention(*tensors, **options)
    for offsets in [1, 4], [0, 5], [0, 3, 2]:
        both = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], indices(offsets, "cpu"))
        with pytest.raises(RuntimeError, match=r"row \d is out of range .* cu_seqlens_q gives"):
            sb.attention(*to("cpu", *tokens), **both)


def test_result_goes_into_out(device):
    q, k, v = (values((2, 4, 9, 64), torch.bfloat16, seed=s).to(device) for s in range(3))
    compiled = torch.compile(sb.attention, backend="aot_eager", fullgraph=True)
    for function in sb.attention, compiled:
        wide = q.new_zeros(2, 9, 4, 72)
        out = wide[..., :64].transpose(1, 2)
        assert same(function(q, k, v, scale=-0.2, out=out), sb.attention(q, k, v, scale=-0.2))
        assert same(out, sb.attention(q, k, v, scale=-0.2))
        assert not wide[..., 64:].any()
    for wrong, words in [
        (q, "overlaps q"),
        (q[:1].clone(), "out has shape"),
        (q.float(), "out is fp32"),
        (q.clone().requires_grad_(), "out= has no gradient"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            sb.attention(q, k, v, out=wrong)


@pytest.mark.parametrize("sequences", [31, 32, 33, 1025, 1100])
def test_each_of_many_packed_sequences_finds_its_keys(device, sequences):
    """Some have no query. The table is wide, so that the fewer are split and merged."""
    counts = torch.arange(sequences) % 3
    owners = torch.arange(sequences).repeat_interleave(counts)
    q = values((len(owners), 2, 64), torch.bfloat16)
    k, v = (values((sequences, 4, 1, 64), torch.bfloat16, seed=s) for s in (1, 2))
    table = torch.arange(sequences)[:, None].expand(-1, 512)
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    places = zip(
        ("cu_seqlens_q", "block_table", "key_end"),
        to(device, offsets, table, torch.full((sequences,), 4)),
        strict=True,
    )
    got = sb.attention(*to(device, q, k, v), causal=False, **dict(places))
    apart = sb.attention(q[:, :, None], *(x[owners].transpose(1, 2) for x in (k, v)))
    assert same(got, apart[:, :, 0])
