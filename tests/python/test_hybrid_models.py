"""What is particular to the families that have linear attention."""

import copy
import io

import peft
import pytest
import torch
import transformers
from model_support import HYBRID, ROWS, batch_of, converted, expected, on_ranks, stock
from support import same
from test_families import assert_one_pass_agrees, generated
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache

import samebits as sb

DENSE, ROW = "qwen3_5_text", ROWS[2][None]


@pytest.mark.parametrize("family", HYBRID)
@torch.no_grad()
def test_row_that_is_cut_anywhere_has_the_bits_of_the_whole(device, family):
    model, row = converted(family, device), ROWS[1][None].to(device)
    for cut in range(1, 9):
        cache = DynamicCache(config=model.config)
        logits = [model(part, None, None, cache).logits for part in row.tensor_split([cut], 1)]
        assert same(torch.cat(logits, 1)[0], expected(family)[1])


@torch.no_grad()
def test_cache_holds_what_the_stock_models_does():
    ours, theirs = (m(ROW).past_key_values.layers[0] for m in (converted(DENSE), stock(DENSE)))
    for name in "conv_states", "recurrent_states":
        found, wanted = (getattr(layer, name)[0] for layer in (ours, theirs))
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        assert (found - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
@torch.no_grad()
def test_multimodal_model_has_the_bits_of_its_text_model_and_takes_no_image(device, family):
    whole, text = stock(family), converted(f"{family}_text")
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())

    def body(g, model):
        ids = ROW.to(g.device)
        for name in "pixel_values", "pixel_values_videos":
            with pytest.raises(RuntimeError, match=f"takes text only.*{name}"):
                model(ids, **{name: torch.ones(4, 8)})
        with pytest.raises(RuntimeError, match="axes of position_ids differ"):
            model(ids, position_ids=torch.arange(99, device=g.device).view(3, 1, 33))
        result = generated(model, ROWS[1:])
        cache = model(ids[:, :-2]).past_key_values
        last = model(ids[:, -2:], torch.ones_like(ids), None, cache).logits
        assert same(last, text(ROW).logits[:, -2:])
        return result

    assert_one_pass_agrees(text, ROWS[1:], on_ranks(whole, 2, device, body)[0])


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"num_beams": 2}])
@torch.no_grad()
def test_generated_text_ignores_the_batch(device, options):
    model = converted(DENSE, device)
    together = generated(model, ROWS[1:], disable_compile=True, **options)
    alone = generated(model, ROWS[1:2], disable_compile=True, **options)
    for both, one in zip(together.logits, alone.logits, strict=True):
        assert same(both[: len(one)], one)


@pytest.mark.skipif(
    not hasattr(DynamicCache, "get_recurrent_states_to_keep"),
    reason="this transformers cannot roll a state back",
)
@torch.no_grad()
def test_states_that_are_rolled_back_keep_their_bits():
    model, row = converted(DENSE), ROWS[1][:4].repeat(3)
    assert_one_pass_agrees(model, [row], generated(model, [row], prompt_lookup_num_tokens=3))

    cache = DynamicCache(config=model.config)
    cache.activate_past_recording(recurrent_states_to_keep=3)
    ids, mask = batch_of(ROWS[1:], "left", "cpu")
    model(ids[:, :-1], mask[:, :-1], None, cache)
    cache.crop(-3)
    logits = model(ids[:, -4:], mask, None, cache).logits
    assert same(logits, torch.stack([one[-4:] for one in expected(DENSE)[1:]]))
    with pytest.raises(RuntimeError, match=r"records its past.*pad on the left"):
        model(ids[:, :2], torch.cat([mask, torch.tensor([[0, 1]] * 2)], 1), None, cache)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_gradients_pass_through_the_cache(is_checkpointed):
    def gradient(cuts):
        model = converted(DENSE)
        for layer in model.model.layers if is_checkpointed else ():
            layer.forward = lambda *x, run=layer.forward, **named: checkpoint(
                run, *x, use_reentrant=False, **named
            )
        cache = DynamicCache(config=model.config)
        x = model.model.embed_tokens(ROW).detach().requires_grad_()
        for part in x.tensor_split(cuts, 1):
            logits = model(None, None, None, cache, part).logits
        logits[0, -1, 0].backward()
        assert cache.get_seq_length(1) == 33
        return x.grad.float()

    whole, cut = gradient([]), gradient([20, 22])
    assert (cut - whole)[:, :20].norm() < 0.02 * whole[:, :20].norm()


@pytest.mark.parametrize("family", HYBRID)
def test_masters_on_two_ranks_score_as_their_saved_and_pickled_sampler(family, tmp_path):
    model = stock(family).float()
    for parameter in model.parameters():
        parameter.data.mul_(1.001)
    copies = [copy.deepcopy(model) for _ in range(3)]

    def step(g):
        own = sb.transformers.convert(copies.pop(), g, shards=4, compute_dtype=torch.bfloat16)
        logprobs = sb.transformers.token_logprobs(own, ROW)
        logprobs.sum().backward()
        shared = [
            p.grad for n, p in own.named_parameters() if "linear_attn" in n and "proj" not in n
        ]
        return logprobs.detach(), shared, sb.transformers.full_state_dict(own)

    logprobs, gradients, state = sb.launch(step, 2, timeout=100.0)[1]
    assert len(gradients) == 4
    for found, wanted in zip(gradients, step(None)[1], strict=True):
        assert (found - wanted).norm() < 0.03 * wanted.norm()
    (sampler := converted(family)).load_state_dict(state)
    sampler.save_pretrained(tmp_path)
    loaded = sb.transformers.convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    torch.save(loaded, pickled := io.BytesIO())
    loaded = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    assert same(sb.transformers.token_logprobs(loaded, ROW).detach(), logprobs)


@pytest.mark.parametrize("family", [*HYBRID, "gemma2", "nemotron"])
def test_converted_model_is_initialized_as_a_stock_one(family):
    def initialized(change):
        model = change(stock(family).to("meta")).to_empty(device="cpu")
        for module in model.modules():
            vars(module).pop("_is_hf_initialized", None)
        torch.manual_seed(0)
        model.init_weights()
        return model.state_dict()

    ours, theirs = initialized(sb.transformers.convert), initialized(lambda model: model)
    assert [name for name in theirs if not same(ours[name], theirs[name])] == []


def test_strict_mode_refuses_a_stock_model():
    with sb.mode(strict=True), pytest.raises(RuntimeError, match="convolution"):
        stock(DENSE)(ROW)


@torch.no_grad()
def test_what_a_state_cannot_do_is_refused():
    model, positions = converted(DENSE), torch.arange(33)[None] % 20
    with pytest.raises(RuntimeError, match="a mask of four dimensions cannot say"):
        model(ROW, torch.ones(1, 1, 33, 33).tril().bool())
    with pytest.raises(RuntimeError, match=r"no room for the states.*config=model\.config"):
        model(ROW, None, None, DynamicCache())
    cache = model(ROW, position_ids=positions).past_key_values
    with pytest.raises(RuntimeError, match="packed rows, which cannot be continued"):
        model(ROW[:, :1], torch.arange(34)[None] >= 20, None, cache)
    with pytest.raises(RuntimeError, match=r"adapter on conv1d.*use LoRA"):
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["conv1d"], r=1536))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"quant": "token"}, "has linear attention, which has no FP8"),
        ({"linear_num_key_heads": 2}, {"shards": 4}, r"2 key heads; use one of \[1, 2\]"),
        ({"linear_key_head_dim": 256}, {}, "head sizes are 256 and 32; expected multiples of 8"),
        ({"linear_conv_kernel_dim": 5}, {}, "linear_conv_kernel_dim=5"),
        ({"hidden_act": "gelu_pytorch_tanh"}, {}, "the convolution's activation"),
    ],
)
def test_settings_without_a_kernel_are_refused(changes, options, message):
    with pytest.raises(RuntimeError, match=f"convert: .*{message}"):
        sb.transformers.convert(stock(DENSE, **changes), **options)
