"""How a family of models says what its layers are.

A `config` is any object with the fields of a checkpoint's `config.json`. Each `of` reads the fields
that most families have, and takes what is particular to one as keywords.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class NormSpec:
    eps: float
    #: Whether it is LayerNorm with a bias, and not RMSNorm.
    centers: bool = False
    #: Whether it multiplies by 1 + weight.
    zero_centered: bool = False


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_size: int
    #: How many keys a query sees, or None for all.
    window: int | None
    #: What multiplies the scores, or None for 1 / sqrt(head_size).
    scale: float | None = None
    softcap: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    #: Whether q, k and v are one projection, `qkv_proj`.
    is_joined: bool = False
    #: Whether each head of q and k goes through the layer's kind of norm before RoPE.
    normalizes_heads: bool = False
    use_rope: bool = True
    #: Whether RoPE follows the config's `partial_rotary_factor`.
    partial_rope: bool = False
    #: Its key in `rope_parameters`, if those differ between layers.
    layer_type: str | None = None
    #: Whether each head has a score with no value, in the parameter `sinks`.
    has_sinks: bool = False
    #: Whether `q_proj` also gives each head a gate, whose sigmoid multiplies the head's result.
    gates_result: bool = False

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
class DeltaSpec:
    """A gated delta net: a short convolution of q, k and v, the gated delta rule, and a norm of
    each head that SiLU gates."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    #: Of the convolution.
    width: int
    #: Whether the projections are `in_proj_qkvz` and `in_proj_ba`, in which each key head's
    #: features lie together.
    is_joined: bool

    @classmethod
    def of(cls, config: Any, index: int, is_joined: bool) -> "DeltaSpec | None":
        if config.layer_types[index] != "linear_attention":
            return None
        heads = config.linear_num_key_heads, config.linear_num_value_heads
        sizes = config.linear_key_head_dim, config.linear_value_head_dim
        return cls(*heads, *sizes, config.linear_conv_kernel_dim, is_joined)

    def part(self, ranks: int) -> "DeltaSpec":
        """What one of that many ranks has."""
        return dataclasses.replace(
            self, key_heads=self.key_heads // ranks, heads=self.heads // ranks
        )

    @property
    def widths(self) -> list[int]:
        """Of q, k and v."""
        return [*[self.key_heads * self.key_size] * 2, self.heads * self.value_size]

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of one sequence: the convolution's, and the rule's."""
        return (self.width - 1, sum(self.widths)), (self.heads, self.key_size, self.value_size)


@dataclasses.dataclass(frozen=True)
class MlpSpec:
    """`down(activation(gate(x)) * up(x))`, or without a gate `down(activation(up(x)))`."""

    features: int
    #: As transformers names it.
    activation: str
    bias: bool = False
    is_gated: bool = True
    #: Whether gate and up are one projection, `gate_up_proj`.
    is_joined: bool = False

    @classmethod
    def of(cls, config: Any, activation: str | None = None, **particular: Any) -> "MlpSpec":
        return cls(config.intermediate_size, activation or config.hidden_act, **particular)


def _expert_count(config: Any) -> int:
    names = "num_experts", "num_local_experts", "n_routed_experts"
    return int(next(getattr(config, name) for name in names if hasattr(config, name)))


@dataclasses.dataclass(frozen=True)
class ExpertsSpec:
    """A router, and gated MLPs of which it chooses some for each token."""

    count: int
    chosen: int
    features: int
    #: As transformers names it.
    activation: str
    #: These three are as `samebits.route` takes them.
    scoring: str = "softmax"
    renormalize: bool = True
    scale: float = 1.0
    has_selection_bias: bool = False
    #: Whether the router has a bias.
    bias: bool = False
    #: With a limit, the experts are gpt-oss's: `gate * sigmoid(alpha * gate) * (up + 1)` of clamped
    #: inputs, with biases.
    limit: float | None = None
    alpha: float = 1.0
    #: Whether the shared expert's result is multiplied by the sigmoid of `shared_expert_gate`.
    gates_shared: bool = False
    router_name: str = "gate"
    shared_name: str = "shared_expert"

    @classmethod
    def of(cls, config: Any, **particular: Any) -> "ExpertsSpec":
        features = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
        common = cls(_expert_count(config), config.num_experts_per_tok, features, config.hidden_act)
        return dataclasses.replace(common, **particular)

    @staticmethod
    def is_in_step(config: Any, index: int) -> bool:
        """Whether a layer has experts, as Qwen's configs say it."""
        is_due = _expert_count(config) > 0 and (index + 1) % config.decoder_sparse_step == 0
        return is_due and index not in config.mlp_only_layers


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """Attention, and then an MLP or experts. Each reads a norm of the residual, and is added to
    it."""

    hidden_size: int
    norm: NormSpec
    attention: AttentionSpec
    #: Beside experts, it is the one that all tokens share.
    mlp: MlpSpec | None
    experts: ExpertsSpec | None = None
    #: Whether the results of both go through a norm before they are added.
    normalizes_results: bool = False
    #: It takes the place of `attention`, which then describes that of the model's other layers.
    delta: DeltaSpec | None = None

    @classmethod
    def of(
        cls,
        config: Any,
        attention: AttentionSpec,
        mlp: MlpSpec | None,
        norm: NormSpec | None = None,
        **particular: Any,
    ) -> "LayerSpec":
        norm = norm or NormSpec(config.rms_norm_eps)
        return cls(config.hidden_size, norm, attention, mlp, **particular)


@dataclasses.dataclass(frozen=True)
class Family:
    #: As in `architectures` of the config: "Llama" for `LlamaForCausalLM`.
    name: str
    #: As in `model_type` of the config.
    model_type: str
    #: From the config and a layer's index.
    layer: Callable[[Any, int], LayerSpec]
    #: Whether the embeddings are multiplied by the square root of the hidden size.
    scales_embeddings: bool = False
    #: Whether the logits follow the config's `final_logit_softcapping`.
    caps_logits: bool = False
    #: Whether some layers have a gated delta net, and so a state in the place of keys.
    is_hybrid: bool = False
    #: The `model_type` of the multimodal checkpoints whose `text_config` is of this family.
    multimodal_type: str | None = None
    #: How transformers' class names end, where not as Llama's do.
    class_names: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def architectures(self) -> dict[str, str]:
        """By `model_type`."""
        both = {self.model_type: "ForCausalLM", self.multimodal_type: "ForConditionalGeneration"}
        return {kind: self.name + ending for kind, ending in both.items() if kind is not None}

    def logit_cap(self, config: Any) -> float | None:
        return config.final_logit_softcapping if self.caps_logits else None
