"""What `sb.trace` adds to the time of a converted model's forward pass, on a GPU or on the CPU.

The model has 8 layers of Qwen3-8B's shape on a GPU, and SmolLM2-135M's shape on the CPU.
"""

import copy
import time
from functools import partial

import torch
from timing import cpu_microseconds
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
CALLS = {"cuda": 8, "cpu": 1}


def forward(model: torch.nn.Module, tokens: torch.Tensor) -> None:
    """A traced call also finishes the digests of the one before."""
    model(tokens)
    torch.get_device_module(DEVICE).synchronize()


@torch.no_grad()
def main() -> None:
    kind, sizes, batches = SHAPES[DEVICE]
    config = AutoConfig.for_model(kind, **dict(zip(NAMES, sizes, strict=True)))
    with torch.device(DEVICE):
        model = sb.transformers.convert(
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        )
    twin = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    for shape in batches:
        tokens = torch.randint(config.vocab_size, shape, device=DEVICE)
        pair = {"plain": model, "traced": twin}
        calls = {name: [partial(forward, m, tokens)] * CALLS[DEVICE] for name, m in pair.items()}
        began = time.perf_counter()
        with sb.trace(twin):
            start = (time.perf_counter() - began) * 1000
            plain, traced = (each / 1000 for each in cpu_microseconds(calls, rounds=5).values())
        print(
            f"{DEVICE}, {shape[1]:4} tokens: {plain:7.2f} ms, traced {traced:7.2f} ms "
            f"({traced / plain:.2f}); the weights' digests take {start:.0f} ms"
        )


if __name__ == "__main__":
    main()
