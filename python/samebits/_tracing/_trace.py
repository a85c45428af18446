"""A trace, and the file that it is saved as."""

import dataclasses
import json
import os
from typing import Any

import torch
from torch import Tensor

_FORMAT, _VERSION = "samebits.trace", "1"
_COLUMNS = "keys", "tokens", "positions", "position_ids"
#: The digest of a token that a module has given nothing for.
ABSENT = -(2**63)


@dataclasses.dataclass(eq=False)
class Contents:
    """Each tensor has a column for each real token of each call."""

    keys: Tensor
    tokens: Tensor
    positions: Tensor
    position_ids: Tensor
    #: A row for each point.
    digests: Tensor
    #: In the order in which a call passes them: a module's name, and "input" or "output".
    points: list[tuple[str, str]]
    #: By name, each one's dtype and digest.
    weights: dict[str, dict[str, str]]
    #: By name, what could explain a difference in each; see `_describe.py`.
    modules: dict[str, dict[str, Any]]
    config: dict[str, Any]

    def is_consistent(self) -> bool:
        count, tensors = self.keys.numel(), [getattr(self, name) for name in (*_COLUMNS, "digests")]
        shapes = [(count,)] * len(_COLUMNS) + [(len(self.points), count)]
        fits = all(
            x.shape == s and x.dtype == torch.int64 for x, s in zip(tensors, shapes, strict=True)
        )
        return fits and all(name in self.modules for name, _ in self.points)


class Trace:
    """What `samebits.trace` records. It is complete once the `with` block has ended."""

    def __init__(self) -> None:
        self._contents: Contents | None = None

    def _finished(self, op: str) -> Contents:
        if self._contents is None:
            raise RuntimeError(f"{op}: the trace is not complete until its with block has ended")
        return self._contents

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file. It holds the tokens' ids, and digests of all else."""
        from safetensors.torch import save_file

        fields = vars(self._finished("Trace.save"))
        tensors = {name: x.contiguous() for name, x in fields.items() if isinstance(x, Tensor)}
        notes = {name: json.dumps(x) for name, x in fields.items() if name not in tensors}
        save_file(tensors, path, {"format": _FORMAT, "version": _VERSION, **notes})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        """Reads what `save` wrote."""
        from safetensors import SafetensorError, safe_open

        try:
            with safe_open(path, "pt") as file:
                notes = file.metadata() or {}
                if notes.get("format") != _FORMAT:
                    raise RuntimeError(f"{path} is not a trace; write one with Trace.save")
                if notes["version"] != _VERSION:
                    raise RuntimeError(
                        f"{path} is a trace of version {notes['version']!r}, and this samebits "
                        f"reads version {_VERSION}; upgrade it"
                    )
                contents = Contents(
                    **{name: file.get_tensor(name) for name in (*_COLUMNS, "digests")},
                    **{name: json.loads(notes[name]) for name in ("weights", "modules", "config")},
                    points=[(name, side) for name, side in json.loads(notes["points"])],
                )
                if not contents.is_consistent():
                    raise ValueError("its parts do not fit together")
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise RuntimeError(f"{path} is not a trace, or is damaged: {error}") from None
        (loaded := cls())._contents = contents
        return loaded
