"""The decoder of every family, whole or as one rank's part. Its parameters have the names that
checkpoints give them, and `load_state_dict` takes the whole model's."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .._torch_compat import has_global_forward_hooks, has_hooks
from ..nn import RMSNorm
from ..nn._linear import replicated
from ..ops._activations import ADD, SILU_MUL_APART
from ..ops._library import call
from ..ops._norms import rms_norm
from ..ops._rope import ROPE
from ._description import Family, LayerSpec
from ._layout import Layout
from ._rope import Angles, Rope
from ._support import checked_layers


class KeyStore(Protocol):
    """Where keys and values are kept, and which of them each query sees, during one call of a
    model. This is all that differs between transformers and an engine with a paged cache."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        """Stores k and v, and returns attention's result. All are [batch, tokens, heads, dim]."""


def _is_watched(module: Any, kind: type) -> bool:
    """Whether a user has hooked or replaced it, so that it must not be fused with a neighbour."""
    return type(module) is not kind or has_hooks(module) or has_global_forward_hooks()


def _add(x: Tensor, residual: Tensor) -> Tensor:
    """Under autocast the residual can be the wider."""
    result: Tensor = call(ADD, x.to(residual.dtype), residual)
    return result


class HeadRMSNorm(RMSNorm):
    """Each rank uses the whole weight for its own heads."""

    def __init__(self, size: int, eps: float, layout: Layout) -> None:
        super().__init__(size, eps, device=layout.device, dtype=layout.dtype)
        self.group = layout.group

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        assert self.weight is not None
        return rms_norm(x, replicated(self.weight, self.group), self.eps)


class Attention(torch.nn.Module):
    def __init__(self, layer: LayerSpec, index: int, layout: Layout) -> None:
        super().__init__()
        spec, size = layer.attention, layer.attention.head_size
        self.group, self.layer_idx, self.use_rope = layout.group, index, spec.use_rope
        self.head_dim, self.scaling = size, size**-0.5

        per_kv_head = spec.heads // spec.kv_heads
        heads = layout.own_part(spec.heads)
        kv_heads = range(heads[0] // per_kv_head, heads[-1] // per_kv_head + 1)
        is_shared = self.group is not None and spec.kv_heads % self.group.world_size != 0
        # The kernel gives each head of keys an equal run of queries. Where this rank's runs are not
        # equal, it repeats heads.
        run = len(heads) if len(kv_heads) == 1 else math.gcd(len(heads), per_kv_head)
        self._kv_order = [head // per_kv_head - kv_heads.start for head in heads[::run]]

        def projection(count: int, own: range, is_shared: bool) -> torch.nn.Linear:
            features = range(own.start * size, own.stop * size)
            return layout.column_linear(
                layer.hidden_size, count * size, spec.qkv_bias, features, is_shared
            )

        self.q_proj = projection(spec.heads, heads, False)
        self.k_proj = projection(spec.kv_heads, kv_heads, is_shared)
        self.v_proj = projection(spec.kv_heads, kv_heads, is_shared)
        self.o_proj = layout.row_linear(spec.heads * size, layer.hidden_size, spec.output_bias)
        self.q_norm, self.k_norm = (
            HeadRMSNorm(size, layer.norm_eps, layout) if spec.normalizes_heads else None
            for _ in "qk"
        )

    def _heads(self, x: Tensor, norm: Any = None) -> Tensor:
        x = x.unflatten(-1, (-1, self.head_dim))
        return x if norm is None else norm(x)

    def forward(self, x: Tensor, angles: Angles, keys: KeyStore) -> Tensor:
        x = replicated(x, self.group)
        q = self._heads(self.q_proj(x), self.q_norm)
        k = self._heads(self.k_proj(x), self.k_norm)
        v = self._heads(self.v_proj(x))
        if self.use_rope:
            q, k = call(ROPE, q, k, angles.positions, angles.frequencies, angles.factor)
        if len(self._kv_order) > k.shape[2]:
            k, v = (torch.stack([t[:, :, head] for head in self._kv_order], 2) for t in (k, v))
        scale = None if self.scaling == self.head_dim**-0.5 else self.scaling
        result: Tensor = self.o_proj(keys.attend(self.layer_idx, q, k, v, scale).flatten(2))
        return result


class SiLU(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = call(SILU_MUL_APART, x, x.new_ones(()).expand_as(x))
        return result


class Mlp(torch.nn.Module):
    def __init__(self, layer: LayerSpec, layout: Layout) -> None:
        super().__init__()
        hidden, features, bias = layer.hidden_size, layer.mlp.features, layer.mlp.bias
        self.group = layout.group
        self.gate_proj = layout.column_linear(hidden, features, bias, layout.own_part(features))
        self.up_proj = layout.column_linear(hidden, features, bias, layout.own_part(features))
        self.down_proj = layout.row_linear(features, hidden, bias)
        self.act_fn = SiLU()

    def forward(self, x: Tensor) -> Tensor:
        x = replicated(x, self.group)
        gate, up = self.gate_proj(x), self.up_proj(x)
        if _is_watched(self.act_fn, SiLU):
            activated = self.act_fn(gate) * up
        else:
            activated = call(SILU_MUL_APART, gate, up)
        result: Tensor = self.down_proj(activated)
        return result


def _norm(spec: LayerSpec, layout: Layout) -> RMSNorm:
    return RMSNorm(spec.hidden_size, spec.norm_eps, device=layout.device, dtype=layout.dtype)


class DecoderLayer(torch.nn.Module):
    def __init__(self, spec: LayerSpec, index: int, layout: Layout) -> None:
        super().__init__()
        self.self_attn = Attention(spec, index, layout)
        self.mlp = Mlp(spec, layout)
        self.input_layernorm = _norm(spec, layout)
        self.post_attention_layernorm = _norm(spec, layout)

    def forward(self, x: Tensor, angles: Angles, keys: KeyStore) -> Tensor:
        return self.run(x, lambda normalized: self.self_attn(normalized, angles, keys))

    def run(self, x: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        """`attend` calls `self_attn`, whose arguments a host may have changed."""
        mixed, norm = attend(self.input_layernorm(x)), self.post_attention_layernorm
        if _is_watched(norm, RMSNorm):
            residual = _add(mixed, x.to(torch.promote_types(mixed.dtype, x.dtype)))
            normalized = norm(residual)
        else:
            normalized, residual = norm(mixed, x)
        return _add(self.mlp(normalized), residual)


class Decoder(torch.nn.Module):
    """From tokens to the last hidden states, for a host that brings no model of its own."""

    def __init__(self, family: Family, config: Any, layout: Layout) -> None:
        super().__init__()
        specs = checked_layers("Decoder", family, config, layout)
        self.embed_tokens = torch.nn.Embedding(
            config.vocab_size, config.hidden_size, device=layout.device, dtype=layout.dtype
        )
        self.layers = torch.nn.ModuleList(DecoderLayer(s, i, layout) for i, s in enumerate(specs))
        self.norm = _norm(specs[-1], layout)
        self.rotary_emb = Rope(
            config, specs[0].attention.head_size, self.embed_tokens.weight.device
        )

    def forward(self, tokens: Tensor, positions: Tensor, keys: KeyStore) -> Tensor:
        """Both are [batch, tokens]."""
        x = self.embed_tokens(tokens)
        angles = self.rotary_emb(x, positions)
        for layer in self.layers:
            x = layer(x, angles, keys)
        result: Tensor = self.norm(x)
        return result
