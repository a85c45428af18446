"""`sb.trace`, `sb.diff` and `samebits diff`."""

import copy
import json

import peft
import pytest
import torch
from fp8_model_support import quantized, wide
from model_support import FAMILIES, ROWS, batch_of, converted, on_ranks, stock
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import ROOT, same
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import samebits as sb
from samebits import _command
from samebits._tracing import _digest
from samebits._tracing._diff import compare

ROW = ROWS[2][None]


def traced(model, run=None):
    with torch.no_grad(), sb.trace(model) as found:
        model(ROW.to(model.device)) if run is None else run(model)
    return found


def alone(model):
    for row in ROWS:
        model(row[None].to(model.device))


def padded(side):
    return lambda model: model(*batch_of(ROWS, side, model.device))


def packed(model):
    positions = torch.cat([torch.arange(len(row)) for row in ROWS])[None].to(model.device)
    model(torch.cat(ROWS)[None].to(model.device), position_ids=positions, use_cache=False)


def in_steps(model):
    ids, mask = batch_of(ROWS, "left", model.device)
    cache = model(ids[:, :-3], mask[:, :-3]).past_key_values
    for end in range(ids.shape[1] - 2, ids.shape[1] + 1):
        model(ids[:, end - 1 : end], mask[:, :end], None, cache)


def assert_same(a, b, tokens=None):
    """In every real token, and in more than a few modules."""
    found, count, modules = compare(a, b)
    assert found is None
    assert count == (
        tokens or len({tuple(row[:n].tolist()) for row in ROWS for n in range(1, len(row) + 1)})
    )
    assert modules > 12


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_line_up_across_padding_packing_steps_ranks_and_devices(device, family):
    expected, model = traced(converted(family), alone), converted(family, device)
    for run in padded("left"), padded("right"), packed, in_steps:
        assert_same(expected, traced(model, run))
    for found in on_ranks(stock(family), 2, device, lambda _, own: traced(own, padded("left"))):
        assert_same(expected, found)
        assert found._contents.weights == expected._contents.weights


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 2}],
    ids=lambda options: next(iter(options), "plain"),
)
def test_generation_lines_up_with_one_pass_over_its_text(options):
    model = converted("qwen3")
    rows = [ROWS[1][:3].repeat(3)] if "prompt_lookup_num_tokens" in options else ROWS[1:]
    ids, mask = batch_of(rows, "left", "cpu")
    with sb.trace(model) as sampler:
        text = model.generate(ids, attention_mask=mask, max_new_tokens=5, **options)
    whole = torch.cat([mask, torch.ones(len(rows), 5, dtype=mask.dtype)], 1)
    trainer = traced(model, lambda own: own(text[:, :-1], whole[:, :-1]))
    assert_same(sampler, trainer, int(whole[:, :-1].sum()))

    model.lm_head.weight.data[7, 0] += 1  # the sampler has logits only for each last token
    found = sb.diff(sampler, traced(model, lambda own: own(text[:, :-1], whole[:, :-1])))
    assert (found.module, found.position) == ("lm_head", min(map(len, rows)) - 1)


def other_weights(model):
    model.model.layers[1].mlp.up_proj.weight.data[100] *= 2


def other_embedding(model):
    model.model.embed_tokens.weight.data[ROW[0, 9], 3] += 1


def other_shards(model):
    model.model.layers[1].self_attn.o_proj.shards = 2


def other_positions(model):
    positions = torch.arange(ROW.shape[1])[None] + 3 * (torch.arange(ROW.shape[1]) >= 20)
    return lambda own: own(ROW, torch.ones_like(ROW), positions)


def stock_layer(model):
    norm = torch.nn.RMSNorm(128, 1e-3, dtype=torch.bfloat16)
    norm.load_state_dict(model.model.norm.state_dict())
    model.model.norm = norm


def noisy_hook(model):
    def nudge(_, __, output):
        return torch.cat([output[:, :5], output[:, 5:] * 1.01], 1)

    model.model.layers[0].mlp.register_forward_hook(nudge)


def wider_head(model):
    model.lm_head._out_dtype = torch.float32


@pytest.mark.parametrize(
    ("plant", "module", "position", "cause"),
    [
        (other_weights, "model.layers.1.mlp.up_proj", 0, "weights"),
        (other_embedding, "model.embed_tokens", 9, "weights"),
        (other_shards, "model.layers.1.self_attn.o_proj", 0, "shards"),
        (other_positions, "model.layers.0.self_attn", 20, "positions"),
        (stock_layer, "model.norm", 0, "uncovered"),
        (noisy_hook, "model.layers.0.mlp", 5, "uncovered"),
        (wider_head, "lm_head", 0, "dtype"),
    ],
)
def test_planted_cause_is_named_with_its_module_and_position(plant, module, position, cause):
    """The other trace is of padded rows on two ranks."""
    model = converted("llama")
    other = on_ranks(stock("llama"), 2, "cpu", lambda _, own: traced(own, padded("left")))[1]
    own = traced(model, plant(model))
    for found in sb.diff(own, other), sb.diff(other, own):
        assert (found.module, found.position, found.cause) == (module, position, cause)
        assert found.token == ROW[0, position]


def test_other_settings_and_quantization_are_named():
    plain = traced(converted("mistral"))
    found = sb.diff(plain, traced(converted("mistral", sliding_window=4)))
    assert (found.module, found.position) == ("model.layers.0.self_attn", 4)
    assert (found.cause, found.detail) == ("settings", "the configs differ in sliding_window")

    stored, masters = (traced(quantized(wide(), frozen=frozen)) for frozen in (True, False))
    assert_same(stored, masters, ROW.shape[1])
    found = sb.diff(traced(sb.transformers.convert(wide(), shards=4)), stored)
    assert (found.module, found.cause) == ("model.layers.0.self_attn.q_proj", "quant")


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "qwen3_5_moe_text", "mixtral"])
def test_stock_model_is_traced_and_its_difference_is_found(family):
    model = stock(family)
    assert_same(traced(model), traced(model), ROW.shape[1])
    with sb.mode():
        whole = traced(model)
        shifted = traced(model, lambda own: own(ROW, position_ids=torch.arange(33)[None] + 500))
    assert sb.diff(whole, shifted).cause == "positions"


def test_stock_models_batch_dependence_is_blamed_on_what_is_not_covered():
    model = stock("llama").float()
    found = sb.diff(traced(model, alone), traced(model, padded("right")))
    assert found.cause == "uncovered"
    assert "which samebits does not cover; convert the model" in str(found)


def test_trainer_with_masters_adapters_and_checkpoints_lines_up_with_its_sampler():
    model = sb.transformers.convert(stock("qwen2").float(), shards=4, compute_dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data.mul_(1.001)
    model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    sampler = converted("qwen2")
    sampler.load_state_dict(sb.transformers.full_state_dict(model, merged=True))
    with sb.trace(model) as trainer:
        model(ROW, labels=ROW, use_cache=False).loss.backward()
    assert_same(trainer, traced(sampler), ROW.shape[1])

    other_shards(sampler)  # and not other weights, though the trainer's are fp32 and unmerged
    assert sb.diff(trainer, traced(sampler)).cause == "shards"


def test_scoring_without_the_head_lines_up():
    model = converted("gemma2")
    scored = traced(model, lambda own: sb.transformers.token_logprobs(own, ROW))
    assert_same(scored, traced(model), ROW.shape[1])


def test_compiled_model_is_traced():
    compiled = torch.compile(converted("llama"), backend="eager")
    assert_same(traced(compiled), traced(converted("llama")), ROW.shape[1])


def test_any_module_of_token_ids_is_traced():
    model = torch.nn.Sequential(
        torch.nn.Embedding(999, 9), torch.nn.Linear(9, 7), torch.nn.ReLU(True)
    )
    other = copy.deepcopy(model)
    other[1].bias.data[6] -= 100
    with torch.inference_mode(), sb.trace(model) as a, sb.trace(other) as b:
        model(ROW), other(ROW)
    assert sb.diff(a, b) == sb.Difference(
        "1", 0, ROW[0, 0], "weights", "the traces have other weights in 1.bias"
    )


@torch.no_grad()
def test_trace_changes_no_bit_and_leaves_nothing_behind(device):
    model, row = converted("qwen3_moe", device), ROW.to(device)
    with sb.trace(model):
        result = model(row)
    assert same(result.logits, model(row).logits)
    assert vars(result.past_key_values).keys() == vars(model(row).past_key_values).keys()
    assert not any(module._forward_hooks for module in model.modules())


@torch.no_grad()
def test_what_cannot_be_lined_up_is_refused():
    model = converted("llama")
    cache = model(ROW).past_key_values
    with pytest.raises(RuntimeError, match="the cache has 33 tokens that the trace has not seen"):
        traced(model, lambda own: own(ROW[:, :1], past_key_values=cache))
    with pytest.raises(RuntimeError, match="no call of the model was seen"):
        traced(model, lambda _: None)
    with pytest.raises(RuntimeError, match=r"no tokens in common\. They have 33 and 32 tokens"):
        sb.diff(traced(model), traced(model, lambda own: own(ROW[:, 1:])))
    with sb.trace(model) as unfinished:
        model(ROW)
        with pytest.raises(RuntimeError, match="not complete until its with block has ended"):
            sb.diff(unfinished, unfinished)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.uint8])
def test_digest_shows_any_one_bit_and_ignores_width_in_fp32(device, dtype):
    row = torch.arange(1, 8, device=device).to(dtype)[None]
    flips = torch.eye(7 * dtype.itemsize, device=device).repeat_interleave(8, 0).byte()
    flips <<= torch.arange(len(flips), device=device)[:, None].remainder(8).byte()
    digests = _digest.of_rows(torch.cat([row, (row.view(torch.uint8) ^ flips).view(dtype)]))
    assert (digests[1:] != digests[0]).all()
    if dtype.is_floating_point:
        assert digests[0] == _digest.of_rows(row.float().cpu())[0]


def command(capsys, *arguments):
    status = _command.main(["diff", *map(str, arguments)])
    return status, *capsys.readouterr()


def test_command_compares_saved_traces(tmp_path, capsys):
    model = converted("llama")
    traced(model, alone).save(a := tmp_path / "a")
    traced(model, packed).save(b := tmp_path / "b")
    other_shards(model)
    traced(model).save(c := tmp_path / "c")
    status, printed, _ = command(capsys, a, b)
    assert (status, printed[:13]) == (0, "The same bits")
    assert command(capsys, a, c)[:2] == (1, f"{sb.diff(a, c)}\n")
    assert json.loads(command(capsys, a, c, "--json")[1])["difference"] == {
        "module": "model.layers.1.self_attn.o_proj",
        "position": 0,
        "token": ROW[0, 0],
        "cause": "shards",
        "detail": "shards is 4 in the first trace, and 2 in the second",
    }


def test_file_that_is_not_a_trace_of_this_version_is_refused(tmp_path, capsys):
    traced(converted("llama")).save(good := tmp_path / "good")
    with safe_open(good, "pt") as file:
        notes, tensors = file.metadata(), load_file(good)
    (tmp_path / "cut").write_bytes(good.read_bytes()[:-9])
    save_file(tensors, tmp_path / "weights")
    save_file(tensors, tmp_path / "later", notes | {"version": "2\x1b"})
    save_file(tensors | {"keys": tensors["keys"][1:]}, tmp_path / "short", notes)
    for name, words in {
        "cut": "is damaged",
        "weights": "is not a trace",
        "later": r"version '2\x1b', and this samebits reads version 1",
        "short": "do not fit together",
        "missing": "No such file",
    }.items():
        status, printed, complaint = command(capsys, good, tmp_path / name)
        assert (status, printed) == (2, "")
        assert words in complaint


def test_stored_trace_of_version_1_lines_up_with_a_new_one():
    stored = sb.Trace.load(ROOT / "tests" / "data" / "trace-1.safetensors")
    new = traced(converted("llama"))
    assert_same(stored, new, ROW.shape[1])
    assert stored._contents.weights == new._contents.weights
