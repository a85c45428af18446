"""A router and its experts, in the place of the decoder's MLP."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..nn import Experts, Linear
from ..nn._accumulator import accumulator_of
from ..nn._exact_linear import exact_linear
from ..ops._activations import ADD, SILU_MUL_APART
from ..ops._grouped import COMBINE, ExpertRows
from ..ops._library import call
from ..ops._matmul import linear
from ..ops._routing import route, sigmoid
from ._description import ExpertsSpec, LayerSpec
from ._layout import Layout
from ._mlp import Mlp, SiLU
from ._watched import is_watched


class Router(torch.nn.Module):
    """Every rank has all of it. Its settings have the names that transformers gives them."""

    e_score_correction_bias: Tensor | None

    def __init__(self, hidden: int, spec: ExpertsSpec, layout: Layout) -> None:
        super().__init__()
        empty = functools.partial(torch.empty, spec.count, device=layout.device, dtype=layout.dtype)
        self.weight = torch.nn.Parameter(empty(hidden))
        self.register_parameter("bias", torch.nn.Parameter(empty()) if spec.bias else None)
        selecting = empty(dtype=torch.float32) if spec.has_selection_bias else None
        self.register_buffer("e_score_correction_bias", selecting)
        self.top_k, self.scoring = spec.chosen, spec.scoring
        self.norm_topk_prob, self.routed_scaling_factor = spec.renormalize, spec.scale

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The selection bias moves with the module, and keeps its type when that is cast."""
        before = self.e_score_correction_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        after = self.e_score_correction_bias
        if before is not None and after is not None and after.dtype != before.dtype:
            self.e_score_correction_bias = before.to(after.device)
        return self

    def _multiplied(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, and their two operands. Parameters that are kept in fp32 are rounded, as a
        sampler has them."""
        bias: Any = getattr(self, "bias", None)
        weight, bias = self.weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        return linear(x, weight, bias, out_dtype=torch.float32), x, weight

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The logits in fp32, the weights and the experts, of [tokens, hidden]."""
        selecting = self.e_score_correction_bias
        if selecting is not None and selecting.dtype != torch.float32:
            raise RuntimeError(
                f"forward: the router's e_score_correction_bias is {selecting.dtype}, and a "
                "sampler has it in torch.float32; load it so, and do not cast buffers"
            )
        if accumulator := accumulator_of(self):
            logits = exact_linear(accumulator, self, x, self._multiplied)
        else:
            logits = self._multiplied(x)[0]
        weights, experts = route(
            logits,
            self.top_k,
            scoring=self.scoring,
            renormalize=self.norm_topk_prob,
            bias=selecting,
            scale=self.routed_scaling_factor,
        )
        return logits, weights, experts


class SiluExperts(Experts):
    def __init__(self, hidden: int, spec: ExpertsSpec, layout: Layout) -> None:
        place = layout.group, layout.device, layout.dtype
        super().__init__(spec.count, hidden, spec.features, *place, shards=layout.shards)
        self.act_fn = SiLU()

    def _activated(self, x: Tensor, rows: ExpertRows) -> Tensor:
        if not is_watched(self.act_fn, SiLU):
            return super()._activated(x, rows)
        gate, up = rows.first_product(x, self._used(self.gate_up_proj)).chunk(2, -1)
        result: Tensor = self.act_fn(gate) * up
        return result


class ClampedExperts(Experts):
    """gpt-oss's. Their weights are [inputs, outputs], and gates alternate with what they
    multiply."""

    gate_up_proj_bias: torch.nn.Parameter
    down_proj_bias: torch.nn.Parameter

    def __init__(self, hidden: int, spec: ExpertsSpec, layout: Layout) -> None:
        place = layout.group, layout.device, layout.dtype
        super().__init__(spec.count, hidden, spec.features, *place, shards=layout.shards)
        self.alpha, self.limit = spec.alpha, spec.limit

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        hidden, inner = self.hidden_size, self.intermediate_size
        return {
            "gate_up_proj": (hidden, 2 * inner),
            "gate_up_proj_bias": (2 * inner,),
            "down_proj": (inner, hidden),
            "down_proj_bias": (hidden,),
        }

    def _results(self, x: Tensor, rows: ExpertRows) -> Tensor:
        """gate * sigmoid(alpha * gate) is silu(alpha * gate) / alpha."""
        first = self._used(self.gate_up_proj, flips=True), self._used(self.gate_up_proj_bias)
        gate, up = rows.first_product(x, *first).float().unflatten(1, (-1, 2)).unbind(2)
        limit: Any = self.limit
        gate = gate.clamp(max=limit) * self.alpha
        up = (up.clamp(-limit, limit) + 1) * (1 / self.alpha)
        last = self._used(self.down_proj, flips=True), self._used(self.down_proj_bias)
        return rows.last_product(call(SILU_MUL_APART, gate, up).to(x.dtype), *last)


def _scaled_rows(rows: Tensor, weights: Tensor) -> Tensor:
    """Each token has one choice, which is its own row."""
    count = rows.shape[0]
    places = torch.arange(count, device=rows.device)[:, None]
    result: Tensor = call(
        COMBINE, rows, weights, places, torch.arange(2, device=rows.device) * count, 1
    )
    return result


class SparseMlp(torch.nn.Module):
    #: An engine may set this to be given each call's choices. vLLM looks for these two names.
    capture_fn: Callable[[Tensor], None] | None = None
    layer_id: int

    def __init__(self, layer: LayerSpec, spec: ExpertsSpec, index: int, layout: Layout) -> None:
        super().__init__()
        hidden, self.layer_id = layer.hidden_size, index
        self._router_name = spec.router_name
        self._shared_name = None if layer.mlp is None else spec.shared_name
        self.add_module(spec.router_name, Router(hidden, spec, layout))
        self.experts = (SiluExperts if spec.limit is None else ClampedExperts)(hidden, spec, layout)
        if layer.mlp is not None:
            self.add_module(spec.shared_name, Mlp(hidden, layer.mlp, layout))
        place = layout.device, layout.dtype
        self.shared_expert_gate = Linear(hidden, 1, False, *place) if spec.gates_shared else None

    def join(self, device: torch.device) -> None:
        if self._shared_name is not None:
            getattr(self, self._shared_name).join(device)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        _, weights, experts = getattr(self, self._router_name)(tokens)
        if self.capture_fn is not None:
            self.capture_fn(experts)
        result: Tensor = self.experts(tokens, experts, weights)
        if self._shared_name is not None:
            shared = getattr(self, self._shared_name)(tokens)
            if self.shared_expert_gate is not None:
                shared = _scaled_rows(shared, sigmoid(self.shared_expert_gate(tokens)))
            result = call(ADD, result, shared)
        return result.view(x.shape)
