"""Whole models from Hugging Face's transformers, with the same logits on any batch, world size and
device."""

from typing import TypeVar as _TypeVar

import torch as _torch

from .distributed._group import Group as _Group

__all__ = ["convert"]

_Model = _TypeVar("_Model", bound=_torch.nn.Module)


def convert(model: _Model, group: _Group | None = None, *, shards: int | None = None) -> _Model:
    """Makes a model run on samebits' kernels, in place, and returns it.

    It takes Llama, Mistral without a sliding window, Qwen2, Qwen3 and SmolLM3.

    With a `group`, the model becomes tensor parallel. Each rank converts its own copy, and keeps
    its part of the heads and of the MLP on the group's device.

    `shards` is the number of slices in which `o_proj` and `down_proj` sum. Models with the same
    `shards` give the same logits. It is saved in the config, and a saved value is the default.
    If none was saved, it is required with a group and is 1 without one.

    Its `generate` also takes `seeds`, an integer for each row, and then draws with
    `samebits.sample`.

    Parameters keep their names, and `load_state_dict` takes the whole model's or this rank's.
    Modules keep their hooks and wrappers. What cannot be kept, or cannot keep the laws, is refused
    by name, and the model is then left as it was.
    """
    import transformers  # only this needs it

    # Earlier static caches were told where to write by the attention that is replaced.
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 17):
        raise RuntimeError(f"convert: transformers is {transformers.__version__}; it needs 5.17")

    from .integrations.transformers import _conversion

    _conversion.convert(model, group, shards)
    return model
