"""Keeps `save_pretrained` from writing one rank's part of a model as if it were all of it."""

from typing import Any

from ...nn import Experts
from ._layers import is_parallel
from ._override import Override


def is_divided(model: Any) -> bool:
    return any(map(is_parallel, model.modules()))


def _require_whole(model: Any, state: dict[str, Any] | None) -> None:
    shapes = {
        f"{name}.{key}": module._whole_shape(own)
        for name, module in model.named_modules()
        if is_parallel(module)
        for key, own in module.state_dict(keep_vars=True).items()
        if key in ("weight", "bias") or isinstance(module, Experts)
    }
    if state is None or any(k in state and state[k].shape != shape for k, shape in shapes.items()):
        raise RuntimeError(
            "save_pretrained: this rank has only its part of the model; on every rank call "
            "samebits.transformers.full_state_dict(model), and on one pass it as state_dict="
        )


def _save_model(model: Any, *arguments: Any, **options: Any) -> Any:
    _require_whole(model, options.get("state_dict"))
    return type(model).save_pretrained(model, *arguments, **options)


def _save_adapters(model: Any, *arguments: Any, **options: Any) -> Any:
    """LoRA's own matrices are whole on every rank, but peft may save more."""
    saves_biases = any(getattr(c, "bias", "none") != "none" for c in model.peft_config.values())
    copies = (module for name, module in model.named_modules() if name.endswith("modules_to_save"))
    if saves_biases or any(map(is_divided, copies)):
        _require_whole(model, options.get("state_dict"))
    return type(model).save_pretrained(model, *arguments, **options)


def guard_model(model: Any) -> None:
    model.save_pretrained = Override(model, _save_model)


def guard_adapters(model: Any) -> None:
    """For a `PeftModel`."""
    model.save_pretrained = Override(model, _save_adapters)
