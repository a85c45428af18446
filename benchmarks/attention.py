"""Attention beside PyTorch's cuDNN back end, on a GPU."""

from functools import partial

import torch
import torch.nn.functional as F
from timing import gpu_microseconds
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

import samebits as sb

PAGE, HEADS, KV_HEADS = 16, 32, 8
# batch, queries, keys, head size
PREFILL = [(4, 4096, 4096, 128), (1, 16384, 16384, 128), (16, 512, 512, 128), (4, 4096, 4096, 64)]
# The keys of each batch.
DECODE = {
    1: [128, 512, 2048, 8192, 32768],
    8: [128, 512, 2048, 32768],
    64: [128, 1024, 8192],
    256: [128, 2048],
}
MIXED_BATCHES = [8, 64, 256]


def cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def mixed_lengths(batch: int) -> torch.Tensor:
    """From 128 to about 32,768 at even ratios, in random order. Their mean is whole pages."""
    pages = torch.logspace(7, 15, batch, base=2).int() // PAGE
    pages[-1] -= pages.sum() % batch
    return PAGE * pages[torch.randperm(batch)].cuda()


def measure(
    batch: int, queries: int, keys: int, dim: int, lengths: torch.Tensor | None = None
) -> str:
    """With `lengths`, cuDNN has as many keys in all, `keys` in each sequence."""
    random = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    q = random(batch, HEADS, queries, dim)
    # Enough of them that none is still in L2 when its turn comes again, as in a model's layers.
    count = min(max(4, (256 << 20) // (4 * batch * KV_HEADS * keys * dim)), 64)
    caches = [random(2, batch, KV_HEADS, keys, dim).unbind() for _ in range(count)]
    ours, theirs = sb.attention(q, *caches[0]).float(), cudnn(q, *caches[0]).float()
    if not (ours - theirs).norm() < 1e-2 * theirs.norm():
        raise RuntimeError("the results disagree")
    pages = [[x.view(-1, PAGE, KV_HEADS, dim) for x in cache] for cache in caches]
    order = torch.randperm(batch * keys // PAGE, device="cuda").int()
    if lengths is None:
        table = order.view(batch, -1)
        unpaged = [partial(sb.attention, q, *cache) for cache in caches]
    else:
        table = pad_sequence(list(order.split((lengths // PAGE).tolist())), batch_first=True)
        packed = partial(sb.attention, q, cu_seqlens_k=F.pad(lengths.cumsum(0), (1, 0)))
        unpaged = [partial(packed, *(x.flatten(0, 1) for x in cache)) for cache in pages]
    paged = partial(sb.attention, q, block_table=table, key_end=lengths)
    times = gpu_microseconds(
        {
            "cudnn": [partial(cudnn, q, *cache) for cache in caches],
            "ours": unpaged,
            "paged": [partial(paged, *cache) for cache in pages],
        }
    )
    ratios = (
        f"{times[name]:.1f} ({times['cudnn'] / times[name]:.2f})" for name in ("ours", "paged")
    )
    shape = f"{batch} x {queries} x {keys if lengths is None else 'mixed'} | {dim}"
    return f"| {shape} | {times['cudnn']:.1f} | {' | '.join(ratios)} |"


def main() -> None:
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; microseconds (speed)")
    print(f"| Batch x queries x keys | Head size | cuDNN | samebits | with pages of {PAGE} |")
    for shape in PREFILL:
        print(measure(*shape))
    for batch, all_keys in DECODE.items():
        for keys in all_keys:
            print(measure(batch, 1, keys, 128))
    for batch in MIXED_BATCHES:
        lengths = mixed_lengths(batch)
        print(measure(batch, 1, int(lengths.sum()) // batch, 128, lengths))


if __name__ == "__main__":
    main()
