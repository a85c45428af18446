"""The model class that SGLang loads, for every family."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_context import get_forward_context
from sglang.srt.runtime_context import get_exec, get_model
from torch import Tensor

from ...distributed._group import Group
from ...models._decoder import Attention
from ...models._layout import Layout
from ...models._served import ServedModel
from .._engines import plan_of, published_settings
from . import _logprobs
from ._config import Described


class SamebitsForCausalLM(ServedModel):
    #: SGLang passes only its own config, so these are set before it loads the model.
    described: ClassVar[Described]
    ranks: ClassVar[Group | None]

    def __init__(self, **sglangs: Any) -> None:
        family, config = self.described
        text, like = config.get_text_config(), torch.empty(0)
        text.tie_word_embeddings = config.tie_word_embeddings
        layout = Layout(self.ranks, text.samebits_shards, like.device, like.dtype)
        super().__init__(family, text, layout, range(text.num_hidden_layers), plan_of(config))
        self.config = sglangs["config"]
        self._head_dtype = torch.float32 if get_exec().features.enable_fp32_lm_head else None
        # When SGLang releases the model's memory, it keeps only what is in buffers.
        ropes = getattr(self.model.rotary_emb, "ropes", {"": self.model.rotary_emb})
        for kind, rope in ropes.items():
            self.register_buffer(f"frequencies_{kind}", rope.frequencies, persistent=False)
        self._has_weights = get_model().load_format == "dummy"

    @property
    def cached_heads(self) -> int:
        mixers = (layer.mixer for layer in self.model.layers.values())
        return next(own.cached_heads for own in mixers if isinstance(own, Attention))

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head.logits(hidden, self._head_dtype)

    @torch.no_grad()
    def forward(
        self, input_ids: Tensor, positions: Tensor, batch: Any, input_embeds: Tensor | None = None
    ) -> Any:
        store = get_forward_context().attn_backend.store
        x = self.embed(input_ids) if input_embeds is None else input_embeds
        step = x[None], positions[None], store
        if batch.forward_mode.is_decode():
            logits, shared = self._logits(self.run(*step)[0]), batch.next_token_logits_buffer
            # Or each graph would keep logits of its own.
            return LogitsProcessorOutput(logits if shared is None else shared.copy_(logits))
        last = store.keys.query_offsets[1:] - 1
        scores_prompts = _logprobs.scores_prompts(batch)
        hidden = self.run(*step, None if scores_prompts else last)[0]
        output = LogitsProcessorOutput(self._logits(hidden[last]))
        if scores_prompts:
            _logprobs.write_for_prompts(output, batch, hidden, self._logits)
        return output

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """First the checkpoint, and later any of its tensors."""
        if self._has_weights:
            for name, whole in weights:
                self.load(name, whole)
            return
        if published_settings(self.described.config):
            self.fp8_loader.start_checkpoint()
        self._load_checkpoint(weights)
        self.fp8_loader.finish_checkpoint()
        self._has_weights = True

    def _load_checkpoint(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        head, embeddings = self.lm_head, self.model.embed_tokens
        if is_tied := head.weight is embeddings.weight:
            self.untie_head()
        loaded = {written for name, whole in weights for written in self.load(name, whole)}
        if is_tied and "model.embed_tokens.weight" not in loaded and "lm_head.weight" in loaded:
            embeddings.weight = head.weight
            loaded.add("model.embed_tokens.weight")
        if is_tied and "lm_head.weight" in loaded:
            self.tie_head_if_copy()
        elif is_tied:
            head.weight = embeddings.weight
        if missing := [name for name, _ in self.named_parameters() if name not in loaded]:
            raise RuntimeError(
                f"samebits: the checkpoint lacks {len(missing)} of the model's weights, such as "
                f"{missing[0]}"
            )
