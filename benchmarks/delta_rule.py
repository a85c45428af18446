"""The gated delta rule with 32 heads of 128, beside flash-linear-attention's chunked kernel.

Both normalize q and k. Decode only moves its states, so it is set beside a copy. It needs
`pip install fla-core`.
"""

from collections.abc import Callable
from functools import partial

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from timing import copy_rate, gpu_microseconds
from torch import Tensor

import samebits as sb

HEADS, SIZE, TOKENS = 32, 128, 16384
DECODE_BATCHES = [1, 8, 64, 256]

random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")


def inputs_of(batch: int, tokens: int) -> list[Tensor]:
    vectors = [random(batch, tokens, HEADS, SIZE) for _ in "qkv"]
    decay, beta = (random(batch, tokens, HEADS) for _ in range(2))
    return [*vectors, -decay.float().abs() / 8, beta.sigmoid()]


def ours(*inputs: Tensor) -> Tensor:
    return sb.gated_delta_rule(*inputs, normalize=True, return_state=False)[0]


def peer(*inputs: Tensor) -> Tensor:
    return chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]


def both_passes(function: Callable[..., Tensor], *inputs: Tensor) -> None:
    leaves = [x.detach().requires_grad_() for x in inputs]
    torch.autograd.grad(function(*leaves), leaves, inputs[2])


def prefill_report(batch: int, wrap: Callable[..., Callable[[], object]]) -> str:
    inputs = inputs_of(batch, TOKENS // batch)
    own, theirs = gpu_microseconds({f.__name__: [wrap(f, *inputs)] for f in (ours, peer)}).values()
    return (
        f"{batch} x {TOKENS // batch:5}: {own:6.0f} us, the peer {theirs:6.0f} ({theirs / own:.2f})"
    )


def decode_report(batch: int, rate: float) -> str:
    """Calls take turns at their states, so that none finds them in L2."""
    turns = max(256 // batch, 2)
    pool = torch.randn(turns * batch, HEADS, SIZE, SIZE, device="cuda")
    step = partial(sb.gated_delta_rule, *inputs_of(batch, 1), normalize=True)
    slots = torch.randperm(len(pool), device="cuda").split(batch)
    times = gpu_microseconds(
        {
            layout: [partial(step, state=states, slots=own) for own in slots]
            for layout, states in {"V": pool, "K": pool.mT}.items()
        }
    )
    moved = 2 * pool.nbytes / turns
    return f"decode, batch {batch:3}: " + "; ".join(
        f"contiguous along {layout}, {time:6.1f} us, {moved / time / rate:.2f} of a copy"
        for layout, time in times.items()
    )


def main() -> None:
    torch.manual_seed(0)
    rate = copy_rate()
    print(f"{torch.cuda.get_device_name()}: a copy moves {rate / 1e6:.2f} TB/s")
    for batch in DECODE_BATCHES:
        print(decode_report(batch, rate))
    for name, wrap in ("forward", partial), ("both passes", partial(partial, both_passes)):
        for batch in 1, 8:
            print(f"{name:12}{prefill_report(batch, wrap)}")


if __name__ == "__main__":
    main()
