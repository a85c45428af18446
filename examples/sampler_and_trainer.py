"""Samples as an RL rollout does, scores as its trainer does, and compares the log-probabilities.

    python examples/sampler_and_trainer.py [--device cuda]

The sampler generates a token at a time, for a padded batch, on three ranks. The trainer scores each
finished text alone, in one pass, on one rank. Stock transformers does both on one rank.
"""

import argparse
import copy
import os
from typing import Any

# Each rank gets its own team of PyTorch's threads, which would otherwise spin when they are idle.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import samebits as sb

QUESTIONS = [
    "Why is the sky blue?",
    "Write a short poem about a lighthouse keeper who has never seen a ship.",
    "What is 17 times 23? Work it out step by step.",
]


def sample(model: Any, prompts: Any, tokens: int) -> tuple[Tensor, Tensor]:
    """The new tokens, and the log-probability of each."""
    # Every rank has to draw the same tokens, and threads would share PyTorch's own generator.
    generator = torch.Generator().manual_seed(0)

    def with_gumbel_noise(_: Tensor, logits: Tensor) -> Tensor:
        noise = torch.empty(logits.shape).exponential_(generator=generator).log()
        return logits - noise.to(logits.device)

    result = model.generate(
        **{name: tensor.to(model.device) for name, tensor in prompts.items()},
        logits_processor=[with_gumbel_noise],
        do_sample=False,  # the largest of the noisy logits is a sample
        max_new_tokens=tokens,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    new = result.sequences[:, -tokens:]
    return new.cpu(), log_probabilities(torch.stack(result.logits, 1), new)


def score(model: Any, prompt: Tensor, new: Tensor) -> Tensor:
    text = torch.cat([prompt, new]).to(model.device)
    logits = model(text[None, :-1], logits_to_keep=len(new)).logits[0]
    return log_probabilities(logits, text[-len(new) :])


def log_probabilities(logits: Tensor, tokens: Tensor) -> Tensor:
    return sb.log_softmax(logits.float()).gather(-1, tokens[..., None])[..., 0].cpu()


def largest_difference(trainer: Any, prompts: Any, new: Tensor, sampled: Tensor) -> float:
    rows = zip(prompts["input_ids"], prompts["attention_mask"], new, strict=True)
    scored = torch.stack([score(trainer, ids[mask == 1], own) for ids, mask, own in rows])
    return (scored - sampled).abs().max().item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--ranks", type=int, default=3, help="they must divide the model's heads")
    parser.add_argument("--tokens", type=int, default=32)
    flags = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(flags.model, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.bfloat16)

    def rollout(group: sb.Group) -> tuple[Tensor, Tensor]:
        sampler = sb.transformers.convert(copy.deepcopy(model), group, shards=flags.ranks)
        return sample(sampler, prompts, flags.tokens)

    new, sampled = sb.launch(rollout, flags.ranks, device=flags.device)[0]
    for question, answer in zip(QUESTIONS, tokenizer.batch_decode(new), strict=True):
        print(f"{question}\n  {answer!r}")

    model.to(flags.device)
    stock = largest_difference(model, prompts, *sample(model, prompts, flags.tokens))
    trainer = sb.transformers.convert(model, shards=flags.ranks)
    ours = largest_difference(trainer, prompts, new, sampled)
    print("\nLargest difference in log-probability between sampler and trainer")
    print(f"  stock transformers: {stock:g}")
    print(f"  samebits:           {ours:g}")


if __name__ == "__main__":
    main()
