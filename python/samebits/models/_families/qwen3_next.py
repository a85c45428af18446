"""Qwen3-Next: Qwen3.5's layers with joined projections, and Qwen2-MoE's experts."""

from typing import Any

from .._description import ExpertsSpec, Family, LayerSpec, MlpSpec
from .qwen3_5 import hybrid_layer


def _layer(config: Any, index: int) -> LayerSpec:
    if not ExpertsSpec.is_in_step(config, index):
        return hybrid_layer(config, index, MlpSpec.of(config), is_joined=True)
    shared = MlpSpec(config.shared_expert_intermediate_size, config.hidden_act)
    experts = ExpertsSpec.of(config, renormalize=config.norm_topk_prob, gates_shared=True)
    return hybrid_layer(config, index, shared, is_joined=True, experts=experts)


FAMILY = Family("Qwen3Next", "qwen3_next", _layer, is_hybrid=True)
