"""Attention beside PyTorch's cuDNN back end, on a GPU."""

from functools import partial

import torch
import torch.nn.functional as F
from timing import gpu_microseconds
from torch.nn.attention import SDPBackend, sdpa_kernel

import samebits as sb

PAGE = 16
# batch, queries, keys, heads, heads of keys, head size
SHAPES = [
    (4, 4096, 4096, 32, 8, 128),
    (1, 16384, 16384, 32, 8, 128),
    (16, 512, 512, 32, 8, 128),
    (4, 4096, 4096, 32, 8, 64),
    (32, 1, 4096, 32, 8, 128),
    (1, 1, 8192, 32, 8, 128),
    (8, 1, 2048, 32, 8, 128),
    (1, 1, 512, 32, 8, 128),
]


def cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def measure(batch: int, queries: int, keys: int, heads: int, kv_heads: int, dim: int) -> str:
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    q = random(batch, heads, queries, dim)
    # Enough of them that none is still in L2 when its turn comes again, as in a model's layers.
    count = min(max(4, (256 << 20) // (4 * batch * kv_heads * keys * dim)), 64)
    caches = [random(2, batch, kv_heads, keys, dim).unbind() for _ in range(count)]
    pages = [[x.view(-1, PAGE, kv_heads, dim) for x in cache] for cache in caches]
    table = torch.randperm(batch * keys // PAGE, device="cuda").int().view(batch, -1)
    ours, theirs = sb.attention(q, *caches[0]).float(), cudnn(q, *caches[0]).float()
    if not (ours - theirs).norm() < 1e-2 * theirs.norm():
        raise RuntimeError("the results disagree")
    times = gpu_microseconds(
        {
            "cudnn": [partial(cudnn, q, *cache) for cache in caches],
            "ours": [partial(sb.attention, q, *cache) for cache in caches],
            "paged": [partial(sb.attention, q, *cache, block_table=table) for cache in pages],
        }
    )
    ratios = (
        f"{times[name]:.1f} ({times['cudnn'] / times[name]:.2f})" for name in ("ours", "paged")
    )
    shape = f"{batch} x {queries} x {keys} | {heads}/{kv_heads} of {dim}"
    return f"| {shape} | {times['cudnn']:.1f} | {' | '.join(ratios)} |"


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; microseconds (speed)")
    print(f"| Batch x queries x keys | Heads | cuDNN | samebits | with pages of {PAGE} |")
    for shape in SHAPES:
        print(measure(*shape))


if __name__ == "__main__":
    main()
