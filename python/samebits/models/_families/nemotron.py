"""Nemotron and Minitron: LayerNorm, an MLP without a gate, and RoPE on part of each head."""

from typing import Any

from .._description import AttentionSpec, Family, LayerSpec, MlpSpec, NormSpec


def _layer(config: Any, index: int) -> LayerSpec:
    bias = config.attention_bias
    attention = AttentionSpec.of(
        config, index, window=None, qkv_bias=bias, output_bias=bias, partial_rope=True
    )
    mlp = MlpSpec.of(config, bias=config.mlp_bias, is_gated=False)
    norm = NormSpec(config.norm_eps, centers=True, zero_centered=True)
    return LayerSpec.of(config, attention, mlp, norm)


FAMILY = Family("Nemotron", "nemotron", _layer, class_names={"RMSNorm": "LayerNorm1P"})
