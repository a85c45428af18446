"""The model that SGLang's arguments name, as a trainer sees it."""

import json
from typing import Any, NamedTuple

import transformers
from transformers.models.auto import configuration_auto

from ...models._description import Family
from ._plugin import SGLANG


class Described(NamedTuple):
    family: Family
    #: The whole checkpoint's.
    config: Any


def _overridden(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    inner = overrides.get("text_config")
    merged = {"text_config": fields["text_config"] | inner} if inner else {}
    return fields | overrides | merged


def described(arguments: Any, shards: int) -> Described:
    """SGLang has classes of its own for some configs, with other defaults than transformers'."""
    fields, _ = transformers.PretrainedConfig.get_config_dict(
        arguments.model_path, revision=arguments.revision
    )
    fields = _overridden(fields, json.loads(arguments.json_model_override_args))
    kind = fields.get("model_type", "")
    family = SGLANG.family_of((fields.get("architectures") or [None])[0], kind)
    names = vars(configuration_auto)["CONFIG_MAPPING_NAMES"]
    config = getattr(transformers, names[kind]).from_dict(fields)
    SGLANG.settle(family, config, arguments.quantization, shards)
    return Described(family, config)
