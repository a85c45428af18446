"""The terms of a linear layer's or an embedding table's gradient, and of its LoRA adapters'."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops._exact_sums import ALL, Spans, Sums
from ..ops._matmul import as_rows
from ._accumulator import Accumulator, put_back
from ._columns import Columns, over_ranks, sum_over_features


class Adapter(NamedTuple):
    """The weight has `scale * b @ a` merged into it, or a table its transpose."""

    a: Tensor
    b: Tensor
    scale: float


class MatrixTerms:
    """For one call of a layer that has a `weight` and a `bias`, and that ranks may divide."""

    def __init__(
        self, accumulator: Accumulator, layer: Any, x: Tensor, adapters: Sequence[Adapter]
    ) -> None:
        self._layer, self._accumulator = layer, accumulator
        self.sequences = accumulator.sequences_of(layer, x)
        self.columns: Columns | None = getattr(layer, "_columns", None)
        self.group = getattr(layer, "group", None)
        self._of_weight, self._of_bias = (
            self._own_sums(getattr(layer, name, None)) for name in ("weight", "bias")
        )
        self._adapters = [
            (adapter, self._whole_sums(adapter.a, 1), self._whole_sums(adapter.b, 0))
            for adapter in adapters
        ]
        of_adapters = (sums for _, *both in self._adapters for sums in both)
        self.is_trained = any((self._of_weight, self._of_bias, *of_adapters))

    def _pick(self, dim: int) -> Callable[[Tensor], Tensor] | None:
        """From a tensor with all the outputs or all the inputs along `dim`, those of this call."""
        layer, columns = self._layer, self.columns
        if dim == 0 and columns is not None and (self.group or columns.runs):
            return lambda whole: columns.repeated(layer._own(whole), 0)
        return layer._own if dim == 1 and columns is None and self.group else None

    def _own_sums(self, own: Tensor | None) -> Sums | None:
        """For one of the layer's own parameters."""
        layer, columns, group, pick = self._layer, self.columns, self.group, self._pick(0)
        if own is None or columns is None or columns.runs is None:
            return self._accumulator.sums_of(own)
        whole = torch.Size(layer._whole_shape(own))
        return self._accumulator.sums_of(
            own,
            (sum(columns.widths), *own.shape[1:]),
            lambda sums: layer._own(put_back(whole, pick, group, sums)),
        )

    def _whole_sums(self, whole: Tensor, dim: int) -> Sums | None:
        """For a parameter that every rank has."""
        if (pick := self._pick(dim)) is None:
            return self._accumulator.sums_of(whole)
        group, shape = self.group, pick(torch.empty(whole.shape, device="meta")).shape
        return self._accumulator.sums_of(
            whole, shape, lambda sums: put_back(whole.shape, pick, group, sums)
        )

    def _used(self, whole: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        pick = self._pick(dim)
        return (whole.detach() if pick is None else pick(whole.detach())).to(dtype)

    def add(self, gradient: Tensor, x: Tensor, spans: Spans, rows: slice = ALL) -> None:
        """`gradient` is that of the results, or of those `rows` of a head's."""
        if self._of_bias is not None:
            self._of_bias.add_rows(gradient)
        gradient, columns = gradient.to(x.dtype), self.columns
        if self._of_weight is not None:
            self._of_weight.add_products(gradient, x, spans, rows)
        for (a, b, scale), of_a, of_b in self._adapters:
            if of_a is not None:
                own = self._used(b, 0, x.dtype)[rows]
                if columns is None:
                    narrow = over_ranks(gradient, own.mT, 1, None)
                else:
                    narrow = sum_over_features([(columns, gradient, own)], self.group)
                of_a.add_products((narrow * scale).to(x.dtype), x, spans)
            if of_b is not None:
                group = self.group if columns is None else None
                narrow = over_ranks(x, self._used(a, 1, x.dtype), self._layer.shards, group)
                of_b.add_products(gradient, (narrow * scale).to(x.dtype), spans, rows)


class HeadTerms(NamedTuple):
    """The receiver of `token_logprobs`' weight. Its rows are some `tokens` of the batch."""

    matrix: MatrixTerms
    tokens: Tensor

    def adder(self, kept: Tensor) -> Callable[[Tensor, Tensor, slice], None]:
        """For those of its rows."""
        spans = self.matrix.sequences.spans_of(self.tokens[kept])
        return lambda gradient, x, rows: self.matrix.add(gradient, x, spans, rows)


class TableTerms:
    """The receiver of an embedding table that is used in `dtype`."""

    def __init__(
        self,
        accumulator: Accumulator,
        table: Tensor,
        adapters: Sequence[Adapter],
        dtype: torch.dtype,
    ) -> None:
        self._sequences, self._dtype = accumulator.sequences if adapters else None, dtype
        self._of_table = accumulator.sums_of(table)
        self._adapters = [
            (
                adapter,
                accumulator.sums_of(adapter.a, adapter.a.shape[::-1], torch.t),
                accumulator.sums_of(adapter.b),
            )
            for adapter in adapters
        ]

    def add_rows(self, gradient: Tensor, tokens: Tensor) -> None:
        """A token of -1 is skipped."""
        if self._of_table is not None:
            self._of_table.add_rows(gradient, tokens)
        for (a, b, scale), of_a, of_b in self._adapters:
            rounded = as_rows(gradient).to(self._dtype)
            if of_a is not None:
                narrow = over_ranks(rounded, b.detach().to(self._dtype).mT, 1, None)
                of_a.add_rows(narrow * scale, tokens)
            if of_b is not None and self._sequences is not None:
                narrow = a.detach().mT[tokens].to(self._dtype).float() * scale
                narrow = narrow.masked_fill(tokens[:, None] < 0, 0).to(self._dtype)
                of_b.add_products(rounded, narrow, self._sequences.spans)
