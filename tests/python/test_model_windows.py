"""Layers with a sliding window, and the caches that drop their old keys."""

import pytest
import torch
from attention_support import error
from model_support import ROWS, WINDOW, batch_of, converted, expected, stock
from support import same
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import DynamicCache, StaticCache

import samebits as sb

ROW = ROWS[0][None]
CACHES = {
    "dynamic": lambda config: DynamicCache(config=config),
    "static": lambda config: StaticCache(config, 150),
}
every_cache = pytest.mark.parametrize("cache_for", CACHES.values(), ids=CACHES)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "smollm3"])
@torch.no_grad()
def test_layer_types_say_which_layers_have_the_window(family):
    kinds = ["full_attention", "sliding_attention"]
    model = stock(family, use_sliding_window=True, sliding_window=WINDOW, layer_types=kinds)
    dtype, rounded, exact = model.dtype, model(ROW).logits, model.double()(ROW).logits
    logits = sb.transformers.convert(model.to(dtype), shards=4)(ROW).logits
    assert error(logits, exact) < 1.5 * error(rounded, exact)
    assert same(logits[0, :WINDOW], expected(family)[0][:WINDOW])
    assert not same(logits[0, WINDOW], expected(family)[0][WINDOW])


@every_cache
@torch.no_grad()
def test_row_is_the_same_in_any_chunks_while_the_cache_fills_and_drops(device, cache_for):
    model = converted("gemma2", device)
    cache = cache_for(model.config)
    chunks = ROW.to(device).split([1, 5, 1, WINDOW - 8, 1, 1, 1, 2, 70, 1, 28, 1, 1, 11], 1)
    logits = [model(chunk, None, None, cache).logits for chunk in chunks]
    assert same(torch.cat(logits, 1)[0], expected("gemma2")[0])
    assert cache.get_seq_length() == 140
    assert cache.layers[0].keys.shape[2] <= WINDOW


@every_cache
@torch.no_grad()
def test_cache_that_has_kept_padding_in_place_of_keys_is_refused(cache_for):
    model, (ids, mask) = converted("mistral"), batch_of(ROWS, "right", "cpu")
    model(ids, mask, None, cache := cache_for(model.config))
    with pytest.raises(RuntimeError, match=r"dropped keys that a token still sees.*on the left"):
        model(ids[:, :1], torch.cat([mask, mask[:, :1]], 1), None, cache)


@torch.no_grad()
def test_other_caches_and_masks_that_would_lose_keys_are_refused():
    model, cache = converted("mistral"), DynamicCache(config=stock("mistral").config)
    model(ROW, None, None, cache)
    with pytest.raises(RuntimeError, match="four dimensions cannot say how many keys"):
        model(ROW[:, :1], torch.ones(1, 1, 1, WINDOW, dtype=torch.bool), None, cache)
    with pytest.raises(RuntimeError, match="has dropped keys"):
        converted("mistral", sliding_window=None)(ROW[:, :1], None, None, cache)
    cache.layers[0].__class__ = type("Custom", (type(cache.layers[0]),), {})
    with pytest.raises(RuntimeError, match="has a Custom, and samebits cannot tell"):
        model(ROW[:, :1], None, None, cache)
    model(ROW[:, :8], None, None, small := StaticCache(model.config, 8))
    with pytest.raises(RuntimeError, match="has dropped keys"):
        model(ROW[:, :1], None, None, small)
    with pytest.raises(RuntimeError, match="used by a converted model"):
        stock("mistral")(ROW[:, :1], None, None, small)


@every_cache
@pytest.mark.parametrize("count", [1, 10])
def test_checkpointed_layer_sees_the_keys_that_have_since_been_dropped(cache_for, count):
    def gradients(checkpoints):
        model = converted("mistral")
        cache = cache_for(model.config)
        for index, layer in enumerate(model.model.layers if checkpoints else ()):
            model.model.layers[index] = checkpoint_wrapper(layer)
        with torch.no_grad():
            model(ROW[:, :130], None, None, cache)
        model(ROW[:, 130 : 130 + count], None, None, cache).logits.float().square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert all(map(same, gradients(True), gradients(False)))
