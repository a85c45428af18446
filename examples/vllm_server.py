"""Samples from `vllm serve` over HTTP, and checks every log-probability against a trainer.

It starts the server, trains for one step, sends the server the new weights, and checks again. It
needs `pip install '.[vllm]'`, and no GPU.
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import openai
import torch
from transformers import AutoModelForCausalLM

import samebits as sb

SHARDS = 3  # which divides this model's nine heads
TEMPERATURE = 0.7
QUESTIONS = ["Why is the sky blue?", "Name three rivers.", "Write one line about a cat.", "Hello!"]


@contextlib.contextmanager
def serve(model: str, ranks: int) -> Iterator[openai.OpenAI]:
    """`SAMEBITS_SHARDS=3 vllm serve MODEL -tp RANKS`. Development mode opens /collective_rpc."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, f"-tp={ranks}"]
    command += ["--host=127.0.0.1", f"--port={port}", "--served-model-name=policy"]
    settings = os.environ | {"SAMEBITS_SHARDS": str(SHARDS), "VLLM_SERVER_DEV_MODE": "1"}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(command, env=settings, stdout=log, stderr=log)
        try:
            while not is_up(client):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{log.read()}\nThe server has stopped.")
                time.sleep(1)
            yield client
        finally:
            server.terminate()
            server.wait()


def is_up(client: openai.OpenAI) -> bool:
    with contextlib.suppress(openai.APIConnectionError):
        return bool(client.models.list().data)
    return False


def ask(client: openai.OpenAI, seed: int, **more: Any) -> Any:
    return client.chat.completions.create(
        model="policy",
        messages=[{"role": "user", "content": QUESTIONS[seed]}],
        seed=seed,
        temperature=TEMPERATURE,
        top_p=0.95,
        max_tokens=16,
        logprobs=True,
        extra_body={"return_token_ids": True, **more},
    )


def trainers_logprobs(trainer: Any, answer: Any) -> torch.Tensor:
    prompt, new = answer.prompt_token_ids, answer.choices[0].token_ids
    logits = trainer(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
    return sb.log_softmax(logits.float() / TEMPERATURE)[range(len(new)), new]


def check(client: openai.OpenAI, trainer: Any) -> torch.Tensor:
    """Prints how the server compares, and returns the trainer's log-probabilities."""
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda seed: ask(client, seed), range(len(QUESTIONS))))
    served = torch.tensor([t.logprob for a in answers for t in a.choices[0].logprobs.content])
    trained = torch.cat([trainers_logprobs(trainer, answer) for answer in answers])
    among_others, alone = (a.choices[0].message.content for a in (answers[0], ask(client, 0)))
    print(
        f"  {int((served == trained).sum())} of {len(served)} log-probabilities are the trainer's"
    )
    print(f"  among other requests: {among_others!r}\n  alone:                {alone!r}")
    if not torch.equal(served, trained) or alone != among_others:
        sys.exit("They differ.")
    return trained


def update(client: openai.OpenAI, trainer: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trainer.save_pretrained(folder)
        call = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        client.post(str(client.base_url.join("/collective_rpc")), cast_to=object, body=call)


def run(client: openai.OpenAI, model: str) -> None:
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    trainer = sb.transformers.convert(stock, shards=SHARDS)
    print("Before the update")
    check(client, trainer).mean().neg().backward()
    torch.optim.SGD(trainer.parameters(), lr=0.01).step()
    update(client, trainer)
    print("After the update")
    check(client, trainer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, choices=[1, 3], default=1)
    arguments = parser.parse_args()
    with serve(arguments.model, arguments.ranks) as client:
        run(client, arguments.model)


if __name__ == "__main__":
    main()
