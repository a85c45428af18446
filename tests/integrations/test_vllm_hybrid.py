"""The families that have linear attention, in the real engine."""

from engine_support import LONGEST, assert_are_the_trainers, random_requests
from model_support import converted, stock
from test_vllm_families import requests_for, serve_families
from vllm_support import counters, engine, in_new_process, serve

# A state has to fit in a page of keys, and these make that a few dozen tokens.
SMALL = {"linear_key_head_dim": 32, "linear_value_head_dim": 8, "head_dim": 64}


def test_each_family_has_the_trainers_bits(tmp_path, device):
    """The dense one is below."""
    folders = {family: tmp_path / family for family in ("qwen3_5_moe", "qwen3_next")}
    for family, folder in folders.items():
        stock(family, **SMALL).save_pretrained(folder)
    for family, answers in serve_families(folders, device).items():
        trainer = converted(family, device, **SMALL)
        assert_are_the_trainers([trainer], requests_for(device), answers)


def serve_and_update(root, device, requests, options):
    with engine(root / "0", device, **options) as llm:
        answers = [serve(llm, requests[:1]) + serve(llm, requests[1:])]
        counted = counters(llm)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(root / "1")})
        return [*answers, serve(llm, requests[:1])], counted


def test_states_keep_their_bits_when_shared_preempted_and_after_an_update(tmp_path, device):
    for seed in 0, 1:
        stock("qwen3_5_text", seed, **SMALL).save_pretrained(tmp_path / str(seed))
    requests = list(random_requests(4 if device == "cpu" else 40, device))
    common = (requests[0][0] * LONGEST[device])[: LONGEST[device] // 2]
    requests[:2] = [(common + prompt[-9:], own | {"logprobs": 0}) for prompt, own in requests[:2]]
    options = {
        "tensor_parallel_size": 2 if device == "cpu" else 1,
        "enable_prefix_caching": True,
        "max_num_seqs": 16,
        "num_gpu_blocks_override": LONGEST[device] // 48 + 6,
        "compilation_config": {"cudagraph_capture_sizes": [1, 4, 16, 32]},
    }
    rounds, counted = in_new_process(device, serve_and_update, tmp_path, device, requests, options)
    for seed, answers in enumerate(rounds):
        trainer = converted("qwen3_5_text", device, seed=seed, **SMALL)
        assert_are_the_trainers([trainer], requests[: len(answers)], answers)
    assert counted["prefix_cache_hits"] > 0
    assert counted["num_preemptions"] > 0
