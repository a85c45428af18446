"""A step's gradients, with the same bits on any layout."""

import contextlib
import functools
import hashlib
import math
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch_compat import has_gradient_hooks, is_dtensor, unwrapped
from ..distributed._group import Group
from ..distributed._integers import gathered, joined, own_sum, whole_sum
from ..models._decoder import Attention
from ..nn._accumulator import ATTRIBUTE, Accumulator, refuse
from ..nn._divisible import Divisible
from ..nn._slices import Slice, slices_of
from ..nn._state import checksum
from ..ops._exact_sums import READ_SUMS, UNIT_EXPONENTS
from ..ops._library import call

_DROPPED = (
    "Gradients: it was dropped before its first finish(), so the model has ordinary gradients "
    "again; keep it in a variable"
)


def _checked(model: Any) -> Any:
    """Without peft's wrapper."""
    from .transformers._adapters import is_peft_model, without_peft
    from .transformers._refusals import is_converted

    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        refuse("it takes the place of DDP; pass the model itself, and replicas=samebits.Group()")
    inner = without_peft(model) if unwrapped(model) is model else None
    if not is_converted(inner):
        refuse(
            f"the model is a {type(model).__name__}; expected one from "
            "samebits.transformers.convert, which is not compiled"
        )
    if is_peft_model(model) and any(c.is_prompt_learning for c in model.peft_config.values()):
        refuse("peft's learned prompts are summed over the batch by PyTorch; use LoRA")
    if any(map(is_dtensor, model.parameters())):
        refuse("FSDP2 adds gradients in floating point; use replicas= and sliced=True in its place")
    if any(isinstance(m, Attention) and "_exact_widths" not in vars(m) for m in model.modules()):
        refuse("samebits 0.1 has pickled this model; load its state dict into a new one")
    if any(p.is_meta or p.is_inference() for p in model.parameters()):
        refuse("the model is on the meta device or from inference_mode; load it for training")
    if any(getattr(module, ATTRIBUTE, None) for module in model.modules()):
        refuse("the model has one already; close that first")
    for name, parameter in model.named_parameters():
        if has_gradient_hooks(parameter):
            refuse(f"{name} has a hook, which would see no gradient; change .grad after finish()")
    return inner


def _checked_exponent(unit: float) -> int:
    fraction, above = math.frexp(unit) if isinstance(unit, (int, float)) else (0, 0)
    if fraction != 0.5 or above - 1 not in UNIT_EXPONENTS:
        refuse(f"unit={unit!r}; expected a power of two from 2**{UNIT_EXPONENTS[0]} to 1")
    return above - 1


def _refuse_ordinary(name: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        refuse(
            f"{name} gets a gradient from outside the model's converted layers, which would depend "
            "on the batch. Freeze it, or leave it out of the loss; for the head, use "
            "samebits.transformers.token_logprobs"
        )


class Gradients:
    """Sums a converted model's gradients so that they depend only on the step's sequences and on
    each token's loss: not on their order, padding, packing or micro-batches, nor on the number of
    replicas, the tensor-parallel world or the device.

    While it is open, each `backward()` adds to 64-bit integers and leaves `.grad` alone. `finish`
    then writes each `.grad`. Make it after the model is on its device and has its adapters.

    `replicas` is the data-parallel `Group`, whose ranks all have the same weights. Their gradients
    are summed, not averaged. With `sliced`, each replica gets only a slice of each gradient, for an
    optimizer that is made from `parameters()`.

    Terms are rounded to multiples of `unit`, a power of two. A term of 2**56 units, a total of
    2**62 and anything that is not finite give NaN.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        replicas: Group | None = None,
        *,
        sliced: bool = False,
        unit: float = 2.0**-44,
    ) -> None:
        from .transformers._exact import add_checks
        from .transformers._stock import decoder_of

        inner, exponent = _checked(model), _checked_exponent(unit)
        decoder = decoder_of(inner)
        self._named = dict(model.named_parameters())
        groups = (module.group for module in model.modules() if isinstance(module, Divisible))
        self._peers = next(filter(None, groups), None)
        self._replicas = self._checked_replicas(replicas, (exponent, bool(sliced)), decoder)
        self._accumulator = Accumulator(self._named.values(), exponent)
        self._accumulator.heads = set(model.modules()) - set(decoder.modules())
        self._slices = {p: Slice(p, self._replicas) for p in self._named.values() if sliced}
        self._undo = contextlib.ExitStack()
        self._close = weakref.finalize(self, self._undo.close)
        self._warn = weakref.finalize(self, warnings.warn, _DROPPED)
        self._warn.atexit = False
        self._undo.callback(self._accumulator.clear, closes=True)
        for module in model.modules():
            vars(module)[ATTRIBUTE] = self._accumulator
            self._undo.callback(vars(module).pop, ATTRIBUTE, None)
        add_checks(inner, decoder, self._undo)
        for name, parameter in self._named.items():
            if parameter.is_floating_point():
                self._guard(name, parameter)

    def _guard(self, name: str, parameter: Tensor) -> None:
        """Even a frozen one, which may be trained later."""
        is_trained = parameter.requires_grad
        hook = parameter.requires_grad_().register_hook(functools.partial(_refuse_ordinary, name))
        self._undo.enter_context(hook)
        parameter.requires_grad_(is_trained)

    def _checked_replicas(self, group: Any, settings: object, decoder: Any) -> Group | None:
        if group is not None and not isinstance(group, Group):
            refuse(f"replicas is a {type(group).__name__}; expected a samebits.Group")
        if group is None or group.world_size == 1:
            return None
        if group is self._peers:
            refuse("replicas is the group that divides the model; pass the data-parallel one")
        for name, parameter in self._named.items():
            if parameter.device != group.device:
                refuse(f"{name} is on {parameter.device}, but replicas is on {group.device}")
        kinds = [(name, p.shape, p.dtype, p.requires_grad) for name, p in self._named.items()]
        compared = {
            "unit, sliced or shards": (settings, decoder.config.samebits_shards),
            "parameters": kinds,
            "weights; load the same ones, and make adapters from one seed": int(
                checksum(self._named.values(), group.device)
            ),
        }
        digests = [hashlib.blake2b(repr(value).encode()).digest() for value in compared.values()]
        everyone = gathered(group, torch.tensor(list(map(list, digests)), dtype=torch.uint8))
        group.synchronize()
        for rank, differs in enumerate((everyone != everyone[0]).any(2).tolist()):
            if any(differs):
                refuse(f"replicas 0 and {rank} have different {[*compared][differs.index(True)]}")
        return group

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """What `finish` writes the `.grad` of: the model's parameters, or with `sliced` this
        replica's flat slices of them. After an optimizer's step on those, the replicas exchange
        them, so every replica has to take each step."""
        for name, whole in self._named.items():
            yield name, self._slices[whole].own if self._slices else whole

    def parameters(self) -> Iterator[Tensor]:
        """The same, without the names."""
        return (parameter for _, parameter in self.named_parameters())

    @torch.no_grad()
    def finish(self) -> None:
        """Sums over the replicas, replaces each `.grad`, and starts the next step's sums. Every
        rank of every replica calls it, even one that has had no sequences."""
        if not self._close.alive:
            refuse("it is closed")
        self._warn.detach()
        if not all(each.is_attached for each in self._slices.values()):
            refuse("the model was moved or cast after its slices were made; do that first")
        counts = self._counts()
        *have_terms, on_padding = counts[:, 0].tolist()
        self._synchronize()
        if on_padding:
            self.reset()
            refuse(
                "the loss depends on a position that is padding. After padding on the left, give "
                "the first real token the label -100 too, since the padding is what predicts it"
            )
        if not any(have_terms):
            refuse("there has been no backward pass since the last finish, on any replica")
        parts = self._named.values(), self.parameters(), have_terms, counts[:-1, 1:]
        for earlier in filter(None, slices_of(self._named.values())):
            earlier.own.grad = None
        for whole, given, has_terms, overflow in zip(*parts, strict=True):
            whole.grad = None
            if has_terms:
                own = self._own_gradient(whole, overflow.to(whole.device))
                is_whole = given is whole
                given.grad = (
                    joined(self._replicas, own, whole.shape) if is_whole else own[: len(given)]
                )
        self._synchronize()

    def _counts(self) -> Tensor:
        """For each parameter, of the ranks that have terms, and of those with an overflow. A last
        row counts those whose loss depends on padding."""
        device = next(iter(self._named.values())).device
        none = torch.full((1,), -1, device=device)
        found = (
            None if sums is None else sums.overflow for sums in self._accumulator.sums.values()
        )
        flags = torch.cat([none if flag is None else flag.to(device) for flag in found])
        counts = F.pad(torch.stack([flags >= 0, flags > 0], 1).long(), (0, 0, 0, 1))
        if (on_padding := self._accumulator.has_loss_on_padding) is not None:
            counts[-1] = on_padding
        return whole_sum(self._replicas, whole_sum(self._peers, counts))

    def _own_gradient(self, parameter: Tensor, overflow: Tensor) -> Tensor:
        sums = self._accumulator.sums[parameter]
        values = None if sums is None else sums.take()
        if values is None:
            values = parameter.new_zeros(parameter.shape, dtype=torch.int64)
        settings = overflow, self._accumulator.unit_exponent, parameter.dtype
        result: Tensor = call(READ_SUMS, own_sum(self._replicas, values), *settings)
        return result

    def _synchronize(self) -> None:
        for group in filter(None, (self._peers, self._replicas)):
            group.synchronize()

    def reset(self) -> None:
        """Drops what has been added since the last `finish`, as after a backward pass that has
        failed halfway."""
        self._accumulator.clear()

    def close(self) -> None:
        """Gives the model its ordinary backward pass again. So does leaving a `with` block."""
        self._warn.detach()
        self._close()

    def __enter__(self) -> "Gradients":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
