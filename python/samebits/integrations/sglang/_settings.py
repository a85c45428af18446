"""Settles SGLang's settings before it starts, and refuses those that cannot keep the laws."""

import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from sglang.srt.arg_groups.model_hook import handle_mamba_radix_cache
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs
from sglang.srt.platforms import current_platform

from .._engines import DEFINITION, served_dtype
from ._config import Described, described
from ._plugin import SGLANG

#: What the attention back end is called.
NAME = "samebits"
# Attention loads runs of 8 keys or more with TMA. Longer pages would share less of a prefix.
_PAGE_SIZE = 16
_LARGEST_CPU_CACHE = 4 << 30
_CPU_REQUESTS = 32

logger = logging.getLogger("sglang.samebits")

_KERNELS = "would run SGLang's own kernels"
_LAYERS = "needs SGLang's own layers"
_SAMPLER = "needs SGLang's own sampler"
_SPLITS_KEYS = "would split attention's sums between ranks"
_FOREIGN_KEYS = "would bring in keys that samebits cannot vouch for"
_ROUNDS = "would round what a trainer does not"
_BYPASSES = "would take requests past samebits' checks and seeds"
# The settings that have to be off, by their reason.
_MUST_BE_OFF = {
    _KERNELS: "enable_lora lora_paths enable_torch_compile enable_nvidia_megakernel modelopt_quant "
    "quantize_and_serve rl_on_policy_target enable_linear_replayssm kt_weight_path",
    _LAYERS: "speculative_algorithm enable_dp_attention enable_layernorm_sp cpu_offload_gb "
    "enable_return_hidden_states return_hidden_states_mode enable_return_aux_hidden_states "
    "enable_return_routed_experts enable_paged_experts enable_multimodal enable_pdmux "
    "enable_unified_memory enable_page_major_kv_layout prefill_only_disable_kv_cache",
    _SAMPLER: "enable_watermark enable_mis",
    _SPLITS_KEYS: "enable_prefill_cp enable_kv_cache_sharding",
    _FOREIGN_KEYS: "enable_hierarchical_cache enable_lmcache enable_flexkv "
    "enable_unified_cache_external_linker",
    _ROUNDS: "enable_int8_mamba_checkpoint",
    _BYPASSES: "grpc_mode smg_grpc_mode",
    "would interleave two batches' collectives": "enable_two_batch_overlap",
    "would move experts, and so change the order of their sum": "enable_eplb elastic_ep_backend",
    "does not generate text a token at a time": "is_embedding dllm_algorithm encoder_only",
}
# The settings of which only some values work, by the same. None is a setting that was left out.
_CHOICES: dict[str, dict[str, list[object]]] = {
    _KERNELS: {
        "attention_backend": [None, NAME],
        "prefill_attention_backend": [None, NAME],
        "decode_attention_backend": [None, NAME],
        "model_impl": ["auto", "sglang"],
        "moe_runner_backend": ["auto"],
        "moe_a2a_backend": ["none"],
    },
    _LAYERS: {
        "pp_size": [1],
        "attn_dp_size": [1],
        "dwdp_size": [1],
        "offload_group_size": [-1],
        "weight_cache_mode": ["off"],
        "load_format": ["auto", "safetensors", "pt", "fastsafetensors", "dummy"],
        "cuda_graph_backend_prefill": [None, "disabled"],
        "mamba_radix_cache_strategy": ["auto", "no_buffer"],
    },
    _SPLITS_KEYS: {"dcp_size": [1], "attn_cp_size": [1]},
    _FOREIGN_KEYS: {"disaggregation_mode": ["null"]},
    _ROUNDS: {"kv_cache_dtype": ["auto"], "mamba_ssm_dtype": [None, "float32"]},
    "has no kernels": {
        "dtype": ["auto", "bfloat16", "float16", "half"],
        "device": [None, "cuda", "cpu"],
    },
}
_VARIABLES = {
    "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": _LAYERS,
    "SGLANG_RETURN_ORIGINAL_LOGPROB": _SAMPLER,
    "SGLANG_RUST_SERVER": _BYPASSES,
    "SGLANG_USE_CPU_ENGINE": _KERNELS,
}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _problems(given: Any) -> Iterator[str]:
    for reason, names in _MUST_BE_OFF.items():
        yield from (
            f"{_flag(name)} {reason}; leave it out"
            for name in names.split()
            if getattr(given, name)
        )
    for reason, settings in _CHOICES.items():
        for name, choices in settings.items():
            if (value := getattr(given, name)) not in choices:
                usable = " or ".join(str(choice) for choice in choices if choice is not None)
                yield f"{_flag(name)} {value} {reason}; use {usable}"
    for name, reason in _VARIABLES.items():
        if os.environ.get(name, "0").lower() not in ("", "0", "false"):
            yield f"{name} {reason}; unset it"
    if given.device == "cpu" and torch.cuda.is_available():
        yield "--device cpu needs the GPUs hidden; set CUDA_VISIBLE_DEVICES to nothing"


def _hybrid_settings(given: Any) -> dict[str, Any]:
    """SGLang's other way to share states needs its kernels' states from the middle of a step."""
    envs.SGLANG_MAMBA_SSM_DTYPE.set("float32")  # whatever the checkpoint suggests
    envs.SGLANG_MAMBA_CONV_DTYPE.set("bfloat16")  # or any other 16 bits
    if given.disable_radix_cache:
        return {}
    if given.page_size not in (None, 1):
        raise ValueError(
            f"samebits: --page-size {given.page_size} would need linear attention's states at "
            "pages' ends; leave it out, or pass --disable-radix-cache"
        )
    return {
        "mamba_radix_cache_strategy": "no_buffer",
        "page_size": 1,
        "disable_overlap_schedule": True,
    }


def _cpu_settings(given: Any, model: Described) -> dict[str, Any]:
    """By default SGLang gives each rank nearly all of the memory."""
    text = model.config.get_text_config()
    layers = [model.family.layer(text, i) for i in range(text.num_hidden_layers)]
    token_bytes = sum(4 * x.attention.kv_heads * x.attention.head_size for x in layers)
    room = min(_LARGEST_CPU_CACHE, current_platform.get_device_total_memory() // 8) // given.dp_size
    requests = given.max_running_requests or _CPU_REQUESTS
    defaults = {
        "max_total_tokens": min(room // token_bytes, 1 << 20),
        "max_running_requests": requests,
        "max_mamba_cache_size": 4 * requests if model.family.is_hybrid else None,
    }
    return {"device": "cpu"} | {n: x for n, x in defaults.items() if getattr(given, n) is None}


def before_defaults(shards: int, arguments: Any, stock: Callable[[Any], None]) -> None:
    """SGLang has found the checkpoint, and has not yet read it."""
    given = resolving_view(arguments)
    if problems := list(_problems(given)):
        raise ValueError("\n".join(f"samebits: {problem}" for problem in problems))
    model = described(given, shards)
    settings = {
        "attention_backend": NAME,
        "sampling_backend": "pytorch",  # which is never called
        "page_size": given.page_size or _PAGE_SIZE,
        "enable_deterministic_inference": False,  # which would only swap kernels
        "enable_multimodal": False,
        "disable_custom_all_reduce": True,
        "disable_flashinfer_autotune": True,
        "disable_hybrid_swa_memory": True,
        "disable_prefill_cuda_graph": True,
    }
    if given.dtype == "auto":  # SGLang would run fp32 masters in fp16
        settings["dtype"] = str(served_dtype(model.config)).removeprefix("torch.")
    if model.family.is_hybrid:
        settings |= _hybrid_settings(given)
    if not torch.cuda.is_available():
        settings |= _cpu_settings(given, model)
    declare_resolution(arguments, NAME, **settings)
    stock(arguments)


def for_model(shards: int, arguments: Any, stock: Callable[[Any], None]) -> None:
    """In the place of what SGLang adjusts for its own models' kernels."""
    given, own = resolving_view(arguments), model_config_of(arguments)
    SGLANG.checked_layers(*described(given, shards), given.tp_size, own.context_len)
    declare_resolution(arguments, NAME, uses_mamba_radix_cache=False)
    handle_mamba_radix_cache(arguments, own.hf_config)
    logger.warning("samebits serves this model, with shards=%d. %s", shards, DEFINITION)
