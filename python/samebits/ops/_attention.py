"""Attention: the function, and the keys that each query sees."""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from ._attention_steps import Keys
from ._autocast import autocast
from ._library import FLOATS, call, call_into, require
from ._reductions import reduce
from ._registration import Gradients, operator, receiver_of, refuse_second_derivative

HEAD_SIZES = range(16, 257, 16)
DTYPES = (torch.bfloat16, torch.float16)


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Any
) -> Tensor: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_start: Tensor | None = None,
    key_end: Tensor | None = None,
    keys_dropped: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`softmax(scale * q @ k.mT) @ v`, where a query's bits depend only on the keys that it sees.

    q, k and v are [batch, heads, tokens, dim] in bf16 or fp16, and dim is a multiple of 16 up to
    256. k and v may have fewer heads than q, as in grouped-query attention. `scale` defaults to
    1 / sqrt(dim).

    If `causal`, each sequence's last query sees all its keys, and each earlier query one fewer. A
    query that sees no key gives zeros.

    - `window`: a query sees its own key and the `window - 1` before it.
    - `softcap`: a scaled score x becomes `softcap * tanh(x / softcap)`.
    - `sinks`: [heads]. Each joins its head's softmax as one more score, which has no value.

    The next arguments say where the keys are. They are int32 or int64, on q's device:

    - `key_start`, `key_end`: [batch]. The range of each sequence's keys that is not padding.
    - `keys_dropped`: [batch]. How many of each sequence's first keys a cache no longer holds.
    - `cu_seqlens_q`, `cu_seqlens_k`: [batch + 1], where sequences begin in a packed
      [tokens, heads, dim].
    - `block_table`: [batch, pages]. k and v are then [pages, page size, heads, dim].

    `out` takes the result in place. It has q's shape and dtype, and gets no gradient.

    With `return_lse`, it also returns the logarithm of each query's softmax denominator, in fp32,
    with q's shape less its last dimension.
    """
    if window is not None and isinstance(window, (bool, float, tuple, list)):
        raise RuntimeError(f"attention: window={window!r}; expected a number of keys, or None")
    offsets = cu_seqlens_q, cu_seqlens_k
    keys = Keys(key_start, key_end, *offsets, block_table, None, None, keys_dropped, causal, window)
    q, k, v = autocast(q, k, v)
    result, lse = _attend(q, k, v, keys, scale, out, softcap, sinks, return_lse)
    # The backward pass reads the results, and a caller may change its own in place.
    result = result.clone() if result.requires_grad else result
    if not return_lse:
        return result
    lse = lse.clone() if lse.requires_grad else lse
    return result, lse.transpose(1, 2) if q.dim() == 4 else lse


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Keys,
    scale: float | None,
    out: Tensor | None = None,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    return _attend(q, k, v, keys, scale, out, softcap, sinks, False)[0]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Keys,
    scale: float | None,
    out: Tensor | None,
    softcap: float | None,
    sinks: Tensor | None,
    wants_lse: bool,
) -> tuple[Tensor, Any]:
    if scale is not None and scale < 0:
        q, scale = -q, -scale
    if sinks is not None and sinks.dtype in FLOATS:
        sinks = sinks.float().contiguous()
    arguments = q, k, v, sinks, *keys, scale, softcap
    if out is not None:
        lse = _like_lse(q) if wants_lse else None
        return call_into("attention", ATTENTION_OUT, (*arguments, lse), out), lse
    # As in PyTorch, a q that is a transposed [batch, tokens, heads, dim] gives a result that is.
    tokens_first = q.dim() == 4 and q.stride(2) > q.stride(1)
    result, lse = call(ATTENTION, *arguments, bool(tokens_first))
    return result.transpose(1, 2) if tokens_first else result, lse


def _like(x: Tensor, tokens_first: bool) -> Tensor:
    return x.new_empty((x.transpose(1, 2) if tokens_first else x).shape)


def _like_lse(q: Tensor) -> Tensor:
    return q.new_empty((q.transpose(1, 2) if q.dim() == 4 else q).shape[:-1], dtype=torch.float32)


def _fake_attention(q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return _like(q, others[-1]), _like_lse(q)


def _fake_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    q, _, _, sinks, *_, tokens_first, _, lse, _, _ = arguments
    of_sinks = lse.new_empty(0) if sinks is None else _like_lse(q)
    return *(_like(x, tokens_first) for x in arguments[:3]), of_sinks


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:-5], *output)
    *ctx.settings, ctx.tokens_first = inputs[-5:]
    ctx.of_sinks = receiver_of(inputs[3])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradient: Tensor | None, of_lse: Tensor | None) -> Gradients:
    *inputs, out, lse = ctx.saved_tensors
    gradient = torch.zeros_like(out) if gradient is None else gradient
    of_lse = None if of_lse is None else of_lse.contiguous()
    if ctx.tokens_first:
        out, gradient = out.transpose(1, 2), gradient.transpose(1, 2)
    keys = Keys(*inputs[4:])
    swapped = ctx.tokens_first and keys.block_table is None and keys.cu_seqlens_k is None
    *found, terms = call(_GRADIENTS, *inputs, *ctx.settings, swapped, out, lse, gradient, of_lse)
    of_inputs = (x.transpose(1, 2) if swapped else x for x in found)
    of_sinks = None
    if ctx.of_sinks is not None:
        ctx.of_sinks.add_rows(terms.flatten(0, -2))
    elif ctx.needs_input_grad[3]:
        of_sinks = reduce("sum", terms, range(lse.dim() - 1), False, None)
    return *of_inputs, of_sinks, *(None,) * (len(ctx.needs_input_grad) - 4)


_GRADIENTS = operator("attention_gradients", _fake_gradients, refuse_second_derivative("attention"))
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


class MaskRuns(NamedTuple):
    """A mask, as the run of keys that each query sees among those that any query of its row does.
    It is right only where `holds`."""

    real: RealKeys
    first: Tensor  # [batch, queries]
    end: Tensor
    holds: Tensor

    @classmethod
    def of(cls, op: str, mask: Tensor, batch: int, queries: int, slots: int) -> "MaskRuns":
        """For a boolean or additive mask that broadcasts to [batch, heads, queries, slots]."""
        if mask.requires_grad:
            raise RuntimeError(
                f"{op}: the mask requires a gradient; samebits' attention has no bias"
            )
        sees = mask if mask.dtype == torch.bool else mask == 0
        if mask.dtype != torch.bool:
            require(
                (sees | (mask <= torch.finfo(mask.dtype).min)).all(),
                f"{op}: the mask adds values other than 0 and -inf; samebits' attention has no "
                "bias",
            )
        sees = sees.expand(*sees.shape[:-1], slots)
        is_real = sees[:, 0].any(1)
        real = RealKeys.of(is_real)
        first_slot = sees[:, 0].to(torch.uint8).argmax(-1)
        first = (real.counts - is_real.long()).gather(1, first_slot)
        end = first + sees[:, 0].sum(-1)
        counts = real.counts[:, None]
        in_run = is_real[:, None] & (counts > first[..., None]) & (counts <= end[..., None])
        return cls(
            RealKeys(*(x.expand(batch, slots) for x in real)),
            first.expand(batch, queries),
            end.expand(batch, queries),
            (sees == in_run[:, None]).all(),
        )

    def as_prefixes(self) -> Keys:
        """For runs that all start at 0."""
        return Keys(key_order=self.real.order, keys_seen=self.end, causal=False)


def keys_of_mask(op: str, mask: Tensor, batch: int, queries: int, slots: int) -> Keys:
    """Each query has to see the first few of the keys that some query of its row sees."""
    runs = MaskRuns.of(op, mask, batch, queries, slots)
    require(
        runs.holds & (runs.first == 0).all(),
        f"{op}: samebits cannot express this mask. It takes causal masks and padding, the same for "
        "every head, with no window in the mask; for packed rows, use samebits.attention",
    )
    return runs.as_prefixes()
