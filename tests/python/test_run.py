"""`samebits run`, against the whole job written again on the reference."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from support import (
    ROOT,
    assert_refused,
    bell,
    command,
    digest_of,
    has_gpu,
    run_json,
    split_mix,
    values,
)

from samebits import reference

DEFAULT_DIGEST = "c00a93b8ded81e646bda814cf45862ea"
MODEL_TENSOR = "model.layers.0.mlp.down_proj.weight"
MODEL_DIGEST = "85db128cfec564d57048d8553f7bb772"


def expected(m, n, k, shards=8, dtype=torch.bfloat16, eps=1e-6, seed=0, fp8=True, weight=None):
    """The digest, and the error against float64."""
    seeds = split_mix(seed, 3)
    x = bell(seeds[0], m, k).to(dtype)
    w = (bell(seeds[1], n, k) / 2 ** (k.bit_length() // 2) if weight is None else weight).to(dtype)
    norm_weight = (1 + bell(seeds[2], n) / 8).to(dtype)
    y = reference.rms_norm(reference.linear(x, w, shards=shards), norm_weight, eps)
    parts = reference.quantize(y, "token") if fp8 else (y,)
    exact = torch.rms_norm(x.double() @ w.double().T, (n,), norm_weight.double(), eps)
    got = parts[0].double() * (parts[1] if fp8 else 1)
    return digest_of(*parts), float((got - exact).norm() / exact.norm())


def digests(report):
    return {run["digest"] for run in report["runs"]}


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("", {}),
        ("--no-all_gather", {}),
        ("--no-fp8_out", {"fp8": False}),
        ("--no-fp8-out --no-all-gather --world-size=2,4", {"fp8": False}),
        ("--no_fp8_out --no_all_gather --fp8_out", {}),
        ("--dtype fp16 --eps 0.25 --no-fp8_out", {"dtype": torch.half, "eps": 0.25, "fp8": False}),
        ("--seed 18446744073709551615 --benchmark", {"seed": 2**64 - 1}),
        ("--shards 6 --world_size 1,3,6", {"shards": 6}),
        ("--shards 16 --world_size 16 2", {"shards": 16}),
    ],
)
def test_every_world_gives_the_references_digest(device, flags, settings):
    report = run_json("--device", device, "--m=13", "--n=75", "--k=384", "--verify", *flags.split())
    digest, error = expected(13, 75, 384, **settings)
    assert digests(report) == {digest}
    assert (report["same_bits"], report["verified_rows"]) == (True, 13)
    for run in report["runs"]:
        assert run["verified"] is True
        assert run["error"] == pytest.approx(error, rel=1e-6)
        assert run["time_ms"] > 0


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 8), (3, 33, 104)])
def test_ranks_may_have_no_rows_and_unaligned_slices(device, m, n, k):
    report = run_json("--device", device, "--m", m, "--n", n, "--k", k, "--no-all_gather")
    assert digests(report) == {expected(m, n, k)[0]}


@pytest.mark.parametrize(
    ("shards", "worlds"),
    [
        (1, [1]),
        (4, [1, 2, 4]),
        (6, [1, 3, 6]),
        (12, [1, 3, 6, 12]),
        (16, [1, 2, 4, 8]),
        (24, [1, 3, 6, 12]),
    ],
)
def test_shards_alone_run_the_worlds_that_they_allow(shards, worlds):
    report = run_json("--device=cpu", "--m=3", "--n=8", "--k=96", "--shards", shards)
    assert [run["world_size"] for run in report["runs"]] == worlds
    assert digests(report) == {expected(3, 8, 96, shards)[0]}


@pytest.mark.parametrize("k", [1160, 1096, 1216])
def test_slices_that_only_some_ranks_have_aligned_give_one_digest(device, tmp_path, k):
    save_file({"w": (weight := values((200, k), torch.bfloat16))}, tmp_path / "f")
    flags = "--m 37 --shards 8 --world_size 1,2,4,8 --fp8_out --all_gather --verify --tensor w"
    report = run_json("--device", device, "--weights", tmp_path / "f", *flags.split())
    assert digests(report) == {expected(37, 200, k, weight=weight)[0]}


def test_default_job_keeps_its_digest(device):
    report = run_json("--device", device, "--verify")
    assert [run["world_size"] for run in report["runs"]] == [1, 2, 4, 8]
    assert digests(report) == {DEFAULT_DIGEST}
    assert 2 <= report["verified_rows"] < report["m"]


def test_table_has_a_line_for_each_world():
    result = command("run", "--world_size", "2,8")
    assert (result.returncode, result.stderr) == (0, "")
    lines = [line.split() for line in result.stdout.splitlines() if DEFAULT_DIGEST in line]
    assert [line[0] for line in lines] == ["2", "8"]
    assert all(0 < float(line[2]) < 0.05 and line[4] == "ms" for line in lines)
    assert ("cuda:0" in result.stdout) == has_gpu()


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_stored_weight_is_rounded_to_the_dtype(device, tmp_path, stored):
    weight = values((24, 64), stored)
    save_file({"w": weight, "other": torch.ones(3, dtype=torch.int64)}, tmp_path / "f", {"a": "b"})
    report = run_json("--device", device, "--m", 5, "--weights", tmp_path / "f", "--tensor", "w")
    assert (report["n"], report["k"]) == (24, 64)
    assert digests(report) == {expected(5, 24, 64, weight=weight)[0]}


def test_weight_that_is_not_finite_still_gives_valid_json(device, tmp_path):
    weight = values((8, 64), torch.bfloat16)
    weight[3, 5] = torch.inf
    save_file({"w": weight}, tmp_path / "f")
    report = run_json("--device", device, "--m=2", "--weights", tmp_path / "f", "--tensor=w")
    assert digests(report) == {expected(2, 8, 64, weight=weight)[0]}
    assert report["runs"][0]["error"] is None


def test_real_weight_gives_the_digest_in_the_readme(device, model_folder):
    model_file = model_folder / "model.safetensors"
    flags = ["--device", device, "--weights", model_file, "--tensor", MODEL_TENSOR]
    assert digests(run_json(*flags, "--verify")) == {MODEL_DIGEST}
    assert MODEL_DIGEST in (ROOT / "README.md").read_text()
    with safe_open(model_file, "pt") as file:
        weight = file.get_tensor(MODEL_TENSOR)
    assert digests(run_json(*flags, "--m", 9)) == {expected(9, 576, 1536, weight=weight)[0]}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--k 100", "shards=8 does not divide K=100"),
        ("--k 96 --shards 12 --world_size 4", "changes the order of the sum; use 4, 8 or 16"),
        ("--k 96 --world_size 3", "use 3, 6 or 12"),
        ("--shards 4 --world-size 8", "cannot be dealt evenly to 8 ranks"),
        ("--shards 0", "--shards"),
        ("--world_size 17", "from 1 to 16"),
        ("--world_size 1,two", '"two"'),
        ("--m 0", "--m"),
        ("--m -3", "--m"),
        ("--n 1e3", "--n"),
        ("--k 99999999999999999999", "--k"),
        ("--seed -1", "--seed"),
        ("--eps nan", "--eps"),
        ("--eps -1e-6", "--eps"),
        ("--eps 1e99", "--eps"),
        ("--dtype int8", "expected bf16 or fp16"),
        ("--device tpu", "expected cpu, cuda"),
        ("--device cuda:99", "cuda:99"),
        ("--weights f", "No such file"),
        ("--tensor w", "--weights"),
        ("--frobnicate", "--frobnicate"),
    ],
)
def test_bad_flags_are_refused(flags, words):
    assert_refused(command("run", *flags.split()), words)


@pytest.mark.parametrize("size", [10**6, 2**63 - 8])
def test_size_beyond_memory_is_refused(device, size):
    flags = ["--device", device, "--m", size, "--n", size, "--k", size]
    assert_refused(command("run", *flags), "of memory on " + device)


def test_missing_gpu_is_refused_and_the_default_is_the_cpu():
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    assert_refused(command("run", "--device", "cuda", env=hidden), "no GPU")
    assert "device   cpu" in command("run", "--m", 1, env=hidden).stdout


def test_bad_thread_count_is_refused():
    assert_refused(command("run", env={"SAMEBITS_NUM_THREADS": "many"}), "SAMEBITS_NUM_THREADS")


def test_output_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full:
        assert_refused(command("run", "--m", 1, "--json", stdout=full), "cannot write")


def test_help_version_and_info(device):
    assert "--world_size" in command("run", "--help").stdout
    assert command().stdout == command("--help").stdout
    assert command("--version").stdout == f"samebits {run_json('--m', 1)['version']}\n"
    info = command("info").stdout
    report = run_json("--device", device, "--m", 1)
    for words in (report["device_name"], report["instruction_set"], "5 device"):
        assert words in info
