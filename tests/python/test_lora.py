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
        (config(target_modules=["embed_tokens"], use_dora=True), "is a DoraEmbeddingVariant"),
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


def sampler_of(model, family):
    sampler = converted(family, seed=1)
    sampler.load_state_dict(full_state_dict(model, merged=True))
    return sampler


BOTH_ENDS = ["embed_tokens", "lm_head"]


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": BOTH_ENDS}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["norm", "o_proj", "lm_head"]}),
        ("qwen2", {"modules_to_save": BOTH_ENDS, "ensure_weight_tying": True}),
    ],
    ids=["both ends", "copies", "tied copies"],
)
def test_embeddings_head_and_copied_modules_train_on_ranks(order, family, options):
    copies = [stock(family) for _ in range(2)]

    def body(g):
        model = adapted(copies[g.rank], order, g, config(**options))
        assert same(model(IDS).logits[0], expected(family)[2])
        trained(model)(IDS, labels=IDS).loss.backward()
        assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        logits = sampler_of(model, family)(IDS).logits[0]
        assert same(model(IDS).logits[0], logits)
        wanted = sb.log_softmax(logits[:-1].float()).gather(1, IDS.T[1:]).T
        assert same(sb.transformers.token_logprobs(model, IDS), wanted)
        model.add_adapter("later", config(**options | {"target_modules": ["q_proj"]}))
        model.set_adapter("later")
        assert same(model(IDS).logits[0], expected(family)[2])

    sb.launch(body, 2)


@torch.no_grad()
def test_adapter_on_the_embeddings_adds_what_pefts_does():
    lora = config(target_modules=["embed_tokens"])
    ours, theirs = (
        trained(model).get_input_embeddings()(IDS)
        for model in (
            adapted(stock("llama"), "after", lora=lora),
            peft.get_peft_model(stock("llama").double(), lora),
        )
    )
    assert error(ours, theirs) < 4e-3


@pytest.mark.filterwarnings("ignore:Model .* `tie_word_embeddings=True`")
@pytest.mark.parametrize("end", BOTH_ENDS)
def test_one_end_of_a_tied_model_is_not_given_to_a_sampler_as_both(end):
    model = trained(adapted(stock("qwen2"), "after", lora=config(target_modules=[end])))
    with pytest.raises(RuntimeError, match="the head and the embeddings now differ"):
        full_state_dict(model, merged=True)
    with pytest.raises(RuntimeError, match=f"merge: {end} is tied.*its own copy"):
        model.merge_adapter()


@pytest.mark.parametrize("end", BOTH_ENDS)
def test_one_end_merges_once_the_head_has_its_own_copy(end):
    untied = stock("qwen2")
    untied.lm_head.weight = copy.deepcopy(untied.lm_head.weight)
    untied.config.tie_word_embeddings = False
    model = trained(adapted(untied, "after", lora=config(target_modules=[end])))
    wanted = model(IDS).logits[0]
    assert not same(wanted, expected("qwen2")[2])
    assert same(model.merge_and_unload()(IDS).logits[0], wanted)


@pytest.mark.parametrize(
    ("tuner", "words"),
    [
        (config(trainable_token_indices=[1]), "embed_tokens is peft's TrainableTokensWrapper"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "learned prompts"),
    ],
    ids=["tokens", "prompt"],
)
def test_what_runs_but_has_no_merged_weights_is_not_dropped(tuner, words):
    model = peft.get_peft_model(converted("llama"), tuner)
    assert model(IDS).logits.isfinite().all()
    with pytest.raises(RuntimeError, match=words):
        full_state_dict(model, merged=True)


@pytest.mark.parametrize("order", ["before", "after"])
@pytest.mark.parametrize("options", [{"bias": "all"}, {"modules_to_save": ["o_proj"]}], ids=str)
def test_adapter_that_trains_divided_weights_is_saved_whole(order, options, tmp_path):
    copies = [stock("llama") for _ in range(2)]

    def body(g):
        model = trained(adapted(copies[g.rank], order, g, config(**options)))
        for state in None, model.state_dict():
            with pytest.raises(RuntimeError, match="this rank has only its part"):
                model.save_pretrained(tmp_path, state_dict=state)
        state = full_state_dict(model)
        if g.rank == 0:
            model.save_pretrained(tmp_path, state_dict=state)
        return model(IDS).logits

    wanted, _ = sb.launch(body, 2)
    assert same(peft.PeftModel.from_pretrained(converted("llama"), tmp_path)(IDS).logits, wanted)


def test_adapters_that_each_rank_took_out_of_its_own_weights_are_refused():
    lora = {"target_modules": ["q_proj"], "init_lora_weights": "pissa_niter_2"}
    copies = [peft.get_peft_model(stock("llama"), config(**lora)) for _ in range(2)]
    with pytest.raises(RuntimeError, match="differs between ranks and is not zero"):
        sb.launch(lambda g: convert(copies[g.rank], g, shards=4), 2)
    assert all(type(model.lm_head) is torch.nn.Linear for model in copies)


def test_refused_adapter_leaves_room_for_another():
    model = trained(adapted(stock("llama"), "after"))
    wanted = model(IDS).logits
    with pytest.raises(RuntimeError, match="DoraLinearVariant"):
        model.add_adapter("refused", config(use_dora=True))
    model.add_adapter("next", config())
    assert same(model(IDS).logits, wanted)
