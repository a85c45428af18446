"""SGLang's pools of keys and states, as the decoder takes them in one step."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from torch import Tensor

from ...models._decoder import Heads
from ...models._delta_net import DeltaInputs, DeltaNet
from ...models._paged import PagedKeys
from ...models._pooled import PooledStates


@dataclasses.dataclass(frozen=True)
class Store:
    keys: PagedKeys
    states: PooledStates | None

    def attend(self, layer: int, heads: Heads) -> Tensor:
        return self.keys.attend(layer, heads)

    def mix(self, layer: int, inputs: DeltaInputs) -> Tensor:
        assert self.states is not None
        return self.states.mix(layer, inputs)


class Backend(AttentionBackend):  # type: ignore[misc]
    """It only works out the step's `store`, from tensors that SGLang's graphs keep in place."""

    store: Store

    def __init__(self, runner: Any) -> None:
        self._requests, self._page_size = runner.req_to_token_pool, runner.page_size
        self.req_to_token_pool, self.token_to_kv_pool = self._requests, runner.token_to_kv_pool
        self._pages: dict[int, Any] = {}
        self._pools: dict[int, Any] = {}
        for layer in runner.model.model.layers.values():
            own = layer.mixer
            if isinstance(own, DeltaNet):
                self._pools[own.layer_idx] = self._pools_of(own, runner.dtype)
            else:
                both = self.token_to_kv_pool.get_kv_buffer(own.layer_idx)
                self._pages[own.layer_idx] = tuple(map(self._as_pages, both))

    def _as_pages(self, slots: Tensor) -> Tensor:
        whole = slots[: len(slots) // self._page_size * self._page_size]
        return whole.view(-1, self._page_size, *slots.shape[1:])

    def _pools_of(self, net: DeltaNet, dtype: torch.dtype) -> tuple[Tensor, ...]:
        """SGLang only clears and copies whole states, so their layout can be samebits'."""
        stored = self._requests.mamba2_layer_cache(net.layer_idx)
        pools = stored.conv[0].view(dtype), stored.temporal
        shapes = net.own_spec.state_shapes
        return tuple(p.view(len(p), *shape) for p, shape in zip(pools, shapes, strict=True))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        pass

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """Outside a graph, a narrower table lets attention plan for the keys that there are."""
        self._prepare(forward_batch, int(forward_batch.seq_lens_cpu.max()))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._prepare(forward_batch, None)

    def _prepare(self, batch: Any, longest: int | None) -> None:
        rows, lengths, places = batch.req_pool_indices, batch.seq_lens, batch.out_cache_loc
        if batch.forward_mode.is_decode():
            offsets = torch.arange(len(rows) + 1, device=rows.device)
        else:
            offsets = F.pad(batch.extend_seq_lens.cumsum(0), (1, 0))
        firsts = self._requests.req_to_token[:, : longest : self._page_size][rows]
        keys = PagedKeys(self._pages, places[None], offsets, lengths, firsts // self._page_size)
        states = None
        if self._pools:
            # The rows that fill a graph up write their keys to place 0, and keep no state.
            slots = self._requests.get_mamba_indices(rows).where(places[offsets[:-1]] > 0, -1)
            states = PooledStates(self._pools, offsets, slots, lengths - offsets.diff())
        self.store = Store(keys, states)
