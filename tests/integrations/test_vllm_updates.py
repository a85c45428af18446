"""The RL loop. Each round serves the same prompts, so a key of the old weights would show."""

import pytest
import torch
from engine_support import SHARDS, assert_are_the_trainers, random_requests
from model_support import stock
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import reduce_tensor
from vllm_support import engine, in_new_process, serve

import samebits as sb

FAMILY = "qwen2"  # whose head is tied
ONE_WEIGHT = "model.layers.0.self_attn.k_proj.weight"


def weights_in(folder):
    return folder / "model.safetensors"


def transfer(llm, device, path):
    """In two pieces, which part the joined projections."""
    weights = load_file(path, device)
    llm.init_weight_transfer_engine({"init_info": {}})
    llm.start_weight_update()
    for names in sorted(weights)[::2], sorted(weights)[1::2]:
        piece = {"path": str(path), "names": names}
        if device == "cuda":
            card = str(torch.cuda.get_device_properties(0).uuid)
            piece = {
                "names": names,
                "dtype_names": ["bfloat16"] * len(names),
                "shapes": [list(weights[name].shape) for name in names],
                "ipc_handles": [{card: reduce_tensor(weights[name])[1]} for name in names],
            }
        llm.update_weights({"update_info": piece})
    llm.finish_weight_update()


def rounds(llm, root, device, requests):
    """{what was done: (the seed of the weights that it should leave, the answers)}"""
    results = {}

    def reload(seed):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(root / str(seed))})

    if llm.llm_engine.vllm_config.weight_transfer_config:
        transfer(llm, device, weights_in(root / "2"))
        results["transfer"] = 2, serve(llm, requests)
    reload(1)
    results["reload"] = 1, serve(llm, requests)
    llm.collective_rpc("load_file", args=(str(root / "one.safetensors"),))
    results["a framework's own method"] = "1 with one weight of 2", serve(llm, requests)
    llm.sleep(level=1)
    llm.wake_up()
    results["sleep"] = "1 with one weight of 2", serve(llm, requests)
    llm.sleep(level=2)
    llm.wake_up(["weights"])
    reload(2)
    llm.wake_up(["kv_cache"])
    results["deep sleep"] = 2, serve(llm, requests)
    return results


def direct_call(llm, root, device, requests):
    """As a trainer that has the engine in its own process updates it."""
    model = llm.llm_engine.model_executor.driver_worker.model_runner.model
    for item in load_file(weights_in(root / "1")).items():
        model.load_weights([item])
    return {"direct call": (1, serve(llm, requests))}


def update(function, root, device, requests, options):
    with engine(root / "0", device, **options) as llm:
        return {"start": (0, serve(llm, requests))} | function(llm, root, device, requests)


def check(root, device, function, options, **environment):
    models = {seed: stock(FAMILY, seed) for seed in range(3)}
    for seed, model in models.items():
        model.save_pretrained(root / str(seed))
    # As Qwen3's small checkpoints do, the first has a copy of the tied head. Updates do not.
    first = {name: weight.clone() for name, weight in models[0].state_dict().items()}
    save_file(first, weights_in(root / "0"))
    one = {ONE_WEIGHT: models[2].state_dict()[ONE_WEIGHT]}
    save_file(one, root / "one.safetensors")
    models["1 with one weight of 2"] = stock(FAMILY, 1)
    models["1 with one weight of 2"].load_state_dict(one, strict=False)
    trainers = {key: sb.transformers.convert(m, shards=SHARDS) for key, m in models.items()}

    requests = [(p, s | {"max_tokens": 4, "logprobs": 0}) for p, s in random_requests(3, device)]
    assert min(len(prompt) for prompt, _ in requests) > 16  # a page of the cache
    results = in_new_process(
        device, update, function, root, device, requests, options, **environment
    )
    for step, (key, answers) in results.items():
        print("after", step)
        assert_are_the_trainers([trainers[key]], requests, answers)


@pytest.mark.parametrize("has_transfer", [False, True], ids=["reload", "transfer"])
def test_engine_follows_its_trainer(tmp_path, device, has_transfer):
    options = {"worker_extension_cls": "vllm_worker_extension.Extension"}
    options["enable_sleep_mode"] = device == "cuda"
    if has_transfer:  # with which vLLM also reloads in another way
        options["weight_transfer_config"] = {"backend": "ipc" if device == "cuda" else "file"}
    pickles = {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"} if device == "cuda" else {}  # IPC handles
    check(tmp_path, device, rounds, options, VLLM_ENABLE_V1_MULTIPROCESSING="1", **pickles)


def test_engine_in_the_trainers_process_follows_it(tmp_path, device):
    check(tmp_path, device, direct_call, {}, VLLM_ENABLE_V1_MULTIPROCESSING="0")
