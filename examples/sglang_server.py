"""Samples from SGLang over HTTP, and has `samebits verify` check what the server said.

It then changes one token, as a dishonest server might, and checks again. It needs
`pip install '.[sglang]'`, and no GPU.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import requests

SHARDS = 3  # which divides this model's nine heads
QUESTIONS = ["Why is the sky blue?", "Name three rivers."]


@contextlib.contextmanager
def serve(model: str, ranks: int) -> Iterator[str]:
    """`SAMEBITS_SHARDS=3 python -m sglang.launch_server ...`. Gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "sglang.launch_server", f"--model-path={model}"]
    command += [f"--tp-size={ranks}", f"--port={port}", "--max-total-tokens=4096"]
    settings, address = os.environ | {"SAMEBITS_SHARDS": str(SHARDS)}, f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log:
        server = subprocess.Popen(
            command, env=settings, stdout=log, stderr=log, start_new_session=True
        )
        try:
            while not is_up(address):
                if server.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{log.read()}\nThe server has stopped.")
                time.sleep(1)
            yield address
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


def is_up(address: str) -> bool:
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"{address}/health", timeout=60).ok
    return False


def exchange(url: str, request: dict[str, Any]) -> dict[str, Any]:
    response = requests.post(url, json=request, timeout=600)
    response.raise_for_status()
    return {"request": request, "response": response.json()}


def ask(address: str, seed: int, **more: Any) -> dict[str, Any]:
    request = {
        "messages": [{"role": "user", "content": QUESTIONS[seed]}],
        "seed": seed,
        "temperature": 0.7,
        "top_p": 0.95,
        "max_tokens": 16,
        "logprobs": True,
        "return_token_ids": True,
    }
    return exchange(f"{address}/v1/chat/completions", request | more)


def verify(exchanges: list[dict[str, Any]], model: str) -> int:
    """`samebits verify FILE --model MODEL --shards 3`"""
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(json.dumps(one) + "\n" for one in exchanges)
        file.flush()
        command = [Path(sys.executable).with_name("samebits"), "verify", file.name]
        return subprocess.run([*command, f"--model={model}", f"--shards={SHARDS}"]).returncode


def run(address: str, model: str) -> tuple[int, int]:
    exchanges = [ask(address, seed) for seed in range(len(QUESTIONS))]
    for one in exchanges:
        print(repr(one["response"]["choices"][0]["message"]["content"]), flush=True)
    honest = verify(exchanges, model)
    print("\nWith one token changed:", flush=True)
    exchanges[1]["response"]["choices"][0]["response_token_ids"][5] += 1
    return honest, verify(exchanges, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, choices=[1, SHARDS], default=1)
    flags = parser.parse_args()
    with serve(flags.model, flags.ranks) as address:
        sys.exit(run(address, flags.model) != (0, 1))


if __name__ == "__main__":
    main()
