"""Turns transformers' modules into the decoder's, in place. Each keeps its identity, and so its
hooks and wrappers, and is called as transformers calls its own."""

import dataclasses
import functools
import itertools
from typing import Any, TypeGuard

import torch
from torch import Tensor

from ..._torch_compat import become, unwrapped
from ...models import _decoder, _delta_net
from ...models._description import AttentionSpec, Family, LayerSpec
from ...models._families import FAMILIES
from ...models._layout import Layout
from ...models._sparse_mlp import ClampedExperts, Router, SiluExperts, SparseMlp
from ...nn import Experts, Linear
from ...nn._accumulator import accumulator_of
from ...nn._divisible import Divisible
from ...nn._linear_base import LinearBase
from ...nn._matrix_terms import TableTerms
from ...nn._rowwise import Norm
from ...nn._state import gather_own_state
from ...ops._embedding import embedding, scaled
from ...ops._exact_sums import with_receiver
from ...ops._registration import receiver_of
from ._step import CachedStore, cache_in
from ._stock import role_of, stock_class

# What a user may have changed on a module since it was made from the config.
_KEPT_SETTINGS = {
    "layer_idx",
    "scaling",
    "use_rope",
    "top_k",
    "norm_topk_prob",
    "routed_scaling_factor",
}
_SCALED_EMBEDDINGS = {
    f"{family.name}TextScaledWordEmbedding"
    for family in FAMILIES.values()
    if family.scales_embeddings
}


def _store_in(arguments: dict[str, Any]) -> CachedStore:
    mask = arguments.get("attention_mask")
    if mask is not None and mask.numel() > 0:
        raise RuntimeError(
            "forward: a hook has given a layer its own attention_mask; a converted model takes "
            "one for all layers, as an argument of the model"
        )
    return CachedStore(arguments["samebits_step"], cache_in(arguments))


class Attention(_decoder.Attention):
    def forward(self, hidden_states: Tensor, **arguments: Any) -> tuple[Tensor, None]:  # type: ignore[override]
        angles = arguments["position_embeddings"]
        return super().forward(hidden_states, angles, _store_in(arguments)), None


class DeltaNet(_delta_net.DeltaNet):
    def forward(self, hidden_states: Tensor, **arguments: Any) -> Tensor:  # type: ignore[override]
        return super().forward(hidden_states, None, _store_in(arguments))


class SinkAttention(Attention):
    """It has a parameter of its own, which transformers initializes."""


class Embedding(torch.nn.Embedding):
    # Rows that are only looked up are cast by the first layer.
    _compute_dtype: torch.dtype | None = None
    # As in Gemma's class.
    scalar_embed_scale: float | None = None

    def forward(self, input: Tensor, *, _weight: Tensor | None = None) -> Tensor:
        table = self.weight if _weight is None else _weight
        adapters = receiver_of(_weight) or ()
        if (accumulator := accumulator_of(self)) and (self.weight.requires_grad or adapters):
            terms = TableTerms(accumulator, self.weight, adapters, table.dtype)
            table = with_receiver(table, terms)
        rows = embedding(input, table, self.padding_idx)
        if self.scalar_embed_scale is None:
            return rows
        return scaled(rows.to(self._compute_dtype or rows.dtype), self.scalar_embed_scale)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        gather_own_state(self, state, prefix)
        super()._load_from_state_dict(state, prefix, *others)


def _as_computed(x: Tensor, dtype: torch.dtype) -> Tensor:
    kind = x.device.type
    if (
        kind != "meta"
        and torch.is_autocast_enabled(kind)
        and torch.get_autocast_dtype(kind) != dtype
    ):
        raise RuntimeError(
            f"forward: autocast is to {torch.get_autocast_dtype(kind)}, but the model was "
            f"converted with compute_dtype={dtype}; use one type, or no autocast"
        )
    return x.to(dtype)


class DecoderLayer(_decoder.DecoderLayer):
    _compute_dtype: torch.dtype | None = None

    def forward(self, hidden_states: Tensor, **arguments: Any) -> Tensor:  # type: ignore[override]
        if "samebits_step" not in arguments:
            raise RuntimeError(
                "forward: call a converted model as `model(...)`, so that its hooks run"
            )
        if self._compute_dtype is not None:
            hidden_states = _as_computed(hidden_states, self._compute_dtype)
        if accumulator := accumulator_of(self):  # a checkpoint may run after a later call
            accumulator.latest = arguments["samebits_step"].exact
            accumulator.watch_padding(hidden_states, accumulator.sequences)
        arguments["samebits_step"].compare_once(hidden_states)
        mixed = self.mixer(hidden_states=self.input_layernorm(hidden_states), **arguments)
        mixed = mixed if isinstance(mixed, Tensor) else mixed[0]
        return _decoder.add(*self.after_attention(mixed, hidden_states))


# The decoder's classes that transformers has to recognize.
_RECOGNIZED = DecoderLayer, DeltaNet, SinkAttention, SparseMlp, Router, SiluExperts, ClampedExperts


@functools.cache
def _class_like_stock(family: Family, ours: type) -> type:
    """Recorded outputs, initializers, checkpointing and wrapping policies find a module by its
    class or its name."""
    stock = stock_class(family, role_of(ours))
    return type(family.name + ours.__name__, (ours, stock), {"__module__": __name__})


def __getattr__(name: str) -> type:
    """Lets pickle find those classes."""
    for family, ours in itertools.product(FAMILIES.values(), _RECOGNIZED):
        if name == family.name + ours.__name__:
            return _class_like_stock(family, ours)
    raise AttributeError(name)


def is_parallel(module: Any) -> TypeGuard[Any]:
    """Whether it is one rank's part of a layer, even a part that happens to be all of it."""
    return isinstance(module, Divisible) and module.group is not None


def _keep_own_parts(stock: Any, ours: Divisible) -> None:
    for name, whole in list(stock.named_parameters(recurse=False)):
        part = ours.local_slice(whole.detach()).clone(memory_format=torch.contiguous_format)
        own = torch.nn.Parameter(part, whole.requires_grad)
        vars(own).update(vars(whole))
        setattr(stock, name, own)


def convert_like(module: Any, ours: Any) -> None:
    """Makes a stock module the same as `ours`. One that is not divided keeps its very parameters,
    so ties and optimizers hold."""
    stock = unwrapped(module)
    for name, child in ours.named_children():
        convert_like(getattr(stock, name), child)
    if is_parallel(ours):
        _keep_own_parts(stock, ours)
    if isinstance(ours, Norm):
        ours.eps = stock.variance_epsilon if hasattr(stock, "variance_epsilon") else stock.eps
    buffers = [name for name, _ in ours.named_buffers(recurse=False)]
    for name in *(vars(ours).keys() & vars(stock).keys() & _KEPT_SETTINGS), *buffers:
        setattr(ours, name, getattr(stock, name))
    become(stock, ours)


def mark_for_adapters(model: Any) -> None:
    """An adapter on a layer that has this mark is taken over, or refused."""
    for module in model.modules():
        is_ours = isinstance(module, (Divisible, Embedding, Router, _delta_net.Filters))
        if is_ours and not getattr(module, "quant", None):
            vars(module)["_samebits_converted"] = True


def is_stock_embedding(module: Any) -> bool:
    """PyTorch's, or the one with which a family scales its rows."""
    kind = type(module)
    is_scaled = kind.__module__.startswith("transformers.") and kind.__name__ in _SCALED_EMBEDDINGS
    return kind is torch.nn.Embedding or is_scaled


def is_convertible_embedding(module: Any) -> bool:
    if not is_stock_embedding(module):
        return False
    return module.max_norm is None and not (module.sparse or module.scale_grad_by_freq)


def convert_embeddings(module: Any) -> None:
    """Those that a user has replaced or given options are left."""
    if is_convertible_embedding(unwrapped(module)):
        unwrapped(module).__class__ = Embedding


def no_cache_shape() -> None:
    """Has a static cache take its shape and type from the first keys, and not from the model."""


def set_precision(model: Any, compute: torch.dtype | None, head: torch.dtype | None) -> None:
    if compute is not None:
        model._get_static_cache_init_shape = no_cache_shape
    for module in model.modules():
        if isinstance(module, (DecoderLayer, Embedding, Experts, LinearBase, Norm)):
            module._compute_dtype = compute
    for module in model.lm_head.modules() if hasattr(model, "lm_head") else ():
        if isinstance(module, Linear):
            module._out_dtype = head


def convert_linear(module: Any) -> None:
    stock = unwrapped(module)
    convert_like(stock, Linear(stock.in_features, stock.out_features, device="meta"))


def convert_norm(module: Any, layer: LayerSpec) -> None:
    """The one after the last layer."""
    layer = dataclasses.replace(layer, hidden_size=len(unwrapped(module).weight))
    convert_like(module, _decoder.residual_norm(layer, Layout(None, 1, "meta")))


def _attention_as_it_is(spec: AttentionSpec, stock: Any) -> AttentionSpec:
    size = stock.head_dim
    heads = stock.o_proj.in_features // size
    if spec.is_joined:
        kv_heads = (stock.qkv_proj.out_features // size - heads) // 2
    else:
        kv_heads = stock.k_proj.out_features // size
    return dataclasses.replace(spec, heads=heads, kv_heads=kv_heads, head_size=size)


def _as_it_is(spec: LayerSpec, layer: Any) -> LayerSpec:
    """A layer may have been pruned."""
    attention = spec.attention
    if spec.delta is None:
        attention = _attention_as_it_is(attention, layer.self_attn)
    mlp, experts, dense = spec.mlp, spec.experts, layer.mlp
    if experts is not None:
        for name in "alpha", "limit":
            if (found := getattr(dense.experts, name, None)) not in (None, getattr(experts, name)):
                raise RuntimeError(
                    f"convert: the experts have {name}={found}, but by the config's swiglu_{name} "
                    f"a sampler has {getattr(experts, name)}; make the two agree"
                )
        experts = dataclasses.replace(experts, count=len(dense.experts.down_proj))
        dense = getattr(dense, experts.shared_name, None)
    if mlp is not None:
        mlp = dataclasses.replace(mlp, features=dense.down_proj.in_features)
    return dataclasses.replace(spec, attention=attention, mlp=mlp, experts=experts)


def convert_layers(layers: Any, family: Family, specs: list[LayerSpec], layout: Layout) -> None:
    """All are built, on the meta device, before any is changed, since building can refuse."""
    built = [
        _decoder.DecoderLayer(_as_it_is(spec, layer), index, layout)
        for index, (spec, layer) in enumerate(zip(specs, layers, strict=True))
    ]
    for layer, ours in zip(layers, built, strict=True):
        ours.__class__ = DecoderLayer
        attention = SinkAttention if hasattr(ours.mixer, "sinks") else Attention
        ours.mixer.__class__ = DeltaNet if hasattr(ours, "linear_attn") else attention
        for module in ours.modules():
            kind: type = type(module)
            if kind in _RECOGNIZED:
                module.__class__ = _class_like_stock(family, kind)
        convert_like(layer, ours)
