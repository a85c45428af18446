"""`vllm serve` with a real model, through the example and the OpenAI client."""

import re
import runpy

import pytest
import torch
from support import MODEL, ROOT
from transformers import AutoModelForCausalLM, AutoTokenizer
from verify_support import saved, verify

import samebits as sb

EXAMPLE = runpy.run_path(ROOT / "examples" / "vllm_server.py")
ask, trainers_logprobs = EXAMPLE["ask"], EXAMPLE["trainers_logprobs"]


@pytest.fixture(scope="module")
def trainer():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    return sb.transformers.convert(model, shards=EXAMPLE["SHARDS"])


@torch.no_grad()
def text_of(answer, trainer):
    served = [token.logprob for token in answer.choices[0].logprobs.content]
    assert served == trainers_logprobs(trainer, answer).tolist()
    return answer.choices[0].message.content


def check_rules(client, trainer):
    grammar = {"regex": r"Rivers: [1-9]{2}"}
    assert re.fullmatch(
        grammar["regex"], text_of(ask(client, 1, structured_outputs=grammar), trainer)
    )

    free = text_of(ask(client, 0), trainer)
    word = free.split()[3]
    assert (
        text_of(ask(client, 0, stop=[word], include_stop_str_in_output=True), trainer)
        == (free[: free.index(word) + len(word)])
    )
    assert word not in text_of(ask(client, 0, bad_words=[word]), trainer).split()
    assert text_of(ask(client, 0, repetition_penalty=3.0), trainer) != free


def of_every_kind(client):
    """Requests and their responses, as JSON."""
    common = {"model": "policy", "max_tokens": 3, "return_token_ids": True}
    chat = common | {"messages": [{"role": "user", "content": "Hello!"}], "logprobs": True}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "logit_bias": {"504": 4.0}}
    text = common | {"prompt": "One, two,", "logprobs": 2}
    for path, request in (
        ("chat/completions", chat | penalties | {"seed": 1, "n": 2, "top_logprobs": 2}),
        ("completions", text | {"seed": 2, "echo": True, "temperature": 0.001}),
        ("completions", text | {"max_tokens": 0, "echo": True}),
        ("completions", text | {"prompt": [[5, 6], [7]], "prompt_logprobs": 1, "temperature": 0}),
    ):
        yield {"request": request, "response": client.post(path, body=request, cast_to=object)}


def test_server_has_the_trainers_bits_before_and_after_an_update(
    trainer, capsys, monkeypatch, tmp_path
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with EXAMPLE["serve"](MODEL, 3) as client:
        check_rules(client, trainer)
        records = saved(tmp_path / "records", list(of_every_kind(client)))
        EXAMPLE["run"](client, MODEL)
    printed = capsys.readouterr().out
    assert len(re.findall(r"([1-9]\d+) of \1 log-probabilities", printed)) == 2
    before, after = re.findall(r"alone: +(.+)", printed)
    assert before != after
    status, report = verify(records, "--model", MODEL, "--shards", EXAMPLE["SHARDS"])
    assert (status, report["completions"], report["draws"]) == (0, 6, 15)

    # The same text comes from `generate`, and so from any number of ranks.
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": EXAMPLE["QUESTIONS"][0]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    settings = {"temperature": EXAMPLE["TEMPERATURE"], "top_p": 0.95, "top_k": 0}
    tokens = trainer.generate(**prompt, seeds=[0], max_new_tokens=16, **settings)[0]
    assert repr(tokenizer.decode(tokens[prompt["input_ids"].shape[1] :])) == before
