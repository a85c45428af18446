"""Trains a model with TRL's GRPO to answer briefly, with an importance ratio of exactly 1.

    python examples/grpo.py [--lora] [--exact]
    SAMEBITS_SHARDS=3 python examples/grpo.py --vllm

It needs no GPU. Each step prints the largest difference between a token's log-probability in the
sampler and in the trainer, and the KL divergence from the reference model.
"""

import argparse
import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOConfig

import samebits as sb

QUESTIONS = [
    "Why is the sky blue?",
    "What is the capital of France?",
    "Name an animal that lives in the sea.",
    "What is 17 plus 23?",
]


def brevity(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [-len(completion[0]["content"]) / 100 for completion in completions]


class Report(TrainerCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "reward" in logs:
            gap = logs["samebits/max_logprob_gap"]
            step = state.global_step - 1
            print(f"step {step}: gap {gap:g}, KL {logs['kl']:.3g}, reward {logs['reward']:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shards", type=int, default=3, help="they must divide the model's heads")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--lora", action="store_true", help="train an adapter, through peft")
    parser.add_argument("--vllm", action="store_true", help="sample with the vLLM plug-in")
    parser.add_argument("--exact", action="store_true", help="get the same weights on any layout")
    flags = parser.parse_args()

    adapter = None
    if flags.lora:
        from peft import LoraConfig

        adapter = LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
    prompts = [{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            use_cpu=not torch.cuda.is_available(),
            max_steps=flags.steps,
            learning_rate=1e-3 if flags.lora else 1e-5,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=flags.tokens,
            temperature=0.7,
            beta=0.04,
            use_vllm=flags.vllm,
            vllm_mode="colocate",
            vllm_max_model_length=256,
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
        )
        trainer = sb.trl.GRPOTrainer(
            flags.model,
            brevity,
            config,
            train_dataset=Dataset.from_list(prompts),
            peft_config=adapter,
            callbacks=[Report()],
            shards=flags.shards,
            exact_gradients=flags.exact,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()


if __name__ == "__main__":
    main()
