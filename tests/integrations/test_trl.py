"""GRPO with the real TRL, peft and vLLM."""

import re
import subprocess
import sys

import pytest
import torch
import trl_support
from model_support import ROWS
from support import ROOT, same
from torch.distributed.elastic.utils.distributed import get_free_port
from transformers import AutoModelForCausalLM
from trl_support import GAP, assert_is_on_policy, train, train_in_torchrun, trainer_of
from vllm_support import in_new_process

import samebits as sb

SETTINGS = {
    "plain": {},
    "lora": {"lora": {}},
    "lora and both ends": {
        "lora": {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True}
    },
    "bf16 weights": {"model_init_kwargs": {"dtype": "bfloat16"}, "gradient_checkpointing": False},
    "no autocast, fp32 head": {"bf16": False, "cast_lm_head_to_fp32": True},
    "filters": {"top_p": 0.8, "top_k": 30, "repetition_penalty": 1.2},
    "early ends": {"generation_kwargs": {"sequence_bias": [[[1], 3.0]], "min_new_tokens": 2}},
}

pytestmark = pytest.mark.usefixtures("restored_environment")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return trl_support.save_model(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("name", SETTINGS)
def test_sampler_and_trainer_agree_at_every_step(folder, device, name):
    in_new_process(device, train, folder, SETTINGS[name] | {"device": device}, shards=None)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {}),
        ("qwen2", {"lora": {}, "cast_lm_head_to_fp32": True, "top_p": 0.9, "top_k": 30}),
    ],
    ids=["experts", "lora"],
)
def test_vllm_and_trainer_agree_at_every_step(tmp_path, device, family, settings):
    folder = trl_support.save_model(tmp_path, family)
    settings = settings | {"device": device, "use_vllm": True}
    # Two runs that start together would both choose TRL's usual port.
    logs = in_new_process(device, train, folder, settings, MASTER_PORT=str(get_free_port()))
    if "top_p" not in settings:
        assert {log["sampling/importance_sampling_ratio/max"] for log in logs} == {1}


def train_each(runs):
    for folder, settings in runs:
        logs = train(folder, settings)
    return logs


def test_other_families_agree_at_every_step(tmp_path):
    """Capped logits, multimodal checkpoints, joined projections, linear attention and experts, with
    prompts that outgrow the windows."""
    runs = [("gemma2", {}), ("gemma3", {}), ("phi3", {"lora": {}}), ("nemotron", {})]
    runs += [("qwen3_5", {}), ("qwen3_5_text", {"lora": {}}), ("glm4_moe", {}), ("gpt_oss", {})]
    runs = [(trl_support.save_model(tmp_path / name, name), settings) for name, settings in runs]
    logs = in_new_process("cpu", train_each, runs, shards=None)
    assert all(log["aux_loss"] > 0 for log in logs)


def test_replicas_agree_with_their_samplers(folder):
    train_in_torchrun(folder, 2, {"ddp_backend": "gloo"}, CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
@pytest.mark.parametrize("lora", [None, {}], ids=["plain", "lora"])
def test_sampler_and_trainer_agree_under_fsdp2(folder, lora):
    """accelerate has FSDP only on GPUs, and NCCL takes one rank for each."""
    settings = {"device": "cuda", "lora": lora, "fsdp": True, "fsdp_config": {"version": 2}}
    train_in_torchrun(folder, 1, settings)


def test_converted_model_is_taken_and_what_is_saved_has_its_bits(folder, tmp_path):
    model = sb.transformers.convert(AutoModelForCausalLM.from_pretrained(folder), shards=2)
    trainer = trainer_of(folder, model=model, shards=None)
    assert_is_on_policy(trainer)
    trainer.save_model(tmp_path)
    saved = sb.transformers.convert(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert same(saved(ROWS[1][None]).logits.float(), model(ROWS[1][None]).logits.float())


def test_rollouts_that_are_used_twice_are_compared_with_the_weights_that_drew_them(folder):
    trainer = trainer_of(folder, num_iterations=2, max_steps=4)
    trainer.train()
    assert [log[GAP] for log in trainer.state.log_history if GAP in log] == [0] * 4


def test_gap_shows_when_the_sampler_differs(folder):
    trainer = trainer_of(folder, max_steps=1)
    trainer.model.lm_head.register_forward_hook(lambda _, __, logits: logits * 1.01)
    with pytest.warns(UserWarning, match="are not the trainer's"):
        trainer.train()
    assert trainer.state.log_history[0][GAP] > 0


def test_what_would_break_the_ratio_is_refused(folder):
    converted = sb.transformers.convert(AutoModelForCausalLM.from_pretrained(folder), shards=2)
    half = AutoModelForCausalLM.from_pretrained(folder)
    sb.transformers.convert(half, compute_dtype=torch.float16)
    for words, settings in [
        ("use_vllm needs SAMEBITS_SHARDS=4", {"use_vllm": True}),
        ("use_transformers_continuous_batching", {"use_transformers_continuous_batching": True}),
        ("only the sampler a temperature", {"generation_kwargs": {"temperature": 0.2}}),
        ("has compute_dtype=torch.float16", {"model": half, "shards": None}),
        ("converted with shards=2, but shards is 4", {"model": converted}),
    ]:
        with pytest.raises(RuntimeError, match=f"GRPOTrainer: .*{words}"):
            trainer_of(folder, **settings)


def test_example_prints_no_gap_on_the_real_model():
    flags = ["--steps=2", "--tokens=6"]
    printed = subprocess.check_output(
        [sys.executable, ROOT / "examples/grpo.py", *flags], text=True, timeout=900
    )
    (gap, kl), (later_gap, later_kl) = re.findall(r"gap (\S+), KL (\S+),", printed)
    assert (gap, kl, later_gap) == ("0", "0", "0")
    assert float(later_kl) > 0
