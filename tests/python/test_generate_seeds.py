"""`generate(..., seeds=...)` on a converted model."""

import copy
import pickle

import pytest
import torch
from model_support import ROWS, batch_of, converted, on_ranks, stock
from transformers import GenerationConfig

import samebits as sb

PROMPTS = [ROWS[1], ROWS[2], ROWS[1][:3]]
SETTINGS = {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "min_p": 0.01}
NEW = 6


def generated(model, prompts, seeds, **options):
    ids, mask = batch_of(prompts, "left", model.device)
    options = SETTINGS | {"max_new_tokens": NEW} | options
    return model.generate(ids, attention_mask=mask, seeds=seeds, **options)[:, -NEW:].tolist()


@torch.no_grad()
def test_tokens_are_those_that_sample_draws_from_the_trainers_logits(device):
    ids, mask = batch_of(PROMPTS, "left", device)
    options = {"max_new_tokens": NEW, "output_scores": True, "return_dict_in_generate": True}
    out = converted("llama", device).generate(
        ids, attention_mask=mask, seeds=[5, 6, -7], **SETTINGS, **options
    )
    new, scores = out.sequences[:, -NEW:].cpu(), torch.stack(out.scores, 1).cpu()
    for prompt, seed, own, own_scores in zip(PROMPTS, [5, 6, -7], new, scores, strict=True):
        logits = converted("llama")(torch.cat([prompt, own])[None]).logits[0, -NEW - 1 : -1]
        positions = len(prompt) - 1 + torch.arange(NEW)
        tokens, logprobs = sb.sample(logits, torch.full((NEW,), seed), positions, **SETTINGS)
        assert torch.equal(tokens, own)
        assert torch.equal(own_scores.gather(1, own[:, None])[:, 0], logprobs)


@pytest.mark.parametrize("more", [{}, {"repetition_penalty": 1.7}], ids=str)
def test_text_is_the_same_alone_batched_and_on_ranks(device, more):
    model = converted("qwen2")
    alone = [generated(model, [p], [seed], **more)[0] for seed, p in enumerate(PROMPTS)]
    assert alone != generated(model, PROMPTS, [7, 8, 9], **more)
    results = on_ranks(
        stock("qwen2"), 2, device, lambda g, m: generated(m, PROMPTS, [0, 1, 2], **more)
    )
    assert results == [alone, alone]


def test_repetition_penalty_is_transformers():
    model, options = converted("qwen2"), {"do_sample": False, "repetition_penalty": 5.0}
    ours = generated(model, PROMPTS[:1], [0], **options)
    assert ours == generated(model, PROMPTS[:1], None, **options)
    assert ours != generated(model, PROMPTS[:1], [0], do_sample=False)


@pytest.mark.parametrize("do_sample", [None, True, False])
def test_generation_config_samples_unless_it_says_otherwise(do_sample):
    model, config = converted("llama"), GenerationConfig(max_new_tokens=NEW, do_sample=do_sample)
    got = model.generate(PROMPTS[0][None], generation_config=config, seeds=[3])
    settings = {"max_new_tokens": NEW, "do_sample": do_sample is not False}
    assert torch.equal(got, model.generate(PROMPTS[0][None], seeds=[3], **settings))
    assert config.do_sample is do_sample


def test_seeds_work_with_generates_other_ways():
    model = converted("llama")
    expected = generated(model, PROMPTS[:1] * 2, torch.tensor([3, 4]))
    assert generated(model, PROMPTS[:1], [3], num_return_sequences=2) == expected
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert generated(other, PROMPTS[:1], [3]) == expected[:1]
    for options in {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}:
        assert generated(model, PROMPTS[:1], [3], **options) == expected[:1]
    embeddings = model.get_input_embeddings()(PROMPTS[0][None])
    new = model.generate(inputs_embeds=embeddings, seeds=[3], max_new_tokens=NEW, **SETTINGS)
    assert new.tolist() == expected[:1]
    banned = generated(model, PROMPTS[:1], [3], suppress_tokens=expected[0])
    assert not set(banned[0]) & set(expected[0])


@pytest.mark.parametrize(
    ("seeds", "options", "words"),
    [
        ([1, 2], {}, "there are 2 seeds for 1 rows"),
        (1, {}, "expected an integer for each row"),
        ([0.5], {}, "expected an integer for each row"),
        ([1], {"num_beams": 2}, "num_beams=2 does not work with seeds"),
        ([1], {"typical_p": 0.5}, "typical_p=0.5 does not work with seeds"),
    ],
)
def test_what_seeds_cannot_do_is_refused(seeds, options, words):
    with pytest.raises(RuntimeError, match=words):
        generated(converted("llama"), PROMPTS[:1], seeds, **options)
