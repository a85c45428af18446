"""`vllm serve` with a real model, through the example and the OpenAI client."""

import re
import runpy

import pytest
import torch
from support import MODEL, ROOT
from transformers import AutoModelForCausalLM, AutoTokenizer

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


def test_server_has_the_trainers_bits_before_and_after_an_update(trainer, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with EXAMPLE["serve"](MODEL, 3) as client:
        check_rules(client, trainer)
        EXAMPLE["run"](client, MODEL)
    printed = capsys.readouterr().out
    assert len(re.findall(r"([1-9]\d+) of \1 log-probabilities", printed)) == 2
    before, after = re.findall(r"alone: +(.+)", printed)
    assert before != after

    # The same text comes from `generate`, and so from any number of ranks.
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": EXAMPLE["QUESTIONS"][0]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    settings = {"temperature": EXAMPLE["TEMPERATURE"], "top_p": 0.95, "top_k": 0}
    tokens = trainer.generate(**prompt, seeds=[0], max_new_tokens=16, **settings)[0]
    assert repr(tokenizer.decode(tokens[prompt["input_ids"].shape[1] :])) == before
