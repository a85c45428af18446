"""Whole models from Hugging Face's transformers, with the same logits on any batch, world size and
device."""

from typing import Any as _Any
from typing import TypeVar as _TypeVar

import torch as _torch

from .distributed._group import Group as _Group

__all__ = ["convert", "full_state_dict", "token_logprobs"]

_Model = _TypeVar("_Model", bound=_torch.nn.Module)


def convert(
    model: _Model,
    group: _Group | None = None,
    *,
    shards: int | None = None,
    quant: str | None = None,
    compute_dtype: _torch.dtype | None = None,
    head_dtype: _torch.dtype | None = None,
) -> _Model:
    """Makes a model run on samebits' kernels, in place, and returns it.

    It takes the families that docs/models.md lists, such as Llama, Qwen3, Gemma 3 and Phi-4.

    With a `group`, the model becomes tensor parallel. Each rank converts its own copy, and keeps
    its part of the heads and of the MLP on the group's device.

    `shards` is the number of slices in which `o_proj` and `down_proj` sum. Models with the same
    `shards` give the same logits. It is saved in the config, and a saved value is the default.
    If none was saved, it is required with a group and is 1 without one.

    An FP8 checkpoint runs in FP8, as it was published. `quant` runs any other model's projections
    in FP8, and names their weights' scheme, such as "block". If no parameter requires a gradient,
    the weights are stored in FP8. Otherwise they stay as masters, which each call quantizes, with
    straight-through gradients. The logits are the same either way.

    With `compute_dtype`, each call casts the weights to that type, so a model with fp32 master
    weights has the bits of its bf16 or fp16 copy. With `head_dtype=torch.float32`, the logits are
    not rounded to 16 bits.

    It takes LoRA adapters from peft, before or after. Its `generate` also takes `seeds`, an integer
    for each row, and then draws with `samebits.sample`.

    Parameters keep their names, and `load_state_dict` takes the whole model's or this rank's.
    Modules keep their hooks and wrappers. What cannot be kept, or cannot keep the laws, is refused
    by name, and the model is then left as it was.
    """
    import transformers  # only this needs it

    # Earlier static caches were told where to write by the attention that is replaced.
    if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 17):
        raise RuntimeError(f"convert: transformers is {transformers.__version__}; it needs 5.17")

    from .integrations.transformers import _conversion

    _conversion.convert(model, group, shards, compute_dtype, head_dtype, quant)
    return model


def full_state_dict(model: _torch.nn.Module, *, merged: bool = False) -> dict[str, _torch.Tensor]:
    """A copy of the whole model's state on the CPU, however a group or FSDP2 has divided it.

    Every rank calls this, and gets all of it. Any copy of the model loads it, converted or not, and
    `save_pretrained` takes it as `state_dict=`. With `merged`, LoRA adapters are merged into the
    weights, under the names that those had before peft: that is what a sampler loads.
    """
    from .integrations.transformers import _gather

    return _gather.full_state_dict(model, merged)


def token_logprobs(
    model: _torch.nn.Module,
    input_ids: _torch.Tensor,
    *,
    labels: _torch.Tensor | None = None,
    temperature: float | _torch.Tensor = 1.0,
    return_entropy: bool = False,
    **inputs: _Any,
) -> _Any:
    """The log-probabilities of `input_ids[:, 1:]`, each after the tokens before it, with the
    sampler's bits and without holding all the logits.

    It calls `model(input_ids, **inputs)` with `samebits.token_logprobs` in the head's place. So
    pass the outermost model, if DDP, FSDP2 or peft wraps the converted one.

    `labels` is `input_ids` with -100 for the tokens to skip, such as the prompt's. Those, padding
    and the token after padding give 0. `temperature` is a number or a [batch, 1] tensor. With
    `return_entropy`, it returns the entropies too.
    """
    from .integrations.transformers import _scoring

    found = _scoring.of_text(model, input_ids, labels, temperature, return_entropy, inputs)
    return found if return_entropy else found[0]
