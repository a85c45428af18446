"""Qwen3's dense models: each head of q and k is normalized."""

from typing import Any

from .._description import AttentionSpec, Family, LayerSpec, MlpSpec


def _layer(config: Any, index: int) -> LayerSpec:
    bias = config.attention_bias
    attention = AttentionSpec.of(
        config, index, qkv_bias=bias, output_bias=bias, normalizes_heads=True
    )
    return LayerSpec.of(config, attention, MlpSpec.of(config))


FAMILY = Family("Qwen3", "qwen3", _layer)
