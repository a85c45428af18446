"""Reads the completions in a saved request and its response, as vLLM and SGLang give them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ._completions import SGLANG, SGLANG_CHAT, VLLM, Claim, Completion, number

Fields = Mapping[str, Any]

_PAIR = 'expected {"request": ..., "response": ...}'
_SGLANG_NAMES = {"sampling_seed": "seed", "min_new_tokens": "min_tokens"}
_AS_ID = "token_id:"


def _ids(tokens: Any, name: str, way_out: str) -> list[int]:
    if not isinstance(tokens, list):
        raise ValueError(f"the response has no {name}; ask the server for them with {way_out}")
    return [number(token, f"one of the {name}", int) for token in tokens]


def _given_prompt(given: Any, index: int) -> list[int] | None:
    """If the request has it as token ids, alone or in a batch."""
    own = (
        given[index] if isinstance(given, list) and given and isinstance(given[0], list) else given
    )
    return own if isinstance(own, list) and own and isinstance(own[0], int) else None


def _prompt(returned: Any, given: list[int] | None, way_out: str) -> list[int]:
    prompt = _ids(returned or given, "prompt's token ids", way_out)
    if not prompt or (given is not None and prompt != given):
        raise ValueError("the response's prompt is not the request's")
    return prompt


def _claim(position: int, token: Any, logprob: Any) -> Claim:
    own = None if token is None else number(token, "a token's id", int)
    return Claim(position, own, float(number(logprob, "a log-probability")))


def _named(text: str) -> int | None:
    return int(text.removeprefix(_AS_ID)) if text.startswith(_AS_ID) else None


def _openai_rows(logprobs: Fields) -> list[tuple[Any, list[tuple[str, Any]]]]:
    """For each token, its log-probability and its alternatives."""
    if "content" in logprobs:
        return [
            (row["logprob"], [(x["token"], x["logprob"]) for x in row.get("top_logprobs") or ()])
            for row in logprobs["content"] or ()
        ]
    own, tops = logprobs.get("token_logprobs") or [], logprobs.get("top_logprobs") or []
    return [(x, list((top or {}).items())) for x, top in itertools.zip_longest(own, tops)]


def _of_choice(request: Fields, response: Fields, choice: Fields) -> Completion:
    is_chat, is_sglang = "message" in choice, "matched_stop" in choice
    index, siblings = choice.get("index", 0), request.get("n") or 1
    way_out = '"return_token_ids": true' + (', and "stream": false' * ("delta" in choice))
    tokens = _ids(choice.get("token_ids", choice.get("response_token_ids")), "token ids", way_out)
    is_cut = request.get("truncate_prompt_tokens") is not None
    prompt = _prompt(
        choice.get("prompt_token_ids") or response.get("prompt_token_ids"),
        None if is_cut else _given_prompt(request.get("prompt"), index // siblings),
        way_out,
    )
    is_echoed = not is_chat and bool(request.get("echo"))
    tokens = [] if is_echoed and request.get("max_tokens") == 0 else tokens
    text, first = prompt + tokens, 0 if is_echoed else len(prompt)
    rows = _openai_rows(choice.get("logprobs") or {})
    if rows and len(rows) != len(text) - first:
        raise ValueError(f"there are {len(rows)} log-probabilities for {len(text) - first} tokens")
    claims = []
    for position, (logprob, others) in enumerate(rows, first):
        if position > 0:
            claims += [_claim(position, text[position], logprob)]
            claims += [_claim(position, _named(name), x) for name, x in others]
    for position, row in enumerate(
        choice.get("prompt_logprobs") or response.get("prompt_logprobs") or ()
    ):
        claims += [_claim(position, int(token), x["logprob"]) for token, x in (row or {}).items()]
    dialect = (SGLANG_CHAT if is_chat else SGLANG) if is_sglang else VLLM
    return Completion(index, index % siblings, prompt, tokens, claims, request, dialect)


def _native_claims(notes: Fields, side: str, given: int) -> Iterator[Claim]:
    """The input's rows end with the prompt, and the output's begin there."""
    own = [[entry] for entry in notes.get(f"{side}_token_logprobs") or ()]
    for rows in own, *(notes.get(f"{side}_{kind}_logprobs") or [] for kind in ("top", "token_ids")):
        for position, row in enumerate(rows, given - len(rows) if side == "input" else given):
            # The first token that SGLang lists of a prompt has none.
            yield from (_claim(position, x[1], x[0]) for x in row or () if x[0] is not None)


def _of_native(request: Fields, response: Fields, index: int) -> Completion:
    """From SGLang's /generate, whose batches list each prompt's completions together."""
    given = request.get("sampling_params") or {}
    siblings = (given[0] if isinstance(given, list) else given).get("n") or 1
    given = given[index // siblings] if isinstance(given, list) else given
    settings = {**request, **{_SGLANG_NAMES.get(name, name): x for name, x in given.items()}}
    notes, way_out = response["meta_info"], '"return_prompt_token_ids": true'
    listed = [entry[1] for entry in notes.get("input_token_logprobs") or ()]
    prompt = _prompt(
        response.get("prompt_token_ids")
        or (listed if len(listed) == notes["prompt_tokens"] else None),
        _given_prompt(request.get("input_ids"), index // siblings),
        way_out,
    )
    tokens = _ids(response.get("output_ids"), "token ids", '"stream": false')
    scored = notes.get("output_token_logprobs") or ()
    if scored and len(scored) != len(tokens):
        raise ValueError(f"there are {len(scored)} log-probabilities for {len(tokens)} tokens")
    claims = [c for side in ("input", "output") for c in _native_claims(notes, side, len(prompt))]
    # They are claimed of the tokens that were returned, whatever ids stand beside them.
    claims += [
        _claim(len(prompt) + i, tokens[i], x[0]) for i, x in enumerate(scored) if x[1] != tokens[i]
    ]
    return Completion(index, index % siblings, prompt, tokens, claims, settings, SGLANG)


def batch_requests(lines: Iterator[Fields]) -> dict[str, Fields]:
    """By `custom_id`, and without their text, which nothing reads."""
    found: dict[str, Fields] = {}
    for line in lines:
        name, body = line.get("custom_id"), line.get("body")
        if not (isinstance(name, str) and isinstance(body, dict)) or name in found:
            raise ValueError(
                f"--requests, record {len(found) + 1}: expected a body and a new custom_id"
            )
        found[name] = {key: x for key, x in body.items() if key not in ("messages", "prompt")}
    return found


def _exchange(record: Fields, requests: Mapping[str, Fields] | None) -> tuple[Any, Any]:
    """The request, and the response unless it failed."""
    if "request" in record and "response" in record:
        response = record["response"]
        has_failed = isinstance(response, dict) and (
            "error" in response or response.get("object") == "error"
        )
        return record["request"], None if has_failed else response
    if "custom_id" not in record or "response" not in record:
        raise ValueError(f"{_PAIR}, since a response does not say how it was sampled")
    if requests is None or record["custom_id"] not in requests:
        raise ValueError(
            "a batch's output does not say how it was sampled; give the file of its requests, "
            "with this custom_id, as --requests"
        )
    has_failed = record.get("error") or record["response"].get("status_code", 200) != 200
    return requests[record["custom_id"]], None if has_failed else record["response"]["body"]


def completions_in(record: Fields, requests: Mapping[str, Fields] | None) -> Sequence[Completion]:
    """None, for a request that failed."""
    try:
        request, response = _exchange(record, requests)
        if response is None:
            return []
        if not isinstance(request, dict) or not isinstance(response, (dict, list)):
            raise ValueError(f"{_PAIR}, where both are JSON objects, and not text")
        if request.get("use_beam_search"):
            raise ValueError("a beam search draws no tokens; leave out use_beam_search")
        if isinstance(response, dict) and "choices" in response:
            return [_of_choice(request, response, choice) for choice in response["choices"]]
        batch = response if isinstance(response, list) else [response]
        return [_of_native(request, one, index) for index, one in enumerate(batch)]
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError(
            "expected a whole response of /v1/completions, /v1/chat/completions or SGLang's "
            f"/generate, but reading it gave {error!r}"
        ) from None
