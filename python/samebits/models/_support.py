"""Which described layers the decoder can build, and how many shards they can have."""

from typing import Any

from ..distributed._parallel_linear import shards_per_rank
from ..ops._attention import HEAD_SIZES
from ._description import Family, LayerSpec
from ._layout import Layout
from ._mlp import activations


def _problem(spec: LayerSpec, shards: int) -> str | None:
    window, known = spec.attention.window, list(activations(spec.mlp))
    if window is not None and window < 1:
        return f"sliding_window={window}; expected at least 1, or None"
    if spec.mlp.activation not in known:
        return f"the activation is {spec.mlp.activation!r}; expected one of {known}"
    if spec.attention.head_size not in HEAD_SIZES:
        return f"the head size is {spec.attention.head_size}; expected one of {HEAD_SIZES}"
    if not isinstance(shards, int) or shards < 1:
        return f"shards={shards!r}; expected an integer of at least 1"
    heads, features = spec.attention.heads, spec.mlp.features
    fitting = [n for n in range(1, heads + 1) if heads % n == 0 and features % n == 0]
    if shards not in fitting:
        return (
            f"shards={shards} does not divide both the {heads} heads and intermediate_size="
            f"{features}; use one of {fitting}"
        )
    return None


def checked_layers(op: str, family: Family, config: Any, layout: Layout) -> list[LayerSpec]:
    """The config's layers. Raises, in the name of `op`, if any cannot keep the laws."""
    specs = [family.layer(config, index) for index in range(config.num_hidden_layers)]
    ranks = 1 if layout.group is None else layout.group.world_size
    for spec in dict.fromkeys(specs):
        if problem := _problem(spec, layout.shards):
            raise RuntimeError(f"{op}: {problem}")
        shards_per_rank(spec.attention.heads, layout.shards, ranks)
    known = ["full_attention", "sliding_attention"]
    if others := set(getattr(config, "layer_types", None) or ()) - set(known):
        raise RuntimeError(f"{op}: layer_types has {min(others)!r}; expected one of {known}")
    if value := getattr(config, "use_bidirectional_attention", None):
        raise RuntimeError(f"{op}: use_bidirectional_attention={value!r}; expected a causal model")
    return specs
