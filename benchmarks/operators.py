"""Times the host's cost of a call, the fp32 product and the row operations beside PyTorch's."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from timing import cpu_microseconds, gpu_microseconds

import samebits as sb

VOCABULARY = 151_936


def show(name: str, times: dict[str, float]) -> None:
    stock, ours = times["stock"], times["ours"]
    print(f"{name:44} {stock:10.1f} {ours:10.1f} {stock / ours:6.2f}", flush=True)


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def host_time(name: str, *inputs: torch.Tensor) -> None:
    """Few and small enough that the GPU keeps up, and its queue never fills."""
    pair = {"stock": F.linear, "ours": sb.linear}
    show(name, cpu_microseconds({k: [partial(f, *inputs)] * 500 for k, f in pair.items()}, 15))


def device_time(
    name: str, stock: Callable[..., object], ours: Callable[..., object], *inputs: torch.Tensor
) -> None:
    repeats = 2 if inputs[0].numel() > 10**7 else 50
    pair = {"stock": stock, "ours": ours}
    show(name, gpu_microseconds({k: [partial(f, *inputs)] * repeats for k, f in pair.items()}))


def main() -> None:
    if not torch.cuda.is_available():
        print("The operators' benchmark needs a GPU.")
        return
    torch.backends.cuda.matmul.allow_tf32 = False
    print(f"{torch.cuda.get_device_name():44} PyTorch us    ours us  speed")
    x, w, bias = random(16, 512), random(512, 512), random(512)
    host_time("linear, on the host", x, w)
    host_time("linear with a bias, on the host", x, w, bias)
    host_time("linear that records a gradient, on the host", x, w.requires_grad_())

    a, b = random(2, 4096, 4096, dtype=torch.float32)
    device_time("matmul fp32 4096^3", torch.matmul, sb.matmul, a, b)
    device_time("linear fp32 4096^3", F.linear, sb.linear, a, b)
    a, b = random(4096, 4100), random(4096, 4100)
    device_time("linear bf16 4096 x 4096 x 4100 (mma.sync)", F.linear, sb.linear, a, b)

    for label, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        for rows in (1, 4096):
            stock, x = partial(torch.log_softmax, dim=-1), random(rows, VOCABULARY, dtype=dtype)
            device_time(f"log_softmax {label} {rows} x {VOCABULARY}", stock, sb.log_softmax, x)
    x = random(8192, 7168)
    device_time("softmax bf16 8192 x 7168", partial(torch.softmax, dim=-1), sb.softmax, x)
    for dim in (-1, 0, None):
        sums = (partial(f, dim=dim) for f in (torch.sum, sb.sum))
        device_time(f"sum bf16 8192 x 7168, dim={dim}", *sums, x)


if __name__ == "__main__":
    main()
