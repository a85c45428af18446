"""The keys and states of one step, as the decoder takes them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from ...models._decoder import Heads
from ...models._delta_net import DeltaInputs
from ._attention import keys_of_group
from ._pools import StateLayer, states_of_group


class _NoCache:
    """For the step in which vLLM measures how much memory is left for a cache. Nothing reads its
    results, so it only takes the memory that a real one would."""

    def attend(self, layer: int, heads: Heads) -> Tensor:
        return torch.zeros_like(heads.finished()[0])

    def mix(self, layer: int, inputs: DeltaInputs) -> Tensor:
        return inputs.run(return_state=False)[0]


class _Groups(dict[int, Any]):
    """For each layer, the store of its group. vLLM gives each group its own pages and table, so
    that it can free those which a window has passed."""

    def attend(self, layer: int, heads: Heads) -> Any:
        return self[layer].attend(layer, heads)

    def mix(self, layer: int, inputs: DeltaInputs) -> Any:
        return self[layer].mix(layer, inputs)


def store_of_step(layers: Mapping[int, Any]) -> _NoCache | _Groups:
    context = get_forward_context()
    if context.attn_metadata is None:
        return _NoCache()
    groups: dict[int, dict[int, Any]] = {}
    for index, layer in layers.items():
        groups.setdefault(id(context.attn_metadata[layer.layer_name]), {})[index] = layer
    found = _Groups()
    for members in groups.values():
        first = next(iter(members.values()))
        step = context.attn_metadata[first.layer_name]
        store = (
            states_of_group(step, members)
            if isinstance(first, StateLayer)
            else keys_of_group(step, context.slot_mapping[first.layer_name], members)
        )
        found.update(dict.fromkeys(members, store))
    return found
