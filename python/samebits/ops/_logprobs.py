"""The log-probabilities of given tokens: from logits, or from the hidden states before the head."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from .._torch_compat import is_dtensor
from ._activations import OF_UNCAPPED, SOFTCAP
from ._autocast import autocast
from ._library import call, call_below_autograd
from ._matmul import ADDMM, LINEAR, MATMUL, MATMUL_OUT
from ._registration import (
    Gradients,
    operator,
    python_operator,
    receiver_of,
    refuse_second_derivative,
)

#: A token with this number has the log-probability 0, as `samebits::kIgnoredToken` does.
IGNORED = -100

# The forward pass holds the logits of this many rows at a time. It changes no bit.
_ROWS = {"cpu": 256, "cuda": 1024}
# The backward pass makes them again in blocks. These are where its chains end, so they decide bits.
_BLOCK_ROWS, _BLOCK_TOKENS = 8192, 16384

Scores = tuple[Tensor, Tensor, Tensor]


@overload
def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    return_entropy: Literal[False] = False,
    head_dtype: torch.dtype | None = None,
    softcap: float | None = None,
) -> Tensor: ...
@overload
def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    return_entropy: Literal[True],
    head_dtype: torch.dtype | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]: ...
def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    return_entropy: bool = False,
    head_dtype: torch.dtype | None = None,
    softcap: float | None = None,
) -> Any:
    """`log_softmax(linear(hidden, weight) / temperature)` at each token, with the bits that
    `samebits.sample` gives. It holds only a block of the logits at a time, in both passes.

    `hidden` is [..., K], `weight` is the head's [vocabulary, K], and `tokens` is [...]. The result
    has the tokens' shape, in fp32. A token of -100 has the log-probability 0. `temperature` is a
    number, or a tensor that broadcasts to the tokens, and 0 counts as 1.

    With `return_entropy`, it returns each position's entropy too, which also has a gradient.
    `head_dtype` is the type that the logits are rounded to: `hidden`'s, or `torch.float32`. With
    a `softcap`, they then go through `samebits.softcap`.
    """
    for name, x in ("hidden", hidden), ("weight", weight), ("tokens", tokens):
        if not isinstance(x, Tensor) or is_dtensor(x):
            raise RuntimeError(
                f"token_logprobs: {name} is a {type(x).__name__}; expected a plain tensor. For a "
                "wrapped or sharded model, use samebits.transformers.token_logprobs"
            )
    hidden, weight = autocast(hidden, weight)
    if (
        hidden.dim() == 0
        or weight.shape[1:] != hidden.shape[-1:]
        or tokens.shape != hidden.shape[:-1]
    ):
        raise RuntimeError(
            f"token_logprobs: hidden has shape {list(hidden.shape)}, weight {list(weight.shape)} "
            f"and tokens {list(tokens.shape)}; expected [..., K], [vocabulary, K] and [...]"
        )
    if weight.dtype != hidden.dtype:
        raise RuntimeError(
            f"token_logprobs: hidden is {hidden.dtype} and weight is {weight.dtype}; pass "
            "weight.to(hidden.dtype), and for fp32 logits head_dtype=torch.float32"
        )
    if head_dtype not in (None, hidden.dtype, torch.float32):
        raise RuntimeError(
            f"token_logprobs: head_dtype={head_dtype}; expected {hidden.dtype} or torch.float32"
        )
    rows = hidden.reshape(tokens.numel(), hidden.shape[-1])
    settings = *_temperatures(temperature, tokens), return_entropy, head_dtype, softcap
    logprobs, entropies, _ = call(_TOKEN_LOGPROBS, rows, weight, tokens.flatten(), *settings)
    if return_entropy:
        return logprobs.view(tokens.shape), entropies.view(tokens.shape)
    return logprobs.view(tokens.shape)


def logprobs_of(logits: Tensor, tokens: Tensor, temperature: float | Tensor = 1.0) -> Tensor:
    """The same, of logits[rows, vocabulary] that exist already."""
    result: Tensor = call(_LOGPROBS, logits, tokens, *_temperatures(temperature, tokens), False)[0]
    return result


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)


def _temperatures(temperature: float | Tensor, tokens: Tensor) -> tuple[Tensor | None, float]:
    """As the operators take it."""
    if isinstance(temperature, (int, float)):
        return None, temperature
    if not isinstance(temperature, Tensor) or not _broadcasts(temperature.shape, tokens.shape):
        given = list(temperature.shape) if isinstance(temperature, Tensor) else temperature
        raise RuntimeError(
            f"token_logprobs: temperature is {given!r}; expected a number, or a tensor whose shape "
            f"broadcasts to {list(tokens.shape)}"
        )
    if temperature.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("token_logprobs: temperature requires a gradient, and gets none")
    return temperature.to(tokens.device, torch.float32).expand(tokens.shape).flatten(), 1.0


def _fake_scores(rows: Tensor, wants_entropies: bool) -> Scores:
    """The log-probabilities, the entropies, and what the backward pass needs of each row."""
    count, empty = rows.shape[0], rows.new_empty(0, dtype=torch.float32).new_empty
    return empty(count), empty(count if wants_entropies else 0), empty(count, 2)


def _keep(tensors: int) -> Any:
    def keep(ctx: Any, inputs: tuple[Any, ...], output: Scores) -> None:
        ctx.temperature, wants_entropies, *ctx.settings = inputs[tensors:]
        _, entropies, normalizers = output
        ctx.save_for_backward(
            *inputs[:tensors], normalizers, entropies if wants_entropies else None
        )
        ctx.mark_non_differentiable(normalizers)
        ctx.receiver = receiver_of(inputs[1])

    return keep


def _given(ctx: Any, of_logprobs: Tensor, of_entropies: Tensor) -> tuple[Any, ...]:
    """The arguments that both operators for gradients start with."""
    *saved, entropies = ctx.saved_tensors
    return *saved, of_logprobs, entropies, None if entropies is None else of_entropies


def _backward_logprobs(ctx: Any, of_logprobs: Tensor, of_entropies: Tensor, _: Tensor) -> Gradients:
    given = _given(ctx, of_logprobs, of_entropies)
    return call(_OF_LOGITS, *given, ctx.temperature, 0, given[0].dtype), *(None,) * 4


_LOGPROBS = operator(
    "logprobs",
    lambda logits, *others: _fake_scores(logits, others[-1]),
    _backward_logprobs,
    _keep(3),
)
_OF_LOGITS = operator(
    "logprobs_gradient",
    lambda logits, *others: logits.new_empty(logits.shape, dtype=others[-1]),
    refuse_second_derivative("token_logprobs"),
)


def _blocks(count: int, size: int) -> list[slice]:
    """There is at least one, so that even empty arguments are checked."""
    return [slice(first, first + size) for first in range(0, max(count, 1), size)]


def _cut(tensors: tuple[Tensor | None, ...], rows: slice) -> list[Tensor | None]:
    return [None if x is None else x[rows] for x in tensors]


def _scores(hidden: Tensor, weight: Tensor, *others: Any) -> Scores:
    of_rows, settings, (dtype, cap) = others[:2], others[2:4], others[4:]

    def logits(x: Tensor) -> Any:
        uncapped = LINEAR(x, weight, None, 1, dtype)
        return uncapped if cap is None else SOFTCAP(uncapped, cap)

    parts = [
        _LOGPROBS(logits(hidden[rows]), *_cut(of_rows, rows), *settings)
        for rows in _blocks(len(hidden), _ROWS[hidden.device.type])
    ]
    logprobs, entropies, normalizers = map(torch.cat, zip(*parts, strict=True))
    return logprobs, entropies, normalizers


def _plus_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """In fp32."""
    wide = torch.float32
    result: Tensor = MATMUL(a, b, 1, wide) if total is None else ADDMM(total, a, b, 1.0, 1.0, wide)
    return result


def _empty_gradients(hidden: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """One that is not wanted has no rows."""
    of_hidden, of_weight = (
        x.new_empty(x.shape if is_wanted else 0)
        for x, is_wanted in zip((hidden, weight), others[-2:], strict=True)
    )
    return of_hidden, of_weight


def _of_logits(logits: Tensor, cap: float | None, dtype: torch.dtype, *given: Any) -> Any:
    if cap is None:
        return _OF_LOGITS(logits, *given, dtype)
    return OF_UNCAPPED(_OF_LOGITS(SOFTCAP(logits, cap), *given, logits.dtype), logits, cap, dtype)


def _gradients(
    hidden: Tensor, weight: Tensor, *others: Any, add_terms: Any = None
) -> tuple[Tensor, Tensor]:
    """`add_terms` takes the weight's gradient, in blocks that cut no sequence."""
    of_rows, (temperature, dtype, cap, wants_hidden, wants_weight) = others[:-5], others[-5:]
    of_hidden, of_weight = _empty_gradients(hidden, weight, *others)
    row_blocks = [slice(None)] if add_terms else _blocks(len(hidden), _BLOCK_ROWS)
    of_blocks: list[Tensor | None] = [None] * len(row_blocks)
    for tokens in _blocks(len(weight), _BLOCK_TOKENS):
        of_part = None
        for i, rows in enumerate(row_blocks):
            x, part = hidden[rows], weight[tokens]
            settings = *_cut(of_rows, rows), temperature, tokens.start
            of_logits = _of_logits(LINEAR(x, part, None, 1, dtype), cap, x.dtype, *settings)
            if wants_hidden:
                of_blocks[i] = _plus_product(of_blocks[i], of_logits, part)
            if add_terms:
                add_terms(of_logits, x, tokens)
            elif wants_weight and len(row_blocks) == 1:
                MATMUL_OUT(of_logits.mT, x, 1, of_weight[tokens])
            elif wants_weight:
                of_part = _plus_product(of_part, of_logits.mT, x)
        if of_part is not None:
            of_weight[tokens] = of_part
    for rows, total in zip(row_blocks, of_blocks, strict=True):
        if total is not None:
            of_hidden[rows] = total
    return of_hidden, of_weight


def _with_receiver(ctx: Any, hidden: Tensor, weight: Tensor, *of_rows: Any) -> Tensor | None:
    """The hidden states' gradient. Rows with no loss are left out of the weight's chains, so it
    does not matter whether the loss has ignored those tokens or masked them."""
    of_logprobs, _, of_entropies = of_rows[-3:]
    has_loss = (of_logprobs != 0) | (of_entropies is not None and of_entropies != 0)
    kept, is_wanted = has_loss.nonzero()[:, 0], ctx.needs_input_grad[0]
    rows = [None if x is None else x[kept] for x in of_rows]
    settings = ctx.temperature, *ctx.settings, is_wanted, False
    found = _gradients(hidden[kept], weight, *rows, *settings, add_terms=ctx.receiver.adder(kept))
    return torch.zeros_like(hidden).index_copy_(0, kept, found[0]) if is_wanted else None


def _backward(ctx: Any, of_logprobs: Tensor, of_entropies: Tensor, _: Tensor) -> Gradients:
    given, wanted = _given(ctx, of_logprobs, of_entropies), ctx.needs_input_grad[:2]
    if ctx.receiver is not None:
        return call_below_autograd(_with_receiver, ctx, *given), *(None,) * 7
    found = call(_GRADIENTS, *given, ctx.temperature, *ctx.settings, *wanted)
    pairs = zip(found, wanted, strict=True)
    return *(gradient if is_wanted else None for gradient, is_wanted in pairs), *(None,) * 6


_OPERANDS = "Tensor hidden, Tensor weight, Tensor tokens, Tensor? temperatures"
# Each is one operator to the compiler, which would otherwise unroll the loops and keep the logits.
_TOKEN_LOGPROBS = python_operator(
    f"token_logprobs({_OPERANDS}, float temperature, bool wants_entropies, ScalarType? head_dtype, "
    "float? softcap) -> (Tensor, Tensor, Tensor)",
    _scores,
    lambda hidden, *others: _fake_scores(hidden, others[-3]),
    _backward,
    _keep(4),
)
_GRADIENTS = python_operator(
    f"token_logprobs_gradient({_OPERANDS}, Tensor normalizers, Tensor of_logprobs, "
    "Tensor? entropies, Tensor? of_entropies, float temperature, ScalarType? head_dtype, "
    "float? softcap, bool wants_hidden, bool wants_weight) -> (Tensor, Tensor)",
    _gradients,
    _empty_gradients,
    refuse_second_derivative("token_logprobs"),
)
