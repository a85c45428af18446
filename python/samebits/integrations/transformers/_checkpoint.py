"""The files of the FP8 checkpoint from which transformers has loaded a model.

What it keeps of them depends on the machine. Without a GPU it dequantizes its own format, and
compressed-tensors rounds scales to the model's type and dequantizes at the first call. The files
are the same everywhere, and are what an engine reads.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from ...models._fp8._formats import SCALE_NAMES, is_fp8
from ...models._fp8._recipe import Recipe
from ...models._fp8._stored import E4M3, decoded_scale
from ...ops._quantized import Quantized, scale_shape
from ._refusals import refuse

# Both sides of a comparison may have rounded a scale, and then a product, to bf16.
_ROUNDING = 2**-6
_FROM_ITS_FOLDER = (
    "With a revision, a subfolder or a cache_dir, give from_pretrained the checkpoint's own "
    "folder, which huggingface_hub.snapshot_download returns"
)


def _file(config: Any, name: str) -> Path | None:
    """Of the folder or the cached repository that the model came from. transformers does not
    record a `revision`, a `subfolder` or a `cache_dir`."""
    if not config.name_or_path:
        return None
    try:
        path = cached_file(config.name_or_path, name, local_files_only=True)
    except (OSError, ValueError):
        return None
    return Path(path) if path else None


def _settings_in_file(config: Any) -> dict[str, Any]:
    path = _file(config, "config.json")
    return (json.loads(path.read_bytes()).get("quantization_config") if path else None) or {}


def was_quantized(model: Any) -> bool:
    """Whether it is quantized, or may have been FP8 until transformers dequantized it. That leaves
    no trace in the model but `is_quantized = False`."""
    if getattr(model.config, "quantization_config", None):
        return True
    if getattr(model.config, "compression_config", None):
        refuse(
            "the checkpoint has a compression_config, which transformers ignores, so it has loaded "
            "weights without their scales; rename that key to quantization_config in config.json"
        )
    if "is_quantized" not in vars(model):
        return False
    settings = _settings_in_file(model.config)
    return not settings or is_fp8(settings)


class Checkpoint:
    def __init__(self, config: Any) -> None:
        self._config, self._source = config, config.name_or_path
        self.settings = _settings_in_file(config)
        index, single = _file(config, SAFE_WEIGHTS_INDEX_NAME), _file(config, SAFE_WEIGHTS_NAME)
        if not self.settings or not (index or single):
            refuse(
                f"the model was quantized, but {self._source!r} is not its FP8 checkpoint in "
                f"safetensors. {_FROM_ITS_FOLDER}. If it was quantized while loading, convert the "
                "bf16 model with quant="
            )
        if single:
            with safe_open(single, "pt") as file:
                self._files = dict.fromkeys(file.keys(), SAFE_WEIGHTS_NAME)
        elif index:
            self._files = json.loads(index.read_bytes())["weight_map"]
        tables = [key for key in self._files if key.endswith("embed_tokens.weight")]
        self._prefix = min(tables, key=len, default="model.").removesuffix("embed_tokens.weight")

    def _read(self, key: str) -> Tensor:
        with safe_open(_file(self._config, self._files[key]), "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        return tensor

    def state_of(self, name: str, recipe: Recipe) -> dict[str, Tensor]:
        """A projection's weight and scales, under the layer's names."""
        prefix = f"{self._prefix}{name.removeprefix('model.')}."
        wanted = {"weight", "weight_scale"} | ({"input_scale"} if recipe.x == "static" else set())
        state = {
            ours: self._read(prefix + key)
            for key, ours in ({"weight": "weight"} | SCALE_NAMES).items()
            if ours in wanted and prefix + key in self._files
        }
        if state.keys() != wanted or state["weight"].dtype != E4M3:
            found = {key: tensor.dtype for key, tensor in state.items()}
            refuse(
                f"for {name} the checkpoint has {found}; by its quantization_config, expected "
                f"{sorted(wanted)} with the weight in e4m3, or the layer among those to skip"
            )
        return state

    def check(self, name: str, recipe: Recipe, loaded: Tensor) -> None:
        """That the model still has the files' weight, dequantized or not."""
        state = self.state_of(name, recipe)
        data, scale = state["weight"], decoded_scale(state["weight_scale"], recipe.weight)
        if scale.numel() != torch.Size(shape := scale_shape(data.shape, recipe.weight)).numel():
            refuse(f"{name} has scales of shape {list(scale.shape)}; expected {shape}")
        if loaded.is_meta:  # offloaded, which is refused later, or never loaded
            return
        found, data = loaded.detach().float(), data.to(loaded.device)
        if found.shape != data.shape and found.mT.shape == data.shape:
            found = found.mT  # as one of transformers' kernels keeps it
        if torch.equal(found, data.float()) or torch.equal(found.mT, data.float()):
            return
        values = Quantized(data, scale.reshape(shape).to(data.device), recipe.weight)
        least = torch.finfo(torch.float16).tiny
        if found.shape != data.shape or not torch.allclose(
            found, values.dequantize(torch.float32), _ROUNDING, least
        ):
            refuse(
                f"{name} is not the weight in {self._source!r}, which would take its place. "
                f"Convert the model before changing its weights. {_FROM_ITS_FOLDER}"
            )

    def require_plain(self, names: list[str]) -> None:
        """transformers may have dequantized a layer that an engine would refuse."""
        keys = [f"{self._prefix}{name.removeprefix('model.')}" for name in names] + ["lm_head"]
        for key in keys:
            if any(f"{key}.{scale}" in self._files for scale in SCALE_NAMES):
                refuse(
                    f"{key} is quantized in the checkpoint; only the decoder's projections can be, "
                    "and only those that its quantization_config does not skip"
                )
