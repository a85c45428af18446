"""Attention's backward pass."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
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
from support import HALVES, KINDS, SEEDS, assert_bits, gradients_of, layouts, same, to, values

import samebits as sb
from samebits import reference
from samebits.ops._attention import attend
from samebits.ops._attention_steps import Keys


def attend_seeing(seen, q, k, v, scale=None):
    keys = Keys(keys_seen=indices([seen], q.device), causal=False)
    return attend(q[None], k[None], v[None], keys, scale)[0]


@settings(max_examples=20)
@given(
    shares=st.lists(st.sampled_from([0, 0.1, 0.5, 0.9, 1]), min_size=1, max_size=9),
    keys=st.one_of(st.integers(0, 40), st.sampled_from([127, 129, 300])),
    group=st.sampled_from([1, 3, 20]),
    form=st.sampled_from(FORMS),
    scale=st.sampled_from([None, None, 0.0, 1.0]),
    kind=KINDS,
    seed=SEEDS,
)
def test_gradients_equal_the_reference(target, shares, keys, group, form, scale, kind, seed):
    (dtype, dim), seen = form, [int(share * keys) for share in shares]
    shapes = (group, len(seen), dim), (1, keys, dim), (1, keys, dim), (group, len(seen), dim)
    q, k, v, upstream = (
        values(shape, dtype, kind if i == seed % 4 else "ordinary", seed + i)
        for i, shape in enumerate(shapes)
    )
    got = gradients_of(partial(attend_seeing, seen, scale=scale), to(target, q, k, v), upstream)
    of_q, of_k, of_v = reference.attention_backward(
        upstream.transpose(0, 1), q.transpose(0, 1), k[0], v[0], seen, scale
    )
    for actual, wanted in zip(got, (of_q.transpose(0, 1), of_k[None], of_v[None]), strict=True):
        assert_bits(actual, wanted)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("storage", ["plain", "padded", "packed", "paged"])
def test_gradients_are_close_to_float64_and_repeat(device, dtype, causal, storage):
    lengths, starts = [90, 90] if storage == "plain" else [90, 30], [5, 40]
    rows = [sequence(90, dtype=dtype, seed=seed, device=device) for seed in range(2)]
    qs = [row[0][:, :50].requires_grad_() for row in rows]
    ks, vs = (
        [row[i][:, :n].requires_grad_() for row, n in zip(rows, lengths, strict=True)]
        for i in (1, 2)
    )
    start = indices(starts, device)
    options = {"key_start": start, "key_end": start + indices(lengths, device)}
    q = torch.stack(qs)
    if storage == "plain":
        k, v, options = torch.stack(ks), torch.stack(vs), {}
    elif storage == "padded":
        k, v = (padded(x, 100, starts) for x in (ks, vs))
    elif storage == "paged":
        (k, options["block_table"]), (v, _) = (paged(x, 16, starts) for x in (ks, vs))
    else:
        (q, of_q), (k, of_k), (v, _) = packed(qs), packed(ks), packed(vs)
        options = {"cu_seqlens_q": of_q, "cu_seqlens_k": of_k}
    result = sb.attention(q, k, v, causal=causal, **options)
    wanted = [exact(*row, causal) for row in zip(qs, ks, vs, strict=True)]
    wanted = packed(wanted)[0] if storage == "packed" else torch.stack(wanted)
    upstream = values(result.shape, dtype, seed=9).to(device)
    got, again, expected = (
        torch.autograd.grad(y, [*qs, *ks, *vs], upstream.to(y.dtype), retain_graph=True)
        for y in (result, result, wanted)
    )
    assert all(map(same, got, again))
    assert max(map(error, got, expected)) < (6e-3 if dtype == torch.bfloat16 else 8e-4)


def test_compiled_attention_has_the_same_bits_and_gradients(device):
    torch.compiler.reset()
    compiled = torch.compile(sb.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 17, 150:
        q, k, v = (x[None].requires_grad_() for x in sequence(tokens, device=device))
        start = indices([3], device)
        got, wanted = (f(q, k, v, key_start=start) for f in (compiled, sb.attention))
        assert same(got, wanted)
        assert all(map(same, *(torch.autograd.grad(y, (q, k, v), q) for y in (got, wanted))))


@every_form
def test_gradients_are_as_close_to_float64_as_pytorchs(device, dtype, dim):
    inputs = [x[None] for x in sequence(600, dim=dim, dtype=dtype, device=device)]
    upstream = values(inputs[0].shape, dtype, seed=9)
    stock = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    wanted = gradients_of(exact, [x.double() for x in inputs], upstream)
    ours, theirs = (gradients_of(f, inputs, upstream) for f in (sb.attention, stock))
    for got, peer, best in zip(ours, theirs, wanted, strict=True):
        assert error(got, best) < 1.5 * error(peer, best)


@two_forms
@pytest.mark.parametrize("causal", [True, False])
def test_sequences_gradients_are_the_same_wherever_it_is(device, dtype, dim, causal):
    lengths, starts = [300, 0, 129, 17], [3, 20, 0, 250]
    rows = [sequence(n, 6, 2, dim, dtype, seed, device) for seed, n in enumerate(lengths)]
    upstream = [values(row[0].shape, dtype, seed=9).to(device) for row in rows]
    wanted = [
        x
        for row, given in zip(rows, upstream, strict=True)
        for x in gradients_of(partial(alone, causal=causal), row, given)
    ]
    start = indices(starts, device)
    ranges = {"key_start": start, "key_end": start + indices(lengths, device)}
    attention = partial(sb.attention, causal=causal)

    def in_pages(size, ks, vs):
        (k, table), (v, _) = (paged(x, size, starts) for x in (ks, vs))
        return k, v, {"block_table": table, **ranges}

    for store in [
        lambda ks, vs: (padded(ks, 320, starts), padded(vs, 320, starts), ranges),
        lambda ks, vs: (packed(ks)[0], packed(vs)[0], {"cu_seqlens_k": packed(ks)[1]}),
        *(partial(in_pages, size) for size in (1, 16, 200)),
    ]:

        def together(*inputs, store=store):
            (q, offsets), (k, v, options) = packed(inputs[::3]), store(inputs[1::3], inputs[2::3])
            return attention(q, k, v, cu_seqlens_q=offsets, **options)

        got = gradients_of(together, [x for row in rows for x in row], packed(upstream)[0])
        assert all(map(same, got, wanted))


@two_forms
def test_padding_among_the_queries_changes_no_gradient(device, dtype, dim):
    inputs = sequence(150, 6, 2, dim, dtype, device=device)
    upstream = values(inputs[0].shape, dtype, seed=9)
    is_real = torch.rand(260, generator=torch.Generator().manual_seed(0)).argsort() < 150
    seen = is_real.cumsum(0)

    def with_padding(q, k, v):
        wide = q.new_ones(6, 260, dim)
        wide[:, is_real] = q
        return attend_seeing(seen.tolist(), wide, k, v)[:, is_real]

    assert all(map(same, *(gradients_of(f, inputs, upstream) for f in (with_padding, alone))))


@pytest.mark.parametrize("spoiled", range(4), ids=["q", "k", "v", "gradient"])
def test_sequence_that_is_not_finite_spoils_no_other(device, spoiled):
    q, k, v = (x.transpose(0, 1) for x in sequence(200, device=device))
    tensors, offsets = [q, k, v, q.flip(0)], indices([0, 70, 90, 200], device)
    attention = partial(sb.attention, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    clean = gradients_of(attention, tensors[:3], tensors[3])
    tensors[spoiled] = tensors[spoiled].index_fill(0, indices([75], device).long(), torch.inf)
    for got, wanted in zip(gradients_of(attention, tensors[:3], tensors[3]), clean, strict=True):
        assert same(got[:70], wanted[:70])
        assert same(got[90:], wanted[90:])
        assert got[75].isnan().all()


def test_gradients_of_a_shared_page_are_added_in_the_order_of_the_table(device):
    q = values((3, 4, 5, 64), torch.bfloat16).to(device)
    k, v = (values((4, 16, 2, 64), torch.bfloat16, seed=seed).to(device) for seed in (1, 2))
    table = indices([[0, 1, 0], [2, 0, 1], [1, 0, 2]], device)
    got = gradients_of(partial(sb.attention, block_table=table), (q, k, v), q)
    apart = partial(sb.attention, block_table=torch.arange(9, device=device).view(3, 3))
    of_q, *of_copies = gradients_of(apart, (q, k[table.flatten()], v[table.flatten()]), q)
    assert same(got[0], of_q)
    for actual, copies in zip(got[1:], of_copies, strict=True):
        wanted = torch.zeros_like(k)
        for page, copy in zip(table.flatten().tolist(), copies, strict=True):
            wanted[page] += copy
        assert same(actual, wanted)


@two_forms
def test_strides_and_alignment_change_no_gradient(device, dtype, dim):
    q, k, v = (x[None] for x in sequence(140, dim=dim, dtype=dtype, device=device))
    wanted = gradients_of(sb.attention, (q, k, v), q)
    swapped = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)]
    for moved in swapped, *zip(layouts(q), layouts(k), layouts(v), strict=True):
        got = gradients_of(sb.attention, moved, moved[0])
        assert all(same(a.contiguous(), b) for a, b in zip(got, wanted, strict=True))


def test_result_may_be_changed_in_place_and_a_second_derivative_is_refused():
    inputs = sequence(9)
    doubled = gradients_of(lambda *x: alone(*x).mul_(2), inputs, inputs[0])
    assert all(map(same, doubled, gradients_of(alone, inputs, 2 * inputs[0])))
    q = inputs[0].requires_grad_()
    (first,) = torch.autograd.grad(alone(*inputs).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match=r"attention: .* cannot be differentiated again"):
        first.sum().backward()


@pytest.mark.gpu
@settings(max_examples=30)
@given(
    rows=st.sampled_from([1, 3, 40]),
    most_queries=st.sampled_from([1, 4, 150]),
    most_keys=st.sampled_from([100, 700]),
    group=st.sampled_from([1, 4, 7]),
    page_size=st.sampled_from([1, 8, 48, 256]),
    form=st.sampled_from(FORMS),
    causal=st.booleans(),
    seed=SEEDS,
)
def test_any_mixed_batch_gives_the_gradients_of_the_cpu(
    rows, most_queries, most_keys, group, page_size, form, causal, seed
):
    batch = rows, most_queries, most_keys, group, page_size, form, causal, seed
    q, k, v, attention = mixed_batch(*batch)

    def on(device):
        return gradients_of(attention, to(device, q, k, v), q.flip(0))

    assert all(map(same, on("cuda"), on("cpu")))


@pytest.mark.gpu
@two_forms
def test_graph_of_many_works_follows_the_lengths_and_has_the_bits_of_the_cpu(dtype, dim):
    inputs = [x.transpose(0, 1) for x in sequence(4000, 16, 8, dim, dtype, device="cuda")]
    offsets = indices([0, 1, 2, 3], "cuda")
    attention = partial(sb.attention, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    gradients_of(attention, inputs, inputs[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = gradients_of(attention, inputs, inputs[0])
    offsets.copy_(indices([0, 2500, 3300, 3990], "cuda"))
    graph.replay()
    own = [x[2500:3300, -n:].transpose(0, 1).cpu() for x, n in zip(inputs, (2, 1, 1), strict=True)]
    for whole, wanted in zip(got, gradients_of(alone, own, own[0]), strict=True):
        assert same(whole[2500:3300, -len(wanted) :].transpose(0, 1), wanted)
        assert not whole[3990:].any()
