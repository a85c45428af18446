"""Embeddings and the head, with the vocabulary divided among ranks. Neither sums over the
vocabulary, so both have the bits of the whole."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops._activations import softcap
from ..ops._matmul import linear
from ._layout import Layout


class VocabularySlice(torch.nn.Module):
    """This rank's rows of a [vocabulary, hidden] weight. Ranks have equally many, so the last rows
    may be padding, which no result reads."""

    def __init__(
        self, vocabulary: int, hidden: int, layout: Layout, cap: float | None = None
    ) -> None:
        super().__init__()
        self._cap = cap
        group = self.group = layout.group
        self.whole_shape = vocabulary, hidden
        # A multiple of 8 keeps the rows of the logits aligned.
        rows = vocabulary if group is None else -(-vocabulary // (8 * group.world_size)) * 8
        self._first = 0 if group is None else group.rank * rows
        weight = torch.zeros(rows, hidden, device=layout.device, dtype=layout.dtype)
        self.weight = torch.nn.Parameter(weight, requires_grad=False)

    def local_slice(self, whole: Tensor) -> Tensor:
        return whole[self._first : self._first + len(self.weight)]

    def embed(self, tokens: Tensor) -> Tensor:
        if self.group is None:
            return F.embedding(tokens, self.weight)
        wanted = tokens - self._first
        rows = wanted.clamp(0, len(self.weight) - 1)
        # Adding -0 changes no value, whereas +0 would change a -0.
        own = F.embedding(rows, self.weight).masked_fill_((rows != wanted)[..., None], -0.0)
        return self.group.all_reduce(own, out=own)

    def logits(self, hidden: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Of [rows, hidden]. Every rank gets them all."""
        own = linear(hidden, self.weight, out_dtype=dtype)
        own = own if self._cap is None else softcap(own, self._cap)
        if self.group is None:
            return own
        return self.group.all_gather(own[None]).transpose(0, 1).flatten(1)[:, : self.whole_shape[0]]
