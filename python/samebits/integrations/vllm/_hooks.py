"""Every place where the plug-in reaches into vLLM, because vLLM offers no way in."""

import functools
import importlib
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from ...models._scores import logprobs_at

_has_new_weights = threading.Event()


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the method that it replaces, already bound, and then the object."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        return wrapper(functools.partial(stock, self, *arguments, **options), self)

    setattr(owner, name, method)


def install(configure: Callable[[Any], None]) -> None:
    from vllm.config import VllmConfig
    from vllm.v1.engine.core import EngineCore

    def settle(stock: Callable[[], None], config: Any) -> None:
        configure(config)
        stock()

    # vLLM's hook for configs is for one architecture, and could not refuse an unknown one.
    _wrap(VllmConfig, "try_verify_and_update_config", settle)
    _wrap(EngineCore, "collective_rpc", _call_workers)
    _wrap(EngineCore, "add_request", _add_request)
    # Ray's workers get only the variables that vLLM knows of, and would load its own model.
    copied = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
    prefixes = {*os.environ.get(copied, "").split(","), "SAMEBITS_"} - {""}
    os.environ[copied] = ",".join(sorted(prefixes))


def note_new_weights() -> None:
    """A worker calls this. The cached keys are of the old weights, and vLLM would keep them."""
    _has_new_weights.set()


def _take_note(worker: object = None) -> bool:
    was_set = _has_new_weights.is_set()
    _has_new_weights.clear()
    return was_set


def _forget_keys(engine: Any) -> None:
    """Running requests compute theirs again."""
    engine.reset_prefix_cache(reset_running_requests=True)


def _call_workers(stock: Callable[[], Any], engine: Any) -> Any:
    """Every update from outside comes this way, a framework's own methods too. One that fails may
    have changed some weights."""
    try:
        return stock()
    finally:
        if any(engine.model_executor.collective_rpc(_take_note)):
            _forget_keys(engine)


def _add_request(stock: Callable[[], Any], engine: Any) -> Any:
    """A trainer in the engine's own process calls the model directly."""
    if _take_note():
        _forget_keys(engine)
    return stock()


def reload_in_place(model: torch.nn.Module) -> None:
    """vLLM's reload would swap each module's parameters for meta ones, so that it can repack them.
    These need no repacking, and some share their memory."""
    for module in model.modules():
        vars(module)["_skip_layerwise_reload"] = True


def score_prompts() -> None:
    """The log-probabilities of a prompt do not go through the sampler."""
    from vllm.v1.worker.gpu.sample import prompt_logprob

    from . import _logprobs

    prompt_logprob.compute_topk_scores = _logprobs.prompt_scores
    prompt_logprob.compute_token_logprobs = logprobs_at


def leave_new_blocks_as_they_are() -> None:
    """vLLM clears a hybrid model's blocks, which may have held states, with a kernel that takes
    seconds in Triton's interpreter. samebits reads only what it has written."""
    from vllm.v1.worker.utils import KVBlockZeroer

    KVBlockZeroer.zero_block_ids = lambda self, blocks: None


@functools.cache
def define_missing_cpu_operator() -> torch.library.Library:
    """vLLM's CPU worker calls one compiled operator, which binds its memory to a NUMA node. Without
    it, memory goes where the kernel puts it."""
    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    return library


def interpret_tritons_library() -> None:
    """If Triton was imported before its interpreter was chosen, as a trainer in the engine's
    process does, then its own functions are still of the kind that only compiles."""
    triton = importlib.import_module("triton")
    for module in triton.language, triton.language.standard:
        for name, function in vars(module).items():
            if isinstance(function, triton.JITFunction):
                setattr(module, name, triton.jit(function.fn))
