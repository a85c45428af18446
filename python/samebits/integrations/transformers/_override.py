"""Overrides a method of one model, and not of its class."""

import weakref
from collections.abc import Callable
from typing import Any


class Override:
    """Calls `function(model, ...)`. It follows a model that is copied or pickled. It does not keep
    the model alive, so it is for methods that the model's other methods call."""

    def __init__(self, model: Any, function: Callable[..., Any]) -> None:
        self._model = weakref.ref(model)  # so that `del model` frees its weights at once
        self._function = function

    def __reduce__(self) -> Any:
        return type(self), (self._model(), self._function)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._function(self._model(), *arguments, **options)
