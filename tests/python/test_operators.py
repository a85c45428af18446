"""What holds of every operator in `torch.ops.samebits`."""

import pytest
import torch
from support import values

import samebits as sb
import samebits.ops._embedding  # which only a model would import
from samebits.ops._activations import ACTIVATIONS

OPS = torch.ops.samebits
TOKEN = sb.ops._quantized.NUMBERS["token"]
NO_INDICES = [None] * 7
QKV = [(1, 2, 5, 64)] * 3


class Given:
    """Stands for an argument that depends on the device or the group."""

    def __init__(self, make):
        self.make = make


def plain(shape):
    return Given(lambda g: values(shape, torch.bfloat16).to(g.device))


def quantized(shape):
    def part(name):
        return Given(lambda g: getattr(sb.quantize(plain(shape).make(g), "token"), name))

    return [part("data"), part("scale"), TOKEN]


def constant(x):
    return Given(lambda g: x.to(g.device))


def sums(*shape):
    def zeros(*sizes):
        return Given(lambda g: torch.zeros(sizes, dtype=torch.int64, device=g.device))

    return [zeros(*shape), zeros(1), -44]


FRESH = Given(lambda g: torch.ones(5, device=g.device))
NUMBER = Given(lambda g: g._number)
GROUP = [NUMBER, 1]
PRODUCT = [None, 0, (8, 16), None, 0, (8,), 2, torch.bfloat16, True]
NORM = [plain((16,)), 1e-6, plain((5, 16)), TOKEN, None, True]
TOKENS, ONES = constant(torch.arange(5)), constant(torch.ones(5))
SCORED = [TOKENS, None, constant(torch.full((5, 2), 9.0)), ONES, ONES, ONES]
SINKS = Given(lambda g: torch.ones(2, device=g.device, requires_grad=True))
LSE, WINDOWED = constant(torch.ones(1, 5, 2)), [True, 3, None, 5.0]
OFFSETS, PLACES = (
    constant(torch.tensor([0, 2, 5])),
    constant(torch.tensor([[0, 2], [3, 1], [4, -1]])),
)
WEIGHTS = Given(lambda g: torch.ones(3, 2, device=g.device, requires_grad=True))
GATHERED = [constant(torch.tensor([0, 1, 0, 1, 2])), PLACES]
DELTA_SHAPES = [(5, 1, 8), (5, 1, 8), (5, 2, 16), (5, 2), (5, 2), (2,), (2,)]
DELTA, SLOTS = list(map(plain, DELTA_SHAPES)), constant(torch.tensor([1, 0]))
STATES = Given(lambda g: torch.ones(2, 2, 8, 16, device=g.device))
GATED = [name for name, activation in ACTIVATIONS.items() if activation.is_gated]
# A shape stands for a tensor that requires a gradient.
SAMPLES = {
    **{name: [(5, 16)] for name in ACTIVATIONS},
    **{f"{name}_quantized": [plain((5, 16)), TOKEN, None] for name in ACTIVATIONS},
    **{
        f"{name}_gradient": [(5, 8 if activation.is_gated else 16), (5, 16)]
        for name, activation in ACTIVATIONS.items()
    },
    **{f"{name}_apart": [(5, 16)] * 2 for name in GATED},
    **{f"{name}_apart_gradient": [(5, 16)] * 3 for name in GATED},
    "adamw": [*map(plain, [(5,), (5,)]), *[FRESH] * 3, None, 1, 0.1, 0.9, 0.9, 0.0, 0.0, False],
    "add_norm_terms": [*sums(1, 16), *map(plain, [(5, 16), (5, 16), (16,)]), None, 0.0, True, True],
    "add_products": [*sums(3, 8, 16), plain((5, 8)), plain((5, 16)), PLACES, PLACES],
    "row_checksums": [sums(2, 5)[0], 1, plain((5, 4)), constant(torch.tensor([[3, -5]]))],
    "add_rows": [*sums(9, 16), plain((5, 16)), TOKENS, plain((5, 16))],
    "add_squares": [sums(3)[0], plain((5, 16)), constant(torch.tensor([8.0]))],
    "add": [(5, 16), (5, 16)],
    "add_rms_norm": [(5, 16), (5, 16), None, 1e-6],
    "add_rms_norm_quantized": [*map(plain, [(5, 16), (5, 16), (16,)]), 1e-6, TOKEN, None],
    "addmm": [(8,), (5, 16), (16, 8), 0.5, 2.0, None],
    "affine_norm": [(5, 16), None, (16,), (16,), 1e-5, True, True],
    "affine_norm_quantized": [
        *map(plain, [(5, 16), (5, 16), (16,)]),
        None,
        1e-5,
        False,
        True,
        TOKEN,
        None,
    ],
    "all_gather": [(5, 16), *GROUP],
    "all_reduce": [(5, 16), *GROUP, True],
    "attention": [
        *QKV,
        SINKS,
        None,
        constant(torch.tensor([4])),
        *NO_INDICES[1:],
        *WINDOWED,
        False,
    ],
    "attention_gradients": [
        *[*map(plain, QKV), constant(torch.ones(2)), None, *NO_INDICES, *WINDOWED, True],
        *[plain(QKV[0]), LSE, plain(QKV[0]), LSE],
    ],
    "attention_out": [*map(plain, QKV), None, None, *NO_INDICES, *WINDOWED, LSE, plain(QKV[0])],
    "combine": [(5, 16), WEIGHTS, PLACES, OFFSETS, 2],
    "combine_gradient": [
        plain((3, 16)),
        plain((5, 16)),
        constant(torch.ones(3, 2)),
        PLACES,
        OFFSETS,
    ],
    "dequantize": [*quantized((5, 16)), torch.float32],
    "embedding": [TOKENS, (9, 16), 3],
    "embedding_gradient": [plain((5, 16)), TOKENS, TOKENS, 9],
    "gated_delta_rule": [
        *DELTA_SHAPES,
        Given(lambda g: STATES.make(g).requires_grad_()),
        *[OFFSETS, 2, None, True, True],
    ],
    "gated_delta_rule_gradient": [DELTA[2], STATES, *DELTA, STATES, OFFSETS, 2, None, True],
    "gated_delta_rule_in_pool": [*DELTA, STATES, OFFSETS, SLOTS, SLOTS, 2, 0.5, True],
    "gather_rows": [plain((5, 16)), TOKENS],
    "grouped_linear": [
        *[(3, 16), (2, 8, 16), (2, 8), OFFSETS, *GATHERED],
        *[None, None, torch.bfloat16, False, True],
    ],
    "grouped_weight_gradient": [(5, 8), (5, 16), OFFSETS],
    "heap_all_gather": [plain((5, 16)), plain((5, 16)), NUMBER],
    "heap_all_reduce": [plain((5, 16)), plain((5, 16)), NUMBER, False],
    "heap_linear": [
        plain((5, 16)),
        None,
        0,
        plain((8, 16)),
        None,
        0,
        None,
        2,
        torch.bfloat16,
        True,
        NUMBER,
    ],
    "heap_reduce_scatter": [plain((5, 16)), plain((5, 16)), NUMBER, False],
    "heap_reduce_scatter_norm": [plain((5, 16)), *NORM, NUMBER, False],
    "linear": [(2, 5, 16), (8, 16), (8,), 2, None],
    "linear_quantized": [(5, 128), None, 0, *quantized((8, 128)), (8,), 1, torch.bfloat16],
    "log_softmax": [(5, 16), -1, None],
    "log_softmax_gradient": [(5, 16), (5, 16), -1, torch.bfloat16],
    "logprobs": [(5, 16), TOKENS, None, 0.7, True],
    "logprobs_gradient": [plain((5, 16)), *SCORED, 0.7, 2, torch.bfloat16],
    "matmul": [(2, 5, 16), (16, 8), 2, torch.float32],
    "matmul_out": [plain((5, 16)), plain((16, 8)), 1, plain((5, 8))],
    "mean": [(5, 16), torch.float32],
    "norm_gradient": [(5, 16), (5, 16), (16,), (5, 16), 1e-6, True, True, True],
    "parallel_linear": [(5, 16), *PRODUCT, *GROUP],
    "quantize": [plain((5, 16)), TOKEN, None],
    "read_sums": [*sums(5, 16), torch.bfloat16],
    "reduce_scatter": [(5, 16), *GROUP, False],
    "reduce_scatter_norm": [plain((5, 16)), *GROUP, *NORM, False],
    "replicated": [(5, 16), *GROUP, True],
    "require_alike": ["tokens", Given(lambda g: [torch.arange(3, device=g.device)]), *GROUP],
    "rms_norm": [(5, 16), (16,), 1e-6],
    "rms_norm_quantized": [plain((5, 16)), plain((16,)), 1e-6, TOKEN, None],
    "rope": [
        (1, 3, 2, 8),
        (1, 3, 1, 8),
        constant(torch.arange(3)[None]),
        constant(torch.ones(4)),
        1.5,
    ],
    "rope_and_cache": [
        *map(plain, [(1, 3, 2, 32), *[(1, 3, 1, 32)] * 2, *[(2, 4, 1, 32)] * 2]),
        *map(constant, [torch.tensor([[5, -1, 0]]), torch.arange(3)[None], torch.ones(16)]),
        *[1.5, plain((32,)), plain((32,)), 1e-6, False],
    ],
    "route": [(5, 16), None, 3, False, False, 2.0],
    "sample": [
        (2, 16),
        *map(constant, [torch.arange(2), torch.arange(2), torch.tensor([0.0, 0.7])]),
        *[None, None, None, 1.0, 5, 0.9, 0.0, True],
    ],
    "scaled": [(5, 16), 3.3],
    "short_convolution": [(5, 16), (16, 4), (2, 3, 16), OFFSETS, 2],
    "short_convolution_gradient": [
        *map(plain, [(5, 16), (2, 3, 16), (5, 16), (16, 4), (2, 3, 16)]),
        *[OFFSETS, 2, False],
    ],
    "short_convolution_in_pool": [
        *map(plain, [(5, 16), (16, 4), (2, 3, 16)]),
        *[OFFSETS, SLOTS, SLOTS, 2],
    ],
    "softcap": [(5, 16), 2.0],
    "softcap_gradient": [(5, 16), (5, 16), 2.0, torch.bfloat16],
    "softmax": [(5, 16), 0, torch.float32],
    "softmax_gradient": [(5, 16), (5, 16), 0, torch.bfloat16],
    "sort_by_expert": [PLACES, 1, 3],
    "sum": [(5, 16), None],
    "sum_parts": [plain((5, 16)), plain((3, 5, 16)), True],
    "summed": [(5, 16), *GROUP],
    "token_logprobs": [(5, 16), (9, 16), TOKENS, ONES, 1.0, False, torch.float32, 2.0],
    "token_logprobs_gradient": [
        *map(plain, [(5, 16), (9, 16)]),
        *SCORED,
        0.7,
        None,
        2.0,
        True,
        False,
    ],
}


def arguments_of(name, g):
    def made(x):
        if isinstance(x, tuple):
            return plain(x).make(g).requires_grad_()
        return x.make(g) if isinstance(x, Given) else x

    return [made(x) for x in SAMPLES[name]]


def test_every_operator_has_a_sample():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    assert {name for space, _, name in names if space == "samebits"} == set(SAMPLES)


@pytest.mark.parametrize("name", SAMPLES)
def test_opcheck(device, name, monkeypatch):
    # It looks for changed arguments with this, which has no kernel for FP8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **k: allclose(a.double(), b.double(), **k))

    def body(g):
        return torch.library.opcheck(getattr(OPS, name).default, arguments_of(name, g))

    assert set(sb.launch(body, 1, device=device)[0].values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", SAMPLES)
def test_meta_tensor_beside_real_ones_is_refused(device, name):
    def body(g):
        arguments = arguments_of(name, g)
        places = [i for i, x in enumerate(arguments) if isinstance(x, torch.Tensor)]
        for place in places if len(places) > 1 else ():
            mixed = [x.to("meta") if i == place else x for i, x in enumerate(arguments)]
            with pytest.raises(RuntimeError, match="is on meta"):
                getattr(OPS, name)(*mixed)

    sb.launch(body, 1, device=device)


def test_layer_on_the_meta_device_takes_only_meta_tensors():
    layer = sb.nn.Linear(3, 3, device="meta")
    assert layer(torch.ones(1, 3, device="meta")).is_meta
    for module in (
        layer,
        sb.nn.RMSNorm(3, device="meta"),
        sb.nn.Linear(3, 3, device="meta", quant="block"),
    ):
        for call in module, torch.compile(module, backend="aot_eager"):
            with pytest.raises(RuntimeError, match="weight is on meta, but x is on cpu"):
                call(torch.ones(1, 3))


def test_stock_layer_on_the_meta_device_is_refused_under_the_mode():
    for bias in False, True:
        with sb.mode(), pytest.raises(RuntimeError, match="meta"):
            torch.nn.Linear(3, 3, bias, device="meta")(torch.ones(1, 3))


@pytest.mark.parametrize("quant", [None, "block"])
def test_part_of_a_meta_layer_gives_nan_until_it_is_loaded(quant):
    def body(g):
        empty = torch.nn.Linear(128, 128, False, "meta")
        return sb.nn.ColumnParallelLinear.from_linear(empty, g, quant=quant)(torch.ones(1, 128))

    assert sb.launch(body, 1)[0].isnan().all()


def test_lack_of_memory_is_pytorchs_error(device):
    x = torch.ones(1, 1, device=device).expand(1 << 23, 8)
    huge = x[:, :1].expand(-1, 1 << 23)
    for call in [
        lambda: sb.linear(x, x),
        lambda: sb.linear(x.detach().requires_grad_(), x),
        lambda: sb.quantize(huge, "token"),
        lambda: sb.rms_norm(huge),
        lambda: sb.mode()(torch.mm)(x, x.T),
        lambda: sb.launch(sb.Group.barrier, 2, device=device, heap_size=1 << 50),
        lambda: sb.launch(lambda g: g.empty(1 << 30, torch.float32), 2, device=device),
        lambda: sb.launch(lambda g: g.linear_all_reduce(x, x, shards=1), 1, device=device),
    ]:
        with pytest.raises(torch.OutOfMemoryError):
            call()
    with pytest.raises(RuntimeError) as raised:
        sb.linear(x, x.T)
    assert not isinstance(raised.value, torch.OutOfMemoryError)
