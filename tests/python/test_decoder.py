"""The decoder as an engine would use it: built from a description, with its own store of keys."""

import json
import types

import pytest
import torch
from model_support import FAMILIES, ROWS, converted, stock
from support import same

import samebits as sb
from samebits.models import _families
from samebits.models._decoder import Decoder
from samebits.models._layout import Layout


class PagedKeys:
    """One row's keys, in pages of 16 that are in reverse order."""

    def __init__(self, device):
        self.table = torch.arange(3, -1, -1, device=device)[None]
        self.pages, self.positions = {}, None

    def attend(self, layer, q, k, v, scale):
        pages = self.pages.setdefault(layer, k.new_zeros(2, 4, 16, *k.shape[2:]))
        pages[:, self.table[0, self.positions // 16], self.positions % 16] = torch.cat([k, v])
        options = {"block_table": self.table, "key_end": self.positions[-1:] + 1, "scale": scale}
        return sb.attention(q.transpose(1, 2), *pages, **options).transpose(1, 2)


def test_every_family_has_a_test_model():
    assert set(FAMILIES) == set(_families.FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_decoder_with_paged_keys_has_the_bits_of_the_converted_model(device, family):
    model, row = stock(family), ROWS[2][None]
    config = types.SimpleNamespace(**json.loads(model.config.to_json_string()))
    with torch.no_grad():
        expected = converted(family).model(row).last_hidden_state

    @torch.no_grad()
    def body(g):
        decoder = Decoder(_families.FAMILIES[family], config, Layout(g, 4, g.device, model.dtype))
        decoder.load_state_dict(model.model.state_dict())
        keys, states = PagedKeys(g.device), []
        for keys.positions in torch.arange(33, device=g.device).split([31, 1, 1]):
            states.append(decoder(row.to(g.device)[:, keys.positions], keys.positions[None], keys))
        return torch.cat(states, 1)

    assert all(same(got, expected) for got in sb.launch(body, 2, device=device, timeout=100.0))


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
