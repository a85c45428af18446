"""What `samebits.transformers.convert` refuses. All of it is found before anything is changed."""

import collections
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from transformers.activations import SiLUActivation

from ._attention import HEAD_SIZES
from ._heap import shards_per_rank
from ._model_layers import LAYERS
from ._model_modules import has_hooks, unwrapped
from ._model_rope import Rope

_LINEARS = {
    "self_attn": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mlp": ("gate_proj", "up_proj", "down_proj"),
}


def refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"convert: {reason}")


def check_architecture(model: Any) -> None:
    base = getattr(model, "base_model", None)
    is_own = base is model or base in getattr(model, "children", list)()
    if base is None or type(base) not in LAYERS or not is_own:
        wrapped = next(
            (m for m in getattr(model, "modules", list)() if isinstance(m, tuple(LAYERS))), None
        )
        way_out = "" if wrapped is None else ". Convert it before it is wrapped, sharded or adapted"
        refuse(
            f"the architecture is {type(model).__name__}; expected Llama, Qwen2 or Qwen3{way_out}"
        )
    if isinstance(unwrapped(base.rotary_emb), Rope):
        refuse("the model is converted already")
    config = base.config
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    if set(kinds) != {"full_attention"} if kinds else window is not None:
        refuse(
            f"sliding_window={window}; a sliding window moves the first key, from which the "
            "tiles of attention are counted"
        )
    if getattr(config, "is_causal", True) is False:
        refuse("is_causal=False; expected a causal model")
    if config.hidden_act not in ("silu", "swish"):
        refuse(f"hidden_act={config.hidden_act!r}; expected 'silu'")
    if head_size(config) not in HEAD_SIZES:
        refuse(f"the head size is {head_size(config)}; expected one of {HEAD_SIZES}")


def head_size(config: Any) -> int:
    size: int = (
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )
    return size


def check_shards(config: Any, shards: int, ranks: int) -> None:
    if not isinstance(shards, int) or shards < 1:
        refuse(f"shards={shards!r}; expected an integer of at least 1")
    heads, features = config.num_attention_heads, config.intermediate_size
    fitting = [n for n in range(1, heads + 1) if heads % n == 0 and features % n == 0]
    if shards not in fitting:
        refuse(
            f"shards={shards} does not divide both the {heads} heads and intermediate_size="
            f"{features}; use one of {fitting}"
        )
    shards_per_rank(heads, shards, ranks)


def heads_of(model: Any) -> list[Any]:
    """The linear layers beside the decoder, such as `lm_head`."""
    others = (
        []
        if model is model.base_model
        else [m for m in model.children() if m is not model.base_model]
    )
    heads = [m for other in others for m in other.modules() if isinstance(m, torch.nn.Linear)]
    is_adapted = hasattr(model, "lm_head") and unwrapped(model.lm_head) not in heads
    return [model.lm_head] if is_adapted else heads


def _replaced(model: Any) -> Iterator[tuple[Any, tuple[type, ...], bool]]:
    """Each module whose `forward` goes, the classes that it may have, and whether ranks divide what
    it sees. A module comes before any child of it is looked up."""
    base = model.base_model
    family, source = type(base).__name__.removesuffix("Model"), sys.modules[type(base).__module__]
    layer_kind, attention, mlp, norm, rope = (
        (getattr(source, family + name),)
        for name in ("DecoderLayer", "Attention", "MLP", "RMSNorm", "RotaryEmbedding")
    )
    yield from ((head, (torch.nn.Linear,), False) for head in heads_of(model))
    yield from ((base.norm, norm, False), (base.rotary_emb, rope, False))
    for layer in base.layers:
        yield layer, layer_kind, False
        yield from ((layer.self_attn, attention, False), (layer.mlp, mlp, False))
        yield from (
            (layer.input_layernorm, norm, False),
            (layer.post_attention_layernorm, norm, False),
        )
        yield layer.mlp.act_fn, (SiLUActivation, torch.nn.SiLU), True
        for part, names in _LINEARS.items():
            yield from (
                (getattr(getattr(layer, part), name), (torch.nn.Linear,), True) for name in names
            )
        for name in "q_norm", "k_norm":
            if hasattr(layer.self_attn, name):
                yield getattr(layer.self_attn, name), norm, True


def check_modules(model: Any, rope: Rope, is_divided: bool) -> None:
    names = {module: name for name, module in model.named_modules()}
    uses = collections.Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    seen = set()
    for outer, kinds, sees_a_part in _replaced(model):
        module, name = unwrapped(outer), names.get(outer, "an activation")
        if type(module) not in kinds:
            refuse(
                f"{name} is a {type(module).__name__}, whose code would be lost; expected a plain "
                f"{kinds[0].__name__}. Wrap or shard it after converting"
            )
        if "forward" in vars(module):
            refuse(f"{name} has a patched forward, as offloading and a device_map give it")
        if not type(module).forward.__module__.startswith(("torch.", "transformers.")):
            refuse(
                f"{name} has the forward of {type(module).forward.__module__}, which would be lost"
            )
        if module in seen and any(True for _ in module.parameters()):
            refuse(f"{name} is in the model twice")
        seen.add(module)
        if getattr(module, "is_causal", True) is False:
            refuse(f"{name} has is_causal=False; expected a causal model")
        if is_divided and sees_a_part:
            _check_divisible(name, outer, uses)
    outer = model.base_model.rotary_emb
    if any(map(has_hooks, outer.modules())):
        refuse(f"{names[outer]} has a hook, and will no longer give cosines and sines")
    if rope.was_changed_in(outer):
        refuse(f"{names[outer]} has other frequencies than the config gives; set rope_parameters")


def _check_divisible(name: str, module: Any, uses: collections.Counter[Any]) -> None:
    if any(map(has_hooks, module.modules())):
        refuse(f"{name} has a hook, which would see only this rank's part; add it after converting")
    for key, parameter in unwrapped(module).named_parameters():
        if type(parameter) is not torch.nn.Parameter:
            refuse(f"{name}.{key} is a {type(parameter).__name__}, which ranks cannot divide")
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            refuse(
                f"{name}.{key} has a hook, and each rank gets a new parameter; add it afterwards"
            )
        if uses[parameter] > 1:
            refuse(f"{name}.{key} is tied to another parameter, and ranks would untie them")
