"""The store of states that serving engines have: a pool, in which each sequence has a slot."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from ._delta_net import DeltaInputs


@dataclasses.dataclass(frozen=True)
class PooledStates:
    """A `StateStore` for one step, whose sequences' new tokens are packed in one row. Every tensor
    is read on the device, so a CUDA graph follows its values."""

    #: Each layer's states of the convolution and of the rule, in `DeltaSpec.state_shapes`.
    pools: Mapping[int, tuple[Tensor, Tensor]]
    #: [sequences + 1]: where each sequence's new tokens begin.
    offsets: Tensor
    #: [sequences]: its slot, and how many tokens it has had.
    slots: Tensor
    past: Tensor

    def mix(self, layer: int, inputs: DeltaInputs) -> Tensor:
        pools = self.pools[layer]
        return inputs.run(pools, cu_seqlens=self.offsets, slots=self.slots, past=self.past)[0]
