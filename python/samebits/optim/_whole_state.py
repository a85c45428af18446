"""An optimizer's state for the undivided model, from the parts that ranks hold, and back."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._torch_compat import WRAPPER_NAMES, is_dtensor
from ..nn._divisible import is_part
from ..nn._slices import Slice, slices_of
from ..nn._state import owners, reshard, whole

#: Of the format. A later one must still read this.
VERSION = 1


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"AdamW: {reason}")


class _Place(NamedTuple):
    """Where one of the optimizer's tensors lies in the model."""

    name: str
    parameter: Any
    #: Its layer if ranks divide it, and its slice if replicas do.
    layer: Any
    cut: Slice | None

    def whole_of(self, own: Tensor) -> Tensor:
        own = whole(own) if self.cut is None else self.cut.join(own)
        own = own if self.layer is None else self.layer._gathered_whole(own)
        return own.to("cpu", copy=True)

    def part_of(self, given: Tensor) -> Tensor:
        parameter = self.parameter
        shape = parameter.shape if self.layer is None else self.layer._whole_shape(parameter)
        if given.shape != tuple(shape):
            _refuse(
                f"the state of {self.name} has shape {list(given.shape)}; expected {list(shape)}"
            )
        given = given if self.layer is None else self.layer.local_slice(given)
        if is_dtensor(parameter):
            from torch.distributed.tensor import distribute_tensor

            spread = parameter.device_mesh, parameter.placements
            return distribute_tensor(given, *spread, src_data_rank=None)
        return given if self.cut is None else self.cut.cut(given)


def _places(optimizer: Any, model: Any) -> dict[Tensor, _Place]:
    if not isinstance(model, torch.nn.Module):
        _refuse(f"model is a {type(model).__name__}; pass the model whose parameters these are")
    reshard(model)
    model = model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model
    names = {p: WRAPPER_NAMES.sub("", name) for name, p in model.named_parameters()}
    modules, places = owners(model), {}
    own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for tensor, cut in zip(own, slices_of(own), strict=True):
        cut = cut if cut is not None and tensor is cut.own else None
        if (parameter := tensor if cut is None else cut.whole) not in names:
            _refuse("it has a parameter that is not the model's")
        layer = modules[parameter] if is_part(modules[parameter], parameter) else None
        places[tensor] = _Place(names[parameter], parameter, layer, cut)
    return places


def _names(optimizer: Any, places: dict[Tensor, _Place]) -> list[list[str]]:
    """Of each group's parameters."""
    return [[places[tensor].name for tensor in group["params"]] for group in optimizer.param_groups]


def _groups(groups: list[dict[str, Any]], names: list[list[str]]) -> list[dict[str, Any]]:
    """Their settings, with those names for their parameters."""
    return [
        {key: x for key, x in group.items() if key not in ("params", "param_names")}
        | {"params": own}
        for group, own in zip(groups, names, strict=True)
    ]


@torch.no_grad()
def gather(optimizer: Any, model: Any) -> dict[str, Any]:
    places = _places(optimizer, model)
    state = {
        place.name: {
            key: value.clone() if key == "step" else place.whole_of(value)
            for key, value in sorted(optimizer.state[tensor].items())
        }
        for tensor, place in places.items()
        if optimizer.state.get(tensor)
    }
    groups = _groups(optimizer.param_groups, _names(optimizer, places))
    return {"version": VERSION, "state": state, "param_groups": groups}


def own_part(optimizer: Any, model: Any, given: Any) -> dict[str, Any]:
    """As `load_state_dict` takes it."""
    if (version := given.get("version") if isinstance(given, dict) else None) is None:
        _refuse("this is not a full_state_dict; load one rank's state with load_state_dict")
    if version != VERSION:
        _refuse(f"the state has version {version!r}, and this samebits reads {VERSION}; upgrade it")
    places = _places(optimizer, model)
    names = _names(optimizer, places)
    own, saved = (
        {(name, number) for number, group in enumerate(groups) for name in group}
        for groups in (names, [group["params"] for group in given["param_groups"]])
    )
    for name, number in sorted(own ^ saved):
        sides = ("optimizer", "state") if (name, number) in own else ("state", "optimizer")
        _refuse(f"the {sides[0]} has {name!r} in group {number}, and the {sides[1]} has not")
    state = {
        place.name: {
            key: value if key == "step" else place.part_of(value)
            for key, value in given["state"][place.name].items()
        }
        for place in places.values()
        if place.name in given["state"]
    }
    return {"state": state, "param_groups": _groups(given["param_groups"], names)}


def restored(parameter: Tensor, state: dict[str, Any], name: str) -> dict[str, Tensor]:
    """A copy of one parameter's state, as a step needs it."""
    result = {"step": torch.tensor(int(state["step"]), device="cpu")}
    for key in state.keys() - result.keys():
        if state[key].shape != parameter.shape:
            _refuse(
                f"{key} of {name} has shape {list(state[key].shape)}; expected "
                f"{list(parameter.shape)}. To change the layout, use full_state_dict"
            )
        if key == "master" and parameter.dtype == torch.float32:
            _refuse(f"{name} is fp32, and its saved master would be lost; use the type that it had")
        layout = {"memory_format": torch.contiguous_format, "copy": True}
        result[key] = state[key].to(parameter.device, torch.float32, **layout)
    return result
