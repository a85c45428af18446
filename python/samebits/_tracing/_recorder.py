"""The hooks that record a trace."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from .._torch_compat import is_in_backward
from ..models._layout import OutputSlice
from ..nn._linear import RowParallelLinear
from . import _describe
from ._step import Point, Step
from ._tokens import Histories, Tokens, cache_among
from ._trace import Contents, Trace


def _values_of(result: Any) -> Iterable[Any]:
    if isinstance(result, (tuple, list)):
        return result
    return result.values() if isinstance(result, Mapping) else [result]


def _first_tensor(value: Any) -> Tensor | None:
    first = value if isinstance(value, Tensor) else next(iter(_values_of(value)), None)
    return first if isinstance(first, Tensor) else None


def _is_rope(name: str) -> bool:
    return name.rpartition(".")[2].startswith("rotary_emb")


def _without_adapter(module: Any) -> Any:
    return getattr(module, "base_layer", module)


def _between_ranks(parts: Mapping[str, Any]) -> set[str]:
    """The modules between a column- and a row-parallel layer, which see only a rank's part."""
    kinds = OutputSlice, RowParallelLinear
    divided = {n for n, m in parts.items() if isinstance(_without_adapter(m), kinds)}
    parents = {name.rpartition(".")[0] for name in divided}
    return {name for name in parts.keys() - divided if name.rpartition(".")[0] in parents}


class _Recorder:
    def __init__(self, model: torch.nn.Module) -> None:
        root = _describe.inner_model(model)
        self._parts = dict(_describe.parts_of(root))
        names = {module: name for name, module in self._parts.items()}
        is_transformers = hasattr(type(root), "base_model_prefix")
        self._decoder = root.base_model if is_transformers else self._parts[""]
        self._last = names[self._decoder]
        self._head = names.get(root.get_output_embeddings()) if is_transformers else None
        groups = (m.group for m in root.modules() if isinstance(m, RowParallelLinear))
        self._group = next(groups, None)
        self._histories = Histories()
        self._step: Step | None = None
        self._arguments = list(inspect.signature(type(self._decoder).forward).parameters)[1:]
        # Each call's columns, points and digests.
        self._finished: list[tuple[Tensor, dict[Point, int], Tensor]] = []
        self._dtypes: dict[Point, torch.dtype] = {}
        self._weights, self._config = _describe.weights_of(model), _describe.config_of(root)
        self._facts = {name: _describe.facts_of(module) for name, module in self._parts.items()}

    def hooks(self) -> Iterator[Any]:
        # A converted model's own hook takes the mask away.
        first: Any = {"with_kwargs": True, "prepend": True}
        yield self._decoder.register_forward_pre_hook(_eager(self._begin), **first)
        skipped = _between_ranks(self._parts)
        for name, module in self._parts.items():
            if _is_rope(name):
                yield module.register_forward_pre_hook(_eager(self._turn), with_kwargs=True)
            # An expert's rows are not in the order of the tokens.
            elif name not in {*skipped, "", self._last} and ".experts." not in name:
                note = functools.partial(self._note, name, _without_adapter(module))
                yield module.register_forward_hook(_eager(note))
        yield self._decoder.register_forward_hook(_eager(self._end), with_kwargs=True)

    def _begin(self, _: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("trace: a CUDA graph would replay without it; trace an eager call")
        self._finish_step()
        arguments = dict(zip(self._arguments, positional, strict=False)) | named
        if "input_ids" not in self._arguments and positional:
            arguments["input_ids"] = positional[0]
        self._step = Step(Tokens.of(arguments, self._histories), self._group, 2 * len(self._parts))

    def _turn(self, _: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        """RoPE gets the positions that the model has worked out, if the call gave none."""
        given = named.get("position_ids", positional[1] if len(positional) > 1 else None)
        if self._step is not None and self._step.columns is None and isinstance(given, Tensor):
            self._step.tokens.position_ids = given

    def _note(
        self, name: str, base: Any, module: Any, inputs: tuple[Any, ...], output: Any
    ) -> None:
        step, is_head = self._step, name == self._head
        if step is None or (step.columns is not None and not is_head):
            return
        if isinstance(base, torch.nn.Linear) and (x := _first_tensor(inputs)) is not None:
            step.add((name, "input"), base, x, is_head)
        x = _first_tensor(output)
        # In `token_logprobs`, the head gives log-probabilities in the place of logits.
        if x is not None and not (is_head and x.shape[-1:] != base.weight.shape[:1]):
            if isinstance(module, torch.nn.Embedding):  # whose rows the first layer casts
                x = x.to(getattr(module, "_compute_dtype", None) or x.dtype)
            step.add((name, "output"), base, x, is_head)

    def _end(self, module: Any, _: Any, named: dict[str, Any], output: Any) -> None:
        assert self._step is not None
        self._note(self._last, module, module, (), output)
        self._step.columns = self._step.tokens.finish()
        cache = cache_among([*named.values(), *_values_of(output)])
        self._histories.keep(cache, self._step.tokens.history)

    def _finish_step(self) -> None:
        step, self._step = self._step, None
        if step is not None and step.columns is not None:  # or else the call has failed
            self._finished.append((step.columns, step.points, step.finish(self._last, self._head)))
            self._dtypes |= step.dtypes

    def close(self) -> None:
        self._histories.forget()

    def contents(self) -> Contents:
        self._finish_step()
        if not self._finished:
            raise RuntimeError(
                "trace: no call of the model was seen. A CUDA graph, or code that was compiled "
                "before the trace began, runs without its hooks"
            )
        for (name, side), dtype in self._dtypes.items():
            self._facts[name][f"{side}_dtype"] = str(dtype)
        points = list({point: None for _, found, _ in self._finished for point in found})
        steps = [
            torch.cat([columns[1:], digests[[found.get(point, -1) for point in points]]])
            for columns, found, digests in self._finished
        ]
        every = torch.cat(steps, 1)
        keys, tokens, positions, ids = map(torch.clone, every[:4])
        notes = points, self._weights, self._facts, self._config
        return Contents(keys, tokens, positions, ids, every[4:].clone(), *notes)


def _eager(hook: Callable[..., None]) -> Callable[..., None]:
    """A checkpointed layer runs again in the backward pass, and a compiler must leave hooks be."""

    uncompiled = torch.compiler.disable(hook)

    def run(*arguments: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            uncompiled(*arguments)
        elif not is_in_backward():
            hook(*arguments)

    return run


@contextlib.contextmanager
def record(model: torch.nn.Module) -> Iterator[Trace]:
    recorder, found = _Recorder(model), Trace()
    with contextlib.ExitStack() as stack:
        stack.callback(recorder.close)
        for hook in recorder.hooks():
            stack.enter_context(hook)
        yield found
    found._contents = recorder.contents()
