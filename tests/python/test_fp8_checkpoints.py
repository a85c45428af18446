"""FP8 checkpoints in transformers' format. tests/integrations has those of compressed-tensors."""

import pytest
import torch
import transformers
from fp8_model_support import ROW, launch, loaded, publish, quantized, served_logits, wide
from safetensors.torch import save_file
from support import same
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import samebits as sb
from samebits.models._fp8 import _sums
from samebits.models._fp8._formats import published_plan

DOWN = "model.layers.1.mlp.down_proj"
SKIPPED = ["lm_head", "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"]
CHECKPOINTS = {
    "fp32": {},
    "bf16": {"scale_dtype": torch.bfloat16},
    "ue8m0": {"scale_fmt": "ue8m0"},
    "skipping": {"modules_to_not_convert": SKIPPED},
    "static": {"weight_block_size": None, "activation_scheme": "static"},
}
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def logits(model):
    return model(ROW[None].to(model.device)).logits[0]


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpoint_runs_as_published_on_any_device_and_world(device, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(_sums, "FEWEST_SCATTERED", 1)
    monkeypatch.setattr(_sums, "FEWEST_OVERLAPPING", 2)
    plain = wide()
    state = publish(plain, tmp_path, **CHECKPOINTS[kind])
    model = sb.transformers.convert(loaded(tmp_path), shards=4)
    held = model.state_dict()
    assert held.keys() == state.keys()
    for name in state.keys() - {key for key in state if key.endswith("activation_scale")}:
        assert same(held[name].float(), state[name].float()), name
    expected, close = logits(model), logits(plain).float()
    assert (expected - close).norm() < 0.2 * close.norm()

    plan = published_plan("test", model.config.quantization_config)
    copies = [loaded(tmp_path, device) for _ in range(2)]

    def body(g):
        divided = sb.transformers.convert(copies[g.rank], g, shards=4)
        return logits(divided), served_logits(g, plain, plan, dict(reversed(state.items())))

    assert all(same(got, expected) for both in launch(body, 2, device) for got in both)


@pytest.mark.parametrize("kind", ["ue8m0", "static"])
def test_layers_that_transformers_keeps_in_fp8_give_the_same_bits(kind, tmp_path, monkeypatch):
    """It keeps them if it finds a GPU, which only their own forward needs."""
    publish(wide(), tmp_path, **CHECKPOINTS[kind])
    expected = logits(sb.transformers.convert(loaded(tmp_path), shards=4))
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model = loaded(tmp_path)
    assert model.get_submodule(DOWN).weight.dtype == torch.float8_e4m3fn
    assert same(logits(sb.transformers.convert(model, shards=4)), expected)


def test_projections_of_one_input_take_the_largest_static_scale(tmp_path):
    state = publish(wide(), tmp_path, **CHECKPOINTS["static"])
    model = sb.transformers.convert(loaded(tmp_path), shards=4).bfloat16()
    mlp, x = "model.layers.0.mlp.", torch.randn(3, 128).bfloat16()
    scale = state[mlp + "up_proj.activation_scale"]
    assert scale > state[mlp + "gate_proj.activation_scale"]
    data, of_weight, bias = (
        state[f"{mlp}gate_proj.{key}"] for key in ("weight", "weight_scale_inv", "bias")
    )
    expected = sb.linear(sb.quantize(x, scale), sb.Quantized(data, of_weight, "tensor"), bias)
    assert same(model.model.layers[0].mlp.gate_proj(x), expected)


@pytest.mark.parametrize("kind", ["ue8m0", "static", "stored", "masters"])
def test_saved_model_is_loaded_with_its_bits(device, kind, tmp_path):
    if kind in CHECKPOINTS:
        publish(wide(), tmp_path, **CHECKPOINTS[kind])
        model = sb.transformers.convert(loaded(tmp_path, device), shards=4)
    else:
        model = quantized(wide(), frozen=kind == "stored").to(device)
    model.save_pretrained(tmp_path / "saved", max_shard_size="400KB")
    again = sb.transformers.convert(loaded(tmp_path / "saved", device))
    assert same(logits(again), logits(model))


def test_checkpoint_is_loaded_into_a_model_on_the_meta_device(tmp_path):
    state = publish(wide(), tmp_path)
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        model = transformers.AutoModelForCausalLM.from_config(config)
    sb.transformers.convert(model, shards=4).load_state_dict(state, assign=True)
    assert same(logits(model), logits(sb.transformers.convert(loaded(tmp_path), shards=4)))


def test_model_that_is_not_its_checkpoint_is_refused_and_left(tmp_path):
    state = publish(wide(), tmp_path)
    model = loaded(tmp_path, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    before = logits(model)

    def refuses(words, **options):
        with pytest.raises(RuntimeError, match=words):
            sb.transformers.convert(model, **options)

    refuses("quantized already; leave quant out", quant="block")
    refuses(r"use shards in \[1, 2, 4\]", shards=8)
    model.model.norm.forward = model.model.norm.forward
    refuses("has a patched forward")
    del model.model.norm.forward
    other, scale = tmp_path / "other", DOWN + ".weight_scale_inv"
    for changed, words in [
        (state | {scale: state[scale] * 2}, f"{DOWN} is not the weight in"),
        (state | {"lm_head.weight_scale_inv": torch.ones(3, 1)}, "lm_head is quantized"),
        ({key: x for key, x in state.items() if key != scale}, f"for {DOWN} the checkpoint has"),
    ]:
        save_file(changed, other)
        other.replace(tmp_path / "model.safetensors")
        refuses(words)
    (tmp_path / "model.safetensors").unlink()
    refuses("is not its FP8 checkpoint")
    assert same(logits(model), before)


def test_checkpoint_that_cannot_be_found_again_does_not_run_in_bf16(tmp_path):
    wide().save_pretrained(tmp_path)
    (tmp_path / "fp8").mkdir()
    publish(wide(), tmp_path / "fp8")
    with pytest.raises(RuntimeError, match=r"not its FP8 checkpoint.*snapshot_download"):
        sb.transformers.convert(loaded(tmp_path, subfolder="fp8"), shards=4)


def test_plain_model_is_not_taken_for_the_checkpoint_that_has_replaced_its_files(tmp_path):
    wide().save_pretrained(tmp_path / "model")
    model = loaded(tmp_path / "model")
    (tmp_path / "model").rename(tmp_path / "old")
    (tmp_path / "model").mkdir()
    publish(wide(seed=1), tmp_path / "model")
    expected = logits(sb.transformers.convert(wide(), shards=4))
    assert same(logits(sb.transformers.convert(model, shards=4)), expected)


def test_checkpoint_whose_scales_transformers_ignores_is_refused():
    with pytest.raises(RuntimeError, match="rename that key to quantization_config"):
        sb.transformers.convert(wide(compression_config={"quant_method": "compressed-tensors"}))


def test_multimodal_model_is_saved_with_its_encoder_in_16_bits(tmp_path, monkeypatch):
    model = quantized(wide("gemma3"))
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    again = loaded(tmp_path)
    saved, found = (x.model.vision_tower.state_dict() for x in (model, again))
    assert saved.keys() == found.keys()
    assert all(same(saved[name], found[name]) for name in saved)
    assert same(logits(sb.transformers.convert(again)), logits(model))


FLOATS = {"type": "float", "num_bits": 8}


def compressed(weights, x, **others):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": x}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}, **others}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "awq"}, "quant_method='awq'; expected FP8"),
        ({"quant_method": "mxfp4"}, r"Mxfp4Config\(dequantize=True\)"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"expected \[128, 128\]"),
        (compressed({"type": "int", "num_bits": 4}, None), "'int'.*expected 8-bit floats"),
        (
            compressed(
                FLOATS | {"strategy": "tensor"}, FLOATS | {"strategy": "tensor", "dynamic": True}
            ),
            "depends on the batch; the same weights run with .*'token'",
        ),
        (compressed(FLOATS | {"strategy": "channel"}, None), "has no kernel; .* with .*'token'"),
        (compressed(None, None, kv_cache_scheme=FLOATS), "kv_cache_scheme.*set to null"),
    ],
)
def test_format_that_cannot_keep_the_laws_is_refused(settings, words):
    with pytest.raises(RuntimeError, match=words):
        published_plan("convert", settings)
