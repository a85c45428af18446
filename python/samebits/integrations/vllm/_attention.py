"""Tells vLLM what cache each layer needs, and hands a step's pages to the decoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention import backend
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec

from ...models._decoder import Attention, Heads, KeyStore
from ...models._paged import PagedKeys


class _Builder(backend.AttentionMetadataBuilder):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)

    @classmethod
    def get_cudagraph_support(cls, *_: object, **__: object) -> Any:
        return backend.AttentionCGSupport.ALWAYS

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: object) -> Any:
        """Its tensors are views of buffers that stay where they are, so a graph can hold them."""
        return common_attn_metadata


class _Backend(backend.AttentionBackend):  # type: ignore[misc]
    @staticmethod
    def get_name() -> str:
        return "SAMEBITS"

    @staticmethod
    def get_builder_cls() -> type:
        return _Builder

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("the decoder calls its own attention")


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
        return _Backend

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


class _NoKeys:
    """For the step in which vLLM measures how much memory is left for a cache. Nothing reads its
    results, so it only takes the memory that attention would."""

    def attend(self, layer: int, heads: Heads) -> Tensor:
        return torch.zeros_like(heads.finished()[0])


class _Groups(dict[int, PagedKeys]):
    """For each layer, the keys of its group. vLLM gives each group its own pages and table, so that
    it can free those which a window has passed."""

    def attend(self, layer: int, heads: Heads) -> Tensor:
        return self[layer].attend(layer, heads)


def _keys_of_group(step: Any, slots: Tensor, layers: Mapping[int, CacheLayer]) -> PagedKeys:
    pages = {index: layer.pages() for index, layer in layers.items()}
    # A narrower table lets attention plan for the keys that there are. In a graph it is whole.
    page_size = next(iter(pages.values()))[0].shape[1]
    table = step.block_table_tensor[: step.num_reqs, : -(-step.max_seq_len // page_size)]
    return PagedKeys(
        pages, slots[None], step.query_start_loc, step.seq_lens[: step.num_reqs], table
    )


def keys_of_step(layers: Mapping[int, CacheLayer]) -> KeyStore:
    context = get_forward_context()
    if context.attn_metadata is None:
        return _NoKeys()
    groups: dict[int, dict[int, CacheLayer]] = {}
    for index, layer in layers.items():
        groups.setdefault(id(context.attn_metadata[layer.layer_name]), {})[index] = layer
    found = _Groups()
    for members in groups.values():
        name = next(iter(members.values())).layer_name
        keys = _keys_of_group(context.attn_metadata[name], context.slot_mapping[name], members)
        found.update(dict.fromkeys(members, keys))
    return found
