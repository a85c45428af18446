"""What a converted model's call does and refuses while `samebits.Gradients` sums its gradients."""

import contextlib
import functools
from typing import Any

from torch import Tensor

from ..._torch_compat import has_compiled_part
from ...nn._accumulator import accumulator_of, refuse
from ...nn._sequences import Sequences
from ...ops._library import can_read
from ._override import Override


def check_call(decoder: Any, arguments: dict[str, Any], x: Tensor, cache: Any, mask: Any) -> None:
    if not can_read(x) or has_compiled_part(decoder):
        refuse("the model is compiled, or captured in a graph; run it eagerly")
    if cache is not None:
        refuse("a cache would cut a sequence's gradient in two; leave it out, or use no_grad")
    if mask is not None and mask.dim() == 4:
        refuse(
            "a mask of four dimensions does not say which tokens are one sequence; give one of two "
            "dimensions, and position_ids for packed rows"
        )
    config, asked = decoder.config, arguments.get("output_router_logits")
    wants_logits = getattr(config, "output_router_logits", False) if asked is None else asked
    if wants_logits and getattr(config, "router_aux_loss_coef", 0):
        refuse(
            "the routers' balancing loss mixes the sequences of a batch; set output_router_logits "
            "to False, or the config's router_aux_loss_coef to 0.0"
        )


def sequences_of(x: Tensor, begins: Tensor | None, mask: Tensor | None) -> Sequences:
    rows = x.shape[:2]
    real = None if mask is None else mask[:, : rows[1]].expand(rows) != 0
    return Sequences(rows, x.device, begins, real)


def _after_last_norm(norm: Any, _: object, hidden: Tensor) -> None:
    if accumulator := accumulator_of(norm):
        accumulator.note_result(hidden)
        accumulator.watch_padding(hidden, accumulator.sequences)


def _checked_loss(model: Any, loss: Any, *arguments: Any, **options: Any) -> Any:
    if accumulator_of(model) and options.get("num_items_in_batch") is None:
        refuse(
            "the model's loss would divide by this micro-batch's count of tokens; pass the whole "
            "step's as num_items_in_batch"
        )
    return loss(*arguments, **options)


def add_checks(model: Any, decoder: Any, undo: contextlib.ExitStack) -> None:
    undo.enter_context(decoder.norm.register_forward_hook(_after_last_norm))
    if model is not model.base_model:
        loss = model.loss_function
        model.loss_function = functools.partial(Override(model, _checked_loss), loss)
        undo.callback(setattr, model, "loss_function", loss)
