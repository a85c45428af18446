"""A multimodal model runs its text model on samebits' kernels, and takes no images."""

import functools
import inspect
from typing import Any

from ...ops._library import require

_NO_IMAGES = (
    "forward: a converted model takes text only, since an image's tokens see one another and "
    "its encoder runs PyTorch's kernels; leave out {}"
)


def prepare(
    names: list[str], model: Any, positional: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[()], dict[str, Any]]:
    """The hook before the `forward` that surrounds the text model's."""
    arguments = {names[i]: value for i, value in enumerate(positional)} | named
    for name in "pixel_values", "pixel_values_videos":
        if arguments.get(name) is not None:
            raise RuntimeError(_NO_IMAGES.format(name))
    if any(x is not None for x in (arguments.get("mm_encoder_outputs") or {}).values()):
        raise RuntimeError(_NO_IMAGES.format("mm_encoder_outputs"))
    if getattr(model, "rope_deltas", None) is not None:
        model.rope_deltas = None  # an earlier call's, from which it would make up positions
    if (kinds := arguments.pop("token_type_ids", None)) is not None:
        require((kinds != 1).all(), _NO_IMAGES.format("the tokens whose token_type_ids are 1"))
    mask = arguments.get("attention_mask")
    # transformers takes a dictionary of masks to be ready, and hands it on.
    masks = mask if isinstance(mask, dict) else {"full_attention": mask}
    return (), arguments | {"attention_mask": masks}


def adapt(base: Any) -> None:
    names = list(inspect.signature(base.forward).parameters)
    base.register_forward_pre_hook(functools.partial(prepare, names), with_kwargs=True)
