"""How a family of models says what its layers are.

A `config` is any object with the fields of a checkpoint's `config.json`. Each `of` reads the fields
that all families have, and takes what is particular to one as keywords.
"""

import dataclasses
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    #: How many keys a query sees, or None for all.
    window: int | None
    qkv_bias: bool = False
    output_bias: bool = False
    #: Whether each head of q and k goes through an RMSNorm before RoPE.
    normalizes_heads: bool = False
    use_rope: bool = True

    @classmethod
    def of(cls, config: Any, index: int, **particular: Any) -> "AttentionSpec":
        kinds = getattr(config, "layer_types", None)
        sees_all = kinds and kinds[index] == "full_attention"
        heads = config.num_attention_heads
        common = cls(
            heads,
            config.num_key_value_heads,
            getattr(config, "head_dim", None) or config.hidden_size // heads,
            None if sees_all else getattr(config, "sliding_window", None),
        )
        return dataclasses.replace(common, **particular)


@dataclasses.dataclass(frozen=True)
class MlpSpec:
    """`down(activation(gate(x)) * up(x))`."""

    features: int
    activation: str
    bias: bool = False

    @classmethod
    def of(cls, config: Any, **particular: Any) -> "MlpSpec":
        return dataclasses.replace(cls(config.intermediate_size, config.hidden_act), **particular)


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """Attention and then an MLP. Each reads an RMSNorm of the residual, and is added to it."""

    hidden_size: int
    norm_eps: float
    attention: AttentionSpec
    mlp: MlpSpec

    @classmethod
    def of(cls, config: Any, attention: AttentionSpec, mlp: MlpSpec) -> "LayerSpec":
        return cls(config.hidden_size, config.rms_norm_eps, attention, mlp)


@dataclasses.dataclass(frozen=True)
class Family:
    #: As in `architectures` of the config: "Llama" for `LlamaForCausalLM`.
    name: str
    #: As in `model_type` of the config.
    model_type: str
    #: From the config and a layer's index.
    layer: Callable[[Any, int], LayerSpec]
