"""AdamW in one kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..nn._state import local
from ..ops._exact_sums import ADAMW
from ..ops._library import FLOATS, call
from . import _whole_state


def _names(parameter: Tensor, group: dict[str, Any]) -> list[str | None]:
    """Of a parameter's tensors, as the kernel takes them."""
    master = None if parameter.dtype == torch.float32 else "master"
    return ["exp_avg", "exp_avg_sq", master, "max_exp_avg_sq" if group["amsgrad"] else None]


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW`, with the same bits on any device and however ranks divide the
    parameters. It takes the same arguments.

    Its state is in fp32. For a parameter of 16 bits that includes a `master` copy, which takes the
    updates and is then rounded. A value that is changed from outside replaces its master.

    Each parameter's step is one fused kernel, so `foreach` and `fused` have no effect.
    `capturable` and `differentiable` are refused.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if capturable or differentiable:
            raise RuntimeError(
                "AdamW: its steps are counted on the host and have no gradient; leave out "
                "capturable and differentiable"
            )
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a `.grad`. If one is refused, none is changed."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        work = [
            (p, group) for group in self.param_groups for p in group["params"] if p.grad is not None
        ]
        for parameter, _ in work:
            gradient = parameter.grad
            if (
                parameter.dtype not in FLOATS
                or gradient.dtype != parameter.dtype
                or gradient.is_sparse
            ):
                raise RuntimeError(
                    f"AdamW: a parameter is {parameter.dtype} and its gradient {gradient.dtype}, "
                    f"{gradient.layout}; expected dense bf16, fp16 or fp32 for both"
                )
        for parameter, group in work:
            self._update(parameter, group)
        return loss

    def _update(self, parameter: Any, group: dict[str, Any]) -> None:
        state, names = self.state[parameter], _names(parameter, group)
        for name in filter(None, names):
            if name not in state:
                state[name] = torch.zeros_like(
                    parameter, dtype=torch.float32, memory_format=torch.contiguous_format
                )
        count = int(state.get("step", 0)) + 1
        weight = local(parameter)
        updated, gradient = weight.contiguous(), local(parameter.grad).contiguous()
        tensors = [name and local(state[name]) for name in names]
        settings = map(float, (group["lr"], *group["betas"], group["eps"], group["weight_decay"]))
        call(ADAMW, updated, gradient, *tensors, count, *settings, group["maximize"])
        if updated is not weight:
            weight.copy_(updated)
        state["step"] = torch.tensor(count, device="cpu")
        torch.autograd.graph.increment_version(parameter)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's own state from the same layout, or `torch.optim.AdamW`'s."""
        if "version" in state_dict:
            raise RuntimeError("AdamW: this state is a whole model's; use load_full_state_dict")
        saved = (key for group in state_dict["param_groups"] for key in group["params"])
        own = (parameter for group in self.param_groups for parameter in group["params"])
        states = {
            parameter: _whole_state.restored(
                parameter, state_dict["state"][key], f"parameter {key}"
            )
            for key, parameter in zip(saved, own, strict=False)
            if key in state_dict["state"]
        }
        # PyTorch would round the state to its parameter's type.
        super().load_state_dict(state_dict | {"state": {}})
        self.state.update(states)

    def full_state_dict(self, model: torch.nn.Module) -> dict[str, Any]:
        """The state of the undivided model's parameters, by their names and on the CPU, for
        `torch.save`. It does not depend on the layout. Every rank of every replica calls this."""
        return _whole_state.gather(self, model)

    def load_full_state_dict(self, model: torch.nn.Module, state: dict[str, Any]) -> None:
        """Takes this rank's part of a `full_state_dict` from any layout. Load the model's weights
        too, before or after."""
        self.load_state_dict(_whole_state.own_part(self, model, state))
