"""A model shaped like Llama-3-8B, with seeded weights, beside stock transformers with SDPA."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from timing import cpu_microseconds, gpu_microseconds
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import samebits as sb

CONFIG = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    rms_norm_eps=1e-5,
    rope_parameters={"rope_type": "default", "rope_theta": 5e5},
)
PREFILL = 4096
CONTEXTS = 128, 2048
ROOM = 64  # for the tokens that the replays add


def tokens(batch: int, length: int) -> Tensor:
    return torch.randint(CONFIG.vocab_size, (batch, length), device="cuda")


def prefill(model: Any, ids: Tensor) -> None:
    model(ids, logits_to_keep=1)
    torch.cuda.synchronize()


def decode_step(model: Any, batch: int, context: int) -> Callable[[], object]:
    cache = StaticCache(CONFIG, context + ROOM)
    for chunk in tokens(batch, context).split(512, 1):
        model(chunk, None, None, cache, logits_to_keep=1)
    mask = torch.ones(batch, context + ROOM, dtype=torch.bool, device="cuda")
    positions = torch.full((batch, 1), context, device="cuda")
    return partial(model, tokens(batch, 1), mask, positions, cache)


def report(work: str, microseconds: dict[str, float]) -> None:
    stock = microseconds.pop("stock")
    ours = (f"{time / 1000:.2f} ({stock / time:.2f})" for time in microseconds.values())
    print(f"| {work} | {stock / 1000:.2f} | {' | '.join(ours)} |")


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        stock = AutoModelForCausalLM.from_config(
            CONFIG, dtype=torch.bfloat16, attn_implementation="sdpa"
        ).eval()
    models = {"stock": stock}
    for shards in 1, 8:
        same_weights = {id(parameter): parameter for parameter in stock.parameters()}
        twin = copy.deepcopy(stock, same_weights)
        models[f"shards={shards}"] = sb.transformers.convert(twin, shards=shards)

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; milliseconds (speed)")
    print(f"| Work | {' | '.join(models)} |")
    ids = tokens(1, PREFILL)
    calls = {name: [partial(prefill, model, ids)] * 2 for name, model in models.items()}
    report(f"prefill of {PREFILL} tokens", cpu_microseconds(calls, rounds=5))
    for batch in 1, 32:
        for context in CONTEXTS:
            steps = {name: [decode_step(model, batch, context)] for name, model in models.items()}
            report(f"decode, batch {batch}, {context} tokens in", gpu_microseconds(steps))
            del steps


if __name__ == "__main__":
    main()
