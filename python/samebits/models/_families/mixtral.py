"""Mixtral: Mistral, with experts in every layer."""

from typing import Any

from .._description import AttentionSpec, ExpertsSpec, Family, LayerSpec


def _layer(config: Any, index: int) -> LayerSpec:
    attention = AttentionSpec.of(config, index, window=config.sliding_window)
    return LayerSpec.of(config, attention, None, experts=ExpertsSpec.of(config))


FAMILY = Family("Mixtral", "mixtral", _layer)
