"""Tells vLLM what states each gated delta net needs, and hands a step's slots to the decoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from ...models._delta_net import DeltaNet
from ...models._pooled import PooledStates
from ._backend import Backend


class _StateBackend(Backend):
    @staticmethod
    def get_name() -> str:
        return "SAMEBITS_STATES"

    @classmethod
    def is_ssm(cls) -> bool:
        return True


def state_dtypes(config: Any) -> tuple[torch.dtype, torch.dtype]:
    return config.model_config.dtype, torch.float32


class StateLayer(torch.nn.Module, MambaBase):  # type: ignore[misc]
    """What vLLM takes for a layer of linear attention. It only holds the layer's pools."""

    kv_cache: tuple[Tensor, Tensor]  # which vLLM sets
    mamba_type = MambaAttentionBackendEnum.GDN_ATTN

    def __init__(self, config: Any, net: DeltaNet) -> None:
        super().__init__()
        self.layer_name = f"model.layers.{net.layer_idx}.linear_attn"
        self._shapes, self._dtypes = net.own_spec.state_shapes, state_dtypes(config)
        self._cache_config = config.cache_config
        config.compilation_config.static_forward_context[self.layer_name] = self

    def get_attn_backend(self) -> type:
        return _StateBackend

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return self._shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return self._dtypes

    def slots(self, table: Tensor, lengths: Tensor) -> Tensor:
        """With a prefix cache, a sequence has a state for each block of tokens. vLLM has copied the
        latest into the block in which this step ends."""
        if not self._cache_config.enable_prefix_caching:
            return table[:, 0]
        block = (lengths - 1).clamp(min=0) // self._cache_config.mamba_block_size
        return table.gather(1, block[:, None])[:, 0]


def states_of_group(step: Any, layers: Mapping[int, StateLayer]) -> PooledStates:
    lengths, offsets = step.seq_lens[: step.num_reqs], step.query_start_loc[: step.num_reqs + 1]
    slots = next(iter(layers.values())).slots(step.block_table_tensor[: step.num_reqs], lengths)
    pools = {index: layer.kv_cache for index, layer in layers.items()}
    return PooledStates(pools, offsets, slots, lengths - offsets.diff())
