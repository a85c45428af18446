"""The gated delta rule and the short convolution, of one sequence that has no padding."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ._numbers import _sigmoid, exp, fma, log, row_sum, tree

__all__ = [
    "gated_delta_rule",
    "gated_delta_rule_backward",
    "short_convolution",
    "short_convolution_backward",
]

_CHAINS, _RUN = 8, 4
_ANCHOR_TOKENS, _WEIGHT_TILE = 256, 64
_ZERO = torch.zeros(1)

Gates = tuple[Tensor, Tensor] | None


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Along the last dimension: eight chains of FMAs that take turns at four elements each, and
    then their tree."""
    a, b = (
        F.pad(x, (0, -x.shape[-1] % (_CHAINS * _RUN))).unflatten(-1, (-1, _CHAINS, _RUN))
        for x in (a, b)
    )
    chains = _ZERO
    for turn in range(a.shape[-3]):
        for i in range(_RUN):
            chains = fma(a[..., turn, :, i], b[..., turn, :, i], chains)
    return tree(chains.unbind(-1)) + 0.0


def _finite_or_nan(x: Tensor) -> Tensor:
    return x.where(x.isfinite(), torch.nan)


def _softplus(x: Tensor) -> Tensor:
    small = exp(-x.abs())
    total = 1 + small
    return x.where(x > 0, 0.0) + small.where(total == 1, log(total) * (small / (total - 1)))


def _inverse_length(x: Tensor, normalize: bool) -> Tensor:
    squares = _dot(x, x)
    return (squares + 1e-6).double().sqrt().float().reciprocal() if normalize else squares**0


def _add(state: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return fma(rows[:, :, None], columns[:, None], state)


class _Tokens:
    """Everything in fp32 and for each head. A factor is [tokens, heads, 1]."""

    def __init__(
        self, inputs: Sequence[Tensor], scale: float | None, normalize: bool, gates: Gates
    ) -> None:
        q, k, self.v, decay, beta = (x.float() for x in inputs)
        self.run = self.v.shape[1] // k.shape[1]
        self.q, self.k = (x.repeat_interleave(self.run, 1) for x in (q, k))
        if gates is not None:
            self.rate, self.time_step = -exp(gates[0]), decay + gates[1].float()
            decay, beta = self.rate * _softplus(self.time_step), _sigmoid(beta)
        self.inverse_q, self.inverse_k = (
            _inverse_length(x, normalize)[..., None] for x in (self.q, self.k)
        )
        self.beta, self.decay = beta[..., None], exp(decay)[..., None]
        self.write = self.beta * self.inverse_k
        self.erase = self.write * self.inverse_k * self.decay
        scale = 1 / math.sqrt(k.shape[2]) if scale is None else scale
        self.read = torch.tensor([scale]) * self.inverse_q

    def or_zeros(self, state: Tensor | None) -> Tensor:
        shape = *self.k.shape[1:], self.v.shape[2]
        return torch.zeros(shape) if state is None else state

    def step(self, state: Tensor, t: int) -> tuple[Tensor, Tensor]:
        """The new state, and the token's correction."""
        recalled = _dot(self.k[t][:, None], state.mT)
        change = fma(-self.erase[t], recalled, self.v[t] * self.write[t] + 0.0)
        return _add(state * self.decay[t][..., None], self.k[t], change), change


def gated_delta_rule(
    *inputs: Tensor,
    state: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
    gates: Gates = None,
) -> tuple[Tensor, Tensor]:
    """`inputs` are q, k, v, decay and beta, with no batch. A state is [heads, K, V]."""
    x = _Tokens(inputs, scale, normalize, gates)
    state, out = x.or_zeros(state), torch.empty_like(x.v)
    for t in range(len(out)):
        state = x.step(state, t)[0]
        out[t] = _dot(x.q[t][:, None], state.mT) * x.read[t]
    return _finite_or_nan(out).to(inputs[2].dtype), _finite_or_nan(state)


def _scans(
    x: _Tokens, gradient: Tensor, state: Tensor, of_final: Tensor
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """The state before each token, its gradient, and the scans' four results for each token."""
    count, states, adjoints = len(x.v), [state], [of_final]
    change, of_change = torch.empty_like(x.v), torch.empty_like(x.v)
    erased, read, written = (torch.empty_like(x.k) for _ in range(3))
    for t in range(count):
        state, change[t] = x.step(state, t)
        states.append(state)
    for t in reversed(range(count)):
        full = _add(adjoints[0], x.q[t], gradient[t] * x.read[t] + 0.0)
        of_change[t] = _dot(x.k[t][:, None], full.mT)
        of_recalled = fma(-x.erase[t], of_change[t], _ZERO)
        adjoints.insert(0, _add(full * x.decay[t][..., None], x.k[t], of_recalled))
    # The transposed scans round as they go too, so they keep matrices of their own.
    change, of_change = _finite_or_nan(change + 0.0), _finite_or_nan(of_change)
    state, adjoint = states[0], of_final
    for t in range(count):
        erased[t] = _dot(of_change[t][:, None], state)
        state = _add(state * x.decay[t][..., None], x.k[t] + 0.0, change[t])
        read[t] = _dot(gradient[t][:, None], state)
    for t in reversed(range(count)):
        adjoint = _add(adjoint, x.q[t] * x.read[t] + 0.0, gradient[t])
        written[t] = _dot(change[t][:, None], adjoint)
        adjoint = _add(adjoint * x.decay[t][..., None], x.k[t] * -x.erase[t] + 0.0, of_change[t])
    return states, adjoints, [of_change, erased, read, written]


def gated_delta_rule_backward(
    gradient: Tensor,
    *inputs: Tensor,
    state: Tensor | None = None,
    of_final: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
    gates: Gates = None,
) -> list[Tensor]:
    """The gradients of `inputs` and of the state, and then of the gates if there are any."""
    x = _Tokens(inputs, scale, normalize, gates)
    states, adjoints, results = _scans(x, gradient.float(), x.or_zeros(state), x.or_zeros(of_final))
    of_change, erased, read, written = results
    of_write, recalled = _dot(x.v, of_change)[..., None], _dot(x.k, erased)[..., None]
    of_output = x.read * _dot(x.q, read)[..., None]
    by_keys = fma(-x.erase, erased, written)
    by_norm = fma(-2 * x.erase, recalled, x.write * of_write)
    of_q = of_k = along_q = along_k = _ZERO
    for own in (slice(i, None, x.run) for i in range(x.run)):
        of_q, of_k = fma(x.read[:, own], read[:, own], of_q), of_k + by_keys[:, own]
        along_q, along_k = along_q + of_output[:, own], along_k + by_norm[:, own]
    if normalize:
        of_q = fma(-along_q * x.inverse_q[:, own].square(), x.q[:, own], of_q)
        of_k = fma(-along_k * x.inverse_k[:, own].square(), x.k[:, own], of_k)
    of_beta = (x.inverse_k * fma(-x.inverse_k * x.decay, recalled, of_write))[..., 0]

    increments, of_decay = fma(x.write, of_write, -of_output)[..., 0], torch.empty_like(of_beta)
    for t in range(len(of_decay)):
        if t % _ANCHOR_TOKENS != 0:
            of_decay[t] = of_decay[t - 1] + increments[t - 1]
        elif t == 0 and state is None:
            of_decay[t] = 0
        else:
            of_decay[t] = sum(_dot(states[t], adjoints[t]).unbind(1), _ZERO)
    of_gates = []
    if gates is not None:
        of_softplus, of_beta = of_decay * x.rate, of_beta * (x.beta * (1 - x.beta))[..., 0]
        of_decay = of_softplus * _sigmoid(x.time_step)
        terms = of_softplus * _softplus(x.time_step), of_decay
        of_gates = [row_sum(_finite_or_nan(each).T)[:, 0] for each in terms]
    found = map(_finite_or_nan, (of_q, of_k, x.write * of_change, of_decay, of_beta, adjoints[0]))
    likes = *inputs, states[0], *(gates or ())
    return [one.to(like.dtype) for one, like in zip([*found, *of_gates], likes, strict=True)]


def _weighted_sum(rows: Tensor, weight: Tensor, taps: Sequence[int]) -> Tensor:
    """One chain of FMAs. `taps` has where each tap's rows start."""
    count, total = len(rows) - weight.shape[1] + 1, _ZERO
    for tap, first in enumerate(taps):
        total = fma(weight[:, tap].float(), rows[first : first + count].float(), total)
    return total


def _before_activation(x: Tensor, weight: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    width = weight.shape[1]
    rows = torch.cat([x.new_zeros(width - 1, x.shape[1]) if state is None else state, x])
    return rows, _weighted_sum(rows, weight, range(width)).to(x.dtype).float()


def short_convolution(
    x: Tensor, weight: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """x is [tokens, channels], `weight` [channels, width], and a state [width - 1, channels]."""
    rows, z = _before_activation(x, weight, state)
    return (z / (1 + exp(-z))).to(x.dtype), rows[len(x) :]


def short_convolution_backward(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    state: Tensor | None = None,
    of_final: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, of the weight and of the state."""
    (rows, z), width = _before_activation(x, weight, state), weight.shape[1]
    s = _sigmoid(z)
    of_z = (gradient.float() * (s * fma(z, 1 - s, torch.ones(1)))).to(x.dtype)
    padded = F.pad(of_z, (0, 0, width - 1, width - 1))
    of_rows = _weighted_sum(padded, weight, range(width)[::-1])
    if of_final is not None:
        of_rows[len(x) :] += of_final.float()
    tiles = torch.zeros(*weight.shape, -(-len(x) // _WEIGHT_TILE))
    for t in range(len(x)):
        terms = of_z[t, :, None].float(), rows[t : t + width].T.float()
        tiles[..., t // _WEIGHT_TILE] = fma(*terms, tiles[..., t // _WEIGHT_TILE])
    of_rows = of_rows.to(x.dtype)
    return of_rows[width - 1 :], row_sum(tiles)[..., 0].to(x.dtype), of_rows[: width - 1]
