"""Tokens a second in vLLM: on samebits in bf16 and FP8, by default, and in its invariant mode.

The model has random weights, and the shape of Qwen3-8B or of 12 layers of Qwen3-30B-A3B. Each
engine has the GPU to itself in turn, with vLLM's default settings but for the prefix cache.
It needs `pip install '.[vllm]'`.
"""

import argparse
import math
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

ENGINES = {
    "samebits": {"SAMEBITS_SHARDS": "8"},
    "samebits-fp8": {"SAMEBITS_SHARDS": "8"},
    "default": {},
    "invariant": {"VLLM_BATCH_INVARIANT": "1"},
}
QUANTIZATION = {"samebits-fp8": "fp8"}
CACHE = "KV cache, tokens"
STEPS = 64
REPEATS = 3


class Work(NamedTuple):
    batch: int
    prompt: int
    is_decode: bool = True
    top_p: float = 1.0


WORK = {
    "decode, batch 1": Work(1, 256),
    "decode, batch 64": Work(64, 256),
    "prefill, 8 x 2048": Work(8, 2048, is_decode=False),
    "decode, batch 256, top-p 0.9": Work(256, 32, top_p=0.9),
    "decode, batch 1, 8192 keys": Work(1, 8192),
    "decode, batch 8, 8192 keys": Work(8, 8192),
}


MODELS: dict[str, dict[str, Any]] = {
    "dense": {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
    },
    "experts": {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 12,
        "num_key_value_heads": 4,
    },
}


def save_config(folder: str, model: str) -> None:
    from transformers import AutoConfig

    common = {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
    AutoConfig.for_model(**MODELS[model], **common, dtype="bfloat16").save_pretrained(folder)


def start(folder: str, quantization: str | None = None) -> Any:
    from vllm import LLM

    return LLM(
        folder,
        load_format="dummy",
        quantization=quantization,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
    )


def seconds(llm: Any, work: Work, new_tokens: int) -> float:
    """Each token is sampled at temperature 1, and comes with its log-probability."""
    from vllm import SamplingParams

    settings = SamplingParams(
        max_tokens=new_tokens, top_p=work.top_p, logprobs=0, ignore_eos=True, detokenize=False
    )
    prompts = [random.choices(range(10000), k=work.prompt) for _ in range(work.batch)]
    began = time.perf_counter()
    answers = llm.generate([{"prompt_token_ids": p} for p in prompts], settings, use_tqdm=False)
    elapsed = time.perf_counter() - began
    if not math.isfinite(total := answers[0].outputs[0].cumulative_logprob):
        raise RuntimeError(f"the log-probability is {total}, so this is not a model's real work")
    return elapsed


def speed(llm: Any, work: Work) -> float:
    """Decode's time is that of STEPS + 1 new tokens less that of one, which leaves out prefill."""
    seconds(llm, work, 4)
    prefill = statistics.median(seconds(llm, work, 1) for _ in range(REPEATS))
    if not work.is_decode:
        return work.batch * work.prompt / prefill
    whole = statistics.median(seconds(llm, work, STEPS + 1) for _ in range(REPEATS))
    return work.batch * STEPS / (whole - prefill)


def measure(engine: str, folder: str) -> tuple[str, dict[str, float]]:
    os.environ.pop("SAMEBITS_SHARDS", None)
    os.environ.update(ENGINES[engine], VLLM_NO_USAGE_STATS="1")
    import torch

    llm = start(folder, QUANTIZATION.get(engine))
    cache = llm.llm_engine.vllm_config.cache_config
    room = cache.num_gpu_blocks * cache.block_size
    figures = {name: speed(llm, work) for name, work in WORK.items()} | {CACHE: room}
    llm.llm_engine.engine_core.shutdown()
    return torch.cuda.get_device_name(), figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="dense")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, help="by default, all that apply")
    flags, results = parser.parse_args(), {}
    engines = flags.engines or [
        e for e in ENGINES if flags.model == "dense" or e not in QUANTIZATION
    ]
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
