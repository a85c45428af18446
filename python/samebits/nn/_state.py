"""A model's tensors, which FSDP2 may have divided among processes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import is_dtensor


def whole(x: Any) -> Tensor:
    """Every process of a DTensor's mesh has to call this."""
    result: Tensor = x.full_tensor() if is_dtensor(x) else x
    return result


def local(x: Any) -> Tensor:
    """What this process holds of it."""
    result: Tensor = x.to_local() if is_dtensor(x) else x
    return result


def _row_sums(weight: Any) -> Tensor:
    """They wrap around, since a wider sum would first copy the weight."""
    own = local(weight)
    words: Tensor = torch.atleast_2d(own).contiguous().view(torch.uint8)
    words = words.view(torch.int16) if own.element_size() > 1 else words
    return words.sum(-1, dtype=words.dtype).flatten()


@torch.no_grad()
def checksum(weights: Iterable[Tensor], device: torch.device) -> Tensor:
    """One integer, by which ranks notice that their weights differ."""
    sums = torch.cat([_row_sums(weight).to(device) for weight in weights])
    return (sums * torch.arange(1, len(sums) + 1, device=device)).sum()[None]


def owners(model: torch.nn.Module) -> dict[Tensor, torch.nn.Module]:
    """Each parameter once, with a module that holds it."""
    return {own: module for module in model.modules() for own in module.parameters(recurse=False)}


def gather_own_state(module: torch.nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Lets a module that is not sharded load the state of one that is. `state` is a copy of the
    caller's, so only one module's tensors are whole at a time."""
    for name, own in (
        *module.named_parameters(recurse=False),
        *module.named_buffers(recurse=False),
    ):
        if prefix + name in state and not is_dtensor(own):
            state[prefix + name] = whole(state[prefix + name])


def reshard(model: torch.nn.Module) -> None:
    """After a call with no backward pass, FSDP2 leaves gathered copies in the parameters' place."""
    for module in model.modules():
        if hasattr(type(module), "reshard"):
            module.reshard()  # type: ignore[operator]
