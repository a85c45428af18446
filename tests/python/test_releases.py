"""What a program could call, or had stored, with a release still works."""

import json

import pytest
import torch
from model_support import stock
from public_interface import interface
from support import COMMAND, ROOT, same

import samebits as sb

DATA = ROOT / "tests" / "data"


def still_takes(new, old):
    """Parameters may be added at the end or by keyword, if they have defaults."""
    if new is None or old is None:
        return new == old
    by_name = {name: (kind, default) for name, kind, default in new}
    positional = [name for name, kind, _ in old if "POSITIONAL" in kind]
    added = [p for p in new if p[0] not in {name for name, _, _ in old}]
    return (
        [name for name, _, _ in new[: len(positional)]] == positional
        and all(by_name.get(name, (None,))[0] == kind for name, kind, _ in old)
        and all(default in (None, by_name[name][1]) for name, _, default in old)
        and all(default is not None or "VAR" in kind for _, kind, default in added)
    )


def test_comparison_of_signatures_notices_each_kind_of_break():
    x, y = ["x", "POSITIONAL_OR_KEYWORD", None], ["y", "POSITIONAL_OR_KEYWORD", "1"]
    assert still_takes([x, y, ["z", "KEYWORD_ONLY", "0"]], [x, y])
    for new in [x], [y, x], [x, [*y[:2], "2"]], [x, y, ["z", "KEYWORD_ONLY", None]], None:
        assert not still_takes(new, [x, y])


@pytest.mark.parametrize("version", ["0.1.0"])
def test_names_and_signatures_of_a_release_are_kept(version):
    old, new = json.loads((DATA / f"interface-{version}.json").read_text()), interface(COMMAND)
    assert set(old["python"]) - set(new["python"]) == set()
    assert [n for n, was in old["python"].items() if not still_takes(new["python"][n], was)] == []
    assert set(old["cpp"]) - set(new["cpp"]) == set()
    assert set(old["flags"]) - set(new["flags"]) == set()


@torch.no_grad()
def test_objects_that_0_1_pickled_whole_give_the_results_that_they_gave():
    old = torch.load(DATA / "objects-0.1.0.pt", weights_only=False)
    x = old["x"]
    for name in "linear", "quantized_linear", "norm":
        assert same(old[name](x), old[f"{name}(x)"])
    assert same(old["quantized"].dequantize(), sb.quantize(x, "token").dequantize())

    # A converted model's pickle has transformers' classes too, which that may change.
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = stock("qwen3", num_attention_heads=2, dtype=torch.bfloat16, **sizes)
    base = sb.transformers.convert(model, shards=2).model
    base.layers[0].self_attn, base.layers[0].mlp = old["self_attn"], old["mlp"]
    base.layers[0].input_layernorm = base.layers[0].post_attention_layernorm = old["norm"]
    base.norm, base.rotary_emb = old["norm"], old["rotary_emb"]
    assert same(base(inputs_embeds=x[None]).last_hidden_state, old["model(x)"])


def test_lora_on_a_layer_that_0_1_pickled_is_merged():
    import peft

    mlp = torch.load(DATA / "objects-0.1.0.pt", weights_only=False)["mlp"]
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up_proj"]), mlp)
    assert same(mlp.up_proj.merged_weight(), mlp.up_proj.base_layer.weight)
