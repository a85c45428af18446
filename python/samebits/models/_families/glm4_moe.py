"""GLM-4.5 and its successors: sigmoid scores with a selection bias, and shared experts. The first
layers are dense."""

from typing import Any

from .._description import AttentionSpec, ExpertsSpec, Family, LayerSpec, MlpSpec


def _layer(config: Any, index: int) -> LayerSpec:
    attention = AttentionSpec.of(
        config,
        index,
        qkv_bias=config.attention_bias,
        normalizes_heads=config.use_qk_norm,
        partial_rope=True,
        window=None,
    )
    if index < config.first_k_dense_replace:
        return LayerSpec.of(config, attention, MlpSpec.of(config))
    experts = ExpertsSpec.of(
        config,
        scoring="sigmoid",
        renormalize=config.norm_topk_prob,
        scale=config.routed_scaling_factor,
        has_selection_bias=True,
        shared_name="shared_experts",
    )
    shared = MlpSpec(experts.features * config.n_shared_experts, config.hidden_act)
    return LayerSpec.of(config, attention, shared, experts=experts)


FAMILY = Family(
    "Glm4Moe", "glm4_moe", _layer, class_names={"SparseMoeBlock": "MoE", "TopKRouter": "TopkRouter"}
)
