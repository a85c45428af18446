"""transformers' own classes for a family, and where a model of theirs keeps its decoder."""

import importlib
from typing import Any

from ..._torch_compat import unwrapped
from ...models._decoder import Attention, DecoderLayer
from ...models._delta_net import DeltaNet, GatedRMSNorm
from ...models._description import Family
from ...models._mlp import Mlp
from ...models._sparse_mlp import Router, SparseMlp
from ...nn import Experts, LayerNorm, RMSNorm

_ROLES: dict[type, str] = {
    DecoderLayer: "DecoderLayer",
    Attention: "Attention",
    Mlp: "MLP",
    SparseMlp: "SparseMoeBlock",
    Router: "TopKRouter",
    Experts: "Experts",
    DeltaNet: "GatedDeltaNet",
    GatedRMSNorm: "RMSNormGated",
    RMSNorm: "RMSNorm",
    LayerNorm: "RMSNorm",
}


def role_of(ours: type) -> str:
    """What transformers calls one of the decoder's classes, after the family's name."""
    return next(_ROLES[base] for base in ours.__mro__ if base in _ROLES)


def source_of(family: Family) -> str:
    package = family.multimodal_type or family.model_type
    return f"transformers.models.{package}.modeling_{package}"


def class_name(family: Family, role: str) -> str:
    """Such as "LlamaAttention", for the role "Attention"."""
    return family.name + family.class_names.get(role, role)


def stock_class(family: Family, role: str) -> Any:
    return getattr(importlib.import_module(source_of(family)), class_name(family, role))


def decoder_of(model: Any) -> Any:
    """The module that has the layers, or None. A multimodal model's base has it as a child."""
    base: Any = getattr(model, "base_model", None)
    return unwrapped(base.language_model) if hasattr(base, "language_model") else base
