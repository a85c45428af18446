"""Qwen3.5's text model with experts, beside which it has a shared one with a gate of its own."""

import dataclasses
from typing import Any

from .._description import ExpertsSpec, LayerSpec, MlpSpec
from . import qwen3_5


def _layer(config: Any, index: int) -> LayerSpec:
    shared = MlpSpec(config.shared_expert_intermediate_size, config.hidden_act)
    experts = ExpertsSpec.of(config, gates_shared=True)
    return qwen3_5.hybrid_layer(config, index, shared, experts=experts)


FAMILY = dataclasses.replace(
    qwen3_5.FAMILY,
    name="Qwen3_5Moe",
    model_type="qwen3_5_moe_text",
    layer=_layer,
    multimodal_type="qwen3_5_moe",
)
