"""Gemma 2: four norms in a layer, a window in every other one, and capped scores and logits."""

from typing import Any

from .._description import AttentionSpec, Family, LayerSpec, MlpSpec, NormSpec


def _layer(config: Any, index: int) -> LayerSpec:
    attention = AttentionSpec.of(
        config,
        index,
        scale=config.query_pre_attn_scalar**-0.5,
        softcap=config.attn_logit_softcapping,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
    )
    mlp = MlpSpec.of(config, config.hidden_activation)
    norm = NormSpec(config.rms_norm_eps, zero_centered=True)
    return LayerSpec.of(config, attention, mlp, norm, normalizes_results=True)


FAMILY = Family("Gemma2", "gemma2", _layer, scales_embeddings=True, caps_logits=True)
