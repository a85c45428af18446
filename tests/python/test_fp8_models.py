"""Models that `convert` quantizes: the laws, the engine's decoder, and training."""

import copy
import functools
import io

import peft
import pytest
import torch
from fp8_model_support import ROW, launch, quantized, served_logits, wide
from model_support import DENSE, ROWS, batch_of
from support import same

import samebits as sb
from samebits.models._fp8 import _linear, _sums
from samebits.models._fp8._recipe import RECIPES, named_plan


@functools.cache
@torch.no_grad()
def expected(quant, family="llama"):
    """ROW's logits: alone, in one pass, on one rank and on the CPU."""
    return quantized(wide(family), quant)(ROW[None]).logits[0]


@pytest.mark.parametrize(
    ("quant", "of_x"),
    [
        ("block", "group"),
        ("token", "token"),
        ("tensor", "token"),
        ("group", "group"),
        ("mxfp8", "mxfp8"),
    ],
)
def test_projection_is_the_gemm_of_its_quantized_operands(quant, of_x):
    plain, x = wide().model.layers[0].mlp.down_proj, torch.randn(3, 512).bfloat16()
    layer = quantized(wide(), quant).model.layers[0].mlp.down_proj
    operands = sb.quantize(x, of_x), sb.quantize(plain.weight, quant)
    assert layer.weight.dtype == torch.float8_e4m3fn
    assert same(layer(x), sb.linear(*operands, plain.bias.detach(), shards=4))


@torch.no_grad()
def test_logits_are_the_same_in_a_batch_and_in_decode(device):
    model = quantized(wide()).to(device)
    ids, mask = batch_of([ROWS[2][:12], ROW], "left", device)
    assert same(model(ids, attention_mask=mask).logits[1, -len(ROW) :], expected("block"))
    cache = model(ids[1:, -len(ROW) : -1]).past_key_values
    assert same(model(ids[1:, -1:], past_key_values=cache).logits[0], expected("block")[-1:])


@pytest.mark.parametrize("frozen", [True, False], ids=["stored", "masters"])
@pytest.mark.parametrize(
    ("quant", "world_size"), [("block", 2), *((quant, 4) for quant in RECIPES)]
)
def test_logits_are_the_same_on_any_world(device, quant, world_size, frozen):
    def body(g):
        return quantized(wide(), quant, g, frozen=frozen)(ROW[None].to(g.device)).logits[0].detach()

    assert all(same(got, expected(quant)) for got in launch(body, world_size, device))


@pytest.mark.parametrize(
    ("family", "quant", "world_size"),
    [
        *((family, "block", 2) for family in DENSE),
        *(("llama", quant, ranks) for quant in RECIPES for ranks in (1, 4)),
    ],
)
def test_served_model_has_the_bits_of_the_converted_one(device, family, quant, world_size):
    model, plan = wide(family), named_plan("test", quant)
    results = launch(
        lambda g: served_logits(g, model, plan, model.state_dict()), world_size, device
    )
    assert all(same(got, expected(quant, family)) for got in results)


@pytest.mark.parametrize(
    ("fewest_ranks", "route"), [(4, "reduce_scatter_norm"), (2, "linear_reduce_scatter")]
)
@pytest.mark.parametrize("quant", ["block", "token"])
def test_scattered_norms_keep_the_bits(device, quant, fewest_ranks, route, monkeypatch):
    calls, method = [], getattr(sb.Group, route)
    monkeypatch.setattr(sb.Group, route, lambda *a, **k: calls.append(0) or method(*a, **k))
    monkeypatch.setattr(_sums, "FEWEST_SCATTERED", 2)
    monkeypatch.setattr(_sums, "FEWEST_OVERLAPPING", fewest_ranks)
    model, plan = wide(num_hidden_layers=3), named_plan("test", quant)
    results = launch(lambda g: served_logits(g, model, plan, model.state_dict()), 2, device)
    unfused = quantized(model, quant)(ROW[None]).logits[0]
    assert all(same(got, unfused) for got in results)
    assert len(calls) == 2 * 3


def test_served_layer_quantizes_only_attentions_result_in_a_kernel_of_its_own(monkeypatch):
    widths = []

    def quantize(x, quant):
        widths.append(x.shape[-1])
        return sb.quantize(x, quant)

    monkeypatch.setattr(_linear, "quantize", quantize)
    model = wide(intermediate_size=1024)
    launch(lambda g: served_logits(g, model, named_plan("", "block"), model.state_dict()), 1, "cpu")
    assert widths == 3 * [128, 512, 512]  # the first norm has no residual to add


def test_gradients_pass_straight_through_the_rounding(device):
    layer = quantized(wide(), frozen=False).to(device).model.layers[0].mlp.down_proj
    x = torch.randn(5, 512).bfloat16().to(device).requires_grad_()
    of_y = torch.randn(5, 128).bfloat16().to(device)
    rounded = [
        sb.quantize(x, "group").dequantize().requires_grad_(),
        sb.quantize(layer.weight, "block").dequantize().requires_grad_(),
        layer.bias,
    ]
    got = torch.autograd.grad(layer(x), (x, layer.weight, layer.bias), of_y)
    assert all(map(same, got, torch.autograd.grad(sb.linear(*rounded), rounded, of_y)))


@pytest.mark.parametrize("quant", ["block", "token"])
def test_ranks_get_their_parts_of_the_gradients(device, quant):
    def gradients(g):
        model, ids = quantized(wide(), quant, g, frozen=False), ROW[None].to(g.device)
        model(ids, labels=ids).loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.copy_(parameter.grad)
        return sb.transformers.full_state_dict(model)

    whole, divided = launch(gradients, 1, device)[0], launch(gradients, 4, device)[0]
    for name, gradient in whole.items():
        if not name.endswith("k_proj.bias"):  # which softmax all but cancels
            assert (divided[name] - gradient).float().norm() < 0.05 * gradient.float().norm(), name


@pytest.mark.parametrize("has_lora", [False, True], ids=["full", "lora"])
def test_trainer_has_the_samplers_bits_after_a_step(device, has_lora):
    trainer = quantized(wide().float(), frozen=False, compute_dtype=torch.bfloat16).to(device)
    if has_lora:
        trainer = peft.get_peft_model(trainer, peft.LoraConfig(target_modules="all-linear"))
    trainer.gradient_checkpointing_enable()
    ids = ROW[None].to(device)
    assert same(trainer.train()(ids).logits[0].detach(), expected("block"))
    sb.transformers.token_logprobs(trainer, ids).sum().backward()
    torch.optim.Adam(trainer.parameters(), lr=0.01).step()
    weights = sb.transformers.full_state_dict(trainer, merged=True)

    def sample(g):
        sampler = quantized(wide(seed=1), group=g)
        sampler.load_state_dict(weights)
        return sampler(ids).logits

    logits = trainer(ids).logits.detach()
    assert not same(logits[0], expected("block"))
    assert all(same(got, logits) for got in launch(sample, 2, device))


@pytest.mark.parametrize("quant", ["block", "tensor", "mxfp8"])
def test_state_is_gathered_and_loaded_on_any_world(device, quant):
    whole = quantized(wide(), quant).state_dict()

    def body(g):
        first, second = (quantized(wide(seed=1), quant, g) for _ in range(2))
        first.load_state_dict(whole)
        second.load_state_dict(first.state_dict())
        return [sb.transformers.full_state_dict(second, merged=merged) for merged in (False, True)]

    for state in launch(body, 4, device)[-1]:
        assert state.keys() == whole.keys()
        assert all(same(state[name], whole[name]) for name in whole)


@torch.no_grad()
@pytest.mark.parametrize("frozen", [True, False], ids=["stored", "masters"])
def test_model_is_copied_pickled_and_cast(frozen):
    file = io.BytesIO()
    torch.save(copy.deepcopy(quantized(wide(), frozen=frozen)), file)
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False).float().bfloat16()
    assert same(model(ROW[None]).logits[0], expected("block"))


def test_model_on_the_meta_device_is_quantized_as_it_is_loaded():
    model = quantized(wide().to("meta"))
    model.load_state_dict(wide().state_dict(), assign=True)
    assert same(model(ROW[None]).logits[0], expected("block"))


def test_compiled_trainer_has_the_same_bits(device):
    mlp = quantized(wide(), frozen=False).to(device).model.layers[0].mlp
    x = torch.randn(3, 128).bfloat16().to(device)

    def results(module):
        y = module(x)
        return [y.detach(), *torch.autograd.grad(y.sum(), list(mlp.parameters()))]

    compiled = torch.compile(mlp, fullgraph=True, backend="aot_eager")
    assert all(map(same, results(compiled), results(mlp)))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"quant": "fp8"}, r"quant='fp8'; expected one of \['block'"),
        ({"quant": "static"}, "Static scales come only from a checkpoint"),
        ({"shards": 8}, r"shards=8 cuts the 512 inputs .* use shards in \[1, 2, 4\], or .*'token'"),
    ],
)
def test_scheme_that_cannot_keep_the_laws_is_refused(options, words):
    model = wide()
    with pytest.raises(RuntimeError, match=words):
        quantized(model, **options)
    assert same(quantized(model)(ROW[None]).logits[0], expected("block"))


def test_lora_on_stored_weights_is_refused():
    with pytest.raises(RuntimeError, match="stored in FP8; adapt the bf16 model"):
        peft.get_peft_model(quantized(wide()), peft.LoraConfig(target_modules=["q_proj"]))
