"""New weights in the real SGLang, by each way that it has, and checkpoints of each kind."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
import torch
from engine_support import SHARDS
from fp8_model_support import loaded, publish, quantized, wide
from model_support import converted, stock
from safetensors.torch import save_file
from sglang_support import assert_equal, engine, in_new_process, requests_for, serve, serve_once
from torch.distributed.elastic.utils.distributed import get_free_port

import samebits as sb

FAMILY = "qwen2"  # whose head is tied


def weights(seed):
    return list(stock(FAMILY, seed).state_dict().items())


def broadcast(started, tensors):
    """From a trainer's rank 0, over Gloo."""
    from sglang.srt.utils import init_custom_process_group

    port, names = get_free_port(), [name for name, _ in tensors]

    def send():
        address = f"tcp://127.0.0.1:{port}"
        group = init_custom_process_group("gloo", address, world_size=2, rank=0, group_name="new")
        for _, tensor in tensors:
            torch.distributed.broadcast(tensor, 0, group)

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    with ThreadPoolExecutor() as pool:
        sent = pool.submit(send)
        started.init_weights_update_group("127.0.0.1", port, 1, 2, "new", "gloo")
        shapes = [list(tensor.shape) for _, tensor in tensors]
        started.update_weights_from_distributed(names, ["bfloat16"] * len(names), shapes, "new")
        sent.result()


def follow(root, device, requests):
    """For each update, the seed of its weights and the answers after it."""
    from sglang.srt.managers import io_struct

    async def update_in_place(manager):
        await manager.pause_generation(io_struct.PauseGenerationReqInput(mode="in_place"))
        update = io_struct.UpdateWeightFromDiskReqInput(
            model_path=str(root / "1"), flush_cache=False
        )
        await manager.update_weights_from_disk(update)
        await asyncio.sleep(0.1)
        await manager.continue_generation(io_struct.ContinueGenerationReqInput())

    with engine(root / "0", device) as started:
        rounds = [(0, serve(started, requests)[0])]
        started.update_weights_from_disk(str(root / "1"))
        rounds.append((1, serve(started, requests)[0]))
        started.begin_weight_update()
        for item in weights(2):
            started.update_weights_from_tensor([item], flush_cache=False)
        started.end_weight_update()
        rounds.append((2, serve(started, requests)[0]))
        started.begin_weight_update()
        broadcast(started, weights(0))
        started.end_weight_update()
        rounds.append((0, serve(started, requests)[0]))
        # So that the long request has begun when the short one ends, and is far from its own end.
        slowly = io_struct.SlowDownReqInput(forward_sleep_time=0.05)
        started.loop.run_until_complete(started.tokenizer_manager.slow_down(slowly))
        short, long = ((requests[0][0], requests[0][1] | {"max_tokens": n}) for n in (10, 60))
        return rounds, serve(started, [short, long], update_in_place)[0][1]


@torch.no_grad()
def test_engine_follows_its_trainer(tmp_path, device):
    for seed in 0, 1:
        stock(FAMILY, seed).save_pretrained(tmp_path / str(seed))
    # As Qwen3's small checkpoints do, the first has a copy of the tied head. Updates do not.
    save_file({name: x.clone() for name, x in weights(0)}, tmp_path / "0" / "model.safetensors")
    plain = {"logprobs": 0, "temperature": 1.0}
    requests = [(prompt, own | plain) for prompt, own in requests_for(device, 3)]
    rounds, (new, scores, _) = in_new_process(device, follow, tmp_path, device, requests)
    trainers = [converted(FAMILY, device, seed=seed) for seed in range(3)]
    for seed, answers in rounds:
        assert_equal(trainers[seed], requests, answers)

    # A request that was running has the old weights' bits, and from some token on the new ones'.
    row = torch.tensor([requests[0][0] + new], device=device)
    served = torch.tensor([own[token][0] for token, own in zip(new, scores, strict=True)])
    is_old, is_new = (
        sb.transformers.token_logprobs(trainer, row)[0, -len(new) :].cpu() == served
        for trainer in trainers[:2]
    )
    cut = int(is_old.sum())
    assert 0 < cut < len(new)
    assert is_old[:cut].all()
    assert is_new[cut:].all()


def with_own_head(folder):
    stock(FAMILY).save_pretrained(folder)
    head = {"lm_head.weight": dict(weights(1))["lm_head.weight"]}
    save_file(dict(weights(0)) | head, folder / "model.safetensors")
    return sb.transformers.convert(loaded(folder), shards=SHARDS), {}


def in_fp8(folder):
    publish(wide(FAMILY), folder)
    return sb.transformers.convert(loaded(folder), shards=SHARDS), {}


def to_quantize(folder):
    wide(FAMILY).save_pretrained(folder)
    return quantized(wide(FAMILY), frozen=False), {"quantization": "fp8"}


def with_fp32_logits(folder):
    wide(FAMILY).save_pretrained(folder)
    trainer = quantized(wide(FAMILY), "token", head_dtype=torch.float32)
    return trainer, {"quantization": "w8a8_fp8", "enable_fp32_lm_head": True}


def of_masters(folder):
    stock(FAMILY).float().save_pretrained(folder)
    return converted(FAMILY), {"enable_deterministic_inference": True}


@pytest.mark.parametrize("save", [with_own_head, in_fp8, to_quantize, with_fp32_logits, of_masters])
def test_checkpoint_is_served_as_its_trainer_runs_it(tmp_path, device, save):
    trainer, options = save(tmp_path)
    requests = [(p, s | {"max_tokens": 4, "logprobs": 0}) for p, s in requests_for(device, 3)]
    answers, _ = in_new_process(device, serve_once, tmp_path, device, requests, options)
    assert_equal(trainer, requests, answers)


def start_with_a_log(folder):
    with open(folder / "log", "w") as log:
        os.dup2(log.fileno(), 2)
    serve_once(folder, "cpu", [], {})


def test_checkpoint_that_lacks_a_weight_is_refused(tmp_path):
    stock(FAMILY).save_pretrained(tmp_path)
    kept = {name: x.clone() for name, x in weights(0) if name != "model.norm.weight"}
    save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises((BrokenProcessPool, RuntimeError)):  # SGLang kills its parent
        in_new_process("cpu", start_with_a_log, tmp_path)
    assert "lacks 1 of the model's weights, such as model.norm" in (tmp_path / "log").read_text()
