"""The text model inside a multimodal checkpoint, which is all of it that samebits runs."""

import re
from typing import Any

from ._description import Family

# Files have the first name of the text model, and transformers' modules the second.
_TEXT = re.compile(r"^(?:language_model\.(?=model\.|lm_head\.)|(model\.)language_model\.)")
_VISION = re.compile(r"(model\.)?(vision_tower|visual|multi_modal_projector)\.")


def text_name(name: str) -> str:
    """What the text model alone would call a tensor."""
    return _TEXT.sub(r"\1", name)


def is_for_images(name: str) -> bool:
    return _VISION.match(name) is not None


def check_text_config(op: str, family: Family, config: Any) -> None:
    if (cap := family.logit_cap(config)) is not None:
        raise RuntimeError(
            f"{op}: final_logit_softcapping={cap} in a multimodal model, which transformers does "
            "not apply and vLLM does; set it to None"
        )
