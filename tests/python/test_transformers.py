"""A converted model's logits are those of its rows alone, on one rank and on the CPU."""

import copy

import pytest
import torch
from attention_support import error
from model_support import (
    FAMILIES,
    ROWS,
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
from transformers import DynamicCache, StaticCache

import samebits as sb

every_family = pytest.mark.parametrize("family", FAMILIES)
every_world = pytest.mark.parametrize("world", [1, 2, 4])
STEPS = 4


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def assert_rows(logits, mask, family):
    assert same(logits[mask.bool()], torch.cat(expected(family)))


def prefill(model, cache, side):
    """All but the last STEPS tokens of each row, in two chunks. Right padding leaves holes."""
    ids, mask = batch_of([row[:-STEPS] for row in ROWS], side, model.device)
    logits = [
        model(ids[:, first:end], mask[:, :end], None, cache).logits
        for first, end in ((0, 130), (130, None))
    ]
    rest = torch.stack([row[-STEPS:] for row in ROWS]).to(model.device)
    return logits, rest, torch.cat([mask, torch.ones_like(rest)], 1)


@every_family
def test_logits_are_as_close_to_float64_as_the_stock_model(family):
    with choices_of(ours := converted(family)) as choices:
        ours(ROWS[0][None])
    model = routed_as(stock(family), choices)
    rounded = model(ROWS[0][None]).logits[0]
    exact = model.double()(ROWS[0][None]).logits[0]
    assert error(expected(family)[0], exact) < 1.1 * error(rounded, exact)


@every_family
@every_world
def test_logits_are_the_same_alone_padded_packed_and_decoded(device, family, world):
    expected(family)

    def body(g, model):
        assert same(model(ROWS[0][None].to(g.device)).logits[0], expected(family)[0])
        packed = torch.cat(ROWS).to(g.device).expand(2, -1)
        positions = torch.cat([torch.arange(len(row)) for row in ROWS]).to(g.device)
        for logits in model(packed, position_ids=positions[None]).logits:
            assert same(logits, torch.cat(expected(family)))
        for side in "left", "right":
            ids, mask = batch_of(ROWS, side, g.device)
            assert_rows(model(ids, mask, use_cache=False).logits, mask, family)
            caches = [DynamicCache(config=model.config), StaticCache(model.config, 600)]
            if side == "right" and any(caches[0].is_sliding):  # they would keep only padding
                caches = [DynamicCache()]
            for cache in caches:
                logits, rest, mask = prefill(model, cache, side)
                for step in range(STEPS):
                    so_far = mask[:, : 137 + step]
                    logits.append(model(rest[:, step, None], so_far, None, cache).logits)
                assert_rows(torch.cat(logits, 1), mask, family)

    on_ranks(stock(family), world, device, body)


@pytest.mark.parametrize("static", [False, True])
def test_decoding_needs_no_mask_and_takes_a_prepared_one(device, static):
    model, row = converted("qwen2", device), ROWS[2][None].to(device)
    cache = StaticCache(model.config, 50) if static else DynamicCache()
    logits = [model(part, None, None, cache).logits for part in row.split([30, 2, 1], 1)]
    assert same(torch.cat(logits, 1)[0], expected("qwen2")[2])
    ids, mask = batch_of(ROWS, "left", device)
    square = (mask[:, None] * mask.new_ones(140, 140).tril()).bool()[:, None]
    assert_rows(model(ids, square).logits, mask, "qwen2")


@pytest.mark.gpu
@every_family
@every_world
def test_logits_are_the_same_from_a_graph_and_follow_a_loaded_state(family, world):
    expected(family)
    state = stock(family).state_dict()

    def body(g, model):
        cache, graph = StaticCache(model.config, 600), torch.cuda.CUDAGraph()
        _, rest, mask = prefill(model, cache, "left")
        token = rest[:, :1].clone()
        with g.graph_capture() as capture, torch.cuda.graph(graph, stream=capture.stream):
            result = model(token, mask, None, cache).logits
        model.load_state_dict(state)
        cache.reset()
        logits = prefill(model, cache, "left")[0]
        for step in range(STEPS):
            token.copy_(rest[:, step, None])
            g.barrier()
            graph.replay()
            g.barrier()
            logits.append(result.clone())
        assert_rows(torch.cat(logits, 1), mask, family)

    on_ranks(stock(family, seed=1), world, "cuda", body)


@pytest.mark.parametrize(
    ("family", "world"),
    [("gemma2", 1), ("qwen2", 2), ("qwen3", 4), ("qwen2_moe", 2), ("qwen3_5_text", 1)],
)
def test_logits_are_the_same_compiled(device, family, world):
    torch.compiler.reset()
    expected(family)

    def body(g, model):
        compiled, cache = torch.compile(model, fullgraph=True), StaticCache(model.config, 600)
        logits, rest, mask = prefill(model, cache, "left" if any(cache.is_sliding) else "right")
        for step in range(STEPS):
            token = rest[:, step, None].clone(memory_format=torch.contiguous_format)
            logits.append(compiled(token, mask, None, cache).logits)
        assert_rows(torch.cat(logits, 1), mask, family)
        if world == 1:
            positions = torch.cat([torch.arange(len(row)) for row in ROWS]).to(g.device)[None]
            packed = compiled(torch.cat(ROWS).to(g.device)[None], position_ids=positions)
            assert same(packed.logits[0], torch.cat(expected(family)))

    with torch._dynamo.config.patch(recompile_limit=16):
        on_ranks(stock(family), world, device, body)


def generated(model, **options):
    ids, mask = batch_of(ROWS, "left", model.device)
    wanted = {"max_new_tokens": STEPS, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(ids, attention_mask=mask, **wanted, **options)
    return result.sequences[:, -STEPS:].tolist(), torch.stack(result.logits, 1).cpu().numpy()


def assert_one_pass_agrees(family, results):
    scorer = converted(family)
    for new, logits in results:
        for row, own_new, own_logits in zip(ROWS, new, logits, strict=True):
            text = torch.cat([row, torch.tensor(own_new[:-1])])
            scored = scorer(text[None], logits_to_keep=STEPS).logits[0]
            assert same(torch.from_numpy(own_logits), scored.float())


@pytest.mark.parametrize(
    ("family", "world", "options"),
    [
        ("llama", 4, {}),
        ("gemma2", 2, {}),
        ("gpt_oss", 2, {}),
        ("mistral", 1, {"cache_implementation": "static", "prefill_chunk_size": 100}),
        ("qwen2", 1, {"use_cache": False}),
        ("qwen3", 2, {"cache_implementation": "static", "prefill_chunk_size": 100}),
    ],
    ids=str,
)
def test_generate_gives_the_logits_of_one_pass(device, family, world, options):
    results = on_ranks(stock(family), world, device, lambda _, model: generated(model, **options))
    assert_one_pass_agrees(family, results)


def generated_by_a_process(g):
    model = sb.transformers.convert(stock("qwen2"), g, shards=4)
    return generated(model, cache_implementation="static")  # on a GPU, compiled and graphed


@pytest.mark.parametrize("name", arrangements("gloo", "gpu-processes"))
def test_processes_generate_the_logits_of_one_pass(name):
    with arrange(name, 2) as processes:
        assert_one_pass_agrees("qwen2", processes.run(generated_by_a_process))


@pytest.mark.parametrize(("kv_heads", "world"), [(2, 3), (3, 2)])
@torch.enable_grad()
def test_rank_whose_heads_straddle_two_heads_of_keys(kv_heads, world):
    model = stock("qwen3", num_attention_heads=6, num_key_value_heads=kv_heads)

    def step(model):
        result = model(ROWS[2][None], labels=ROWS[2][None])
        (100 * result.loss).backward()
        return result.logits.detach(), {name: p.grad for name, p in model.named_parameters()}

    logits, gradients = step(sb.transformers.convert(copy.deepcopy(model), shards=world))

    def body(g, own):
        own_logits, found = step(own)
        assert same(own_logits, logits)
        own.load_state_dict(gradients)
        assert max(error(found[name], wanted) for name, wanted in own.named_parameters()) < 1e-2

    on_ranks(model, world, "cpu", body, shards=world)


@every_family
@pytest.mark.parametrize(("world", "form"), [(1, "packed"), (2, "checkpointed"), (4, "padded")])
@torch.enable_grad()
def test_training_step_has_the_gradients_of_the_stock_model(device, family, world, form):
    ids, mask = batch_of(ROWS[1:], "right", "cpu")
    arguments = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask == 1, -100)}
    padded = arguments
    if form == "packed":
        ids, positions = torch.cat(ROWS[1:])[None], mask.cumsum(1)[mask == 1][None] - 1
        labels = ids.where(positions > 0, -100)
        arguments = {"input_ids": ids, "position_ids": positions, "labels": labels}

    def gradients(model, arguments=arguments):
        if form == "checkpointed":
            model.gradient_checkpointing_enable()
        own = {name: value.to(model.device) for name, value in arguments.items()}
        (100 * model.train()(**own, use_cache=False).loss).backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    # Some stock models let a packed sequence see the one before it: the hybrid ones, and gpt-oss in
    # transformers 5.17.
    with choices_of(ours := converted(family)) as choices, torch.no_grad():
        ours(**padded)
    exact, rounded = (
        gradients(routed_as(m, choices), padded) for m in (stock(family).float(), stock(family))
    )

    def body(g, model):
        found = gradients(model)
        assert found.keys() == exact.keys()
        model.float().load_state_dict(exact, strict=False)  # which takes this rank's part of each
        for name, wanted in model.named_parameters():
            assert error(found[name], wanted) < 2.5 * error(rounded[name], exact[name]), name

    on_ranks(stock(family), world, device, body)
