"""`samebits.sample` as SGLang's sampler."""

from typing import Any

import torch
from sglang.srt.layers.sampler import apply_custom_logit_processor
from torch import Tensor

from ...models._penalties import penalize
from ...ops._sampling import draw
from . import _logprobs
from ._requests import Rows, to_device


def _positions(batch: Any) -> Any:
    """Of each request's last token."""
    return batch.positions if batch.forward_mode.is_decode() else batch.seq_lens - 1


def _penalize(logits: Tensor, batch: Any, rows: Rows) -> None:
    device = logits.device
    own = to_device(list(rows.penalized), torch.int64, device)
    penalties, given = zip(*rows.penalized.values(), strict=True)
    lengths, latest = _positions(batch)[own] + 1, batch.input_ids
    if not batch.forward_mode.is_decode():
        latest = latest[batch.extend_seq_lens.cumsum(0) - 1]
    tokens = to_device(rows.tokens, torch.int32, device).long()
    tokens.scatter_(1, lengths[:, None].long() - 1, latest[own, None].long())
    part = logits[own]
    settings = to_device(penalties, torch.float32, device)
    penalize(part, tokens, to_device(given, torch.int64, device), lengths, settings)
    logits[own] = part


def _processed(logits: Tensor, batch: Any) -> Tensor:
    """SGLang's grammars and biases only mask and add."""
    settings, rows = batch.sampling_info, batch.samebits_rows
    settings.update_regex_vocab_mask()
    is_biased = settings.grammar_mask is not None or settings.logit_bias is not None
    if not (is_biased or settings.has_custom_logit_processor or rows.banned or rows.penalized):
        return logits
    logits = logits.to(torch.float32, copy=True)
    settings.apply_logits_bias(logits)
    settings.grammar_mask = None
    if rows.banned:
        places = to_device(rows.banned, torch.int64, logits.device)
        logits.view(-1).index_fill_(0, places[:, 0] * logits.shape[1] + places[:, 1], -torch.inf)
    if rows.penalized:
        _penalize(logits, batch, rows)
    if settings.has_custom_logit_processor:
        apply_custom_logit_processor(logits, settings)
    return logits


def sample(output: Any, batch: Any) -> Tensor:
    settings, logits = batch.sampling_info, output.next_token_logits
    processed, temperature = _processed(logits, batch), settings.temperatures[:, 0]
    drawn = draw(
        processed,
        to_device(batch.samebits_rows.seeds, torch.int64, logits.device),
        _positions(batch),
        temperature,
        # A number saves the kernel a filter's passes.
        settings.top_ks if settings.need_top_k_sampling else 0,
        settings.top_ps if settings.need_top_p_sampling else 1.0,
        settings.min_ps if settings.need_min_p_sampling else 0.0,
    )
    if batch.return_logprob and (processed is not logits or _logprobs.asks_for_more(batch)):
        _logprobs.write_for_next(output, batch, logits, drawn.tokens, temperature)
    elif batch.return_logprob:
        output.next_token_logprobs = drawn.logprobs
    return drawn.tokens


def score(output: Any, batch: Any) -> None:
    """For a step in which no request wants a new token. Among requests that do, these would have
    been sampled for, so they get the same temperature."""
    if _logprobs.asks_for_more(batch):
        logits, temperature = output.next_token_logits, batch.sampling_info.temperatures[:, 0]
        nothing = logits.new_zeros(len(logits), dtype=torch.int64)
        _logprobs.write_for_next(output, batch, logits, nothing, temperature)
        output.next_token_logprobs = None
