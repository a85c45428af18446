"""The `quantization_config` of a checkpoint's config.json, in transformers' format or in that of
compressed-tensors. Neither package is needed to read it."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from ._recipe import Plan, Recipe

Settings = Mapping[str, Any]

_INVERSE_NAMES = ("weight_scale_inv", "activation_scale")
#: For each name that a checkpoint may give a scale, the layer's.
SCALE_NAMES = {
    "weight_scale": "weight_scale",
    "weight_scale_inv": "weight_scale",
    "input_scale": "input_scale",
    "activation_scale": "input_scale",
}
#: Tensors that no accepted setting reads: zero points are 0, and the KV cache is not quantized.
UNUSED = ("_zero_point", ".k_scale", ".v_scale", ".q_scale", ".kv_scale")

_BLOCKS = {(128, 128): "block", (1, 128): "group", (1, 32): "mxfp8"}
# How compressed-tensors says each scheme.
_GROUP = {"strategy": "group", "group_size": 128}
_MXFP8 = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_OF_WEIGHTS: dict[str, Settings] = {
    "tensor": {"strategy": "tensor"},
    "token": {"strategy": "channel"},
    "block": {"strategy": "block", "block_structure": [128, 128]},
    "group": _GROUP,
    "mxfp8": _MXFP8,
}
_OF_X: dict[str, Settings] = {
    "static": {"strategy": "tensor", "dynamic": False},
    "token": {"strategy": "token", "dynamic": True},
    "group": _GROUP | {"dynamic": True},
    "mxfp8": _MXFP8 | {"dynamic": True},
}
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}


def _refuse(op: str, problem: str, way_out: str) -> NoReturn:
    raise RuntimeError(f"{op}: the checkpoint's quantization_config has {problem}; {way_out}")


def _in_text_model(pattern: str) -> str:
    """A multimodal checkpoint has two ways to name its language model."""
    return pattern.replace("language_model.model.", "model.").replace(".language_model.", ".")


def _transformers_plan(op: str, settings: Settings) -> Plan:
    size, x = settings.get("weight_block_size"), settings.get("activation_scheme", "dynamic")
    weight = "tensor" if size is None else _BLOCKS.get((size[0], size[-1]))
    if weight is None:
        _refuse(op, f"weight_block_size={size}", "expected [128, 128], or one scale for a weight")
    if x not in ("dynamic", "static") or (x, weight) == ("static", "mxfp8"):
        _refuse(op, f"activation_scheme={x!r}", "expected 'dynamic'")
    if weight == "mxfp8" and settings.get("scale_fmt") != "ue8m0":
        _refuse(op, f"weight_block_size={size} with floats as scales", "expected scale_fmt='ue8m0'")
    if x == "dynamic":
        x = {"tensor": "token", "mxfp8": "mxfp8"}.get(weight, "group")
    recipe = Recipe(weight, x, _INVERSE_NAMES)
    listed = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or ()
    skipped = [_in_text_model(pattern) for pattern in listed]

    def plan(name: str) -> Recipe | None:
        is_skipped = any(
            name.endswith(pattern) or re.match(rf"(?:{pattern})(?:(?<=\.)|(?=\.|$))", name)
            for pattern in skipped
        )
        return None if is_skipped else recipe

    return plan


def _scheme_in(given: Settings | None, known: Mapping[str, Settings]) -> str | None:
    found = {"symmetric": True, "dynamic": False, **(given or {})}
    return next((k for k, v in known.items() if (_FP8 | dict(v)).items() <= found.items()), None)


def _shown(given: Settings | None) -> str:
    keys = *_FP8, "dynamic", "strategy", "group_size", "block_structure"
    return str(given and {key: given[key] for key in keys if given.get(key) is not None})


def _group_recipe(op: str, group: Settings) -> Recipe:
    of_weights, of_x = group.get("weights"), group.get("input_activations")
    weight, x = _scheme_in(of_weights, _OF_WEIGHTS), _scheme_in(of_x, _OF_X)
    if weight is None:
        way_out = "expected 8-bit floats, by tensor, by channel or in blocks of [128, 128]"
        _refuse(op, f"weights={_shown(of_weights)}", way_out)
    if x is None or (x == "mxfp8") != (weight == "mxfp8"):
        nearest = _OF_X[{"tensor": "token", "block": "group"}.get(weight, weight)]
        follows_batch = of_x and of_x.get("dynamic") and of_x.get("strategy") == "tensor"
        reason = "whose scale depends on the batch" if follows_batch else "which has no kernel"
        _refuse(
            op,
            f"input_activations={_shown(of_x)}, {reason}",
            f"the same weights run with {_FP8 | dict(nearest)} there, in config.json",
        )
    if group.get("output_activations"):
        _refuse(op, "output_activations", "set that to null in config.json")
    return Recipe(weight, x)


def _is_target(name: str, pattern: str) -> bool:
    pattern = _in_text_model(pattern)
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), name) is not None
    return pattern in (name, "Linear")


def _compressed_tensors_plan(op: str, settings: Settings) -> Plan:
    is_sparse = (settings.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if is_sparse or settings.get("transform_config"):
        problem = "sparsity_config" if is_sparse else "transform_config"
        _refuse(op, f"a {problem}", "use a checkpoint that is only quantized")
    targets = [
        (pattern, _group_recipe(op, group))
        for group in (settings.get("config_groups") or {}).values()
        for pattern in group["targets"]
    ]
    # As in compressed-tensors, a name comes before a regular expression, and that before a class.
    targets.sort(key=lambda pair: (pair[0] == "Linear", pair[0].startswith("re:"), pair[0]))
    skipped = list(settings.get("ignore") or ())

    def plan(name: str) -> Recipe | None:
        if any(_is_target(name, pattern) for pattern in skipped):
            return None
        return next((recipe for pattern, recipe in targets if _is_target(name, pattern)), None)

    return plan


def is_fp8(settings: Settings) -> bool:
    weights = [
        group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()
    ]
    is_compressed = any((w.get("type"), w.get("num_bits")) == ("float", 8) for w in weights)
    return settings.get("quant_method") == "fp8" or is_compressed


def published_plan(op: str, settings: Settings) -> Plan:
    """Raises, in the name of `op`, if the settings cannot keep the laws."""
    readers = {"fp8": _transformers_plan, "compressed-tensors": _compressed_tensors_plan}
    if (method := settings.get("quant_method")) not in readers:
        widens = ". Load it with quantization_config=Mxfp4Config(dequantize=True)"
        way_out = f"expected FP8 by one of {list(readers)}" + widens * (method == "mxfp4")
        _refuse(op, f"quant_method={method!r}", way_out)
    if settings.get("kv_cache_scheme"):
        _refuse(
            op,
            "a kv_cache_scheme, which rounds the keys as a trainer does not",
            "the same weights run with that set to null in config.json",
        )
    return readers[method](op, settings)


def settings_for(recipe: Recipe, has_whole_blocks: bool, encoders: list[str]) -> dict[str, Any]:
    """For a model whose decoder has this recipe in every projection. `encoders` are the modules
    beside it in a multimodal model. transformers' own format needs no other package, but on a CPU
    it misreads a weight that ends inside a block."""
    if recipe.weight == "block" and has_whole_blocks:
        skipped = ["lm_head", *encoders, *(f"model.{name}" for name in encoders)]
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": skipped,
        }
    group = {
        "targets": ["Linear"],
        "weights": _FP8 | dict(_OF_WEIGHTS[recipe.weight]),
        "input_activations": _FP8 | dict(_OF_X[recipe.x]),
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "mxfp8-quantized" if recipe.weight == "mxfp8" else "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", *(f"re:.*{name}.*" for name in encoders)],
    }
