"""The decoder layer of every family, whole or as one rank's part. Its parameters have the names
that checkpoints give them, and `load_state_dict` takes the whole model's."""

import dataclasses
import math
from typing import Any, Protocol

import torch
from torch import Tensor

from .._torch_compat import has_global_forward_hooks, has_hooks
from ..nn import RMSNorm
from ..nn._linear import replicated
from ..ops._activations import ADD, SILU_MUL_APART, silu_mul
from ..ops._library import call
from ..ops._norms import rms_norm
from ..ops._quantize import Quant
from ..ops._rope import ROPE
from ._description import LayerSpec
from ._fp8._linear import input_quant
from ._fp8._serving import joined
from ._fp8._sums import PendingSum
from ._joined import Joined
from ._layout import Layout
from ._rope import Angles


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

    def attend(self, layer: int, heads: Heads, scale: float | None) -> Tensor:
        """Stores the finished k and v, and returns attention's result in the shape of q."""


def _is_watched(module: Any, kind: type) -> bool:
    """Whether a user has hooked or replaced it, so that it must not be fused with a neighbour."""
    return type(module) is not kind or has_hooks(module) or has_global_forward_hooks()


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
    if residual is not None and not _is_watched(norm, RMSNorm):
        normalized, x = norm(x, residual, quant=quant)
        return normalized, x
    if residual is not None:
        x = add(x, residual.to(torch.promote_types(x.dtype, residual.dtype)))
    return norm(x), x


class HeadRMSNorm(RMSNorm):
    """Each rank uses the whole weight for its own heads."""

    def __init__(self, size: int, eps: float, layout: Layout) -> None:
        super().__init__(size, eps, device=layout.device, dtype=layout.dtype)
        self.group = layout.group

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return rms_norm(x, replicated(self._used_weight(), self.group), self.eps)


class Attention(torch.nn.Module):
    _joined: Joined | None = None

    def __init__(self, layer: LayerSpec, index: int, layout: Layout) -> None:
        super().__init__()
        spec, size = layer.attention, layer.attention.head_size
        self.group, self.layer_idx, self.use_rope = layout.group, index, spec.use_rope
        self.head_dim, self.scaling = size, size**-0.5

        per_kv_head = spec.heads // spec.kv_heads
        heads = layout.own_part(spec.heads)
        kv_heads = range(heads[0] // per_kv_head, heads[-1] // per_kv_head + 1)
        is_shared = self.group is not None and spec.kv_heads % self.group.world_size != 0
        repeated = size * (heads[0] % per_kv_head != 0) if is_shared else None
        # The kernel gives each head of keys an equal run of queries. Where this rank's runs are not
        # equal, it repeats heads.
        run = len(heads) if len(kv_heads) == 1 else math.gcd(len(heads), per_kv_head)
        self._kv_order = [head // per_kv_head - kv_heads.start for head in heads[::run]]

        def projection(count: int, own: range, repeated: int | None) -> torch.nn.Linear:
            features = range(own.start * size, own.stop * size)
            return layout.column_linear(
                layer.hidden_size, count * size, spec.qkv_bias, features, repeated
            )

        self.q_proj = projection(spec.heads, heads, None)
        self.k_proj = projection(spec.kv_heads, kv_heads, repeated)
        self.v_proj = projection(spec.kv_heads, kv_heads, repeated)
        self.o_proj = layout.row_linear(spec.heads * size, layer.hidden_size, spec.output_bias)
        self.q_norm, self.k_norm = (
            HeadRMSNorm(size, layer.norm_eps, layout) if spec.normalizes_heads else None
            for _ in "qk"
        )

    @property
    def cached_heads(self) -> int:
        """How many heads of keys this rank stores."""
        return len(self._kv_order)

    def join(self, device: torch.device) -> None:
        self._joined = joined([self.q_proj, self.k_proj, self.v_proj], device)

    @property
    def input_quant(self) -> Quant | None:
        return input_quant(self._joined)

    def forward(self, x: Tensor, angles: Angles, keys: KeyStore) -> Tensor:
        if self._joined is None:
            x = replicated(x, self.group)
            projected = [self.q_proj(x), self.k_proj(x), self.v_proj(x)]
        else:
            projected = self._joined.split(self._joined(x))
        q, k, v = (t.unflatten(-1, (-1, self.head_dim)) for t in projected)
        turns = angles if self.use_rope else None
        heads = Heads(q, k, v, self.q_norm, self.k_norm, turns, self._kv_order)
        scale = None if self.scaling == self.head_dim**-0.5 else self.scaling
        result: Tensor = self.o_proj(keys.attend(self.layer_idx, heads, scale).flatten(2))
        return result


class SiLU(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = call(SILU_MUL_APART, x, x.new_ones(()).expand_as(x))
        return result


class Mlp(torch.nn.Module):
    _joined: Joined | None = None

    def __init__(self, layer: LayerSpec, layout: Layout) -> None:
        super().__init__()
        hidden, features, bias = layer.hidden_size, layer.mlp.features, layer.mlp.bias
        self.group = layout.group
        self.gate_proj = layout.column_linear(hidden, features, bias, layout.own_part(features))
        self.up_proj = layout.column_linear(hidden, features, bias, layout.own_part(features))
        self.down_proj = layout.row_linear(features, hidden, bias)
        self.act_fn = SiLU()

    def join(self, device: torch.device) -> None:
        self._joined = joined([self.gate_proj, self.up_proj], device)

    @property
    def input_quant(self) -> Quant | None:
        return input_quant(self._joined)

    def _activated(self, x: Tensor) -> Any:
        if self._joined is not None:
            return silu_mul(self._joined(x), quant=input_quant(self.down_proj))
        x = replicated(x, self.group)
        gate, up = self.gate_proj(x), self.up_proj(x)
        if _is_watched(self.act_fn, SiLU):
            return self.act_fn(gate) * up
        return call(SILU_MUL_APART, gate, up)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down_proj(self._activated(x))
        return result


def residual_norm(spec: LayerSpec, layout: Layout) -> RMSNorm:
    return RMSNorm(spec.hidden_size, spec.norm_eps, device=layout.device, dtype=layout.dtype)


class DecoderLayer(torch.nn.Module):
    def __init__(self, spec: LayerSpec, index: int, layout: Layout) -> None:
        super().__init__()
        self.self_attn = Attention(spec, index, layout)
        self.mlp = Mlp(spec, layout)
        self.input_layernorm = residual_norm(spec, layout)
        self.post_attention_layernorm = residual_norm(spec, layout)

    def forward(
        self, x: Tensor, residual: Tensor | None, angles: Angles, keys: KeyStore
    ) -> tuple[Tensor, Tensor]:
        """The hidden state comes in and goes out as two terms, which the next norm adds."""
        quant = input_quant(self.self_attn)
        normalized, residual = add_and_normalize(self.input_layernorm, x, residual, quant)
        return self.after_attention(self.self_attn(normalized, angles, keys), residual)

    def after_attention(self, mixed: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        norm, quant = self.post_attention_layernorm, input_quant(self.mlp)
        normalized, residual = add_and_normalize(norm, mixed, residual, quant)
        return self.mlp(normalized), residual
