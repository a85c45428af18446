"""Qwen2 and Qwen2.5: q, k and v always have a bias."""

from typing import Any

from .._description import AttentionSpec, Family, LayerSpec, MlpSpec


def _layer(config: Any, index: int) -> LayerSpec:
    attention = AttentionSpec.of(config, index, qkv_bias=True)
    return LayerSpec.of(config, attention, MlpSpec.of(config))


FAMILY = Family("Qwen2", "qwen2", _layer)
