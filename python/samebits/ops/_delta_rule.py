"""The gated delta rule: linear attention that has the same bits in prefill and in decode."""

from typing import Any

import torch
from torch import Tensor

from . import _reductions
from ._library import call
from ._registration import Gradients, fake_like, keep_tensors, operator, refuse_second_derivative
from ._sequences import Runs, check_pool

#: As in samebits/linear_attention.h.
DELTA_HEAD_SIZES = range(8, 129, 8)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor,
    *,
    state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    mask: Tensor | None = None,
    slots: Tensor | None = None,
    past: Tensor | None = None,
    scale: float | None = None,
    normalize: bool = False,
    gates: tuple[Tensor, Tensor] | None = None,
    return_state: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Linear attention, as in Qwen3.5. Returns the result, which is like v, and the state to
    continue from. Each head has a state S, and each token in turn does this:

        S = exp(decay) * S
        S = S + outer(k, beta * (v - k @ S))
        result = scale * q @ S

    q and k are [batch, tokens, key heads, K], v is [batch, tokens, heads, V], and `decay` and
    `beta` are [batch, tokens, heads]. The batch may be left out. Each key head serves an equal run
    of heads. K and V are multiples of 8 up to 128, and `scale` is 1 / sqrt(K) by default.

    `normalize` divides each head of q and k by its L2 norm. `gates` is a model's `A_log` and
    `dt_bias`. With them, `decay` and `beta` are as the model projects them, and stand for
    `-exp(A_log) * softplus(decay + dt_bias)` and `sigmoid(beta)`.

    Each row is a sequence, unless `cu_seqlens` says where sequences begin among the tokens of all
    rows. Where `mask` [batch, tokens] is false, a token is padding: it gives zeros, and leaves the
    state as it was.

    `state` is [sequences, heads, K, V] in fp32, or None for zeros. With `slots` [sequences] it is a
    pool of any number of states. Each sequence then reads and updates its slot in place, and there
    is no gradient. A sequence whose slot is negative, or whose count of earlier tokens in `past` is
    0, starts from zeros. A GPU reads all these indices itself, so a CUDA graph follows them.
    """
    rows = v.shape[:-2]
    fits = v.dim() in (3, 4) and q.shape == k.shape and q.shape[:-2] == rows
    if not (fits and decay.shape == beta.shape == v.shape[:-1]):
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v, decay, beta))
        raise RuntimeError(
            f"gated_delta_rule: q, k, v, decay and beta have shapes {shapes}; expected "
            "[batch, tokens, key heads, K] twice, [batch, tokens, heads, V], and "
            "[batch, tokens, heads] twice, with the batch or without"
        )
    check_pool("gated_delta_rule", state, slots, past, q, k, v, decay, beta, *gates or ())
    runs = Runs.checked("gated_delta_rule", rows, cu_seqlens, mask)
    a_log, dt_bias = (None, None) if gates is None else gates
    inputs = *map(runs.pack, (q, k, v, decay, beta)), a_log, dt_bias, state, runs.offsets
    if slots is not None:
        result = call(IN_POOL, *inputs, slots, past, runs.count, scale, normalize)
    else:
        result, state = call(DELTA_RULE, *inputs, runs.count, scale, normalize, return_state)
    return runs.unpack(result), state if return_state else None


def _fake_delta_rule(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    count, _, _, keeps_state = others[-4:]
    shape = (count, v.shape[1], k.shape[2], v.shape[2]) if keeps_state else (0,)
    return fake_like(v), v.new_empty(shape, dtype=torch.float32)


def _fake_gradient(_: Tensor, __: Tensor | None, *inputs: Any) -> tuple[Tensor, ...]:
    q, k, v, decay, _, a_log, _, state = inputs[:8]
    shapes = [decay.shape, decay.shape, 0 if a_log is None else decay.shape]
    shapes.append(0 if state is None else state.shape)
    return *map(fake_like, (q, k, v)), *(v.new_empty(s, dtype=torch.float32) for s in shapes)


def _of_gate(terms: Tensor, gate: Tensor | None, receiver: Any) -> Tensor | None:
    if receiver is not None:
        receiver.add_rows(terms)
    return None if gate is None or receiver else _reductions.sum(terms, 0).to(gate.dtype)


def _backward(ctx: Any, gradient: Tensor, of_final: Tensor) -> Gradients:
    saved, (*settings, keeps_state) = ctx.saved_tensors, ctx.settings
    decay, beta, a_log, dt_bias, state = saved[3:8]
    *of_vectors, of_decay, of_beta, terms, of_state = call(
        GRADIENT, gradient, of_final if keeps_state else None, *saved, *settings
    )
    of_gates = map(_of_gate, (terms, of_decay), (a_log, dt_bias), ctx.receivers[5:7])
    of_tokens = *of_vectors, of_decay.to(decay.dtype), of_beta.to(beta.dtype)
    return *of_tokens, *of_gates, None if state is None else of_state, *(None,) * 5


DELTA_RULE = operator("gated_delta_rule", _fake_delta_rule, _backward, keep_tensors(9))
IN_POOL = operator("gated_delta_rule_in_pool", lambda q, k, v, *_: fake_like(v))
GRADIENT = operator(
    "gated_delta_rule_gradient", _fake_gradient, refuse_second_derivative("gated_delta_rule")
)
