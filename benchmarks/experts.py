"""Qwen3-30B-A3B's layer of experts, with its router, beside one that is built on torch._grouped_mm.

With few tokens, what counts is how fast the chosen experts' weights are read, so that is set beside
a copy. With skewed routing, a few experts get a large share of the tokens.
"""

import itertools
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from timing import copy_rate, gpu_microseconds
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


def operations(x: Tensor) -> int:
    return 2 * len(x) * CHOSEN * EXPERT_VALUES


def forward_report(layers: list[Layer], x: Tensor, skew: Tensor, rate: float) -> str:
    counts = [one.routed(x, skew)[1].flatten().bincount() for one in layers]
    read = sum(int(c.count_nonzero()) for c in counts) / LAYERS * 2 * EXPERT_VALUES
    ours, peer = forward_times(layers, x, skew).values()
    return (
        f"{len(x):6} tokens, at most {int(counts[0].max()):5} on an expert:{ours:8.1f} us, "
        f"{read / ours / rate:.2f} of a copy,{operations(x) / ours / 1e6:4.0f} TFLOP/s, "
        f"{peer / ours:.2f} times the peer"
    )


def backward_report(layer: Layer, x: Tensor, skew: Tensor) -> str:
    ours, peer, recording = backward_times(layer, x, skew).values()
    return (
        f"backward: {ours:.0f} us, {2 * operations(x) / ours / 1e6:.0f} TFLOP/s, {peer / ours:.2f} "
        f"times the peer; its forward pass: {operations(x) / recording / 1e6:.0f} TFLOP/s"
    )


def main() -> None:
    torch.manual_seed(0)
    layers, rate = [Layer() for _ in range(LAYERS)], copy_rate()
    print(f"{torch.cuda.get_device_name()}: a copy moves {rate / 1e6:.2f} TB/s")
    routings = {"even": 0 * random(EXPERTS), "skewed": random(EXPERTS)}
    # The few come first, since the clock is slow for a while after the many.
    for sizes, (routing, skew) in itertools.product([FEW, MANY], routings.items()):
        for tokens in sizes:
            print(f"{routing:7}{forward_report(layers, random(tokens, WIDTH), skew, rate)}")
    for routing, skew in routings.items():
        print(f"{routing:7}{backward_report(layers[0], random(MANY[-1], WIDTH), skew)}")


if __name__ == "__main__":
    main()
