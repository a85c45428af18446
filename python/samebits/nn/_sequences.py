"""Which of a batch's tokens make up each sequence, as a weight's gradient needs to know."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops._exact_sums import Spans
from ..ops._grouped import groups_of_rows


class Sequences:
    """Tokens are counted through the rows of [batch, tokens]. `begins` marks where a row's later
    sequences begin, and `real` the tokens that are not padding. It waits for the device if either
    is given."""

    def __init__(
        self, rows: torch.Size, device: torch.device, begins: Tensor | None, real: Tensor | None
    ) -> None:
        self.tokens = rows.numel()
        if begins is None:
            edges = torch.arange(rows[0] + 1, device=device) * rows[1]
        else:
            edges = F.pad(F.pad(begins[:, 1:], (1, 0), value=True).flatten(), (0, 1), value=True)
            edges = edges.nonzero()[:, 0]
        #: [2, sequences]: each one's first real token, and the token after its last.
        self._bounds = torch.stack([edges[:-1], edges[1:]])
        self.real = None if real is None or real.all() else real.flatten()
        self._has_gaps = False
        if self.real is not None:
            places = self.real.nonzero()[:, 0]
            first, end = torch.searchsorted(places, self._bounds)
            first, end = torch.stack([first, end])[:, first < end]
            self._bounds = torch.stack([places[first], places[end - 1] + 1])
            self._has_gaps = bool(self._bounds.diff(dim=0).sum() != len(places))

    @functools.cached_property
    def padding(self) -> Tensor | None:
        """Its tokens, if there are any."""
        return None if self.real is None else (~self.real).nonzero()[:, 0]

    @functools.cached_property
    def spans(self) -> Spans:
        """For a matrix with a row for each token."""
        if self._has_gaps:
            return self.spans_of(torch.arange(self.tokens, device=self._bounds.device))
        return Spans(self._bounds[:1], self._bounds[1:])

    def spans_of(self, tokens: Tensor, offsets: Tensor | None = None) -> Spans:
        """For a matrix whose rows are those tokens', which rise within each group. `offsets` say
        where the groups start, and rows of no group come last."""
        keys, groups, order = tokens.long(), 1, None
        if offsets is not None:
            groups = len(offsets) - 1
            keys = keys.clamp(min=0) + self.tokens * groups_of_rows(offsets, len(tokens))
        if self._has_gaps and self.real is not None:
            keys, order = keys.where(self.real[tokens], groups * self.tokens).sort(stable=True)
        firsts = torch.arange(groups, device=keys.device)[:, None] * self.tokens
        starts, ends = torch.searchsorted(keys, firsts + self._bounds[:, None])
        return Spans(starts, ends, order)
