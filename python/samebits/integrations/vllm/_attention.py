"""Tells vLLM what cache each layer needs, and hands a step's pages to the decoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec

from ...models._decoder import Attention
from ...models._paged import PagedKeys
from ._backend import Backend


class CacheLayer(torch.nn.Module, AttentionLayerBase):  # type: ignore[misc]
    """What vLLM takes for an attention layer. It only holds the layer's pages."""

    kv_cache: Tensor  # which vLLM sets

    def __init__(self, config: Any, attention: Attention) -> None:
        super().__init__()
        self.layer_name = f"model.layers.{attention.layer_idx}.self_attn.attn"
        self.num_kv_heads, self.head_size = attention.cached_heads, attention.head_dim
        self.sliding_window = attention.window
        config.compilation_config.static_forward_context[self.layer_name] = self

    def get_attn_backend(self) -> type:
        return Backend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        spec = AttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            head_size_v=self.head_size,
            dtype=vllm_config.model_config.dtype,
        )
        if self.sliding_window is None:
            return FullAttentionManager.layer_config(spec)
        return SlidingWindowManager.layer_config(spec, sliding_window=self.sliding_window)

    def pages(self) -> tuple[Tensor, Tensor]:
        """vLLM's are [pages, heads, page size, a key and a value]."""
        keys, values = self.kv_cache.transpose(1, 2).chunk(2, -1)
        return keys, values


def keys_of_group(step: Any, slots: Tensor, layers: Mapping[int, CacheLayer]) -> PagedKeys:
    pages = {index: layer.pages() for index, layer in layers.items()}
    # A narrower table lets attention plan for the keys that there are. In a graph it is whole.
    page_size = next(iter(pages.values()))[0].shape[1]
    table = step.block_table_tensor[: step.num_reqs, : -(-step.max_seq_len // page_size)]
    return PagedKeys(
        pages, slots[None], step.query_start_loc, step.seq_lens[: step.num_reqs], table
    )
