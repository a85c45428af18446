"""SmolLM3: Llama, but some layers have no position embedding."""

from typing import Any

from .._description import AttentionSpec, Family, LayerSpec, MlpSpec


def _layer(config: Any, index: int) -> LayerSpec:
    bias = config.attention_bias
    use_rope = bool(config.no_rope_layers[index])  # despite its name, 1 means RoPE
    attention = AttentionSpec.of(config, index, qkv_bias=bias, output_bias=bias, use_rope=use_rope)
    return LayerSpec.of(config, attention, MlpSpec.of(config, bias=config.mlp_bias))


FAMILY = Family("SmolLM3", "smollm3", _layer)
