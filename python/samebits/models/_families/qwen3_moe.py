"""Qwen3's mixtures of experts. Some layers may be dense."""

from typing import Any

from .._description import AttentionSpec, ExpertsSpec, Family, LayerSpec, MlpSpec


def _layer(config: Any, index: int) -> LayerSpec:
    bias, window = config.attention_bias, config.sliding_window
    attention = AttentionSpec.of(
        config, index, qkv_bias=bias, output_bias=bias, normalizes_heads=True, window=window
    )
    if not ExpertsSpec.is_in_step(config, index):
        return LayerSpec.of(config, attention, MlpSpec.of(config))
    experts = ExpertsSpec.of(config, renormalize=config.norm_topk_prob)
    return LayerSpec.of(config, attention, None, experts=experts)


FAMILY = Family("Qwen3Moe", "qwen3_moe", _layer)
