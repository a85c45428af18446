"""Trains one model on the same sequences in several layouts, and prints a digest of its weights.

    python examples/same_weights.py

It needs no GPU. Stock PyTorch ends with other weights in each layout, and samebits with the same.
"""

import argparse
import hashlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import samebits as sb

TEXTS = [
    "The sky is blue because air scatters short waves most.",
    "Paris is the capital of France.",
    "Seventeen plus twenty-three is forty.",
    "Whales breathe air.",
]


def padded(rows: list[Tensor]) -> dict[str, Tensor]:
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}


def packed(rows: list[Tensor]) -> dict[str, Tensor]:
    ids, places = torch.cat(rows)[None], torch.cat([torch.arange(len(row)) for row in rows])[None]
    return {"input_ids": ids, "position_ids": places, "labels": ids.masked_fill(places == 0, -100)}


def digest_of(weights: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for weight in weights.values():
        digest.update(weight.cpu().view(torch.uint8).numpy())
    return digest.hexdigest()[:12]


def train_stock(model: Any, batches: list[Any], count: int, steps: int) -> str:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(steps):
        for batch in batches:
            model(**batch, num_items_in_batch=count, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return digest_of(model.state_dict())


def train(model: Any, batches: list[Any], count: int, steps: int, replicas: Any = None) -> str:
    gradients = sb.Gradients(model, replicas)
    optimizer = sb.optim.AdamW(model.parameters(), lr=1e-4)
    for _ in range(steps):
        for batch in batches:
            model(**batch, num_items_in_batch=count).loss.backward()
        gradients.finish()
        sb.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return digest_of(sb.transformers.full_state_dict(model))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shards", type=int, default=3, help="they must divide the model's heads")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--layers", type=int, help="keep only this many, to finish sooner")
    flags = parser.parse_args()
    logging.disable_progress_bar()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    rows = [torch.tensor(ids) for ids in tokenizer(TEXTS).input_ids]
    run = sum(len(row) - 1 for row in rows), flags.steps

    def load() -> Any:
        model: Any = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.bfloat16)
        model.model.layers = model.model.layers[: flags.layers]
        return model.to(device)

    def convert(model: Any, group: sb.Group | None = None) -> Any:
        return sb.transformers.convert(model, group, shards=flags.shards)

    def placed(*batches: dict[str, Tensor]) -> list[Any]:
        return [{name: x.to(device) for name, x in batch.items()} for batch in batches]

    def show(layout: str, stock: str, *ours: str) -> None:
        print(f"{layout:<32}  {stock:<12}  {' '.join(sorted(set(ours)))}", flush=True)

    show("layout", "PyTorch", "samebits")
    for layout, batches in {
        "one padded batch": placed(padded(rows)),
        "one packed row, reversed": placed(packed(rows[::-1])),
        "micro-batches of 3 and 1": placed(padded(rows[1:]), padded(rows[:1])),
    }.items():
        show(layout, train_stock(load(), batches, *run), train(convert(load()), batches, *run))

    def as_replica(g: sb.Group) -> str:
        return train(convert(models[g.rank]), placed(packed(rows[g.rank :: 2])), *run, replicas=g)

    def as_rank(g: sb.Group) -> str:
        return train(convert(models[g.rank], g), placed(packed(rows)), *run)

    for ranks, kind, body in (
        (2, "replicas", as_replica),
        (flags.shards, "tensor-parallel ranks", as_rank),
    ):
        models = [load() for _ in range(ranks)]
        show(f"{ranks} {kind}", "-", *sb.launch(body, ranks, device=device))


if __name__ == "__main__":
    main()
