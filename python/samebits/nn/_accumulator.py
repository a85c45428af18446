"""What a model's layers share while `samebits.Gradients` sums their gradients."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..distributed._group import Group
from ..distributed._integers import whole_sum
from ..ops._exact_sums import Sums, with_receiver
from ._sequences import Sequences

ATTRIBUTE = "_samebits_accumulator"


def refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"Gradients: {reason}")


class Accumulator:
    def __init__(self, parameters: Iterable[Tensor], unit_exponent: int) -> None:
        self.unit_exponent = unit_exponent
        #: None for a parameter that no layer has used yet.
        self.sums: dict[Tensor, Sums | None] = dict.fromkeys(parameters)
        #: Those of the model's latest call.
        self.latest: Sequences | None = None
        #: The layers after the decoder, which may be called on any of its results.
        self.heads: set[torch.nn.Module] = set()
        self._results: dict[StorageWeakRef, Sequences] = {}
        #: Whether a position of padding has had a gradient, if any has been looked at.
        self.has_loss_on_padding: Tensor | None = None

    def __reduce__(self) -> Any:
        """A copy of the model has ordinary gradients."""
        return tuple, ()

    def clear(self, closes: bool = False) -> None:
        self.has_loss_on_padding = None
        for sums in filter(None, self.sums.values()):
            sums.clear()
            sums.is_closed |= closes

    @property
    def sequences(self) -> Sequences:
        if self.latest is None:
            refuse("a layer was called alone; call the whole model")
        return self.latest

    def note_result(self, hidden: Tensor) -> None:
        """Of the latest call of the decoder."""
        self._results = {key: kept for key, kept in self._results.items() if not key.expired()}
        self._results[StorageWeakRef(hidden.untyped_storage())] = self.sequences

    def sequences_of(self, layer: torch.nn.Module, x: Tensor) -> Sequences:
        """Those whose tokens are the rows of a layer's input."""
        is_head, found = layer in self.heads, self.latest
        if is_head:
            found = self._results.get(StorageWeakRef(x.untyped_storage()))
        if (
            found is None
            or x.shape[:-1].numel() != found.tokens
            or (is_head and not x.is_contiguous())
        ):
            refuse(
                "a layer cannot tell whose tokens it is given. Call the whole model, or "
                "give its head the decoder's whole result as it is. In place of logits_to_keep, "
                "use samebits.transformers.token_logprobs with labels"
            )
        return found

    def watch_padding(self, x: Tensor, sequences: Sequences) -> None:
        """Of a tensor that has a row for each token. Padding is in no weight's chains, so a loss
        that depended on it would get wrong gradients."""
        if sequences.padding is not None and x.grad_fn is not None:
            x.register_hook(functools.partial(self._see_padding, sequences.padding))

    def _see_padding(self, padding: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None:  # a NaN is left to show in the gradients
            found = (gradient.flatten(0, -2)[padding].abs() > 0).any()
            earlier = self.has_loss_on_padding
            self.has_loss_on_padding = found if earlier is None else found | earlier

    def sums_of(
        self,
        parameter: Tensor | None,
        shape: Iterable[int] | None = None,
        collect: Callable[[Tensor], Tensor] | None = None,
    ) -> Sums | None:
        """None if it is not trained. The other arguments are those of `Sums`."""
        if parameter is None or not parameter.requires_grad:
            return None
        if parameter not in self.sums:
            refuse(
                "the model has gained a parameter since; add adapters and replace "
                "weights first, and do not shard it with FSDP2"
            )
        if self.sums[parameter] is None:
            shape = parameter.shape if shape is None else shape
            self.sums[parameter] = Sums(tuple(shape), self.unit_exponent, collect)
        return self.sums[parameter]

    def stand_in(
        self,
        parameter: Tensor,
        use: Callable[[Tensor], Tensor],
        *,
        pick: Callable[[Tensor], Tensor] | None = None,
        group: Group | None = None,
    ) -> Tensor:
        """`use(parameter)`, which only casts, with its sums for a receiver. The ranks of a `group`
        each have the whole parameter and some of its terms. They may each `pick` other values."""
        values = parameter.detach() if pick is None else pick(parameter.detach())
        collect = None
        if pick is not None or group is not None:
            collect = functools.partial(put_back, parameter.shape, pick, group)
        return with_receiver(use(values), self.sums_of(parameter, values.shape, collect))


def put_back(
    shape: torch.Size, pick: Callable[[Tensor], Tensor] | None, group: Group | None, sums: Tensor
) -> Tensor:
    """Sums for the values that each rank has picked from a tensor, as those of the tensor."""
    if pick is not None:
        places = pick(torch.arange(shape.numel(), device=sums.device).view(shape)).flatten()
        sums = sums.new_zeros(shape.numel()).index_add_(0, places, sums.flatten()).view(shape)
    return whole_sum(group, sums)


def accumulator_of(module: torch.nn.Module) -> Accumulator | None:
    """If this call of the module is to add to one."""
    return (torch.is_grad_enabled() and getattr(module, ATTRIBUTE, None)) or None
