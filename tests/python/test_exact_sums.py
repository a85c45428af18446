"""The kernels of exact sums and of the gradients' norm, against the reference."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, HALVES, KINDS, SEEDS, assert_bits, layouts, same, values

import samebits as sb
from samebits import reference
from samebits.distributed._integers import own_sum, whole_sum
from samebits.ops._exact_sums import READ_SUMS, ROW_CHECKSUMS, Spans, Sums

SIZES = st.one_of(st.integers(1, 40), st.sampled_from([64, 136, 264]))
LENGTHS = st.lists(st.sampled_from([0, 1, 15, 64, 65, 200]), min_size=1, max_size=4)


def read(sums, dtype=torch.float32, exponent=-44):
    overflow = sums.overflow
    return READ_SUMS(sums.take(), overflow, exponent, dtype)


@given(SIZES, SIZES, LENGTHS, st.sampled_from(HALVES), st.sampled_from([0, 3]), SEEDS)
def test_products_match_the_reference(device, n, k, lengths, dtype, gap, seed):
    """Two groups have the same lengths, and a gap of NaNs comes before each sequence."""
    ends = torch.tensor(lengths * 2).add(gap).cumsum(0).view(2, -1)
    starts = ends - torch.tensor(lengths)
    gradient, x = (torch.full((int(ends.max()), width), torch.nan, dtype=dtype) for width in (n, k))
    terms = []
    for i, rows in enumerate(map(slice, starts.flatten(), ends.flatten())):
        for j, each in enumerate((gradient, x)):
            each[rows] = values(each[rows].shape, dtype, seed=seed + 2 * i + j) / 64
        terms.append(reference.chain(gradient[rows].T, x[rows].T))
    terms = torch.stack(terms).view(2, -1, n, k).transpose(0, 1)
    sums = Sums((2, n, k), -30)
    for _ in range(2):
        sums.add_products(
            gradient.to(device), x.to(device), Spans(starts.to(device), ends.to(device))
        )
    assert_bits(read(sums, exponent=-30), reference.exact_sum([*terms] * 2, 2.0**-30))


@pytest.mark.parametrize("dtype", HALVES)
def test_long_products_are_the_sums_of_matmuls(device, dtype):
    """On a GPU, each block then has several tiles, and its ring goes round many times."""
    n, k, lengths = (
        (2056, 4104, (1500, 0, 64, 700)) if device == "cuda" else (520, 4104, (40, 0, 9))
    )
    gradient, x = (values((sum(lengths), w), dtype, seed=w).to(device) / 16 for w in (n, k))
    edges = torch.tensor([[0, *itertools.accumulate(lengths)]], device=device)
    pairs = zip(gradient.split(lengths), x.split(lengths), strict=True)
    wanted = reference.exact_sum(sb.matmul(a.T, b, out_dtype=torch.float32).cpu() for a, b in pairs)
    for laid_out in gradient, *itertools.islice(layouts(gradient), 0, None, 2):
        sums = Sums((n, k), -44)
        sums.add_products(laid_out, x, Spans(edges[:, :-1], edges[:, 1:]))
        assert_bits(read(sums), wanted)


@given(
    st.sampled_from([1, 7, 129, 300]), SIZES, st.sampled_from(FLOATS), st.booleans(), KINDS, SEEDS
)
def test_rows_match_the_reference(device, rows, width, dtype, has_factors, kind, seed):
    terms, factors = (values((rows, width), dtype, kind, seed + i) for i in range(2))
    targets = torch.randint(-1, 4, (rows,), generator=torch.Generator().manual_seed(seed))
    targets = targets.sort().values if seed % 2 else targets
    sums = Sums((3, width), -44)
    sums.add_rows(terms.to(device), targets.to(device), factors.to(device) if has_factors else None)
    wide = terms.float() * factors.float() if has_factors else terms.float()
    placed = wide[:, None].where(targets[:, None, None] == torch.arange(3)[:, None], 0)
    assert_bits(read(sums, dtype), reference.exact_sum(placed).to(dtype))


@pytest.mark.parametrize(
    ("terms", "wanted"),
    [
        ([2.0**-45, 3 * 2.0**-45, 2.0**-46], 2.0**-43),  # ties go to even
        ([4095.0] * 64, 4095.0 * 64),
        ([4095.0] * 65, torch.nan),
        ([4095.0] * 200 + [-4095.0] * 199, 4095.0),  # it passes the range, and comes back
        ([-4095.0] * 65, torch.nan),
        ([4096.0, -4096.0], torch.nan),
        ([1.0, torch.inf], torch.nan),
        ([1.0, torch.nan], torch.nan),
    ],
)
def test_overflow_shows_in_any_order(device, terms, wanted):
    for order in terms, terms[::-1]:
        sums = Sums((1,), -44)
        sums.add_rows(torch.tensor(order, device=device)[:, None])
        assert_bits(read(sums), torch.tensor([wanted]))


@pytest.mark.parametrize("value", [64.0, torch.inf, torch.nan])
def test_product_that_overflows_spoils_its_sums(device, value):
    x = torch.zeros(2, 136, dtype=torch.bfloat16, device=device)
    x[1, 135] = value
    for end, is_spoiled in (1, False), (2, True):
        sums = Sums((136, 136), -44)
        sums.add_products(x, x, Spans(*torch.tensor([[[0]], [[end]]], device=device)))
        assert (read(sums).isnan() == is_spoiled).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [0, 1, 7, 64, 4099])
def test_checksums_are_those_of_whole_numbers(device, dtype, width):
    x, pairs = values((3, width), dtype), (width + 1) // 2
    factors = integers_of(0, 2 * pairs).view(2, pairs)
    bits = torch.nn.functional.pad(x.float().view(torch.int32), (0, width % 2)).long()
    a, b = bits[:, 0::2], bits[:, 1::2]
    words = torch.stack([b >> 16 << 16 | a >> 16 & 0xFFFF, b << 48 >> 32 | a & 0xFFFF])
    wanted = (words * factors[:, None]).sum((0, 2))
    factors = factors[: 1 if dtype == torch.bfloat16 else 2].to(device)
    for laid_out in x.to(device), *(layouts(x.to(device)) if width else ()):
        table = torch.full((3, 3), 7, device=device)
        ROW_CHECKSUMS(table, 1, laid_out, factors)
        assert table.tolist() == [[7] * 3, wanted.tolist(), [7] * 3]
    for arguments, message in (
        ((table, 0, laid_out, factors[:0]), "factors has shape"),
        ((table, 3, laid_out, factors), "not a row of the table"),
        ((table, 0, laid_out[:2], factors), "one for each of 2 rows"),
    ):
        with pytest.raises(RuntimeError, match=message):
            ROW_CHECKSUMS(*arguments)


def integers_of(rank, count):
    return torch.randint(
        -(2**63), 2**63 - 1, (count,), generator=torch.Generator().manual_seed(rank)
    )


def add_integers(g):
    for count in 1, 6, 70_001:
        wanted = sum(integers_of(rank, count) for rank in range(g.world_size))
        own = integers_of(g.rank, count).to(g.device)
        assert torch.equal(whole_sum(g, own).cpu(), wanted)
        padded = torch.nn.functional.pad(wanted, (0, -count % g.world_size))
        assert torch.equal(own_sum(g, own).cpu(), padded.chunk(g.world_size)[g.rank])


def test_integers_add_over_every_transport(ranks):
    ranks.run(add_integers)


def with_gradients(gradients, device):
    model = torch.nn.ParameterList(torch.empty_like(x, device=device) for x in gradients)
    for parameter, gradient in zip(model, gradients, strict=True):
        parameter.grad = gradient.to(device, copy=True)
    return model


@given(st.sampled_from([1, 9, 4099, 70_000]), st.sampled_from(FLOATS), KINDS, SEEDS)
def test_norm_matches_the_reference_however_the_values_are_cut(device, count, dtype, kind, seed):
    whole = values((count,), dtype, kind, seed)
    wanted = reference.gradient_norm([whole])
    for pieces in [whole], whole.flip(0).tensor_split([0, 3, count // 2 + 3]):
        norm = sb.clip_grad_norm_(with_gradients(pieces, device), torch.inf)
        assert norm.isnan() if wanted.isnan() else same(norm, wanted)
    if wanted.isfinite() and wanted > 1e-30:
        assert wanted.item() == pytest.approx(whole.double().norm().item(), rel=2e-7)
