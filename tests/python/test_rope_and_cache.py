"""The kernel between an engine's projections and its attention has the bits of its steps."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, KINDS, SEEDS, assert_bits, same, to, values

from samebits import reference

OP = torch.ops.samebits.rope_and_cache


@given(
    st.sampled_from(FLOATS),
    st.sampled_from([64, 128, *range(16, 257, 16)]),
    st.sampled_from([1, 1, 0.75, 0.5, 0.3]),
    st.sampled_from([(1, 1), (9, 3), (32, 8), (5, 5)]),
    st.sampled_from([None, "plain", "zero-centered"]),
    st.booleans(),
    st.sampled_from([0, 1]),
    KINDS,
    SEEDS,
)
def test_fused_steps_are_the_references(
    target, dtype, dim, share, heads, norms, turns, offset, kind, seed
):
    tokens, sizes = 5, [heads[0], heads[1], heads[1]]
    has_norms, zero_centered = norms is not None, norms == "zero-centered"
    pairs = int(dim * share) // 8 * 4 or 4 if has_norms else int(dim * share) // 2
    joined = values((tokens * sum(sizes) * dim + offset,), dtype, kind, seed)
    weights = [values((dim,), dtype, seed=s) if has_norms else None for s in (1, 2)]
    frequencies = values((pairs,), torch.float32) if turns else None
    positions, slots = torch.tensor([[0, 1, 70000, 3, 4]]), torch.tensor([[7, -1, 0, 11, 8]])

    def parts(x):
        return x[offset:].view(1, tokens, -1, dim).split(sizes, 2)

    def finished(x, weight):
        x = reference.rms_norm(x, weight, 1e-5, zero_centered=zero_centered) if has_norms else x
        if not turns:
            return x
        turned = reference.rope(x[..., : 2 * pairs], positions, frequencies, 1.25)
        return torch.cat([turned, x[..., 2 * pairs :]], -1)

    pages = torch.ones(3, heads[1], 4, 2 * dim, dtype=dtype, device=target).transpose(1, 2)
    places = to(target, slots, positions, frequencies)
    settings = *to(target, *weights), 1e-5, zero_centered
    got = OP(*parts(joined.to(target)), *pages.chunk(2, -1), *places, 1.25, *settings)

    q, k, v = parts(joined)
    computed = dim if has_norms else 2 * pairs * turns

    def check(actual, expected):
        assert_bits(actual[..., :computed], expected[..., :computed])
        assert same(actual[..., computed:], expected[..., computed:])

    check(got, finished(q, weights[0]))
    keys, stored_values = pages.flatten(0, 1).cpu().chunk(2, -1)
    real = slots[0] >= 0
    check(keys[slots[0, real]], finished(k, weights[1])[0, real])
    assert same(stored_values[slots[0, real]], v[0, real])
    assert (pages.flatten(0, 1)[[1, 2, 3, 4, 5, 6, 9, 10]] == 1).all()


def test_slot_past_the_cache_is_refused_or_on_a_gpu_skipped(device):
    x, memory = torch.ones(1, 1, 1, 8, device=device), torch.zeros(2, 3, 4, 1, 8, device=device)
    slots = torch.tensor([[8]], device=device)
    arguments = x, x, x, *memory[:, :2], slots, slots, None, 1.0, None, None, 0.0, False
    if device == "cpu":
        with pytest.raises(RuntimeError, match="slots has 8, but the cache has 8 slots"):
            OP(*arguments)
    else:
        OP(*arguments)
    assert not memory.any()


def test_norms_that_it_cannot_fuse_are_refused():
    x, slots = torch.ones(1, 1, 1, 20), torch.zeros(1, 1, dtype=torch.int64)
    arguments = x, x, x, x.clone(), x.clone(), slots, slots, None, 1.0
    with pytest.raises(RuntimeError, match=r"dim is 20, .* must be multiples of 8"):
        OP(*arguments, torch.ones(20), torch.ones(20), 0.0, False)
    with pytest.raises(RuntimeError, match="expected both or neither"):
        OP(*arguments, torch.ones(20), None, 0.0, False)
