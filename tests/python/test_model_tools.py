"""Tools that look for `torch.nn.Linear` in a model, on a converted one."""

import copy
import gc
import io
import threading
import weakref

import pytest
import torch
from model_support import ROWS, VOCABULARY, converted, expected, on_ranks, stock
from support import same

import samebits as sb

IDS = ROWS[1][None]


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@torch.no_grad()
def test_resized_head_still_runs_on_samebits(family):
    model = converted(family)
    model.resize_token_embeddings(VOCABULARY + 20, mean_resizing=False)
    assert type(model.lm_head) is sb.nn.Linear
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (family == "qwen2")
    logits = model(IDS).logits[0]
    assert logits.shape[1] == VOCABULARY + 20
    assert same(logits[:, :VOCABULARY], expected(family)[1])


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_init_weights_draws_each_ranks_part_of_what_the_stock_model_draws(family):
    seeding = threading.Lock()  # the ranks are threads, and share the generator

    def initialized(model):
        for module in model.modules():
            module._is_hf_initialized = False
        with seeding, torch.random.fork_rng([]):
            torch.manual_seed(1)
            model.init_weights()
        return model

    whole = initialized(stock(family)).state_dict()
    assert not same(whole["lm_head.weight"], stock(family).lm_head.weight)

    def body(g, model):
        drawn = copy.deepcopy(initialized(model).state_dict())
        model.load_state_dict(whole)
        assert [
            name for name, own in model.state_dict().items() if not same(own, drawn[name])
        ] == []

    for world in 1, 2:
        on_ranks(stock(family), world, "cpu", body)


@torch.no_grad()
def test_model_can_be_pickled_whole():
    torch.save(converted("qwen2"), file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert same(model(IDS).logits[0], expected("qwen2")[1])


def test_a_copy_sets_its_own_head_and_a_deleted_model_is_freed_at_once():
    original = converted("llama")
    model, head = copy.deepcopy(original), torch.nn.Linear(128, 5)
    model.set_output_embeddings(new_embeddings=head)
    assert (model.lm_head is head, original.lm_head is head) == (True, False)
    weight = weakref.ref(model.model.embed_tokens.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_buffers_that_a_user_has_put_on_a_projection_follow_the_model():
    model = stock("llama")
    model.lm_head.register_buffer("calls", torch.tensor(0))
    model.lm_head.register_buffer("mean", torch.ones(3))
    head = sb.transformers.convert(model).half().lm_head
    assert (head.calls.dtype, head.mean.dtype) == (torch.int64, torch.float16)


def test_head_that_is_already_samebits_is_left_alone():
    model = stock("llama")
    model.value_head = sb.nn.Linear(128, 1, shards=2)
    assert sb.transformers.convert(model).value_head.shards == 2
