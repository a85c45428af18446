"""Qwen3.5's text model: most layers have a gated delta net, and the others gated attention."""

from typing import Any

from .._description import AttentionSpec, DeltaSpec, Family, LayerSpec, MlpSpec, NormSpec


def hybrid_layer(config: Any, index: int, mlp: MlpSpec, **particular: Any) -> LayerSpec:
    attention = AttentionSpec.of(
        config,
        index,
        window=None,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        normalizes_heads=True,
        partial_rope=True,
        gates_result=True,
    )
    delta = DeltaSpec.of(config, index, is_joined=particular.pop("is_joined", False))
    norm = NormSpec(config.rms_norm_eps, zero_centered=True)
    return LayerSpec.of(config, attention, mlp, norm, delta=delta, **particular)


def _layer(config: Any, index: int) -> LayerSpec:
    return hybrid_layer(config, index, MlpSpec.of(config))


FAMILY = Family(
    "Qwen3_5",
    "qwen3_5_text",
    _layer,
    is_hybrid=True,
    multimodal_type="qwen3_5",
    class_names={"Model": "TextModel", "RotaryEmbedding": "TextRotaryEmbedding"},
)
