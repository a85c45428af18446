"""Rows that are packed in each of transformers' ways, and ranks that are given other tokens."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import error
from model_support import ROWS, converted, expected, on_ranks, stock, tokens
from ranks import arrange, arrangements
from support import same
from transformers import DataCollatorWithFlattening, DynamicCache, StaticCache

import samebits as sb
from samebits.distributed._heap import HeapTransport

PACKED = torch.cat(ROWS[1:])[None]
POSITIONS = torch.cat([torch.arange(len(row)) for row in ROWS[1:]])[None]
OFFSETS = torch.tensor([0, 9, 42], dtype=torch.int32)
BY_OFFSETS = {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}
ONES = torch.ones_like(PACKED)


def on(device, arguments):
    return {k: v.to(device) if isinstance(v, torch.Tensor) else v for k, v in arguments.items()}


def flattened():
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_position_ids=False)
    return collate([{"input_ids": row.tolist()} for row in ROWS[1:]])


@pytest.mark.parametrize("cache", [None, "dynamic", "static"])
@pytest.mark.parametrize(
    "packing",
    [
        flattened,
        lambda: BY_OFFSETS | {"attention_mask": ONES},
        lambda: BY_OFFSETS | {"position_ids": POSITIONS},
        lambda: {"position_ids": POSITIONS, "attention_mask": ONES},
        lambda: {"position_ids": POSITIONS.int(), "attention_mask": ONES.bool()},
        lambda: {"position_ids": POSITIONS},
    ],
)
@torch.no_grad()
def test_packed_rows_do_not_see_one_another(device, packing, cache):
    model, arguments = converted("qwen3", device), on(device, {"input_ids": PACKED, **packing()})
    store = {"dynamic": DynamicCache(), "static": StaticCache(model.config, 50)}.get(cache)
    positional = [arguments.pop(k, None) for k in ("input_ids", "attention_mask", "position_ids")]
    logits = model(*positional, store, **arguments).logits
    assert same(logits[0], torch.cat(expected("qwen3")[1:]))


def packed_and_padded(device):
    """Two packed rows, with padding at either end and a hole."""
    hole = [PACKED[0, :20], torch.zeros(3, dtype=torch.long), PACKED[0, 20:]]
    ids = torch.stack([F.pad(PACKED[0], (5, 0)), F.pad(torch.cat(hole), (0, 2))])
    positions = torch.zeros_like(ids).masked_scatter(ids != 0, POSITIONS.repeat(1, 2))
    return ids.to(device), (ids != 0).long().to(device), positions.to(device)


def test_packed_rows_may_have_padding_and_have_their_gradients(device):
    def gradients(*arguments):
        model = converted("llama", device)
        logits = model(*arguments).logits[arguments[0] != 0]
        assert same(logits.detach(), torch.cat(expected("llama")[1:] * 2))
        logits.float().square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    plain = gradients(PACKED.expand(2, -1).to(device), None, POSITIONS.to(device))
    assert max(map(error, gradients(*packed_and_padded(device)), plain)) < 1e-2


@torch.no_grad()
def test_compiled_model_finds_the_packing_without_a_branch(device):
    torch.compiler.reset()
    model, (ids, mask, positions) = converted("qwen2", device), packed_and_padded(device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for own in positions, mask.cumsum(1):
        assert same(compiled(ids, mask, own).logits, model(ids, mask, own).logits)


@torch.no_grad()
def test_positions_that_skip_or_repeat_beside_a_mask_are_one_sequence():
    model, positions = converted("qwen2"), torch.tensor([[0, 1, 2, 2, 7, 8, 5, 6, 9]])
    causal = torch.ones(9, 9).tril().bool()[None, None]
    logits = (model(ROWS[1][None], mask, positions).logits for mask in (ONES[:, :9], causal))
    assert same(*logits)


@torch.no_grad()
def test_packing_that_cannot_be_kept_is_refused():
    model, cache = converted("qwen2"), DynamicCache()
    model(ROWS[1][None], None, None, cache)
    assert model(PACKED[:, :3], None, torch.tensor([[9, 9, 10]]), cache).logits.isfinite().all()
    square, packed = torch.ones(42, 42).tril().bool()[None, None], DynamicCache()
    model(PACKED, None, POSITIONS, packed)
    own = model(PACKED, position_ids=POSITIONS).past_key_values
    for words, call in [
        ("need an empty cache", lambda: model(PACKED, None, POSITIONS, cache)),
        ("cannot be continued", lambda: model(PACKED[:, :1], None, None, packed)),
        (
            "cannot be continued",
            lambda: model(PACKED[:, :1], F.pad(ONES, (0, 1), value=1), None, own),
        ),
        ("need an empty cache", lambda: model(PACKED, None, None, cache, **BY_OFFSETS)),
        ("must be equal", lambda: model(PACKED, cu_seq_lens_q=OFFSETS)),
        ("must be equal", lambda: model(PACKED, cu_seq_lens_q=OFFSETS, cu_seq_lens_k=2 * OFFSETS)),
        ("rise from 0", lambda: model(PACKED[:, :30], **BY_OFFSETS)),
        (
            "counting all padding",
            lambda: model(F.pad(PACKED, (2, 0)), F.pad(ONES, (2, 0)), **BY_OFFSETS),
        ),
        ("not both", lambda: model(PACKED, square, **BY_OFFSETS)),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()


@torch.no_grad()
def given_other_inputs(g):
    model, ids = sb.transformers.convert(stock("qwen2"), g, shards=4), ROWS[1][None].to(g.device)
    other, places = tokens(9, g.rank)[None].to(g.device), torch.arange(9, device=g.device)[None]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for words, call in [
        ("tokens", lambda: model(other)),
        ("tokens", lambda: model(ids[:, g.rank :])),
        ("tokens", lambda: model(inputs_embeds=model.model.embed_tokens(other))),
        ("tokens", lambda: compiled(other)),
        ("tokens", lambda: model(inputs_embeds=model.model.embed_tokens(ids).roll(g.rank, -1))),
        ("masks", lambda: model(ids, places >= g.rank)),
        ("positions", lambda: model(ids, None, places + g.rank)),
    ]:
        with pytest.raises(RuntimeError, match=f"ranks 0 and 1 were given different {words}"):
            call()
    refusal = pytest.raises(RuntimeError, match="different embeddings")
    with model.model.embed_tokens.register_forward_hook(lambda *call: call[2] + g.rank), refusal:
        model(ids)
    return same(model(ids).logits[0], expected("qwen2")[1])


@pytest.mark.parametrize("name", arrangements("cpu-threads", "gloo", "gpu-streams", "nccl"))
def test_ranks_that_are_given_other_inputs_all_raise_and_can_go_on(name):
    torch.compiler.reset()
    expected("qwen2")
    with arrange(name, 2) as ranks:
        assert ranks.run(given_other_inputs) == [True] * 2


@torch.no_grad()
def test_generate_raises_if_ranks_draw_other_last_tokens():
    def body(g, model):
        def ban(_, scores):
            return scores.index_fill(1, torch.arange(g.rank, 300, 2), -torch.inf)

        with pytest.raises(RuntimeError, match="different tokens"):
            model.generate(ROWS[1][None], max_new_tokens=1, logits_processor=[ban])

    on_ranks(stock("qwen2"), 2, "cpu", body)


@pytest.mark.gpu
@torch.no_grad()
def test_captured_step_does_not_compare_its_inputs(monkeypatch):
    def body(g, model):
        ids, graph = ROWS[1][None].cuda(), torch.cuda.CUDAGraph()
        model(ids)
        with g.graph_capture() as capture, torch.cuda.graph(graph, stream=capture.stream):
            model(ids)

    gathers, gather = [], HeapTransport.all_gather
    monkeypatch.setattr(HeapTransport, "all_gather", lambda *a: gathers.append(gather(*a)))
    on_ranks(stock("qwen2"), 2, "cuda", body)
    assert len(gathers) == 2  # of each rank's eager call
