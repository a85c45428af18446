"""Tokens a second in vLLM: on samebits in bf16 and FP8, by default, and in its invariant mode.

The model has random weights, and the shape of Qwen3-8B, of 12 layers of Qwen3-30B-A3B or of
Qwen3.5-9B. Each engine has the GPU to itself in turn, with vLLM's default settings but for the
prefix cache. It needs `pip install '.[vllm]'`.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from serving import MODELS, WORK, save_config, speed

ENGINES = {
    "samebits": {"SAMEBITS_SHARDS": "8"},
    "samebits-fp8": {"SAMEBITS_SHARDS": "8"},
    "default": {},
    "invariant": {"VLLM_BATCH_INVARIANT": "1"},
}
QUANTIZATION = {"samebits-fp8": "fp8"}
REFUSED = {"experts": ["samebits-fp8"], "hybrid": ["samebits-fp8", "invariant"]}
CACHE = "KV cache, tokens"


def start(folder: str, quantization: str | None = None) -> Any:
    from vllm import LLM

    return LLM(
        folder,
        load_format="dummy",
        quantization=quantization,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
    )


def generate(llm: Any, prompts: list[list[int]], new_tokens: int, top_p: float) -> float:
    from vllm import SamplingParams

    settings = SamplingParams(
        max_tokens=new_tokens, top_p=top_p, logprobs=0, ignore_eos=True, detokenize=False
    )
    answers = llm.generate([{"prompt_token_ids": p} for p in prompts], settings, use_tqdm=False)
    return float(answers[0].outputs[0].cumulative_logprob)


def measure(engine: str, folder: str) -> tuple[str, dict[str, float]]:
    os.environ.pop("SAMEBITS_SHARDS", None)
    os.environ.update(ENGINES[engine], VLLM_NO_USAGE_STATS="1")
    import torch

    llm = start(folder, QUANTIZATION.get(engine))
    cache = llm.llm_engine.vllm_config.cache_config
    room = cache.num_gpu_blocks * cache.block_size
    figures = {name: speed(partial(generate, llm), work) for name, work in WORK.items()}
    llm.llm_engine.engine_core.shutdown()
    return torch.cuda.get_device_name(), figures | {CACHE: room}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="dense")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="by default, all that apply")
    flags, results = parser.parse_args(), {}
    engines = flags.engines or [e for e in ENGINES if e not in REFUSED.get(flags.model, ())]
    with tempfile.TemporaryDirectory() as folder:
        save_config(folder, flags.model)
        for engine in engines:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                card, results[engine] = process.submit(measure, engine, folder).result()
            print(engine, results[engine], flush=True)
    print(f"\n{card:30}" + "".join(f"{engine:>20}" for engine in engines))
    for name in [*WORK, CACHE]:
        row = f"{name:30}"
        for figures in results.values():
            ratio = (
                f"({figures[name] / results['default'][name]:.3f})" if "default" in results else ""
            )
            row += f"{figures[name]:>12,.0f} {ratio:7}"
        print(row)
    if {"samebits", "samebits-fp8"} <= results.keys():
        print("\nsamebits-fp8 over samebits")
        for name, plain in results["samebits"].items():
            print(f"{name:30}{results['samebits-fp8'][name] / plain:12.3f}")


if __name__ == "__main__":
    main()
