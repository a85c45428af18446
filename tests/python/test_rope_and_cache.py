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
    st.sampled_from([32, 64, 128, 256]),
    st.sampled_from([(1, 1), (9, 3), (32, 8), (5, 5)]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([0, 1]),
    KINDS,
    SEEDS,
)
def test_fused_steps_are_the_references(
    target, dtype, dim, heads, has_norms, turns, offset, kind, seed
):
    tokens, sizes = 5, [heads[0], heads[1], heads[1]]
    joined = values((tokens * sum(sizes) * dim + offset,), dtype, kind, seed)
    weights = [values((dim,), dtype, seed=s) if has_norms else None for s in (1, 2)]
    frequencies = values((dim // 2,), torch.float32) if turns else None
    positions, slots = torch.tensor([[0, 1, 70000, 3, 4]]), torch.tensor([[7, -1, 0, 11, 8]])

    def parts(x):
        return x[offset:].view(1, tokens, -1, dim).split(sizes, 2)

    def finished(x, weight):
        x = reference.rms_norm(x, weight, 1e-5) if has_norms else x
        return reference.rope(x, positions, frequencies, 1.25) if turns else x

    pages = torch.ones(3, heads[1], 4, 2 * dim, dtype=dtype, device=target).transpose(1, 2)
    places = to(target, slots, positions, frequencies)
    got = OP(
        *parts(joined.to(target)), *pages.chunk(2, -1), *places, 1.25, *to(target, *weights), 1e-5
    )

    q, k, v = parts(joined)
    check = assert_bits if has_norms or turns else lambda a, b: same(a, b) or pytest.fail("copied")
    check(got, finished(q, weights[0]))
    keys, stored_values = pages.flatten(0, 1).cpu().chunk(2, -1)
    real = slots[0] >= 0
    check(keys[slots[0, real]], finished(k, weights[1])[0, real])
    assert same(stored_values[slots[0, real]], v[0, real])
    assert (pages.flatten(0, 1)[[1, 2, 3, 4, 5, 6, 9, 10]] == 1).all()


def test_slot_past_the_cache_is_refused_or_on_a_gpu_skipped(device):
    x, memory = torch.ones(1, 1, 1, 8, device=device), torch.zeros(2, 3, 4, 1, 8, device=device)
    slots = torch.tensor([[8]], device=device)
    arguments = x, x, x, *memory[:, :2], slots, slots, None, 1.0, None, None, 0.0
    if device == "cpu":
        with pytest.raises(RuntimeError, match="slots has 8, but the cache has 8 slots"):
            OP(*arguments)
    else:
        OP(*arguments)
    assert not memory.any()


def test_norms_that_it_cannot_fuse_are_refused():
    x, slots = torch.ones(1, 1, 1, 24), torch.zeros(1, 1, dtype=torch.int64)
    arguments = x, x, x, x.clone(), x.clone(), slots, slots, None, 1.0
    with pytest.raises(RuntimeError, match="dim is 24; with norms it must be a power of two"):
        OP(*arguments, torch.ones(24), torch.ones(24), 0.0)
    with pytest.raises(RuntimeError, match="expected both or neither"):
        OP(*arguments, torch.ones(24), None, 0.0)
