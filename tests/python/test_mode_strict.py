"""PyTorch's ways around the mode: those that it closes, and those that `strict` refuses."""

import pytest
import torch
import torch.nn.functional as F
from model_support import ROWS, batch_of, converted, expected, stock
from support import same, values
from torch import nn

import samebits as sb


def called(module, device, dtype, call=lambda module, x: module(x)):
    torch.manual_seed(0)
    module = module().to(device, dtype).eval()
    return lambda x: call(module, x)


def attended(**options):
    return lambda module, x: module(x, x, x, **options)[0]


def first_result(module, x):
    return module(x)[0]


def encoder_layer():
    return nn.TransformerEncoderLayer(256, 4, 512, batch_first=True)


def with_padding(module, x):
    return module(x, src_key_padding_mask=torch.arange(8, device=x.device).expand(len(x), 8) > 5)


MODULES = {
    "attention": (lambda: nn.MultiheadAttention(256, 4, batch_first=True), attended()),
    "attention without weights": (
        lambda: nn.MultiheadAttention(256, 4, batch_first=True),
        attended(need_weights=False),
    ),
    "encoder layer": (encoder_layer, lambda module, x: module(x)),
    "padded encoder": (lambda: nn.TransformerEncoder(encoder_layer(), 1), with_padding),
    "lstm": (lambda: nn.LSTM(256, 64, batch_first=True), first_result),
    "gru": (lambda: nn.GRU(256, 64, batch_first=True), first_result),
    "rnn": (lambda: nn.RNN(256, 64, batch_first=True), first_result),
    "bilinear": (lambda: nn.Bilinear(256, 256, 2), lambda module, x: module(x[:, 0], x[:, 1])),
}
PYTORCHS_OWN = ("native_multi_head", "transformer_encoder", "mkldnn_rnn", "cudnn_rnn", "_nested_")


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_fused_module_runs_on_samebits_and_is_the_same_in_any_batch(device, name, context):
    module, call = MODULES[name]
    run, x = (
        called(module, device, torch.float32, call),
        values((33, 8, 256), torch.float32).to(device),
    )
    with context(), sb.mode():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            whole = run(x)
        assert all(same(run(x[:rows]), whole[:rows]) for rows in (1, 2, 7))
    assert not [e.name for e in profile.events() if any(own in e.name for own in PYTORCHS_OWN)]
    assert torch.backends.mha.get_fastpath_enabled()
    assert torch.backends.mkldnn.enabled
    assert torch.backends.cudnn.enabled


# Of rows [..., 32, 16], and a matrix of that shape.
CONTRACTIONS = {
    "tensordot": lambda x, w: torch.tensordot(x, w, 2),
    "transposed tensordot": lambda x, w: torch.tensordot(x, w.T.contiguous(), ([-2, -1], [1, 0])),
    "tensordot with out": lambda x, w: torch.tensordot(x.mT, w.mT, 2, out=x.new_empty(0)),
    "inner": lambda x, w: torch.inner(x[..., 0], w[:, 0]),
    "vecdot": lambda x, w: torch.linalg.vecdot(x.flatten(-2), w.flatten()),
    "einsum": lambda x, w: torch.einsum("...ij,ij->...", x, w),
    "einsum of three": lambda x, w: torch.einsum("...i,ij,kj->...k", x[..., 0], w, w),
    "multi_dot": lambda x, w: torch.linalg.multi_dot([x[..., 0], w, w.T[:, :2]]),
}


@pytest.mark.parametrize("name", CONTRACTIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_contraction_of_one_row_has_the_bits_of_a_batch(device, name, dtype):
    x, w = (values(shape, dtype, seed=len(shape)).to(device) for shape in [(64, 32, 16), (32, 16)])
    contract = CONTRACTIONS[name]
    wanted = contract(x.double(), w.double())
    with sb.mode(strict=True):
        whole = contract(x, w)
        assert same(torch.stack([contract(row, w) for row in x]), whole)
        assert same(torch.cat([contract(row, w) for row in x.split(1)]), whole)
    assert (whole - wanted).norm() < 8 * torch.finfo(dtype).eps * wanted.norm()


def test_vdot_is_dot(device):
    x = values((2, 999), torch.float32).to(device)
    with sb.mode(strict=True):
        assert same(torch.vdot(*x), sb.matmul(*x))


def index(x):
    return torch.zeros(16, dtype=torch.long, device=x.device)


UNCOVERED = {
    "cumsum": lambda x: x.cumsum(1),
    "cumprod": lambda x: x.clone().cumprod_(1),
    "layer_norm": lambda x: F.layer_norm(x, (16,)),
    "group_norm": lambda x: F.group_norm(x, 2),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "convolution": lambda x: F.conv1d(x[None], x[:, :, None]),
    "avg_pool": lambda x: F.avg_pool1d(x, 4),
    "vector_norm": lambda x: F.normalize(x),
    "var": lambda x: x.var(1),
    "std": lambda x: x.std(),
    "logsumexp": lambda x: x.logsumexp(1),
    "nansum": lambda x: x.nansum(),
    "prod": lambda x: x.prod(1),
    "addbmm": lambda x: torch.addbmm(x, x[None], x[None]),
    "dist": lambda x: torch.cdist(x, x),
    "nll_loss": lambda x: F.cross_entropy(x, index(x)),
    "mse_loss": lambda x: F.mse_loss(x, x),
    "index_add": lambda x: x.index_add(0, index(x), x),
    "scatter_add": lambda x: x.scatter_add(0, index(x)[:, None], x),
    "index_put": lambda x: x.index_put((index(x),), x, accumulate=True),
    "embedding_bag": lambda x: F.embedding_bag(index(x)[None], x),
    "fft": lambda x: torch.fft.rfft(x),
    "mm: .*float64": lambda x: x.double() @ x.double(),
    "sum: .*float64": lambda x: x.double().sum(),
    "mm: .*sparse": lambda x: x.to_sparse() @ x,
}


@pytest.mark.parametrize("name", UNCOVERED)
def test_strict_mode_raises_at_an_uncovered_reduction(device, name):
    x = values((16, 16), torch.float32).to(device)
    with sb.mode():
        refusal = pytest.raises(RuntimeError, match=f"{name}.*drop strict=True")
        with sb.mode(strict=True), sb.mode(), refusal:
            UNCOVERED[name](x)
        assert UNCOVERED[name](x).numel() > 0


@pytest.mark.filterwarnings("ignore")  # of their deprecation
def test_strict_mode_raises_at_onednn_and_quantized_products():
    x, linear = torch.ones(2, 8), nn.Sequential(nn.Linear(8, 8))
    quantized = torch.ao.quantization.quantize_dynamic(linear, dtype=torch.qint8)
    for call in lambda: quantized(x), lambda: F.linear(x.to_mkldnn(), x.to_mkldnn()):
        with sb.mode(strict=True), pytest.raises(RuntimeError, match=r"linear.*drop strict=True"):
            call()


def test_strict_mode_allows_what_has_no_order_and_the_backward(device):
    def results():
        x = values((16, 16), torch.float32).to(device).requires_grad_()
        y = x.clone()
        y[index(x)[:1]] = 2.0
        yield from (y, x.amax(1), x.argmax(), x.sort()[0], x.topk(3)[0], x.cummax(1)[0], x.exp())
        yield from (index(x).cumsum(0), (x > 0).sum(), x.scatter(0, index(x)[:1, None], 1.0))
        yield x.scatter_reduce(0, index(x)[:, None], x, "amax")
        yield from (x.norm(torch.inf, dim=1), F.embedding_bag(index(x)[None], x, mode="max"))
        yield F.nll_loss(x, index(x), reduction="none")
        yield F.batch_norm(x, x.detach()[0], x.detach()[0].abs())
        yield torch.autograd.grad(x[index(x)].gather(0, index(x)[:, None]).sum(), x)[0]

    wanted = list(results())
    with sb.mode(strict=True):
        assert all(map(torch.equal, results(), wanted))


@torch.no_grad()
def test_strict_mode_refuses_eager_attention_with_left_padding_only(device):
    model = stock("qwen2").to(device)
    with sb.mode(strict=True):
        model(*batch_of(ROWS[1:], "left", device))
        model.set_attn_implementation("eager")
        model(*batch_of(ROWS[1:], "right", device))
        with pytest.raises(RuntimeError, match="left padding"):
            model(*batch_of(ROWS[1:], "left", device))


def test_converted_model_trains_under_the_strict_mode(device):
    model, (ids, mask) = converted("qwen3", device), batch_of(ROWS[1:], "left", device)
    with sb.mode(strict=True):
        logits = model(ids, mask).logits
        sb.log_softmax(logits).mean().backward()
    assert same(logits[1].detach(), expected("qwen3")[2])
