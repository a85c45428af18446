"""Qwen3-30B-A3B's layer of experts, with its router, beside one that is built on torch._grouped_mm.

With few tokens, what counts is how fast the chosen experts' weights are read, so that is set beside
a copy. With skewed routing, a few experts get a large share of the tokens.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from timing import gpu_microseconds
from torch import Tensor

import samebits as sb

WIDTH, FEATURES, EXPERTS, CHOSEN = 2048, 768, 128, 8
EXPERT_VALUES = 3 * WIDTH * FEATURES
FEW, MANY = [1, 8, 16, 32, 64], [512, 2048, 16384]
# Calls take turns at these, so that none finds its weights in L2.
LAYERS = 4

random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


class Layer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.experts = sb.nn.Experts(
            EXPERTS, WIDTH, FEATURES, None, "cuda", torch.bfloat16, shards=8
        )
        self.router = torch.nn.Parameter(random(EXPERTS, WIDTH) * WIDTH**-0.5)

    def routed(self, x: Tensor, skew: Tensor) -> tuple[Tensor, Tensor]:
        return sb.route(sb.linear(x, self.router, skew, out_dtype=torch.float32), CHOSEN)

    def ours(self, x: Tensor, skew: Tensor) -> Tensor:
        weights, experts = self.routed(x, skew)
        return self.experts(x, experts, weights)

    def peer(self, x: Tensor, skew: Tensor) -> Tensor:
        top, experts = F.linear(x, self.router, skew).topk(CHOSEN)
        experts, order = experts.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(EXPERTS, device="cuda"), right=True).int()
        rows = x.index_select(0, order // CHOSEN)
        gate, up = torch._grouped_mm(rows, self.experts.gate_up_proj.mT, ends).chunk(2, -1)
        rows = torch._grouped_mm(F.silu(gate) * up, self.experts.down_proj.mT, ends)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device="cuda"))
        rows = rows.index_select(0, places).view(-1, CHOSEN, WIDTH)
        return torch.bmm(top.softmax(-1)[:, None], rows)[:, 0]


def copy_rate() -> float:
    """In bytes a microsecond, read and written."""
    source = random(1 << 28)
    copy = partial(torch.empty_like(source).copy_, source)
    return 2 * source.nbytes / gpu_microseconds({"copy": [copy]})["copy"]


def forward_times(layers: list[Layer], x: Tensor, skew: Tensor) -> dict[str, float]:
    with torch.no_grad():
        return gpu_microseconds(
            {n: [partial(getattr(one, n), x, skew) for one in layers] for n in ("ours", "peer")}
        )


def backward_times(layer: Layer, x: Tensor, skew: Tensor) -> dict[str, float]:
    """That of both passes, less that of a forward pass which records."""

    def step(function: Callable[..., Tensor], goes_back: bool) -> None:
        inputs = x.detach().requires_grad_(), *layer.parameters()
        result = function(inputs[0], skew)
        if goes_back:
            torch.autograd.grad(result, inputs, x)

    times = gpu_microseconds(
        {
            f"{name} {goes_back}": [partial(step, getattr(layer, name), goes_back)]
            for name in ("ours", "peer")
            for goes_back in (False, True)
        }
    )
    backward = {n: times[f"{n} True"] - times[f"{n} False"] for n in ("ours", "peer")}
    return backward | {"recording": times["ours False"]}


def main() -> None:
    torch.manual_seed(0)
    layers, rate = [Layer() for _ in range(LAYERS)], copy_rate()
    print(f"{torch.cuda.get_device_name()}: a copy moves {rate / 1e6:.2f} TB/s")
    for routing, skew in ("even", 0 * random(EXPERTS)), ("skewed", random(EXPERTS)):
        for tokens in FEW + MANY:
            x = random(tokens, WIDTH)
            counts = [one.routed(x, skew)[1].flatten().bincount() for one in layers]
            times, flops = forward_times(layers, x, skew), 2 * tokens * CHOSEN * EXPERT_VALUES
            read = sum(int(c.count_nonzero()) for c in counts) / LAYERS * 2 * EXPERT_VALUES
            print(
                f"{routing:7}{tokens:6} tokens, at most {int(counts[0].max()):5} on an expert:"
                f"{times['ours']:8.1f} us, {read / times['ours'] / rate:.2f} of a copy,"
                f"{flops / times['ours'] / 1e6:4.0f} TFLOP/s, {times['peer'] / times['ours']:.2f}"
                " times the peer"
            )
        times = backward_times(layers[0], x, skew)
        print(
            f"{routing:7}backward: {2 * flops / times['ours'] / 1e6:.0f} TFLOP/s, "
            f"{times['peer'] / times['ours']:.2f} times the peer; its forward pass: "
            f"{flops / times['recording'] / 1e6:.0f} TFLOP/s"
        )


if __name__ == "__main__":
    main()
