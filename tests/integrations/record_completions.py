"""Writes the completions in tests/data/completions that one engine gives on this machine.

python record_completions.py vllm|sglang FOLDER, with tests/python and tests/bridge on PYTHONPATH.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from fp8_model_support import WIDTHS
from sglang_support import engine, in_new_process
from trl_support import save_model
from verify_support import saved

# The tokenizer would split a word at a 0 or a 1.
PROMPTS = [[22 + 10 * (i % 8) + i % 7 for i in range(length)] for length in (3, 20, 150)]
SETTINGS = [
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.3, "top_k": 20, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "n": 2},
    {"temperature": 0},
]


def from_vllm(model, folder):
    requests = [
        {
            "custom_id": f"request-{i}",
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {
                "model": "seeded",
                "messages": [{"role": "user", "content": " ".join(map(str, prompt))}],
                "seed": i,
                "max_tokens": 8,
                "logprobs": True,
                "top_logprobs": i,
                "return_token_ids": True,
                **settings,
            },
        }
        for i, (prompt, settings) in enumerate(zip(PROMPTS, SETTINGS, strict=True))
    ]
    given, output = saved(folder / "vllm-requests.jsonl", requests), folder / "vllm-batch.jsonl"
    Path(model, "chat_template.jinja").write_text("{{ messages[0].content }}")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "run-batch", "--model", model]
    command += ["-i", given, "-o", output, "--served-model-name=seeded", "--max-num-seqs=4"]
    subprocess.run(
        [*command, "--kv-cache-memory-bytes=64M", "--gpu-memory-utilization=0.05"], check=True
    )


def generate(model, device, request):
    with engine(model, device) as started:
        return started.generate(**request)


def from_sglang(model, folder):
    request = {
        "input_ids": PROMPTS,
        "sampling_params": [
            own | {"n": 1, "sampling_seed": i, "max_new_tokens": 8}
            for i, own in enumerate(SETTINGS)
        ],
        "return_logprob": True,
        "logprob_start_len": [0, 15, 148],
        "top_logprobs_num": 1,
    }
    device = "cuda" if torch.cuda.is_available() else "cpu"
    response = in_new_process(device, generate, model, device, request)
    saved(folder / "sglang.jsonl", [{"request": request, "response": response}])


if __name__ == "__main__":
    # For its settings. In a process that an engine spawns, they would turn the plug-in off.
    import conftest  # noqa: F401

    os.environ["SAMEBITS_SHARDS"] = "4"
    with tempfile.TemporaryDirectory() as seeded:
        record = {"vllm": from_vllm, "sglang": from_sglang}[sys.argv[1]]
        record(save_model(seeded, "llama", **WIDTHS), Path(sys.argv[2]))
