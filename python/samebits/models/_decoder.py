"""The decoder layer of every family, whole or as one rank's part. Its parameters have the names
that checkpoints give them, and `load_state_dict` takes the whole model's."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..nn import LayerNorm, RMSNorm
from ..nn._accumulator import accumulator_of
from ..nn._linear import for_projections, replicated
from ..nn._rowwise import Norm
from ..ops._activations import ADD, SIGMOID_MUL_APART
from ..ops._library import call
from ..ops._quantize import Quant
from ..ops._rope import ROPE
from ._delta_net import DeltaNet
from ._description import LayerSpec
from ._fp8._linear import input_quant
from ._fp8._serving import joined
from ._fp8._sums import PendingSum
from ._head_norm import HeadRMSNorm
from ._joined import Joined
from ._layout import Layout, Rows
from ._mlp import Mlp
from ._rope import Angles
from ._sparse_mlp import SparseMlp
from ._watched import is_watched


@dataclasses.dataclass
class Heads:
    """A layer's q, k and v as they were projected, [batch, tokens, heads, dim], and what is still
    to be done to them. A store of keys may fuse those steps with its write."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_norm: Any
    k_norm: Any
    angles: Angles | None
    #: Which head of k and v each run of q's heads reads.
    kv_order: list[int]
    #: As `samebits.attention` takes them.
    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None

    def repeated(self, x: Tensor) -> Tensor:
        """k or v, with a head for each run."""
        if len(self.kv_order) == x.shape[2]:
            return x
        return torch.stack([x[:, :, head] for head in self.kv_order], 2)

    def finished(self) -> tuple[Tensor, Tensor, Tensor]:
        """As attention takes them."""
        q = self.q if self.q_norm is None else self.q_norm(self.q)
        k = self.k if self.k_norm is None else self.k_norm(self.k)
        if (angles := self.angles) is not None:
            q, k = call(ROPE, q, k, angles.positions, angles.frequencies, angles.factor)
        return q, self.repeated(k), self.repeated(self.v)


class KeyStore(Protocol):
    """Where keys and values are kept, and which of them each query sees, during one call of a
    model. This is all that differs between transformers and an engine with a paged cache."""

    def attend(self, layer: int, heads: Heads) -> Tensor:
        """Stores the finished k and v, and returns attention's result in the shape of q."""


def add(x: Tensor, residual: Tensor) -> Tensor:
    """Under autocast the residual can be the wider."""
    result: Tensor = call(ADD, x.to(residual.dtype), residual)
    return result


def add_and_normalize(
    norm: Any, x: Tensor | PendingSum, residual: Tensor | None, quant: Quant | None = None
) -> tuple[Any, Tensor]:
    """The norm of x + residual, and that sum. `quant` is how the norm's reader would quantize it,
    which is done here if that saves a kernel."""
    if isinstance(x, PendingSum):
        return x.add_and_normalize(norm, residual, quant)
    if residual is not None and not is_watched(norm, RMSNorm, LayerNorm):
        normalized, x = norm(x, residual, quant=quant)
        return normalized, x
    if residual is not None:
        x = add(x, residual.to(torch.promote_types(x.dtype, residual.dtype)))
    return norm(x), x


class Attention(torch.nn.Module):
    window: int | None = None
    softcap: float | None = None
    rope_layer_type: str | None = None
    _gates_result = False
    _joined: Joined | None = None
    # If there are sinks, every rank has them all, and uses these.
    _own_sinks: slice | None = None
    _projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")

    def __init__(self, layer: LayerSpec, index: int, layout: Layout) -> None:
        super().__init__()
        spec, size = layer.attention, layer.attention.head_size
        self.group, self.layer_idx, self.use_rope = layout.group, index, spec.use_rope
        self.head_dim, self.scaling = size, size**-0.5 if spec.scale is None else spec.scale
        self.window, self.softcap, self.rope_layer_type = spec.window, spec.softcap, spec.layer_type

        per_kv_head = spec.heads // spec.kv_heads
        heads = layout.own_part(spec.heads)
        kv_heads = range(heads[0] // per_kv_head, heads[-1] // per_kv_head + 1)
        is_shared = self.group is not None and spec.kv_heads % self.group.world_size != 0
        repeated = size * (heads[0] % per_kv_head != 0) if is_shared else None
        # The kernel gives each head of keys an equal run of queries. Where this rank's runs are not
        # equal, it repeats heads.
        run = len(heads) if len(kv_heads) == 1 else math.gcd(len(heads), per_kv_head)
        self._kv_order = [head // per_kv_head - kv_heads.start for head in heads[::run]]

        # For exact gradients, every rank repeats the heads that the largest world would.
        run = math.gcd(spec.heads // layout.shards, per_kv_head)
        starts = [(head // per_kv_head - kv_heads.start) * size for head in heads[::run]]
        by_shard = tuple(range(at, at + size) for at in starts) if run < per_kv_head else None

        def rows(count: int, own: range, each: int, *sharing: Any) -> Rows:
            return Rows(count * each, range(own.start * each, own.stop * each), *sharing)

        self._gates_result = spec.gates_result
        queries = rows(spec.heads, heads, size * (1 + spec.gates_result))
        parts = queries, *[rows(spec.kv_heads, kv_heads, size, repeated, by_shard)] * 2
        self._widths = [len(part.own) for part in parts]
        self._exact_widths = [self._widths[0], *[len(starts) * size] * 2]
        if spec.is_joined:
            self._projections = ("qkv_proj",)
        groups = [parts] if spec.is_joined else [(part,) for part in parts]
        for name, own in zip(self._projections, groups, strict=True):
            self.add_module(name, layout.column_linear(layer.hidden_size, spec.qkv_bias, *own))
        self.o_proj = layout.row_linear(spec.heads * size, layer.hidden_size, spec.output_bias)
        self.q_norm, self.k_norm = (
            HeadRMSNorm(size, layer.norm, layout) if spec.normalizes_heads else None for _ in "qk"
        )
        if spec.has_sinks:
            sinks = torch.empty(spec.heads, device=layout.device, dtype=layout.dtype)
            self.sinks, self._own_sinks = torch.nn.Parameter(sinks), slice(heads.start, heads.stop)

    @property
    def cached_heads(self) -> int:
        """How many heads of keys this rank stores."""
        return len(self._kv_order)

    def join(self, device: torch.device) -> None:
        self._joined = joined([getattr(self, name) for name in self._projections], device)

    @property
    def input_quant(self) -> Quant | None:
        return input_quant(self._joined)

    def _projected(self, x: Tensor) -> Sequence[Tensor]:
        if self._joined is None:
            x = for_projections(self, x)
            found = [getattr(self, name)(x) for name in self._projections]
        else:
            found = [self._joined(x)]
        if len(found) == 1:
            widths = self._exact_widths if accumulator_of(self) else self._widths
            found = list(found[0].split_with_sizes(widths, -1))
        return found

    def _used_sinks(self, dtype: torch.dtype) -> Tensor | None:
        if (own := self._own_sinks) is None:
            return None
        if accumulator := accumulator_of(self):
            return accumulator.stand_in(
                self.sinks, lambda x: x.to(dtype).float(), pick=lambda x: x[own], group=self.group
            )
        return replicated(self.sinks.to(dtype), self.group)[own]

    def forward(
        self, x: Tensor, angles: Angles, keys: KeyStore, wanted: Tensor | None = None
    ) -> Tensor:
        """It stores every token's keys, and may give the results of only the `wanted` ones."""
        q, k, v = (t.unflatten(-1, (-1, self.head_dim)) for t in self._projected(x))
        q, *gate = q.unflatten(2, (-1, 2)).unbind(3) if self._gates_result else [q]
        turns = angles if self.use_rope else None
        scale = None if self.scaling == self.head_dim**-0.5 else self.scaling
        scoring = scale, self.window, self.softcap, self._used_sinks(q.dtype)
        order = list(range(k.shape[2])) if accumulator_of(self) else self._kv_order
        heads = Heads(q, k, v, self.q_norm, self.k_norm, turns, order, *scoring)
        found = [*gate, keys.attend(self.layer_idx, heads)]
        found = found if wanted is None else [t[:, wanted] for t in found]
        mixed = call(SIGMOID_MUL_APART, *found) if gate else found[0]
        result: Tensor = self.o_proj(mixed.flatten(2))
        return result


def residual_norm(spec: LayerSpec, layout: Layout) -> Norm:
    return (LayerNorm if spec.norm.centers else RMSNorm)(
        spec.hidden_size,
        spec.norm.eps,
        device=layout.device,
        dtype=layout.dtype,
        zero_centered=spec.norm.zero_centered,
    )


class DecoderLayer(torch.nn.Module):
    _normalizes_results = False
    _mixer_name = "self_attn"

    def __init__(self, spec: LayerSpec, index: int, layout: Layout) -> None:
        super().__init__()
        if spec.delta is None:
            self.self_attn = Attention(spec, index, layout)
        else:
            self._mixer_name = "linear_attn"
            self.linear_attn = DeltaNet(spec, spec.delta, index, layout)
        self.mlp: Mlp | SparseMlp
        if spec.experts is not None:
            self.mlp = SparseMlp(spec, spec.experts, index, layout)
        elif spec.mlp is not None:
            self.mlp = Mlp(spec.hidden_size, spec.mlp, layout)
        self.input_layernorm = residual_norm(spec, layout)
        self.post_attention_layernorm = residual_norm(spec, layout)
        self._normalizes_results = spec.normalizes_results
        if spec.normalizes_results:
            self.pre_feedforward_layernorm = residual_norm(spec, layout)
            self.post_feedforward_layernorm = residual_norm(spec, layout)

    @property
    def mixer(self) -> Any:
        """Its attention, or what it has in the place of that."""
        return getattr(self, self._mixer_name)

    def forward(
        self, x: Tensor, residual: Tensor | None, angles: Angles, store: Any, wanted: Any = None
    ) -> tuple[Tensor, Tensor]:
        """The hidden state comes in and goes out as two terms, which the next norm adds. `store` is
        the mixer's `KeyStore` or `StateStore`."""
        quant = input_quant(self.mixer)
        normalized, residual = add_and_normalize(self.input_layernorm, x, residual, quant)
        mixed = self.mixer(normalized, angles, store, wanted)
        return self.after_attention(mixed, residual if wanted is None else residual[:, wanted])

    def after_attention(self, mixed: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        norm, quant = self.post_attention_layernorm, input_quant(self.mlp)
        if self._normalizes_results:  # that name then means another place
            mixed, norm = norm(mixed), self.pre_feedforward_layernorm
        normalized, residual = add_and_normalize(norm, mixed, residual, quant)
        x = self.mlp(normalized)
        return self.post_feedforward_layernorm(x) if self._normalizes_results else x, residual
