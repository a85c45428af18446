"""RMSNorm and LayerNorm, alone or after the residual's sum."""

from typing import Any, overload

from torch import Tensor

from ._library import FLOATS, call
from ._matmul import as_rows
from ._quantize import Quant, call_quantizing, quantizing_operator
from ._quantized import Quantized
from ._reductions import sum_to
from ._registration import Gradients, fake_like, gradient_operator, keep_tensors, operator


@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    quant: None = None,
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    quant: Quant,
) -> Quantized: ...
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    quant: Quant | None = None,
) -> Any:
    """Normalizes the last dimension, rounds to x's type, and then multiplies by the weight.

    With `zero_centered`, it multiplies by `1 + weight` and only then rounds, as Gemma does.
    """
    if zero_centered:
        return _affine("rms_norm", quant, x, None, weight, None, eps, False, True)[0]
    if quant is None:
        return call(RMS_NORM, x, weight, eps)
    return call_quantizing("rms_norm", RMS_NORM_QUANTIZED, quant, x, weight, eps)[0]


@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    quant: None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    quant: Quant,
) -> tuple[Quantized, Tensor]: ...
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    zero_centered: bool = False,
    quant: Quant | None = None,
) -> Any:
    """`(rms_norm(x + residual, ...), x + residual)`, in one kernel."""
    x, residual = _promoted(x, residual)
    if zero_centered:
        return _affine("add_rms_norm", quant, x, residual, weight, None, eps, False, True)
    if quant is None:
        return call(ADD_RMS_NORM, x, residual, weight, eps)
    return tuple(
        call_quantizing("add_rms_norm", ADD_RMS_NORM_QUANTIZED, quant, x, residual, weight, eps)
    )


@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    quant: None = None,
) -> Tensor: ...
@overload
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    quant: Quant,
) -> Quantized: ...
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    quant: Quant | None = None,
) -> Any:
    """LayerNorm over the last dimension, computed in fp32 and rounded once.

    The weight and the bias have one type, which need not be x's. With `zero_centered`, it
    multiplies by `1 + weight`, as Nemotron does.
    """
    return _affine("layer_norm", quant, x, None, weight, bias, eps, True, zero_centered)[0]


@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    quant: None = None,
) -> tuple[Tensor, Tensor]: ...
@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    quant: Quant,
) -> tuple[Quantized, Tensor]: ...
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    zero_centered: bool = False,
    quant: Quant | None = None,
) -> Any:
    """`(layer_norm(x + residual, ...), x + residual)`, in one kernel."""
    x, residual = _promoted(x, residual)
    return _affine("add_layer_norm", quant, x, residual, weight, bias, eps, True, zero_centered)


def _promoted(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """As `+` would."""
    if x.dtype != residual.dtype and x.dtype in FLOATS and residual.dtype in FLOATS:
        return x.float(), residual.float()
    return x, residual


def _affine(name: str, quant: Quant | None, *arguments: Any) -> Any:
    if quant is None:
        return call(_AFFINE, *arguments)
    return tuple(call_quantizing(name, _AFFINE_QUANTIZED, quant, *arguments))


def _formula(
    gradient: Tensor, x: Tensor, weight: Tensor | None, of_total: Tensor | None, *settings: Any
) -> Gradients:
    eps, centers, zero_centered, wants_weight = settings

    def centered(values: Tensor) -> Tensor:
        return values - values.mean(-1, keepdim=True) if centers else values

    inverse = (centered(x).square().mean(-1, keepdim=True) + eps).rsqrt()
    normalized = centered(x) * inverse
    weighted = gradient if weight is None else gradient * (weight + zero_centered)
    along = (weighted * normalized).mean(-1, keepdim=True)
    of_x = (centered(weighted) - normalized * along) * inverse
    of_weight = (gradient * normalized).sum_to_size(x.shape[-1]) if wants_weight else None
    return of_x if of_total is None else of_x + of_total, of_weight


def _fake_gradients(gradient: Tensor, x: Tensor, weight: Tensor | None, *others: Any) -> Gradients:
    like = x if weight is None else weight
    return fake_like(x), like.new_empty(like.shape if others[-1] else 0)


_GRADIENTS = gradient_operator("norm_gradient", _fake_gradients, _formula, 4)


def _with_receivers(
    ctx: Any, gradient: Tensor, x: Tensor, weight: Any, of_total: Any, settings: tuple[Any, ...]
) -> Any:
    """The gradient of x, for a weight or a bias that is summed exactly."""
    of_weight, of_bias = (*ctx.receivers[1:], None)[:2]
    if of_bias is not None:
        of_bias.add_rows(as_rows(gradient))
    if of_weight is None:
        return call(_GRADIENTS, gradient, x, weight, of_total, *settings, False)[0]
    rows = as_rows(gradient), as_rows(x), weight, None if of_total is None else as_rows(of_total)
    return of_weight.add_norm_terms(*rows, *settings).view(x.shape)


def _norm_gradients(
    ctx: Any,
    gradient: Tensor,
    of_total: Tensor | None,
    wants_weight: bool,
    wants_bias: bool = False,
) -> Gradients:
    """Those of the norm's input, its weight and its bias."""
    x, weight, *bias = ctx.saved_tensors
    settings = (*ctx.settings, False, False)[:3]  # plain RMSNorm has only eps
    if any(ctx.receivers[1:]):
        return _with_receivers(ctx, gradient, x, weight, of_total, settings), None, None
    of_x, of_weight = call(_GRADIENTS, gradient, x, weight, of_total, *settings, wants_weight)
    of_bias = sum_to(gradient, *bias) if wants_bias else None
    return of_x, of_weight if wants_weight else None, of_bias


def _backward_rms_norm(ctx: Any, gradient: Tensor) -> Gradients:
    return *_norm_gradients(ctx, gradient, None, ctx.needs_input_grad[1])[:2], None


RMS_NORM = operator("rms_norm", fake_like, _backward_rms_norm, keep_tensors(2))
RMS_NORM_QUANTIZED = quantizing_operator("rms_norm_quantized", fake_like)


def _fake_with_total(x: Tensor, residual: Tensor | None, *_: object) -> tuple[Tensor, Tensor]:
    return fake_like(x), x.new_empty(0 if residual is None else x.shape)


def _keep_total(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    keep_tensors(2)(ctx, (output[1], *inputs[2:]), output)


def _backward_add_rms_norm(ctx: Any, gradient: Tensor, of_total: Tensor) -> Gradients:
    of_both, of_weight, _ = _norm_gradients(ctx, gradient, of_total, ctx.needs_input_grad[2])
    return of_both, of_both, of_weight, None


def _of_total_alone(ctx: Any, of_data: Tensor, of_scale: Tensor, of_total: Tensor) -> Gradients:
    has_total = of_total is not None and of_total.numel() > 0
    wanted = enumerate(ctx.needs_input_grad)
    return tuple(of_total if has_total and is_wanted and i < 2 else None for i, is_wanted in wanted)


ADD_RMS_NORM = operator("add_rms_norm", _fake_with_total, _backward_add_rms_norm, _keep_total)
ADD_RMS_NORM_QUANTIZED = quantizing_operator(
    "add_rms_norm_quantized", _fake_with_total, _of_total_alone
)


def _keep_affine(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, residual, *others = inputs
    ctx.adds = residual is not None
    keep_tensors(3)(ctx, (output[1] if ctx.adds else x, *others), output)
    if not ctx.adds:
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)


def _backward_affine(ctx: Any, gradient: Tensor | None, of_total: Tensor | None) -> Gradients:
    if gradient is None:
        return (None,) * 7
    of_total = of_total if ctx.adds else None
    of_x, *of_parameters = _norm_gradients(ctx, gradient, of_total, *ctx.needs_input_grad[2:4])
    return of_x, of_x if ctx.adds else None, *of_parameters, None, None, None


_AFFINE = operator("affine_norm", _fake_with_total, _backward_affine, _keep_affine)
_AFFINE_QUANTIZED = quantizing_operator("affine_norm_quantized", _fake_with_total, _of_total_alone)
