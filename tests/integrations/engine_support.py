"""Random requests, with vLLM's names for their settings, and what a trainer says of the answers."""

import collections
import random

import torch
from model_support import VOCABULARY
from support import same

import samebits as sb

SHARDS = 4
LONGEST = {"cpu": 160, "cuda": 1000}


def random_requests(count, device, seed=0):
    """Prompts share beginnings, and repeat a few tokens, so that drafts are sometimes right."""
    draw, longest = random.Random(seed), LONGEST[device]
    few = draw.sample(range(VOCABULARY), 3)
    common = draw.choices(range(VOCABULARY), k=longest // 2)
    extras = [
        {},
        {},
        {},
        {"prompt_logprobs": 0},
        {"prompt_logprobs": 3},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.37, "presence_penalty": -0.21},
        {"allowed_token_ids": few, "frequency_penalty": 0.11},
        {"allowed_token_ids": few},
        {"logit_bias": {few[0]: 9.5, few[1]: -3.0}},
        {"logit_bias": {few[0]: 6.0}, "stop_token_ids": few[:1], "min_tokens": 3},
        {"logprob_token_ids": few, "logprobs": None},
    ]
    for index in range(count):
        prompt = common[: draw.randrange(longest // 2)]
        prompt += draw.choices(few, k=draw.randint(1, longest // 4))
        settings = {
            "seed": draw.randrange(-(2**63), 2**63),
            "max_tokens": draw.randint(3, min(longest // 4, 80)),
            "temperature": draw.choice([0.0, 0.3, 0.7, 1.0, 1.4]),
            "top_k": draw.choice([0, 0, 2, 20]),
            "top_p": draw.choice([1.0, 1.0, 0.9, 0.4]),
            "min_p": draw.choice([0.0, 0.0, 0.1]),
            "logprobs": draw.choice([0, 0, 0, 0, 1, 5, None]),
        }
        yield prompt, settings | extras[index % len(extras)]


def _processed(logits, prompt, new, settings):
    """A row of logits as the request's settings change it, after the tokens `new`."""
    logits = logits.float().clone()
    if allowed := settings.get("allowed_token_ids"):
        logits[[t for t in range(len(logits)) if t not in allowed]] = -torch.inf
    for token, bias in settings.get("logit_bias", {}).items():
        logits[token] += bias
    if len(new) < settings.get("min_tokens", 0):
        logits[settings["stop_token_ids"]] = -torch.inf
    seen, penalty = list({*prompt, *new}), torch.tensor([settings.get("repetition_penalty", 1.0)])
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    counts = torch.zeros(len(logits))
    for token, count in collections.Counter(new).items():
        counts[token] = count
    logits -= settings.get("frequency_penalty", 0.0) * counts
    return logits - settings.get("presence_penalty", 0.0) * (counts > 0)


def _scores(logits, tokens, temperature, top, named=()):
    logprobs = sb.log_softmax(logits.float() / torch.tensor([temperature or 1.0]))
    tops = logits.argsort(stable=True, descending=True)[:, : top or 0].tolist()
    return [
        {t: row[t].item() for t in (token, *(named or top))}
        for row, token, top in zip(logprobs, tokens, tops, strict=True)
    ]


def _without_ranks(rows):
    return [{token: logprob for token, (logprob, _) in row.items()} for row in rows or ()]


@torch.no_grad()
def assert_are_the_trainers(trainers, requests, answers, has_ranks=True):
    """Each token is the one that had to be drawn, and each log-probability is the trainer's."""
    for (prompt, settings), (new, of_new, of_prompt) in zip(requests, answers, strict=True):
        row = torch.tensor([prompt + new])
        logits, *others = (
            trainer(row.to(trainer.device)).logits[0, :-1].cpu() for trainer in trainers
        )
        assert all(same(logits, other) for other in others)
        given, drawn = logits[: len(prompt) - 1], logits[len(prompt) - 1 :]
        rows = torch.stack([_processed(x, prompt, new[:i], settings) for i, x in enumerate(drawn)])
        filters = {name: settings[name] for name in ("temperature", "top_k", "top_p", "min_p")}
        positions = len(prompt) - 1 + torch.arange(len(new))
        tokens, _ = sb.sample(rows, torch.full((len(new),), settings["seed"]), positions, **filters)
        assert new == tokens.tolist(), settings
        assert len(new) == settings["max_tokens"] or new[-1] in settings["stop_token_ids"]

        top, named = settings["logprobs"], settings.get("logprob_token_ids", ())
        if top is not None or named:
            expected = _scores(drawn, new, settings["temperature"], top, named)
            assert _without_ranks(of_new) == expected, settings
        if top == 0 and has_ranks:
            ranks = [int((row >= row[token]).sum()) for row, token in zip(drawn, new, strict=True)]
            assert [row[token][1] for row, token in zip(of_new, new, strict=True)] == ranks
        if "prompt_logprobs" in settings:
            expected = _scores(given, prompt[1:], 1.0, settings["prompt_logprobs"])
            assert _without_ranks(of_prompt) == expected, settings
