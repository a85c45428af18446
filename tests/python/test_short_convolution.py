"""`sb.short_convolution`."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from delta_support import offsets_of
from hypothesis import given
from hypothesis import strategies as st
from support import FLOATS, HALVES, KINDS, SEEDS, assert_bits, gradients_of, same, to, values

import samebits as sb
from samebits import reference

BF16 = torch.bfloat16


def convolved(x, weight, state, **options):
    return sb.short_convolution(x, weight, state=state, **options)


@given(
    tokens=st.one_of(st.integers(0, 6), st.just(140)),
    channels=st.sampled_from([8, 40, 1032]),
    width=st.integers(2, 4),
    dtype=st.sampled_from(FLOATS),
    kind=KINDS,
    is_contiguous=st.booleans(),
    seed=SEEDS,
)
def test_convolution_and_its_gradients_equal_the_reference(
    device, tokens, channels, width, dtype, kind, is_contiguous, seed
):
    x, state = values((tokens + width - 1, channels), dtype, kind, seed).split([tokens, width - 1])
    weight = values((width, channels), dtype, seed=seed).T
    weight = weight.contiguous() if is_contiguous else weight
    inputs, wanted = (
        to(device, x, weight, state[None]),
        reference.short_convolution(x, weight, state),
    )
    result, final = convolved(*inputs)
    assert_bits(result, wanted[0])
    assert same(final[0], wanted[1])

    upstream = [values(y.shape, dtype, seed=1) for y in (result, final)]
    expected = reference.short_convolution_backward(upstream[0], x, weight, state, upstream[1][0])
    for found, one in zip(gradients_of(convolved, inputs, upstream), expected, strict=True):
        assert_bits(found.view(one.shape), one)


@pytest.mark.parametrize("dtype", HALVES)
def test_activation_is_the_references_for_every_value(target, dtype):
    x = torch.arange(1 << 16).to(torch.int16).view(dtype)[None]
    weight = torch.ones(1 << 16, 2, dtype=dtype)
    result, _ = sb.short_convolution(*to(target, x, weight))
    assert_bits(result, reference.short_convolution(x, weight)[0])


def test_convolution_and_its_gradients_are_pytorchs(device):
    def theirs(x, weight):
        return F.silu(F.conv1d(F.pad(x.mT, (3, 0)), weight, groups=16)).mT

    def ours(x, weight):
        return sb.short_convolution(x, weight, return_state=False)[0]

    x, weight, upstream = (values(s, torch.float32) for s in ((3, 70, 16), (16, 1, 4), (3, 70, 16)))
    expected = theirs(x, weight), *gradients_of(theirs, [x, weight], upstream)
    given = to(device, x, weight)
    for found, one in zip(
        (ours(*given), *gradients_of(ours, given, upstream)), expected, strict=True
    ):
        assert torch.allclose(found.cpu(), one, 1e-4, 1e-4)


def test_sequence_that_is_cut_anywhere_has_the_bits_of_the_whole(device):
    x, weight = to(device, values((9, 24), BF16), values((24, 4), BF16, seed=1))
    whole, final = sb.short_convolution(x, weight)
    for cuts in itertools.combinations_with_replacement(range(10), 2):
        state, parts = None, []
        for part in x.tensor_split(cuts):
            result, state = convolved(part, weight, state)
            parts.append(result)
        assert same(torch.cat(parts), whole)
        assert same(state, final)


def test_sequence_is_the_same_alone_packed_padded_and_in_a_pool(device):
    """There are enough values for a GPU's threads to take several tokens each."""
    lengths, channels = [5, 0, 1, 2, 3, 500, 0, 1, 40, 4], 8192
    offsets = offsets_of(lengths, device, 2)
    x, gradient = (values((sum(lengths) + 3, channels), BF16, seed=s).to(device) for s in (0, 1))
    state, of_final = (values((10, 3, channels), BF16, seed=s).to(device) for s in (2, 3))
    weight = values((channels, 4), BF16, seed=4).to(device)

    def everything(x, state, upstream, **options):
        def function(x, state):
            return convolved(x, weight, state, **options)

        return *function(x, state), *gradients_of(function, [x, state], upstream)

    packed = everything(x, state, [gradient, of_final], cu_seqlens=offsets)
    for i, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        own, row = slice(start, end), slice(i, i + 1)
        alone = everything(x[own], state[row], [gradient[own], of_final[row]])
        assert all(same(a[p], b) for a, p, b in zip(packed, [own, row] * 2, alone, strict=True))
    assert not any(torch.cat([one[:2], one[-1:]]).any() for one in packed[::2])

    mask = torch.tensor([[0, 1, 1, 0, 1, 1, 1, 0], [0] * 8], device=device) != 0
    padded = x.new_full((2, 8, channels), torch.nan).index_put((mask,), x[2:7])
    result, final = convolved(padded, weight, state[:2], mask=mask)
    assert same(result[mask], packed[0][2:7])
    assert same(final, packed[1][:2])

    pool, slots = torch.cat([state[:1], state.flip(0)]), torch.arange(10, 0, -1, device=device)
    past = (torch.arange(10, device=device) != 2).int()
    result, _ = convolved(x, weight, pool, cu_seqlens=offsets, slots=slots, past=past)
    fresh = state.where(past[:, None, None] > 0, 0)
    expected, final = convolved(x, weight, fresh, cu_seqlens=offsets)
    assert same(result, expected)
    assert same(pool, torch.cat([state[:1], final.flip(0)]))


@pytest.mark.parametrize(
    ("x", "weight", "state", "message"),
    [
        ((5, 16), (16, 5), None, "with a width from 2 to 4"),
        ((5, 16), (8, 4), None, "weight has shape .8, 4.; expected .16, width."),
        ((5, 12), (12, 4), None, "x has vectors of 12; expected .* multiple of 8"),
        ((5, 16), (16, 4), (1, 16, 4), "state has shape .1, 16, 4.; expected .1, 3, 16."),
        ((2, 5, 16), (16, 4), (1, 3, 16), "there are 1 states for 2 sequences"),
    ],
)
def test_bad_arguments_are_refused_by_name(x, weight, state, message):
    with pytest.raises(RuntimeError, match=f"short_convolution: .*{message}"):
        convolved(torch.ones(x), torch.ones(weight), state and torch.ones(state))
