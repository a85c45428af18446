"""Files that `samebits run --weights` must refuse in a few lines, or read despite their looks."""

import json
import os
import resource
import struct

import pytest
from support import assert_refused, command, run_json

ENTRY = {"dtype": "BF16", "shape": [2, 8], "data_offsets": [0, 32]}
DATA = bytes(range(32))
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 269060552\n"


def contents(header, data=DATA):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def with_entry(**fields):
    return contents({"w": ENTRY | fields})


GOOD = with_entry()
BAD = {
    "empty": (b"", "it is empty"),
    "cut in the length": (GOOD[:5], "cut short"),
    "cut in the header": (GOOD[:20], "cut short"),
    "cut in the data": (GOOD[:-1], "cut short"),
    "cut after the tensor": (
        contents({"w": ENTRY, "z": ENTRY | {"data_offsets": [32, 64]}}),
        "cut",
    ),
    "lfs pointer": (LFS, "Git LFS pointer"),
    "lfs pointer from windows": (b"\xef\xbb\xbf" + LFS.replace(b"\n", b"\r\n"), "Git LFS pointer"),
    "web page": (b"<!DOCTYPE html><html></html>", "not a safetensors file"),
    "header over the limit": (struct.pack("<Q", 100_000_001) + b"{}", "100 MB"),
    "header of 2^64 - 1": (b"\xff" * 8 + b"{}", "100 MB"),
    "nested arrays": (contents(b"[" * 200_000 + b"]" * 200_000), "nested too deeply"),
    "nested metadata": (contents(b'{"__metadata__":' + b'{"a":' * 200_000), "nested too deeply"),
    "nested shape": (contents(b'{"w":{"shape":' + b"[" * 200_000), "nested too deeply"),
    "not json": (contents(b"{nope}"), "not valid JSON"),
    "not utf-8": (contents(b'{"\xff":1}'), "not valid JSON"),
    "no header": (contents(b""), "not valid JSON"),
    "not an object": (contents([1]), "not a JSON object"),
    "no tensors": (contents({}), "no tensors"),
    "same name twice": (contents(b'{"w":{},"w":{}}'), "two tensors named"),
    "entry is a number": (contents({"w": 1}), "malformed"),
    "entry is empty": (contents({"w": {}}), "malformed"),
    "dtype is a number": (with_entry(dtype=1), "malformed"),
    "negative size": (with_entry(shape=[-2, -8]), "malformed"),
    "fractional size": (with_entry(shape=[2.5, 8]), "malformed"),
    "three offsets": (with_entry(data_offsets=[0, 32, 32]), "malformed"),
    "offsets past the end": (with_entry(data_offsets=[2**64 - 33, 2**64 - 1]), "out of range"),
    "offsets backwards": (with_entry(data_offsets=[32, 0]), "out of range"),
    "shape too large": (with_entry(shape=[4, 8]), "does not match"),
    "shape that wraps": (with_entry(shape=[2**62 + 2, 8]), "does not match"),
    "integer dtype": (with_entry(dtype="I16"), 'dtype "I16"; expected BF16, F16 or F32'),
    "fp8 dtype": (with_entry(dtype="F8_E4M3", shape=[4, 8]), "expected BF16, F16 or F32"),
    "vector": (with_entry(shape=[16]), "a weight is a matrix"),
    "no rows": (with_entry(shape=[0, 8], data_offsets=[0, 0]), "not empty"),
}


def flags(path, tensor="w"):
    return ["--device", "cpu", "--m", 2, "--world_size", 1, "--weights", path, "--tensor", tensor]


def written(directory, data, name="weights.safetensors"):
    (directory / name).write_bytes(data)
    return directory / name


@pytest.mark.parametrize("case", BAD)
def test_bad_file_is_refused(tmp_path, case):
    data, words = BAD[case]
    assert_refused(command("run", *flags(written(tmp_path, data))), words)


def test_path_that_is_no_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert_refused(command("run", *flags(tmp_path / "absent")), "absent", "No such file")
    assert_refused(command("run", *flags(tmp_path)), "directory has no .safetensors")
    assert_refused(command("run", *flags(tmp_path / "pipe")), "not a regular file")


def test_sizes_that_contradict_the_tensor_are_refused(tmp_path):
    assert_refused(command("run", *flags(written(tmp_path, GOOD)), "--k", 16), "N=2 and K=8")


@pytest.mark.parametrize(
    "wanted", ["layers.1.mlp.down_proj", "model.layers.1.mlp.donw_proj.weight"]
)
def test_unknown_tensor_gets_near_names(tmp_path, wanted):
    names = [f"model.layers.{i}.mlp.{p}_proj.weight" for i in range(12) for p in ("up", "down")]
    result = command(
        "run", *flags(written(tmp_path, contents(dict.fromkeys(names, ENTRY))), wanted)
    )
    assert_refused(result, 'the nearest names are "model.layers.1.mlp.down_proj.weight"')


def test_names_stay_text(tmp_path):
    name = 'w\x1b[2J\n"{}\u202e'
    path = written(tmp_path, contents({name: ENTRY}), os.fsdecode(b"a\x1b]0;\n\xff"))
    assert run_json(*flags(path, name))["tensor"] == name
    refusal = command("run", *flags(path))
    assert_refused(refusal, "w\\x1b[2J\\x0a")
    for text in (refusal.stderr, command("run", *flags(path, name)).stdout):
        assert "\\x1b" in text
        assert not {"\x1b", "\u202e"} & set(text)


def test_padding_alignment_and_new_fields_change_nothing(tmp_path):
    digests = set()
    for spaces in range(3):
        header = json.dumps({"__metadata__": {"shape": "x"}, "w": ENTRY | {"new": [{}]}})
        path = written(tmp_path, contents((header + " " * spaces).encode()))
        digests.add(run_json(*flags(path))["runs"][0]["digest"])
    assert digests == {run_json(*flags(written(tmp_path, GOOD)))["runs"][0]["digest"]}


INDEX = {"metadata": {"total_size": 64}, "weight_map": {"v": "1.safetensors", "w": "2.safetensors"}}


def sharded(folder, index=INDEX):
    written(folder, contents({"v": ENTRY | {"shape": [16]}}, DATA[::-1]), "1.safetensors")
    written(folder, GOOD, "2.safetensors")
    text = index if isinstance(index, bytes) else json.dumps(index).encode()
    return written(folder, text, "model.safetensors.index.json")


def test_folder_and_index_give_the_digest_of_the_file(tmp_path):
    def digest(path):
        return run_json(*flags(path))["runs"][0]["digest"]

    index = sharded(
        tmp_path, b"\xef\xbb\xbf" + json.dumps(INDEX, indent=2).replace("\n", "\r\n").encode()
    )
    wanted = digest(tmp_path / "2.safetensors")
    assert {digest(index), digest(tmp_path), digest(f"{tmp_path}/")} == {wanted}
    index.unlink()
    assert digest(tmp_path) == wanted
    written(tmp_path, GOOD, "3.safetensors")
    assert_refused(command("run", *flags(tmp_path)), "both", "name one of them")
    written(tmp_path, GOOD, "model.safetensors")
    assert digest(tmp_path) == wanted


def test_tensors_are_listed_when_none_is_named(tmp_path):
    sharded(tmp_path)
    assert run_json("--weights", tmp_path)["tensors"] == [
        {"name": "v", "dtype": "BF16", "shape": [16]},
        {"name": "w", "dtype": "BF16", "shape": [2, 8]},
    ]
    result = command("run", "--weights", written(tmp_path, contents({"w\x1b[2J": ENTRY})))
    assert result.returncode == 0
    assert result.stdout.splitlines()[0].split() == ["w\\x1b[2J", "BF16", "[2,", "8]"]


@pytest.mark.parametrize(
    ("index", "words"),
    [
        (b"", "not valid JSON"),
        (LFS, "Git LFS pointer"),
        (b"[" * 200_000, "nested too deeply"),
        ({"hidden_size": 8}, 'no "weight_map"'),
        ({"weight_map": {"w": 2}}, 'no "weight_map"'),
        ({"weight_map": {}}, "no tensors"),
        ({"weight_map": {"w": "3.safetensors"}}, "No such file"),
        ({"weight_map": {"w": "1.safetensors"}}, "though the index says so"),
        ({"weight_map": {"w": "../2.safetensors"}}, "outside its folder"),
        ({"weight_map": {"x": "2.safetensors"}}, 'the nearest names are "x"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_index_is_refused(tmp_path, index, words):
    assert_refused(command("run", *flags(sharded(tmp_path, index))), words)


def test_file_is_mapped_and_not_read(tmp_path):
    size = 1 << 36
    rest = {"dtype": "U8", "shape": [size], "data_offsets": [32, 32 + size]}
    path = written(tmp_path, contents({"w": ENTRY, "rest": rest}))
    os.truncate(path, path.stat().st_size + size)  # a hole, which takes no room

    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    assert command("run", *flags(path), preexec_fn=limit_memory).returncode == 0
