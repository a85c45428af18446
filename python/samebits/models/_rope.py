"""A model's RoPE frequencies. They are worked out in decimal, since `pow` differs between machines
in its last bit."""

import decimal
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import torch
from torch import Tensor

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


def _frequencies(op: str, config: Any, head_size: int) -> tuple[list[float], float]:
    """Each kind slows some share of each frequency by its stretch."""
    settings = config.rope_parameters
    kind = settings["rope_type"]
    slowings: dict[str, Callable[[int, Decimal], Decimal]] = {
        "default": lambda *_: Decimal(0),
        "linear": lambda *_: Decimal(1),
        "llama3": lambda _, frequency: _llama3_slowing(settings, frequency),
        "yarn": lambda pair, _: _yarn_slowing(settings, head_size, pair),
    }
    if kind in ("dynamic", "longrope"):
        raise RuntimeError(
            f"{op}: rope_type={kind!r} follows the length of the longest row, so a token's bits "
            f"would depend on its batch; use one of {list(slowings)}"
        )
    if kind not in slowings:
        raise RuntimeError(f"{op}: rope_type={kind!r}; expected one of {list(slowings)}")
    if settings.get("partial_rotary_factor") not in (None, 1):
        raise RuntimeError(
            f"{op}: partial_rotary_factor={settings['partial_rotary_factor']}; expected 1"
        )
    with decimal.localcontext(decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN, traps=[])):
        stretch = Decimal(settings.get("factor") or 1)
        if kind == "yarn" and settings.get("factor") is None:
            trained = settings["original_max_position_embeddings"]
            stretch = Decimal(config.max_position_embeddings) / trained
        frequencies = []
        for pair in range(head_size // 2):
            frequency = (-2 * pair * Decimal(settings["rope_theta"]).ln() / head_size).exp()
            slowed = slowings[kind](pair, frequency)
            frequencies.append(float(frequency * (1 - slowed + slowed / stretch)))
        return frequencies, float(_yarn_factor(settings, stretch)) if kind == "yarn" else 1.0


class Rope(torch.nn.Module):
    """It moves with its model, and stays in fp32 when that is cast. Its errors name `op`."""

    def __init__(self, op: str, config: Any, head_size: int, device: torch.device) -> None:
        super().__init__()
        self._values, self.factor = _frequencies(op, config, head_size)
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

    def forward(self, x: Tensor, position_ids: Tensor) -> Angles:
        positions = position_ids.to(x.device).expand(x.shape[:2])
        return Angles(positions, self.frequencies.to(x.device), self.factor)
