"""`samebits verify`, on completions that tests/integrations/record_completions.py had the real vLLM
and SGLang serve, on an H100."""

import json
import subprocess
import sys

import pytest
from fp8_model_support import publish, wide
from support import ROOT
from verify_support import saved, verify

from samebits import _command
from samebits._command import _records

DATA = ROOT / "tests" / "data" / "completions"


def read(name):
    return [json.loads(line) for line in (DATA / f"{name}.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    wide().save_pretrained(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def check(model, tmp_path):
    """Of records, or of a file's bytes."""

    def run(given, *flags):
        path = tmp_path / "given"
        path.write_bytes(given) if isinstance(given, bytes) else saved(path, given)
        return verify(path, "--model", model, "--shards=4", "--device=cpu", *flags)

    return run


@pytest.fixture
def chats():
    """The batch's, as a client of the server would have saved them."""
    bodies = {line["custom_id"]: line["response"]["body"] for line in read("vllm-batch")}
    return [
        {"request": x["body"], "response": bodies[x["custom_id"]]} for x in read("vllm-requests")
    ]


def choice_of(record):
    return record["response"]["choices"][0]


def test_served_completions_verify(check, chats, device):
    for records, flags, completions in (
        (read("vllm-batch"), ["--requests", DATA / "vllm-requests.jsonl"], 4),
        (chats, [], 4),
        (read("sglang"), [], 3),
    ):
        status, report = check(records, "--device", device, *flags)
        assert (status, report["verified"], report["completions"]) == (0, True, completions)
        assert report["logprobs"] > report["draws"] == report["tokens"] > 6 * completions


def test_both_engines_gave_the_same(chats):
    for chat, native in zip(chats, read("sglang")[0]["response"], strict=True):
        served = [token["logprob"] for token in choice_of(chat)["logprobs"]["content"]]
        pairs = list(zip(served, choice_of(chat)["token_ids"], strict=True))
        assert pairs == [tuple(x[:2]) for x in native["meta_info"]["output_token_logprobs"]]


def where(outcome):
    status, report = outcome
    assert (status, report["verified"]) == (1, False)
    return tuple(report["difference"][name] for name in ("record", "choice", "position", "kind"))


@pytest.mark.parametrize(("has_seed", "kind"), [(True, "token"), (False, "logprob")])
def test_swapped_token_is_caught(check, chats, has_seed, kind):
    chats[1]["response"]["choices"][1]["token_ids"][4] ^= 1
    (native,) = read("sglang")
    native["response"][1]["output_ids"][4] ^= 1
    if not has_seed:
        del chats[1]["request"]["seed"], native["request"]["sampling_params"][1]["sampling_seed"]
    assert where(check(chats)) == (2, 1, 24, kind)
    assert where(check([native])) == (1, 1, 24, kind)


def test_another_seed_is_caught(check, chats):
    chats[0]["request"]["seed"] += 1
    assert where(check(chats)) == (1, 0, 3, "token")


def test_model_with_one_layer_in_fp8_is_caught(check, chats, tmp_path):
    layers = [name for name, _ in wide().named_modules() if name.endswith("_proj")]
    (folder := tmp_path / "fp8").mkdir()
    publish(wide(), folder, modules_to_not_convert=layers[:-1])
    assert where(check(chats, "--model", folder))[:3] == (1, 0, 3)


@pytest.mark.parametrize("flag", ["--shards=2", "--quant=block", "--fp32-logits", "--dtype=fp16"])
def test_other_setting_is_caught(check, chats, flag):
    assert where(check(chats, flag))[0] == 1


def test_last_bit_of_any_number_is_caught(check, chats):
    choice_of(chats[2])["logprobs"]["content"][5]["top_logprobs"][1]["logprob"] += 2**-21
    assert where(check(chats)) == (3, 0, 155, "logprob")
    (native,) = read("sglang")
    native["response"][1]["meta_info"]["input_token_logprobs"][2][0] += 2**-21
    assert where(check([native])) == (1, 1, 17, "logprob")


def test_what_was_not_tried_is_counted(check, chats):
    del chats[0]["request"]["seed"]
    chats[1]["request"]["response_format"] = {"type": "json_object"}
    chats[2]["request"]["min_tokens"] = 3
    status, report = check([*chats, {"request": {}, "response": {"error": {"code": 400}}}])
    drawn = len(choice_of(chats[2])["token_ids"]) - 3
    assert (status, report["draws"], report["failed_requests"]) == (0, drawn, 1)


def test_file_with_nothing_to_check_does_not_verify(check, chats):
    choice_of(chats[0]).update(token_ids=[], logprobs=None)
    status, report = check(chats[:1])
    assert status == 2
    assert "has no tokens or log-probabilities to check" in report["error"]


def test_form_of_the_file_changes_nothing(check, chats, monkeypatch):
    expected, lines = check(chats), [json.dumps(record) for record in chats]
    monkeypatch.setattr(_records, "_FIRST_READ", 7)
    for text in (
        "\ufeff" + "\r\n\r\n".join(["", *lines, " "]),
        "\n".join(lines),
        json.dumps(chats),
        "\ufeff" + json.dumps(chats, indent=2).replace("\n", "\r\n"),
        "".join(json.dumps(record, indent=1, ensure_ascii=False) for record in chats),
    ):
        assert check(text.encode()) == expected


def rounded(chats, digits):
    return json.loads(json.dumps(chats), parse_float=lambda x: float(f"{float(x):.{digits}g}"))


def test_numbers_count_if_they_keep_all_of_fp32(check, chats):
    assert check(rounded(chats, 9))[0] == 0
    status, report = check(rounded(chats, 5))
    assert status == 2
    assert "have been rounded" in report["error"]
    chats[0]["request"]["temperature"] = 0.8
    del chats[0]["request"]["seed"]
    assert where(check(rounded(chats, 5))) == (1, 0, 3, "logprob")


def without(record, *path):
    *parents, last = path
    inner = record
    for key in parents:
        inner = inner[key]
    del inner[last]
    return record


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: without(x, "response", "choices", 0, "token_ids"), '"return_token_ids": true'),
        (lambda x: without(x, "response", "prompt_token_ids"), "no prompt's token ids; ask"),
        (
            lambda x: without(x, "response", "choices", 0, "token_ids", 0),
            "8 log-probabilities for 7",
        ),
        (
            lambda x: without(without(x, "request", "seed"), "response", "choices", 0, "logprobs"),
            '"logprobs"',
        ),
        (lambda x: x["response"], "does not say how it was sampled"),
        (lambda x: x | {"response": json.dumps(x["response"])}, "JSON objects, and not text"),
        (lambda x: x | {"response": {"text": "Hi"}}, "expected a whole response"),
        (lambda x: x | {"request": x["request"] | {"temperature": "0.7"}}, "temperature is '0.7'"),
        (lambda x: x | {"request": x["request"] | {"prompt": [4]}}, "prompt is not the request's"),
        (
            lambda x: x | {"response": x["response"] | {"prompt_token_ids": [9999]}},
            "has token 9999",
        ),
        (
            lambda x: x | {"response": x["response"] | {"prompt_token_ids": [5] * 2000}},
            "takes 1024",
        ),
        (lambda _: read("vllm-batch")[0], "as --requests"),
    ],
)
def test_record_that_cannot_be_judged_says_what_to_ask_for(check, chats, change, words):
    status, report = check([chats[1], change(chats[0])])
    assert status == 2
    assert report["error"].startswith("record 2")
    assert words in report["error"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (b" \n", "has no completions"),
        (b"\n\ndata: {}\n", "line 3: expected a JSON object, and found 'data: {}"),
        (b"{\"request\":\n {'a': 1}}\n", "line 2: this is not JSON"),
        (b'{"request": {"a', "line 1: the record is cut short"),
        ("{}".encode("utf-16"), "is not UTF-8 text"),
        (b'{"a":' * 100_000, "nested too deeply"),
        (b'{"a": "' + b"x" * (1 << 20), "more than 1 Mi characters"),
    ],
    ids=lambda x: x[:12] if isinstance(x, str) else "",
)
def test_bad_file_is_refused_before_the_model_is_loaded(check, monkeypatch, given, words):
    monkeypatch.setattr(_records, "LIMIT", 1 << 20)
    status, report = check(given, "--model=nowhere")
    assert status == 2
    assert words in report["error"]


def test_shards_have_no_default(model):
    status, report = verify(DATA / "sglang.jsonl", "--model", model)
    assert status == 2
    assert "give the server's as --shards" in report["error"]


def test_text_from_the_file_cannot_command_the_terminal(model, chats, tmp_path, capsys):
    chats[0]["response"]["id"], chats[0]["request"]["seed"] = "\x1b[2J\n", 9
    path = saved(tmp_path / "given", chats)
    assert _command.main(["verify", str(path), f"--model={model}", "--shards=4"]) == 1
    assert capsys.readouterr().out.startswith(
        r"DIFFERENT: record 1 (\x1b[2J\n), choice 0, position 3"
    )


def test_command_reads_a_pipe_and_shows_progress(model):
    code = "import sys; from _samebits_command import main; main()"
    path = f"import sys; sys.path.append({str(ROOT / 'python')!r}); "
    command = [sys.executable, "-c", path + code, "verify", "-", "--model", model, "--shards=4"]
    ended = subprocess.run(command, input=(DATA / "sglang.jsonl").read_bytes(), capture_output=True)
    assert ended.returncode == 0
    assert ended.stdout.startswith(b"Verified completions: 3\n")
    assert b"Verified: 0 completions" in ended.stderr
