"""What `sb.trace` adds to the time of a converted model's forward pass, on a GPU or on the CPU.

The model has 8 layers of Qwen3-8B's shape on a GPU, and SmolLM2-135M's shape on the CPU.
"""

import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import samebits as sb

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAMES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "cuda": ("qwen3", (4096, 12288, 8, 32, 8, 151936), [(1, 1), (1, 128), (1, 4096)]),
    "cpu": ("llama", (576, 1536, 30, 9, 3, 49152), [(1, 1), (1, 128)]),
}
CALLS = 8


def milliseconds(call: Callable[[], object]) -> float:
    torch.get_device_module(DEVICE).synchronize()
    began = time.perf_counter()
    call()
    torch.get_device_module(DEVICE).synchronize()
    return (time.perf_counter() - began) * 1000


@torch.no_grad()
def main() -> None:
    kind, sizes, batches = SHAPES[DEVICE]
    config = AutoConfig.for_model(kind, **dict(zip(NAMES, sizes, strict=True)))
    with torch.device(DEVICE):
        model = sb.transformers.convert(
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        )
    for shape in batches:
        tokens = torch.randint(config.vocab_size, shape, device=DEVICE)

        def median(tokens: torch.Tensor = tokens) -> float:
            """A traced call also finishes the digests of the one before."""
            return statistics.median(milliseconds(lambda: model(tokens)) for _ in range(CALLS))

        plain, began = median(), time.perf_counter()
        with sb.trace(model):
            start, traced = (time.perf_counter() - began) * 1000, median()
        print(
            f"{DEVICE}, {shape[1]:4} tokens: {plain:7.2f} ms, traced {traced:7.2f} ms "
            f"({traced / plain:.2f}); the weights' digests take {start:.0f} ms"
        )


if __name__ == "__main__":
    main()
