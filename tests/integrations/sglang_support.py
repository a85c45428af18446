"""SGLang in processes of its own. It takes and gives what `vllm_support.py` does."""

import asyncio
import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from engine_support import LONGEST, SHARDS, assert_are_the_trainers, random_requests

# Imports would be nearly all of each test's time, three times over. Where there is a GPU they start
# CUDA, which does not survive a fork.
FORKS = not torch.cuda.device_count()
_context = multiprocessing.get_context("forkserver" if FORKS else "spawn")
_context.set_forkserver_preload(
    [f"sglang.srt.{name}" for name in ("entrypoints.engine", "model_executor.model_runner")]
)
_NAMES = {"seed": "sampling_seed", "max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}


def _run(shards, function, *arguments):
    os.environ["SAMEBITS_SHARDS"] = str(shards)
    return function(*arguments)


def in_new_process(device, function, *arguments, shards=SHARDS):
    """SGLang settles its device as it is imported, and its settings once in a process."""
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    with (
        mock.patch.dict(os.environ, hidden, SAMEBITS_SHARDS=str(shards)),
        ProcessPoolExecutor(1, _context) as pool,
    ):
        return pool.submit(_run, shards, function, *arguments).result(timeout=900)


@contextlib.contextmanager
def engine(folder, device, **options):
    """Its cache has room for two of the longest sequences, and it cuts long prompts into chunks."""
    import sglang

    usual = {
        "skip_tokenizer_init": not os.path.exists(f"{folder}/tokenizer.json"),
        "context_length": LONGEST[device] + 16,
        "grammar_backend": "none",
        "max_running_requests": 16,
        "max_mamba_cache_size": 64,
        "mem_fraction_static": 0.97,  # of a GPU that other tests share
        "chunked_prefill_size": LONGEST[device] // 48 * 16,
        "max_total_tokens": 2 * LONGEST[device],
        "cuda_graph_bs_decode": [1, 4, 16],
    }
    multiprocessing.set_start_method("fork" if FORKS else "spawn", force=True)
    with mock.patch.object(multiprocessing, "set_start_method"):
        started = sglang.Engine(model_path=str(folder), **usual | options)
    try:
        yield started
    finally:
        started.shutdown()


def requests_for(device, count):
    """SGLang has no list of allowed tokens, so these favour them."""
    for prompt, settings in random_requests(count, device):
        if allowed := settings.pop("allowed_token_ids", None):
            settings["logit_bias"] = dict.fromkeys(allowed, 30.0)
        if "min_tokens" in settings:
            settings["stop_token_ids"] = [*settings["stop_token_ids"], 1]  # the tokenizer's end
        yield prompt, settings


def arguments_of(prompt, settings):
    own = {_NAMES.get(name, name): value for name, value in settings.items()}
    top, of_prompt = own.pop("logprobs"), own.pop("prompt_logprobs", None)
    named = own.pop("logprob_token_ids", None)
    if "logit_bias" in own:
        own["logit_bias"] = {str(token): bias for token, bias in own["logit_bias"].items()}
    return {
        "input_ids": prompt,
        "sampling_params": own
        | {"top_k": own["top_k"] or -1, "ignore_eos": "stop_token_ids" not in own},
        "return_logprob": (top, of_prompt, named) != (None, None, None),
        "logprob_start_len": -1 if of_prompt is None else 0,
        "top_logprobs_num": max(top or 0, of_prompt or 0),
        "token_ids_logprob": named,
    }


def answer_of(response, settings):
    def rows(side, count):
        info = response["meta_info"]
        given = info.get(f"{side}_token_logprobs", [])
        tops, named = (
            info.get(f"{side}_{kind}_logprobs") or [()] * len(given)
            for kind in ("top", "token_ids")
        )
        return [
            {token: (logprob, None) for logprob, token, _ in (one, *top[: count or 0], *others)}
            for one, top, others in zip(given, tops, named, strict=True)
            if one[0] is not None
        ]

    of_prompt = rows("input", settings.get("prompt_logprobs"))
    return response["output_ids"], rows("output", settings["logprobs"]), of_prompt


def serve(started, requests, meanwhile=None):
    """The answers, and SGLang's notes on each. `meanwhile` is awaited once a request has ended."""

    async def ask():
        calls = (started.async_generate(**arguments_of(*request)) for request in requests)
        tasks = list(map(asyncio.ensure_future, calls))
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if meanwhile is not None:
            await meanwhile(started.tokenizer_manager)
        return await asyncio.gather(*tasks)

    responses = started.loop.run_until_complete(ask())
    answers = [answer_of(one, own) for one, (_, own) in zip(responses, requests, strict=True)]
    return answers, [one["meta_info"] for one in responses]


def serve_once(folder, device, requests, options):
    with engine(folder, device, **options) as started:
        return serve(started, requests)


def assert_equal(trainer, requests, answers):
    assert_are_the_trainers([trainer], requests, answers, has_ranks=False)
