"""Where vLLM lets a model choose its sampler, and follow the requests that it is serving."""

from typing import Any

from torch import Tensor
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

from ._sampler import Sampler

# Picking the tokens that are sampled from costs a few kernels, which fewer others would not repay.
_LEAST_SKIPPED_TOKENS = 32


class ModelState(DefaultModelState):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, *others: Any) -> None:
        super().__init__(vllm_config, *others)
        # The requests that want log-probabilities of their prompt, and under a grammar.
        self._scored_prompts: set[str] = set()
        self._scored_grammars: set[str] = set()

    def custom_sampler(self, sampler: Any) -> tuple[Sampler, Sampler | None]:
        self._sampler = Sampler(sampler, self.vllm_config.num_speculative_tokens)
        return self._sampler, self._sampler if self.vllm_config.speculative_config else None

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        super().add_request(req_index, new_req_data)
        asked = new_req_data.sampling_params
        if asked.prompt_logprobs is not None or asked.prompt_logprob_token_ids is not None:
            self._scored_prompts.add(new_req_data.req_id)
        if asked.structured_outputs and (asked.logprobs is not None or asked.logprob_token_ids):
            self._scored_grammars.add(new_req_data.req_id)

    def remove_request(self, req_id: str) -> None:
        super().remove_request(req_id)
        self._scored_prompts.discard(req_id)
        self._scored_grammars.discard(req_id)

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> dict[str, Any]:
        """Further arguments for the model. A step that replays a CUDA graph does not use them."""
        inputs: dict[str, Any] = super().prepare_inputs(input_batch, req_states)
        if self.vllm_config.aux_output_config.enabled:  # every token's experts are returned
            return inputs
        skipped = input_batch.num_tokens - len(input_batch.logits_indices)
        if skipped >= _LEAST_SKIPPED_TOKENS and self._scored_prompts.isdisjoint(
            input_batch.req_ids
        ):
            inputs["wanted"] = input_batch.logits_indices
        return inputs

    def compute_sample_logits(self, hidden_states: Tensor) -> Tensor:
        """vLLM masks them in place for a grammar, and log-probabilities are of the model's own."""
        logits: Tensor = super().compute_sample_logits(hidden_states)
        if self._scored_grammars or self.model_config.masked_token_ids:
            self._sampler.unmasked = logits.clone()
        return logits


class HybridModelState(ModelState, MambaHybridModelState):  # type: ignore[misc]
    """vLLM's part moves states between the blocks of its prefix cache."""
