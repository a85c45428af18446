"""gpt-oss: attention has sinks, and the experts have biases and a clamped activation."""

from typing import Any

from .._description import AttentionSpec, ExpertsSpec, Family, LayerSpec


def _layer(config: Any, index: int) -> LayerSpec:
    bias = config.attention_bias
    attention = AttentionSpec.of(config, index, qkv_bias=bias, output_bias=bias, has_sinks=True)
    experts = ExpertsSpec.of(
        config,
        activation="silu",
        bias=True,
        alpha=getattr(config, "swiglu_alpha", 1.702),
        limit=getattr(config, "swiglu_limit", 7.0),
        router_name="router",
    )
    return LayerSpec.of(config, attention, None, experts=experts)


FAMILY = Family("GptOss", "gpt_oss", _layer, class_names={"SparseMoeBlock": "MLP"})
