"""A checkpoint in gpt-oss's published format."""

import json

import torch
from model_support import stock
from safetensors.torch import save_file


def publish_mxfp4(folder):
    model, generator = stock("gpt_oss"), torch.Generator().manual_seed(0)
    state = dict(model.state_dict())
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = state.pop(name).shape
        shape, options = (
            (experts, outputs, inputs // 32),
            {"generator": generator, "dtype": torch.uint8},
        )
        state[name + "_blocks"] = torch.randint(256, (*shape, 16), **options)
        state[name + "_scales"] = torch.randint(120, 124, shape, **options)
    skipped = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    described = json.loads(model.config.to_json_string()) | {
        "architectures": ["GptOssForCausalLM"],
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": skipped},
    }
    (folder / "config.json").write_text(json.dumps(described))
    save_file(state, folder / "model.safetensors", {"format": "pt"})
