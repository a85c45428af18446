"""Whatever an engine does to serve its requests, each gets the trainer's bits."""

import random

import pytest
from engine_support import assert_are_the_trainers, random_requests
from model_support import converted, stock
from vllm_support import counters, engine, in_new_process, serve

REQUESTS = {"cpu": 22, "cuda": 200}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}


def serve_twice(folder, device, requests, options):
    order = random.Random(0).sample(range(len(requests)), len(requests))
    with engine(folder, device, **options) as llm:
        first, shuffled = serve(llm, requests), serve(llm, [requests[i] for i in order])
        graphs = llm.llm_engine.vllm_config.compilation_config.cudagraph_mode.name
        return first, [shuffled[order.index(i)] for i in range(len(order))], counters(llm), graphs


def check(folder, device, family, count, environment=None, **options):
    stock(family).save_pretrained(folder)
    requests = list(random_requests(count, device))
    first, second, counted, graphs = in_new_process(
        device, serve_twice, folder, device, requests, options, **environment or {}
    )
    assert first == second
    assert_are_the_trainers([converted(family, d) for d in {device, "cpu"}], requests, first)
    assert graphs == ("FULL" if device == "cuda" else "NONE")
    assert counted["prefix_cache_hits"] > 0
    assert counted["num_preemptions"] > 0
    return counted


def test_batching_chunks_the_prefix_cache_and_preemption_keep_the_bits(tmp_path, device):
    check(tmp_path, device, "qwen3", REQUESTS[device])


def test_speculation_keeps_the_bits(tmp_path, device):
    """This checkpoint is multimodal, and its two layers are in different groups of the cache."""
    counted = check(tmp_path, device, "gemma3", REQUESTS[device], speculative_config=NGRAM)
    accepted = counted["spec_decode_num_accepted_tokens"]
    assert 0 < accepted < counted["spec_decode_num_draft_tokens"]


def test_tensor_and_pipeline_parallelism_keep_the_bits(tmp_path):
    """This model's head is tied, and its ranks share their one head of keys."""
    check(tmp_path, "cpu", "qwen2", 11, tensor_parallel_size=2, pipeline_parallel_size=2)


@pytest.mark.gpu
def test_two_ranks_on_one_gpu_keep_the_bits(tmp_path):
    """vLLM and NCCL want a GPU for each rank. samebits' collectives do not, and no others run."""
    options = {
        "tensor_parallel_size": 2,
        "distributed_executor_backend": "mp",
        "worker_cls": "vllm_shared_gpu.Worker",
        "disable_custom_all_reduce": True,
        "compilation_config": {"cudagraph_capture_sizes": [1, 4, 16]},
    }
    environment = {
        "VLLM_DISABLE_PYNCCL": "1",
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
        "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    }
    check(tmp_path, "cuda", "qwen2", 22, environment, **options)
