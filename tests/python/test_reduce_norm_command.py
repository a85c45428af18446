"""`samebits reduce-norm`, against the pipeline written again on the reference."""

import json

import pytest
import torch
from support import assert_refused, bell, command, digest_of, split_mix

from samebits import reference

STAGES = ["reduce_scatter", "rmsnorm", "quant", "all_gather", "total", "fused"]
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def expected(m, n, world, dtype, fp8, eps=1e-6, seed=0):
    """The digest, and the error against float64."""
    first, *seeds = split_mix(seed, 1 + world)
    weight, xs = (1 + bell(first, n) / 8).to(dtype), [bell(s, m, n).to(dtype) for s in seeds]
    padded = torch.cat([reference.tree(xs), torch.zeros(-m % world, n, dtype=dtype)])
    data, scales = reference.rms_norm(padded, weight, eps), torch.empty(0)
    got = data.double()
    if fp8:
        shards = [reference.quantize(rows, "tensor") for rows in data.chunk(world)]
        data, scales = torch.cat([d for d, _ in shards]), torch.cat([s.view(1) for _, s in shards])
        got = torch.cat([d.double() * s for d, s in shards])
    exact = torch.rms_norm(sum(x.double() for x in xs), (n,), weight.double(), eps)
    return digest_of(data[:m], scales), float((got[:m] - exact).norm() / exact.norm())


def report_of(*flags):
    result = command("reduce-norm", "--json", *flags)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("m", "n", "world", "dtype", "fp8", "gather"),
    [
        (16, 7168, 8, "fp16", True, True),
        (13, 256, 4, "bf16", True, False),
        (13, 75, 3, "fp32", True, True),
        (2, 64, 5, "fp32", False, True),
        (9, 8, 1, "bf16", True, True),
        (8, 512, 2, "fp16", False, False),
    ],
)
def test_report_has_the_references_bits_and_every_stage(device, m, n, world, dtype, fp8, gather):
    flags = f"--device={device} --m={m} --n={n} --world_size={world} --dtype={dtype} --verify"
    report = report_of(*flags.split(), *["--fp8_out"] * fp8, *["--all_gather"] * gather)
    digest, error = expected(m, n, world, DTYPES[dtype], fp8)
    assert (report["digest"], report["verified"], report["same_bits"]) == (digest, True, True)
    assert report["error"] == pytest.approx(error, rel=1e-3)
    settings = "M", "N", "M_shard", "world_size", "dtype", "fp8_out", "all_gather"
    assert [report[name] for name in settings] == [m, n, -(-m // world), world, dtype, fp8, gather]
    for stage in STAGES:
        figures = report[f"{stage}_time_ms"], report[f"{stage}_bandwidth_gb_s"]
        is_on = {"quant": fp8, "all_gather": gather}.get(stage, True)
        assert min(figures) > 0 if is_on else figures == (None, None)


def test_aliases_and_the_output_file(tmp_path):
    flags = "--num_rows 6 --num_cols 16 --num_ranks 2 --datatype bf16 --validate --eps 0.5 --seed 7"
    timing = "--benchmark --warmup 0 --iters 3 --heap_size 1024 --device cpu"
    result = command(
        "reduce-norm", *flags.split(), *timing.split(), "--output_file", tmp_path / "r"
    )
    report = json.loads((tmp_path / "r").read_text())
    assert report["digest"] == expected(6, 16, 2, torch.bfloat16, False, eps=0.5, seed=7)[0]
    assert (result.returncode, report["timed_passes"], report["verified"]) == (0, 3, True)
    assert report["digest"] in result.stdout
    assert "the mean of 3 passes" in result.stdout


@pytest.mark.gpu
def test_the_defaults_verify():
    report = report_of("--fp8_out", "--all_gather", "--verify")
    settings = [report[name] for name in ("M", "N", "world_size", "dtype", "eps", "verified")]
    assert settings == [8192, 7168, 8, "fp16", 1e-6, True]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--m 0", "--m"),
        ("--num_ranks 17", "from 1 to 16"),
        ("--dtype int8", "fp16, bf16 or fp32"),
        ("--iters 0", "--iters"),
        ("--m 4 --n 8 --heap_size 5", "too small"),
        ("--m 9223372036854775807 --n 9223372036854775807", "of memory"),
        ("--m 4 --n 8 --output_file /nowhere/report.json", "cannot write"),
    ],
)
def test_refusals(flags, words):
    assert_refused(command("reduce-norm", "--device=cpu", *flags.split()), words)


def test_a_run_that_fails_leaves_the_output_file_as_it_was(tmp_path):
    (tmp_path / "earlier").write_text("kept")
    for name in "earlier", "new":
        flags = "--m=4", "--n=8", "--heap_size=5", "--output_file", tmp_path / name
        assert_refused(command("reduce-norm", *flags), "too small")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("earlier", "kept")]
