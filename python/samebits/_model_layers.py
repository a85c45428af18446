"""A decoder layer's modules, whole or as one rank's part. A stock module becomes each in place, and
they are called as transformers calls its own."""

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
from ._group import Group
from ._linear_layers import Linear, RowParallelLinear, replicated
from ._model_modules import become, is_watched, unwrapped
from ._model_step import Step, cache_in
from .nn import RMSNorm


def convert_linear(module: Any, shards: int = 1) -> None:
    """It keeps its very parameters, so ties and optimizers hold."""
    stock = unwrapped(module)
    model = Linear(stock.in_features, stock.out_features, False, "meta", shards=shards)
    model._parameters.clear()
    become(stock, model)


def convert_norm(module: Any) -> None:
    stock = unwrapped(module)
    model = RMSNorm(len(stock.weight), stock.variance_epsilon, device="meta")
    model._parameters.clear()
    become(stock, model)


class OutputSlice(Linear):
    """Some of a linear layer's output features. Unlike a `ColumnParallelLinear`'s they can be
    another rank's too, and its owner sums the gradient of x, once for all that read it."""

    def __init__(self, stock: torch.nn.Linear, features: range, sharers: Group | None) -> None:
        self._features, self._sharers = features, sharers
        super().__init__(stock.in_features, stock.out_features, False, "meta")
        for name, whole in stock.named_parameters():
            own = self._alone(self._own(whole.detach()))
            setattr(self, name, torch.nn.Parameter(own, whole.requires_grad))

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


def _keep_outputs(
    module: Any, group: Group | None, features: range, is_shared: bool = False
) -> None:
    if group is None:
        return convert_linear(module)
    stock = unwrapped(module)
    become(stock, OutputSlice(stock, features, group if is_shared else None))


def _keep_inputs(module: Any, group: Group | None, shards: int) -> None:
    if group is None:
        return convert_linear(module, shards)
    stock = unwrapped(module)
    become(stock, RowParallelLinear._of(stock, stock.weight.device, group, shards=shards))


def _own_part(count: int, group: Group | None) -> range:
    rank, ranks = (0, 1) if group is None else (group.rank, group.world_size)
    return range(count * rank // ranks, count * (rank + 1) // ranks)


class Attention(torch.nn.Module):
    q_proj: Any
    k_proj: Any
    v_proj: Any
    o_proj: Any
    layer_idx: int
    head_dim: int
    scaling: float

    def convert(self, group: Group | None, shards: int) -> None:
        self.group, size = group, self.head_dim
        all_heads, all_kv_heads = (p.out_features // size for p in (self.q_proj, self.k_proj))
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

        _keep_outputs(self.q_proj, group, features(heads))
        _keep_outputs(self.k_proj, group, features(kv_heads), is_shared)
        _keep_outputs(self.v_proj, group, features(kv_heads), is_shared)
        _keep_inputs(self.o_proj, group, shards)
        for name in "q_norm", "k_norm":
            if hasattr(self, name):
                convert_norm(getattr(self, name))
                unwrapped(getattr(self, name)).__class__ = HeadNorm
                unwrapped(getattr(self, name)).group = group
            else:
                setattr(self, name, None)

    def _heads(self, x: Tensor, norm: Any = None) -> Tensor:
        x = x.unflatten(-1, (-1, self.head_dim))
        return x if norm is None else norm(x)

    def forward(self, hidden_states: Tensor, **arguments: Any) -> tuple[Tensor, None]:
        step: Step = arguments["samebits_step"]
        angles, mask = arguments["position_embeddings"], arguments.get("attention_mask")
        if mask is not None and mask.numel() > 0:
            raise RuntimeError(
                "forward: a hook has given a layer its own attention_mask; a converted model takes "
                "one for all layers, as an argument of the model"
            )
        x = replicated(hidden_states, self.group)
        q = self._heads(self.q_proj(x), self.q_norm)
        k = self._heads(self.k_proj(x), self.k_norm)
        v = self._heads(self.v_proj(x))
        q, k = ops.call(ops.ROPE, q, k, angles.positions, angles.frequencies, angles.factor)
        if len(self._kv_order) > k.shape[2]:
            k, v = (torch.stack([t[:, :, head] for head in self._kv_order], 2) for t in (k, v))
        scale = None if self.scaling == self.head_dim**-0.5 else self.scaling
        mixed = step.attend(q, k, v, scale, cache_in(arguments), self.layer_idx)
        return self.o_proj(mixed.flatten(2)), None


class HeadNorm(RMSNorm):
    """Each rank uses the whole weight for its own heads."""

    group: Group | None

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        assert self.weight is not None
        return _functional.rms_norm(x, replicated(self.weight, self.group), self.eps)


class SiLU(torch.nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = ops.call(ops.SILU_MUL_APART, x, x.new_ones(()).expand_as(x))
        return result


class Mlp(torch.nn.Module):
    gate_proj: Any
    up_proj: Any
    down_proj: Any
    act_fn: Any

    def convert(self, group: Group | None, shards: int) -> None:
        self.group = group
        features = _own_part(self.gate_proj.out_features, group)
        _keep_outputs(self.gate_proj, group, features)
        _keep_outputs(self.up_proj, group, features)
        _keep_inputs(self.down_proj, group, shards)
        unwrapped(self.act_fn).__class__ = SiLU

    def forward(self, x: Tensor) -> Tensor:
        x = replicated(x, self.group)
        gate, up = self.gate_proj(x), self.up_proj(x)
        if is_watched(self.act_fn, SiLU):
            activated = self.act_fn(gate) * up
        else:
            activated = ops.call(ops.SILU_MUL_APART, gate, up)
        result: Tensor = self.down_proj(activated)
        return result


def _add(x: Tensor, residual: Tensor) -> Tensor:
    """Under autocast the residual can be the wider."""
    result: Tensor = ops.call(ops.ADD, x.to(residual.dtype), residual)
    return result


def _run_layer(layer: Any, hidden_states: Tensor, **arguments: Any) -> Tensor:
    if "samebits_step" not in arguments:
        raise RuntimeError("forward: call a converted model as `model(...)`, so that its hooks run")
    arguments["samebits_step"].compare_once(hidden_states)
    mixed, _ = layer.self_attn(hidden_states=layer.input_layernorm(hidden_states), **arguments)
    norm = layer.post_attention_layernorm
    if is_watched(norm, RMSNorm):
        residual = _add(
            mixed, hidden_states.to(torch.promote_types(mixed.dtype, hidden_states.dtype))
        )
        x = norm(residual)
    else:
        x, residual = norm(mixed, hidden_states)
    return _add(layer.mlp(x), residual)


def convert_layer(module: Any, kind: type, group: Group | None, shards: int) -> None:
    layer = unwrapped(module)
    for name, ours in ("self_attn", Attention), ("mlp", Mlp):
        part = unwrapped(getattr(layer, name))
        part.__class__ = ours
        part.convert(group, shards)
    convert_norm(layer.input_layernorm)
    convert_norm(layer.post_attention_layernorm)
    layer.__class__ = kind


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
