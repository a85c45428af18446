"""Models whose widths suit FP8, and checkpoints of them in transformers' format."""

import json
import types

import torch
import transformers
from model_support import ROWS, stock
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

import samebits as sb
from samebits.models import _families
from samebits.models._layout import Layout
from samebits.models._paged import PagedKeys
from samebits.models._served import ServedModel

ROW = ROWS[1]
# Each of four shards is one block wide. Two ranks cut the one block of k_proj and of v_proj.
WIDTHS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "hidden_size": 128,
    "intermediate_size": 512,
}


def launch(body, world_size, device):
    return sb.launch(body, world_size, device=device, timeout=100.0)


def wide(family="llama", seed=0, **changes):
    return stock(family, seed, **WIDTHS | changes)


def quantized(model, quant="block", group=None, *, frozen=True, shards=4, **options):
    model.requires_grad_(not frozen)
    return sb.transformers.convert(model, group, shards=shards, quant=quant, **options)


def served_logits(g, model, plan, weights):
    """Of ROW, in prefill and then in decode."""
    layout = Layout(g if g.world_size > 1 else None, 4, g.device, model.dtype)
    family = _families.FAMILIES[model.config.model_type]
    stage = ServedModel(family, model.config, layout, range(model.config.num_hidden_layers), plan)
    written = {key for name, whole in weights.items() for key in stage.load(name, whole)}
    assert written == set(dict(stage.named_parameters(remove_duplicate=False))) | {
        name for name, _ in stage.named_buffers()
    }
    pages, logits = {}, []
    for index, layer in stage.model.layers.items():
        shape = 2, 1, 16, layer.self_attn.cached_heads, layer.self_attn.head_dim
        pages[int(index)] = torch.zeros(shape, dtype=model.dtype, device=g.device).unbind()
    for positions in torch.arange(len(ROW), device=g.device)[None].split([7, 1, 1], 1):
        offsets = torch.tensor([0, positions.shape[1]], device=g.device)
        keys = PagedKeys(pages, positions, offsets, positions[:, -1] + 1, offsets[None, :1])
        wanted = positions[0] if positions.shape[1] > 1 else None
        x = stage.run(stage.embed(ROW.to(g.device)[positions]), positions, keys, wanted)
        logits.append(stage.lm_head.logits(x[0]))
    return torch.cat(logits)


def publish(model, folder, scale_dtype=None, **settings):
    """transformers quantizes a whole model only on a GPU, so this calls its step for each weight.
    Returns the tensors."""
    config = transformers.FineGrainedFP8Config(**settings)
    step = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    skipped, state = settings.get("modules_to_not_convert", ()), {}
    for index, (name, tensor) in enumerate(model.state_dict().items()):
        layer = name.removesuffix(".weight")
        if not name.endswith("_proj.weight") or layer in skipped:
            state[name] = tensor.clone()
            continue
        state |= step.convert({name: [tensor]})
        scale = state[name + "_scale_inv"]
        scale = scale if config.weight_block_size else scale.view(())
        state[name + "_scale_inv"] = scale.to(scale_dtype or scale.dtype)
        if config.activation_scheme == "static":
            state[layer + ".activation_scale"] = torch.tensor(0.05 + index / 1000)
    described = json.loads(model.config.to_json_string())
    described |= {"architectures": [type(model).__name__], "quantization_config": config.to_dict()}
    (folder / "config.json").write_text(json.dumps(described))
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    return state


def loaded(folder, device="cpu", **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map=device, **options)
