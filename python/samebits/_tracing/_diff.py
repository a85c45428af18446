"""Lines two traces up, and finds where and why they part."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ._trace import ABSENT, Contents, Trace


@dataclasses.dataclass(frozen=True)
class Difference:
    """Where two traces first differ. `str` gives it as a sentence."""

    #: The name of the first module that was given the same bits and returned others.
    module: str
    #: The first token for which it did so: how many real tokens come before it in its sequence.
    position: int
    #: That token's id.
    token: int
    #: "weights", "shards", "quant", "dtype", "positions", "settings", "uncovered", or None.
    cause: str | None
    #: The cause in words.
    detail: str

    def __str__(self) -> str:
        return (
            f"{self.module or 'The model'} differs first, at position {self.position} "
            f"(token {self.token}): {self.detail}."
        )


def _pairs(a: Contents, b: Contents) -> tuple[Tensor, Tensor, Tensor]:
    """Numbers the keys. Returns each column's number in each trace, and whether both have each."""
    keys, numbers = torch.cat([a.keys, b.keys]).unique(return_inverse=True)
    left, right = numbers.split([len(a.keys), len(b.keys)])
    return left, right, torch.isin(keys, a.keys) & torch.isin(keys, b.keys)


def _mismatches(digests: Tensor, numbers: Tensor, others: Tensor, theirs: Tensor) -> Tensor:
    """Which columns differ from any of the other trace's with their key. A key may come often."""
    is_there = others != ABSENT
    least, most = (
        torch.full((len(numbers) + len(theirs),), ABSENT, device="cpu").scatter_reduce(
            0, theirs[is_there], others[is_there], how, include_self=False
        )[numbers]
        for how in ("amin", "amax")
    )
    return (digests != ABSENT) & (most != ABSENT) & ((digests != least) | (digests != most))


def _other_weights(a: Contents, b: Contents, module: str, unseen: set[str]) -> Iterator[str]:
    """Its own, and those of its parts that have no point to show a difference sooner."""
    for name in sorted(a.weights.keys() | b.weights.keys()):
        owner = name.rpartition(".")[0]
        while owner != module and owner in unseen:
            owner = owner.rpartition(".")[0]
        if owner != module:
            continue
        left, right = a.weights.get(name), b.weights.get(name)
        if (
            left is None
            or right is None
            or any(left[t] != right[t] for t in left.keys() & right.keys())
        ):
            yield name


def _uncovered(facts: dict[str, Any], which: str) -> str | None:
    if facts["has_hooks"]:
        return f"in the {which} trace it has a hook, which samebits does not cover"
    if facts["is_covered"]:
        return None
    way_out = (
        "`mode(strict=True)` names what the mode leaves out"
        if facts["mode"]
        else "convert the model"
    )
    return f"in the {which} trace it is {facts['class']}, which samebits does not cover; {way_out}"


def _both(what: str, *values: object) -> str:
    return f"{what} is {values[0]} in the first trace, and {values[1]} in the second"


def _causes(
    a: Contents, b: Contents, module: str, point: tuple[str, str], positions: set[int]
) -> Iterator[tuple[str | None, str]]:
    """From the surest. `positions` are the position ids that the token has had."""
    left, right = (own.modules[module] for own in (a, b))
    seen = {name for name, _ in set(a.points) & set(b.points)} | {""}
    unseen = (a.modules.keys() | b.modules.keys()) - seen
    if left["quant"] != right["quant"]:
        yield "quant", _both("its FP8 scheme", left["quant"], right["quant"])
    for name in _other_weights(a, b, module, unseen):
        yield "weights", f"the traces have other weights in {name}"
    if left["shards"] != right["shards"]:
        yield "shards", _both("shards", left["shards"], right["shards"])
    dtypes = [own.modules[point[0]].get(f"{point[1]}_dtype") for own in (a, b)]
    if dtypes[0] != dtypes[1]:
        yield "dtype", _both("its dtype", *dtypes)
    # A linear layer, which has a point for its input, never sees positions.
    if (module, "input") not in a.points:
        if len(positions) > 1:
            yield "positions", f"the token has the position ids {sorted(positions)}"
        if names := [n for n in a.config if n in b.config and a.config[n] != b.config[n]]:
            yield "settings", f"the configs differ in {', '.join(names)}"
    for facts, which in (left, "first"), (right, "second"):
        if reason := _uncovered(facts, which):
            yield "uncovered", reason
    yield None, "no cause shows; look at its mask, its cache, and what its caller passes it"


def _around(name: str, *traces: Contents) -> str:
    """The nearest module that is more than a container."""
    parent = name.rpartition(".")[0]
    has_points = all((parent, "output") in own.points for own in traces)
    return parent if has_points or not parent else _around(parent, *traces)


def compare(first: Trace, second: Trace) -> tuple[Difference | None, int, int]:
    """Also returns how many tokens and modules both have."""
    a, b = first._finished("diff"), second._finished("diff")
    left, right, is_shared = _pairs(a, b)
    rows = {point: row for row, point in enumerate(b.points)}
    shared = [(point, row) for row, point in enumerate(a.points) if point in rows]
    if not (shared and is_shared.any()):
        lacking = "modules" if is_shared.any() else "tokens"
        raise RuntimeError(
            f"diff: the traces have no {lacking} in common. They have {len(a.keys)} and "
            f"{len(b.keys)} tokens, which line up only from a sequence's start"
        )
    counts = int(is_shared.sum()), len({name for (name, _), _ in shared})
    for point, row in shared:
        wrong = _mismatches(a.digests[row], left, b.digests[rows[point]], right).nonzero()[:, 0]
        if len(wrong) > 0:
            column = wrong[a.positions[wrong].argmin()]
            # What a layer is given was made by the module around it.
            module = point[0] if point[1] == "output" else _around(point[0], a, b)
            positions = {*a.position_ids[left == left[column]].tolist()}
            positions |= {*b.position_ids[right == left[column]].tolist()}
            token = int(a.positions[column]), int(a.tokens[column])
            found = Difference(module, *token, *next(_causes(a, b, module, point, positions)))
            return found, *counts
    return None, *counts
