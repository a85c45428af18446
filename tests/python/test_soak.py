"""The soak has every kernel, and can fail."""

import re
import subprocess
import sys

import pytest
import soak
import torch
from soak_cases import IS_PORTABLE, Case, Draw, collectives, on_one_rank
from support import ROOT

import samebits as sb


@pytest.mark.gpu
def test_soak_runs_every_kernel():
    """`make test-gpu` runs this with SAMEBITS_PORTABLE=1 too."""
    others = "/cuda/sm90/" if IS_PORTABLE else "/cuda/portable/attention/"
    paths = (path for path in (ROOT / "src/cuda").rglob("*.cu*") if others not in str(path))
    sources = "".join(path.read_text() for path in paths)
    kernels = set(re.findall(r"__global__ void(?: __\w+__\(.*\))?\s+(\w+)\(", sources))
    assert len(kernels) > 10
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for case in on_one_rank(Draw(0, "cuda")):
            case.run()
        sb.launch(lambda g: [c.run() for c in collectives(Draw(1, "cuda"), g)], 2, device="cuda")
        torch.cuda.synchronize()
    launched = " ".join({event.name for event in profile.events() if "samebits" in event.name})
    kernels |= {"MmaSyncProducts"} if IS_PORTABLE else {"PeerPolicy", "WgmmaProducts"}
    kernels |= set() if IS_PORTABLE else {"RowGroupPolicy", "DepthGroupPolicy", "SequencePolicy"}
    assert {name for name in kernels if f"::{name}" not in launched} == set()


def test_soak_passes_on_the_cpu():
    flags = ["--device=cpu", "--shrink=32", "--seconds=0", "--processes=2"]
    output = subprocess.check_output(
        [sys.executable, soak.__file__, *flags], text=True, timeout=600
    )
    assert "2 rounds from 2 processes; all bits repeat" in output


def test_soak_fails_if_bits_differ():
    tally = soak.Tally(
        [Case("ones", lambda: [torch.ones(9)]), Case("noise", lambda: [torch.rand(9)])]
    )
    tally.run([0, 1])
    with pytest.raises(RuntimeError, match="the bits of noise do not repeat"):
        tally.finish()
    with pytest.raises(RuntimeError, match="--seed 5: processes differ in sum"):
        soak.compare([[(1, [("sum", [7])])], [(1, [("sum", [8])]), (1, [])]], 5)
