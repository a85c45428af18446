"""A whole language model as a serving engine runs it: with no gradients, with joined projections,
and as one stage of a pipeline."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from ..nn._divisible import Divisible
from ..ops._embedding import scaled
from . import _multimodal
from ._decoder import DecoderLayer, add, add_and_normalize, residual_norm
from ._description import Family
from ._expert_files import ExpertLoader, current_name
from ._fp8 import _serving
from ._fp8._recipe import Plan
from ._layout import Layout
from ._rope import rope_of
from ._support import checked_layers
from ._vocabulary import VocabularySlice


def _place(layer: DecoderLayer, device: torch.device) -> None:
    """Gives a layer from the meta device its memory."""
    layer.mixer.join(device)
    layer.mlp.join(device)
    for module in layer.modules():
        _serving.place(module, device)


class ServedModel(torch.nn.Module):
    """The `layers` of one stage, on one rank. Its parameters have the checkpoint's names, and hold
    nothing until `load` has been given each. Their addresses never change, so graphs stay valid."""

    def __init__(
        self, family: Family, config: Any, layout: Layout, layers: range, plan: Plan | None = None
    ) -> None:
        super().__init__()
        specs = checked_layers("samebits", family, config, layout)
        device = torch.device(layout.device or "cpu")
        unplaced = dataclasses.replace(layout, device="meta")
        self.is_first, self.is_last = layers.start == 0, layers.stop == len(specs)
        self._embedding_scale = math.sqrt(config.hidden_size) if family.scales_embeddings else None
        self._may_be_multimodal = family.multimodal_type is not None
        # A checkpoint may go on with layers that draft later tokens.
        stored = len(specs) + (getattr(config, "num_nextn_predict_layers", None) or 0)
        self._elsewhere = (
            *(f"model.layers.{i}." for i in range(stored) if i not in layers),
            *(
                "model.embed_tokens.weight",
                "model.norm.weight",
                "model.norm.bias",
                "lm_head.weight",
                "mtp.",
            ),
        )

        self.model: Any = torch.nn.Module()
        built = {str(i): DecoderLayer(specs[i], i, unplaced) for i in layers}
        if plan is not None:
            _serving.quantize_layers(built, plan)
        for layer in built.values():
            _place(layer, device)
        self.model.layers = torch.nn.ModuleDict(built)
        self.fp8_loader = _serving.Loader(self.model.layers)
        self._expert_loader = ExpertLoader(self.model.layers)
        self.model.rotary_emb = rope_of("samebits", config, specs, device)
        shape = config.vocab_size, config.hidden_size
        if self.is_first or (self.is_last and config.tie_word_embeddings):
            self.model.embed_tokens = embeddings = VocabularySlice(*shape, layout)
        if self.is_last:
            self.model.norm = residual_norm(specs[-1], layout)
            is_tied = config.tie_word_embeddings
            self.lm_head = VocabularySlice(
                *shape, unplaced if is_tied else layout, family.logit_cap(config)
            )
            if is_tied:
                self.lm_head.weight = embeddings.weight
        self.requires_grad_(False)

    def untie_head(self) -> None:
        """Some checkpoints of tied models have the head as well. This makes room for it."""
        self.lm_head.weight = torch.nn.Parameter(self.lm_head.weight.clone(), False)

    def tie_head_if_copy(self) -> None:
        """As in transformers. It then follows a trainer that sends only the embeddings. Every rank
        calls this, since each has only some of the rows."""
        head, embeddings = self.lm_head, self.model.embed_tokens
        is_equal = (head.weight == embeddings.weight).all()[None].byte()
        if (is_equal if head.group is None else head.group.all_gather(is_equal)).all():
            head.weight = embeddings.weight

    def embed(self, tokens: Tensor) -> Tensor:
        result: Tensor = self.model.embed_tokens.embed(tokens)
        return result if self._embedding_scale is None else scaled(result, self._embedding_scale)

    def run(self, x: Tensor, positions: Tensor, store: Any, wanted: Tensor | None = None) -> Tensor:
        """From [batch, tokens, hidden] to the next stage's input, or in the last to the head's.
        `store` is a `KeyStore`, and for a hybrid model a `StateStore` too.

        The last stage can be told which tokens' results are `wanted`. The others then stop once
        their keys are stored, and give NaN.
        """
        *earlier, last = layers = self.model.layers.values()
        kinds = [layer.mixer.rope_layer_type for layer in layers]
        by_kind = {kind: self.model.rotary_emb(x, positions, kind) for kind in set(kinds)}
        angles, residual = by_kind[kinds[-1]], None
        for layer, kind in zip(earlier, kinds, strict=False):
            x, residual = layer(x, residual, by_kind[kind], store)
        if not self.is_last:
            return add(*last(x, residual, angles, store))
        terms = last(x, residual, angles, store, wanted)
        hidden: Tensor = add_and_normalize(self.model.norm, *terms)[0]
        if wanted is None:
            return hidden
        result = torch.full_like(x, torch.nan)
        result[:, wanted] = hidden
        return result

    @torch.no_grad()
    def load(self, name: str, whole: Tensor) -> list[str]:
        """Copies this rank's part of a checkpoint's tensor. Returns the names of what it has
        written, which are none if another stage has it."""
        if self._may_be_multimodal:
            if _multimodal.is_for_images(name):
                return []
            name = _multimodal.text_name(name)
        if self.fp8_loader.takes(name):
            return self.fp8_loader.load(name, whole)
        name = current_name(name)
        if (written := self._expert_loader.load(name, whole)) is not None:
            return written
        try:
            parameter = self.get_parameter(name)
        except AttributeError:
            if name.startswith(self._elsewhere) or name.endswith("rotary_emb.inv_freq"):
                return []
            raise RuntimeError(
                f"samebits: the model has no weight {name!r}; expected the names of its checkpoint"
            ) from None
        module = self.get_submodule(name.rpartition(".")[0])
        shape, part = _whole_shape(module, parameter), getattr(module, "local_slice", lambda x: x)
        if whole.shape != shape or whole.element_size() < 2 or not whole.is_floating_point():
            raise RuntimeError(
                f"samebits: {name} is {whole.dtype} of shape {list(whole.shape)}; expected the "
                f"whole tensor, {list(shape)}, and not quantized"
            )
        own = part(whole)
        parameter[: len(own)].copy_(own)
        return [name]


def _whole_shape(module: torch.nn.Module, parameter: Tensor) -> tuple[int, ...]:
    if isinstance(module, Divisible):
        return module._whole_shape(parameter)
    return module.whole_shape if isinstance(module, VocabularySlice) else tuple(parameter.shape)
