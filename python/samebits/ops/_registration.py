"""Gives an operator its fake kernel and its gradient.

A fake kernel gives the result without its values, for torch.compile and the meta device. It checks
what a shape depends on, and the real kernel checks the rest when it runs.

A gradient is made of samebits' own operators, and of steps that are exact or one IEEE operation, so
it has the same bits on any device.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._torch_compat import BelowAutograd, bare_apply, bare_call, schema_arguments, short_name
from . import _host as _host  # loads the operators
from ._library import RECORDERS, call_below_autograd

Gradients = tuple[Tensor | None, ...]

#: The attribute of a tensor that says where its gradient goes. See `_exact_sums.py`.
RECEIVER = "_samebits_receiver"

LIBRARY = torch.library.Library("samebits", "FRAGMENT")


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
        RECORDERS[id(op)] = _recorder(op, backward, keep)
    return op


def _recorder(op: Any, backward: Callable[..., Gradients], keep: Callable[..., None] | None) -> Any:
    run = bare_call(op)

    def forward(ctx: Any, *arguments: object) -> Any:
        with BelowAutograd():
            result = run(*arguments)
        if keep is not None:
            keep(ctx, arguments, result)
        return result

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    name = "Samebits" + short_name(op).title().replace("_", "")
    return bare_apply(type(name, (torch.autograd.Function,), methods))


def python_operator(schema: str, run: Callable[..., Any], *others: Any) -> Any:
    """Defines an operator with `run` as its kernel. The other arguments are those of `operator`."""
    name = LIBRARY.define(schema)
    LIBRARY.impl(name, functools.partial(call_below_autograd, run), "CompositeExplicitAutograd")
    return operator(name, *others)


def gradient_operator(
    name: str, fake: Callable[..., Any], formula: Callable[..., Any], tensors: int
) -> Any:
    """The kernel of a backward pass, whose first arguments are that many tensors. Second
    derivatives are PyTorch's, of `formula`: the same function in its operations, in fp32."""

    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            wide = [x if x is None else x.to(torch.float32, copy=True) for x in ctx.saved_tensors]
            pairs = zip(formula(*wide, *ctx.settings), gradients, strict=True)
            total: Any = sum((y * gradient).sum() for y, gradient in pairs if y is not None)
        wanted = {i: x for i, x in enumerate(wide) if x is not None and ctx.needs_input_grad[i]}
        found = torch.autograd.grad(
            total, list(wanted.values()), create_graph=is_recorded, allow_unused=True
        )
        by_place = dict(zip(wanted, found, strict=True))
        return tuple(map(by_place.get, range(len(ctx.needs_input_grad))))

    return operator(name, fake, backward, keep_tensors(tensors))


def refuse_second_derivative(name: str) -> Callable[..., NoReturn]:
    def backward(*_: object) -> NoReturn:
        raise RuntimeError(f"{name}: its gradient cannot be differentiated again")

    return backward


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


def receiver_of(x: Tensor | None) -> Any:
    return getattr(x, RECEIVER, None)


def keep_tensors(count: int) -> Callable[..., None]:
    """Keeps the first `count` inputs, which are tensors, and the others as settings."""

    def keep(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.settings, ctx.receivers = inputs[count:], [*map(receiver_of, inputs[:count])]

    return keep


def no_gradients(ctx: Any, *gradients: Tensor) -> Gradients:
    return (None,) * len(ctx.needs_input_grad)


def end_gradient(ctx: Any, inputs: tuple[Any, ...], output: Tensor | tuple[Tensor, ...]) -> None:
    """At an operator's first two results, such as a quantized tensor's data and scale."""
    ctx.mark_non_differentiable(*((output,) if isinstance(output, Tensor) else output[:2]))
    ctx.set_materialize_grads(False)
