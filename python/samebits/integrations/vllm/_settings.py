"""Settles vLLM's settings before the engine starts, and refuses those that cannot keep the laws."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.logger import init_logger
from vllm.platforms import current_platform

from ...models._description import Family
from ...models._families import FAMILIES
from .._engines import DEFINITION
from ._plugin import VLLM

logger = init_logger("vllm.samebits")

_KERNELS = "would run vLLM's own kernels"
_SAMPLER = "needs vLLM's own sampler"
_SPLITS_KEYS = "would split attention's sums between ranks"
_MOVES_EXPERTS = "would move experts between ranks, and so change the order of their sum"
_FOREIGN_KEYS = "would bring in keys that samebits cannot vouch for"
# Each setting that has to be off: where it is in the config, its flag, and why.
_MUST_BE_OFF = [
    ("attention_config.backend", "--attention-backend", _KERNELS),
    ("attention_config.backend_per_kind", "--attention-config", _KERNELS),
    ("attention_config.use_non_causal", "--attention-config", "is for models that are not causal"),
    ("cache_config.kv_offloading_size", "--kv-offloading-size", _FOREIGN_KEYS),
    ("kv_transfer_config", "--kv-transfer-config", _FOREIGN_KEYS),
    ("lora_config", "--enable-lora", _KERNELS + ". Merge the adapter into the weights"),
    ("model_config.enable_trace_replay", "--enable-trace-replay", _SAMPLER),
    ("model_config.model_class_overrides", "--model-class-overrides", _KERNELS),
    ("model_config.return_sampling_mask", "--return-sampling-mask", _SAMPLER),
    ("model_config.use_fp64_gumbel", "--use-fp64-gumbel", _SAMPLER),
    ("offload_config.prefetch.offload_group_size", "--offload-group-size", "would move weights"),
    ("offload_config.uva.cpu_offload_gb", "--cpu-offload-gb", "would move weights"),
    ("parallel_config.enable_batch_sharded_sampling", "--enable-batch-sharded-sampling", _SAMPLER),
    ("parallel_config.enable_dbo", "--enable-dbo", "would interleave two batches' collectives"),
    ("parallel_config.enable_elastic_ep", "--enable-elastic-ep", _MOVES_EXPERTS),
    ("parallel_config.enable_eplb", "--enable-eplb", _MOVES_EXPERTS),
    ("parallel_config.ubatch_size", "--ubatch-size", "would interleave two batches' collectives"),
    ("watermark_config", "--watermark-config", _SAMPLER),
]
# Each setting that has only some values which work: the same, and those.
_CHOICES: list[tuple[str, str, str, list[object]]] = [
    ("kernel_config.linear_backend", "--linear-backend", _KERNELS, ["auto"]),
    ("kernel_config.moe_backend", "--moe-backend", _KERNELS, ["auto"]),
    ("model_config.model_impl", "--model-impl", _KERNELS, ["auto", "vllm"]),
    ("model_config.runner_type", "--runner", "does not generate text", ["generate"]),
    (
        "model_config.logprobs_mode",
        "--logprobs-mode",
        _SAMPLER,
        ["raw_logprobs", "processed_logprobs", "raw_logits"],
    ),
    ("parallel_config.decode_context_parallel_size", "-dcp", _SPLITS_KEYS, [1]),
    ("parallel_config.prefill_context_parallel_size", "-pcp", _SPLITS_KEYS, [1]),
]
# These write straight into the tensors of vLLM's own layers, which the model does not have.
_STOCK_LOADERS = {"ipc_cache", "modelexpress", "runai_streamer_sharded", "sharded_state"}
_STOCK_TRANSFERS = {"connex", "modelexpress", "sharded_rdt", "sparse_disk", "sparse_nccl"}
_DRAFTERS = ["ngram", "ngram_gpu", "suffix"]


def _fusions(config: Any) -> list[str]:
    """The compiler's passes that replace kernels."""
    names = (field.name for field in dataclasses.fields(config.compilation_config.pass_config))
    return [name for name in names if name.startswith("fuse_") or name.endswith("_fusion")]


def _flag_problems(config: Any) -> Iterator[str]:
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        yield f"the device is {current_platform.device_name}; expected an NVIDIA GPU or the CPU"
    elif current_platform.uses_standalone_cpu_model_runner():
        yield f"the model runner for CPUs without Triton {_SAMPLER}; install Triton"
    for path, flag, reason in _MUST_BE_OFF:
        if operator.attrgetter(path)(config):
            yield f"{flag} {reason}; leave it out"
    for path, flag, reason, choices in _CHOICES:
        if (value := operator.attrgetter(path)(config)) not in choices:
            yield f"{flag} {value} {reason}; use {' or '.join(map(str, choices))}"
    if (name := config.load_config.load_format) in _STOCK_LOADERS:
        yield f"--load-format {name} needs vLLM's own layers; use auto"
    if (transfer := config.weight_transfer_config) and transfer.backend in _STOCK_TRANSFERS:
        yield f"weight transfer by {transfer.backend} needs vLLM's own layers; use nccl or ipc"


def _precision_problems(config: Any) -> Iterator[str]:
    model, cache = config.model_config, config.cache_config
    dtype = str(model.dtype).removeprefix("torch.")
    if model.dtype not in (torch.bfloat16, torch.float16):
        yield f"--dtype {dtype} has no attention kernel; use bfloat16 or float16"
    elif model.head_dtype not in (model.dtype, torch.float32):
        yield f"head_dtype={model.head_dtype} is not the model's; use float32, or leave it out"
    if cache.cache_dtype not in ("auto", dtype):
        yield (
            f"--kv-cache-dtype {cache.cache_dtype} would round the keys, which a trainer does not; "
            "use auto"
        )


def _speed_up_problems(config: Any) -> Iterator[str]:
    compilation, speculation = config.compilation_config, config.speculative_config
    if compilation.mode not in (None, CompilationMode.NONE):
        yield (
            f"-cc.mode={int(compilation.mode)} would let the compiler swap kernels; leave it out, "
            "and samebits still runs in CUDA graphs"
        )
    for name in _fusions(config):
        if getattr(compilation.pass_config, name):
            yield f"the compiler pass {name} {_KERNELS}; leave it out"
    if speculation is None:
        return
    if speculation.method not in _DRAFTERS:
        yield f"speculation by {speculation.method} needs vLLM's own layers; use ngram or suffix"
    if speculation.rejection_sample_method != "standard":
        yield (
            f"rejection_sample_method={speculation.rejection_sample_method} would let a draft "
            "change the text; use standard"
        )
    if speculation.enable_adaptive_verification:
        yield f"enable_adaptive_verification {_SAMPLER}; leave it out"


def _state_problems(config: Any) -> Iterator[str]:
    """Of a hybrid model."""
    cache, dtype = config.cache_config, str(config.model_config.dtype).removeprefix("torch.")
    if config.speculative_config is not None:
        yield (
            "speculation would have to roll linear attention's states back after a wrong draft; "
            "leave out --speculative-config"
        )
    if cache.use_replayssm:
        yield f"--use-replayssm {_KERNELS}; leave it out"
    for flag, value, exact in (
        ("--mamba-ssm-cache-dtype", cache.mamba_ssm_cache_dtype, "float32"),
        ("--mamba-cache-dtype", cache.mamba_cache_dtype, dtype),
    ):
        if value not in ("auto", "float32", exact):
            yield f"{flag} {value} would round the states, which a trainer does not; use auto"


def _settle_hybrid(config: Any) -> None:
    config.cache_config.mamba_ssm_cache_dtype = "float32"  # whatever the checkpoint suggests
    # Without images all axes have the same positions, which is ordinary RoPE.
    config.model_config.hf_text_config.rope_parameters.pop("mrope_section", None)


def family_of(model_config: Any) -> Family:
    return VLLM.family_of(model_config.architecture, model_config.hf_config.model_type)


def _settle_model(model: Any, shards: int, ranks: int) -> None:
    """The choice of FP8 moves into the model's config, so that vLLM sets up no kernel for it."""
    from vllm.config.quantization import resolve_quantization_config

    family, flag = family_of(model), model.quantization
    if model.quantization_config not in (None, resolve_quantization_config(flag, None)):
        raise ValueError(
            f"samebits: --quantization-config {_KERNELS}; leave it out, and use --quantization "
            f"with one of {list(VLLM.quants)}"
        )
    VLLM.settle(family, model.hf_config, flag, shards)
    VLLM.checked_layers(family, model.hf_config, ranks, model.max_model_len)
    model.quantization = model.quantization_config = None


def _choose_graphs(config: Any) -> None:
    """Nothing is compiled, so no pass can swap a kernel. Attention reads its lengths on the device,
    so one graph holds a whole step, prefill or decode."""
    compilation = config.compilation_config
    compilation.mode = CompilationMode.NONE
    for name in _fusions(config):
        setattr(compilation.pass_config, name, False)
    graphs = compilation.cudagraph_mode
    if config.optimization_level > 0 if graphs is None else graphs.has_piecewise_cudagraphs():
        compilation.cudagraph_mode = CUDAGraphMode.FULL


def configure(shards: int, config: Any) -> None:
    """vLLM calls this on each config that it makes or copies, before it fills in defaults."""
    if config.model_config is None:
        return
    problems = [*_flag_problems(config), *_precision_problems(config), *_speed_up_problems(config)]
    family = FAMILIES.get(config.model_config.hf_text_config.model_type)
    if is_hybrid := family is not None and family.is_hybrid:
        problems += _state_problems(config)
    if problems:
        raise ValueError("\n".join(f"samebits: {problem}" for problem in problems))
    _settle_model(config.model_config, shards, config.parallel_config.tensor_parallel_size)
    if is_hybrid:
        _settle_hybrid(config)
    _choose_graphs(config)
    config.parallel_config.enable_batch_sharded_sampling = False
    logger.info_once("samebits serves this model, with shards=%d. %s", shards, DEFINITION)
