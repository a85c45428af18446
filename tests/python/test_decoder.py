"""The decoder as an engine would use it: built from a description, with its own store of keys."""

import copy
import json
import types

import pytest
import torch
from model_support import FAMILIES, ROWS, expected, stock
from support import same

import samebits as sb
from samebits.models import _families
from samebits.models._layout import Layout
from samebits.models._paged import PagedKeys
from samebits.models._pooled import PooledStates
from samebits.models._served import ServedModel


def served(family, group, layers=range(2), **changes):
    model = stock(family, **changes)
    config = types.SimpleNamespace(**json.loads(model.config.to_json_string()))
    layout = Layout(group if group.world_size > 1 else None, 4, group.device, model.dtype)
    stage = ServedModel(_families.FAMILIES[family], config, layout, layers)
    loaded = {name for name, whole in model.state_dict().items() if stage.load(name, whole)}
    assert loaded == set(stage.state_dict())
    return stage


def memory_of(stage, device):
    """Each layer's pages or pools. No state starts as zeros."""

    def empty(layer):
        mixer, place = layer.mixer, {"dtype": layer.input_layernorm.weight.dtype, "device": device}
        if hasattr(layer, "self_attn"):
            return torch.zeros(2, 4, 16, mixer.cached_heads, mixer.head_dim, **place).unbind()
        recent, states = (torch.ones(2, *shape, **place) for shape in mixer.own_spec.state_shapes)
        return recent, states.float()

    return {int(i): empty(layer) for i, layer in stage.model.layers.items()}


def store_of(memory, positions):
    table = torch.arange(3, -1, -1, device=positions.device)[None]
    slots = table[0, positions // 16] * 16 + positions % 16
    offsets = torch.tensor([0, positions.shape[1]], device=positions.device)
    keys = PagedKeys(memory, slots, offsets, positions[:, -1] + 1, table)
    states = PooledStates(memory, offsets, table[:, 2], positions[:, 0])
    return types.SimpleNamespace(attend=keys.attend, mix=states.mix)


def test_every_family_has_a_test_model():
    assert set(FAMILIES) == set(_families.FAMILIES)


@pytest.mark.parametrize(("world_size", "stages"), [(1, [range(2)]), (4, [range(1), range(1, 2)])])
@pytest.mark.parametrize("family", FAMILIES)
def test_served_model_has_the_bits_of_the_converted_one(device, family, world_size, stages):
    """In prefill and in decode, with its pages in reverse order."""

    def body(g):
        models = [served(family, g, layers) for layers in stages]
        memory = {i: of for model in models for i, of in memory_of(model, g.device).items()}
        twin, logits = copy.deepcopy(memory), []
        for positions in torch.arange(33, device=g.device)[None].split([31, 1, 1], 1):
            x = models[0].embed(ROWS[2].to(g.device)[positions])
            wanted = positions[:, -1] - positions[:, 0]
            for model in models:
                last = model.run(x, positions, store_of(twin, positions), wanted)
                x = model.run(x, positions, store_of(memory, positions))
            assert same(last[:, -1], x[:, -1])
            assert last[:, :-1].isnan().all()
            logits.append(models[-1].lm_head.logits(x[0]))
        return torch.cat(logits)

    results = sb.launch(body, world_size, device=device, timeout=100.0)
    assert all(same(got, expected(family)[2]) for got in results)


def test_divided_embeddings_keep_every_bit(device):
    whole = torch.tensor([0.0, -0.0, 1e-40, -3.0]).bfloat16().repeat(300, 32)
    whole[:, 5] = torch.arange(300) % 256

    def body(g):
        model = served("llama", g)
        model.load("model.embed_tokens.weight", whole)
        return model.embed(torch.arange(300, device=g.device))

    assert all(same(got, whole) for got in sb.launch(body, 4, device=device, timeout=100.0))


def test_weight_that_does_not_fit_is_refused():
    def body(g):
        model, name = served("llama", g), "model.layers.0.mlp.up_proj.weight"
        for arguments, words in [
            ((name, torch.ones(96, 128)), r"expected the whole tensor, \[192, 128\]"),
            ((name, torch.ones(192, 128).to(torch.float8_e4m3fn)), "and not quantized"),
            ((name + "_scale", torch.ones(1)), "the model has no weight"),
            (("lm_head.bias", torch.ones(300)), "the model has no weight"),
            (("model.layers.2.mlp.up_proj.weight", torch.ones(1)), "the model has no weight"),
        ]:
            with pytest.raises(RuntimeError, match=words):
                model.load(*arguments)

    sb.launch(body, 2)


@torch.no_grad()
def test_a_layer_keeps_its_own_rope_setting_when_layers_are_dropped():
    def shortened():
        model = stock("smollm3")
        del model.model.layers[0]
        model.model.layers[0].self_attn.layer_idx = 0
        model.config.num_hidden_layers = 1
        return model

    exact = shortened().float()(ROWS[1][None]).logits
    got = sb.transformers.convert(shortened())(ROWS[1][None]).logits
    assert (got - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("is_copy", [True, False])
def test_served_head_is_tied_only_if_every_rank_has_a_copy(is_copy):
    model = stock("qwen2")
    table = model.lm_head.weight.detach()
    head = table.clone()
    head[-1] += not is_copy  # a row of the last rank's

    def body(g):
        layout = Layout(g, 4, g.device, model.dtype)
        served = ServedModel(_families.FAMILIES["qwen2"], model.config, layout, range(2))
        served.untie_head()
        served.load("model.embed_tokens.weight", table)
        served.load("lm_head.weight", head)
        served.tie_head_if_copy()
        return served.lm_head.weight is served.model.embed_tokens.weight

    assert sb.launch(body, 2) == [is_copy] * 2
