"""Mistral: no biases, and one window for all layers, whatever `layer_types` says."""

from typing import Any

from .._description import AttentionSpec, Family, LayerSpec, MlpSpec


def _layer(config: Any, index: int) -> LayerSpec:
    attention = AttentionSpec.of(config, index, window=config.sliding_window)
    return LayerSpec.of(config, attention, MlpSpec.of(config))


FAMILY = Family("Mistral", "mistral", _layer)
