"""`sb.sample`: its bits, its distribution, and what it refuses."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, KINDS, SEEDS, assert_bits, layouts, same, to, values

import samebits as sb
from samebits import reference
from samebits.models._scores import logprobs_at, ranks_of, top_tokens
from samebits.ops._sampling import draw

SETTINGS = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([1.0, 0.7, 0.0, 2.5, 1e-3, 1e-40]),
        "top_k": st.sampled_from([0, 0, -1, 1, 2, 20, 10**6]),
        "top_p": st.sampled_from([1.0, 1.0, 0.95, 0.3, 1e-6, 0.0]),
        "min_p": st.sampled_from([0.0, 0.0, 0.05, 1.0, 1e-40]),
    }
)
INTEGERS = st.integers(-(2**63), 2**63 - 1)
ROWS = st.lists(st.tuples(INTEGERS, INTEGERS, SETTINGS), min_size=1, max_size=4)
VOCABULARIES = st.one_of(st.integers(1, 300), st.sampled_from([1024, 2049, 40000]))


def assert_is_the_references(device, logits, rows):
    seeds, positions, settings = zip(*rows, strict=True)
    by_name = {name: torch.tensor([s[name] for s in settings]).to(device) for name in settings[0]}
    keys = to(device, torch.tensor(seeds), torch.tensor(positions))
    tokens, logprobs = sb.sample(logits.to(device), *keys, **by_name)
    expected = [reference.sample(x, s, p, **o) for x, (s, p, o) in zip(logits, rows, strict=True)]
    assert tokens.tolist() == [token for token, _ in expected]
    assert_bits(logprobs, torch.stack([logprob for _, logprob in expected]))


@given(ROWS, VOCABULARIES, st.sampled_from(FLOATS), KINDS, SEEDS)
def test_sample_is_the_references(target, rows, vocabulary, dtype, kind, seed):
    assert_is_the_references(target, values((len(rows), vocabulary), dtype, kind, seed), rows)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("vocabulary", [32000, 50257, 151936, 262144, 300000])
def test_real_vocabularies_give_the_references_tokens(device, vocabulary, dtype):
    usual = {"temperature": 0.7, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    changes = {}, {"top_p": 0.1}, {"top_k": 20, "top_p": 0.5}, {"min_p": 0.1}, {"temperature": 0.0}
    rows = [(seed, 7, usual | change) for seed, change in enumerate(changes)]
    assert_is_the_references(device, values((len(rows), vocabulary), dtype), rows)


def test_generator_is_philox():
    """The first of the answers that Philox's authors publish with Random123."""
    assert list(reference.random_words(0, 0, 4)) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_noise_is_accurate_to_its_ends():
    words = np.array([0, 1, 1000, 2**22 - 1, 2**22, 2**31, 2**32 - 2**20])
    exact = -np.log(-np.log1p(-(words + 0.5) / 2**32))
    assert np.abs(reference.gumbel(words).numpy() - exact).max() < 5e-5
    assert reference.gumbel(np.array([2**32 - 1])).isfinite()


def truncated(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """In float64, by sorting."""
    chances = (logits.double() / temperature).softmax(0)
    chances[chances < min_p * chances.max()] = 0
    if top_k:
        chances[chances < chances.topk(top_k).values[-1]] = 0
    chances /= chances.sum()
    chances[(chances * (chances > chances[:, None])).sum(1) >= top_p] = 0
    return chances / chances.sum()


@pytest.mark.parametrize("varies", ["seeds", "positions"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "top_k": 9},
        {"temperature": 1.5, "top_p": 0.8},
        {"min_p": 0.15},
        {"temperature": 2.0, "top_k": 25, "top_p": 0.7, "min_p": 0.05},
    ],
    ids=str,
)
def test_tokens_follow_the_truncated_distribution(device, settings, varies):
    draws, logits = 200_000, values((50,), torch.float32, seed=3).mul(4).round().div(4)  # with ties
    logits[::7] = -torch.inf
    keys = {"seeds": torch.full((draws,), 5), "positions": torch.full((draws,), 5)}
    keys[varies] = torch.arange(draws)
    tokens, _ = sb.sample(*to(device, logits.expand(draws, -1), *keys.values()), **settings)
    counts, expected = tokens.cpu().bincount(minlength=50), draws * truncated(logits, **settings)
    assert counts[expected == 0].sum() == 0
    counts, expected = counts[expected > 0], expected[expected > 0]
    statistic, freedom = ((counts - expected) ** 2 / expected).sum(), len(counts) - 1
    assert freedom > 4
    assert 1e-4 < torch.special.gammaincc(torch.tensor(freedom / 2), statistic / 2) < 1 - 1e-4


def test_long_tail_gets_its_share(device):
    """Each of its tokens has a chance of 2e-6, and together they have a tenth."""
    draws, logits = 1000, torch.zeros(50_001)
    logits[0] = math.log(9 * 50_000)
    numbers = torch.arange(draws)
    tokens, _ = sb.sample(*to(device, logits.expand(draws, -1), numbers, numbers))
    assert abs((tokens > 0).sum().item() - 100) < 4 * math.sqrt(90)


def test_row_is_the_same_in_any_batch_layout_and_type(device):
    logits, seeds = to(device, values((9, 1000), torch.bfloat16), torch.arange(9))
    top_k = torch.tensor([0, 5, 50] * 3, device=device)
    whole = sb.sample(logits, seeds, seeds, temperature=0.8, top_k=top_k, top_p=0.9)

    def check(got, rows=slice(None)):
        assert torch.equal(got[0], whole[0][rows])
        assert same(got[1], whole[1][rows])

    for other in *layouts(logits), logits.float():
        check(sb.sample(other, seeds.int(), seeds, temperature=0.8, top_k=top_k.int(), top_p=0.9))
    for row in range(9):
        rows, options = slice(row, row + 1), {"top_k": int(top_k[row]), "top_p": 0.9}
        options["temperature"] = torch.tensor(0.8, dtype=torch.float64, device=device)
        check(sb.sample(logits[rows], seeds[rows], seeds[rows], **options), rows)


def test_logprob_is_log_softmax_before_truncation(device):
    logits, seeds = to(device, 4 * values((4, 5000), torch.bfloat16), torch.arange(4))
    temperature = torch.tensor([0.7, 1.0, 0.0, 1.3], device=device)
    tokens, logprobs, ranks = draw(logits, seeds, seeds, temperature, 30, 0.9, 0.0, with_ranks=True)
    divisor = torch.tensor([[0.7], [1.0], [1.0], [1.3]], device=device)
    assert same(
        logprobs[:, None], sb.log_softmax(logits.float() / divisor).gather(1, tokens[:, None])
    )
    assert same(logprobs[:, None], logprobs_at(logits, tokens[:, None], temperature))
    assert torch.equal(ranks, ranks_of(logits, tokens))
    assert ranks.max() > 1


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_row_with_no_distribution_has_a_defined_result(device, temperature):
    inf, nan = torch.inf, torch.nan
    rows = [[-inf] * 4, [nan] * 4, [1, nan, 2, 2], [0, inf, 1, inf], [-inf, -inf, -1e30, -inf]]
    logits, seeds = to(device, torch.tensor(rows), torch.arange(5))
    tokens, logprobs = sb.sample(logits, seeds, seeds, temperature=temperature, top_p=0.5, top_k=3)
    assert tokens.tolist() == [0, 0, 2, 1, 2]
    assert_bits(logprobs, torch.tensor([nan, nan, nan, nan, 0]))


@pytest.mark.parametrize("count", [1, 5, 40, 300])
def test_top_tokens_break_ties_toward_the_lower(device, count):
    logits = values((6, 300), torch.bfloat16).mul(2).round()
    expected = logits.argsort(stable=True, descending=True)[:, :count]
    assert torch.equal(top_tokens(logits.to(device), count).cpu(), expected)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1.0),
        ("temperature", math.inf),
        ("temperature", math.nan),
        ("top_k", -2),
        ("top_p", 1.5),
        ("min_p", -0.5),
    ],
)
def test_setting_out_of_range_is_refused_or_on_a_gpu_gives_nan(device, name, value):
    logits, seeds = to(device, torch.arange(8.0).expand(2, 8), torch.arange(2))
    with pytest.raises(RuntimeError, match=f"sample: {name}={value:g}; expected"):
        sb.sample(logits, seeds, seeds, **{name: value})
    of_rows = {name: torch.tensor([1, value], device=device)}
    if device == "cpu":
        with pytest.raises(RuntimeError, match=f"sample: {name}={value:g} in row 1; expected"):
            sb.sample(logits, seeds, seeds, **of_rows)
    else:
        tokens, logprobs = sb.sample(logits, seeds, seeds, **of_rows)
        assert (tokens[1], logprobs.isnan().tolist()) == (7, [False, True])


def test_wrong_shapes_and_types_are_refused():
    logits, seeds = torch.zeros(2, 8), torch.arange(2)
    for arguments, options, words in [
        ((logits[0], seeds, seeds), {}, r"logits has shape \[8\]; expected \[rows, vocabulary\]"),
        ((logits[:, :0], seeds, seeds), {}, "with 1 to"),
        ((logits.double(), seeds, seeds), {}, "logits is float64"),
        ((logits, seeds[:1], seeds), {}, r"seeds has shape \[1\]; expected \[2\]"),
        ((logits, seeds, seeds.float()), {}, "positions is fp32; expected int32 or int64"),
        ((logits, seeds, seeds), {"top_p": torch.ones(3)}, r"top_p has shape \[3\]"),
        ((logits, seeds, seeds), {"top_k": torch.ones(2)}, "top_k is fp32"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            sb.sample(*arguments, **options)
    assert [len(x) for x in sb.sample(logits[:0], seeds[:0], seeds[:0])] == [0, 0]


def test_sample_compiles_and_has_no_gradient(device):
    logits, seeds = to(device, values((3, 99), torch.float32), torch.arange(3))
    compiled = torch.compile(sb.sample, backend="aot_eager", fullgraph=True)
    for function in sb.sample, compiled:
        tokens, logprobs = function(logits.clone().requires_grad_(), seeds, seeds, top_k=5)
        assert torch.equal(tokens, sb.sample(logits, seeds, seeds, top_k=5)[0])
        assert not logprobs.requires_grad
