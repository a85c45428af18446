"""Gives an operator its fake kernel and its gradient.

A fake kernel gives the result without its values, for torch.compile and the meta device. It checks
what a shape depends on, and the real kernel checks the rest when it runs.

Gradients repeat on one device and shape, but the laws do not cover them. They are made of
differentiable steps, so they can be differentiated again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import schema_arguments, short_name
from . import _host as _host  # loads the operators

Gradients = tuple[Tensor | None, ...]


def operator(
    name: str,
    fake: Callable[..., Any],
    backward: Callable[..., Gradients] | None = None,
    keep: Callable[..., None] | None = None,
) -> Any:
    """`torch.ops.samebits.<name>`. `keep` saves what `backward` needs."""
    op = getattr(torch.ops.samebits, name).default
    torch.library.register_fake(op, on_one_device(op, fake))
    if backward is not None:
        torch.library.register_autograd(op, backward, setup_context=keep)
    return op


def require_one_device(op: Any, arguments: Sequence[Any]) -> None:
    """One tensor on the meta device is enough to bring a call to a fake kernel, whose result beside
    the others would be memory that nothing has written."""
    named = zip(schema_arguments(op), arguments, strict=False)
    tensors = [(argument.name, x) for argument, x in named if isinstance(x, Tensor)]
    for name, x in tensors[1:]:
        first, device = tensors[0][0], tensors[0][1].device
        if x.device != device:
            raise RuntimeError(
                f"{short_name(op)}: {name} is on {x.device}, but {first} is on {device}"
                + "; a meta tensor has no values, so load it first"
                * ("meta" in (x.device.type, device.type))
            )


def on_one_device(op: Any, fake: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*arguments: Any) -> Any:
        require_one_device(op, arguments)
        return fake(*arguments)

    return checked


def fake_like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def keep_tensors(count: int) -> Callable[..., None]:
    """Keeps the first `count` inputs, which are tensors, and the others as settings."""

    def keep(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.settings = inputs[count:]

    return keep


def sum_to(gradient: Tensor, like: Tensor) -> Tensor:
    """Undoes broadcasting."""
    return gradient.sum_to_size(like.shape).to(like.dtype)


def no_gradients(ctx: Any, *gradients: Tensor) -> Gradients:
    return (None,) * len(ctx.needs_input_grad)


def end_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, ...]) -> None:
    """At an operator's first two results, such as a quantized tensor's data and scale."""
    ctx.mark_non_differentiable(*((output,) if isinstance(output, Tensor) else output[:2]))
    ctx.set_materialize_grads(False)
