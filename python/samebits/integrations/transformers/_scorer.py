"""A checkpoint, loaded as an engine would serve it, that gives the logits of whole texts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils.quantization_config import Mxfp4Config

from ...models._expert_files import is_mxfp4
from ...models._scores import pieces
from .._engines import served_dtype
from . import _conversion


class Scorer:
    def __init__(
        self,
        name: str,
        device: torch.device,
        dtype: torch.dtype | None,
        longrope: str | None,
        *,
        shards: int | None,
        quant: str | None,
        head_dtype: torch.dtype | None,
    ) -> None:
        torch.empty(0, device=device)  # fails sooner than the model would
        config: Any = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        text = config.get_text_config()
        self.shards = getattr(text, "samebits_shards", None) if shards is None else shards
        if self.shards is None:
            raise ValueError(f"{name} was not saved with shards; give the server's as --shards")
        if longrope is not None:
            text.samebits_longrope = longrope
        options: dict[str, Any] = {"dtype": dtype or served_dtype(config)}
        if is_mxfp4(getattr(config, "quantization_config", None) or {}):
            options["quantization_config"] = Mxfp4Config(dequantize=True)
        is_text = text is config
        kind: Any = (
            transformers.AutoModelForCausalLM
            if is_text
            else transformers.AutoModelForImageTextToText
        )
        model, notes = kind.from_pretrained(
            name, config=config, output_loading_info=True, **options
        )
        if missing := notes["missing_keys"]:  # transformers has drawn them at random
            raise ValueError(f"{name} lacks {len(missing)} weights, such as {min(missing)}")
        _conversion.convert(model.requires_grad_(False), None, self.shards, None, head_dtype, quant)
        self._model, self.device = model.to(device), device
        self.vocabulary, self._longest = text.vocab_size, text.max_position_embeddings
        #: The settings that a server takes for a request which leaves them out.
        self.defaults: dict[str, Any] = {}
        with contextlib.suppress(OSError):  # a checkpoint need not have any
            self.defaults = transformers.GenerationConfig.from_pretrained(name).to_diff_dict()

    @torch.no_grad()
    def logits(self, text: list[int], positions: list[int]) -> Iterator[tuple[list[int], Tensor]]:
        """Those from which the tokens at these positions were drawn, a few at a time."""
        if len(text) > self._longest + 1:
            raise ValueError(f"it has {len(text)} tokens, and the model takes {self._longest}")
        if not positions:
            return
        model, tokens = self._model, torch.tensor([text[: positions[-1]]], device=self.device)
        hidden = model.base_model(tokens, use_cache=False).last_hidden_state[0]
        for part in pieces(len(positions), self.vocabulary):
            logits = model.lm_head(hidden[[position - 1 for position in positions[part]]])
            yield positions[part], model._capped(logits) if hasattr(model, "_capped") else logits
