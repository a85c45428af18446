"""Settles vLLM's settings before the engine starts, and refuses those that cannot keep the laws."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.logger import init_logger
from vllm.platforms import current_platform

from ...distributed._parallel_linear import shards_per_rank
from ...models._description import Family
from ...models._families import FAMILIES
from ...models._fp8._recipe import check_shards
from ...models._layout import Layout
from ...models._multimodal import check_text_config
from ...models._rope import rope_of
from ...models._support import checked_layers
from . import _fp8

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


def family_of(model_config: Any) -> Family:
    family, kind = (
        FAMILIES.get(model_config.hf_text_config.model_type),
        model_config.hf_config.model_type,
    )
    if family is None or model_config.architecture != family.architectures.get(kind):
        known = ", ".join(sorted(a for f in FAMILIES.values() for a in f.architectures.values()))
        raise ValueError(
            f"samebits: the architecture is {model_config.architecture} with model_type="
            f"{kind!r}; expected one of {known}. Unset "
            "SAMEBITS_SHARDS to run it on stock vLLM"
        )
    return family


def _text_config(model_config: Any, family: Family) -> Any:
    """In a multimodal model's config, --hf-overrides puts samebits' settings beside it."""
    outer, text = model_config.hf_config, model_config.hf_text_config
    if text is not outer:
        check_text_config("samebits", family, text)
        for name in [name for name in vars(outer) if name.startswith("samebits_")]:
            setattr(text, name, vars(outer).pop(name))
    return text


def _check_model(config: Any, shards: int) -> None:
    family, ranks = family_of(config.model_config), config.parallel_config.tensor_parallel_size
    described = _text_config(config.model_config, family)
    specs = checked_layers("samebits", family, described, Layout(None, shards))
    spec = specs[0]
    _fp8.take_over(config.model_config)
    if plan := _fp8.plan_of(config.model_config):
        check_shards("samebits", plan, specs, shards)
    shards_per_rank(spec.attention.heads, shards, ranks)
    longest = rope_of("samebits", described, specs, torch.device("meta")).longest
    if longest is not None and (length := config.model_config.max_model_len) > longest:
        raise ValueError(
            f"samebits: --max-model-len is {length}, but LongRoPE's short factors are for "
            f"{longest} positions. Lower it, or give the trainer the long ones too, and pass "
            """--hf-overrides '{"samebits_longrope": "long"}'"""
        )
    if getattr(described, "is_causal", True) is False:
        raise ValueError("samebits: is_causal=False; expected a causal model")
    if (saved := getattr(described, "samebits_shards", None)) not in (None, shards):
        raise ValueError(
            f"samebits: the model was saved with shards={saved!r}, so SAMEBITS_SHARDS={shards} "
            f"would not give its trainer's bits. Use {saved!r}, or pass "
            f"""--hf-overrides '{{"samebits_shards": {shards}}}'"""
        )
    described.samebits_shards = shards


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
    if problems:
        raise ValueError("\n".join(f"samebits: {problem}" for problem in problems))
    _check_model(config, shards)
    _choose_graphs(config)
    config.parallel_config.enable_batch_sharded_sampling = False
    logger.info_once(
        "samebits serves this model, with shards=%d. A generated token's log-probability is the "
        "model's at the request's temperature, before penalties, grammars and truncation.",
        shards,
    )
