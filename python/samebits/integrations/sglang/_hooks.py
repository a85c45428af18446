"""Every place where the plug-in reaches into SGLang. Each hook gets the function that it wraps, and
then that one's arguments."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.configs.qwen3_next import HybridLayerType, Qwen3NextConfig
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.managers import io_struct
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel

from ...distributed._group import Group
from . import _requests, _sampler, _settings
from ._backend import Backend
from ._config import described
from ._model import SamebitsForCausalLM

Stock = Callable[..., Any]

_UPDATES = (
    io_struct.UpdateWeightFromDiskReqInput,
    io_struct.UpdateWeightsFromDistributedReqInput,
    io_struct.UpdateWeightsFromIPCReqInput,
    io_struct.UpdateWeightsFromTensorReqInput,
)


def _load_model(shards: int, stock: Stock, runner: Any) -> None:
    """The ranks join first, since SGLang may later release whatever the loading allocates."""
    ranks, model = get_parallel().tp_group, SamebitsForCausalLM
    device = torch.device("cpu" if runner.device == "cpu" else runner.gpu_id)
    model.ranks = Group(ranks.cpu_group, device=device) if ranks.world_size > 1 else None
    model.described = described(resolving_view(runner.server_args), shards)
    if model.described.family.is_hybrid:
        # SGLang would read `full_attention_interval`, which transformers does not save.
        kinds = model.described.config.get_text_config().layer_types
        Qwen3NextConfig.layers_block_type = [HybridLayerType[kind].value for kind in kinds]
    stock(runner)
    runner.model_config.samebits_cached_heads = runner.model.cached_heads
    if runner.device == "cpu" and "OMP_NUM_THREADS" not in os.environ:
        sharing = ranks.world_size * get_parallel().dp_size
        torch.set_num_threads(max(len(os.sched_getaffinity(0)) // sharing, 1))


def _count_kv_heads(stock: Stock, config: Any, *others: Any, **options: Any) -> Any:
    """A rank stores those that its query heads use, which need not be an equal share."""
    return getattr(config, "samebits_cached_heads", None) or stock(config, *others, **options)


def _leave_unquantized(stock: Stock, config: Any) -> None:
    """So that SGLang sets up none of its own kernels."""
    config.quantization = None


def _admit(stock: Stock, manager: Any, request: Any, *others: Any, **options: Any) -> Any:
    tokenized = stock(manager, request, *others, **options)
    if isinstance(request, io_struct.GenerateReqInput):
        _requests.admit(request, tokenized.sampling_params, manager.preferred_sampling_params)
    return tokenized


def _send(stock: Stock, manager: Any, tokenized: Any) -> Any:
    _requests.take_seed(tokenized)
    return stock(manager, tokenized)


def _start_step(stock: Stock, kind: type, batch: Any, *others: Any, **options: Any) -> Any:
    step = stock(kind, batch, *others, **options)
    step.samebits_rows = _requests.Rows(batch.reqs, batch.seq_lens_cpu.tolist())
    return step


def _name_prompt_tokens(stock: Stock, processor: Any, request: Any, scores: Any) -> None:
    """SGLang takes the vocabulary's last token for part of an image, and calls it 0."""
    stock(processor, request, scores)
    if not processor._uses_scoring_positions(request):
        scored = request.origin_input_ids[request.logprob_start_len :]
        request.logprob.input_token_logprobs_idx = list(scored)


def _without_penalties(stock: Stock, orchestrator: Any, **options: Any) -> None:
    stock(orchestrator, **options | {"penalizers": set()})


def _forget_keys(scheduler: Any) -> None:
    """Running requests compute theirs again. Those that wait for a grammar have none."""
    was_paused, grammars = scheduler._engine_paused, scheduler.grammar_manager
    scheduler.pause_generation(io_struct.PauseGenerationReqInput(mode="retract"))
    waiting, grammars.grammar_queue = grammars.grammar_queue, []
    if not scheduler.flush_cache(empty_cache=False):
        raise RuntimeError("samebits: the keys of the old weights could not be dropped")
    grammars.grammar_queue = waiting
    if not was_paused:
        scheduler.continue_generation(io_struct.ContinueGenerationReqInput(torch_empty_cache=False))


def _take_requests(stock: Stock, scheduler: Any, requests: list[Any]) -> None:
    """An update that fails, or asks for no flush, has made the cached keys stale all the same."""
    stock(scheduler, requests)
    if any(isinstance(request, _UPDATES) for request in requests):
        _forget_keys(scheduler)


def _hooks(shards: int) -> dict[str, Callable[..., Any]]:
    runner, manager = "model_executor.model_runner", "managers.tokenizer_manager.TokenizerManager"
    scorer = "scheduler_components.logprob_result_processor.SchedulerLogprobResultProcessor"
    return {
        "configs.model_config.ModelConfig._verify_quantization": _leave_unquantized,
        "configs.model_config.ModelConfig.get_num_kv_heads": _count_kv_heads,
        "model_loader.utils.get_model_architecture": lambda _, config: (
            SamebitsForCausalLM,
            config.hf_config.architectures[0],
        ),
        f"{runner}.ModelRunner.load_model": functools.partial(_load_model, shards),
        f"{runner}.ModelRunner.sample": lambda _, __, *step: _sampler.sample(*step),
        f"{runner}.ModelRunner.compute_logprobs_only": lambda _, __, *step: _sampler.score(*step),
        # It would add SGLang's own back end for linear attention.
        "layers.attention.attention_registry.attn_backend_wrapper": lambda _, __, own: own,
        "model_executor.forward_batch_info.ForwardBatch.init_new": _start_step,
        "sampling.penaltylib.BatchedPenalizerOrchestrator.__init__": _without_penalties,
        f"{manager}._create_tokenized_object": _admit,
        f"{manager}._send_one_request": _send,
        f"managers.{scorer}._process_input_token_logprobs": _name_prompt_tokens,
        "managers.scheduler.Scheduler.process_input_requests": _take_requests,
        # samebits has its own collectives, and the CPU could not start NCCL's.
        "distributed.parallel_state.init_model_parallel_group": lambda stock, *others, **options: (
            stock(*others, **options | {"use_pynccl": False})
        ),
        # On the CPU, SGLang would pad the heads, and want a NUMA node for each rank.
        f"{runner}.adjust_config_with_unaligned_cpu_tp": lambda _, config, *__: config,
        "utils.numa_utils.init_threads_binding": lambda _, **__: None,
    }


def install(shards: int) -> None:
    add_attention_backend_choices([_settings.NAME])
    register_attention_backend(_settings.NAME)(Backend)
    for name, step in (
        ("handle_missing_default_values", _settings.before_defaults),
        ("handle_model_specific_adjustments", _settings.for_model),
    ):
        register_resolution_hook(name)(functools.partial(step, shards))
    hooks = {f"sglang.srt.{name}": hook for name, hook in _hooks(shards).items()}
    for target, hook in hooks.items():
        HookRegistry.register(target, hook, HookType.AROUND)
    HookRegistry.apply_hooks()  # which only logs a failure
    if missed := hooks.keys() - HookRegistry._patched:
        raise RuntimeError(f"samebits: SGLang has no {min(missed)}")
