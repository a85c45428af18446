"""The short causal convolution that comes before a gated delta rule."""

from typing import Any

from torch import Tensor

from ._autocast import autocast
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


def _backward(ctx: Any, gradient: Tensor, of_final: Tensor) -> Gradients:
    saved = ctx.saved_tensors
    has_state = saved[2] is not None
    of_x, of_weight, of_state = call(
        GRADIENT, gradient, of_final if has_state else None, *saved, *ctx.settings
    )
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
    lambda _, __, x, weight, state, *___: (fake_like(x), fake_like(weight), _like_state(x, state)),
    refuse_second_derivative("short_convolution"),
)
