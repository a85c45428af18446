"""Gemma 3's text model: Gemma 2's, with normalized heads in place of capped scores, and with
another RoPE in the layers that have a window."""

import dataclasses
from typing import Any

from .._description import LayerSpec
from . import gemma2


def _layer(config: Any, index: int) -> LayerSpec:
    layer = gemma2.FAMILY.layer(config, index)
    attention = dataclasses.replace(
        layer.attention,
        softcap=None,  # transformers keeps `attn_logit_softcapping`, and never applies it
        normalizes_heads=True,
        layer_type=config.layer_types[index],
    )
    return dataclasses.replace(layer, attention=attention)


FAMILY = dataclasses.replace(
    gemma2.FAMILY,
    name="Gemma3",
    model_type="gemma3_text",
    layer=_layer,
    multimodal_type="gemma3",
    class_names={"Model": "TextModel"},
)
