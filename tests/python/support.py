import functools
import json
import os
import subprocess
from pathlib import Path

import bridge
import reference
import torch
from hypothesis import strategies as st

ROOT = Path(__file__).parents[2]
COMMAND = bridge.BUILD / "bin" / "samebits"
HALVES = [torch.bfloat16, torch.float16]
FLOATS = [*HALVES, torch.float32]
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def samebits(*arguments, env=None, **options):
    return subprocess.run(
        [COMMAND, *map(str, arguments)],
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        env=os.environ | (env or {}),
        text=True,
        timeout=300,
        check=False,
    )


def run_json(*arguments):
    result = samebits("run", "--json", *arguments)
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
    return "no GPU" not in samebits("info").stdout and torch.cuda.is_available()


def assert_bits(actual, expected):
    """`expected` comes from the reference. A NaN of `actual` has to be the one NaN."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    got = actual.cpu().contiguous().view(INTEGERS[actual.element_size()])
    wrong = (got != reference.bits(expected)).nonzero()
    assert len(wrong) == 0, f"{len(wrong)} values differ, the first at {wrong[0].tolist()}"


KINDS = st.sampled_from(["ordinary", "ordinary", "wide", "tiny", "huge", "special", "patterns"])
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
