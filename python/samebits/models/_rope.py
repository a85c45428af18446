"""A model's RoPE frequencies. They are worked out in decimal, since `pow` differs between machines
in its last bit."""

import decimal
import math
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import torch
from torch import Tensor

from ._description import AttentionSpec, LayerSpec

_TURN = Decimal("6.283185307179586476925286766559005768394")


class Angles:
    """The arguments of the RoPE operator that follow q and k. Mixed precision would cast the
    frequencies if this were a tuple or a dataclass."""

    def __init__(self, positions: Tensor, frequencies: Tensor, factor: float) -> None:
        self.positions, self.frequencies, self.factor = positions, frequencies, factor


def _between_0_and_1(value: Decimal) -> Decimal:
    return min(max(value, Decimal(0)), Decimal(1))


def _llama3_slowing(settings: Mapping[str, Any], frequency: Decimal) -> Decimal:
    turns = settings["original_max_position_embeddings"] * frequency / _TURN
    low, high = (Decimal(settings[f"{end}_freq_factor"]) for end in ("low", "high"))
    return Decimal(turns < low) if low == high else _between_0_and_1((high - turns) / (high - low))


def _yarn_slowing(settings: Mapping[str, Any], head_size: int, pair: int) -> Decimal:
    def pair_that_turns(times: float) -> Decimal:
        period: Decimal = settings["original_max_position_embeddings"] / (Decimal(times) * _TURN)
        return head_size * period.ln() / (2 * Decimal(settings["rope_theta"]).ln())

    first = pair_that_turns(settings.get("beta_fast") or 32)
    last = pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = Decimal(math.floor(first)), Decimal(math.ceil(last))
    first, last = max(first, Decimal(0)), min(last, Decimal(head_size - 1))
    return _between_0_and_1((pair - first) / (last - first or Decimal("0.001")))


def _yarn_factor(settings: Mapping[str, Any], stretch: Decimal) -> Decimal:
    def growth(rate: float) -> Decimal:
        return 1 + Decimal(rate) * max(stretch, Decimal(1)).ln() / 10

    if settings.get("attention_factor") is not None:
        return Decimal(settings["attention_factor"])
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return growth(settings["mscale"]) / growth(settings["mscale_all_dim"])
    return growth(1)


def _longrope_factor(settings: Mapping[str, Any], stretch: Decimal) -> Decimal:
    if settings.get("attention_factor") is not None:
        return Decimal(settings["attention_factor"])
    trained = Decimal(settings["original_max_position_embeddings"])
    return (1 + max(stretch, Decimal(1)).ln() / trained.ln()).sqrt()


def _longrope_choice(op: str, config: Any) -> str:
    """transformers switches to the long factors for a whole batch, once any row in it is long. Here
    a model has one set for good."""
    choice = getattr(config, "samebits_longrope", None) or "short"
    if choice not in ("short", "long"):
        raise RuntimeError(f"{op}: samebits_longrope={choice!r}; expected 'short' or 'long'")
    return choice


def _turning(op: str, settings: Mapping[str, Any], spec: AttentionSpec) -> int:
    """How many values of a head turn."""
    share = settings.get("partial_rotary_factor") or 1
    count = int(spec.head_size * share)
    if share != 1 and not spec.partial_rope:
        raise RuntimeError(f"{op}: partial_rotary_factor={share}; expected 1 in this family")
    if count % 2 != 0 or not 0 < count <= spec.head_size:
        raise RuntimeError(
            f"{op}: partial_rotary_factor={share} turns {count} of a head's {spec.head_size} "
            "values; expected an even number of them"
        )
    return count


def _frequencies(
    op: str, config: Any, settings: Mapping[str, Any], turning: int
) -> tuple[list[float], float]:
    """LongRoPE lists a stretch for each frequency. The other kinds slow some share of each."""
    kind = settings["rope_type"]
    slowings: dict[str, Callable[[int, Decimal], Decimal]] = {
        "default": lambda *_: Decimal(0),
        "linear": lambda *_: Decimal(1),
        "llama3": lambda _, frequency: _llama3_slowing(settings, frequency),
        "yarn": lambda pair, _: _yarn_slowing(settings, turning, pair),
        "longrope": lambda *_: Decimal(1),
    }
    factors = {"yarn": _yarn_factor, "longrope": _longrope_factor}
    if kind == "dynamic":
        raise RuntimeError(
            f"{op}: rope_type={kind!r} follows the length of the longest row, so a token's bits "
            f"would depend on its batch; use one of {list(slowings)}"
        )
    if kind not in slowings:
        raise RuntimeError(f"{op}: rope_type={kind!r}; expected one of {list(slowings)}")
    with decimal.localcontext(decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN, traps=[])):
        stretch = Decimal(settings.get("factor") or 1)
        if kind in factors and settings.get("factor") is None:
            trained = settings["original_max_position_embeddings"]
            stretch = Decimal(config.max_position_embeddings) / trained
        stretches = [stretch] * (turning // 2)
        if kind == "longrope":
            name = f"{_longrope_choice(op, config)}_factor"
            stretches = [Decimal(value) for value in settings[name]]
            if (found := len(stretches)) != turning // 2:
                raise RuntimeError(f"{op}: {name} has {found} values; expected {turning // 2}")
        frequencies = []
        for pair, own in enumerate(stretches):
            frequency = (-2 * pair * Decimal(settings["rope_theta"]).ln() / turning).exp()
            slowed = slowings[kind](pair, frequency)
            frequencies.append(float(frequency * (1 - slowed + slowed / own)))
        return frequencies, float(factors[kind](settings, stretch)) if kind in factors else 1.0


class Rope(torch.nn.Module):
    """It moves with its model, and stays in fp32 when that is cast. Its errors name `op`."""

    #: The longest sequence that the frequencies are for, if a longer one would need others.
    longest: int | None = None

    def __init__(self, op: str, config: Any, spec: AttentionSpec, device: torch.device) -> None:
        super().__init__()
        settings = config.rope_parameters
        settings = settings if spec.layer_type is None else settings[spec.layer_type]
        self._values, self.factor = _frequencies(op, config, settings, _turning(op, settings, spec))
        if settings["rope_type"] == "longrope" and _longrope_choice(op, config) == "short":
            self.longest = settings["original_max_position_embeddings"]
        self._move(device)

    def _move(self, device: torch.device) -> None:
        values = torch.tensor(self._values, dtype=torch.float32, device="cpu")
        self.frequencies = values if device.type == "meta" else values.to(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Rope":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        device = fn(self.frequencies).device
        if device != self.frequencies.device:  # a graph may hold the address that it has
            self._move(device)
        return self

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: None = None) -> Angles:
        """A multimodal model gives each token's position three times, for an image's axes."""
        position_ids = position_ids[0] if position_ids.dim() == 3 else position_ids
        positions = position_ids.to(x.device).expand(x.shape[:2])
        return Angles(positions, self.frequencies.to(x.device), self.factor)


class RopeByLayerType(torch.nn.Module):
    """For a model whose layers with a window have other frequencies than the rest."""

    def __init__(self, ropes: dict[str, Rope]) -> None:
        super().__init__()
        self.ropes = ropes  # which are not children, since a converted module keeps its own
        self.longest = min(filter(None, (rope.longest for rope in ropes.values())), default=None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "RopeByLayerType":
        for rope in self.ropes.values():
            rope._apply(fn)
        return self

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str) -> Angles:
        return self.ropes[layer_type].forward(x, position_ids)


def rope_of(
    op: str, config: Any, layers: Sequence[LayerSpec], device: torch.device
) -> Rope | RopeByLayerType:
    """The `rotary_emb` of a model that has these layers."""
    kinds = {kind: layer.attention for layer in layers if (kind := layer.attention.layer_type)}
    if not kinds:
        return Rope(op, config, layers[0].attention, device)
    return RopeByLayerType({kind: Rope(op, config, spec, device) for kind, spec in kinds.items()})
