"""Which of a model's projections are quantized, and by which schemes."""

import dataclasses
from collections.abc import Callable, Sequence

from ...ops._quantized import SHARING
from .._description import LayerSpec


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The schemes of a projection's operands. That of x never looks at another token."""

    weight: str
    x: str
    #: What checkpoints call the weight's scale, and a static scale of x.
    scale_names: tuple[str, str] = ("weight_scale", "input_scale")

    @property
    def group_size(self) -> int:
        """A shard has to be a whole number of these."""
        return max(SHARING[scheme][1] or 1 for scheme in (self.weight, self.x))


#: From a projection's name, such as "model.layers.0.mlp.up_proj". None leaves it as it is.
Plan = Callable[[str], Recipe | None]

#: What `quant=` takes: the weight's scheme.
RECIPES = {
    "block": Recipe("block", "group"),
    "token": Recipe("token", "token"),
    "tensor": Recipe("tensor", "token"),
    "group": Recipe("group", "group"),
    "mxfp8": Recipe("mxfp8", "mxfp8"),
}


def named_plan(op: str, quant: object) -> Plan:
    if not isinstance(quant, str) or quant not in RECIPES:
        is_static = not isinstance(quant, str) or quant == "static"
        raise RuntimeError(
            f"{op}: quant={quant!r}; expected one of {list(RECIPES)}"
            + ". Static scales come only from a checkpoint" * is_static
        )
    return lambda name: RECIPES[quant]


def check_shards(op: str, plan: Plan, specs: Sequence[LayerSpec], shards: int) -> None:
    """A shard's edge must not fall among values that share a scale."""
    way_out = "use a 16-bit checkpoint, and do not ask to quantize it"
    if any(spec.experts for spec in specs):
        raise RuntimeError(
            f"{op}: the model has experts, and only dense models run in FP8; {way_out}"
        )
    if any(spec.delta for spec in specs):
        raise RuntimeError(f"{op}: the model has linear attention, which has no FP8; {way_out}")
    sums = [
        (name, width, recipe.group_size)
        for index, spec in enumerate(specs)
        for name, width in (
            ("self_attn.o_proj", spec.attention.heads * spec.attention.head_size),
            ("mlp.down_proj", spec.mlp.features if spec.mlp else 0),
        )
        if (recipe := plan(f"model.layers.{index}.{name}"))
    ]
    for name, width, size in sums:
        if shards > 1 and width % (shards * size) != 0:
            heads = specs[0].attention.heads
            fitting = [
                n
                for n in range(1, heads + 1)
                if n == 1 or (heads % n == 0 and all(k % (n * s) == 0 for _, k, s in sums))
            ]
            raise RuntimeError(
                f"{op}: shards={shards} cuts the {width} inputs of {name} inside a group of {size} "
                f"that shares a scale; use shards in {fitting}, or weights with a scale for each "
                "channel (quant='token'), which take any"
            )
