"""What is particular to the families that have experts."""

import copy
import io

import peft
import pytest
import torch
import transformers
from expert_support import publish_mxfp4
from model_support import ROWS, SPARSE, batch_of, choices_of, converted, expected, on_ranks, stock
from safetensors.torch import load_file
from support import same, values

import samebits as sb
from samebits.models import _families
from samebits.models._layout import Layout
from samebits.models._served import ServedModel

ROW = ROWS[2][None]
every_family = pytest.mark.parametrize("family", SPARSE)


@every_family
@torch.no_grad()
def test_experts_are_the_same_alone_batched_and_decoded_and_ties_go_to_the_lower(device, family):
    with choices_of(model := converted(family)) as wanted:
        model(ROW)
    half = model.model.layers[1].mlp.experts.num_experts // 2
    for experts in wanted:  # two that tie, and then the lower of two more
        assert torch.equal(experts[:, 1], experts[:, 0] + half)
        assert (experts[:, 2] < half).all()

    def body(g, model):
        with choices_of(model) as batched:
            model(*batch_of(ROWS, "left", g.device))
        with choices_of(model) as decoded:
            cache = model(ROW[:, :-1].to(g.device)).past_key_values
            model(ROW[:, -1:].to(g.device), None, None, cache)
        for own, in_batch, last in zip(wanted, batched, decoded[len(wanted) :], strict=True):
            assert torch.equal(in_batch[-len(own) :].cpu(), own)
            assert torch.equal(last.cpu(), own[-1:])

    on_ranks(stock(family), 2, device, body)


@pytest.mark.parametrize("family", sorted(SPARSE.keys() - {"glm4_moe"}))  # which has no such loss
def test_router_logits_and_the_balancing_loss_are_returned(family):
    model = converted(family)
    ours, theirs = (m(ROW, labels=ROW, output_router_logits=True) for m in (model, stock(family)))
    assert same(ours.logits[0].detach(), expected(family)[2])
    assert [x.shape for x in ours.router_logits] == [x.shape for x in theirs.router_logits]
    assert ours.router_logits[0].dtype == torch.float32
    assert ours.aux_loss.item() == pytest.approx(theirs.aux_loss.item(), rel=0.03)
    ours.aux_loss.backward()
    block = model.model.layers[1].mlp
    assert (block.router if family == "gpt_oss" else block.gate).weight.grad.any()


@every_family
def test_masters_on_two_ranks_score_as_their_saved_and_pickled_sampler(family, tmp_path):
    model, generator = stock(family).float(), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.mul_(1 + torch.rand(parameter.shape, generator=generator) / 64)
    copies = [copy.deepcopy(model) for _ in range(3)]

    def step(g):
        own = sb.transformers.convert(copies.pop(), g, shards=4, compute_dtype=torch.bfloat16)
        logprobs = sb.transformers.token_logprobs(own, ROW)
        logprobs.sum().backward()
        norm = sb.clip_grad_norm_(own, 1.0).item()
        return logprobs.detach(), norm, sb.transformers.full_state_dict(own)

    logprobs, norm, state = sb.launch(step, 2, timeout=100.0)[0]
    assert norm == pytest.approx(step(None)[1], rel=5e-3)
    (sampler := converted(family, dtype=torch.bfloat16)).load_state_dict(state)
    sampler.save_pretrained(tmp_path)
    loaded = sb.transformers.convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    torch.save(loaded, pickled := io.BytesIO())
    loaded = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    assert same(sb.transformers.token_logprobs(loaded, ROW).detach(), logprobs)


def served(config, state, g):
    """Returns it, and the names that it has written."""
    layout = Layout(g, 4, "cpu", state["lm_head.weight"].dtype)
    model = ServedModel(_families.FAMILIES[config.model_type], config, layout, range(2))
    return model, {written for name, whole in state.items() for written in model.load(name, whole)}


def assert_serves(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    state = load_file(folder / "model.safetensors")

    def body(g, own):
        stage, written = served(model.config, dict(reversed(state.items())), g)
        wanted = own.state_dict()
        assert written == wanted.keys()
        for name, found in stage.state_dict().items():
            assert ".mlp." not in name or same(found, wanted[name].to(found.dtype)), name

    on_ranks(model, 2, "cpu", body)


@every_family
def test_served_model_loads_the_files_that_transformers_saves(family, tmp_path):
    stock(family).save_pretrained(tmp_path)
    assert_serves(tmp_path)


def test_mxfp4_weights_are_widened_as_transformers_does_it(tmp_path):
    publish_mxfp4(tmp_path)
    assert_serves(tmp_path)


def test_checkpoint_that_lacks_an_expert_is_not_complete_and_a_drafter_is_skipped(tmp_path):
    (model := stock("glm4_moe")).save_pretrained(tmp_path)
    state, experts = load_file(tmp_path / "model.safetensors"), "model.layers.1.mlp.experts."
    piece = state.pop(experts + "7.up_proj.weight")
    stage, written = served(model.config, state | {"model.layers.2.eh_proj.weight": piece}, None)
    assert stage.state_dict().keys() - written == {experts + "gate_up_proj"}
    for name, tensor, words in [
        ("7.up_proj.weight", piece.T, r"expected \[32, 128\]"),
        ("7.up_proj.weight", piece.to(torch.float8_e4m3fn), "not quantized"),
        ("12.up_proj.weight", piece, "has no weight"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            stage.load(experts + name, tensor)


def test_selection_bias_stays_in_fp32_and_reaches_the_sampler():
    from samebits.integrations.transformers._gather import sampler_weights

    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    found = dict(sampler_weights(converted("glm4_moe").bfloat16()))[name]
    assert same(found, stock("glm4_moe").state_dict()[name])


def test_empty_model_on_two_ranks_is_initialized_with_different_experts():
    def body(g, model):
        model.to_empty(device="cpu")
        for parameter in model.parameters():
            parameter.data.fill_(torch.nan)
        for module in model.modules():
            model._init_weights(module)
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        return model.model.layers[0].mlp.experts.down_proj

    assert not same(*on_ranks(stock("gpt_oss"), 2, "cpu", body))


@torch.no_grad()
def test_hook_on_the_activation_runs_and_changes_no_bit():
    model, widths = converted("qwen3_moe"), []
    activation = model.model.layers[0].mlp.experts.act_fn
    activation.register_forward_hook(lambda _, __, y: widths.append(y.shape[-1]))
    assert same(model(ROW).logits[0], expected("qwen3_moe")[2])
    assert widths == [40]


def test_lora_is_merged_on_attention_and_refused_on_experts():
    def adapted(model, **targets):
        return peft.get_peft_model(model, peft.LoraConfig(**targets))

    model = adapted(converted("qwen3_moe"), target_modules=["q_proj", "o_proj"])
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data = values(parameter.shape, torch.float32) / 16
    (sampler := converted("qwen3_moe")).load_state_dict(
        sb.transformers.full_state_dict(model, merged=True)
    )
    assert same(model(ROW).logits.detach(), sampler(ROW).logits.detach())
    for targets in (
        {"target_modules": "all-linear"},
        {"target_modules": [], "target_parameters": ["down_proj"]},
    ):
        with pytest.raises(RuntimeError, match="adapt attention's projections only"):
            adapted(converted("qwen3_moe"), **targets)
        with pytest.raises(RuntimeError, match="adapt attention's projections only"):
            sb.transformers.convert(adapted(stock("qwen3_moe"), **targets))


@pytest.mark.parametrize(
    ("family", "changes", "options", "words"),
    [
        ("qwen2_moe", {"num_experts": 6}, {}, r"the 6 experts; use one of \[1, 2\]"),
        ("qwen3_moe", {}, {"quant": "block"}, "only dense models run in FP8"),
        ("mixtral", {"hidden_act": "gelu"}, {}, "the experts' activation is 'gelu'"),
        ("glm4_moe", {"n_group": 2}, {}, "topk_group=1 of n_group=2"),
    ],
)
def test_what_cannot_keep_the_laws_is_refused(family, changes, options, words):
    with pytest.raises(RuntimeError, match=f"convert: .*{words}"):
        sb.transformers.convert(stock(family, **changes), shards=4, **options)


def test_what_has_been_rounded_or_changed_from_the_samplers_is_refused():
    with pytest.raises(RuntimeError, match=r"e_score_correction_bias is torch\.bfloat16"):
        sb.transformers.convert(stock("glm4_moe").bfloat16())(ROW)
    (model := stock("gpt_oss")).model.layers[1].mlp.experts.limit = 0.5
    with pytest.raises(RuntimeError, match=r"limit=0\.5, but by the config's swiglu_limit"):
        sb.transformers.convert(model)


def test_jitter_is_refused_in_training():
    with pytest.raises(RuntimeError, match=r"router_jitter_noise=0\.1 in training"):
        converted("mixtral", router_jitter_noise=0.1).train()(ROW)
