"""The families that have experts, in the real engine."""

import torch
from engine_support import SHARDS, assert_are_the_trainers
from expert_support import publish_mxfp4
from model_support import SPARSE, choices_of, converted, stock
from test_vllm_families import requests_for, serve_families
from transformers import AutoModelForCausalLM
from vllm_support import engine, in_new_process, serve

import samebits as sb


def test_each_family_has_the_trainers_bits(tmp_path, device):
    """Qwen3-MoE is below. gpt-oss is in MXFP4, as it is published."""
    folders = {family: tmp_path / family for family in SPARSE.keys() - {"qwen3_moe"}}
    for family, folder in folders.items():
        folder.mkdir()
        publish_mxfp4(folder) if family == "gpt_oss" else stock(family).save_pretrained(folder)
    for family, answers in serve_families(folders, device).items():
        trainer = sb.transformers.convert(
            AutoModelForCausalLM.from_pretrained(folders[family]), shards=SHARDS
        )
        assert_are_the_trainers([trainer.to(device)], requests_for(device), answers)


def serve_and_update(root, device, options):
    from vllm import SamplingParams

    prompt = {"prompt_token_ids": requests_for(device)[-1][0][:-10]}
    with engine(root / "0", device, enable_return_routed_experts=True, **options) as llm:
        (answer,) = llm.generate(prompt, SamplingParams(max_tokens=3, detokenize=False))[0].outputs
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(root / "1")})
        text = prompt["prompt_token_ids"] + list(answer.token_ids)
        return text, answer.routed_experts, serve(llm, requests_for(device))


@torch.no_grad()
def test_engine_returns_the_trainers_experts_and_takes_an_update(tmp_path, device):
    stock("qwen3_moe").save_pretrained(tmp_path / "0")
    stock("qwen3_moe", 1).save_pretrained(tmp_path / "1", save_original_format=False)
    options = {"tensor_parallel_size": 2} if device == "cpu" else {}
    options |= {"compilation_config": {"cudagraph_capture_sizes": [1, 4, 16, 32]}}
    text, routed, answers = in_new_process(device, serve_and_update, tmp_path, device, options)
    with choices_of(trainer := converted("qwen3_moe")) as choices:
        trainer(torch.tensor([text[:-1]]))
    assert routed.tolist() == torch.stack(choices, 1).tolist()
    assert_are_the_trainers([converted("qwen3_moe", device, seed=1)], requests_for(device), answers)
