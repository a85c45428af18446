"""Phi-3, Phi-3.5, Phi-4 and Phi-4-mini: joined projections, and one window for all layers."""

from typing import Any

from .._description import AttentionSpec, Family, LayerSpec, MlpSpec


def _layer(config: Any, index: int) -> LayerSpec:
    attention = AttentionSpec.of(
        config, index, window=config.sliding_window, is_joined=True, partial_rope=True
    )
    return LayerSpec.of(config, attention, MlpSpec.of(config, is_joined=True))


FAMILY = Family("Phi3", "phi3", _layer)
