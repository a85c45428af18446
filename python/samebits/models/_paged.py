"""The store of keys that serving engines have: pages, which a table lists for each sequence."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from ..ops._attention import attention
from ..ops._library import call
from ..ops._rope import ROPE_AND_CACHE
from ._decoder import Heads


@dataclasses.dataclass(frozen=True)
class PagedKeys:
    """A `KeyStore` for one step, whose sequences' new tokens are packed in one row. Every tensor is
    read on the device, so a CUDA graph follows its values."""

    #: Each layer's keys and values, [pages, page size, heads, dim].
    pages: Mapping[int, tuple[Tensor, Tensor]]
    #: [1, tokens]: where each token is stored, or -1 for padding.
    slots: Tensor
    #: [sequences + 1]: where each sequence's new tokens begin.
    query_offsets: Tensor
    #: [sequences]: its keys, with the new ones.
    lengths: Tensor
    #: [sequences, pages]. Those before a window keep their places, and are not read.
    block_table: Tensor

    def attend(self, layer: int, heads: Heads) -> Tensor:
        pages = self.pages[layer]
        return attention(
            self._store(heads, *pages)[0],
            *pages,
            scale=heads.scale,
            window=heads.window,
            softcap=heads.softcap,
            sinks=heads.sinks,
            cu_seqlens_q=self.query_offsets,
            key_end=self.lengths,
            block_table=self.block_table,
        )[None]

    def _store(self, heads: Heads, keys: Tensor, values: Tensor) -> Tensor:
        """`Heads.finished` and the write, in one kernel. Returns q."""
        new = heads.q, heads.repeated(heads.k), heads.repeated(heads.v)
        angles, q_norm, k_norm = heads.angles, heads.q_norm, heads.k_norm
        turn = (
            (self.slots, None, 1.0)  # positions that nothing reads
            if angles is None
            else (angles.positions, angles.frequencies, angles.factor)
        )
        norms = (
            (None, None, 0.0, False)
            if q_norm is None
            else (q_norm.weight, k_norm.weight, q_norm.eps, q_norm.zero_centered)
        )
        q: Tensor = call(ROPE_AND_CACHE, *new, keys, values, self.slots, *turn, *norms)
        return q
