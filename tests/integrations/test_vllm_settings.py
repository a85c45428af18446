"""When the plug-in acts, and what it refuses before an engine starts."""

import dataclasses
import importlib.metadata
import re
import subprocess
import sys

import pytest
import transformers
from model_support import converted, stock, with_longrope
from vllm_support import in_new_process

from samebits.integrations.vllm import _plugin

NGRAM = {"method": "ngram", "num_speculative_tokens": 2}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
# vLLM's arguments, and the words that name the cause and the way out.
REFUSED = [
    ({"kv_cache_dtype": "fp8"}, "--kv-cache-dtype fp8 would round the keys.*use auto"),
    ({"dtype": "float32"}, "--dtype float32 .*use bfloat16 or float16"),
    ({"quantization": "mxfp4"}, "--quantization mxfp4 would run .* use one of .*fp8_per_block"),
    ({"quantization": "fp8"}, "shards=4 cuts the 192 inputs of mlp.down_proj inside a group"),
    (
        {"quantization": "fp8_per_channel", "quantization_config": {"ignore": ["o_proj"]}},
        "--quantization-config would run",
    ),
    (
        {"quantization": "fp8", "hf_overrides": {"samebits_quant": "token"}},
        "saved with quant='token', so --quantization fp8 would not",
    ),
    ({"compilation_config": {"mode": 3}}, "-cc.mode=3 .*leave it out"),
    ({"compilation_config": {"pass_config": {"fuse_norm_quant": True}}}, "pass fuse_norm_quant"),
    ({"attention_backend": "TRITON_ATTN"}, "--attention-backend .*leave it out"),
    ({"moe_backend": "triton"}, "--moe-backend triton .*use auto"),
    ({"enable_lora": True}, "--enable-lora .*Merge the adapter"),
    ({"model_impl": "transformers"}, "--model-impl transformers .*use auto"),
    ({"runner": "pooling"}, "--runner pooling .*use generate"),
    ({"logprobs_mode": "processed_logits"}, "--logprobs-mode processed_logits"),
    ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
    ({"load_format": "sharded_state"}, "--load-format sharded_state .*use auto"),
    ({"weight_transfer_config": {"backend": "sparse_nccl"}}, "sparse_nccl .*use nccl or ipc"),
    ({"tensor_parallel_size": 2, "decode_context_parallel_size": 2}, "-dcp 2 .*use 1"),
    ({"speculative_config": NGRAM | {"rejection_sample_method": "block"}}, "block .*use standard"),
    ({"tensor_parallel_size": 3}, "shards=4.* 3 ranks"),
    ({"hf_overrides": {"samebits_shards": 2}}, "saved with shards=2.*Use 2"),
    ({"hf_overrides": {"head_dim": 24}}, "the head size is 24"),
    ({"hf_overrides": {"rope_parameters": DYNAMIC}}, "samebits: rope_type='dynamic'"),
    ({"hf_overrides": {"intermediate_size": 190}}, r"shards=4 does not divide .*\[1, 2\]"),
]


def outcomes(all_arguments):
    from vllm import EngineArgs

    def outcome(arguments):
        try:
            config = EngineArgs(skip_tokenizer_init=True, **arguments).create_engine_config()
        except (RuntimeError, ValueError) as error:
            return str(error)
        return f"shards={config.model_config.hf_text_config.samebits_shards}"

    return [outcome(arguments) for arguments in all_arguments]


def test_what_cannot_keep_the_bits_is_refused_with_the_way_out(tmp_path):
    ours, other = str(tmp_path / "ours"), str(tmp_path / "other")
    stock("llama").save_pretrained(ours)
    transformers.GPT2Config(architectures=["GPT2LMHeadModel"]).save_pretrained(other)
    phi, gemma = str(tmp_path / "phi"), str(tmp_path / "gemma")
    with_longrope().save_pretrained(phi)
    converted("gemma3").save_pretrained(gemma)
    hybrid = {"model": str(tmp_path / "hybrid")}
    stock("qwen3_5_text").save_pretrained(hybrid["model"])
    long = {"model": phi, "max_model_len": 64}
    draft = {"method": "draft_model", "model": ours, "num_speculative_tokens": 2}
    cases = [
        *REFUSED,
        ({"model": other}, "architecture is GPT2LMHeadModel.*LlamaForCausalLM.*Unset SAMEBITS"),
        ({"speculative_config": draft}, "speculation by draft_model .*use ngram"),
        (long, "--max-model-len is 64, but LongRoPE's short factors are for 35.*samebits_longrope"),
        (long | {"hf_overrides": {"samebits_longrope": "long"}}, "^shards=4$"),
        ({"model": phi}, "^shards=4$"),
        ({"model": gemma, "hf_overrides": {"samebits_shards": 2}}, "saved with shards=2"),
        (hybrid | {"speculative_config": NGRAM}, "roll linear attention's states back.*leave out"),
        (hybrid | {"mamba_ssm_cache_dtype": "float16"}, "float16 would round the states.*use auto"),
        (hybrid | {"quantization": "fp8"}, "has linear attention, which has no FP8"),
        (hybrid | {"mamba_ssm_cache_dtype": "float32"}, "^shards=4$"),
        ({}, "^shards=4$"),
        ({"speculative_config": NGRAM, "logprobs_mode": "processed_logprobs"}, "^shards=4$"),
    ]
    got = in_new_process("cpu", outcomes, [{"model": ours} | arguments for arguments, _ in cases])
    pairs = zip(cases, got, strict=True)
    assert [(case, text) for case, text in pairs if not re.search(case[1], text)] == []


def modules_after(code):
    script = f"{code}; import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_without_the_variable_vllm_does_not_even_import_samebits():
    modules = modules_after(
        "import vllm.plugins; vllm.plugins.load_general_plugins(); "
        "from vllm.platforms import current_platform"
    )
    assert "_samebits_vllm" in modules
    assert "samebits" not in modules


def test_samebits_does_not_import_vllm(monkeypatch):
    monkeypatch.setenv("SAMEBITS_SHARDS", "8")
    assert "vllm" not in modules_after("import samebits")


@pytest.mark.parametrize("text", ["", "0", "-2", "eight", "8.0"])
def test_variable_that_is_no_count_is_refused(text):
    with pytest.raises(RuntimeError, match=f"SAMEBITS_SHARDS={text!r}; expected an integer"):
        _plugin.register(text)


def test_other_vllm_is_refused_by_name(monkeypatch):
    installed = importlib.metadata.version("vllm")
    monkeypatch.setattr(_plugin, "VLLM", dataclasses.replace(_plugin.VLLM, version="0.3"))
    with pytest.raises(
        RuntimeError, match=f"vLLM is {installed}, and the plug-in takes only 0.3. "
    ):
        _plugin.register("8")


def test_extra_installs_the_vllm_that_the_plug_in_takes():
    needs = [need.replace(" ", "") for need in importlib.metadata.requires("samebits")]
    assert f'vllm=={_plugin.VLLM.version}.*;extra=="vllm"' in needs
