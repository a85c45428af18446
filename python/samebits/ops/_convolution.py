"""The short causal convolution that comes before a gated delta rule."""

from typing import Any

import torch
from torch import Tensor

from ._autocast import autocast
from ._grouped import groups_of_rows
from ._library import call
from ._registration import Gradients, fake_like, keep_tensors, operator, refuse_second_derivative
from ._sequences import Runs, check_pool

#: As in samebits/linear_attention.h.
CONVOLUTION_WIDTHS = range(2, 5)


def short_convolution(
    x: Tensor,
    weight: Tensor,
    *,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    mask: Tensor | None = None,
    slots: Tensor | None = None,
    past: Tensor | None = None,
    return_state: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """A causal convolution of each channel along the tokens, and then SiLU. Returns the result and
    the state to continue from.

    x is [batch, tokens, channels] or [tokens, channels], with a multiple of 8 channels. `weight` is
    [channels, width], or [channels, 1, width] as `torch.nn.Conv1d` has it, with a width from 2 to
    4. A state is [sequences, width - 1, channels] of x's dtype: the latest inputs, oldest first.

    The keyword arguments mean what they do for `samebits.gated_delta_rule`.
    """
    x, weight = autocast(x, weight)
    weight = weight[:, 0] if weight.dim() == 3 and weight.shape[1] == 1 else weight
    if x.dim() not in (2, 3) or weight.dim() != 2 or weight.shape[1] not in CONVOLUTION_WIDTHS:
        raise RuntimeError(
            f"short_convolution: x has shape {list(x.shape)} and weight has shape "
            f"{list(weight.shape)}; expected [batch, tokens, channels] or [tokens, channels], and "
            "[channels, width] with a width from 2 to 4"
        )
    check_pool("short_convolution", state, slots, past, x, weight)
    runs = Runs.checked("short_convolution", x.shape[:-1], cu_seqlens, mask)
    if slots is not None:
        result = call(IN_POOL, runs.pack(x), weight, state, runs.offsets, slots, past, runs.count)
    else:
        if state is None and return_state:
            state = x.new_zeros(runs.count, weight.shape[1] - 1, x.shape[-1])
        result, state = call(CONVOLUTION, runs.pack(x), weight, state, runs.offsets, runs.count)
    return runs.unpack(result), state if return_state else None


def _like_state(x: Tensor, state: Tensor | None) -> Tensor:
    return x.new_empty(0 if state is None else state.shape)


def _add_terms(
    receiver: Any, of_sums: Tensor, x: Tensor, width: int, offsets: Tensor | None, count: int
) -> None:
    """To sums that are [width, channels], for sequences that start from zeros."""
    tokens = len(x)
    if offsets is None:
        offsets = torch.arange(count + 1, device=x.device) * (tokens // max(count, 1))
    sequence = groups_of_rows(offsets, tokens)
    position = (torch.arange(tokens, device=x.device) - offsets[sequence]).where(
        sequence < count, -1
    )
    for lag in range(min(width, tokens)):
        targets = torch.where(position[lag:] >= lag, width - 1 - lag, -1)
        receiver.add_rows(of_sums[lag:], targets, x[: tokens - lag])


def _fake_gradient(_: Tensor, __: Any, x: Tensor, weight: Tensor, *others: Any) -> Gradients:
    of_sums = x.new_empty(x.shape if others[-1] else 0)
    return fake_like(x), fake_like(weight), _like_state(x, others[0]), of_sums


def _backward(ctx: Any, gradient: Tensor, of_final: Tensor) -> Gradients:
    saved, receiver = ctx.saved_tensors, ctx.receivers[1]
    x, weight, state, offsets = saved
    has_state, settings = state is not None, (*ctx.settings, receiver is not None)
    of_x, of_weight, of_state, of_sums = call(
        GRADIENT, gradient, of_final if has_state else None, *saved, *settings
    )
    if receiver is not None:
        _add_terms(receiver, of_sums, x, weight.shape[1], offsets, *ctx.settings)
        of_weight = None
    return of_x, of_weight, of_state if has_state else None, None, None


CONVOLUTION = operator(
    "short_convolution",
    lambda x, weight, state, *_: (fake_like(x), _like_state(x, state)),
    _backward,
    keep_tensors(4),
)
IN_POOL = operator("short_convolution_in_pool", fake_like)
GRADIENT = operator(
    "short_convolution_gradient",
    _fake_gradient,
    refuse_second_derivative("short_convolution"),
)
