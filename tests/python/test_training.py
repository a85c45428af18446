"""A converted model as a trainer: its loss, its gradients and its usual set-ups."""

import copy

import pytest
import torch
import transformers
from attention_support import error
from model_support import (
    FAMILIES,
    HYBRID,
    ROWS,
    SPARSE,
    batch_of,
    choices_of,
    converted,
    expected,
    on_ranks,
    routed_as,
    stock,
)
from ranks import arrange, arrangements
from support import same
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import samebits as sb

IDS = ROWS[2][None]
convert, full_state_dict = sb.transformers.convert, sb.transformers.full_state_dict


def gradients(model, ids=IDS):
    model.zero_grad()
    ids = ids.to(model.device)
    model(ids, labels=ids).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def differing(got, wanted):
    assert got.keys() == wanted.keys()
    return [name for name in wanted if not same(got[name], wanted[name])]


def masters(family):
    """fp32 weights that round to those of `stock`."""
    model = stock(family).float()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 1 + 2**-13
    return model


def test_loss_is_the_mean_of_the_samplers_logprobs(device):
    model, ids = converted("llama", device), IDS.to(device)
    labels = ids.masked_fill(torch.arange(ids.shape[1], device=device) < 5, -100)
    hidden = model.model(ids).last_hidden_state
    own = sb.token_logprobs(hidden[:, :-1], model.lm_head.weight, labels[:, 1:])
    total = -sb.sum(own).cpu()
    assert same(model(ids, labels=labels).loss, total / torch.tensor(28.0))
    assert same(model(ids, labels=labels, num_items_in_batch=7).loss, total / torch.tensor(7.0))
    other = labels.where(labels >= 0, -1)
    assert same(model(ids, labels=other, ignore_index=-1).loss, total / torch.tensor(28.0))


def logprobs_of_logits(logits, ids, temperature=1.0):
    every = sb.log_softmax(logits[..., :-1, :].cpu().float() / torch.tensor([temperature]))
    return every.gather(-1, ids[..., 1:, None].cpu())[..., 0]


@pytest.mark.parametrize("side", ["left", "right"])
def test_model_scores_its_text_with_the_samplers_bits(device, side):
    model, (ids, mask) = converted("llama", device), batch_of(ROWS, side, device)
    heat = [0.5, 0.7, 1.0]
    options = {"attention_mask": mask, "temperature": torch.tensor(heat)[:, None]}
    got, entropies = sb.transformers.token_logprobs(model, ids, return_entropy=True, **options)
    is_scored = (mask[:, 1:] * mask[:, :-1]).bool()
    wanted = torch.cat(list(map(logprobs_of_logits, expected("llama"), ROWS, heat)))
    assert same(got[is_scored], wanted)
    assert not got[~is_scored].any()
    assert torch.equal(entropies > 0, is_scored)
    some = sb.transformers.token_logprobs(model, ids, labels=ids.where(ids < 99, -100), **options)
    assert same(some, got.where(ids[:, 1:] < 99, 0))
    assert same(model(IDS.to(device)).logits[0], expected("llama")[2])


def test_scoring_names_what_it_cannot_take():
    model, score = converted("llama"), sb.transformers.token_logprobs
    for words, call in [
        ("expected a converted model", lambda: score(stock("llama"), IDS)),
        (r"expected both to be \[batch, tokens\]", lambda: score(model, IDS[0])),
        (r"expected \[batch, 1\]", lambda: score(model, IDS, temperature=torch.ones(3))),
        ("leave out logits_to_keep", lambda: score(model, IDS, logits_to_keep=2)),
        ("temperature is None", lambda: score(model, IDS, temperature=None)),
        ("tokens is a list", lambda: sb.token_logprobs(torch.ones(1, 8), torch.ones(4, 8), [1])),
    ]:
        with pytest.raises(RuntimeError, match=f"token_logprobs: .*{words}"):
            call()


def test_loss_that_a_user_has_set_is_kept():
    model = stock("llama")
    model.loss_function = lambda **_: torch.tensor(5.0)
    assert convert(model)(IDS, labels=IDS).loss == 5


@pytest.mark.parametrize("family", ["llama", "qwen3", *SPARSE, *HYBRID])
def test_gradients_are_as_close_to_float64_as_the_stock_models(device, family):
    ids = ROWS[0][None]
    with choices_of(model := converted(family, device)) as choices:
        ours = gradients(model, ids)
    wanted = gradients(routed_as(stock(family), choices).double(), ids)
    theirs = gradients(routed_as(stock(family), choices).to(device), ids)
    for name, best in wanted.items():
        assert error(ours[name].cpu(), best) < 1.5 * error(theirs[name].cpu(), best), name


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_have_the_same_bits_on_the_cpu_and_the_gpu(family):
    ids = torch.stack([ROWS[0][:64], ROWS[0][64:128]])
    assert differing(*(gradients(converted(family, on), ids) for on in ("cuda", "cpu"))) == []


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen2_moe", "qwen3_next"])
def test_sequences_gradient_ignores_its_batch_padding_and_packing(device, family):
    model = converted(family, device)

    def of_embeddings(ids, is_real, **options):
        x = model.model.embed_tokens(ids.to(device)).detach().requires_grad_()
        hidden = model.model(inputs_embeds=x, use_cache=False, **options).last_hidden_state
        tokens = ids.to(device).where(is_real, -100)
        sb.token_logprobs(hidden, model.lm_head.weight, tokens).sum().backward()
        return x.grad[is_real.expand(ids.shape)]

    every = torch.ones(1, 1, dtype=torch.bool, device=device)
    wanted = torch.cat([of_embeddings(row[None], every) for row in ROWS])
    for side in "left", "right":
        ids, mask = batch_of(ROWS, side, device)
        assert same(of_embeddings(ids, mask.bool(), attention_mask=mask), wanted)
    positions = torch.cat([torch.arange(len(row), device=device) for row in ROWS])[None]
    assert same(of_embeddings(torch.cat(ROWS)[None], every, position_ids=positions), wanted)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("world", [1, 2])
def test_masters_have_the_bits_of_their_rounded_copy(device, family, world):
    dtype, copies = expected(family)[2].dtype, [masters(family) for _ in range(world)]

    def body(g):
        model = convert(copies[g.rank], g, shards=4, compute_dtype=dtype)
        assert same(model(IDS.to(g.device)).logits[0], expected(family)[2])
        with torch.autocast(g.device.type, dtype):
            assert same(model(IDS.to(g.device)).logits[0], expected(family)[2])
        assert {p.dtype for p in model.parameters()} == {torch.float32}

    sb.launch(body, world, device=device)


@pytest.mark.parametrize("reentrant", [False, True])
def test_masters_get_the_gradients_of_their_copy_with_checkpointing_too(device, reentrant):
    model = convert(masters("llama"), shards=4, compute_dtype=torch.bfloat16).to(device).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    got = gradients(model)
    assert {g.dtype for g in got.values()} == {torch.float32}
    assert differing({k: g.bfloat16() for k, g in got.items()}, gradients(converted("llama"))) == []


@torch.no_grad()
def test_fp32_head_gives_the_logits_unrounded_in_every_set_up(device):
    options, ids = {"shards": 4, "head_dtype": torch.float32}, IDS.to(device)
    sampler = convert(stock("qwen2"), **options).to(device)
    trainer = convert(masters("qwen2"), compute_dtype=torch.bfloat16, **options).to(device)
    logits = sampler(ids).logits[0]
    assert same(logits.bfloat16(), expected("qwen2")[2])
    assert not same(logits, logits.bfloat16().float())
    assert same(trainer(ids).logits[0], logits)
    trainer.resize_token_embeddings(320, mean_resizing=False)
    assert same(trainer(ids).logits[0, :, :300], logits)


def test_masters_generate_into_a_static_cache():
    model = convert(masters("llama"), shards=4, compute_dtype=torch.bfloat16)
    options = {"max_new_tokens": 3, "cache_implementation": "static", "prefill_chunk_size": 16}
    assert torch.equal(model.generate(IDS, **options), converted("llama").generate(IDS, **options))


def test_wrong_precision_is_refused_by_name():
    for name, value in ("compute_dtype", torch.float32), ("head_dtype", torch.float16):
        with pytest.raises(RuntimeError, match=f"convert: {name}={value}; expected"):
            convert(stock("llama"), **{name: value})
    model = convert(masters("llama"), compute_dtype=torch.float16)
    with (
        torch.autocast("cpu"),
        pytest.raises(RuntimeError, match=r"autocast is to torch\.bfloat16"),
    ):
        model(IDS)


# Four ranks share heads of keys in the second, and in the third each has another number of them.
DIVISIONS = [
    ("llama", {}),
    ("qwen2", {}),
    ("qwen3", {"num_attention_heads": 12, "num_key_value_heads": 3}),
]


@pytest.mark.parametrize(("family", "changes"), DIVISIONS, ids=[d[0] for d in DIVISIONS])
def test_full_state_dict_is_the_stock_models_and_can_be_saved(device, family, changes, tmp_path):
    original = stock(family, **changes)

    def body(g, model):
        state = full_state_dict(model)
        assert differing(state, original.state_dict()) == []
        for own in None, model.state_dict():
            with pytest.raises(RuntimeError, match="full_state_dict"):
                model.save_pretrained(tmp_path, state_dict=own)
        model.model.norm.weight.data.zero_()  # the state is a copy
        if g.rank == 0:
            model.save_pretrained(tmp_path, state_dict=state)

    on_ranks(original, 4, device, body)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert differing(loaded.state_dict(), original.state_dict()) == []
    assert loaded.config.samebits_shards == 4


@pytest.mark.parametrize(("family", "changes"), DIVISIONS, ids=[d[0] for d in DIVISIONS])
def test_clipping_takes_the_whole_models_norm_and_keeps_the_ranks_together(family, changes):
    def body(g, model):
        gradients(model)
        whole = copy.deepcopy(model)
        for own, parameter in zip(whole.parameters(), model.parameters(), strict=True):
            own.data = parameter.grad.clone()
        state = full_state_dict(whole)
        wanted = torch.cat([state[name].flatten() for name, _ in model.named_parameters()])
        norm = sb.clip_grad_norm_(model, 0.5)
        assert norm.item() == pytest.approx(wanted.double().norm().item(), rel=1e-6)
        assert norm > 1
        assert sb.clip_grad_norm_(model, 1.0).item() == pytest.approx(0.5, rel=2e-3)
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        return norm, model(IDS).logits

    first, *others = on_ranks(stock(family, **changes), 4, "cpu", body)
    assert all(all(map(same, first, other)) for other in others)


def test_clipping_on_one_rank_is_pytorchs_with_the_same_bits_on_any_device(device):
    models = [converted("qwen2", on) for on in (device, "cpu", "cpu")]
    for model in models:
        gradients(model)
    norms = [sb.clip_grad_norm_(model, 0.25) for model in models[:2]]
    assert same(*norms)
    theirs = torch.nn.utils.clip_grad_norm_(models[2].float().parameters(), 0.25)
    assert norms[0].item() == pytest.approx(theirs.item(), rel=1e-5)
    for ours, on_cpu, peer in zip(*(model.parameters() for model in models), strict=True):
        assert same(ours.grad, on_cpu.grad)
        assert error(on_cpu.grad, peer.grad) < 4e-3
    with pytest.raises(RuntimeError, match="model is a generator; pass the model itself"):
        sb.clip_grad_norm_(models[0].parameters(), 1.0)


@pytest.mark.parametrize("fused", [False, True])
def test_ranks_that_drift_apart_are_told_why(fused):
    def body(g, model):
        gradients(model)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        with torch.no_grad():
            model(IDS)
        torch.optim.SGD(model.parameters(), lr=1.0, fused=fused).step()
        with torch.no_grad(), pytest.raises(RuntimeError, match=r"use samebits\.clip_grad_norm_"):
            model(IDS)

    on_ranks(stock("llama"), 2, "cpu", body)


def test_ranks_notice_a_new_head_that_each_has_drawn():
    def body(g, model):
        model.set_output_embeddings(torch.nn.Linear(128, 300, False, dtype=torch.bfloat16))
        with pytest.raises(RuntimeError, match="each rank has initialized at random"):
            model(IDS)

    on_ranks(stock("llama"), 2, "cpu", body)


def data_parallel(g):
    ids, sampler = IDS.to(g.device), converted("qwen2", g.device, seed=1)
    whole = convert(masters("qwen2"), shards=4, compute_dtype=torch.bfloat16).to(g.device)
    sharded, replica = convert(masters("qwen2"), shards=4), copy.deepcopy(whole)
    mesh = init_device_mesh(g.device.type, (g.world_size,))
    for module in *sharded.model.layers, sharded:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    replica = torch.nn.parallel.DistributedDataParallel(replica)
    gradients(whole)
    norm = sb.clip_grad_norm_(whole, 0.5).item()
    for model in sharded, replica:
        result = model(ids, labels=ids)
        assert same(result.logits[0], expected("qwen2")[2])
        result.loss.backward()
        with torch.no_grad():  # which leaves FSDP2's root gathered
            model(ids)
        assert sb.clip_grad_norm_(model, 0.5).item() == pytest.approx(norm, rel=1e-3)
        assert sb.clip_grad_norm_(model, 0.5).item() == pytest.approx(0.5, rel=1e-4)
        assert differing(full_state_dict(model), masters("qwen2").state_dict()) == []
        model.zero_grad()
        own = ids[:, : 20 + g.rank]
        scored = sb.transformers.token_logprobs(model, own)
        assert same(scored[0], logprobs_of_logits(expected("qwen2")[2][: own.shape[1]], own[0]))
        scored.sum().backward()
        assert same(*g.all_gather(sb.clip_grad_norm_(model, 1.0)[None]))
    sharded.load_state_dict(state := sharded.state_dict())
    for model in sampler, convert(stock("qwen2", seed=1), g, shards=4):
        model.load_state_dict(state)
        assert same(model(ids).logits[0], expected("qwen2")[2])
    return True


@pytest.mark.parametrize("name", arrangements("gloo", "nccl"))
def test_fsdp_and_ddp_keep_the_bits_clip_and_hand_their_state_to_a_sampler(name):
    with arrange(name, 2) as ranks:
        assert ranks.run(data_parallel) == [True] * 2
