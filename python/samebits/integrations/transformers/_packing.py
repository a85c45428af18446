"""Rows that hold several sequences, in each of the ways that transformers has of saying so."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops._attention import RealKeys
from ...ops._attention_steps import Keys
from ...ops._library import can_read, require
from ._states import past_of
from ._step import Step


def _given_begins(arguments: dict[str, Any], real: Tensor) -> Tensor | None:
    """By `cu_seq_lens_q`, which counts the tokens of all rows, padding included."""
    of_q, of_k = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    if of_q is None and of_k is None:
        return None
    tokens = real.numel()
    message = (
        "forward: cu_seq_lens_q and cu_seq_lens_k must be equal, and rise from 0 to the "
        "number of tokens, counting all padding but that at the end"
    )
    if of_q is None or of_k is None or of_q.shape != of_k.shape or of_q.dim() != 1 or len(of_q) < 2:
        raise RuntimeError(message)
    of_q, of_k = of_q.to(real.device).long(), of_k.to(real.device)
    is_left_over = torch.arange(tokens, device=real.device) >= of_q[-1]
    is_valid = (
        (of_q == of_k).all() & (of_q[0] == 0) & (of_q.diff() >= 0).all() & (of_q[-1] <= tokens)
    )
    require(is_valid & (real.all() | ~(is_left_over & real.flatten()).any()), message)
    begins = real.new_zeros(tokens + 1).index_fill(0, of_q.clamp(0, tokens), True)
    return begins[:-1].view(real.shape)


def _restarts(positions: Tensor, real: Tensor, past: int | Tensor) -> Tensor:
    """The real tokens that go back to their row's least position, as flash attention has it.
    After earlier tokens, that is 0."""
    least = positions.masked_fill(~real, torch.iinfo(positions.dtype).max).amin(1, keepdim=True)
    return real & (positions == least * (past == 0)) & (real.cumsum(1) > 1)


def sequence_begins(
    arguments: dict[str, Any], x: Tensor, mask: Tensor | None, cache: Any
) -> Tensor | None:
    """The tokens at which a sequence begins, or None if no row is packed."""
    batch, tokens = x.shape[:2]
    positions, past = arguments.get("position_ids"), past_of(cache)
    has_offsets = any(arguments.get(f"cu_seq_lens_{of}") is not None for of in "qk")
    is_prepared = mask is not None and mask.dim() == 4
    if not has_offsets and (positions is None or tokens == 1 or is_prepared):
        return None
    if is_prepared:
        raise RuntimeError("forward: give cu_seq_lens_q or a mask of four dimensions, not both")
    real = x.new_ones(batch, tokens, dtype=torch.bool)
    if mask is not None:
        slots = (torch.arange(tokens, device=x.device) + past).clamp(max=mask.shape[1] - 1)
        real = mask.index_select(1, slots).expand(batch, tokens) != 0
    begins = _given_begins(arguments, real)
    if begins is None:
        assert positions is not None
        positions = positions.to(x.device).expand(batch, tokens)
        is_bare = mask is None and cache is None
        begins = (
            F.pad(positions.diff() != 1, (1, 0)) if is_bare else _restarts(positions, real, past)
        )
    is_packed = begins[:, 1:].any()
    if can_read(is_packed) and not is_packed:
        return None
    if isinstance(past, int) and past == 0:
        return begins
    is_known = can_read(is_packed)
    require(
        ~is_packed | (past == 0) if is_known else ~is_packed,
        "forward: packed rows need an empty cache, and in a graph one that is not static; "
        "give each sequence a row of its own",
    )
    return begins if is_known else None


def packed_step(
    begins: Tensor, mask: Tensor | None, slots: Tensor, cache: Any
) -> tuple[Step, Tensor]:
    """With each token's place in its sequence. There is an offset for every token, and those that
    are not needed make empty sequences at the end."""
    flat = F.pad(begins[:, 1:], (1, 0), value=True).reshape(1, -1)
    tokens = flat.shape[1]
    order, counts = RealKeys.of(flat)
    places = torch.arange(tokens, device=flat.device)
    offsets = F.pad(order[0].where(places < counts[0, -1], tokens), (0, 1), value=tokens)
    if mask is None:
        step = Step(Keys(cu_seqlens_q=offsets, cu_seqlens_k=offsets), slots, cache)
        return step, (places - offsets[counts - 1]).view(begins.shape)
    real_first, so_far = RealKeys.of(mask[:, : len(slots)].expand_as(begins).reshape(1, -1) != 0)
    of_keys = F.pad(so_far[0], (1, 0))[offsets]
    seen = so_far - of_keys[counts - 1]
    keys = Keys(cu_seqlens_q=offsets, cu_seqlens_k=of_keys, keys_seen=seen, causal=False)
    return Step(keys, slots, cache, real_first[0]), (seen - 1).clamp(min=0).view(begins.shape)
