"""Each family that is more than Llama, in the real engine."""

import collections
from concurrent.futures import ThreadPoolExecutor

from engine_support import LONGEST, assert_are_the_trainers, random_requests
from model_support import converted, stock
from vllm_support import engine, in_new_process, serve

# test_vllm_serving.py has Gemma 3.
FAMILIES = ["gemma2", "mistral", "nemotron", "phi3"]


def requests_for(device):
    """The last is longer than a tile of keys."""
    *others, (prompt, settings) = random_requests(2 if device == "cpu" else 12, device)
    prompt = (prompt * LONGEST[device])[: LONGEST[device] - 5]
    return [*others, (prompt, settings | {"max_tokens": 4, "logprobs": 0})]


def serve_each(folders, device):
    answers = {}
    for family, folder in folders.items():
        options = {"compilation_config": {"cudagraph_capture_sizes": [1, 4, 16, 32]}}
        if family == "mistral":  # its long request fits only if pages are freed as it goes
            options |= {
                "num_gpu_blocks_override": LONGEST[device] // 16 - 1,
                "max_num_batched_tokens": 32,
            }
        with engine(folder, device, **options) as llm:
            graphs = llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name
            answers[family] = serve(llm, requests_for(device)), graphs
    return answers


def serve_families(folders, device):
    """On the CPU the engines share a process, since starting one costs more than the rest."""

    def served(families):
        arguments = serve_each, {family: folders[family] for family in families}, device
        return in_new_process(device, *arguments, VLLM_ENABLE_V1_MULTIPROCESSING="0")

    with ThreadPoolExecutor() as pool:
        each = pool.map(served, [folders] if device == "cpu" else [[one] for one in folders])
    found = collections.ChainMap(*each)
    assert {graphs for _, graphs in found.values()} == {"FULL" if device == "cuda" else "NONE"}
    return {family: found[family][0] for family in folders}


def test_each_family_has_the_trainers_bits(tmp_path, device):
    for family in FAMILIES:
        stock(family).save_pretrained(tmp_path / family)
    for family, answers in serve_families({f: tmp_path / f for f in FAMILIES}, device).items():
        assert_are_the_trainers([converted(family, device)], requests_for(device), answers)
