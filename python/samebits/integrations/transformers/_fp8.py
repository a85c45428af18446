"""The part of `convert` that makes a model's projections FP8."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import torch

from ..._torch_compat import parameter_store, replace_state, unwrapped
from ...models._description import Family
from ...models._fp8._formats import published_plan, settings_for
from ...models._fp8._linear import keep_master
from ...models._fp8._parts import BLOCK
from ...models._fp8._recipe import RECIPES, Plan, Recipe, check_shards, named_plan
from ...models._fp8._stored import share_input_scales, store
from ...models._layout import Layout
from ...models._support import checked_layers
from ...nn._linear_base import LinearBase
from . import _adapters
from ._checkpoint import Checkpoint, was_quantized
from ._refusals import refuse

_WRAPPERS = re.compile(r"\.(_checkpoint_wrapped_module|_orig_mod|base_layer|original_module)\b")
_QUANTIZED_CLASSES = {"FP8Linear", "CompressedLinear", "CompressedTensorsFP8Linear"}


def _projections(base: Any) -> dict[str, Any]:
    """By the names that a text model's checkpoint gives them. peft's own layers are left out."""
    return {
        _WRAPPERS.sub("", name): module
        for name, module in base.layers.named_modules(prefix="model.layers")
        if isinstance(module, torch.nn.Linear) and _WRAPPERS.sub("", name).endswith("_proj")
    }


@contextlib.contextmanager
def _made_plain(layers: list[Any], dtype: torch.dtype) -> Iterator[None]:
    """Takes away what a quantizer has added to the layers, and gives it back after an error."""
    before = [(layer, type(layer), dict(vars(layer))) for layer in layers]
    try:
        for layer in layers:
            if type(layer).__name__ in _QUANTIZED_CLASSES:
                layer.__class__ = torch.nn.Linear
            if vars(layer).pop("quantization_scheme", None) is not None:
                vars(layer).pop("forward", None)
            shape = layer.out_features, layer.in_features
            weight = torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))
            replace_state(layer, weight=weight, bias=layer.bias)
        yield
    except BaseException:
        for layer, kind, attributes in before:
            layer.__class__ = kind
            vars(layer).update(attributes)
        raise


def _forget_quantizer(model: Any) -> None:
    """It would decompress the weights at the next call, and save them in its own way."""
    if (hook := vars(model).pop("ct_decompress_hook", None)) is not None:
        hook.remove()
    vars(model).pop("_weight_conversions", None)
    for module in model.modules():
        for name in "hf_quantizer", "is_quantized", "quantization_method":
            vars(module).pop(name, None)


def _store_all(base: Any, layers: dict[Any, Recipe], state_of: Any) -> None:
    table = base.embed_tokens.weight
    for layer, recipe in layers.items():
        state = state_of(layer)
        store(layer, recipe, table.device, table.dtype)
        layer._is_hf_initialized = True
        if not table.is_meta:
            layer.load_state_dict(state | dict(layer.named_parameters()))
    for parent in base.layers.modules():
        if any(layers.get(x) and layers[x].x == "static" for x in parent.children()):
            share_input_scales(parent)
            parent.register_load_state_dict_post_hook(share_input_scales)


@contextlib.contextmanager
def _published(model: Any, base: Any, check: Any) -> Iterator[None]:
    if parameter_store(base.embed_tokens).__module__.startswith("compressed_tensors"):
        refuse(
            "compressed-tensors has taken over every module, as it does at the model's first call; "
            "load the model again, and convert it before calling it"
        )
    table, projections = base.embed_tokens.weight, _projections(base)
    given = getattr(model.config, "quantization_config", None)
    files = None if table.is_meta and isinstance(given, dict) else Checkpoint(model.config)
    settings: Any = given if files is None else files.settings
    plan = published_plan("convert", settings)
    check(plan)
    if any(map(_adapters.is_adapter, base.layers.modules())):
        refuse("adapters cannot be merged into FP8 weights; adapt the bf16 model, and pass quant=")
    names = {layer: name for name, layer in projections.items()}
    recipes = {layer: recipe for layer, name in names.items() if (recipe := plan(name))}
    if files is not None:
        files.require_plain([names[x] for x in names if x not in recipes] + ["embed_tokens"])
        for layer, recipe in recipes.items():
            files.check(names[layer], recipe, layer.weight)
    with _made_plain(list(recipes), table.dtype):
        yield
    _store_all(base, recipes, lambda x: files and files.state_of(names[x], recipes[x]))
    _forget_quantizer(model)
    is_widened = settings.get("scale_fmt") and all(r.weight != "mxfp8" for r in recipes.values())
    model.config.quantization_config = settings | ({"scale_fmt": "float"} if is_widened else {})


@contextlib.contextmanager
def _frozen(model: Any, base: Any, recipe: Recipe) -> Iterator[None]:
    wholes = {layer: layer.weight for layer in _projections(base).values()}
    yield
    has_whole_blocks = all(n % BLOCK == 0 for x in wholes.values() for n in x.shape)
    beside = () if base is model.base_model else model.base_model.named_children()
    encoders = [name for name, module in beside if unwrapped(module) is not base]
    settings = settings_for(recipe, has_whole_blocks, encoders)
    named: Any = published_plan("convert", settings)("model.layers")
    recipes = dict.fromkeys(wholes, dataclasses.replace(recipe, scale_names=named.scale_names))
    _store_all(base, recipes, lambda layer: {"weight": wholes.pop(layer)})
    model.config.quantization_config = settings
    vars(base.config).pop("samebits_quant", None)


@contextlib.contextmanager
def _trained(base: Any, quant: str) -> Iterator[None]:
    yield
    for module in base.layers.modules():
        if isinstance(module, LinearBase) and module.quant is None:
            keep_master(module, RECIPES[quant])
    base.config.samebits_quant = quant


def quantizing(
    model: Any, base: Any, family: Family, shards: int, quant: str | None
) -> contextlib.AbstractContextManager[None]:
    """A block in which to convert the model's modules and copy its config. `base` is its decoder.
    Refusals come before the block, and the changes after it."""

    def check(plan: Plan) -> None:
        specs = checked_layers("convert", family, base.config, Layout(None, shards))
        check_shards("convert", plan, specs, shards)

    if was_quantized(model):
        if quant is not None:
            refuse(
                f"quant={quant!r}, but the model's checkpoint is quantized already; leave quant "
                "out. To train in FP8, start from a bf16 checkpoint"
            )
        return _published(model, base, check)
    quant = getattr(base.config, "samebits_quant", None) if quant is None else quant
    if quant is None:
        return contextlib.nullcontext()
    check(named_plan("convert", quant))
    is_trained = any(parameter.requires_grad for parameter in model.parameters())
    if is_trained or any(map(_adapters.is_adapter, base.layers.modules())):
        return _trained(base, quant)
    return _frozen(model, base, RECIPES[quant])
