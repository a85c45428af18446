"""Qwen1.5-MoE and Qwen2-MoE: a shared expert, which has a gate of its own."""

from typing import Any

from .._description import AttentionSpec, ExpertsSpec, Family, LayerSpec, MlpSpec


def _layer(config: Any, index: int) -> LayerSpec:
    attention = AttentionSpec.of(config, index, qkv_bias=config.qkv_bias)
    if not ExpertsSpec.is_in_step(config, index):
        return LayerSpec.of(config, attention, MlpSpec.of(config))
    shared = MlpSpec(config.shared_expert_intermediate_size, config.hidden_act)
    experts = ExpertsSpec.of(config, renormalize=config.norm_topk_prob, gates_shared=True)
    return LayerSpec.of(config, attention, shared, experts=experts)


FAMILY = Family("Qwen2Moe", "qwen2_moe", _layer)
