"""Windows, caps, sinks, lse, and heads of any size: forward and backward."""

from functools import partial

import pytest
import torch
from attention_support import (
    FORMS,
    OTHER_FORMS,
    alone,
    error,
    every_width,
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
from support import KINDS, SEEDS, assert_bits, gradients_of, layouts, same, to, values

import samebits as sb
from samebits import reference
from samebits.ops._attention import _attend, attend
from samebits.ops._attention_steps import Keys

ANY_FORM = st.sampled_from(FORMS + OTHER_FORMS)
CAPS = st.sampled_from([None, None, 1.0, 30.0])


def with_lse(q, k, v, sinks=None, **options):
    results = sb.attention(q[None], k[None], v[None], sinks=sinks, return_lse=True, **options)
    return [x[0] for x in results]


def test_reference_tanh_is_close_and_never_passes_one():
    x = torch.linspace(-12, 12, 200_000)
    assert (reference.tanh(x) / x.double().tanh() - 1).abs().max() < 3.3e-7
    assert reference.tanh(x).abs().max() == 1
    ends = torch.tensor([-0.0, 1e-30, torch.inf, torch.nan])
    assert_bits(reference.tanh(ends)[:3], torch.tensor([0.0, 1e-30, 1]))
    assert reference.tanh(ends)[3].isnan()


@settings(max_examples=12)
@given(
    queries=st.integers(1, 3),
    keys=st.one_of(st.integers(0, 40), st.sampled_from([129, 600])),
    window=st.sampled_from([None, 1, 2, 17, 130]),
    dropped=st.sampled_from([0, 5, 500, 2**40 + 130]),
    form=ANY_FORM,
    softcap=CAPS,
    has_sinks=st.booleans(),
    kind=KINDS,
    seed=SEEDS,
)
def test_variants_equal_the_reference(
    target, queries, keys, window, dropped, form, softcap, has_sinks, kind, seed
):
    dtype, dim = form
    shapes = (3, queries, dim), (1, keys, dim), (1, keys, dim)
    q, k, v = (
        values(shape, dtype, kind if i == seed % 4 else "ordinary", seed + i)
        for i, shape in enumerate(shapes)
    )
    sinks = 4 * values((3,), torch.float32, kind if seed % 4 == 3 else "ordinary", seed)
    out, lse = with_lse(
        *to(target, *[q, k, v, sinks][: 3 + has_sinks]),
        window=window,
        softcap=softcap,
        keys_dropped=indices([dropped], target, torch.int64),
    )
    for i in range(queries):
        end = max(keys - (queries - 1 - i), 0)
        first = max(end - (window or end), 0)
        wanted = reference.attention_and_lse(
            *(q[:, i], k[0, first:end], v[0, first:end]),
            skipped=dropped + first,
            softcap=softcap,
            sinks=sinks if has_sinks else None,
        )
        assert_bits(out[:, i], wanted[0])
        assert_bits(lse[:, i], wanted[1][:, 0])


@settings(max_examples=10)
@given(
    shares=st.lists(st.sampled_from([0, 0.1, 0.5, 0.9, 1]), min_size=1, max_size=7),
    keys=st.one_of(st.integers(0, 40), st.sampled_from([129, 300])),
    window=st.sampled_from([None, 1, 17, 130]),
    dropped=st.sampled_from([0, 5, 500]),
    group=st.sampled_from([1, 3, 20]),
    form=ANY_FORM,
    softcap=CAPS,
    kind=KINDS,
    seed=SEEDS,
)
def test_gradients_of_variants_equal_the_reference(
    target, shares, keys, window, dropped, group, form, softcap, kind, seed
):
    (dtype, dim), seen = form, [int(share * keys) for share in shares]
    shapes = (group, len(seen), dim), (1, keys, dim), (1, keys, dim), (group, len(seen), dim)
    q, k, v, upstream = (
        values(shape, dtype, kind if i == seed % 4 else "ordinary", seed + i)
        for i, shape in enumerate(shapes)
    )
    sinks, of_lse = (values(s, torch.float32, seed=seed) for s in [(group,), (len(seen), group)])
    where = {"keys_seen": indices([seen], target), "keys_dropped": indices([dropped], target)}

    def attention(q, k, v, sinks):
        own = Keys(**where, causal=False, window=window)
        return _attend(q[None], k[None], v[None], own, None, None, softcap, sinks, True)

    got = gradients_of(attention, to(target, q, k, v, sinks), [upstream[None], of_lse[None]])
    of_q, of_k, of_v, terms = reference.attention_backward(
        *(upstream.transpose(0, 1), q.transpose(0, 1), k[0], v[0], seen),
        window=window,
        dropped=dropped,
        softcap=softcap,
        sinks=sinks,
        lse_gradient=of_lse,
    )
    wanted = of_q.transpose(0, 1), of_k[None], of_v[None], reference.row_sum(terms.T)[:, 0]
    for actual, expected in zip(got, wanted, strict=True):
        assert_bits(actual, expected)


@every_width
@pytest.mark.parametrize("variant", [{}, {"window": 150, "softcap": 5.0}], ids=["sinks", "all"])
def test_variants_and_their_gradients_are_close_to_float64(device, dtype, dim, variant):
    inputs = [*sequence(300, dim=dim, dtype=dtype, device=device), torch.arange(4.0).to(device) * 2]
    upstream = [values((4, 300, dim), dtype, seed=9), values((4, 300), torch.float32, seed=8)]

    def best(q, k, v, sinks):
        return exact(q, k, v, sinks=sinks, lse=True, **variant)

    limit = 2.5e-3 if dtype == torch.bfloat16 else 3.5e-4
    (out, lse), (best_out, best_lse) = with_lse(*inputs, **variant), best(*inputs)
    assert error(out, best_out) < limit
    assert (lse - best_lse).abs().max() < 3e-4
    got = gradients_of(partial(with_lse, **variant), inputs, upstream)
    wanted = gradients_of(best, [x.double() for x in inputs], upstream)
    *errors, of_sinks = map(error, got, wanted)
    assert max(errors) < 2.4 * limit
    assert of_sinks < 6 * limit  # four sums, of terms that mostly cancel


@every_width
@pytest.mark.parametrize("window", [100, 700])
def test_query_in_a_window_is_the_same_in_prefill_and_from_a_cache_that_drops_keys(
    device, dtype, dim, window
):
    q, k, v = sequence(1300, 2, 1, dim, dtype, device=device)
    attention = partial(with_lse, sinks=q[:, 0, 0], window=window, softcap=20.0)
    whole = attention(q, k, v)
    for first, end in (90, 140), (1000, 1300), *((i, i + 1) for i in (99, 100, 227, 611, 1211)):
        for dropped in 0, max(first - window + 1, 0):
            kept = k[:, dropped:end], v[:, dropped:end]
            part = attention(q[:, first:end], *kept, keys_dropped=indices([dropped], device))
            assert all(map(same, part, (x[:, first:end] for x in whole))), (first, dropped)


def test_window_that_holds_every_key_changes_nothing(device):
    inputs = sequence(600, device=device)
    assert same(alone(*inputs, window=600), alone(*inputs))
    assert same(alone(*inputs, window=2**62), alone(*inputs))
    assert not same(alone(*inputs, window=599), alone(*inputs))


@pytest.mark.parametrize(("dtype", "dim"), [FORMS[0], OTHER_FORMS[1]], ids=str)
@pytest.mark.parametrize("queries", [1, 70])
def test_what_lies_before_every_window_is_not_read(device, dtype, dim, queries):
    """The keys there are NaN, and an engine has taken their pages back."""
    lengths, starts, window = [900, 150, 300], [0, 32, 3], 200
    rows = [sequence(n, 4, 2, dim, dtype, seed, device) for seed, n in enumerate(lengths)]
    rows = [(q[:, -queries:], k, v) for q, k, v in rows]
    wanted = torch.stack([alone(*row, window=window) for row in rows])
    gradients = [
        x for row in rows for x in gradients_of(partial(alone, window=window), row, row[0])
    ]
    unseen = [max(n - queries + 1 - window, 0) for n in lengths]
    start = indices(starts, device)
    ranges = {"key_start": start, "key_end": start + indices(lengths, device), "window": window}
    for (_, k, v), count in zip(rows, unseen, strict=True):
        k[:, :count] = v[:, :count] = torch.nan

    def in_pages(size, ks, vs):
        (k, table), (v, _) = (paged(x, size, starts) for x in (ks, vs))
        for entries, first, count in zip(table, starts, unseen, strict=True):
            entries[: (first + count) // size] = -1
        return k, v, ranges | {"block_table": table}

    for store in [
        lambda ks, vs: (padded(ks, 920, starts), padded(vs, 920, starts), ranges),
        lambda ks, vs: (
            *(packed(x)[0] for x in (ks, vs)),
            {"cu_seqlens_k": packed(ks)[1], "window": window},
        ),
        *(partial(in_pages, size) for size in (1, 16, 200)),
    ]:

        def together(*inputs, store=store):
            k, v, options = store(inputs[1::3], inputs[2::3])
            return sb.attention(torch.stack(inputs[::3]), k, v, **options)

        inputs = [x for row in rows for x in row]
        assert same(together(*inputs), wanted)
        assert all(map(same, gradients_of(together, inputs, torch.stack(inputs[::3])), gradients))


@pytest.mark.parametrize(("dtype", "dim"), [FORMS[0], OTHER_FORMS[1]], ids=str)
@pytest.mark.parametrize("key", [1, 130, 260])
def test_key_that_is_not_finite_spoils_only_the_windows_that_hold_it(device, dtype, dim, key):
    q, k, v = sequence(560, 2, 2, dim, dtype, device=device)
    attention = partial(alone, window=150)
    bad_k, bad_v = k.clone(), v.clone()
    bad_v[1, key, dim - 3] = bad_v[1, key + 2, 5] = bad_k[0, key] = torch.inf
    expected, of_q = attention(q, k, v).cpu(), gradients_of(attention, (q, k, v), q)[0].cpu()
    inside = slice(key, key + 150)
    expected[0, inside] = expected[1, inside, dim - 3] = torch.nan
    expected[1, key + 2 : key + 152, 5] = of_q[0, inside] = of_q[1, key : key + 152] = torch.nan
    assert_bits(attention(q, bad_k, bad_v), expected)
    assert_bits(gradients_of(attention, (q, bad_k, bad_v), q)[0], of_q)


@two_forms
def test_padding_changes_no_gradient_in_a_window(device, dtype, dim):
    inputs = sequence(450, 6, 2, dim, dtype, device=device)
    upstream = values(inputs[0].shape, dtype, seed=9)
    is_real = torch.arange(600) < 455
    is_real[[0, 1, 2, 300, 301]] = False
    real = is_real.nonzero()[:, 0]
    order = torch.cat([real, (~is_real).nonzero()[:, 0]])
    where = to(device, order[None], is_real.cumsum(0)[None])
    keys = Keys(key_order=where[0], keys_seen=where[1], window=100)

    def with_padding(*inputs):
        wide = (x.new_ones(len(x), 600, dim).index_copy(1, real.to(device), x) for x in inputs)
        return attend(*(x[None] for x in wide), keys, None)[0][:, real]

    functions = with_padding, partial(alone, window=100)
    assert same(*(f(*inputs) for f in functions))
    assert all(map(same, *(gradients_of(f, inputs, upstream) for f in functions)))


@pytest.mark.parametrize(("dtype", "dim"), OTHER_FORMS[1:3], ids=str)
@pytest.mark.parametrize("queries", [1, 140])
def test_strides_change_nothing_and_nothing_beyond_a_head_is_touched(device, dtype, dim, queries):
    q, k, v = (x[None] for x in sequence(600, dim=dim, dtype=dtype, device=device))
    q = q[:, :, :queries]
    expected = sb.attention(q, k, v), *gradients_of(sb.attention, (q, k, v), q)
    for moved in zip(layouts(q), layouts(k), layouts(v), strict=True):
        got = sb.attention(*moved), *gradients_of(sb.attention, moved, moved[0])
        assert all(same(a.contiguous(), b) for a, b in zip(got, expected, strict=True))
    wide = q.new_zeros(*q.shape[:3], 256)
    out, lse = sb.attention(q, k, v, out=wide[..., :dim], return_lse=True)
    assert same(out.contiguous(), expected[0])
    assert same(lse, sb.attention(q, k, v, return_lse=True)[1])
    assert not wide[..., dim:].any()


def test_lse_joins_the_results_of_two_parts_of_the_keys(device):
    q, k, v = (x.transpose(0, 1) for x in sequence(90, device=device))
    offsets = partial(indices, device=device)

    def part(keys):
        where = {"cu_seqlens_q": offsets([0, 90]), "cu_seqlens_k": offsets([0, len(k[keys])])}
        return sb.attention(q, k[keys], v[keys], causal=False, return_lse=True, **where)

    (a, of_a), (b, of_b), (whole, lse) = map(part, (slice(30), slice(30, None), slice(None)))
    assert (torch.logaddexp(of_a, of_b) - lse).abs().max() < 3e-4
    assert (
        error(a * (of_a - lse).exp()[..., None] + b * (of_b - lse).exp()[..., None], whole) < 4e-3
    )


def test_compiled_variants_have_the_same_bits_and_gradients(device):
    inputs = [*sequence(40, device=device), torch.ones(4, dtype=torch.bfloat16, device=device)]
    eager = partial(with_lse, window=9, softcap=3.0)
    compiled = torch.compile(eager, fullgraph=True, backend="aot_eager")
    results = eager(*inputs)
    assert all(map(same, compiled(*inputs), results))
    assert all(map(same, *(gradients_of(f, inputs, results) for f in (compiled, eager))))


@pytest.mark.gpu
@settings(max_examples=80)
@given(
    rows=st.sampled_from([1, 3, 20]),
    most_queries=st.sampled_from([1, 1, 4, 150]),
    most_keys=st.sampled_from([100, 700, 2500]),
    group=st.sampled_from([1, 4, 9]),
    page_size=st.sampled_from([1, 16, 48, 256]),
    form=ANY_FORM,
    window=st.sampled_from([None, 1, 100, 600]),
    softcap=CAPS,
    drops=st.booleans(),
    seed=SEEDS,
)
def test_any_mixed_batch_of_variants_gives_the_bits_and_gradients_of_the_cpu(
    rows, most_queries, most_keys, group, page_size, form, window, softcap, drops, seed
):
    batch = rows, most_queries, most_keys, group, page_size, form, True, seed
    variant = {"window": window, "softcap": softcap, "drops": drops, "return_lse": True}
    *inputs, attention = mixed_batch(*batch, **variant)
    inputs += [values((2 * group,), torch.float32, seed=seed)] * (seed % 3 > 0)

    def on(device):
        results = attention(*to(device, *inputs))
        upstream = [inputs[0].flip(0), inputs[0][..., 0]]
        return *results, *gradients_of(attention, to(device, *inputs), upstream)

    for got, wanted in zip(on("cuda"), on("cpu"), strict=True):
        assert same(got, wanted)


@pytest.mark.gpu
@every_width
def test_many_work_items_in_a_window_give_the_bits_of_the_cpu(dtype, dim):
    inputs = sequence(3000, 16, 8, dim, dtype, device="cuda")
    attention = partial(alone, window=700)
    whole = attention(*inputs), *gradients_of(attention, inputs, inputs[0])
    own = [x[-n:].cpu() for x, n in zip(inputs, (2, 1, 1), strict=True)]
    for got, wanted in zip(
        whole, (attention(*own), *gradients_of(attention, own, own[0])), strict=True
    ):
        assert same(got[-len(wanted) :], wanted)
