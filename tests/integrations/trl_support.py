"""GRPO on a small model. As a script, it is one rank of a run, and its arguments are JSON."""

import json
import os
import subprocess
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from model_support import VOCABULARY, stock
from support import digest_of

import samebits as sb

GAP = "samebits/max_logprob_gap"
STEPS = 3


def save_model(folder, family="qwen2", **changes):
    """Its words are the numbers. It ends a text at 1."""
    stock(family, eos_token_id=1, **changes).save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, "2")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="1", padding_side="left"
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def large_numbers(completion_ids, **_):
    return [sum(tokens) / len(tokens) / VOCABULARY for tokens in completion_ids]


def trainer_of(
    folder, device="cpu", lora=None, model=None, shards=4, quant=None, exact=False, **settings
):
    """`lora` is the options of the adapter, if there is one."""
    import datasets
    import peft
    import trl

    usual = {
        "use_cpu": device == "cpu",
        "max_steps": STEPS,
        "learning_rate": 1e-3 if lora is None else 1e-2,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_generations": 4,
        "max_completion_length": 6,
        "temperature": 0.7,
        "beta": 0.04,
        "logging_steps": 1,
        "disable_tqdm": True,
        "save_strategy": "no",
        "vllm_mode": "colocate",
        "vllm_max_model_length": 64,
    }
    prompts = [" ".join(map(str, range(10 + n, 11 + 4 * n))) for n in range(8)]
    return sb.trl.GRPOTrainer(
        model or folder,
        large_numbers,
        trl.GRPOConfig(f"{folder}/run", **usual | settings),
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(folder),
        peft_config=None if lora is None else peft.LoraConfig(target_modules="all-linear", **lora),
        shards=shards,
        quant=quant,
        exact_gradients=exact,
    )


def assert_is_on_policy(trainer):
    trainer.train()
    logs = [log for log in trainer.state.log_history if "reward" in log]
    assert [log[GAP] for log in logs] == [0] * STEPS
    assert logs[0]["kl"] == 0
    assert logs[-1]["kl"] > 0
    assert all(0 < log["grad_norm"] < torch.inf for log in logs)
    return logs


def train(folder, settings):
    trainer = trainer_of(folder, **settings)
    assert trainer.is_fsdp_enabled == ("fsdp" in settings)
    return assert_is_on_policy(trainer)


def train_in_torchrun(folder, ranks, settings, **environment):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    subprocess.run(
        [sys.executable, *torchrun, __file__, folder, json.dumps(settings)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **environment},
        check=True,
        timeout=600,
    )


def outcome(folder, settings, checkpoint=None):
    """A digest of the weights, and what each step has logged."""
    trainer = trainer_of(folder, **settings)
    trainer.train(checkpoint)
    logs = [log for log in trainer.state.log_history if "grad_norm" in log]
    assert [log[GAP] for log in logs] == [0] * trainer.args.max_steps
    weights = (x.cpu() for x in trainer.model.state_dict().values())
    return digest_of(*weights), *([log[key] for log in logs] for key in ("grad_norm", "loss"))


if __name__ == "__main__":
    given = sys.argv[1], json.loads(sys.argv[2])
    if given[1].get("exact"):
        Path(given[0], f"outcome-{os.environ['RANK']}").write_text(json.dumps(outcome(*given)))
    else:
        train(*given)
