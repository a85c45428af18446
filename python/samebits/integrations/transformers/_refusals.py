"""What `samebits.transformers.convert` refuses. All of it is found before anything is changed."""

import collections
import copy
import importlib
import math
import operator
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from transformers.activations import ACT2FN
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..._torch_compat import has_gradient_hooks, has_hooks, unwrapped
from ...models import _decoder
from ...models._delta_net import Filters
from ...models._description import Family, LayerSpec
from ...models._families import FAMILIES
from ...models._head_norm import HeadRMSNorm
from ...models._layout import Layout
from ...models._mlp import GATES, Gate
from ...models._multimodal import check_text_config
from ...models._rope import Rope, RopeByLayerType, rope_of
from ...nn import Experts, ReLUSquared
from ...nn._linear_base import LinearBase
from . import _causal_lm
from ._layers import is_convertible_embedding
from ._stock import class_name, decoder_of, role_of, source_of, stock_class


def refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"convert: {reason}")


def _family_of(kind: type) -> Family | None:
    name = kind.__module__, kind.__name__
    return next(
        (f for f in FAMILIES.values() if name == (source_of(f), class_name(f, "Model"))), None
    )


def is_converted(model: Any) -> bool:
    rope = unwrapped(getattr(decoder_of(model), "rotary_emb", None))
    return isinstance(rope, (Rope, RopeByLayerType))


def _holds(model: Any, family: Family) -> bool:
    """Whether the model's decoder is where that family has it."""
    base = model.base_model
    if not (base is model or base in getattr(model, "children", list)()):
        return False
    outer = type(base).__module__, type(base).__name__
    return base is decoder_of(model) or outer == (source_of(family), f"{family.name}Model")


def checked_family(model: Any) -> Family:
    base = decoder_of(model)
    family = _family_of(type(base))
    if family is None or not _holds(model, family):
        kinds = (kind for m in getattr(model, "modules", list)() for kind in type(m).__mro__)
        *others, last = sorted(f.name for f in FAMILIES.values())
        refuse(
            f"the architecture is {type(model).__name__}; expected {', '.join(others)} or {last}"
            + ". Convert it before it is wrapped or sharded" * any(map(_family_of, kinds))
        )
    if is_converted(model):
        refuse("the model is converted already")
    if getattr(base.config, "is_causal", True) is False:
        refuse("is_causal=False; expected a causal model")
    if base is not model.base_model:
        check_text_config("convert", family, base.config)
    _check_functions(family, base.config)
    _causal_lm.check(model, family)
    return family


def _check_functions(family: Family, config: Any) -> None:
    """Those that attention and experts call. The `kernels` package only swaps in equivalents."""
    chosen, source = config._attn_implementation, importlib.import_module(source_of(family))
    experts = config._experts_implementation
    for name, function in (
        (f"attn_implementation={chosen!r}", ALL_ATTENTION_FUNCTIONS.get(chosen)),
        (f"experts_implementation={experts!r}", ALL_EXPERTS_FUNCTIONS.get(experts)),
        *((name, getattr(source, name, None)) for name in ("apply_rotary_pos_emb", "rotate_half")),
    ):
        origin = getattr(function, "func", function).__module__ if function else "transformers"
        if origin.partition(".")[0] not in ("transformers", "kernels"):
            refuse(f"{name} is code of {origin}, which would be lost; expected transformers' own")


def heads_of(model: Any) -> list[Any]:
    """The linear layers beside the decoder, such as `lm_head`."""
    others = (
        []
        if model is model.base_model
        else [m for m in model.children() if m is not model.base_model]
    )
    linears = [m for other in others for m in other.modules() if isinstance(m, torch.nn.Linear)]
    heads = [m for m in linears if not isinstance(m, LinearBase)]
    is_adapted = hasattr(model, "lm_head") and unwrapped(model.lm_head) not in heads
    return [model.lm_head] if is_adapted else heads


def _replaced(
    model: Any, family: Family, specs: list[LayerSpec]
) -> Iterator[tuple[Any, tuple[type, ...], bool]]:
    """Each module whose `forward` goes, the classes that it may have, and whether ranks divide what
    it sees. A module comes before any child of it is looked up."""
    base = decoder_of(model)
    yield from ((head, (torch.nn.Linear,), False) for head in heads_of(model))
    yield base.norm, (stock_class(family, "RMSNorm"),), False
    yield base.rotary_emb, (stock_class(family, "RotaryEmbedding"),), False
    for index, (layer, spec) in enumerate(zip(base.layers, specs, strict=True)):
        if hasattr(layer, "linear_attn") != (spec.delta is not None):
            refuse(f"layer {index} is not of the kind that the config's layer_types has for it")
        for path, ours in _decoder.DecoderLayer(spec, 0, Layout(None, 1, "meta")).named_modules():
            stock = operator.attrgetter(path)(layer) if path else layer
            if isinstance(ours, LinearBase):
                yield stock, (torch.nn.Linear,), not path.endswith("shared_expert_gate")
            elif isinstance(ours, Filters):
                yield stock, (torch.nn.Conv1d,), False
            elif isinstance(ours, (Gate, ReLUSquared)):
                names = [k for k, kind in GATES.items() if kind is type(ours)] or ["relu2"]
                yield stock, tuple(type(ACT2FN[name]) for name in names), True
            else:
                kind = stock_class(family, role_of(type(ours)))
                yield stock, (kind,), isinstance(ours, (HeadRMSNorm, Experts))


def check_modules(model: Any, family: Family, specs: list[LayerSpec], is_divided: bool) -> None:
    names = {module: name for name, module in model.named_modules()}
    uses = collections.Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    seen = set()
    for outer, kinds, sees_a_part in _replaced(model, family, specs):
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
        if getattr(module, "_is_expert_parallel", False):
            refuse(f"transformers has divided {name} among ranks; load it whole, and pass a group")
        if is_divided and sees_a_part:
            _check_divisible(name, outer, uses)
    base = decoder_of(model)
    table = unwrapped(base.embed_tokens)
    is_scaled = is_convertible_embedding(table) and hasattr(table, "scalar_embed_scale")
    if family.scales_embeddings and not is_scaled:
        refuse(
            f"{names[base.embed_tokens]} has been replaced or given options, and samebits has to "
            "scale its rows; expected the model's own"
        )
    outer = base.rotary_emb
    if any(map(has_hooks, outer.modules())):
        refuse(f"{names[outer]} has a hook, and will no longer give cosines and sines")
    if _has_other_frequencies(outer, base.config, specs):
        refuse(
            f"{names[outer]} has other frequencies than the config gives; set rope_parameters "
            "before the model is made"
        )


def _has_other_frequencies(stock: Any, config: Any, specs: list[LayerSpec]) -> bool:
    """Whether transformers' module has others than the config gives."""
    config = copy.copy(config)
    config.samebits_longrope = "short"  # which it starts with
    ours = rope_of("convert", config, specs, torch.device("cpu"))
    if isinstance(ours, Rope):
        return _was_changed(stock, "", ours)
    return any(_was_changed(stock, f"{kind}_", rope) for kind, rope in ours.ropes.items())


def _was_changed(stock: Any, prefix: str, rope: Rope) -> bool:
    names = "inv_freq", "original_inv_freq", "attention_scaling"
    now, first, factor = (getattr(stock, prefix + name) for name in names)
    if now.is_meta:
        return False
    if rope.longest is not None:  # its last call may have had the long factors
        now = first

    def is_ours(theirs: torch.Tensor, *close: Any) -> bool:
        ours = rope.frequencies.to(theirs.device)
        return theirs.shape == ours.shape and torch.allclose(theirs.float(), ours, *close)

    # After `to_empty`, both buffers hold anything, so a table counts only if it looks like one.
    is_table = (
        torch.equal(now, first) and 0 < now[0] <= 1 and now[-1] >= 0 and (now.diff() <= 0).all()
    )
    if is_table and now[0] > now[-1]:  # which may have been through bf16 or fp16
        is_edited = not is_ours(now, 2**-7, torch.finfo(torch.float16).tiny)
    else:
        info = torch.finfo(now.dtype)
        close = max(info.eps, 1e-5), info.tiny
        is_edited = is_ours(first, *close) and not is_ours(now, *close)
    return is_edited or not math.isclose(factor, rope.factor, rel_tol=1e-6)


def _check_divisible(name: str, module: Any, uses: collections.Counter[Any]) -> None:
    if any(map(has_hooks, module.modules())):
        refuse(f"{name} has a hook, which would see only this rank's part; add it after converting")
    for key, parameter in unwrapped(module).named_parameters():
        if type(parameter) is not torch.nn.Parameter:
            refuse(f"{name}.{key} is a {type(parameter).__name__}, which ranks cannot divide")
        if has_gradient_hooks(parameter):
            refuse(
                f"{name}.{key} has a hook, and each rank gets a new parameter; add it afterwards"
            )
        if uses[parameter] > 1:
            refuse(f"{name}.{key} is tied to another parameter, and ranks would untie them")
