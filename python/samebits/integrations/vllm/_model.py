"""The model classes that vLLM loads: one for hybrid families, and one for all others."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateCopyFuncCalculator
from vllm.platforms import current_platform
from vllm.sequence import IntermediateTensors

from ...distributed._group import Group
from ...models._delta_net import DeltaNet
from ...models._layout import Layout
from ...models._served import ServedModel
from .._engines import plan_of, published_settings
from . import _hooks
from ._attention import CacheLayer
from ._pools import StateLayer, state_dtypes
from ._settings import family_of
from ._store import store_of_step


def _layout(config: Any) -> Layout:
    device, ranks = torch.empty(0).device, get_tp_group()
    with torch.device("cpu"):  # vLLM builds a model with its own device as the default
        group = Group(ranks.cpu_group, device=device) if ranks.world_size > 1 else None
    return Layout(group, config.hf_text_config.samebits_shards, device, config.dtype)


class SamebitsForCausalLM(ServedModel):
    supports_pp = True
    is_hybrid = False

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        config, stages = vllm_config.model_config, get_pp_group()
        described = copy.copy(config.hf_text_config)
        layers = get_pp_indices(
            described.num_hidden_layers, stages.rank_in_group, stages.world_size
        )
        # vLLM unties a head that the checkpoint has too. See `process_weights_after_loading`.
        self._may_untie = config.word_embeddings_untied_by_checkpoint
        described.tie_word_embeddings = config.hf_config.tie_word_embeddings or self._may_untie
        plan = plan_of(config.hf_config)
        super().__init__(family_of(config), described, _layout(config), range(*layers), plan)
        if published_settings(config.hf_config) and vllm_config.load_config.load_format != "dummy":
            self.fp8_loader.start_checkpoint()
        self.config, self._head_dtype = described, config.head_dtype
        self._caches: dict[int, CacheLayer | StateLayer] = {}
        for layer in self.model.layers.values():
            own = layer.mixer
            own.attn = (StateLayer if isinstance(own, DeltaNet) else CacheLayer)(vllm_config, own)
            self._caches[own.layer_idx] = own.attn
        if self._may_untie and self.is_last:
            self.untie_head()
        _hooks.reload_in_place(self)

    def get_model_state_cls(self) -> type:
        from ._state import HybridModelState, ModelState  # only a worker can import what they need

        _hooks.score_prompts()
        if current_platform.is_cpu():
            _hooks.leave_new_blocks_as_they_are()
        return HybridModelState if self.is_hybrid else ModelState

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> Any:
        hidden = torch.zeros(batch_size, self.config.hidden_size, dtype=dtype, device=device)
        return IntermediateTensors({"hidden_states": hidden})

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.embed(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
        wanted: Tensor | None = None,
    ) -> Any:
        if self.is_first:
            x = self.embed(input_ids) if inputs_embeds is None else inputs_embeds
        else:
            x = intermediate_tensors["hidden_states"]
        x = self.run(x[None], positions[None], store_of_step(self._caches), wanted)[0]
        return x if self.is_last else IntermediateTensors({"hidden_states": x})

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.lm_head.logits(hidden_states, self._head_dtype)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Takes any of the checkpoint's tensors, at the start or later."""
        _hooks.note_new_weights()
        loaded = {written for name, whole in weights for written in self.load(name, whole)}
        if "lm_head.weight" in loaded and self._is_tied():
            loaded.add("model.embed_tokens.weight")
        return loaded

    def _is_tied(self) -> bool:
        embeddings = getattr(self.model, "embed_tokens", None)
        return embeddings is not None and self.lm_head.weight is embeddings.weight

    def process_weights_after_loading(self) -> None:
        _hooks.note_new_weights()
        self.fp8_loader.finish_checkpoint()
        if self._may_untie and self.is_last:
            self.tie_head_if_copy()
        self._may_untie = False


class SamebitsHybridForCausalLM(SamebitsForCausalLM):
    is_hybrid = True
    has_inner_state = True
    get_mamba_state_dtype_from_config = staticmethod(state_dtypes)

    @staticmethod
    def get_mamba_state_shape_from_config(vllm_config: Any) -> tuple[tuple[int, ...], ...]:
        """Of one rank."""
        config, ranks = vllm_config.model_config, vllm_config.parallel_config.tensor_parallel_size
        described, family = config.hf_text_config, family_of(config)
        layers = (family.layer(described, i) for i in range(described.num_hidden_layers))
        return next((x.delta.part(ranks).state_shapes for x in layers if x.delta), ((0,), (0,)))

    @staticmethod
    def get_mamba_state_copy_funcs(kinds: Iterable[object]) -> dict[object, Any]:
        """For the prefix cache, which copies a state from one block to the next."""
        return dict.fromkeys(kinds, MambaStateCopyFuncCalculator.gated_delta_net_state_copy_func())
