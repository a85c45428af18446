"""The models and the work that the engines' benchmarks share."""

import math
import random
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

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
    "hybrid": {
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "mamba_ssm_dtype": "float32",  # as its checkpoint has it
    },
}


def save_config(folder: str, model: str) -> None:
    from transformers import AutoConfig

    common = {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
    AutoConfig.for_model(**common | MODELS[model], dtype="bfloat16").save_pretrained(folder)


#: Samples that many tokens after each prompt, at temperature 1, with a top-p and with their
#: log-probabilities. Returns one of those.
Generate = Callable[[list[list[int]], int, float], float]


def seconds(generate: Generate, work: Work, new_tokens: int) -> float:
    prompts = [random.choices(range(10000), k=work.prompt) for _ in range(work.batch)]
    began = time.perf_counter()
    if not math.isfinite(found := generate(prompts, new_tokens, work.top_p)):
        raise RuntimeError(f"the log-probability is {found}, so this is not a model's real work")
    return time.perf_counter() - began


def speed(generate: Generate, work: Work) -> float:
    """Decode's time is that of STEPS + 1 new tokens less that of one, which leaves out prefill."""
    seconds(generate, work, 4)
    prefill = statistics.median(seconds(generate, work, 1) for _ in range(REPEATS))
    if not work.is_decode:
        return work.batch * work.prompt / prefill
    whole = statistics.median(seconds(generate, work, STEPS + 1) for _ in range(REPEATS))
    return work.batch * STEPS / (whole - prefill)
