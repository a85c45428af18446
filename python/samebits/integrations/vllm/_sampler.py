"""`samebits.sample` as vLLM's sampler, with and without speculation."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import gather_draft_sampled

from ...models._scores import with_top_tokens
from ...ops._sampling import Samples, draw
from . import _logprobs
from ._penalties import Penalties


class Sampler:
    """It keeps each request's settings where vLLM's own sampler does, and uses that one's logits
    processors, which only add or mask."""

    enable_adaptive_verification = False  # which vLLM asks of a rejection sampler

    def __init__(self, stock: Any, drafts: int) -> None:
        self._stock, self._drafts = stock, drafts
        self.sampling_states, self.penalties_state = stock.sampling_states, stock.penalties_state
        self.apply_staged_writes = stock.apply_staged_writes
        self._processors = [
            Penalties(p, drafts) if p is stock.penalties_state else p
            for p in stock.logits_processors
        ]
        self._is_processed = np.zeros_like(stock.needs_logits_processing)
        #: The step's logits before vLLM masked any, if it does.
        self.unmasked: Tensor | None = None

    def add_request(self, slot: int, settings: Any) -> None:
        stock = self._stock
        stock.sampling_states.add_request(slot, settings)
        stock.logprob_token_ids_state.add_request(slot, settings)
        steps = *self._processors, stock.thinking_budget_state
        self._is_processed[slot] = np.any([step.add_request(slot, settings) for step in steps])

    def _inputs(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The token and the position that each row of logits is of. A missing draft is -1."""
        tokens, positions = gather_draft_sampled(
            batch.input_ids,
            batch.positions,
            batch.logits_indices,
            batch.expanded_idx_mapping,
            batch.expanded_local_pos,
            self._stock.req_states.prefill_len.gpu,
        )
        return tokens, positions

    def _processed(self, logits: Tensor, batch: Any, tokens: Tensor, positions: Tensor) -> Tensor:
        if not self._is_processed[batch.idx_mapping_np].any():
            return logits
        context = LogitsContext(
            expanded_idx_mapping=batch.expanded_idx_mapping,
            idx_mapping=batch.idx_mapping,
            idx_mapping_np=batch.idx_mapping_np,
            expanded_local_pos=batch.expanded_local_pos,
            input_ids=tokens,
            pos=positions,
            seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
        )
        logits = logits.to(torch.float32, copy=True)
        for processor in self._processors:
            logits = processor.apply(logits, context)
        self._stock.thinking_budget_state.apply(logits, context)
        return logits

    def _draw(self, logits: Tensor, batch: Any, positions: Tensor, with_ranks: bool) -> Samples:
        def of_rows(setting: Any) -> Any:
            """A number where all requests have the same, which saves a kernel."""
            values = setting.np[batch.idx_mapping_np]
            is_shared = (values == values[0]).all()
            return values[0].item() if is_shared else setting.gpu[batch.expanded_idx_mapping]

        states = self.sampling_states
        settings = map(of_rows, (states.temperature, states.top_k, states.top_p, states.min_p))
        seeds = states.seeds.gpu[batch.expanded_idx_mapping]
        return draw(logits, seeds, positions, *settings, with_ranks=with_ranks)

    def _scores(self, logits: Tensor, batch: Any, drawn: Tensor, top: int, named: int) -> Any:
        """With the `top` most likely tokens, or for a request that names some, with those."""
        slots = batch.expanded_idx_mapping
        tokens = with_top_tokens(logits, drawn, top)
        if named > 0:
            state = self._stock.logprob_token_ids_state
            tokens = torch.nn.functional.pad(tokens, (0, max(named - top, 0)))
            is_named = (
                torch.arange(named, device=slots.device) < state.num_token_ids.gpu[slots, None]
            )
            own = state.token_ids.gpu[slots, :named]
            tokens[:, 1 : 1 + named] = own.where(is_named, tokens[:, 1 : 1 + named])
        temperature = self.sampling_states.temperature.gpu[slots]
        return _logprobs.scores(logits, tokens, self._gives_logits, temperature)

    @property
    def _gives_logits(self) -> bool:
        return bool(self._stock.logprobs_mode == "raw_logits")

    def _accepted(self, drawn: Tensor, inputs: Tensor, batch: Any) -> tuple[Tensor, Tensor]:
        """Each request's tokens, and how many count. A draft is right just when it is the token
        that was drawn for its place, so speculation cannot change a text."""
        if batch.num_draft_tokens == 0:
            return drawn[:, None], batch.seq_lens.new_ones(batch.num_reqs)
        starts, ends = batch.cu_num_logits[:-1, None], batch.cu_num_logits[1:, None]
        rows = starts + torch.arange(self._drafts + 1, device=drawn.device)
        is_draft, rows = rows[:, 1:] < ends, rows.minimum(ends - 1)
        tokens = drawn[rows]
        is_right = is_draft & (tokens[:, :-1] == inputs[rows[:, 1:]])
        return tokens, 1 + is_right.cumprod(1).sum(1, dtype=batch.seq_lens.dtype)

    def __call__(self, logits: Tensor, batch: Any, draft_logits: object = None) -> Any:
        models = logits if self.unmasked is None else self.unmasked
        self.unmasked = None
        inputs, positions = self._inputs(batch)
        processed = self._processed(logits, batch, inputs, positions)
        wanted = self._stock.get_logprobs_dims(batch.idx_mapping_np)
        # In the usual case, the one pass that draws the tokens also gives all that is asked.
        is_enough = wanted == (0, 0) and processed is models and not self._gives_logits
        drawn = self._draw(processed, batch, positions, is_enough)
        scores = None
        if is_enough:
            scores = LogprobsTensors(drawn.tokens[:, None], drawn.logprobs[:, None], drawn.ranks)
        elif wanted is not None:
            scores = self._scores(models, batch, drawn.tokens, *wanted)
        if scores is not None and len(logits) != batch.num_reqs:
            scores = scores._replace(cu_num_generated_tokens=batch.cu_num_logits_np.tolist())

        tokens, counts = self._accepted(drawn.tokens, inputs, batch)
        prefill_lengths = self._stock.req_states.prefill_len.gpu
        counts, rejected = get_num_sampled_and_rejected(
            counts, batch.seq_lens, batch.cu_num_logits, batch.idx_mapping, prefill_lengths
        )
        nans = get_num_nans(logits) if self._stock.compute_nans else None
        return SamplerOutput(tokens, scores, nans, counts, rejected)
