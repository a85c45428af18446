"""Repetition, frequency and presence penalties. vLLM's kernel divides approximately and fuses its
multiplies with its adds, so it gives other logits on a GPU than on the CPU."""

from typing import Any

import torch
from torch import Tensor

from ...models._penalties import with_penalties


class Penalties:
    """A logits processor over the state of vLLM's, which goes on counting each request's tokens.
    It touches only the logits of tokens that a request has had."""

    def __init__(self, state: Any, drafts: int) -> None:
        self._state, self._drafts = state, drafts
        self.add_request, self.apply_staged_writes = state.add_request, state.apply_staged_writes

    def apply(self, logits: Tensor, context: Any) -> Tensor:
        state = self._state
        if not state.use_penalty[context.idx_mapping_np].any():
            return logits
        slots, drafted = context.expanded_idx_mapping[:, None], context.expanded_local_pos[:, None]

        # A column that a row has no token for repeats one that it has.
        longest = int(context.seq_lens_upper_bound_np.max())
        history = state.req_states.all_token_ids.gpu
        columns = torch.arange(longest, device=logits.device)
        seen = history[slots, columns.minimum(context.pos[:, None] - drafted)].long()
        # The rows of a request's drafts follow its first, and each has the last draft as its input.
        back = torch.arange(self._drafts, device=logits.device)
        rows = torch.arange(len(logits), device=logits.device)[:, None]
        drafts = context.input_ids[(rows - back).clamp(min=0)].where(back < drafted, -1)
        seen = torch.cat([seen, drafts.where(drafts >= 0, seen[:, :1])], 1)

        counts = state.output_bin_counts[slots, seen]
        for draft in drafts.unbind(1):
            counts = counts + (seen == draft[:, None])
        settings = state.repetition_penalty, state.frequency_penalty, state.presence_penalty
        values = with_penalties(logits.gather(1, seen), counts, *(x.gpu[slots] for x in settings))
        return logits.scatter_(1, seen, values)
