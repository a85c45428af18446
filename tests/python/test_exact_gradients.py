"""One step's gradients under `sb.Gradients`."""

import copy
import functools
import pickle
import statistics

import peft
import pytest
import torch
import transformers
from attention_support import error
from exact_support import Layout, backward, count_of, exact_gradients, sequences, whole_gradients
from fp8_model_support import quantized, wide
from model_support import FAMILIES, choices_of, converted, on_ranks, routed_as, stock
from support import same, values

import samebits as sb
from samebits.models._multimodal import is_for_images

ROWS = sequences()
COUNT = count_of(ROWS)
(BATCH,) = Layout("left", 5).batches(ROWS)
convert = sb.transformers.convert


def differing(got, wanted):
    assert got.keys() == wanted.keys()
    return [name for name in wanted if not same(got[name], wanted[name])]


@functools.cache
def expected(family):
    """Of one sequence at a time, on one rank and on the CPU."""
    return exact_gradients(converted(family))


@pytest.mark.parametrize("family", [*FAMILIES, "gemma3", "qwen3_5"])
def test_gradients_are_the_same_in_any_layout_and_world(device, family):
    model, wanted = converted(family, device).train(), expected(family)
    assert wanted.keys() == {
        name for name, _ in model.named_parameters() if not is_for_images(name)
    }
    for layout in Layout("middle", 5), Layout("packed", 3, shuffled=True), Layout("offsets", 5):
        assert differing(exact_gradients(model, layout), wanted) == [], layout
    for world, layout in (2, Layout("left", 5)), (4, Layout("right", 3, shuffled=True)):
        run = functools.partial(lambda layout, _, own: exact_gradients(own, layout), layout)
        for got in on_ranks(stock(family), world, device, run):
            assert differing(got, wanted) == [], world


@pytest.mark.parametrize(("heads", "kv_heads", "shards", "world"), [(12, 3, 4, 2), (12, 2, 6, 3)])
def test_shards_may_cut_the_heads_of_keys_anywhere(heads, kv_heads, shards, world):
    model = stock("qwen2", num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=16)
    wanted = exact_gradients(convert(copy.deepcopy(model), shards=shards))
    for got in on_ranks(model, world, "cpu", lambda _, own: exact_gradients(own), shards):
        assert differing(got, wanted) == []
    backward(convert(model, shards=shards), [BATCH], COUNT)
    assert all(error(wanted[name], x) < 0.03 for name, x in whole_gradients(model).items())


@pytest.mark.parametrize("family", ["qwen2", "phi3", "qwen2_moe", "qwen3_next"])
def test_gradient_of_the_embeddings_is_the_same_on_any_world(device, family):
    def of_embeddings(_, model):
        x = values((1, 40, model.config.hidden_size), model.dtype).to(model.device).requires_grad_()
        with sb.Gradients(model.requires_grad_(False)):
            logits = model(inputs_embeds=x).logits
            logits.backward(values(logits.shape, logits.dtype, seed=1).to(model.device))
        return x.grad

    wanted = of_embeddings(None, converted(family))
    assert wanted.abs().sum(2).all()
    for world in 2, 4:
        assert all(same(x, wanted) for x in on_ranks(stock(family), world, device, of_embeddings))


def test_gradients_are_as_close_to_float64_as_ordinary_ones():
    """Most of either error is the forward pass's, so a single tensor may be a little worse."""
    lengths, ratios = [30] * 4, {}
    ids = torch.stack(sequences(0, lengths))
    for family in FAMILIES:
        with choices_of(model := converted(family)) as choices:
            model(ids, labels=ids).loss.backward()
        (true := routed_as(stock(family).double(), choices))(ids, labels=ids).loss.backward()
        ordinary, exact = whole_gradients(model), exact_gradients(model, lengths=lengths)
        each = [
            error(exact[name], best) / error(ordinary[name], best)
            for name, best in whole_gradients(true).items()
        ]
        assert max(each) < 1.5, family
        ratios[family] = statistics.geometric_mean(each)
    assert max(ratios.values()) < 1.02, ratios
    assert statistics.geometric_mean(ratios.values()) < 1


def scored(model, batches, count, ignores=True):
    """The loss leaves out tokens below 100, by their labels or by a mask."""
    for batch in batches:
        inputs = {name: x.to(model.device) for name, x in batch.items()}
        labels = inputs["labels"]
        inputs["labels"] = labels.masked_fill(ignores & (labels < 100), -100)
        logprobs, entropies = sb.transformers.token_logprobs(
            model, **inputs, temperature=0.7, return_entropy=True
        )
        ((logprobs + entropies / 8) * (labels[:, 1:] >= 100)).sum().mul(-(2.0**-7)).backward()


def with_lora(model, **options):
    settings = {"target_modules": "all-linear", "r": 4, "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    adapters = sorted((name, p) for name, p in model.named_parameters() if "lora_" in name)
    for seed, (_, parameter) in enumerate(adapters):
        parameter.detach().copy_(values(parameter.shape, torch.float32, seed=seed) / 16)
    return model


def checkpointed(model, **options):
    model.gradient_checkpointing_enable(options)
    return model.train()


def frozen_but(model, words):
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(words in name)
    return model


ENDS = ["embed_tokens", "lm_head", "k_proj", "down_proj"]
SET_UPS = {
    "masters": lambda g: convert(
        stock("gemma2").float(), g, shards=4, compute_dtype=torch.bfloat16
    ),
    "fp32 head": lambda g: convert(stock("qwen2"), g, shards=4, head_dtype=torch.float32),
    "two blocks of logits": lambda g: convert(stock("mistral", vocab_size=16400), g, shards=4),
    "checkpoints": lambda g: checkpointed(
        convert(stock("qwen3_next"), g, shards=4), use_reentrant=False
    ),
    "reentrant": lambda g: checkpointed(convert(stock("gpt_oss"), g, shards=4), use_reentrant=True),
    "biases": lambda g: frozen_but(convert(stock("nemotron"), g, shards=4), "bias"),
    "fp8": lambda g: quantized(wide(), group=g, frozen=False),
    "lora": lambda g: with_lora(convert(stock("qwen2"), g, shards=4), bias="all"),
    "lora, joined": lambda g: with_lora(
        convert(stock("phi3"), g, shards=4), modules_to_save=["lm_head"]
    ),
    "lora at the ends": lambda g: with_lora(
        convert(stock("mistral"), g, shards=4), target_modules=ENDS
    ),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_set_ups_keep_the_law_and_the_ordinary_gradients(device, name):
    model = SET_UPS[name](None)
    scored(model, [BATCH], COUNT)
    ordinary = whole_gradients(model)
    wanted = exact_gradients(model, Layout("right", 5), scored)
    assert wanted.keys() == ordinary.keys()
    assert {name for name, x in ordinary.items() if not error(wanted[name], x) < 0.04} == set()
    masked = functools.partial(scored, ignores=False)
    assert (
        differing(exact_gradients(model.to(device), Layout("packed", 3, True), masked), wanted)
        == []
    )
    for got in sb.launch(
        lambda g: exact_gradients(SET_UPS[name](g), Layout("left", 5), scored), 2, device=device
    ):
        assert differing(got, wanted) == []


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_one_backward_pass_may_follow_several_calls(use_reentrant):
    def together(model, batches, count):
        sum(model(**batch, num_items_in_batch=count).loss for batch in batches).backward()

    model = checkpointed(converted("qwen3_moe"), use_reentrant=use_reentrant)
    assert (
        differing(exact_gradients(model, Layout("left", 3), together), expected("qwen3_moe")) == []
    )


def test_classifier_keeps_the_law():
    def classify(model, batches, _):
        for batch in batches:
            model(batch["input_ids"], batch["attention_mask"]).logits[:, 0].sum().backward()

    config = stock("llama").config
    model = convert(transformers.AutoModelForSequenceClassification.from_config(config), shards=4)
    wanted = exact_gradients(model, run=classify, unit=2.0**-30)
    assert all(x.isfinite().all() and x.any() for x in wanted.values())
    assert (
        differing(exact_gradients(model, Layout("left", 3), classify, unit=2.0**-30), wanted) == []
    )


def test_forward_pass_copies_and_a_closed_model_are_ordinary():
    model = converted("qwen2")
    logits = model(BATCH["input_ids"]).logits
    backward(model, [BATCH], COUNT)
    ordinary = whole_gradients(model)
    model.zero_grad()
    with sb.Gradients(model) as gradients:
        assert same(model(BATCH["input_ids"]).logits, logits)
        assert model.generate(ROWS[3][None], max_new_tokens=2).shape == (1, 11)
        copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
        backward(model, [BATCH], COUNT)
        assert whole_gradients(model) == {}
        gradients.reset()
        for _ in range(2):
            backward(model, [BATCH], COUNT)
            gradients.finish()
            assert differing(whole_gradients(model), expected("qwen2")) == []
    with pytest.warns(UserWarning, match="keep it in a variable"):
        sb.Gradients(model)
    for each in model, *copies:
        each.zero_grad()
        each(**BATCH).loss.backward()
        assert differing(whole_gradients(each), ordinary) == []


def test_overflow_on_one_rank_shows_on_all_and_only_in_that_step(device):
    def body(g, model):
        def spoil(_, __, y):
            y.register_hook(lambda gradient: gradient * 2.0 ** (40 * g.rank))

        layer = model.model.layers[0].mlp.up_proj
        with sb.Gradients(model) as gradients:
            with layer.register_forward_hook(spoil):
                backward(model, [BATCH], COUNT)
            gradients.finish()
            assert layer.weight.grad.isnan().all()
            assert model.lm_head.weight.grad.isfinite().all()
            assert sb.clip_grad_norm_(model, 1.0).isnan()
            backward(model, [BATCH], COUNT)
            gradients.finish()
        return differing(whole_gradients(model), expected("mistral"))

    expected("mistral")
    assert on_ranks(stock("mistral"), 2, device, body) == [[], []]


def loss_of(model, **changes):
    return model(**BATCH | {"num_items_in_batch": COUNT} | changes).loss


def with_replaced_input(model, _):
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, x: x[0] * 2)
    loss_of(model)


def under_another_autocast(model, _):
    with torch.autocast("cpu", torch.float16):
        loss_of(model)


def with_dropout(model, _):
    model.config.attention_dropout = 0.1
    loss_of(model.train())


def after_closing(_, gradients):
    gradients.close()
    gradients.finish()


def closed_halfway(model, gradients):
    loss = loss_of(model)
    gradients.close()
    loss.backward()


def with_a_compiled_layer(model, _):
    model.model.layers[1].compile()
    loss_of(model)


def with_a_gradient_hook(model, gradients):
    gradients.close()
    model.lm_head.weight.register_hook(torch.zeros_like)
    sb.Gradients(model)


IDS = ROWS[3][None]
REFUSED = {
    "as num_items_in_batch": lambda m, _: m(**BATCH),
    "the decoder's whole result": lambda m, _: m.lm_head(
        m.model(IDS.expand(2, -1)).last_hidden_state.transpose(0, 1)
    ),
    "has a hook": with_a_gradient_hook,
    "a cache would cut": lambda m, _: m(IDS, past_key_values=transformers.DynamicCache()),
    "four dimensions": lambda m, _: m(IDS, torch.ones(1, 1, 9, 9).tril().bool()),
    "In place of logits_to_keep": lambda m, _: m(IDS, logits_to_keep=3),
    "balancing loss mixes": lambda m, _: loss_of(m, output_router_logits=True),
    "lm_head.weight gets a gradient from outside": lambda m, _: (
        (m.model(IDS).last_hidden_state @ m.lm_head.weight.T).sum().backward()
    ),
    "gained a parameter": lambda m, _: loss_of(with_lora(m, target_modules=["q_proj"])),
    "only some of the sums": lambda m, _: torch.autograd.grad(
        m(
            inputs_embeds=(x := torch.ones(1, 2, 128, dtype=m.dtype, requires_grad=True))
        ).logits.sum(),
        x,
    ),
    "a hook or a wrapper stands between": with_replaced_input,
    "no autocast to another type": under_another_autocast,
    "attention_dropout=0.1": with_dropout,
    "no backward pass since": lambda _, gradients: gradients.finish(),
    "it is closed": after_closing,
    "closed after this forward pass": closed_halfway,
    "the model is compiled": with_a_compiled_layer,
    "has one already": lambda m, _: sb.Gradients(m),
    "expected one from samebits.transformers.convert": lambda *_: sb.Gradients(stock("llama")),
    "which is not compiled": lambda m, _: sb.Gradients(torch.compile(m)),
    "expected a power of two": lambda *_: sb.Gradients(converted("llama"), unit=1e-13),
    "expected a samebits.Group": lambda *_: sb.Gradients(converted("llama"), 2),
    "with compute_dtype=": lambda *_: exact_gradients(convert(stock("llama").float())),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_would_break_the_law_is_refused(words):
    model = converted("qwen2_moe")
    with sb.Gradients(model) as gradients, pytest.raises(RuntimeError, match=words):
        REFUSED[words](model, gradients)


UNMASKED = BATCH["input_ids"].masked_fill(~BATCH["attention_mask"], -100)
ON_PADDING = {
    "": lambda m, _: loss_of(m, labels=UNMASKED),
    "lm_head": lambda m, _: loss_of(m, labels=UNMASKED),
    "model.norm": lambda _, found: found.last_hidden_state.sum(),
    "embed_tokens": lambda _, found: found.hidden_states[0].sum(),
    "layers.0.self_attn.q_proj": lambda _, found: found.hidden_states[1].sum(),
    "layers.1.mlp.gate.": lambda _, found: found.router_logits[0].sum(),
}


@pytest.mark.parametrize("trained", ON_PADDING)
def test_loss_on_padding_is_refused_wherever_it_enters(trained):
    model = frozen_but(converted("qwen2_moe", router_aux_loss_coef=0.0), trained)
    with sb.Gradients(model) as gradients:
        found = model.model(
            BATCH["input_ids"],
            BATCH["attention_mask"],
            output_hidden_states=True,
            output_router_logits=True,
        )
        ON_PADDING[trained](model, found).backward()
        with pytest.raises(RuntimeError, match="depends on a position that is padding"):
            gradients.finish()
        backward(model, [BATCH], COUNT)
        gradients.finish()
    found = whole_gradients(model)
    assert differing(found, {name: expected("qwen2_moe")[name] for name in found}) == []


def test_head_may_come_after_later_calls_of_the_decoder():
    def heads_last(model, batches, count):
        found = [
            model.model(b["input_ids"], b["attention_mask"]).last_hidden_state for b in batches
        ]
        for hidden, batch in zip(found, batches, strict=True):
            logits = model.lm_head(hidden)
            model.loss_function(logits, batch["labels"], 300, num_items_in_batch=count).backward()

    got = exact_gradients(converted("llama"), Layout("left", 2), heads_last, lengths=(9, 3, 4, 9))
    assert differing(got, exact_gradients(converted("llama"), lengths=(9, 3, 4, 9))) == []


def test_replicas_that_differ_are_refused():
    for words, make in {
        "different weights": lambda g: sb.Gradients(converted("mistral", seed=g.rank), g),
        "different unit": lambda g: sb.Gradients(converted("mistral"), g, unit=2.0**-g.rank),
        "the group that divides": lambda g: sb.Gradients(convert(stock("mistral"), g, shards=4), g),
    }.items():
        with pytest.raises(RuntimeError, match=words):
            sb.launch(make, 2)
