"""Checks that a server's completions are this model's: every log-probability exactly, and with a
seed every token. It exits with 0 if they are, 1 at the first that is not, and 2 for input that it
cannot judge."""

import argparse
import contextlib
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ._completions import Completion
from ._formats import batch_requests, completions_in
from ._judge import Counts, Judge, Mismatch
from ._records import LIMIT, records
from ._report import DIFFERENT, SAME, Report

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Place(NamedTuple):
    #: From 1.
    record: int
    id: str | None

    def __str__(self) -> str:
        return f"record {self.record}" + (f" ({self.id})" if self.id else "")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        help='JSON lines or an array of {"request": ..., "response": ...}, or the output of vllm '
        f"run-batch; - for standard input. A record has at most {LIMIT >> 20} Mi characters",
    )
    add("--model", required=True, help="a checkpoint's folder, or its name on Hugging Face")
    add("--shards", type=int, help="the server's SAMEBITS_SHARDS; by default, the checkpoint's")
    add("--requests", metavar="FILE", help="the input of vllm run-batch")
    add("--device", help="cpu, cuda or cuda:N; by default, the GPU if there is one")
    add("--dtype", choices=_DTYPES, help="by default, fp16 for such a checkpoint, or else bf16")
    add("--quant", help="the FP8 scheme, such as block, if the server quantized the checkpoint")
    add("--fp32-logits", action="store_true", help="if the server's logits were fp32")
    add("--longrope", choices=["short", "long"], help="the server's samebits_longrope")


def _load(flags: Any) -> Any:
    try:
        from ..integrations.transformers._scorer import Scorer
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}; pip install 'samebits[transformers]'") from None
    return Scorer(
        flags.model,
        torch.device(flags.device or ("cuda" if torch.cuda.is_available() else "cpu")),
        _DTYPES.get(flags.dtype),
        flags.longrope,
        shards=flags.shards,
        quant=flags.quant,
        head_dtype=torch.float32 if flags.fp32_logits else None,
    )


@contextlib.contextmanager
def _blaming(place: Place) -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, TypeError, OverflowError) as error:
        raise ValueError(f"{place}: {error}") from None


def _name_of(record: dict[str, Any]) -> str | None:
    response = record.get("response")
    notes = response.get("meta_info", response) if isinstance(response, dict) else {}
    name = record.get("custom_id") or (notes.get("id") if isinstance(notes, dict) else None)
    return None if name is None else str(name)[:200]


def _summary(counts: Counts) -> list[str]:
    lines = [
        f"Verified completions: {counts.completions}",
        f"Log-probabilities that are the model's: {counts.logprobs}",
        f"Tokens that are the ones which had to be drawn: {counts.draws} of {counts.tokens}",
    ]
    if counts.draws < counts.tokens:
        lines += ["The others were not tried: they had no seed, or a grammar, tools or min_tokens."]
    if counts.failed_requests:
        lines += [f"Requests that had failed: {counts.failed_requests}"]
    return lines


def _difference(place: Place, completion: Completion, wrong: Mismatch) -> list[str]:
    new = wrong.position - len(completion.prompt)
    where = f"position {wrong.position}, " + (f"new token {new}" if new >= 0 else "in the prompt")
    which = "a top token" if wrong.token is None else f"token {wrong.token}"
    what = (
        f"the server gave token {wrong.served}, but {wrong.expected} had to be drawn"
        if wrong.kind == "token"
        else f"{which} has the log-probability {wrong.expected}, but the server gave {wrong.served}"
    )
    lines = [f"DIFFERENT: {place}, choice {completion.choice}, {where}: {what}."]
    if new >= 0 and completion.request.get("temperature") is None:
        lines += [
            "The request has no temperature, so the server may have had a default of its own."
        ]
    return lines


def _completions(flags: Any, counts: Counts) -> Iterator[tuple[Place, Completion]]:
    requests = batch_requests(records(flags.requests)) if flags.requests else None
    for index, record in enumerate(records(flags.file), 1):
        place = Place(index, _name_of(record))
        with _blaming(place):
            found = completions_in(record, requests)
        counts.failed_requests += not found
        yield from ((place, completion) for completion in found)


def run(flags: Any) -> Report:
    counts = Counts()
    completions = _completions(flags, counts)
    if (first := next(completions, None)) is None:  # loading the model may take minutes
        raise ValueError(f"{flags.file} has no completions")
    scorer = _load(flags)
    from tqdm import tqdm  # which comes with transformers

    settings = {"shards": scorer.shards, "device": str(scorer.device)}
    every, pause = itertools.chain([first], completions), 0.1 if sys.stderr.isatty() else 10
    with tqdm(every, "Verified", unit=" completions", leave=False, mininterval=pause) as shown:
        for place, completion in shown:
            with _blaming(place):
                judge = Judge(completion, scorer.defaults, scorer.vocabulary)
                wrong = judge.first_mismatch(scorer.logits(judge.text, judge.positions))
            if wrong is not None:
                found = place._asdict() | {"choice": completion.choice} | wrong._asdict()
                # JSON has no NaN or infinity.
                found |= {n: None for n in ("served", "expected") if not math.isfinite(found[n])}
                fields = {"verified": False, "difference": found, **vars(counts), **settings}
                return Report(DIFFERENT, _difference(place, completion, wrong), fields)
            counts.add(completion, len(judge.drawn))
    if counts.logprobs == counts.draws == 0:
        raise ValueError(f"{flags.file} has no tokens or log-probabilities to check")
    fields = {"verified": True, "difference": None, **vars(counts), **settings}
    return Report(SAME, _summary(counts), fields)
