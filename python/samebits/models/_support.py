"""Which described layers the decoder can build, and how many shards they can have."""

import math
from typing import Any

from ..distributed._parallel_linear import shards_per_rank
from ..ops._attention import HEAD_SIZES
from ..ops._convolution import CONVOLUTION_WIDTHS
from ..ops._delta_rule import DELTA_HEAD_SIZES
from ..ops._routing import MAX_CHOICES, MAX_EXPERT_SHARDS, MAX_EXPERTS
from ._description import DeltaSpec, ExpertsSpec, Family, LayerSpec
from ._layout import Layout
from ._mlp import activations

_SILU = "silu", "swish"


def _experts_problem(spec: ExpertsSpec) -> str | None:
    if spec.activation not in _SILU:
        return f"the experts' activation is {spec.activation!r}; expected 'silu'"
    if not 1 <= spec.chosen <= min(spec.count, MAX_CHOICES) or spec.count > MAX_EXPERTS:
        return (
            f"a token chooses {spec.chosen} of {spec.count} experts; expected 1 to {MAX_CHOICES} "
            f"of at most {MAX_EXPERTS}"
        )
    return None


def _delta_problem(spec: DeltaSpec) -> str | None:
    if spec.key_size not in DELTA_HEAD_SIZES or spec.value_size not in DELTA_HEAD_SIZES:
        return (
            f"linear attention's head sizes are {spec.key_size} and {spec.value_size}; expected "
            f"multiples of {DELTA_HEAD_SIZES.step} up to {DELTA_HEAD_SIZES[-1]}"
        )
    if spec.width not in CONVOLUTION_WIDTHS:
        return f"linear_conv_kernel_dim={spec.width}; expected one of {list(CONVOLUTION_WIDTHS)}"
    if spec.key_heads < 1 or spec.heads % spec.key_heads != 0:
        return f"linear attention's {spec.key_heads} key heads do not divide its {spec.heads} heads"
    return None


def _problem(spec: LayerSpec) -> str | None:
    window = spec.attention.window
    if window is not None and window < 1:
        return f"sliding_window={window}; expected at least 1, or None"
    if spec.mlp is not None and spec.mlp.activation not in (known := list(activations(spec.mlp))):
        return f"the activation is {spec.mlp.activation!r}; expected one of {known}"
    if spec.attention.head_size not in HEAD_SIZES:
        return f"the head size is {spec.attention.head_size}; expected one of {HEAD_SIZES}"
    if spec.delta is not None and spec.mlp is not None and spec.mlp.activation not in _SILU:
        return f"the convolution's activation is {spec.mlp.activation!r}; expected 'silu'"
    if spec.delta is not None and (problem := _delta_problem(spec.delta)):
        return problem
    return None if spec.experts is None else _experts_problem(spec.experts)


def _shards_problem(specs: list[LayerSpec], shards: int) -> str | None:
    if not isinstance(shards, int) or shards < 1:
        return f"shards={shards!r}; expected an integer of at least 1"
    cut = {f"the {s.attention.heads} heads": s.attention.heads for s in specs}
    cut |= {f"intermediate_size={s.mlp.features}": s.mlp.features for s in specs if s.mlp}
    cut |= {f"the {s.experts.count} experts": s.experts.count for s in specs if s.experts}
    key_heads = {s.delta.key_heads for s in specs if s.delta}
    cut |= {f"linear attention's {count} key heads": count for count in key_heads}
    common = math.gcd(*cut.values()) or shards  # a model may have no layers
    most = MAX_EXPERT_SHARDS if any(s.experts for s in specs) else common
    fitting = [n for n in range(1, most + 1) if common % n == 0]
    if shards in fitting:
        return None
    *others, last = cut
    return (
        f"shards={shards} does not divide {'both' if len(others) == 1 else 'all of'} "
        f"{', '.join(others)} and {last}; use one of {fitting}"
    )


def checked_layers(op: str, family: Family, config: Any, layout: Layout) -> list[LayerSpec]:
    """The config's layers. Raises, in the name of `op`, if any cannot keep the laws."""
    specs = [family.layer(config, index) for index in range(config.num_hidden_layers)]
    ranks = 1 if layout.group is None else layout.group.world_size
    for problem in *map(_problem, dict.fromkeys(specs)), _shards_problem(specs, layout.shards):
        if problem:
            raise RuntimeError(f"{op}: {problem}")
    for heads in {spec.attention.heads for spec in specs}:
        shards_per_rank(heads, layout.shards, ranks)
    if getattr(config, "topk_group", 1) != getattr(config, "n_group", 1):
        raise RuntimeError(
            f"{op}: topk_group={config.topk_group} of n_group={config.n_group} limits a token to "
            "some groups of experts, and the router has no kernel for that"
        )
    known = ["full_attention", "linear_attention" if family.is_hybrid else "sliding_attention"]
    if others := set(getattr(config, "layer_types", None) or ()) - set(known):
        raise RuntimeError(f"{op}: layer_types has {min(others)!r}; expected one of {known}")
    if value := getattr(config, "use_bidirectional_attention", None):
        raise RuntimeError(f"{op}: use_bidirectional_attention={value!r}; expected a causal model")
    return specs
