"""vLLM in processes of its own."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
from engine_support import LONGEST, SHARDS

# Imports would be much of each test's time. Where there is a GPU they may start CUDA, which does
# not survive a fork.
_context = multiprocessing.get_context("spawn" if torch.cuda.device_count() else "forkserver")
_context.set_forkserver_preload(["torch._dynamo", "transformers.trainer", "peft", "datasets"])


def _start(settings):
    os.environ.update(settings)


def in_new_process(device, function, *arguments, shards=SHARDS, **environment):
    """vLLM settles its device and its plug-ins once in a process."""
    settings = environment | ({} if shards is None else {"SAMEBITS_SHARDS": str(shards)})
    if device == "cpu":
        settings["CUDA_VISIBLE_DEVICES"] = ""
    with ProcessPoolExecutor(1, _context, _start, (settings,)) as pool:
        return pool.submit(function, *arguments).result(timeout=900)


@contextlib.contextmanager
def engine(folder, device, **options):
    """Its cache has room for two of the longest sequences, and it cuts long prompts into chunks."""
    from vllm import LLM

    usual = {
        "skip_tokenizer_init": True,
        "disable_log_stats": False,
        "max_model_len": LONGEST[device],
        "max_num_seqs": 32,
        "max_num_batched_tokens": LONGEST[device] // 3,
        "block_size": 16,
        "num_gpu_blocks_override": 2 * LONGEST[device] // 16,
        "kv_cache_memory_bytes": 1 << 26,
        "gpu_memory_utilization": 0.05,
    }
    llm = LLM(str(folder), **usual | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def counters(llm):
    return {m.name.removeprefix("vllm:"): getattr(m, "value", None) for m in llm.get_metrics()}


def serve(llm, requests):
    """For each request: its tokens, and {token: (log-probability, rank)} for each new and each
    given token."""
    from vllm import SamplingParams

    def plain(rows):
        return rows and [{t: (x.logprob, x.rank) for t, x in row.items()} for row in rows if row]

    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    settings = [SamplingParams(detokenize=False, **own) for _, own in requests]
    return [
        (list(o.outputs[0].token_ids), plain(o.outputs[0].logprobs), plain(o.prompt_logprobs))
        for o in llm.generate(prompts, settings, use_tqdm=False)
    ]
