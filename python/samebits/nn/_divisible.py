"""Layers whose tensors a group's ranks can divide."""

from typing import Any

from torch import Tensor


class Divisible:
    """What saving, loading and clipping need of such a layer. `own` is one of its tensors."""

    #: The ranks that divide it, if any do.
    group: Any = None
    quant: str | None = None
    #: Whether some of its rows are several ranks'.
    _is_shared = False

    def local_slice(self, whole: Any) -> Any:
        """This rank's part of one of the whole layer's tensors, as a view of it."""
        raise NotImplementedError

    def _divides(self, own: Tensor) -> bool:
        """Whether it is a part, if there are several ranks."""
        raise NotImplementedError

    def _whole_shape(self, own: Tensor) -> tuple[int, ...]:
        raise NotImplementedError

    def _unrepeated(self, own: Tensor) -> Tensor:
        """A part without the rows that an earlier rank has too."""
        return own

    def _term_of_whole(self, own: Tensor) -> Tensor:
        """The ranks' terms add up to the whole, since adding -0 changes no value."""
        whole = own.new_full(self._whole_shape(own), -0.0)
        self.local_slice(whole)[:] = own
        return whole

    def _gathered_whole(self, own: Tensor) -> Tensor:
        """The inverse of `local_slice`, for a part."""
        result: Tensor = self.group.all_reduce(self._term_of_whole(own).to(self.group.device))
        return result


def is_part(module: Any, own: Tensor) -> bool:
    """Whether ranks divide this tensor of the module."""
    if not isinstance(module, Divisible) or module.group is None:
        return False
    return module.group.world_size > 1 and module._divides(own)
