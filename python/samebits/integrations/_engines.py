"""What the plug-ins for serving engines settle in the same way, before an engine starts."""

import dataclasses
import importlib.metadata
from typing import Any

import torch

from ..distributed._parallel_linear import shards_per_rank
from ..models._description import Family, LayerSpec
from ..models._expert_files import is_mxfp4
from ..models._families import FAMILIES
from ..models._fp8._formats import published_plan
from ..models._fp8._recipe import Plan, check_shards, named_plan
from ..models._layout import Layout
from ..models._multimodal import check_text_config
from ..models._rope import rope_of
from ..models._support import checked_layers

DEFINITION = (
    "A generated token's log-probability is the model's at the request's temperature, before "
    "penalties, grammars and truncation."
)


def served_dtype(config: Any) -> torch.dtype:
    """If none is asked for. fp32 masters run in bf16."""
    stored = config.get_text_config().dtype or config.dtype
    return torch.float16 if stored == torch.float16 else torch.bfloat16


def published_settings(config: Any) -> Any:
    """Of an FP8 checkpoint. MXFP4 has none, since its weights are widened as they are loaded."""
    settings = getattr(config, "quantization_config", None)
    return None if settings and is_mxfp4(settings) else settings


def plan_of(config: Any) -> Plan | None:
    if settings := published_settings(config):
        return published_plan("samebits", settings)
    quant = getattr(config.get_text_config(), "samebits_quant", None)
    return None if quant is None else named_plan("samebits", quant)


@dataclasses.dataclass(frozen=True)
class Engine:
    """An engine's own words, for errors. A `config` below is a whole checkpoint's."""

    name: str
    #: The releases whose internals the plug-in knows, as pyproject.toml's extra has them.
    version: str
    length_flag: str
    overrides_flag: str
    #: The values of --quantization that quantize a plain checkpoint, and `convert`'s for them.
    quants: dict[str, str]

    def shards_in(self, variable: str) -> int:
        if not variable.strip().isdecimal() or int(variable) < 1:
            raise RuntimeError(
                f"samebits: SAMEBITS_SHARDS={variable!r}; expected an integer of at least 1, such "
                f"as 8. Unset it to run stock {self.name}"
            )
        return int(variable)

    def check_version(self) -> None:
        found = importlib.metadata.version(package := self.name.lower())
        if not f"{found}.".startswith(f"{self.version}."):
            raise RuntimeError(
                f"samebits: {self.name} is {found}, and the plug-in takes only {self.version}. "
                f"Install '{package}=={self.version}.*', or unset SAMEBITS_SHARDS to run stock "
                f"{self.name}"
            )

    def family_of(self, architecture: str | None, kind: str) -> Family:
        for family in FAMILIES.values():
            if architecture is not None and architecture == family.architectures.get(kind):
                return family
        known = ", ".join(sorted(a for f in FAMILIES.values() for a in f.architectures.values()))
        raise ValueError(
            f"samebits: the architecture is {architecture} with model_type={kind!r}; expected one "
            f"of {known}. Unset SAMEBITS_SHARDS to run it on stock {self.name}"
        )

    def settle(self, family: Family, config: Any, quantization: str | None, shards: int) -> None:
        """Records the engine's settings in the text model's config, as `convert` would."""
        text = config.get_text_config()
        if text is not config:  # overrides have put samebits' settings beside it
            check_text_config("samebits", family, text)
            for name in [name for name in vars(config) if name.startswith("samebits_")]:
                setattr(text, name, vars(config).pop(name))
        self._settle_quant(config, quantization)
        if (saved := getattr(text, "samebits_shards", None)) not in (None, shards):
            raise ValueError(
                f"samebits: the model was saved with shards={saved!r}, so SAMEBITS_SHARDS={shards} "
                f"would not give its trainer's bits. Use {saved!r}, or pass "
                f"""{self.overrides_flag} '{{"samebits_shards": {shards}}}'"""
            )
        text.samebits_shards = shards

    def _settle_quant(self, config: Any, flag: str | None) -> None:
        text = config.get_text_config()
        saved = getattr(text, "samebits_quant", None)
        if published_settings(config):
            if saved is not None:
                raise ValueError(
                    f"samebits: samebits_quant={saved!r}, but the checkpoint is quantized already; "
                    "leave it out"
                )
        elif flag is not None and not is_mxfp4(getattr(config, "quantization_config", None) or {}):
            if flag not in self.quants:
                raise ValueError(
                    f"samebits: --quantization {flag} would run {self.name}'s own kernels; use one "
                    f"of {list(self.quants)}"
                )
            if saved not in (None, self.quants[flag]):
                raise ValueError(
                    f"samebits: the model was saved with quant={saved!r}, so --quantization {flag} "
                    "would not give its trainer's bits; leave it out"
                )
            text.samebits_quant = self.quants[flag]

    def checked_layers(
        self, family: Family, config: Any, ranks: int, length: int
    ) -> list[LayerSpec]:
        """Of a settled config, which is to be served up to that length."""
        text = config.get_text_config()
        shards = text.samebits_shards
        specs = checked_layers("samebits", family, text, Layout(None, shards))
        if plan := plan_of(config):
            check_shards("samebits", plan, specs, shards)
        shards_per_rank(specs[0].attention.heads, shards, ranks)
        longest = rope_of("samebits", text, specs, torch.device("meta")).longest
        if longest is not None and length > longest:
            raise ValueError(
                f"samebits: {self.length_flag} is {length}, but LongRoPE's short factors are for "
                f"{longest} positions. Lower it, or give the trainer the long ones too, and pass "
                f"""{self.overrides_flag} '{{"samebits_longrope": "long"}}'"""
            )
        if getattr(text, "is_causal", True) is False:
            raise ValueError("samebits: is_causal=False; expected a causal model")
        return specs
