"""scaled_dot_product_attention under sb.mode()."""

import pytest
import torch
from attention_support import alone, error, padded, sequence
from model_support import ROWS, batch_of, stock
from support import same, to, values
from torch.nn.functional import scaled_dot_product_attention as sdpa

import samebits as sb
from samebits.ops._attention import keys_of_mask

# The kernel takes the first, and the others go in steps.
every_route = pytest.mark.parametrize(
    ("dtype", "dim"), [(torch.bfloat16, 64), (torch.float16, 24), (torch.float32, 64)], ids=str
)
CAUSAL = torch.ones(9, 20, dtype=torch.bool).tril()
HOLES = (torch.arange(40).view(2, 1, 1, 20) % 7 != 3) & torch.ones(9, 20).tril(11).bool()


@pytest.mark.parametrize("inference", [False, True])
def test_mode_gives_the_bits_of_attention_and_lines_up_the_first_query(device, inference):
    q, k, v = sequence(150, device=device)
    with sb.mode(), torch.inference_mode(inference):
        assert same(sdpa(q, k, v, enable_gqa=True), alone(q, k, v, causal=False))
        whole = sdpa(q, k, v, is_causal=True, scale=0.2, enable_gqa=True)
        assert same(whole, alone(q, k, v, scale=0.2))
        assert same(sdpa(q[:, :9], k, v, None, 0, True, scale=0.2, enable_gqa=True), whole[:, :9])


@every_route
@pytest.mark.parametrize(
    ("leading", "keys", "options"),
    [
        ([(2, 4)] * 3, 20, {"is_causal": True}),
        ([(2, 4)] * 3, 5, {"is_causal": True, "scale": -0.3}),
        ([(2, 4), (2, 2), (1, 1)], 20, {"enable_gqa": True, "attn_mask": CAUSAL}),
        ([(2, 1), (2, 4), (4,)], 20, {"attn_mask": HOLES}),
        ([(3, 2, 2)] * 3, 20, {"attn_mask": HOLES[:, :, -1:]}),
        ([(2, 4)] * 3, 20, {"attn_mask": torch.where(HOLES, 0, -torch.inf)}),
        ([()] * 3, 20, {"attn_mask": CAUSAL.triu(-2).cummax(0)[0]}),
        ([(2, 4), (2, 2), (2, 2)], 20, {"enable_gqa": True, "attn_mask": CAUSAL.triu(-3)}),
        ([(2, 4)] * 3, 20, {"attn_mask": HOLES.triu(6)}),
    ],
)
def test_mode_agrees_with_pytorch_and_so_do_its_gradients(
    device, dtype, dim, leading, keys, options
):
    q, k, v = (
        values((*shape, tokens, dim), dtype, seed=seed)
        for seed, (shape, tokens) in enumerate(zip(leading, (9, keys, keys), strict=True))
    )

    def with_gradients(where, wide):
        inputs = [x.to(where, wide).detach().requires_grad_() for x in (q, k, v)]
        own = dict(options)
        if "attn_mask" in own:
            mask = own["attn_mask"]
            own["attn_mask"] = mask.to(where, wide if mask.is_floating_point() else None)
        if wide == torch.float64 and own.get("scale", 0) < 0:  # PyTorch's mask would change sign
            result = sdpa(-inputs[0], *inputs[1:], **own | {"scale": -own["scale"]})
        else:
            result = sdpa(*inputs, **own)
        return to("cpu", result, *torch.autograd.grad(result.sin().sum(), inputs))

    wanted = with_gradients("cpu", torch.float64)
    with sb.mode():
        got = with_gradients(device, dtype)
    assert [x.shape for x in got] == [x.shape for x in wanted]
    assert max(map(error, got, wanted)) < 4 * torch.finfo(dtype).eps


@every_route
def test_query_is_the_same_alone_decoded_and_padded_beside_nan(device, dtype, dim):
    q, k, v = sequence(70, 2, 2, dim, dtype, device=device)
    v[1, 60, 3] = torch.inf
    starts = [13, 0]
    real = (torch.arange(90) - torch.tensor(starts)[:, None]).to(device)
    real = (real >= 0) & (real < 70)
    mask = (real[:, None] & real.new_ones(90, 90).tril())[:, None]
    with sb.mode():
        whole = sdpa(*to("cpu", q, k, v), is_causal=True)
        assert same(sdpa(q[:, 50:51], k[:, :51], v[:, :51]), whole[:, 50:51])
        batch = sdpa(*(padded([x, x], 90, starts) for x in (q, k, v)), mask)
    assert whole.isnan().sum() == 10
    assert same(batch[0, :, 13:83], whole)
    assert same(batch[1, :, :70], whole)
    assert not batch[0, :, :13].any()


@every_route
def test_query_in_a_window_is_the_same_decoded_from_a_cache_that_drops_keys(device, dtype, dim):
    q, k, v = sequence(200, 4, 2, dim, dtype, device=device)
    starts, options = [13, 0], {"enable_gqa": True}
    real = (torch.arange(230) - torch.tensor(starts)[:, None]).to(device)
    real = (real >= 0) & (real < 200)
    window = real.new_ones(230, 230).tril().triu(-20)
    with sb.mode():
        batch = (padded([x, x], 230, starts) for x in (q, k, v))
        batch = sdpa(*batch, (real[:, None] & window)[:, None], **options)
        assert same(batch[0, :, 13:213], batch[1, :, :200])
        for i in 5, 21, 140, 199:
            own, kept = q[:, i : i + 1], slice(max(i - 20, 0), i + 1)
            assert same(sdpa(own, k[:, kept], v[:, kept], **options), batch[1, :, i : i + 1])
            assert same(sdpa(own, k, v, window[i, :200], **options), batch[1, :, i : i + 1])


@pytest.mark.gpu
def test_additive_mask_is_read_in_a_kernel_that_inductor_makes():
    mask = torch.where(HOLES, 0, -torch.inf).cuda()
    read = torch.compile(lambda mask: keys_of_mask("test", mask, 2, 9, 20).keys_seen)
    assert torch.equal(read(mask).cpu(), HOLES[:, 0].sum(-1))


def test_mode_refuses_what_it_cannot_express(device):
    q, k, v = (x[None] for x in sequence(9, 2, 2, device=device))
    causal = CAUSAL[:, :9].to(device)
    with sb.mode():
        for words, options in [
            ("cannot express this mask", {"attn_mask": causal & ~causal.tril(-2).triu(-3)}),
            ("cannot express this mask", {"attn_mask": torch.stack([causal, causal.tril(-1)])}),
            ("values other than 0 and -inf", {"attn_mask": causal.to(q.dtype)}),
            ("requires a gradient", {"attn_mask": q.new_zeros(9, 9).requires_grad_()}),
            ("dropout_p=0.1", {"dropout_p": 0.1}),
        ]:
            with pytest.raises(RuntimeError, match=f"scaled_dot_product_attention: .*{words}"):
                sdpa(q, k, v, **options)
        with pytest.raises(RuntimeError, match="same dtype"):  # in PyTorch's own words
            sdpa(q, k.half(), v)


@torch.no_grad()
def test_stock_model_attends_the_same_in_a_padded_batch(device):
    model, results = stock("qwen2").to(device), []
    model.model.layers[0].self_attn.register_forward_hook(lambda *call: results.append(call[2][0]))
    ids, mask = batch_of(ROWS, "left", device)
    with sb.mode():
        model(ids, mask, (mask.cumsum(1) - 1).clamp(min=0))
        model(ROWS[2][None].to(device))
    assert same(results[0][2, -33:], results[1][0])
