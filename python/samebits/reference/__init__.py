"""The arithmetic of samebits as an executable specification: slow, small and exact.

Every kernel is tested against these functions, bit for bit. They take and return CPU tensors, call
none of samebits' kernels, and need NumPy. `chain` reproduces outputs recorded from a Hopper GPU's
tensor cores.
"""

import bisect
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = [
    "add_rms_norm",
    "addmm",
    "attention",
    "attention_weight",
    "bits",
    "chain",
    "dequantize",
    "dequantize_mxfp8",
    "exp",
    "fma",
    "fp8_linear",
    "from_e8m0",
    "gumbel",
    "linear",
    "log",
    "log_softmax",
    "quantize",
    "random_words",
    "relu2",
    "rms_norm",
    "rope",
    "row_mean",
    "row_sum",
    "sample",
    "silu_mul",
    "softmax",
    "to_e4m3",
    "tree",
]

E4M3 = torch.float8_e4m3fn
_E4M3_MAX = 448.0
MIN_EXPONENT = {torch.bfloat16: -126, torch.float16: -14, E4M3: -6, torch.float32: -126}
# The rows and columns that share a scale; None is all of them.
_SCALE_TILE = {
    "tensor": (None, None),
    "token": (1, None),
    "group": (1, 128),
    "block": (128, 128),
    "mxfp8": (1, 32),
}


def bits(t: Tensor) -> Tensor:
    """Bit patterns, with NaN as the one pattern that samebits computes: all ones but the sign.

    For this module's results only. On a kernel's result it would hide a wrong NaN.
    """
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32}[t.element_size()]
    return t.contiguous().view(integer).masked_fill(t.float().isnan(), torch.iinfo(integer).max)


def tree(parts: Sequence[Tensor]) -> Tensor:
    """Adds neighbours level by level, rounding each sum to the dtype; an odd last part moves up."""
    while len(parts) > 1:
        pairs = [parts[i] + parts[i + 1] for i in range(0, len(parts) - 1, 2)]
        parts = [*pairs, *parts[2 * len(pairs) :]]
    return parts[0]


def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """fp32 a * b + c with one rounding (float64 rounded to odd, then to fp32)."""
    p, c = a.double() * b.double(), c.double()
    s = p + c
    lost = (p - (s - (s - p))) + (c - (s - p))
    nudge = s.isfinite() & (lost != 0) & (s.view(torch.int64) % 2 == 0)
    return torch.where(nudge, torch.nextafter(s, lost * torch.inf), s).float()


def _exponent(v: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    exponent: np.ndarray = np.maximum(np.frexp(v)[1] - 1, MIN_EXPONENT[dtype])
    return exponent


@np.errstate(all="ignore")
def chain(x: Tensor, w: Tensor, start: Tensor | None = None) -> Tensor:
    """start + x[M, K] @ w[N, K].T in fp32, as a Hopper tensor core walks K."""
    total = torch.zeros(len(x), len(w)) if start is None else start
    if x.dtype == torch.float32:
        for k in range(x.shape[1]):
            total = fma(x[:, k, None], w[:, k], total)
        return total + 0.0
    step, aligned_bits, kept_bits = (32, 13, 13) if x.dtype == E4M3 else (16, 25, 23)
    floor = -133
    xs, ws, acc = x.double().numpy(), w.double().numpy(), total.double().numpy()
    for k in range(0, x.shape[1], step):
        a, b = xs[:, None, k : k + step], ws[None, :, k : k + step]
        products = a * b
        # A product's exponent is the sum of its factors', not normalised. Zeros have no say.
        top = np.where(products == 0, floor, _exponent(a, x.dtype) + _exponent(b, x.dtype)).max(-1)
        top = np.maximum(top, np.where(acc == 0, floor, _exponent(acc, torch.float32)))
        unit = np.ldexp(1.0, top - aligned_bits)
        acc = (np.trunc(products / unit[..., None]).sum(-1) + np.trunc(acc / unit)) * unit
        unit = np.ldexp(1.0, _exponent(acc, torch.float32) - kept_bits)
        acc = np.trunc(acc / unit) * unit + 0.0  # toward zero, and a zero is always +0
        acc = np.where(np.abs(acc) >= 2.0**128, acc * np.inf, acc)
    return torch.from_numpy(acc).float()


def _slices(x: Tensor, w: Tensor, shards: int, unit: int = 1) -> list[slice]:
    k = x.shape[1]
    if k != w.shape[1] or shards < 1 or (shards > 1 and k % (shards * unit)):
        raise ValueError(f"K = {k} and {w.shape[1]} do not make {shards} shards in units of {unit}")
    return [slice(s * k // shards, (s + 1) * k // shards) for s in range(shards)]


def _join(partials: list[Tensor], bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if bias is not None:
        partials[0] = partials[0] + bias.float()
    return tree([p.to(dtype) for p in partials])


def _spread(scale: Tensor, tile: Sequence[int], shape: Sequence[int]) -> Tensor:
    return scale.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)[: shape[0], : shape[1]]


def linear(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    shards: int = 1,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """A chain for each of `shards` equal slices of K, joined by the tree; bias joins the first."""
    partials = [chain(x[:, k], w[:, k]) for k in _slices(x, w, shards)]
    return _join(partials, bias, out_dtype or x.dtype)


def fp8_linear(
    x: Tensor,
    x_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    shards: int = 1,
    out_dtype: torch.dtype = torch.bfloat16,
    grouped: bool = False,
) -> Tensor:
    """Chains of 128 summed in fp32. Scales are 2-D, as `quantize` returns them, in any pairing.

    `grouped` says that either is a "group" or "block" scale: each chain is then scaled as it joins.
    """
    groups, partials = -(-x.shape[1] // 128), []
    sx, sw = (
        (s if len(s) in (1, len(t)) else s.repeat_interleave(128, 0)[: len(t)])
        for s, t in ((x_scale, x), (w_scale, w))
    )
    for shard in _slices(x, w, shards, 128 if grouped else 1):
        total = torch.zeros(len(x), len(w))
        for k in range(shard.start, shard.stop, 128):
            end = min(k + 128, shard.stop)
            part = chain(x[:, k:end], w[:, k:end])
            if grouped:
                a, b = (s.expand(-1, groups)[:, k // 128] for s in (sx, sw))
                total = fma(part, a[:, None] * b, total)
            else:
                total = total + part
        partials.append(total if grouped else total * (sx * sw.T))
    return _join(partials, bias, out_dtype)


def addmm(c: Tensor, x: Tensor, w: Tensor, beta: float = 1.0, alpha: float = 1.0) -> Tensor:
    """beta = 0 puts zeros in the place of c."""
    addend = c.float() * torch.tensor([beta]) if beta else torch.zeros(1)
    return fma(torch.tensor([alpha]).float(), chain(x, w), addend).to(x.dtype)


def _constant(value: str) -> Tensor:
    return torch.tensor([float.fromhex(value)])


def _polynomial(x: Tensor, coefficients: str) -> Tensor:
    """Horner's rule, from the highest power down."""
    total, *rest = map(_constant, coefficients.split())
    for coefficient in rest:
        total = fma(total, x, coefficient)
    return total


_LN2_HIGH, _LN2_LOW = _constant("0x1.62e43p-1"), _constant("-0x1.05c61p-29")
_EXP = "0x1.6a4e9p-10 0x1.12397ep-7 0x1.5558aep-5 0x1.555492p-3 0x1.fffffcp-2 1 1"
_LOG = """-0x1.383ebcp-4 0x1.087e6p-3 -0x1.0f4f0ep-3 0x1.226b2ap-3 -0x1.542402p-3 0x1.99a428p-3
-0x1.000438p-2 0x1.55555p-2 -0x1.fffff8p-2"""


def exp(x: Tensor) -> Tensor:
    """2^n * exp(r) in fp32, where n is the integer nearest to x / ln 2. Scaling rounds once."""
    x, rounder = x.float().clamp(-104, 89), _constant("0x1.8p23")
    n = fma(x, _constant("0x1.715476p0"), rounder) - rounder
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    scaled = np.ldexp(_polynomial(r, _EXP).double().numpy(), n.nan_to_num().int().numpy())
    return torch.from_numpy(scaled).float()


def log(x: Tensor) -> Tensor:
    """n * ln 2 + log(1 + f) in fp32, where 1 + f is within a factor of sqrt(2) of 1."""
    x = x.float()
    mantissa, n = torch.frexp(x)
    low = mantissa < _constant("0x1.6a09e6p-1")
    f, n = torch.where(low, 2 * mantissa, mantissa) - 1, n.float() - low.float()
    y = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, fma(f * f, _polynomial(f, _LOG), f)))
    return torch.where((x > 0) & x.isfinite(), y, x.log())  # the others are infinite or NaN


def row_sum(x: Tensor) -> Tensor:
    """The tree over the last dimension, in fp32. A zero is +0, so zero padding is harmless."""
    x = F.pad(x.float(), (0, int(x.shape[-1] == 0)))
    while x.shape[-1] > 1:
        x = F.pad(x, (0, x.shape[-1] % 2))
        x = x[..., 0::2] + x[..., 1::2]
    return x + 0.0


def row_mean(x: Tensor) -> Tensor:
    return row_sum(x) / torch.tensor([float(x.shape[-1])])


def softmax(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Over the last dimension, from its exact maximum, with no running rescale."""
    e = exp(x.float() - x.float().amax(-1, keepdim=True))
    return (e * row_sum(e).reciprocal()).to(dtype or x.dtype)


def log_softmax(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    shifted = x.float() - x.float().amax(-1, keepdim=True)
    return (shifted - log(row_sum(exp(shifted)))).to(dtype or x.dtype)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Rounds before the weight, as transformers does."""
    root = (row_mean(x.float() * x.float()) + torch.tensor([eps])).double().sqrt().float()
    y = (x.float() * root.reciprocal()).to(x.dtype)
    return y if weight is None else (y.float() * weight.float()).to(x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None = None, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total


def relu2(x: Tensor) -> Tensor:
    return x.float().relu().square().to(x.dtype)


def silu_mul(x: Tensor) -> Tensor:
    """x is [gate | up]. Rounds before `up`, as transformers does."""
    gate, up = x.float().tensor_split(2, -1)
    return ((gate / (1 + exp(-gate))).to(x.dtype).float() * up).to(x.dtype)


_EXP2 = "0x1.c2a222p+16 0x1.f00c54p+11 0x1.62f5fap+6 1"
_SINE = "-0x1.2d93p-8 0x1.465e92p-4 -0x1.4abbbap-1 0x1.921fb6p0"
_COSINE = "0x1.d9f7bap-11 -0x1.55c664p-6 0x1.03c1dep-2 -0x1.3bd3ccp0 1"


def attention_weight(score: Tensor, top: Tensor, rate: Tensor) -> Tensor:
    """2 ** (128 * rate * (score - top)) by a cubic: 1 at the top, and 0 from 2 ** -127 down."""
    biased = fma(score - top, rate, torch.tensor([127 / 128]))
    biased = biased.where(biased > 0, 0)  # a NaN too
    whole = (biased * 128).round()
    p = _polynomial(biased - whole / 128, _EXP2)
    return (p.view(torch.int32) + ((whole.int() - 127) << 23)).view(torch.float32)


def attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """Of queries q[M, D] that each see all of k[N, D] and v[N, D], and nothing else.

    An online softmax over tiles of 128 keys starts afresh every 512, and those segments are merged
    in order. A result that is not finite is NaN, and a zero is +0.
    """
    if len(k) == 0:
        return torch.zeros_like(q)
    scale = 1 / math.sqrt(q.shape[1]) if scale is None else scale
    rate = torch.tensor([scale * float.fromhex("0x1.71547652b82fep-7")])  # log2(e) / 128
    nothing = torch.full((len(q), 1), -torch.inf)
    total_top, totals = nothing, torch.zeros(len(q), q.shape[1] + 1)  # the weights' sum is last
    for segment in range(0, len(k), 512):
        top, sums, values = nothing, torch.zeros(len(q), 8), torch.zeros(q.shape)
        for tile in range(segment, min(segment + 512, len(k)), 128):
            scores = chain(q, k[tile : tile + 128])
            before, top = top, torch.maximum(top, scores.amax(1, keepdim=True))
            rescale, weights = (attention_weight(s, top, rate) for s in (before, scores))
            sums = sums * rescale
            for eight in F.pad(weights, (0, -weights.shape[1] % 8)).split(8, 1):
                sums = sums + eight
            values = chain(weights.to(v.dtype), v[tile : tile + 128].T, values * rescale)
        before, total_top = total_top, torch.maximum(total_top, top)
        of_totals, of_segment = (attention_weight(t, total_top, rate) for t in (before, top))
        totals = fma(torch.cat([values, row_sum(sums)], 1), of_segment, totals * of_totals)
    values = totals[:, :-1]
    return fma(values, totals[:, -1:].reciprocal(), values * 0.0 + 0.0).to(q.dtype)


def rope(x: Tensor, positions: Tensor, frequencies: Tensor, factor: float = 1.0) -> Tensor:
    """Turns the halves of x[..., heads, dim] by positions[...] * frequencies[dim / 2] radians."""
    per_position = frequencies.double() * float.fromhex("0x1.45f306dc9c883p-1")  # 2 / pi
    quarters = positions.double()[..., None, None] * per_position
    quadrant = quarters.round().long()
    rest = (quarters - quadrant).float()
    sine, cosine = _polynomial(rest * rest, _SINE) * rest, _polynomial(rest * rest, _COSINE)
    odd = quadrant % 2 == 1
    signed = torch.where(quadrant % 4 < 2, factor, -factor)
    cosine, sine = (-sine).where(odd, cosine) * signed, cosine.where(odd, sine) * signed
    a, b = x.float().tensor_split(2, -1)
    return torch.cat([fma(a, cosine, -(b * sine)), fma(b, cosine, a * sine)], -1).to(x.dtype)


def random_words(seed: int, position: int, count: int) -> np.ndarray:
    """32 bits for each of `count` tokens, from Philox4x32-10. The key is the seed, and tokens
    4 * i to 4 * i + 3 are the result for the counter (i, 0, position)."""
    low, half = np.uint64(2**32 - 1), np.uint64(32)
    key = np.array(divmod(seed % 2**64, 2**32)[::-1], np.uint64)
    words = np.zeros((4, -(-count // 4)), np.uint64)
    words[0] = np.arange(words.shape[1])
    words[3], words[2] = divmod(position % 2**64, 2**32)
    for _ in range(10):
        a, b = words[0] * np.uint64(0xD2511F53), words[2] * np.uint64(0xCD9E8D57)
        mixed = b >> half ^ words[1] ^ key[0], a >> half ^ words[3] ^ key[1]
        words = np.stack([mixed[0], b & low, mixed[1], a & low])
        key = key + np.array([0x9E3779B9, 0xBB67AE85], np.uint64) & low
    return words.T.reshape(-1)[:count].astype(np.int64)


def gumbel(words: np.ndarray) -> Tensor:
    """-log(-log(1 - u)), where u is (word + 1/2) / 2^32 and stays below 1."""
    u = fma(torch.from_numpy(words).float(), _constant("0x1p-32"), _constant("0x1p-33"))
    u = u.minimum(_constant("0x1.fffffep-1"))
    return -log(torch.where(u < 2**-10, fma(0.5 * u, u, u), -log(1 - u)))


def sample(
    logits: Tensor,
    seed: int,
    position: int,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> tuple[int, Tensor]:
    """A token of logits[vocabulary], and its log-probability."""
    divisor, share, ratio = torch.tensor([temperature, top_p, min_p], dtype=torch.float32)
    logits = logits.float()
    tempered = logits / divisor if divisor > 0 else logits
    logprobs, shifted = log_softmax(tempered), tempered - tempered.max()
    keys = logits.masked_fill(logits.isnan(), -torch.inf)
    if divisor > 0 and not logprobs.isnan().any():
        floor = log(ratio[None]) if ratio >= 2**-126 else -torch.inf
        kept = logits[shifted >= floor].sort(descending=True).values[: max(top_k, 0) or None]
        if share < 1:
            masses = exp(shifted)
            enough = share * row_sum(masses * (logits >= kept[-1]))

            def is_needless(i: int) -> bool:
                return bool(row_sum(masses * (logits > kept[i])) >= enough)

            kept = kept[: bisect.bisect_left(range(len(kept)), True, lo=1, key=is_needless)]
        keys = shifted + gumbel(random_words(seed, position, len(logits)))
        keys = keys.masked_fill(logits < kept[-1], -torch.inf)
    token = int(keys.argmax())  # the first of the largest
    return token, logprobs[token]


def to_e4m3(x: Tensor, scale: Tensor) -> Tensor:
    return (x.float() * scale.float().reciprocal()).clamp(-_E4M3_MAX, _E4M3_MAX).to(E4M3)


def from_e8m0(byte: Tensor) -> Tensor:
    return (byte.double() - 127).exp2().float().masked_fill(byte == 255, torch.nan)


def quantize(x: Tensor, scheme: str) -> tuple[Tensor, Tensor]:
    """(data, scale) of x[M, K], with one scale for each tile: fp32, or E8M0 bytes for "mxfp8"."""
    tiles = _SCALE_TILE[scheme]
    rows, columns = (tile or max(size, 1) for tile, size in zip(tiles, x.shape, strict=True))
    down, across = (
        -(-size // tile) if tile else 1 for tile, size in zip(tiles, x.shape, strict=True)
    )
    padded = torch.zeros(down * rows, across * columns)
    padded[: x.shape[0], : x.shape[1]] = x.float().abs()
    amax = padded.view(down, rows, across, columns).amax((1, 3))
    scale = amax / torch.full_like(amax, _E4M3_MAX)
    if scheme == "mxfp8":  # the next power of two
        byte = scale.double().log2().ceil().clamp(-127, 127) + 127
        stored = byte.where(scale.isfinite(), 255).to(torch.uint8)
        scale = from_e8m0(stored)
    else:
        stored = scale = scale.clamp(min=1e-8)
    return to_e4m3(x, _spread(scale, (rows, columns), x.shape)), stored


def dequantize_mxfp8(data: Tensor, scale: Tensor) -> Tensor:
    """An MXFP8 product is `linear` of its operands widened so. A finite value stays finite."""
    largest = torch.finfo(torch.bfloat16).max
    wide = data.float() * _spread(from_e8m0(scale), (1, 32), data.shape)
    return wide.clamp(-largest, largest).bfloat16()


def dequantize(data: Tensor, scale: Tensor, scheme: str, dtype: torch.dtype) -> Tensor:
    tile = [n or max(size, 1) for n, size in zip(_SCALE_TILE[scheme], data.shape, strict=True)]
    if scheme != "mxfp8":
        return (data.float() * _spread(scale, tile, data.shape)).to(dtype)
    wide = data.float() * _spread(from_e8m0(scale), tile, data.shape)
    return wide.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
