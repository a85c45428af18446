"""`python -m sglang.launch_server` with a real model, through the example."""

import runpy

import pytest
import requests
import torch
from sglang_support import engine, in_new_process
from support import MODEL, ROOT
from transformers import AutoModelForCausalLM, AutoTokenizer
from verify_support import saved, verify

import samebits as sb

EXAMPLE = runpy.run_path(ROOT / "examples" / "sglang_server.py")
SHARDS, ask, exchange = (EXAMPLE[name] for name in ("SHARDS", "ask", "exchange"))
SETTINGS = {"temperature": 0.7, "top_p": 0.95, "max_new_tokens": 16}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The prompt, an update's folder, and what `generate` gives before and after the update."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    sb.transformers.convert(model, shards=SHARDS).requires_grad_(False)
    chat = [{"role": "user", "content": EXAMPLE["QUESTIONS"][0]}]
    prompt = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(
        chat, add_generation_prompt=True, return_dict=False
    )
    expected = []
    for factor in 1, -1:
        model.model.layers[20].mlp.down_proj.weight *= factor
        text = model.generate(torch.tensor([prompt]), seeds=[0], top_k=0, **SETTINGS)
        logprobs = sb.transformers.token_logprobs(model, text, temperature=0.7)
        expected.append((text[0, len(prompt) :].tolist(), logprobs[0, len(prompt) - 1 :].tolist()))
    assert expected[0][0] != expected[1][0]
    model.save_pretrained(folder := tmp_path_factory.mktemp("update"))
    return prompt, str(folder), expected


def of_every_kind(address, prompt):
    settings = {"temperature": 0.9, "repetition_penalty": 1.2, "presence_penalty": 0.5, "n": 2}
    text = {"model": "any", "prompt": "One, two,", "max_tokens": 3, "return_token_ids": True}
    native = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [7]}
    few = {"max_new_tokens": 3, "sampling_seed": 5}
    return [
        ask(address, 1, max_tokens=3, top_logprobs=2, logit_bias={"504": 4.0}, **settings),
        ask(address, 1, max_tokens=3, regex="Nile"),
        exchange(f"{address}/v1/completions", text | {"seed": 1, "logprobs": 2, "echo": True}),
        exchange(f"{address}/v1/completions", text | {"temperature": 0, "logprobs": 0}),
        *(
            exchange(f"{address}/generate", native | own)
            for own in (
                {"input_ids": [prompt, prompt[:9]], "sampling_params": few | settings},
                {"text": "One, two,", "sampling_params": few, "logprob_start_len": 0},
                {
                    "input_ids": prompt,
                    "sampling_params": {"max_new_tokens": 0},
                    "logprob_start_len": 30,
                },
            )
        ),
    ]


def test_three_ranks_give_generates_text_before_and_after_an_update(models, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    prompt, update, expected = models
    with EXAMPLE["serve"](MODEL, 3) as address:
        assert EXAMPLE["run"](address, MODEL) == (0, 1)
        records = of_every_kind(address, prompt)
        choices = [ask(address, 0)["response"]["choices"][0]]
        requests.post(f"{address}/update_weights_from_disk", json={"model_path": update})
        choices.append(ask(address, 0)["response"]["choices"][0])
    assert expected == [
        (own["response_token_ids"], [token["logprob"] for token in own["logprobs"]["content"]])
        for own in choices
    ]
    status, report = verify(saved(tmp_path / "all", records), "--model", MODEL, "--shards", SHARDS)
    assert (status, report["completions"]) == (0, 11)
    assert report["draws"] == 27


def on_one_rank(folder, prompt, update):
    settings, answers = SETTINGS | {"sampling_seed": 0}, []
    with engine(folder, "cpu") as started:
        for _ in range(2):
            answers.append(started.generate(None, settings, prompt, return_logprob=True))
            started.update_weights_from_disk(update)
    return [
        (own["output_ids"], [entry[0] for entry in own["meta_info"]["output_token_logprobs"]])
        for own in answers
    ]


def test_one_rank_gives_the_same(models):
    prompt, update, expected = models
    assert in_new_process("cpu", on_one_rank, MODEL, prompt, update, shards=SHARDS) == expected
