"""peft's LoRA on a converted model."""

import copy

import peft
import pytest
import torch
from attention_support import error
from model_support import ROWS, converted, expected, stock
from support import same, values

import samebits as sb

IDS = ROWS[2][None]
convert, full_state_dict = sb.transformers.convert, sb.transformers.full_state_dict


def config(**options):
    return peft.LoraConfig(
        **{"target_modules": "all-linear", "r": 4, "task_type": "CAUSAL_LM"} | options
    )


@torch.no_grad()
def trained(model):
    """Gives the adapters seeded values."""
    adapters = sorted((name, p) for name, p in model.named_parameters() if "lora_" in name)
    for seed, (_, parameter) in enumerate(adapters):
        parameter.copy_(values(parameter.shape, torch.float32, seed=seed) / 8)
    return model


def adapted(model, order, group=None, lora=None, **options):
    if order == "before":
        return convert(peft.get_peft_model(model, lora or config()), group, shards=4, **options)
    return peft.get_peft_model(convert(model, group, shards=4, **options), lora or config())


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(("family", "world"), [("llama", 1), ("llama", 2), ("qwen2", 4)])
def test_trainer_has_the_bits_of_a_sampler_with_the_merged_weights(device, order, family, world):
    copies = [stock(family) for _ in range(world)]
    on_one_rank = trained(adapted(stock(family), "after"))
    sampler = converted(family, seed=1)
    sampler.load_state_dict(full_state_dict(on_one_rank, merged=True))
    wanted = sampler(IDS).logits[0]
    assert not same(wanted, expected(family)[2])

    @torch.no_grad()
    def body(g):
        model, ids = adapted(copies[g.rank], order, g), IDS.to(g.device)
        # Each rank has drawn its own A, and the model refuses to run unless they now agree.
        assert same(model(ids).logits[0], expected(family)[2])
        assert same(trained(model)(ids).logits[0], wanted)
        with model.disable_adapter():
            assert same(model(ids).logits[0], expected(family)[2])
        for merged, other in (True, sampler), (False, on_one_rank):
            state = full_state_dict(model, merged=merged)
            assert all(same(state[name], x) for name, x in other.state_dict().items())
        model.merge_adapter()
        assert same(model(ids).logits[0], wanted)
        model.unmerge_adapter()
        with model.disable_adapter():
            assert same(model(ids).logits[0], expected(family)[2])
        assert same(model.merge_and_unload()(ids).logits[0], wanted)

    sb.launch(body, world, device=device)


@pytest.mark.parametrize(("family", "world"), [("llama", 1), ("qwen2", 4)])
def test_adapters_gradients_are_close_to_float64_and_the_same_on_every_rank(family, world):
    def gradients(model):
        trained(model)(IDS, labels=IDS).loss.backward()
        return [p.grad for p in model.parameters() if p.requires_grad]

    copies = [stock(family) for _ in range(world)]
    first, *others = sb.launch(lambda g: gradients(adapted(copies[g.rank], "after", g)), world)
    assert all(all(map(same, first, other)) for other in others)
    theirs, wanted = (
        gradients(peft.get_peft_model(m, config())) for m in (stock(family), stock(family).double())
    )
    ours, theirs, wanted = (torch.cat([g.flatten() for g in x]) for x in (first, theirs, wanted))
    assert error(ours, wanted) < 1.5 * error(theirs, wanted)


@torch.no_grad()
def test_masters_a_saved_adapter_and_a_copy_have_the_same_bits(tmp_path):
    lora = config(target_modules=["q_proj", "down_proj"], modules_to_save=["lm_head"])
    model = trained(adapted(stock("llama"), "after", lora=lora))
    model.lm_head.modules_to_save["default"].weight.mul_(2)
    wanted = model(IDS).logits
    model.save_pretrained(tmp_path)
    masters = convert(stock("llama").float(), shards=4, compute_dtype=torch.bfloat16)
    sampler = converted("llama", seed=1)
    sampler.load_state_dict(full_state_dict(model, merged=True))
    for other in peft.PeftModel.from_pretrained(masters, tmp_path), copy.deepcopy(model), sampler:
        assert same(other(IDS).logits, wanted)


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    ("lora", "words"),
    [
        (config(use_dora=True), "is a DoraLinearVariant"),
        (config(lora_bias=True), "has lora_bias=True"),
        (config(target_modules=["embed_tokens"]), r"is a peft\.tuners\.lora\.layer\.Embedding"),
        (peft.IA3Config(task_type="CAUSAL_LM"), r"is a peft\.tuners\.ia3"),
    ],
    ids=["dora", "bias", "embedding", "ia3"],
)
def test_adapter_that_cannot_be_merged_is_refused(order, lora, words):
    with pytest.raises(RuntimeError, match=f"the adapter on .* {words}"):
        adapted(stock("llama"), order, lora=copy.deepcopy(lora))


def test_dropout_is_refused_in_training_alone():
    model = adapted(stock("llama"), "after", lora=config(lora_dropout=0.1))
    assert same(model.eval()(IDS).logits[0], expected("llama")[2])
    with pytest.raises(RuntimeError, match=r"lora_dropout=0\.1 in training"):
        model.train()(IDS)


def test_refused_model_keeps_its_adapters_and_a_stock_model_keeps_pefts():
    model = trained(peft.get_peft_model(stock("llama"), config()))
    before = model(IDS).logits
    with pytest.raises(RuntimeError, match="shards"):
        convert(model, shards=5)
    assert type(model.base_model.model.model.layers[0].mlp.up_proj) is peft.tuners.lora.Linear
    assert same(model(IDS).logits, before)
