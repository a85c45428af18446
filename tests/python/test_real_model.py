"""SmolLM2-135M-Instruct, on its real weights."""

import subprocess
import sys

import pytest
import torch
from support import ROOT, digest_of
from transformers import AutoModelForCausalLM, AutoTokenizer

import samebits as sb

# Of the logits for the tokens 1000 to 1015, with three shards. It holds a whole model to law 6.
LOGITS_DIGEST = "5ec6a448c232d8c128a14eb7d608c5ab"


def test_example_prints_zero_for_samebits_alone(device, model_folder):
    flags = ["--model", model_folder, "--device", device, "--tokens", "6"]
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples/sampler_and_trainer.py", *flags], text=True, timeout=600
    )
    stock, ours = (line.split(":") for line in output.splitlines()[-2:])
    assert float(stock[1]) > 0
    assert [word.strip() for word in ours] == ["samebits", "0"]


@torch.no_grad()
def test_perplexity_is_the_stock_models_and_the_bits_are_kept(device, model_folder):
    page = (ROOT / "tests/data/prose.txt").read_text()
    ids = AutoTokenizer.from_pretrained(model_folder)(page, return_tensors="pt").input_ids.to(
        device
    )
    model = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16).to(device)
    stock = model(ids, labels=ids).loss.exp().item()
    sb.transformers.convert(model, shards=3)
    ours = model(ids, labels=ids).loss.exp().item()
    print(f"perplexity of {ids.shape[1]} tokens: stock {stock:.3f}, samebits {ours:.3f}")
    assert ours == pytest.approx(stock, rel=0.01)
    logits = model(torch.arange(1000, 1016, device=device)[None]).logits
    assert digest_of(logits.cpu()) == LOGITS_DIGEST
