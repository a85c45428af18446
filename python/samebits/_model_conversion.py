"""What `samebits.transformers.convert` refuses, and what it replaces."""

from typing import Any, NoReturn

import torch

from . import _model_inputs, _model_layers
from ._attention import HEAD_SIZES
from ._group import Group
from ._heap import shards_per_rank
from ._launch import launched_group
from ._model_layers import LAYERS, Attention, Mlp
from ._model_rope import Rope


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"convert: {reason}")


def _check_architecture(model: Any) -> None:
    base = getattr(model, "base_model", None)
    if base is None or type(base) not in LAYERS:
        _refuse(f"the architecture is {type(model).__name__}; expected Llama, Qwen2 or Qwen3")
    if isinstance(base.rotary_emb, Rope):
        _refuse("the model is converted already")
    config = base.config
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    if kinds or getattr(config, "sliding_window", None) is not None:
        _refuse(
            f"sliding_window={getattr(config, 'sliding_window', None)}; a sliding window moves the "
            "first key, from which the tiles of attention are counted"
        )
    if getattr(config, "is_causal", True) is False:
        _refuse("is_causal=False; expected a causal model")
    if config.hidden_act not in ("silu", "swish"):
        _refuse(f"hidden_act={config.hidden_act!r}; expected 'silu'")
    for name, module in model.named_modules():
        if name.endswith(("_proj", "lm_head")) and type(module) is not torch.nn.Linear:
            _refuse(f"{name} is a {type(module).__name__}; expected a plain torch.nn.Linear")
        if "layers." in name and "forward" in vars(module):
            _refuse(f"{name} has a patched forward, as offloading and a device_map give it")


def _check_shards(config: Any, shards: int, ranks: int) -> None:
    if not isinstance(shards, int) or shards < 1:
        _refuse(f"shards={shards!r}; expected an integer of at least 1")
    heads, features = config.num_attention_heads, config.intermediate_size
    fitting = [n for n in range(1, heads + 1) if heads % n == 0 and features % n == 0]
    if shards not in fitting:
        _refuse(
            f"shards={shards} does not divide both the {heads} heads and intermediate_size="
            f"{features}; use one of {fitting}"
        )
    shards_per_rank(heads, shards, ranks)


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "save_pretrained: this rank has only its part of the model; save its state_dict() instead"
    )


def _no_shape() -> None:
    """Has a static cache take its shape from the first keys, whose heads are this rank's."""


def convert(model: Any, group: Group | None, shards: int | None) -> None:
    _check_architecture(model)
    if shards is None and group is not None:
        _refuse("with a group, give shards; one that followed the world size would change the bits")
    shards = 1 if shards is None else shards
    base, config = model.base_model, model.base_model.config
    head_size = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    if head_size not in HEAD_SIZES:
        _refuse(f"the head size is {head_size}; expected one of {HEAD_SIZES}")
    _check_shards(config, shards, 1 if group is None else group.world_size)
    device = base.embed_tokens.weight.device
    rope = Rope(config, head_size, device)

    peers = group if group is not None and group.world_size > 1 else None
    for layer in base.layers:
        layer.self_attn = Attention(layer.self_attn, peers, shards)
        layer.mlp = Mlp(layer.mlp, peers, shards)
        layer.input_layernorm = _model_layers.norm(layer.input_layernorm)
        layer.post_attention_layernorm = _model_layers.norm(layer.post_attention_layernorm)
        layer.__class__ = LAYERS[type(base)]
    base.norm, base.rotary_emb = _model_layers.norm(base.norm), rope.train(base.training)
    base.register_forward_pre_hook(_model_inputs.prepare, with_kwargs=True)
    for name, head in list(model.named_children()):
        if type(head) is torch.nn.Linear:
            setattr(model, name, _model_layers.whole_linear(head))
    model.create_masks_for_generate = _model_inputs.mask_for_static_cache
    if peers is not None:
        model._get_static_cache_init_shape = _no_shape
        model.save_pretrained = _refuse_to_save
    if group is not None and group is launched_group() and hasattr(model, "generation_config"):
        # The CUDA graphs that `generate` would have the compiler make work on one thread only.
        model.generation_config.disable_compile = True
    if group is not None and device.type != "meta":
        model.to(group.device)
