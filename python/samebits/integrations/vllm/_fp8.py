"""What vLLM's settings and a checkpoint's config say about FP8."""

from typing import Any

from ...models._expert_files import is_mxfp4
from ...models._fp8._formats import published_plan
from ...models._fp8._recipe import Plan, named_plan

# The values of --quantization that quantize a plain checkpoint, and `convert`'s names for them.
_QUANTS = {
    "fp8": "block",
    "fp8_per_block": "block",
    "fp8_per_channel": "token",
    "fp8_per_tensor": "tensor",
    "mxfp8": "mxfp8",
}


def published_settings(model_config: Any) -> Any:
    """Those of MXFP4 are left out, since its weights are widened as they are loaded."""
    settings = getattr(model_config.hf_config, "quantization_config", None)
    return None if settings and is_mxfp4(settings) else settings


def plan_of(model_config: Any) -> Plan | None:
    if settings := published_settings(model_config):
        return published_plan("samebits", settings)
    quant = getattr(model_config.hf_text_config, "samebits_quant", None)
    return None if quant is None else named_plan("samebits", quant)


def take_over(model_config: Any) -> None:
    """Moves the choice into the model's config, so that vLLM sets up none of its own kernels."""
    from vllm.config.quantization import resolve_quantization_config

    flag, described = model_config.quantization, model_config.hf_text_config
    in_file = getattr(model_config.hf_config, "quantization_config", None) or {}
    saved = getattr(described, "samebits_quant", None)
    if model_config.quantization_config not in (None, resolve_quantization_config(flag, None)):
        raise ValueError(
            "samebits: --quantization-config would run vLLM's own kernels; leave it out, and use "
            f"--quantization with one of {list(_QUANTS)}"
        )
    if published_settings(model_config):
        if saved is not None:
            raise ValueError(
                f"samebits: samebits_quant={saved!r}, but the checkpoint is quantized already; "
                "leave it out"
            )
    elif flag is not None and not is_mxfp4(in_file):
        if flag not in _QUANTS:
            raise ValueError(
                f"samebits: --quantization {flag} would run vLLM's own kernels; use one of "
                f"{list(_QUANTS)}"
            )
        if saved not in (None, _QUANTS[flag]):
            raise ValueError(
                f"samebits: the model was saved with quant={saved!r}, so --quantization {flag} "
                "would not give its trainer's bits; leave it out"
            )
        described.samebits_quant = _QUANTS[flag]
    model_config.quantization = model_config.quantization_config = None
