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
from samebits.ops._exact_sums import Spans, Sums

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


def exact_step(model: Any, ids: Tensor, gradients: sb.Gradients | None) -> None:
    logprobs = sb.transformers.token_logprobs(model, ids)
    (logprobs.sum() / -logprobs.numel()).backward()
    if gradients is not None:
        gradients.finish()
    model.zero_grad()
    torch.cuda.synchronize()


def exact_steps() -> None:
    """The baseline is samebits' ordinary step."""
    ordinary = models()["ours"]
    exact = copy.deepcopy(ordinary)
    pair = {"stock": (ordinary, None), "ours": (exact, sb.Gradients(exact))}
    for shape in (8, 2048), (32, 512):
        ids = torch.randint(CONFIG.vocab_size, shape, device="cuda")
        calls = {name: [partial(exact_step, m, ids, sums)] * 2 for name, (m, sums) in pair.items()}
        notes = [f"{name} {peak_gibibytes(call):.1f} GiB" for name, (call, _) in calls.items()]
        work = "sb.Gradients against the ordinary step, {} x {}".format(*shape)
        report(work, cpu_microseconds(calls, rounds=3), "beyond the weights: " + ", ".join(notes))


def peak_gibibytes(call: Callable[[], object]) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def exact_products(tokens: int = 16384) -> None:
    """A weight's gradient alone. The baseline is samebits' one chain over all the tokens."""
    for outputs, inputs in (12288, 4096), (4096, 4096), (1024, 4096):
        gradient, x = (leaf(tokens, width, scale=0.01).detach() for width in (outputs, inputs))
        sums = Sums((outputs, inputs), -44)
        for length in 2048, 512, 128:
            edges = torch.arange(0, tokens + 1, length, device="cuda")[None]
            add = partial(sums.add_products, gradient, x, Spans(edges[:, :-1], edges[:, 1:]))
            calls = {"stock": [partial(sb.matmul, gradient.mT, x)], "ours": [add]}
            work = f"exact sums of {outputs} x {inputs}, sequences of {length}"
            report(work, gpu_microseconds(calls, rounds=5))


def optimizer() -> None:
    """The baseline is PyTorch's fused AdamW, in fp32."""
    weight = torch.randn(1 << 28, device="cuda", requires_grad=True)
    weight.grad = torch.randn_like(weight)
    pair = {"stock": torch.optim.AdamW([weight], fused=True), "ours": sb.optim.AdamW([weight])}

    def ten_steps(each: Any) -> None:
        for _ in range(10):
            each.step()
        torch.cuda.synchronize()

    calls = {name: [partial(ten_steps, each)] for name, each in pair.items()}
    report("10 steps of AdamW, 2^28 values", cpu_microseconds(calls, rounds=3))


def main() -> None:
    parts = {
        part.__name__: part
        for part in (attention, logprobs, steps, exact_products, exact_steps, optimizer)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().only
    if not torch.cuda.is_available():
        print("The trainer's benchmark needs a GPU.")
        return
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; milliseconds (speed)")
    print("| Work | Baseline | samebits |")
    for name in chosen:
        torch.manual_seed(0)
        parts[name]()


if __name__ == "__main__":
    main()
