"""What happens when vLLM finds the plug-in turned on."""

import functools
import os

from ...models._families import FAMILIES
from .._engines import Engine

VLLM = Engine(
    "vLLM",
    "0.35",
    "--max-model-len",
    "--hf-overrides",
    {
        "fp8": "block",
        "fp8_per_block": "block",
        "fp8_per_channel": "token",
        "fp8_per_tensor": "tensor",
        "mxfp8": "mxfp8",
    },
)


def register(variable: str) -> None:
    shards = VLLM.shards_in(variable)
    VLLM.check_version()
    from vllm import ModelRegistry

    from . import _hooks, _settings
    from ._model import SamebitsForCausalLM, SamebitsHybridForCausalLM

    _hooks.install(functools.partial(_settings.configure, shards))
    for family in FAMILIES.values():
        model = SamebitsHybridForCausalLM if family.is_hybrid else SamebitsForCausalLM
        for architecture in family.architectures.values():
            ModelRegistry.register_model(architecture, model)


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
