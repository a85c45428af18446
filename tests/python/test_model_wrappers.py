"""What users put on a model, before `convert` and after: hooks, wrappers, FSDP and checkpoints."""

import copy
import json
import warnings

import pytest
import torch
import transformers
from attention_support import error
from model_support import ROWS, batch_of, converted, expected, on_ranks, stock
from ranks import arrange, arrangements
from safetensors.torch import load_file
from support import same
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import DynamicCache, StaticCache

import samebits as sb

IDS = ROWS[1][None]
convert = sb.transformers.convert


def shapes_in(value):
    if isinstance(value, tuple):
        return [shapes_in(item) for item in value]
    return getattr(value, "shape", None)


@pytest.mark.parametrize("when", ["before", "after"])
@torch.no_grad()
def test_every_modules_hooks_see_what_they_saw_and_change_no_bit(when):
    def watch(model):
        calls = {}
        for name, module in model.named_modules():
            if name.startswith(("model.layers.", "model.norm", "lm_head")):
                module.note = name
                module.register_forward_hook(
                    lambda own, given, result: calls.update({own.note: (given, result)})
                )
        return calls

    theirs, ours = stock("qwen3"), stock("qwen3")
    wanted = watch(theirs)
    if when == "before":
        calls = watch(ours)
        convert(ours, shards=4)
    else:
        calls = watch(convert(ours, shards=4))
    theirs(IDS)
    assert same(ours(IDS).logits[0], expected("qwen3")[1])
    assert calls.keys() == wanted.keys()
    for name, (given, result) in calls.items():
        assert shapes_in((given, result)) == shapes_in(wanted[name]), name
        first = (x[0] if isinstance(x, tuple) else x for x in (result, wanted[name][1]))
        assert error(*first) < 1e-2, name


@pytest.mark.parametrize("world", [1, 2])
@torch.no_grad()
def test_hook_that_changes_a_result_is_kept(world):
    hooked, zeroed = stock("qwen2"), stock("qwen2")
    hooked.model.layers[0].mlp.register_forward_hook(lambda _, given, result: result * 0)
    zeroed.model.layers[0].mlp.down_proj.weight.zero_()
    wanted = convert(zeroed, shards=4)(IDS).logits
    assert not same(wanted[0], expected("qwen2")[1])
    assert all(same(x, wanted) for x in on_ranks(hooked, world, "cpu", lambda _, m: m(IDS).logits))


def hook(module):
    module.register_forward_hook(lambda *_: None)


def patch(module):
    module.forward = module.forward


def subclass(module):
    module.__class__ = type("Mine", (type(module),), {})


def first(model):
    return model.model.layers[0]


@pytest.mark.parametrize(
    ("change", "world", "words"),
    [
        (lambda m: subclass(first(m)), 1, "model.layers.0 is a Mine"),
        (lambda m: subclass(first(m).input_layernorm), 1, "input_layernorm is a Mine"),
        (lambda m: setattr(first(m).mlp, "act_fn", torch.nn.GELU()), 1, "act_fn is a GELU"),
        (lambda m: setattr(first(m), "mlp", torch.nn.Sequential(first(m).mlp)), 1, "mlp is a Seq"),
        (lambda m: patch(m.model.norm), 1, "model.norm has a patched forward"),
        (lambda m: patch(m.lm_head), 1, "lm_head has a patched forward"),
        (lambda m: hook(m.model.rotary_emb), 1, "rotary_emb has a hook"),
        (lambda m: m.model.rotary_emb.inv_freq.mul_(0.5), 1, "rotary_emb has other frequencies"),
        (lambda m: setattr(first(m).self_attn, "is_causal", False), 1, "self_attn has is_causal"),
        (lambda m: hook(first(m).mlp.up_proj), 2, "up_proj has a hook, which would see only"),
        (
            lambda m: first(m).mlp.up_proj.weight.register_hook(print),
            2,
            "up_proj.weight has a hook",
        ),
        (
            lambda m: setattr(first(m).mlp.up_proj, "weight", first(m).mlp.gate_proj.weight),
            2,
            "tied",
        ),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(change, world, words):
    def body(g):
        change(model := stock("llama"))
        before = repr(model), model.config.to_dict()
        with pytest.raises(RuntimeError, match=f"convert: .*{words}"):
            convert(model, g, shards=2)
        assert (repr(model), model.config.to_dict()) == before

    sb.launch(body, world)


def test_forward_that_was_patched_on_the_class_is_refused(monkeypatch):
    model = stock("llama")
    monkeypatch.setattr(type(first(model).mlp), "forward", lambda self, x: x)
    with pytest.raises(RuntimeError, match=f"mlp has the forward of {__name__}"):
        convert(model)


@torch.no_grad()
def test_scaling_of_attention_is_kept():
    scaled, doubled = stock("qwen2"), stock("qwen2")
    first(scaled).self_attn.scaling *= 2
    for parameter in first(doubled).self_attn.q_proj.parameters():
        parameter *= 2
    assert same(convert(scaled)(IDS).logits, convert(doubled)(IDS).logits)


def wrap(model, kind, part):
    for i, layer in enumerate(model.model.layers):
        if part == "layer":
            model.model.layers[i] = checkpoint_wrapper(layer, kind)
        else:
            setattr(layer, part, checkpoint_wrapper(getattr(layer, part), kind))
    return model


def gradients(model, form):
    ids, arguments = ROWS[2][None, :20].to(model.device), {}
    if form == "padded":
        ids, arguments["attention_mask"] = batch_of(ROWS[1:], "left", model.device)
    if form in ("dynamic", "static"):
        cache = DynamicCache() if form == "dynamic" else StaticCache(model.config, 64)
        with torch.no_grad():
            model(IDS.to(model.device), None, None, cache)
        model(ids, None, None, cache, labels=ids).loss.backward()
        assert cache.get_seq_length() == 29
    else:
        model(ids, labels=ids, **arguments).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.filterwarnings("ignore:.*REENTRANT", "ignore:None of the inputs")
@pytest.mark.parametrize("kind", CheckpointImpl)
@pytest.mark.parametrize(
    ("form", "part", "when"),
    [
        ("plain", "layer", "after"),
        ("plain", "layer", "before"),
        ("padded", "self_attn", "before"),
        ("plain", "mlp", "before"),
        ("dynamic", "layer", "after"),
        ("static", "layer", "after"),
    ],
)
def test_checkpoint_wrapper_gives_the_unwrapped_gradients(device, kind, form, part, when):
    model = stock("llama").to(device)
    if when == "before":
        convert(wrap(model, kind, part), shards=4)
    else:
        wrap(convert(model, shards=4), kind, part)
    runs = []
    inner = first(model).mlp.up_proj if part == "mlp" else first(model).self_attn.q_proj
    inner.register_forward_hook(lambda *_: runs.append(torch._C._current_graph_task_id() != -1))
    found = gradients(model, form)
    assert runs[-1]  # it did run again, in the backward
    assert all(map(same, found, gradients(converted("llama", device), form)))


@pytest.mark.filterwarnings("ignore:.*REENTRANT")
def test_gradient_that_reentrant_checkpointing_has_cut_off_is_refused():
    model, cache = wrap(converted("llama"), CheckpointImpl.REENTRANT, "layer"), DynamicCache()
    model(IDS, None, None, cache)
    loss = model(IDS, None, None, cache, labels=IDS).loss
    with pytest.raises(RuntimeError, match="no gradient for the keys"):
        loss.backward()


def sharded_in_mixed_precision(g):
    model = convert(stock("llama").float(), shards=4).to(g.device)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    mesh = init_device_mesh(g.device.type, (g.world_size,))
    for module in *model.model.layers, model:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    result = model(IDS.to(g.device), labels=IDS.to(g.device))
    result.loss.backward()
    assert all(
        p.grad.dtype == torch.float32 and p.grad.to_local().any() for p in model.parameters()
    )
    return same(result.logits[0].detach(), expected("llama")[1])


@pytest.mark.parametrize("name", arrangements("gloo", "nccl"))
def test_fsdp_in_mixed_precision_has_the_bits_of_the_bf16_model(name):
    with arrange(name, 2) as ranks:
        assert ranks.run(sharded_in_mixed_precision) == [True] * 2


def built_on_meta(model):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(model.config)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("empty", [built_on_meta, lambda model: model.to("meta")])
@pytest.mark.parametrize("source", ["state", "file", "to_empty"])
@torch.no_grad()
def test_tied_model_on_the_meta_device_is_tied_once_it_is_loaded(world, empty, source, tmp_path):
    state = stock("qwen2").state_dict()
    if source == "file":
        stock("qwen2").save_pretrained(tmp_path)
        state = load_file(tmp_path / "model.safetensors")
        assert "lm_head.weight" not in state
    expected("qwen2")

    def body(g, model):
        with pytest.raises(RuntimeError, match="meta"):
            model.lm_head(torch.ones(1, 256, dtype=torch.bfloat16))
        if source == "to_empty":
            model.to_empty(device="cpu")
        model.load_state_dict(state, assign=source != "to_empty")
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert same(model(IDS).logits[0], expected("qwen2")[1])

    on_ranks(empty(stock("qwen2")), world, "cpu", body)


def test_weights_that_differ_are_not_tied():
    model, state = convert(built_on_meta(stock("qwen2"))), stock("qwen2").state_dict()
    state["lm_head.weight"] = -state["lm_head.weight"]
    model.load_state_dict(state, assign=True)
    assert torch.equal(model.lm_head.weight, -model.model.embed_tokens.weight)


@torch.no_grad()
def test_shards_are_saved_and_are_then_the_default(tmp_path):
    converted("llama").save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["samebits_shards"] == 4
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected("llama")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "convert")
        twins = [convert(copy.deepcopy(loaded), shards=shards) for shards in (None, 4)]
        logits = on_ranks(loaded, 2, "cpu", lambda _, model: model(IDS).logits, shards=None)
    assert all(same(x[0], expected("llama")[1]) for x in [*logits, *(m(IDS).logits for m in twins)])
    with pytest.warns(UserWarning, match="saved with shards=4, so with shards=2"):
        assert convert(loaded, shards=2).config.samebits_shards == 2


def test_shards_do_not_reach_a_model_that_shares_the_config():
    model = stock("llama")
    twin = type(model)(model.config)
    convert(model, shards=4)
    assert first(convert(twin)).mlp.down_proj.shards == 1
    assert model.config is model.model.config
    assert model.config.samebits_shards == 4


@torch.no_grad()
def test_window_that_no_layer_uses_is_no_obstacle():
    unused = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}
    model = converted("qwen2", **unused)
    assert (model.config.sliding_window, set(model.config.layer_types)) == (4, {"full_attention"})
    assert same(model(IDS).logits[0], expected("qwen2")[1])
    for cache in "dynamic", "static":
        texts = (
            m.generate(IDS, max_new_tokens=3, cache_implementation=cache)
            for m in (model, converted("qwen2"))
        )
        assert torch.equal(*texts)


@pytest.mark.parametrize("wrapper", [torch.compile, checkpoint_wrapper])
def test_model_that_is_wrapped_whole_has_all_of_its_heads_converted(wrapper):
    model = stock("llama")
    model.value = torch.nn.Sequential(torch.nn.Linear(128, 8), torch.nn.Linear(8, 1))
    convert(wrapper(model), shards=4)
    assert {type(head) for head in (model.lm_head, *model.value)} == {sb.nn.Linear}


def test_mask_that_a_hook_gives_a_layer_is_refused():
    model, mask = converted("llama"), torch.ones(1, 1, 9, 9, dtype=torch.bool)
    first(model).register_forward_pre_hook(
        lambda _, given, named: (given, named | {"attention_mask": mask}), with_kwargs=True
    )
    with pytest.raises(RuntimeError, match="its own attention_mask"):
        model(IDS)


def test_layer_that_runs_twice_is_not_taken_for_a_checkpoint():
    model = converted("llama")
    model.model.layers[1] = first(model)
    assert same(model(IDS).logits.detach(), torch.no_grad()(model)(IDS).logits)


def test_tie_follows_what_the_user_has_done():
    model, state = built_on_meta(stock("qwen2")), stock("qwen2").state_dict()
    model.load_state_dict(state, assign=True)
    assert convert(model).lm_head.weight is model.model.embed_tokens.weight
    model.lm_head.weight = torch.nn.Parameter(2 * state.pop("lm_head.weight"))
    with pytest.raises(RuntimeError, match=r"Missing key.*lm_head"):
        model.load_state_dict(state)
