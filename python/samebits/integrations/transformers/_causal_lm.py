"""What a family's `ForCausalLM` does around its decoder, where that cannot keep the laws."""

import functools
import inspect
import sys
from typing import Any

from torch import Tensor
from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils.generic import can_return_tuple

from ...models._description import Family
from ...models._families import FAMILIES
from ...ops._activations import softcap
from ._stock import class_name, stock_class


def _capped(model: Any, logits: Tensor) -> Tensor:
    cap = model.config.final_logit_softcapping
    return logits if cap is None else softcap(logits, cap)


def _kept(hidden: Tensor, kept: int | Tensor) -> Tensor:
    return hidden[:, -kept:] if isinstance(kept, int) else hidden[:, kept]


def _forward_like(stock: Any) -> Any:
    """Its own would cap the logits with PyTorch's tanh, which differs between devices."""
    names = list(inspect.signature(stock).parameters)[1:]
    # Later releases take more forms of `logits_to_keep`, and have a function for them.
    keep = getattr(sys.modules[stock.__module__], "slice_logits_to_keep", _kept)

    def forward(self: Any, *positional: Any, **named: Any) -> Any:
        arguments = {names[i]: value for i, value in enumerate(positional)} | named
        labels, kept = arguments.pop("labels", None), arguments.pop("logits_to_keep", 0)
        outputs = dict(self.model(**arguments, return_dict=True).items())
        logits = self._capped(self.lm_head(keep(outputs.pop("last_hidden_state"), kept)))
        if labels is not None:
            outputs["loss"] = self.loss_function(logits, labels, logits.shape[-1], **arguments)
        return CausalLMOutputWithPast(logits=logits, **outputs)

    return functools.wraps(stock)(can_return_tuple(forward))


@functools.cache
def _class_for(family: Family) -> Any:
    """It has the stock one's name, which `save_pretrained` writes into the config."""
    stock, methods = stock_class(family, "ForCausalLM"), {}
    if family.caps_logits:
        methods = {"forward": _forward_like(stock.forward), "_capped": _capped}
    if "prepare_inputs_for_generation" in vars(stock):
        # Phi-3's drops the cache where LongRoPE would switch its factors.
        methods["prepare_inputs_for_generation"] = GenerationMixin.prepare_inputs_for_generation
    return type(stock.__name__, (stock,), {"__module__": __name__, **methods}) if methods else stock


def __getattr__(name: str) -> Any:
    """Lets pickle find those classes."""
    for family in FAMILIES.values():
        if name == class_name(family, "ForCausalLM"):
            return _class_for(family)
    raise AttributeError(name)


def check(model: Any, family: Family) -> None:
    stock = stock_class(family, "ForCausalLM")
    is_changed = type(model) is not stock or "forward" in vars(model)
    if isinstance(model, stock) and is_changed and _class_for(family) is not stock:
        raise RuntimeError(
            f"convert: the model is a subclass of {stock.__name__} or has a patched forward, and "
            "samebits replaces some of that class's methods; wrap or patch it after converting"
        )


def adapt(model: Any, family: Family) -> None:
    if type(model) is stock_class(family, "ForCausalLM"):
        model.__class__ = _class_for(family)
