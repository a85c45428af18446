"""The norm of each head."""

from torch import Tensor

from ..nn import RMSNorm
from ..nn._accumulator import accumulator_of
from ..nn._linear import replicated
from ..ops._norms import rms_norm
from ._description import NormSpec
from ._layout import Layout


class HeadRMSNorm(RMSNorm):
    """Each rank uses the whole weight for its own heads."""

    def __init__(self, size: int, spec: NormSpec, layout: Layout) -> None:
        place = layout.device, layout.dtype
        super().__init__(size, spec.eps, True, *place, zero_centered=spec.zero_centered)
        self.group = layout.group

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if self.weight is not None and (accumulator := accumulator_of(self)):
            weight = accumulator.stand_in(self.weight, self._cast, group=self.group)
        else:
            weight = replicated(self._used_weight(), self.group)
        return rms_norm(x, weight, self.eps, zero_centered=self.zero_centered)
