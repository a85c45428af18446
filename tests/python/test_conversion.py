"""What `convert` keeps, and what it refuses."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from attention_support import error
from model_support import FAMILIES, ROWS, converted, expected, on_ranks, stock
from support import same
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import samebits as sb


@pytest.mark.parametrize("family", FAMILIES)
def test_conversion_keeps_the_model_and_its_parameters(family, tmp_path):
    model = stock(family)
    before, names = dict(model.named_parameters()), list(model.state_dict())
    assert sb.transformers.convert(model, shards=4) is model
    assert list(model.state_dict()) == names
    assert all(parameter is before[name] for name, parameter in model.named_parameters())
    assert not any(module.training for module in model.modules())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for twin in (
        copy.deepcopy(model).float().to(model.dtype),
        sb.transformers.convert(loaded, shards=4),
    ):
        assert same(twin(ROWS[1][None]).logits[0].detach(), expected(family)[1])


def test_conversion_leaves_a_model_with_the_same_config_alone():
    model = stock("llama")
    twin = type(model)(model.config).eval()
    ids, mask = ROWS[1][None], torch.arange(9)[None] > 2
    before = twin(ids, mask).logits
    sb.transformers.convert(model)
    assert torch.equal(twin(ids, mask).logits, before)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_whole_state_loads_in_place_and_so_does_a_ranks_own(family, tmp_path):
    state = stock(family).state_dict()
    expected(family)

    def body(g, model):
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        model.load_state_dict(state)
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
        assert same(model(ROWS[1][None]).logits[0], expected(family)[1])
        with pytest.raises(RuntimeError, match="only its part"):
            model.save_pretrained(tmp_path)

    on_ranks(stock(family, seed=1), 4, "cpu", body)


@torch.no_grad()
def test_model_on_the_meta_device_converts_and_then_loads():
    state, empty = stock("llama").state_dict(), stock("llama").to("meta")
    expected("llama")

    def body(g, model):
        model.load_state_dict(state, assign=True)
        assert same(model(ROWS[1][None]).logits[0], expected("llama")[1])

    on_ranks(empty, 2, "cpu", body)


@torch.no_grad()
def test_hidden_states_embeddings_and_the_base_model_work_as_before():
    model, ids = converted("qwen3"), ROWS[1][None]
    ours, theirs = (m(ids, output_hidden_states=True) for m in (model, stock("qwen3")))
    assert len(ours.hidden_states) == len(theirs.hidden_states) == 3
    assert max(map(error, ours.hidden_states, theirs.hidden_states)) < 1e-2
    assert same(model(inputs_embeds=ours.hidden_states[0]).logits, ours.logits)
    base = sb.transformers.convert(stock("qwen3").model, shards=4)
    assert same(base(ids, torch.ones_like(ids)).last_hidden_state, ours.hidden_states[-1])


def test_fp32_model_runs_only_under_autocast():
    model = converted("llama").float()
    with pytest.raises(RuntimeError, match="q is fp32; expected bf16 or fp16"):
        model(ROWS[1][None])
    with torch.autocast("cpu", torch.bfloat16):
        assert error(model(ROWS[1][None]).logits[0], expected("llama")[1]) < 5e-2


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LONG = {"short_factor": [1.5] * 64, "long_factor": [2.0] * 64, **YARN, "rope_type": "longrope"}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 2.5},
        FAMILIES["llama"]["rope_parameters"],
        LONG,
        YARN,
        YARN | {"truncate": False, "beta_fast": 8.0, "mscale": 2.0, "mscale_all_dim": 0.5},
        YARN | {"attention_factor": 1.5},
    ],
    ids=str,
)
def test_frequencies_are_those_of_transformers(rope):
    model = stock("llama", rope_parameters={"rope_theta": 1e4} | rope)
    theirs = copy.deepcopy(model.model.rotary_emb)
    ours = sb.transformers.convert(model).model.rotary_emb
    torch.testing.assert_close(ours.frequencies, theirs.inv_freq, rtol=2e-6, atol=0)
    assert ours.factor == pytest.approx(theirs.attention_scaling, rel=1e-12)


@pytest.mark.parametrize(
    ("family", "changes", "shards", "words"),
    [
        ("gpt_neox", {}, 1, "architecture is GPTNeoXForCausalLM; expected .*Llama, "),
        ("llama", {"layer_types": ["chunked_attention"] * 2}, 1, "has 'chunked_attention'"),
        ("mistral", {"sliding_window": 0}, 1, "sliding_window=0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, 1, "use_bidirectional_attention"),
        ("gemma3", {"final_logit_softcapping": 30.0}, 1, "softcapping=30.0 in a multimodal"),
        ("nemotron", {"hidden_act": "silu"}, 1, r"activation is 'silu'; expected .*\['relu2'\]"),
        ("nemotron", {"partial_rotary_factor": 0.49}, 1, "turns 23 of a head's 48"),
        ("llama", {"partial_rotary_factor": 0.5}, 1, "partial_rotary_factor=0.5; expected 1"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, 1, "'dynamic' fol"),
        ("llama", {"rope_parameters": LONG, "samebits_longrope": "both"}, 1, "longrope='both'"),
        ("llama", {}, 3, r"shards=3 does not divide both the 4 heads .* \[1, 2, 4\]"),
        ("llama", {"intermediate_size": 190}, 4, "intermediate_size=190"),
        ("llama", {}, 0, "shards=0"),
        ("llama", {"head_dim": 24}, 1, "head size is 24"),
        ("llama", {"hidden_act": "gelu"}, 1, "activation is 'gelu'"),
    ],
)
def test_refusal_names_the_cause_and_changes_nothing(family, changes, shards, words):
    model = stock(family, **changes)
    before = repr(model)
    with pytest.raises(RuntimeError, match=f"convert: .*{words}"):
        sb.transformers.convert(model, shards=shards)
    assert repr(model) == before


def test_other_refusals():
    model = converted("llama", attention_dropout=0.1)
    patched, adapted = stock("llama"), stock("llama")
    patched.model.layers[1].forward = patched.model.layers[1].forward
    adapted.lm_head = torch.nn.Sequential(adapted.lm_head)
    for words, call in [
        ("model.layers.1 has a patched forward", lambda: sb.transformers.convert(patched)),
        ("lm_head is a Sequential", lambda: sb.transformers.convert(adapted)),
        ("converted already", lambda: sb.transformers.convert(model)),
        ("architecture is Linear", lambda: sb.transformers.convert(torch.nn.Linear(2, 2))),
        ("give shards", lambda: on_ranks(stock("llama"), 2, "cpu", None, shards=None)),
        ("shards=2 .*4 ranks", lambda: on_ranks(stock("llama"), 4, "cpu", None, shards=2)),
        ("output_attentions", lambda: model(ROWS[1][None], output_attentions=True)),
        (r"mask has shape \[1, 3\]", lambda: model(ROWS[1][None], torch.ones(1, 3))),
        ("cannot express", lambda: model(ROWS[1][None], torch.eye(9).bool()[None, None])),
        ("attention_dropout=0.1", lambda: model.train()(ROWS[1][None])),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()


def test_frequencies_that_are_not_the_configs_are_refused_but_rounded_ones_are_not():
    model = stock("qwen2")
    model.config.rope_parameters["rope_theta"] = 50.0
    with pytest.raises(RuntimeError, match="rotary_emb has other frequencies than the config"):
        sb.transformers.convert(model)
    for dtype in torch.bfloat16, torch.float16:
        sb.transformers.convert(stock("qwen3").to(dtype).float())


def test_attention_or_rope_that_a_user_has_replaced_is_refused(monkeypatch):
    model = stock("llama")
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "mine", lambda *_: None)
    model.config._attn_implementation = "mine"
    with pytest.raises(RuntimeError, match="attn_implementation='mine' is code of test_conv"):
        sb.transformers.convert(model)
    monkeypatch.setattr(sys.modules[type(model).__module__], "apply_rotary_pos_emb", lambda: None)
    with pytest.raises(RuntimeError, match="apply_rotary_pos_emb is code of test_conv"):
        sb.transformers.convert(stock("llama"))


def test_older_transformers_is_refused(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(RuntimeError, match=r"transformers is 4\.57\.1; it needs 5\.17"):
        converted("llama")


def test_importing_samebits_needs_no_transformers():
    code = "import sys, samebits; samebits.transformers; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=100)
