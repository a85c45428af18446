"""What happens when vLLM finds the plug-in turned on."""

import functools
import importlib.metadata
import os

from ...models._families import FAMILIES

#: The releases of vLLM whose internals `_hooks.py` knows. pyproject.toml's extra has the same.
VERSION = "0.35"


def _shards(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise RuntimeError(
            f"samebits: SAMEBITS_SHARDS={text!r}; expected an integer of at least 1, such as 8. "
            "Unset it to run stock vLLM"
        )
    return int(text)


def register(variable: str) -> None:
    shards, version = _shards(variable), importlib.metadata.version("vllm")
    if not version.startswith(VERSION + "."):
        raise RuntimeError(
            f"samebits: vLLM is {version}, and the plug-in takes only {VERSION}.x. Install "
            f"'vllm=={VERSION}.*', or unset SAMEBITS_SHARDS to run stock vLLM"
        )
    from vllm import ModelRegistry

    from . import _hooks, _settings
    from ._model import SamebitsForCausalLM

    _hooks.install(functools.partial(_settings.configure, shards))
    for family in FAMILIES.values():
        for architecture in family.architectures.values():
            ModelRegistry.register_model(architecture, SamebitsForCausalLM)


def platform() -> str | None:
    """vLLM's own, unless it would find no device."""
    from vllm.platforms import builtin_platform_plugins

    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    found = {name for name, detect in builtin_platform_plugins.items() if detect()}
    if found - ({"cuda"} if is_hidden else set()):
        return None
    # vLLM keeps its books with Triton kernels. It allows Triton no driver only if GPUs are hidden.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    return f"{__package__}._cpu.Platform"
