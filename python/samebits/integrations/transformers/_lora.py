"""peft's LoRA on a converted model. Each call merges the adapters into the weight, so the model has
the bits of a sampler that is given the merged weights.

Every rank has the whole of A and B, and merges its own part of their product.
"""

from collections.abc import Iterable
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from ...nn._linear import replicated
from ...nn._state import is_dtensor, whole
from ...ops._library import call
from ...ops._matmul import ADDMM


def check(name: str, layer: Any) -> None:
    def refuse(problem: str, way_out: str) -> None:
        raise RuntimeError(f"samebits: the adapter on {name} {problem}; {way_out}")

    if type(layer) not in (lora.Linear, Linear):
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        refuse(f"is a {kind}, which would run PyTorch's kernels", "use LoRA on linear layers")
    for variant in layer.lora_variant.values():
        refuse(f"is a {type(variant).__name__}, which is not a sum of weights", "use plain LoRA")
    if any(layer.lora_bias.values()):
        refuse("has lora_bias=True", "leave that out")
    if layer.merged and type(layer) is not Linear:
        refuse("is merged", "unmerge or unload it first")
    for adapter, a in layer.lora_A.items():
        shape = len(layer.lora_B[adapter].weight), a.weight.shape[1]
        if shape != (layer.out_features, layer.in_features):
            refuse("was initialized from one rank's part of the weight", "add it before converting")


class Linear(lora.Linear):
    base_layer: Any
    lora_A: Any
    lora_B: Any
    # While adapters are merged, the weight that they were merged into.
    _unmerged: Tensor | None = None

    def merged_weight(self, adapters: Iterable[str] | None = None) -> Tensor:
        """This rank's part, as a call uses it. A and B are first rounded to its type, so that it
        does not matter whether FSDP2 or peft has cast them."""
        base = self.base_layer
        weight: Tensor = whole(base._used(base.weight))
        if adapters is None:
            adapters = [] if self.disable_adapters or self.merged else self.active_adapters
        for adapter in (name for name in adapters if name in self.lora_A):
            a, b = (
                replicated(whole(matrices[adapter].weight), base.group).to(weight.dtype)
                for matrices in (self.lora_A, self.lora_B)
            )
            a, b = (base._own(a), b) if base._dim == 1 else (a, base._own(b))
            weight = call(ADDMM, weight, b, a, 1.0, self.scaling[adapter], None)
        return weight

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        if options.get("adapter_names") is not None:
            raise RuntimeError(
                "samebits: adapter_names would need a weight for each row; leave it out"
            )
        if self.disable_adapters and self.merged:
            self.unmerge()
        for adapter in () if self.disable_adapters or self.merged else self.active_adapters:
            dropout = getattr(self.lora_dropout, adapter, None)
            if isinstance(dropout, torch.nn.Dropout) and dropout.training and dropout.p > 0:
                raise RuntimeError(
                    f"forward: lora_dropout={dropout.p} in training, which a sampler does not "
                    "have; set it to 0"
                )
        result: Tensor = self.base_layer(x, _weight=self.merged_weight())
        return result

    @torch.no_grad()
    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        adapters = [a for a in check_adapters_to_merge(self, adapter_names) if a in self.lora_A]
        if not adapters:
            return
        weight = self.base_layer.weight
        if is_dtensor(weight):
            raise RuntimeError(
                "merge: FSDP2 has sharded the weight; use samebits.transformers.full_state_dict"
                "(model, merged=True)"
            )
        merged = self.merged_weight(adapters)
        if safe_merge and not merged.isfinite().all():
            raise ValueError(f"merge: the adapters {adapters} give a weight that is not finite")
        if not self.merged:
            self._unmerged = weight.detach().to("cpu", copy=True)
        weight.data.copy_(merged)
        self.merged_adapters.extend(adapters)

    def unmerge(self) -> None:
        """Subtracting the adapters would not give the weight's bits back."""
        if self._unmerged is not None:
            self.base_layer.weight.data.copy_(self._unmerged)
        self._unmerged = None
        self.merged_adapters.clear()

    def update_layer(self, adapter_name: str, *arguments: Any, **options: Any) -> None:
        super().update_layer(adapter_name, *arguments, **options)
        check(adapter_name, self)
        self.agree(adapter_name)

    @torch.no_grad()
    def agree(self, adapter: str) -> None:
        """Ranks draw their own initial values, and all take those of the first."""
        group = self.base_layer.group
        for weight in self.lora_A[adapter].weight, self.lora_B[adapter].weight:
            if group is not None and not weight.is_meta:
                weight.copy_(group.all_gather(weight[None].to(group.device))[0])


def take_over(name: str, layer: Any) -> None:
    check(name, layer)
    layer.__class__ = Linear
    for adapter in layer.lora_A:
        layer.agree(adapter)
