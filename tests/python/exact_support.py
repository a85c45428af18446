"""A step's sequences in each layout, and what `sb.Gradients` makes of them."""

import dataclasses

import torch
from support import split_mix

import samebits as sb
from samebits.integrations.transformers._gather import undivided
from samebits.nn._state import owners

LENGTHS = 70, 2, 33, 9, 18


def sequences(step=0, lengths=LENGTHS):
    """The same on every machine."""
    drawn = split_mix(step, sum(lengths)) % 299 + 1
    return list(torch.from_numpy(drawn.astype("int64")).split(lengths))


@dataclasses.dataclass(frozen=True)
class Layout:
    #: "right", "left" or "middle", for where the padding is; or "packed", or "offsets".
    form: str = "right"
    micro_batch: int = 1
    shuffled: bool = False

    def batches(self, rows, replicas=None):
        if self.shuffled:
            rows = rows[1::2][::-1] + rows[::2]
        if replicas is not None:  # of three, the last has none
            rows = rows[replicas.rank :: 2] if replicas.rank < 2 else []
        size = self.micro_batch
        return [self._batch(rows[first : first + size]) for first in range(0, len(rows), size)]

    def _batch(self, rows):
        if self.form in ("packed", "offsets"):
            places = torch.cat([torch.arange(len(row)) for row in rows])[None]
            ids = torch.cat(rows)[None]
            batch = {"input_ids": ids, "labels": ids.masked_fill(places == 0, -100)}
            if self.form == "packed":
                return batch | {"position_ids": places}
            offsets = torch.tensor([0, *map(len, rows)]).cumsum(0)
            return batch | {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        width = max(map(len, rows)) + 3 * (self.micro_batch > 1)
        ids, targets = (torch.full((len(rows), width), fill) for fill in (0, -100))
        for i, row in enumerate(rows):
            before = {"right": len(row), "left": 0, "middle": len(row) // 2}[self.form]
            places = torch.arange(len(row))
            places[before:] += width - len(row)
            ids[i, places], targets[i, places[:-1]] = row, row[1:]
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": targets.roll(1, 1)}


def backward(model, batches, count):
    """Returns the sum of the losses."""
    total = 0
    for batch in batches:
        inputs = {name: x.to(model.device) for name, x in batch.items()}
        loss = model(**inputs, num_items_in_batch=count).loss
        loss.backward()
        total += loss.item()
    return total


def count_of(rows):
    return sum(len(row) - 1 for row in rows)


def whole_gradients(model):
    modules = owners(model)
    return {
        name: undivided(modules[parameter], parameter.grad).cpu()
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }


def exact_gradients(model, layout=Layout(), run=backward, lengths=LENGTHS, **options):
    rows = sequences(0, lengths)
    with sb.Gradients(model, **options) as gradients:
        run(model, layout.batches(rows, options.get("replicas")), count_of(rows))
        gradients.finish()
    return whole_gradients(model)
