"""The states of a gated delta net in transformers' caches, during one call of a model."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._torch_compat import is_in_backward
from ...models._delta_net import DeltaInputs
from ...ops._library import can_read, require
from ...ops._sequences import Runs


def past_of(cache: Any) -> Any:
    """How many tokens it has had. A layer of states counts on the device, so ask one of keys."""
    if cache is None:
        return 0
    with_keys = [i for i, layer in enumerate(cache.layers) if not hasattr(layer, "conv_states")]
    return cache.get_seq_length(*with_keys[:1])


def _layer_of(cache: Any, index: int) -> Any:
    if index >= len(cache.layers) or not hasattr(cache.layers[index], "conv_states"):
        raise RuntimeError(
            f"forward: the cache has no room for the states of layer {index}; make it with "
            "config=model.config"
        )
    return cache.layers[index]


def _read(stored: Any, width: int) -> tuple[Any, Any]:
    """transformers keeps the convolution's as [batch, channels, at least its latest inputs]."""
    if not stored.has_previous_state[0]:
        return None, None
    recent, state = stored.conv_states[0], stored.recurrent_states[0]
    # The new state is copied over this one, which a backward pass would need.
    state = state.clone() if torch.is_grad_enabled() else state
    return F.pad(recent, (width - 1 - recent.shape[2], 0)).mT, state


def _run(inputs: DeltaInputs, runs: Runs, states: Any = (None, None), **options: Any) -> Any:
    if runs.offsets is None:
        return inputs.run(states, **options)
    result, states = inputs.with_tokens(runs.pack).run(states, cu_seqlens=runs.offsets, **options)
    return runs.unpack(result), states


class Sequences:
    """`real` says which of the [batch, tokens] of `rows` are not padding. `offsets` are for rows
    that may be packed, and `is_packed` is whether the host knows that they are."""

    def __init__(
        self, rows: tuple[int, int], real: Tensor | None, offsets: Tensor | None, is_packed: bool
    ) -> None:
        self._real = None if real is None or (can_read(real) and real.all()) else real
        self._rows, self._is_packed = Runs(rows, None, self._real), is_packed
        self._packed = None if offsets is None else Runs(rows, offsets, self._real)
        self._earlier: dict[int, tuple[Any, Any]] = {}

    def mix(self, inputs: DeltaInputs, cache: Any, layer: int) -> Tensor:
        result: Tensor
        if cache is not None and not (self._is_packed and self._was_run(layer)):
            result = self._continue(inputs, _layer_of(cache, layer), layer)
        if cache is None or self._packed is not None:
            result = _run(inputs, self._packed or self._rows, return_state=False)[0]
        return result

    def _was_run(self, layer: int) -> bool:
        """A checkpointed layer runs again in the backward, and must not add its tokens twice."""
        return layer in self._earlier and is_in_backward()

    def _continue(self, inputs: DeltaInputs, stored: Any, layer: int) -> Tensor:
        """Takes each row as one sequence."""
        if self._was_run(layer):
            result: Tensor = _run(inputs, self._rows, self._earlier[layer])[0]
            return result
        states = _read(stored, inputs.spec.width)
        if not torch.compiler.is_compiling():
            self._earlier[layer] = states
        if self._is_packed:  # they are never continued, so the cache only counts their tokens
            result, states = inputs.with_tokens(lambda x: x[:, :0].detach()).run()
        elif stored.record_past:
            return self._record(inputs, stored, states)
        else:
            result, states = _run(inputs, self._rows, states)
        stored.update_conv_state(inputs.x.mT, conv_kernel_size=inputs.spec.width)
        stored.conv_states[0][..., 1:] = states[0].mT  # which is without the padding
        stored.update_recurrent_state(states[1])
        return result

    def _record(self, inputs: DeltaInputs, stored: Any, states: Any) -> Tensor:
        """For a cache that can take tokens back, as speculation needs. It keeps the convolution's
        inputs, and the state after each of the last few tokens."""
        (batch, tokens), real, x = inputs.x.shape[:2], self._real, inputs.x
        if real is not None:
            require(
                (real[:, 1:] >= real[:, :-1]).all() & (real.all() | (states[1] is None)),
                "forward: a cache that records its past takes padding only before a row's first "
                "token; pad on the left",
            )
            x = x.where(real[..., None], 0)
        kept = min(getattr(stored, "recurrent_states_to_keep", 0), tokens)
        results, history = [], []
        for first, end in itertools.pairwise([0, *range(max(tokens - kept, 1), tokens), tokens]):
            own = slice(first, end)
            runs = Runs((batch, end - first), None, None if real is None else real[:, own])
            result, states = _run(inputs.with_tokens(lambda t, own=own: t[:, own]), runs, states)
            results.append(result)
            history.append(states[1])
        stored.update_conv_state(x.mT, conv_kernel_size=inputs.spec.width)
        stored.update_recurrent_state(history if kept else states[1])
        return torch.cat(results, 1)
