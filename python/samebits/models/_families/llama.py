"""Llama, and the models that use its architecture, such as SmolLM2."""

from typing import Any

from .._description import AttentionSpec, Family, LayerSpec, MlpSpec


def _layer(config: Any, index: int) -> LayerSpec:
    bias = config.attention_bias
    attention = AttentionSpec.of(config, index, window=None, qkv_bias=bias, output_bias=bias)
    return LayerSpec.of(config, attention, MlpSpec.of(config, bias=config.mlp_bias))


FAMILY = Family("Llama", "llama", _layer)
