"""Attention: the function, and the keys that each query sees."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._attention_steps import Keys
from ._autocast import autocast
from ._library import call, call_into, require
from ._registration import Gradients, operator, refuse_second_derivative

HEAD_SIZES = (64, 128)
DTYPES = (torch.bfloat16, torch.float16)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    key_start: Tensor | None = None,
    key_end: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.mT) @ v`, where a query's bits depend only on the keys that it sees.

    q, k and v are [batch, heads, tokens, dim] in bf16 or fp16, and dim is 64 or 128. k and v may
    have fewer heads than q, as in grouped-query attention. `scale` defaults to 1 / sqrt(dim).

    If `causal`, each sequence's last query sees all its keys, and each earlier query one fewer. A
    query that sees no key gives zeros.

    The remaining arguments say where the keys are. They are int32 or int64, on q's device:

    - `key_start`, `key_end`: [batch]. The range of each sequence's keys that is not padding.
    - `cu_seqlens_q`, `cu_seqlens_k`: [batch + 1], where sequences begin in a packed
      [tokens, heads, dim].
    - `block_table`: [batch, pages]. k and v are then [pages, page size, heads, dim].

    `out` takes the result in place. It has q's shape and dtype, and gets no gradient.
    """
    keys = Keys(key_start, key_end, cu_seqlens_q, cu_seqlens_k, block_table, causal=causal)
    q, k, v = autocast(q, k, v)
    result = attend(q, k, v, keys, scale, out)
    # The backward pass reads the result, and a caller may change its own in place.
    return result.clone() if result.requires_grad else result


def attend(
    q: Tensor, k: Tensor, v: Tensor, keys: Keys, scale: float | None, out: Tensor | None = None
) -> Tensor:
    if scale is not None and scale < 0:
        q, scale = -q, -scale
    if out is not None:
        return call_into("attention", ATTENTION_OUT, (q, k, v, *keys, scale), out)
    # As in PyTorch, a q that is a transposed [batch, tokens, heads, dim] gives a result that is.
    tokens_first = q.dim() == 4 and q.stride(2) > q.stride(1)
    result: Tensor = call(ATTENTION, q, k, v, *keys, scale, bool(tokens_first))[0]
    return result.transpose(1, 2) if tokens_first else result


def _like(x: Tensor, tokens_first: bool) -> Tensor:
    return x.new_empty((x.transpose(1, 2) if tokens_first else x).shape)


def _fake_attention(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    of_lse = (q.transpose(1, 2) if q.dim() == 4 else q).shape[:-1]
    return _like(q, others[-1]), q.new_empty(of_lse, dtype=torch.float32)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:-3], *output)
    *ctx.settings, ctx.tokens_first = inputs[-3:]
    ctx.mark_non_differentiable(output[1])


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> Gradients:
    *inputs, out, lse = ctx.saved_tensors
    if ctx.tokens_first:
        out, gradient = out.transpose(1, 2), gradient.transpose(1, 2)
    keys = Keys(*inputs[3:])
    swapped = ctx.tokens_first and keys.block_table is None and keys.cu_seqlens_k is None
    found = call(_GRADIENTS, *inputs, *ctx.settings, swapped, out, lse, gradient)
    of_inputs = (x.transpose(1, 2) if swapped else x for x in found)
    return *of_inputs, *(None,) * (len(ctx.needs_input_grad) - 3)


_GRADIENTS = operator(
    "attention_gradients",
    lambda *arguments: tuple(_like(x, arguments[-4]) for x in arguments[:3]),
    refuse_second_derivative("attention"),
)
ATTENTION = operator("attention", _fake_attention, _backward, _keep)
ATTENTION_OUT = operator("attention_out", lambda *_: None)


class RealKeys(NamedTuple):
    """Of a boolean [batch, slots]."""

    order: Tensor  # the real slots, and then the others
    counts: Tensor  # of the real slots up to and including each

    @classmethod
    def of(cls, real: Tensor) -> "RealKeys":
        counts = real.cumsum(-1)
        slots = torch.arange(real.shape[-1], device=real.device).expand_as(counts)
        places = torch.where(real, counts - 1, counts[:, -1:] + slots - counts)
        return cls(torch.empty_like(counts).scatter(1, places, slots), counts)


def keys_of_mask(op: str, mask: Tensor, batch: int, queries: int, slots: int) -> Keys:
    """For a boolean or additive mask that broadcasts to [batch, heads, queries, slots]. Each query
    has to see the first few of the keys that some query of its row sees."""
    if mask.requires_grad:
        raise RuntimeError(f"{op}: the mask requires a gradient; samebits' attention has no bias")
    sees = mask if mask.dtype == torch.bool else mask == 0
    if mask.dtype != torch.bool:
        require(
            (sees | (mask <= torch.finfo(mask.dtype).min)).all(),
            f"{op}: the mask adds values other than 0 and -inf; samebits' attention has no bias",
        )
    sees = sees.expand(*sees.shape[:-1], slots)
    real = sees[:, 0].any(1)
    order, counts = RealKeys.of(real)
    seen = sees[:, 0].sum(-1)
    require(
        (sees == (real[:, None] & (counts[:, None] <= seen[..., None]))[:, None]).all(),
        f"{op}: samebits cannot express this mask. It takes causal masks and padding, the same for "
        "every head, and no sliding window; for packed rows, use samebits.attention",
    )
    return Keys(
        key_order=order.expand(batch, slots), keys_seen=seen.expand(batch, queries), causal=False
    )
