"""A mixture of experts, whole or divided among a group's ranks."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch_compat import is_dtensor
from ..distributed._group import Group
from ..distributed._parallel_linear import shards_per_rank
from ..ops._activations import silu_mul
from ..ops._autocast import autocast
from ..ops._exact_sums import with_receiver
from ..ops._grouped import ExpertRows, ExpertTerms
from ..ops._library import can_read
from ..ops._matmul import as_rows
from ..ops._registration import RECEIVER
from ..ops._routing import MAX_EXPERT_SHARDS, MAX_EXPERTS
from ._accumulator import accumulator_of
from ._divisible import Divisible
from ._linear import placement, replicated, summed
from ._linear_base import Device
from ._state import gather_own_state


class Experts(Divisible, torch.nn.Module):
    """Runs each token through its chosen experts, and sums their weighted results. An expert is
    `down(silu(gate(x)) * up(x))`.

    The parameters are those of transformers' experts: `gate_up_proj` is
    [experts, 2 * intermediate_size, hidden_size], and `down_proj` is
    [experts, hidden_size, intermediate_size].

    `shards` cuts the experts into that many equal runs. With a `group`, each rank holds whole runs,
    and the result has the bits of one rank's with the same `shards`. Every rank passes the same
    tokens, or with `sequence_parallel` its own. A state dict may have all experts, or this rank's.
    """

    gate_up_proj: torch.nn.Parameter
    down_proj: torch.nn.Parameter
    # What the parameters are cast to in each call, if they are.
    _compute_dtype: torch.dtype | None = None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        group: Group | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        shards: int | None = None,
        sequence_parallel: bool = False,
    ) -> None:
        super().__init__()
        if shards is None and group is not None:
            raise RuntimeError(
                "Experts: with a group, give shards; one that followed the world size would change "
                "the bits"
            )
        shards = 1 if shards is None else shards
        if not 1 <= num_experts <= MAX_EXPERTS:
            raise RuntimeError(f"Experts: num_experts={num_experts}; expected 1 to {MAX_EXPERTS}")
        fitting = [n for n in range(1, MAX_EXPERT_SHARDS + 1) if num_experts % n == 0]
        if shards not in fitting:
            raise RuntimeError(
                f"Experts: shards={shards!r} does not cut {num_experts} experts into equal runs; "
                f"use one of {fitting}"
            )
        rank, ranks = (0, 1) if group is None else (group.rank, group.world_size)
        self._own_shards = shards_per_rank(num_experts, shards, ranks)
        self._first, self._count = num_experts // ranks * rank, num_experts // ranks
        self.num_experts, self.shards = num_experts, shards
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.group, self.sequence_parallel = group, sequence_parallel
        device = device if group is None else placement(device, group)
        for name, shape in self._shapes().items():
            values = torch.empty(self._count, *shape, device=device, dtype=dtype)
            self.register_parameter(name, torch.nn.Parameter(values))
        self.reset_parameters()

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Of one expert's parameters."""
        hidden, inner = self.hidden_size, self.intermediate_size
        return {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws every expert as `torch.nn.Linear` would and keeps this rank's, so ranks with the
        same seed hold parts of the same layer."""
        for own in (p for p in self.parameters(recurse=False) if not p.is_meta):
            bound = 1 / math.sqrt(max(own.shape[-1], 1))
            for place in range(-self._first, self.num_experts - self._first):
                drawn = own.new_empty(own.shape[1:]).uniform_(-bound, bound)
                if 0 <= place < self._count:
                    own[place] = drawn

    def local_slice(self, whole: Tensor) -> Tensor:
        """This rank's experts of one of the whole layer's parameters, as a view of it."""
        if whole.shape[:1] != (self.num_experts,):
            raise RuntimeError(
                f"Experts.local_slice: the tensor has shape {list(whole.shape)}; expected all "
                f"experts, [{self.num_experts}, ...]"
            )
        return whole.narrow(0, self._first, self._count)

    def _divides(self, own: Tensor) -> bool:
        return True

    def _whole_shape(self, own: Tensor) -> tuple[int, ...]:
        return self.num_experts, *own.shape[1:]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """`state` is a copy of the caller's."""
        gather_own_state(self, state, prefix)
        for name in self._shapes() if self._count < self.num_experts else ():
            found = state.get(prefix + name)
            is_plain = isinstance(found, Tensor) and not is_dtensor(found)
            if is_plain and found.shape[:1] == (self.num_experts,):  # type: ignore[union-attr]
                state[prefix + name] = self.local_slice(state[prefix + name].detach()).clone()
        super()._load_from_state_dict(state, prefix, *others)

    def _used(self, parameter: Tensor, flips: bool = False) -> Tensor:
        """If it `flips`, each expert's matrix is transposed."""
        cast = parameter if self._compute_dtype is None else parameter.to(self._compute_dtype)
        used: Tensor = autocast(cast.mT if flips else cast)[0]
        if accumulator := accumulator_of(self):
            collect = (lambda sums: sums.mT) if flips else None
            return with_receiver(used, accumulator.sums_of(parameter, used.shape, collect))
        return used

    def _activated(self, x: Tensor, rows: ExpertRows) -> Tensor:
        weight = self._used(self.gate_up_proj)
        if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
            return silu_mul(rows.first_product(x, weight))  # the backward needs the product
        return rows.first_product(x, weight, gates=True)

    def _results(self, x: Tensor, rows: ExpertRows) -> Tensor:
        return rows.last_product(self._activated(x, rows), self._used(self.down_proj))

    def _own_sum(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        """Over this rank's runs."""
        rows = ExpertRows.of(experts, range(self._first, self._first + self._count))
        if accumulator := accumulator_of(self):
            spans = accumulator.sequences.spans_of(rows.tokens, rows.offsets)
            setattr(rows.offsets, RECEIVER, ExpertTerms(spans, self._own_shards))
        return rows.combine(self._results(x, rows), weights, self._own_shards)

    def _of_own_tokens(
        self, x: Tensor, experts: Tensor, weights: Tensor, room: int | None
    ) -> Tensor:
        """Every rank gets all tokens, and the reduce-scatter finishes each one's tree at its own
        rank."""
        group, count = self.group, x.shape[0]
        if room is None and not can_read(x):
            raise RuntimeError(
                "Experts: in a CUDA graph or under torch.compile the ranks cannot compare their "
                "counts of tokens; pass max_tokens"
            )
        if room is None:
            counts = group.all_gather(torch.tensor([count], device=x.device).view(torch.uint8))
            group.synchronize()
            room = int(counts.view(torch.int64).max())
        if count > room:
            raise RuntimeError(f"Experts: {count} tokens, but max_tokens={room}")
        # Padding has the expert -1. An expert's number is exact in fp32.
        routing = F.pad(torch.cat([experts.float(), weights], 1), (0, 0, 0, room - count), value=-1)
        experts, weights = group.all_gather(routing).chunk(2, 1)
        x = group.all_gather(F.pad(x, (0, 0, 0, room - count)))
        result: Tensor = group.reduce_scatter(self._own_sum(x, experts.int(), weights))
        return result[:count]

    def forward(
        self, x: Tensor, experts: Tensor, weights: Tensor, *, max_tokens: int | None = None
    ) -> Tensor:
        """x is [..., hidden_size], and `experts` and `weights` are [..., k], as `samebits.route`
        gives them. A choice of an expert that does not exist, such as -1, is skipped.

        With `sequence_parallel`, `max_tokens` is the same on every rank, and no rank has more
        tokens. Without it the ranks compare their counts, which waits for the device.
        """
        fits = experts.dim() == x.dim() > 0 and x.shape[-1] == self.hidden_size
        if not (fits and x.shape[:-1] == experts.shape[:-1] and experts.shape == weights.shape):
            raise RuntimeError(
                f"Experts: x, experts and weights have shapes {list(x.shape)}, "
                f"{list(experts.shape)} and {list(weights.shape)}; expected "
                f"[..., {self.hidden_size}], [..., k] and [..., k]"
            )
        if experts.dtype not in (torch.int32, torch.int64):
            raise RuntimeError(
                f"Experts: experts is {experts.dtype}; expected int32 or int64. The arguments are "
                "x, experts and weights, in that order"
            )
        if weights.dtype != torch.float32:
            raise RuntimeError(
                f"Experts: weights is {weights.dtype}; expected torch.float32. If FSDP2 wraps the "
                "experts alone and has rounded them, give its policy cast_forward_inputs=False"
            )
        shape = x.shape
        x, experts, weights = (as_rows(t) for t in (*autocast(x), experts, weights))
        if self.sequence_parallel and self.group is not None:
            result = self._of_own_tokens(x, experts, weights, max_tokens)
        else:
            # For exact gradients, the ranks finish the tree that `combine` has begun.
            x = replicated(x, self.group, widens=accumulator_of(self) is None)
            weights = replicated(weights, self.group)
            result = summed(self._own_sum(x, experts, weights), self.group)
        return result if len(shape) == 2 else result.view(shape)  # FSDP2 warns of views

    def extra_repr(self) -> str:
        names = "num_experts", "hidden_size", "intermediate_size", "shards", "sequence_parallel"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
