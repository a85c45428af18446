"""What the real SGLang refuses to start with, and what it is refused to serve."""

import importlib.metadata
import os
import subprocess
import sys

import pytest
from model_support import stock, with_longrope
from sglang_support import engine, in_new_process

from samebits.integrations.sglang._plugin import SGLANG

REFUSED = [
    ("llama", {"speculative_algorithm": "NGRAM"}, "--speculative-algorithm needs SGLang's own"),
    ("llama", {"enable_lora": True}, "--enable-lora would run SGLang's own kernels; leave it out"),
    ("llama", {"attention_backend": "triton"}, "--attention-backend triton .*; use samebits"),
    ("llama", {"kv_cache_dtype": "fp8_e4m3"}, "--kv-cache-dtype fp8_e4m3 would round"),
    ("llama", {"dtype": "float32"}, "--dtype float32 has no kernels"),
    ("llama", {"quantization": "awq"}, "--quantization awq would run SGLang's own kernels"),
    ("llama", {"pp_size": 2, "enable_eplb": True}, "--enable-eplb .*\nsamebits: --pp-size 2"),
    ("llama", {"tp_size": 3}, "shards=4 .*3 ranks"),
    ("llama", {"json_model_override_args": '{"samebits_shards": 2}'}, "saved with shards=2"),
    ("gpt2", {}, "the architecture is GPT2LMHeadModel.*stock SGLang"),
    ("qwen3_next", {"page_size": 16}, "--page-size 16 would need linear attention's states"),
    ("qwen3_next", {"mamba_ssm_dtype": "bfloat16"}, "--mamba-ssm-dtype bfloat16 would round"),
    ("qwen3_moe", {"quantization": "fp8"}, "only dense models run in FP8"),
    ("longrope", {"context_length": 64}, "--context-length is 64, but LongRoPE's short factors"),
]


def resolve(folder, options):
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    ServerArgs(model_path=str(folder), **options).resolve_once()


@pytest.mark.parametrize(("family", "options", "message"), REFUSED)
def test_setting_that_cannot_keep_the_bits_is_refused(tmp_path, family, options, message):
    (with_longrope() if family == "longrope" else stock(family)).save_pretrained(tmp_path)
    with pytest.raises((ValueError, RuntimeError), match=message):
        in_new_process("cpu", resolve, tmp_path, options)


def errors_and_texts(folder):
    with engine(folder, "cpu") as started:

        def texts(**settings):
            found = started.generate(None, settings | {"max_new_tokens": 8}, [[5, 6]])
            return [one["output_ids"] for one in found]

        with pytest.raises(ValueError, match="samebits: beam search"):
            texts(beam_width=2)
        with pytest.raises(ValueError, match="samebits serves text only"):
            started.generate(input_ids=[5, 6], image_data="picture.png")
        alone = [texts(sampling_seed=seed)[0] for seed in (2**63 - 1, -(2**63))]
        return alone, texts(sampling_seed=2**63 - 1, n=2), texts(n=2) + texts()


def test_completions_have_seeds_of_their_own_and_other_samplers_are_refused(tmp_path):
    stock("llama").save_pretrained(tmp_path)
    alone, together, unseeded = in_new_process("cpu", errors_and_texts, tmp_path)
    assert together == alone
    assert len({tuple(text) for text in alone + unseeded}) == 5


def test_plug_in_that_cannot_start_ends_the_process():
    """SGLang itself would go on without it."""
    code = "from sglang.srt.plugins import load_plugins; load_plugins()"
    settings = os.environ | {"SAMEBITS_SHARDS": "eight"}
    ended = subprocess.run([sys.executable, "-c", code], env=settings, capture_output=True)
    assert ended.returncode == 1
    assert b"SAMEBITS_SHARDS='eight'; expected an integer" in ended.stderr


def test_extra_installs_the_sglang_that_the_plug_in_takes():
    needs = [need.replace(" ", "") for need in importlib.metadata.requires("samebits")]
    assert f'sglang=={SGLANG.version}.*;extra=="sglang"' in needs
