"""FP8 models with the real compressed-tensors, vLLM and TRL."""

import pytest
import torch
import trl_support
from compressed_support import compress
from engine_support import SHARDS, assert_are_the_trainers, random_requests
from fp8_model_support import ROW, WIDTHS, launch, loaded, publish, quantized, served_logits, wide
from safetensors.torch import load_file
from support import ROOT, same
from test_trl import train_in_torchrun
from torch.distributed.elastic.utils.distributed import get_free_port
from transformers import AutoTokenizer
from vllm_support import engine, in_new_process, serve

import samebits as sb
from samebits.models._fp8._formats import published_plan

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@torch.no_grad()
def logits(model):
    return model(ROW[None].to(model.device)).logits[0]


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_compressed_checkpoint_runs_as_published_on_any_device_and_world(device, preset, tmp_path):
    """Its scales are fp32, which compressed-tensors would round for a bf16 model."""
    compress(wide().float(), tmp_path, preset, ROW[None], ["re:.*0.mlp.up_proj"])
    state, options = load_file(tmp_path / "model.safetensors"), {"dtype": torch.bfloat16}
    theirs = loaded(tmp_path, **options)
    close = logits(theirs).float()
    with pytest.raises(RuntimeError, match="convert it before calling it"):
        sb.transformers.convert(theirs, shards=SHARDS)
    model = sb.transformers.convert(loaded(tmp_path, **options), shards=SHARDS)
    held, expected = model.state_dict(), logits(model)
    assert held.keys() == state.keys()
    assert all(same(held[name], x) for name, x in state.items() if name.endswith("_scale"))
    assert (expected - close).norm() < 0.2 * close.norm()

    plan = published_plan("test", model.config.quantization_config)
    copies = [loaded(tmp_path, device, **options) for _ in range(4)]

    def body(g):
        divided = sb.transformers.convert(copies[g.rank], g, shards=SHARDS)
        return logits(divided), served_logits(g, wide(), plan, state)

    assert all(same(got, expected) for both in launch(body, 4, device) for got in both)
    model.save_pretrained(tmp_path / "saved")
    assert same(logits(sb.transformers.convert(loaded(tmp_path / "saved", device))), expected)


@pytest.mark.parametrize("quant", ["block", "token", "tensor", "group", "mxfp8"])
def test_saved_model_is_one_that_compressed_tensors_runs(quant, tmp_path):
    """Its width is not a whole number of blocks, except where compressed-tensors needs that."""
    model = quantized(wide(hidden_size=128 if quant == "group" else 192), quant)
    model.save_pretrained(tmp_path)
    expected = logits(model)
    assert same(logits(sb.transformers.convert(loaded(tmp_path))), expected)
    if quant != "block":  # where it takes whole groups of x only
        assert (logits(loaded(tmp_path)) - expected).float().norm() < 0.2 * expected.float().norm()


def test_saved_multimodal_model_keeps_its_encoder_in_16_bits(tmp_path):
    (model := quantized(wide("gemma3"), "token")).save_pretrained(tmp_path)
    saved, found = (x.model.vision_tower.state_dict() for x in (model, loaded(tmp_path)))
    assert saved.keys() == found.keys()
    assert all(same(saved[name], found[name]) for name in saved)


@torch.no_grad()
def test_real_models_perplexity_is_close_to_bf16s(tmp_path):
    """compressed-tensors divides by the scales in the model's type, so it is given fp32."""
    page = (ROOT / "tests/data/prose.txt").read_text()
    ids = AutoTokenizer.from_pretrained(REAL_MODEL)(page, return_tensors="pt").input_ids

    def perplexity(model):
        return model(ids, labels=ids).loss.exp().item()

    plain = perplexity(loaded(REAL_MODEL, dtype=torch.bfloat16))
    compress(loaded(REAL_MODEL, dtype=torch.float32), tmp_path, "FP8_DYNAMIC", ids)
    ours = perplexity(sb.transformers.convert(loaded(tmp_path, dtype=torch.bfloat16), shards=3))
    print(f"perplexity in FP8: {ours:.3f}, and in bf16: {plain:.3f}")
    assert ours == pytest.approx(plain, rel=0.03)


def serve_and_update(root, device, requests, options):
    with engine(root / "0", device, **options) as llm:
        answers = [serve(llm, requests)]
        for name in "1", "bf16":
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(root / name)})
            answers.append(serve(llm, requests))
        return answers


def test_engine_serves_a_checkpoint_and_takes_fp8_and_bf16_updates(device, tmp_path):
    trainers = []
    for seed, scale_dtype in enumerate([torch.bfloat16, torch.float32]):
        (folder := tmp_path / str(seed)).mkdir()
        publish(wide("qwen2", seed), folder, scale_dtype)
        trainers.append(sb.transformers.convert(loaded(folder), shards=SHARDS))
    wide("qwen2", 2).save_pretrained(tmp_path / "bf16")
    trainers.append(quantized(wide("qwen2", 2), frozen=False))

    requests = [(p, s | {"max_tokens": 4, "logprobs": 0}) for p, s in random_requests(3, device)]
    options = {"tensor_parallel_size": 2 if device == "cpu" else 1}
    rounds = in_new_process(device, serve_and_update, tmp_path, device, requests, options)
    for trainer, answers in zip(trainers, rounds, strict=True):
        assert_are_the_trainers([trainer], requests, answers)


def test_vllm_and_trainer_agree_at_every_step(device, tmp_path):
    folder = trl_support.save_model(tmp_path, **WIDTHS)
    settings = {"device": device, "use_vllm": True, "quant": "block"}
    port = str(get_free_port())
    logs = in_new_process(device, trl_support.train, folder, settings, MASTER_PORT=port)
    assert {log["sampling/importance_sampling_ratio/max"] for log in logs} == {1}


@pytest.mark.gpu
def test_sampler_and_trainer_agree_under_fsdp2(tmp_path):
    settings = {"device": "cuda", "quant": "block", "fsdp": True, "fsdp_config": {"version": 2}}
    train_in_torchrun(trl_support.save_model(tmp_path, **WIDTHS), 1, settings)
