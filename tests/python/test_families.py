"""What is particular to one family or another, and the table of them in the docs."""

import copy
import io

import peft
import pytest
import torch
import transformers
from attention_support import error
from model_support import ROWS, batch_of, converted, expected, on_ranks, stock, with_longrope
from support import ROOT, same, values

import samebits as sb
from samebits.models import _families

ROW = ROWS[2][None]
ACTIVATIONS = {"silu": "SiLU", "gelu_pytorch_tanh": "GELU", "relu2": "ReLU²"}


def row_of_table(family):
    config = stock(family.model_type).config
    config.sliding_window, config.layer_types = 8, ["sliding_attention", "full_attention"]
    layer, other = family.layer(config, 0), family.layer(config, 1)
    attention, mlp, experts = layer.attention, other.mlp, other.experts
    norm = "LayerNorm" if layer.norm.centers else "RMSNorm"
    window = "every layer" if other.attention.window else "by layer"
    extras = {
        "norms after attention and the MLP": layer.normalizes_results,
        "normalized heads": attention.normalizes_heads,
        "capped scores": attention.softcap,
        "capped logits": family.caps_logits,
        "scaled embeddings": family.scales_embeddings,
        "joined projections": attention.is_joined,
        "partial RoPE": attention.partial_rope,
        "two RoPEs": attention.layer_type,
        "layers without RoPE": not other.attention.use_rope,
        "linear attention": family.is_hybrid,
        "gated attention": attention.gates_result,
        "sinks": attention.has_sinks,
        "a shared expert": experts and mlp,
        "sigmoid scores with a selection bias": experts and experts.has_selection_bias,
        "a clamped activation": experts and experts.limit,
    }
    cells = [
        family.name,
        ", ".join(f"`{kind}`" for kind in family.architectures),
        norm + " with 1 + weight" * layer.norm.zero_centered,
        "experts" if experts else "gated " * mlp.is_gated + ACTIVATIONS[mlp.activation],
        window if attention.window else "none",
        ", ".join(name for name, has in extras.items() if has),
    ]
    return f"| {' | '.join(cells)} |"


def test_table_in_the_docs_is_that_of_the_descriptions():
    table = "\n".join(sorted(map(row_of_table, _families.FAMILIES.values())))
    assert f"---|\n{table}\n\n" in (ROOT / "docs/models.md").read_text("utf-8"), f"\n{table}"


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "nemotron", "phi3", "qwen3_5_text"])
def test_masters_with_lora_on_two_ranks_score_as_their_merged_and_saved_sampler(family, tmp_path):
    model, generator = stock(family).float(), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.mul_(1 + torch.rand(parameter.shape, generator=generator) / 64)
    adapter = peft.LoraConfig(target_modules="all-linear", exclude_modules=".*vision_tower.*")
    trainer = peft.get_peft_model(model, adapter)
    for index, (name, parameter) in enumerate(trainer.named_parameters()):
        if "lora_B" in name:
            parameter.data = values(parameter.shape, torch.float32, seed=index) / 16
    copies = [copy.deepcopy(trainer) for _ in range(2)]

    def body(g):
        own = sb.transformers.convert(copies[g.rank], g, shards=4, compute_dtype=torch.bfloat16)
        logprobs = sb.transformers.token_logprobs(own, ROW, temperature=0.7)
        logprobs.sum().backward()
        assert all(p.grad.any() for p in own.parameters() if p.requires_grad)
        return logprobs.detach(), sb.transformers.full_state_dict(own, merged=True)

    logprobs, state = sb.launch(body, 2, timeout=100.0)[0]
    (sampler := converted(family)).load_state_dict(state)
    sampler.save_pretrained(tmp_path)
    loaded = sb.transformers.convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert type(loaded).__name__ == loaded.config.architectures[0]
    torch.save(loaded, pickled := io.BytesIO())
    loaded = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    every = sb.log_softmax(loaded(ROW).logits.detach().float() / torch.tensor([0.7]))
    assert same(logprobs, every[:, :-1].gather(2, ROW[:, 1:, None])[..., 0])


@torch.no_grad()
def test_fp8_rows_from_two_blocks_of_a_joined_weight_keep_their_own_scales():
    """The first rank's k is the first half of one block, and its v the second half of another."""
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "intermediate_size": 384}
    whole, *copies = (stock("phi3", head_dim=64, **sizes).requires_grad_(False) for _ in range(4))
    wanted = sb.transformers.convert(whole, shards=3, quant="block")(ROW).logits

    def body(g):
        return sb.transformers.convert(copies[g.rank], g, shards=3, quant="block")(ROW).logits

    assert all(same(logits, wanted) for logits in sb.launch(body, 3, timeout=100.0))


def test_norm_of_joined_gradients_counts_shared_heads_once():
    def norm(model):
        model(ROW, labels=ROW).loss.backward()
        return sb.clip_grad_norm_(model, 1.0).item()

    found = on_ranks(stock("phi3"), 4, "cpu", lambda _, model: norm(model))
    assert found == pytest.approx([norm(converted("phi3"))] * 4, rel=3e-3)


@pytest.mark.parametrize(("family", "name"), [("phi3", "activation_fn"), ("gemma2", "act_fn")])
@torch.no_grad()
def test_hook_on_the_activation_runs_and_changes_no_bit(family, name):
    model, widths = converted(family), []
    activation = getattr(model.model.layers[0].mlp, name)
    activation.register_forward_hook(lambda _, __, y: widths.append(y.shape[-1]))
    assert same(model(ROW).logits[0], expected(family)[2])
    assert widths == [192]


@torch.no_grad()
def test_model_with_capped_logits_is_called_as_before():
    model, theirs = converted("gemma2"), stock("gemma2")(ROW, labels=ROW)
    assert model(ROW, labels=ROW).keys() == theirs.keys()
    assert model(ROW, labels=ROW).loss.item() == pytest.approx(theirs.loss.item(), rel=1e-2)
    for kept in 2, torch.tensor([31, 32]):
        logits, _ = model(ROW, logits_to_keep=kept, return_dict=False)
        assert same(logits[0], expected("gemma2")[2][-2:])
    patched, replaced = stock("gemma2"), stock("gemma2")
    patched.forward = patched.forward
    replaced.model.embed_tokens = torch.nn.Embedding(300, 128)
    for refused, words in (patched, "has a patched forward"), (replaced, "has been replaced"):
        with pytest.raises(RuntimeError, match=f"convert: .*{words}"):
            sb.transformers.convert(refused)


def generated(model, rows, **options):
    ids, mask = batch_of(rows, "left", model.device)
    wanted = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, attention_mask=mask, **wanted, **options)


def assert_one_pass_agrees(scorer, rows, result):
    for row, text, logits in zip(
        rows, result.sequences, torch.stack(result.logits, 1), strict=True
    ):
        scored = scorer(text[None, -len(row) - 4 : -1].cpu(), logits_to_keep=4).logits[0]
        assert same(logits, scored.float())


@torch.no_grad()
def test_multimodal_model_has_the_bits_of_its_text_model_and_takes_no_image(device):
    whole, text = stock("gemma3"), converted("gemma3_text")
    text.model.load_state_dict(whole.model.language_model.state_dict())

    def body(g, model):
        ids = ROW.to(g.device)
        assert same(model(ids, token_type_ids=torch.zeros_like(ids)).logits, text(ROW).logits)
        for name, image in ("pixel_values", torch.ones(1, 3, 4, 4)), ("token_type_ids", ids**0):
            with pytest.raises(RuntimeError, match=f"takes text only.*{name}"):
                model(ids, **{name: image})
        return generated(model, ROWS[1:], cache_implementation="static")

    assert_one_pass_agrees(text, ROWS[1:], on_ranks(whole, 2, device, body)[0])


@pytest.mark.parametrize(("choice", "row"), [("short", ROWS[2]), ("long", ROWS[0])])
@torch.no_grad()
def test_longrope_has_the_factors_that_transformers_has_for_such_a_row(choice, row):
    model = with_longrope(samebits_longrope=choice)
    rounded, exact = model(row[None]).logits, copy.deepcopy(model).double()(row[None]).logits
    logits = sb.transformers.convert(model)(row[None]).logits
    assert error(logits, exact) < 1.5 * error(rounded, exact)
    assert same(model(row[None, :9]).logits, logits[:, :9])


@torch.no_grad()
def test_longrope_never_switches_its_factors():
    with pytest.raises(RuntimeError, match=r"for 35 positions.*samebits_longrope='long'"):
        generated(sb.transformers.convert(with_longrope()), ROWS[1:])
    model = sb.transformers.convert(with_longrope(samebits_longrope="long"))
    assert_one_pass_agrees(model, ROWS[1:], generated(model, ROWS[1:]))


@pytest.mark.parametrize(("name", "value"), [("samebits_longrope", "long"), ("sliding_window", 4)])
def test_setting_that_is_changed_after_converting_is_refused(name, value):
    model = sb.transformers.convert(with_longrope())
    setattr(model.config, name, value)
    with pytest.raises(RuntimeError, match=f"{name}={value!r}.*set it before converting"):
        model(ROWS[2][None])


def test_dropout_of_the_residual_is_refused_in_training():
    with pytest.raises(RuntimeError, match=r"resid_pdrop=0\.1 in training"):
        converted("phi3", resid_pdrop=0.1).train()(ROW)
