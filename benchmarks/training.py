"""What a trainer runs, forward and backward, beside stock PyTorch and transformers on a GPU."""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timing import cpu_microseconds, gpu_microseconds
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, Qwen3Config

import samebits as sb

# Qwen3-8B, with 8 of its 36 layers.
CONFIG = Qwen3Config(
    vocab_size=151936,
    hidden_size=4096,
    intermediate_size=12288,
    num_hidden_layers=8,
    num_attention_heads=32,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=40960,
    use_cache=False,
)


def leaf(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape, dtype=torch.bfloat16, device="cuda") * scale).requires_grad_()


def report(work: str, microseconds: dict[str, float], note: str = "") -> None:
    stock, ours = microseconds["stock"] / 1000, microseconds["ours"] / 1000
    print(f"| {work} | {stock:.2f} | {ours:.2f} ({stock / ours:.2f}) | {note}", flush=True)


def backward(function: Callable[..., Tensor], inputs: list[Tensor], given: Tensor) -> Any:
    return torch.autograd.grad(function(*inputs), inputs, given)


def compare(work: str, pair: dict[str, Any], inputs: list[Tensor], given: Tensor) -> None:
    steps = {name: partial(backward, function, inputs, given) for name, function in pair.items()}
    found, notes = [], []
    for name, step in steps.items():
        torch.cuda.reset_peak_memory_stats()
        found.append(step())
        scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        notes.append(f"{name} {scratch / 2**30:.2f} GiB")
    for theirs, ours in zip(*found, strict=True):
        if not (ours.float() - theirs).norm() < 2e-2 * theirs.float().norm():
            raise RuntimeError(f"{work}: the gradients disagree")
    times = gpu_microseconds({name: [step] for name, step in steps.items()}, rounds=5)
    report(work, times, "beyond inputs and gradients: " + ", ".join(notes))


def attention() -> None:
    def cudnn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    for batch, tokens, size in (4, 4096, 128), (1, 16384, 128), (16, 512, 128), (4, 4096, 64):
        inputs = [leaf(batch, heads, tokens, size) for heads in (32, 8, 8)]
        work = f"attention, {batch} x {tokens}, 32/8 heads of {size}"
        compare(work, {"stock": cudnn, "ours": sb.attention}, inputs, torch.randn_like(inputs[0]))


def logprobs(rows: int = 8192) -> None:
    tokens = torch.randint(CONFIG.vocab_size, (rows,), device="cuda")

    def unfused(hidden: Tensor, weight: Tensor) -> Tensor:
        every = (F.linear(hidden, weight).float() / 0.7).log_softmax(-1)
        return every.gather(1, tokens[:, None])[:, 0]

    inputs = [
        leaf(rows, CONFIG.hidden_size),
        leaf(CONFIG.vocab_size, CONFIG.hidden_size, scale=0.02),
    ]
    pair = {"stock": unfused, "ours": partial(sb.token_logprobs, tokens=tokens, temperature=0.7)}
    work = f"token_logprobs, {rows} x {CONFIG.hidden_size} x {CONFIG.vocab_size}"
    compare(work, pair, inputs, torch.randn(rows, device="cuda"))


def models() -> dict[str, Any]:
    with torch.device("cuda"):
        stock = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).train()
    twin = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    return {"stock": stock, "ours": sb.transformers.convert(twin, shards=8)}


def step(model: Any, ids: Tensor) -> None:
    model(ids, labels=ids).loss.backward()
    model.zero_grad()
    torch.cuda.synchronize()


def steps() -> None:
    pair = models()
    for shape in (8, 512), (1, 4096), (1, 16384):
        torch.cuda.empty_cache()
        ids = torch.randint(CONFIG.vocab_size, shape, device="cuda")
        calls = {name: [partial(step, model, ids)] * 2 for name, model in pair.items()}
        report("a step of {} x {}, eager".format(*shape), cpu_microseconds(calls, rounds=3))


def main() -> None:
    parts = {part.__name__: part for part in (attention, logprobs, steps)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().only
    if not torch.cuda.is_available():
        print("The trainer's benchmark needs a GPU.")
        return
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; milliseconds (speed)")
    print("| Work | Stock | samebits |")
    for name in chosen:
        torch.manual_seed(0)
        parts[name]()


if __name__ == "__main__":
    main()
