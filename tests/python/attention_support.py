import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import values

import samebits as sb

FORMS = [(torch.bfloat16, 128), (torch.float16, 64), (torch.bfloat16, 64), (torch.float16, 128)]
# The widest, and one for each kernel that fills its heads up with zeros.
OTHER_FORMS = [
    (torch.bfloat16, 256),
    (torch.float16, 144),
    (torch.bfloat16, 80),
    (torch.float16, 16),
]
every_form = pytest.mark.parametrize(("dtype", "dim"), FORMS, ids=str)
two_forms = pytest.mark.parametrize(("dtype", "dim"), FORMS[:2], ids=str)
every_width = pytest.mark.parametrize(("dtype", "dim"), [*FORMS[:2], *OTHER_FORMS], ids=str)


def sequence(tokens, heads=4, kv_heads=2, dim=64, dtype=torch.bfloat16, seed=0, device="cpu"):
    """q, k and v, as [heads, tokens, dim]. The scores spread as a trained model's do."""
    q, k, v = (
        values((n, tokens, dim), dtype, seed=3 * seed + i).to(device)
        for i, n in enumerate((heads, kv_heads, kv_heads))
    )
    return 2 * q, k, v


def alone(q, k, v, **options):
    return sb.attention(q[None], k[None], v[None], **options)[0]


def indices(numbers, device, dtype=torch.int32):
    return torch.tensor(numbers, dtype=dtype, device=device)


def padded(rows, slots, starts):
    """[batch, heads, slots, dim], with NaN around each row."""
    batch = rows[0].new_full((len(rows), len(rows[0]), slots, rows[0].shape[2]), torch.nan)
    for i, (row, start) in enumerate(zip(rows, starts, strict=True)):
        batch[i, :, start : start + row.shape[1]] = row
    return batch


def packed(rows):
    """[tokens, heads, dim], and where each row begins."""
    offsets = indices([0, *(row.shape[1] for row in rows)], rows[0].device).cumsum(0)
    return torch.cat(rows, 1).transpose(0, 1).contiguous(), offsets


def paged(rows, page_size, starts):
    """Shuffled pages with NaN in the unused slots, and a table with -1 for the unused pages."""
    ends = [start + row.shape[1] for start, row in zip(starts, rows, strict=True)]
    width = max(ends) // page_size + 2
    pages = padded(rows, width * page_size, starts).transpose(1, 2)
    pages = pages.reshape(-1, page_size, *pages.shape[2:])
    table = torch.randperm(len(pages), generator=torch.Generator().manual_seed(0))
    cache = pages[table.argsort()]
    table = table.view(len(rows), width)
    for entries, start, end in zip(table, starts, ends, strict=True):
        entries[: start // page_size] = entries[-(-end // page_size) :] = -1
    return cache, table.to(cache.device)


def exact(q, k, v, causal=True, scale=None, window=None, softcap=None, sinks=None, lse=False):
    """In float64, for [..., heads, tokens, dim]."""
    k, v = (x.double().repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = q.double() @ k.mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    sees, own = torch.ones_like(scores, dtype=torch.bool), k.shape[-2] - q.shape[-2]
    if causal:
        sees = sees.tril(own)
    if window is not None:
        sees = sees.triu(own - window + 1)
    scores = scores.masked_fill(~sees, -1e300)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand_as(scores[..., :1])], -1)
    result = (scores.softmax(-1)[..., : k.shape[-2]] * sees) @ v
    return (result, scores.logsumexp(-1)) if lse else result


def error(got, wanted):
    return ((got.double() - wanted.double()).norm() / wanted.double().norm()).item()


def mixed_batch(rows, most_queries, most_keys, group, page_size, form, causal, seed, **variant):
    """Packed q, paged k and v, and attention over them on whichever device they are given on."""
    dtype, dim = form
    draw = partial(torch.randint, generator=torch.Generator().manual_seed(seed))
    offsets = F.pad(draw(most_queries + 1, (rows,)).cumsum(0), (1, 0))
    end = draw(most_keys, (rows,))
    start = draw(40, (rows,)).minimum(end) * (seed % 2)
    table = draw(1024 // page_size, (rows, most_keys // page_size + 1))
    q = values((int(offsets[-1]) + seed % 3, 2 * group, dim), dtype, seed=seed)
    k, v = (values((1024 // page_size, page_size, 2, dim), dtype, seed=seed + i) for i in (1, 2))
    where = {"cu_seqlens_q": offsets, "key_start": start, "key_end": end, "block_table": table}
    if variant.pop("drops", False):
        where["keys_dropped"] = draw(3000, (rows,)) * (16 if seed % 4 == 0 else 1)

    def attention(q, k, v, sinks=None):
        options = {name: index.to(q.device) for name, index in where.items()}
        return sb.attention(q, k, v, causal=causal, sinks=sinks, **options, **variant)

    return q, k, v, attention
