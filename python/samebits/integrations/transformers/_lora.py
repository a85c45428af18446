"""peft's LoRA on a converted model. Each call merges the adapters into the weight, so the model has
the bits of a sampler that is given the merged weights.

Every rank has the whole of A and B, and merges its own part of their product.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from ..._torch_compat import is_dtensor
from ...distributed._group import Group
from ...nn._accumulator import accumulator_of
from ...nn._linear import replicated
from ...nn._matrix_terms import Adapter
from ...nn._state import whole
from ...ops._library import call
from ...ops._matmul import ADDMM
from ...ops._registration import RECEIVER
from ._layers import is_parallel


def _refuse(name: str, problem: str, way_out: str) -> NoReturn:
    raise RuntimeError(f"samebits: the adapter on {name} {problem}; {way_out}")


def _matrices(layer: Any) -> dict[str, tuple[Tensor, Tensor]]:
    """Each adapter's A and B."""
    if isinstance(layer, lora.Embedding):
        return {k: (a, layer.lora_embedding_B[k]) for k, a in layer.lora_embedding_A.items()}
    return {k: (a.weight, layer.lora_B[k].weight) for k, a in layer.lora_A.items()}


@torch.no_grad()
def _of_first_rank(name: str, pair: tuple[Tensor, Tensor], peers: Group | None) -> list[Tensor]:
    """Ranks draw their own initial values. One rank's can stand for another's if they add nothing
    yet. Otherwise they may have been subtracted from that rank's weight, as PiSSA does."""
    if peers is None or pair[0].is_meta:
        return list(pair)
    both = [peers.all_gather(x[None].to(peers.device)) for x in pair]
    if all(x.any() for x in both) and any((x != x[0]).any() for x in both):
        _refuse(name, "differs between ranks and is not zero", "make it on all from one seed")
    return [x[0] for x in both]


def check(name: str, layer: Any, peers: Group | None = None) -> None:
    if isinstance(layer, lora.ParamWrapper):
        way_out = (
            "adapt attention's projections only. peft takes an MLP's names for the experts' too"
        )
        _refuse(
            name, "is on a parameter, such as the experts', which samebits cannot merge", way_out
        )
    if type(layer) not in _OURS and not isinstance(layer, _Merged):
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        _refuse(name, f"is a {kind}, which would run PyTorch's kernels", "use LoRA")
    if getattr(layer.base_layer, "quant", None):
        way_out = "adapt the bf16 model, converted with quant= and not frozen"
        _refuse(name, "cannot be merged into a weight that is stored in FP8", way_out)
    for variant in layer.lora_variant.values():
        kind = type(variant).__name__
        _refuse(name, f"is a {kind}, which is not a sum of weights", "use plain LoRA")
    if any(layer.lora_bias.values()):
        _refuse(name, "has lora_bias=True", "leave that out")
    if layer.merged and not isinstance(layer, _Merged):
        _refuse(name, "is merged", "unmerge or unload it first")
    for a, b in _matrices(layer).values():
        if (len(b), a.shape[1]) != (layer.out_features, layer.in_features):
            _refuse(name, "was initialized from one rank's part", "add it before converting")
        _of_first_rank(name, (a, b), peers)


class _Merged:
    """What the two kinds of layer share. It comes before peft's class."""

    base_layer: Any
    _name: str
    _is_tied: bool
    _peers: Group | None
    # While adapters are merged, the weight that they were merged into.
    _unmerged: Tensor | None = None

    def _factors(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Their product has the shape of this rank's part of the weight."""
        raise NotImplementedError

    def _applied(self: Any) -> list[str]:
        return [] if self.disable_adapters or self.merged else self.active_adapters

    def merged_weight(self: Any, adapters: Iterable[str] | None = None) -> Tensor:
        """This rank's part, as a call uses it. A and B are first rounded to its type, so that it
        does not matter whether FSDP2 or peft has cast them."""
        base, matrices = self.base_layer, _matrices(self)
        weight = whole(base.weight.to(base._compute_dtype or base.weight.dtype))
        for adapter in self._applied() if adapters is None else adapters:
            if adapter in matrices:
                factors = self._factors(*map(whole, matrices[adapter]), weight.dtype)
                weight = call(ADDMM, weight, *factors, 1.0, self.scaling[adapter], None)
        return weight

    def _weight_for_call(self: Any, options: dict[str, Any]) -> Tensor:
        if options.get("adapter_names") is not None:
            raise RuntimeError(
                "samebits: adapter_names would need a weight for each row; leave it out"
            )
        if self.disable_adapters and self.merged:
            self.unmerge()
        weight: Tensor = (
            self._with_adapters() if accumulator_of(self.base_layer) else self.merged_weight()
        )
        return weight

    @torch.no_grad()
    def _with_adapters(self: Any) -> Any:
        """The merged weight, which names the adapters that its gradient's terms are for."""
        weight, matrices = self.merged_weight().detach(), _matrices(self)
        applied = (name for name in self._applied() if name in matrices)
        setattr(
            weight, RECEIVER, [Adapter(*matrices[name], self.scaling[name]) for name in applied]
        )
        return weight

    @torch.no_grad()
    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        adapters = [a for a in check_adapters_to_merge(self, adapter_names) if a in _matrices(self)]
        if not adapters:
            return
        weight = self.base_layer.weight
        if is_dtensor(weight):
            raise RuntimeError(
                "merge: FSDP2 has sharded the weight; use "
                "samebits.transformers.full_state_dict(model, merged=True)"
            )
        if self._is_tied:
            raise RuntimeError(
                f"merge: {self._name} is tied, so its adapter would change both the embeddings and "
                "the head. Before adapting, give the head its own copy of the weight and set the "
                "config's tie_word_embeddings to False"
            )
        merged = self.merged_weight(adapters)
        if safe_merge and not merged.isfinite().all():
            raise ValueError(f"merge: the adapters {adapters} give a weight that is not finite")
        if not self.merged:
            self._unmerged = weight.detach().to("cpu", copy=True)
        weight.data.copy_(merged)
        self.merged_adapters.extend(adapters)

    def unmerge(self: Any) -> None:
        """Subtracting the adapters would not give the weight's bits back."""
        if self._unmerged is not None:
            self.base_layer.weight.data.copy_(self._unmerged)
        self._unmerged = None
        self.merged_adapters.clear()

    def update_layer(self: Any, adapter_name: str, *arguments: Any, **options: Any) -> None:
        super().update_layer(adapter_name, *arguments, **options)  # type: ignore[misc]
        try:
            check(self._name, self)
            self._agree(adapter_name)
        except RuntimeError:
            self.delete_adapter(adapter_name)
            for settings in self.lora_variant, self.lora_bias:
                settings.pop(adapter_name, None)
            raise

    @torch.no_grad()
    def _agree(self, adapter: str) -> None:
        if self._peers is not None:
            pair = _matrices(self)[adapter]
            for own, first in zip(pair, _of_first_rank(self._name, pair, self._peers), strict=True):
                own.copy_(first)


class Linear(_Merged, lora.Linear):
    def _factors(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        base = self.base_layer
        a, b = (replicated(x, base.group).to(dtype) for x in (a, b))
        return (b, base._own(a)) if base._dim == 1 else (base._own(b), a)

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        for adapter in self._applied():
            dropout = getattr(self.lora_dropout, adapter, None)
            if isinstance(dropout, torch.nn.Dropout) and dropout.training and dropout.p > 0:
                raise RuntimeError(
                    f"forward: lora_dropout={dropout.p} in training, which a sampler does not "
                    "have; set it to 0"
                )
        result: Tensor = self.base_layer(x, _weight=self._weight_for_call(options))
        return result


class Embedding(_Merged, lora.Embedding):
    def _factors(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return a.mT.to(dtype), b.mT.to(dtype)

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        result: Tensor = self.base_layer(x, _weight=self._weight_for_call(options))
        return result


_OURS: dict[type, type] = {lora.Linear: Linear, lora.Embedding: Embedding}


def take_over(parent: Any, name: str, layer: Any) -> None:
    check(name, layer)
    layer.__class__ = _OURS.get(type(layer), type(layer))
    layer._name = name
    layer._peers = next((m.group for m in parent.modules() if is_parallel(m)), None)
    layer._is_tied = name in ("lm_head", "embed_tokens") and parent.config.tie_word_embeddings
    for adapter in _matrices(layer):
        layer._agree(adapter)
