import functools
import json
import os
import subprocess
from pathlib import Path

import bridge
import numpy as np
import torch
import xxhash
from hypothesis import strategies as st

from samebits import reference

ROOT = Path(__file__).parents[2]
COMMAND = bridge.BUILD / "bin" / "samebits"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32]
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def command(*arguments, env=None, **options):
    return subprocess.run(
        [COMMAND, *map(str, arguments)],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        env=os.environ | (env or {}),
        text=True,
        timeout=300,
        check=False,
    )


def run_json(*arguments):
    result = command("run", "--json", *arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def assert_refused(result, *words):
    """A refusal is one to three lines that name the cause, and is not a crash."""
    assert result.returncode in (1, 2), result
    assert not result.stdout
    assert 1 <= len(result.stderr.splitlines()) <= 3
    for word in words:
        assert word in result.stderr


@functools.cache
def has_gpu():
    return bridge.gpu_count() > 0 and torch.cuda.is_available()


def assert_bits(actual, expected):
    """`expected` comes from the reference. A NaN of `actual` has to be the one NaN."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    got = actual.cpu().contiguous().view(INTEGERS[actual.element_size()])
    wrong = (got != reference.bits(expected)).nonzero()
    assert len(wrong) == 0, f"{len(wrong)} values differ, the first at {wrong[0].tolist()}"


KINDS = st.sampled_from(["ordinary", "ordinary", "wide", "tiny", "huge", "special", "patterns"])
WIDTHS = st.one_of(st.integers(0, 300), st.sampled_from([576, 1024, 2049, 7168, 40000]))
SEEDS = st.integers(0, 2**32 - 1)


def values(shape, dtype, kind="ordinary", seed=0):
    generator = torch.Generator().manual_seed(seed)

    def between(low, high):
        return torch.randint(low, high + 1, shape, generator=generator)

    if kind == "patterns":
        return between(-(2**31), 2**31 - 1).to(INTEGERS[dtype.itemsize]).view(dtype)
    x = torch.randn(shape, generator=generator, dtype=torch.float64)
    least = reference.MIN_EXPONENT[dtype]
    edge = least if seed % 2 else least // 2  # where values leave the range, or their products do
    exponents = {
        "wide": (least - 8, -least - 2),
        "tiny": (edge - 8, edge + 14),
        "huge": (-edge - 6, -edge - 1),
    }
    if kind in exponents:
        x *= 2.0 ** between(*exponents[kind]).double()
    if kind == "special":
        draw = between(0, 999)
        for below, value in [(200, 0.0), (100, -0.0), (6, torch.inf), (4, -torch.inf)]:
            x[draw < below] = value
        x[draw < 2] = -torch.nan
    return x.to(dtype)


def split_mix(seed, count):
    z = np.uint64(seed) + np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def bell(seed, *shape):
    quarters = split_mix(seed, np.prod(shape)).view(np.uint16).reshape(*shape, 4)
    return torch.from_numpy((quarters.sum(-1).astype(np.float64) - 2 * 0xFFFF) / 2**15)


def digest_of(*parts):
    """Of the reference's results, as the command computes it."""
    return xxhash.xxh3_128(b"".join(reference.bits(p).numpy().tobytes() for p in parts)).hexdigest()


def to(device, *tensors):
    return [None if t is None else t.to(device) for t in tensors]


def same(a, b):
    """Whether two of samebits' results have the same bits."""
    integer = INTEGERS[a.element_size()]
    return (a.shape, a.dtype) == (b.shape, b.dtype) and torch.equal(
        a.cpu().view(integer), b.cpu().view(integer)
    )


def gradients_of(function, inputs, upstream):
    """Those of the inputs, given that of the result, or a list of those of the results."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    results = function(*inputs)
    if isinstance(results, torch.Tensor):
        results, upstream = [results], [upstream]
    given = [g.to(y.device, y.dtype) for g, y in zip(upstream, results, strict=True)]
    return torch.autograd.grad(results, inputs, given)


def layouts(x):
    """The same values at an odd offset, with padded rows, with gaps, and transposed."""
    flat = x.new_full((x.numel() + 1,), torch.nan)
    yield flat[1:].view(x.shape).copy_(x)
    for width, step in ((x.shape[-1] + 3, 1), (3 * x.shape[-1], 1), (2 * x.shape[-1], 2)):
        wide = x.new_full((*x.shape[:-1], width), torch.nan)
        yield wide[..., ::step][..., -x.shape[-1] :].copy_(x)
    yield x.mT.contiguous().mT
