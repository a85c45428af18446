"""Random requests in the real SGLang."""

import pytest
from engine_support import LONGEST, SHARDS
from expert_support import publish_mxfp4
from model_support import DENSE, HYBRID, SPARSE, VOCABULARY, converted, stock
from sglang_support import assert_equal, engine, in_new_process, requests_for, serve, serve_once
from transformers import AutoModelForCausalLM
from trl_support import save_model

import samebits as sb


async def retract(manager):
    from sglang.srt.managers import io_struct

    await manager.pause_generation(io_struct.PauseGenerationReqInput(mode="retract"))
    await manager.continue_generation(io_struct.ContinueGenerationReqInput())


def serve_twice(folder, device, requests, options):
    with engine(folder, device, **options) as started:
        return serve(started, requests), serve(started, requests, retract)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("qwen3", {"page_size": 1, "enable_mixed_chunk": True, "tp_size": 2}),
        ("qwen3_5_text", {"tp_size": 2}),
    ],
    ids=["usual", "mixed", "hybrid"],
)
def test_batches_chunks_the_radix_cache_and_retraction_keep_the_bits(
    tmp_path, device, family, options
):
    save_model(tmp_path, family)
    requests = list(requests_for(device, 22))
    for prompt, settings in requests:
        if "prompt_logprobs" in settings:
            prompt.append(VOCABULARY - 1)  # which stock SGLang would call 0
    options = options | ({"tp_size": 1} if device == "cuda" else {})
    notes = []
    for answers, own in in_new_process(device, serve_twice, tmp_path, device, requests, options):
        assert_equal(converted(family, device), requests, answers)
        notes += own
    assert sum(note["cached_tokens"] for note in notes) > 0
    assert sum(note["num_retractions"] for note in notes) > 0


@pytest.mark.parametrize("family", [*DENSE, *SPARSE, *HYBRID, "gemma3", "qwen3_5", "qwen3_5_moe"])
def test_each_family_has_the_trainers_bits(tmp_path, device, family):
    """The last request is longer than a tile of keys. gpt-oss is in MXFP4, as it is published."""
    publish_mxfp4(tmp_path) if family == "gpt_oss" else stock(family).save_pretrained(tmp_path)
    *requests, (prompt, settings) = requests_for(device, 3)
    prompt = (prompt * LONGEST[device])[: LONGEST[device] - 5]
    requests.append((prompt, settings | {"max_tokens": 4, "logprobs": 0}))
    answers, _ = in_new_process(device, serve_once, tmp_path, device, requests, {})
    trainer = sb.transformers.convert(AutoModelForCausalLM.from_pretrained(tmp_path), shards=SHARDS)
    assert_equal(trainer.to(device), requests, answers)
