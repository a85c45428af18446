"""Checkpoints that compressed-tensors quantizes and writes, in the steps of llm-compressor."""

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams


def _largest(weight, arguments):
    """The largest magnitude that each scale covers."""
    if arguments.strategy == "block":
        return F.max_pool2d(weight.abs().float()[None], 128, ceil_mode=True)[0]
    return (
        weight.abs().amax(1, keepdim=True)
        if arguments.strategy == "channel"
        else weight.abs().max()
    )


def _set_scale(scale, largest, arguments):
    scale.copy_(calculate_qparams(-largest, largest, arguments)[0].reshape(scale.shape))


@torch.no_grad()
def compress(model, folder, preset, tokens, ignore=()):
    """`preset` is the name of one of its schemes. Static scales are calibrated on `tokens`."""
    seen = {}

    def note(layer, inputs):
        seen[layer] = inputs[0].abs().max()

    linears = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    hooks = [layer.register_forward_pre_hook(note) for layer in linears]
    if preset == "FP8":
        model(tokens)
    for hook in hooks:
        hook.remove()
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head", *ignore])
    apply_quantization_config(model, config)
    for layer in linears:
        if scheme := getattr(layer, "quantization_scheme", None):
            _set_scale(layer.weight_scale, _largest(layer.weight, scheme.weights), scheme.weights)
            if hasattr(layer, "input_scale"):
                _set_scale(layer.input_scale, seen[layer], scheme.input_activations)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
