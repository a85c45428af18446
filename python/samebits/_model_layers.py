"""A decoder layer's modules, whole or as one rank's part. Their children have the names that
transformers gives them."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.llama import modeling_llama
from transformers.models.qwen2 import modeling_qwen2
from transformers.models.qwen3 import modeling_qwen3

from . import _functional
from . import _library as ops
from ._attention import attend
from ._attention_steps import Keys
from ._group import Group
from ._linear_layers import Linear, RowParallelLinear, replicated
from ._model_inputs import cache_in
from ._model_rope import Angles
from .nn import RMSNorm


def whole_linear(stock: torch.nn.Linear, shards: int = 1) -> Linear:
    """It takes over the very parameters, so ties and optimizers hold."""
    layer = Linear(stock.in_features, stock.out_features, False, "meta", shards=shards)
    layer.weight, layer.bias = stock.weight, stock.bias
    return layer.train(stock.training)


def norm(stock: Any) -> RMSNorm:
    layer = RMSNorm(len(stock.weight), stock.variance_epsilon, device="meta")
    layer.weight = stock.weight
    return layer.train(stock.training)


class OutputSlice(Linear):
    """Some of a linear layer's output features. Unlike a `ColumnParallelLinear`'s they can be
    another rank's too, and its owner sums the gradient of x, once for all that read it."""

    def __init__(self, stock: torch.nn.Linear, features: range, sharers: Group | None) -> None:
        self._features, self._sharers = features, sharers
        super().__init__(stock.in_features, stock.out_features, False, "meta")
        for name, whole in stock.named_parameters():
            own = self._alone(self._own(whole.detach()))
            setattr(self, name, torch.nn.Parameter(own, whole.requires_grad))
        self.train(stock.training)

    def _own(self, whole: Any) -> Any:
        return whole[self._features.start : self._features.stop]

    def _alone(self, part: Tensor) -> Tensor:
        return part.clone(memory_format=torch.contiguous_format)

    def _shared(self, own: Any) -> Any:
        if self._sharers is None or own is None or not torch.is_grad_enabled():
            return own
        margins = self._features.start, self.out_features - self._features.stop
        whole = F.pad(own, (0, 0) * (own.dim() - 1) + margins)
        return self._own(replicated(whole, self._sharers))

    def forward(self, x: Any) -> Tensor:
        return _functional.linear(x, self._shared(self.weight), self._shared(self.bias))


def _outputs(
    stock: torch.nn.Linear, group: Group | None, features: range, is_shared: bool = False
) -> Linear:
    if group is None:
        return whole_linear(stock)
    return OutputSlice(stock, features, group if is_shared else None)


def _inputs(stock: torch.nn.Linear, group: Group | None, shards: int) -> torch.nn.Module:
    if group is None:
        return whole_linear(stock, shards)
    return RowParallelLinear._of(stock, stock.weight.device, group, shards=shards)


def _own_part(count: int, group: Group | None) -> range:
    rank, ranks = (0, 1) if group is None else (group.rank, group.world_size)
    return range(count * rank // ranks, count * (rank + 1) // ranks)


class Attention(torch.nn.Module):
    def __init__(self, stock: Any, group: Group | None, shards: int) -> None:
        super().__init__()
        self.group, self.layer_idx, self.head_dim = group, stock.layer_idx, stock.head_dim
        self.training = stock.training
        size = stock.head_dim
        all_heads, all_kv_heads = (p.out_features // size for p in (stock.q_proj, stock.k_proj))
        per_kv_head = all_heads // all_kv_heads
        heads = _own_part(all_heads, group)
        kv_heads = range(heads[0] // per_kv_head, heads[-1] // per_kv_head + 1)
        is_shared = group is not None and all_kv_heads % group.world_size != 0
        # The kernel gives each head of keys an equal run of queries. Where this rank's runs are not
        # equal, it repeats heads.
        run = len(heads) if len(kv_heads) == 1 else math.gcd(len(heads), per_kv_head)
        self._kv_order = [head // per_kv_head - kv_heads.start for head in heads[::run]]

        def features(of: range) -> range:
            return range(of.start * size, of.stop * size)

        self.q_proj = _outputs(stock.q_proj, group, features(heads))
        self.k_proj = _outputs(stock.k_proj, group, features(kv_heads), is_shared)
        self.v_proj = _outputs(stock.v_proj, group, features(kv_heads), is_shared)
        self.o_proj = _inputs(stock.o_proj, group, shards)
        self.q_norm = norm(stock.q_norm) if hasattr(stock, "q_norm") else None
        self.k_norm = norm(stock.k_norm) if hasattr(stock, "k_norm") else None

    def _heads(self, x: Tensor, of_each: RMSNorm | None = None) -> Tensor:
        x = x.unflatten(-1, (-1, self.head_dim))
        if of_each is None or of_each.weight is None:
            return x
        return _functional.rms_norm(x, replicated(of_each.weight, self.group), of_each.eps)

    def forward(self, x: Tensor, angles: Angles, keys: Keys, cache: Any) -> Tensor:
        x = replicated(x, self.group)
        q = self._heads(self.q_proj(x), self.q_norm)
        k = self._heads(self.k_proj(x), self.k_norm)
        v = self._heads(self.v_proj(x))
        q, k = ops.call(ops.ROPE, q, k, *angles)
        if len(self._kv_order) > k.shape[2]:
            k, v = (torch.stack([t[:, :, head] for head in self._kv_order], 2) for t in (k, v))
        past = k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            past = cache.update(*past, self.layer_idx)
        if keys.cu_seqlens_q is None:
            mixed = attend(q.transpose(1, 2), *past, keys, None).transpose(1, 2)
        else:
            mixed = attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), keys, None)
        result: Tensor = self.o_proj(mixed.reshape(q.shape).flatten(2))
        return result


class Mlp(torch.nn.Module):
    def __init__(self, stock: Any, group: Group | None, shards: int) -> None:
        super().__init__()
        self.group, self.training = group, stock.training
        features = _own_part(stock.gate_proj.out_features, group)
        self.gate_proj = _outputs(stock.gate_proj, group, features)
        self.up_proj = _outputs(stock.up_proj, group, features)
        self.down_proj = _inputs(stock.down_proj, group, shards)

    def forward(self, x: Tensor) -> Tensor:
        x = replicated(x, self.group)
        result: Tensor = self.down_proj(
            ops.call(ops.SILU_MUL_APART, self.gate_proj(x), self.up_proj(x))
        )
        return result


def _run_layer(layer: Any, hidden_states: Tensor, **arguments: Any) -> Tensor:
    if "samebits_keys" not in arguments:
        raise RuntimeError("forward: call a converted model as `model(...)`, so that its hooks run")
    mixed = layer.self_attn(
        layer.input_layernorm(hidden_states),
        arguments["position_embeddings"],
        arguments["samebits_keys"],
        cache_in(arguments),
    )
    x, residual = layer.post_attention_layernorm(mixed, hidden_states)
    # Under autocast the residual can be the wider.
    result: Tensor = ops.call(ops.ADD, layer.mlp(x).to(residual.dtype), residual)
    return result


# Hidden states, checkpointing and wrapping policies find a decoder layer by its class or its name.
class LlamaDecoderLayer(modeling_llama.LlamaDecoderLayer):
    forward = _run_layer


class Qwen2DecoderLayer(modeling_qwen2.Qwen2DecoderLayer):
    forward = _run_layer


class Qwen3DecoderLayer(modeling_qwen3.Qwen3DecoderLayer):
    forward = _run_layer


LAYERS: dict[type, type] = {
    modeling_llama.LlamaModel: LlamaDecoderLayer,
    modeling_qwen2.Qwen2Model: Qwen2DecoderLayer,
    modeling_qwen3.Qwen3Model: Qwen3DecoderLayer,
}
