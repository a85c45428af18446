"""The linear layers of `sb.nn`, and the example that is made of them."""

import copy
import runpy

import pytest
import torch
from ranks import THREADS, arrange, own_rows, torchrun
from support import ROOT, same, values

import samebits as sb

EXAMPLE = ROOT / "examples" / "tensor_parallel_mlp.py"
EXAMPLE_DIGEST = "1879940b2a7550c999c8c785e03c4788"


def stock(inputs, outputs, seed, dtype=torch.bfloat16):
    layer = torch.nn.Linear(inputs, outputs, dtype=dtype)
    weight = values((outputs, inputs), dtype, seed=seed) / inputs**0.5
    layer.load_state_dict({"weight": weight, "bias": values((outputs,), dtype, seed=seed + 1)})
    return layer


def mlp(g, up, down, **options):
    return torch.nn.Sequential(
        sb.nn.ColumnParallelLinear.from_linear(up, g, **options),
        sb.nn.ReLUSquared(),
        sb.nn.RowParallelLinear.from_linear(down, g, shards=4, **options),
    )


@pytest.mark.parametrize("name", THREADS)
@pytest.mark.parametrize("quant", [None, "tensor", "token", "block", "mxfp8"])
@torch.no_grad()
def test_every_world_gives_the_bits_of_the_whole_layers(name, quant):
    up, down, x = stock(128, 512, 0), stock(512, 128, 2), values((7, 128), torch.bfloat16)
    weights = [
        layer.weight if quant is None else sb.quantize(layer.weight, quant) for layer in (up, down)
    ]
    inner = sb.relu2(sb.linear(x, weights[0], up.bias))
    expected = sb.linear(inner, weights[1], down.bias, shards=4)
    assert same(sb.nn.Linear.from_linear(down, shards=4, quant=quant)(inner), expected)

    def body(g):
        assert same(mlp(g, up, down, quant=quant)(x.to(g.device)), expected)
        own = mlp(g, up, down, quant=quant, sequence_parallel=True)(own_rows(g, x).to(g.device))
        assert same(g.all_gather(own)[:7], expected)

    for world in 1, 2, 4:
        arrange(name, world).run(body)


def trained(g, sequence_parallel, compiles):
    up, down = stock(16, 32, 0, torch.float32), stock(32, 16, 2, torch.float32)
    x, direction = (values((6, 16), torch.float32, seed=seed) for seed in (4, 5))
    model = mlp(g, up, down, sequence_parallel=sequence_parallel)
    down(up(x.requires_grad_()).relu() ** 2).backward(direction)

    def own(t):
        return (own_rows(g, t) if sequence_parallel else t).detach().to(g.device)

    own_x = own(x).requires_grad_()
    y = (torch.compile(model, fullgraph=True) if compiles else model)(own_x)
    y.backward(own(direction))
    assert same(y.detach(), model(own_x).detach())
    parts = [(up.weight, 0), (up.bias, 0), (down.weight, 1)]
    expected = [
        own(x.grad),
        *(p.grad.chunk(g.world_size, dim)[g.rank] for p, dim in parts),
        down.bias.grad,
    ]
    found = [own_x.grad, *(p.grad for p in model.parameters())]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, check_device=False)


@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_gradients_are_those_of_the_stock_layers(ranks, sequence_parallel):
    ranks.run(trained, sequence_parallel, False)


@pytest.mark.parametrize("name", THREADS)
def test_layers_compile_with_their_backward(name):
    arrange(name, 2).run(trained, False, True)


@pytest.mark.parametrize("name", THREADS)
@torch.no_grad()
def test_quantized_layers_compile_and_gather_quantized_rows(name):
    up, down, x = stock(128, 512, 0), stock(512, 128, 2), values((7, 128), torch.bfloat16)

    def body(g):
        model = mlp(g, up, down, quant="block", sequence_parallel=True)
        own = own_rows(g, x).to(g.device)
        assert same(torch.compile(model, fullgraph=True)(sb.quantize(own, "group")), model(own))
        with pytest.raises(RuntimeError, match="gather it before it is quantized"):
            model(sb.quantize(own, "tensor"))

    arrange(name, 2).run(body)


@pytest.mark.gpu
@pytest.mark.parametrize("quant", [None, "mxfp8"])
@torch.no_grad()
def test_a_graph_sees_weights_that_are_loaded_later(quant):
    first, second = ((stock(128, 512, seed), stock(512, 128, seed + 2)) for seed in (0, 4))
    state = torch.nn.Sequential(second[0], torch.nn.Identity(), second[1]).state_dict()

    def body(g):
        model, graph = mlp(g, *first, quant=quant), torch.cuda.CUDAGraph()
        x = values((7, 128), torch.bfloat16).cuda()
        with g.graph_capture() as capture:
            model(x)
            with torch.cuda.graph(graph, stream=capture.stream):
                y = model(x)
        model.load_state_dict(state)
        g.barrier()
        graph.replay()
        g.barrier()
        assert same(y, mlp(g, *second, quant=quant)(x))

    arrange("gpu-streams", 2).run(body)


def same_state(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)


@pytest.mark.parametrize("quant", [None, "tensor", "token", "block"])
@pytest.mark.parametrize("kind", [sb.nn.ColumnParallelLinear, sb.nn.RowParallelLinear])
def test_a_state_dict_may_be_whole_or_a_ranks_own(kind, quant):
    whole = stock(256, 256, 0)

    def body(g):
        expected = kind.from_linear(whole, g, shards=2, quant=quant)
        for source in whole, sb.nn.Linear.from_linear(whole, quant=quant), expected:
            for device in "cpu", "meta":
                layer = kind(256, 256, g, True, device, torch.bfloat16, shards=2, quant=quant)
                state = source.state_dict()
                layer.load_state_dict(state, assign=device == "meta")
                assert same_state(layer, expected)
                assert state["weight"].shape == source.weight.shape
                assert layer.weight.untyped_storage().nbytes() == expected.weight.nbytes
        assert same_state(copy.deepcopy(expected), expected)

    sb.launch(body, 2)


def test_a_quantized_weight_survives_a_cast():
    layer = sb.nn.Linear.from_linear(stock(64, 8, 0), quant="token")
    before = copy.deepcopy(layer.state_dict())
    layer.half()
    assert same(layer.weight, before["weight"])
    assert same(layer.weight_scale, before["weight_scale"])
    assert layer(torch.ones(1, 64).half()).dtype == layer.bias.dtype == torch.float16


def test_layers_follow_the_meta_device():
    def body(g):
        with torch.device("meta"):
            column = sb.nn.ColumnParallelLinear(256, 256, g)
            row = sb.nn.RowParallelLinear(256, 256, g, shards=2, quant="block")
        return [tensor.is_meta for layer in (column, row) for tensor in layer.state_dict().values()]

    assert sb.launch(body, 2) == [[True] * 5] * 2


def test_a_new_layer_is_drawn_as_a_stock_one():
    torch.manual_seed(0)
    ours = sb.nn.Linear(16, 8)
    torch.manual_seed(0)
    assert same_state(ours, torch.nn.Linear(16, 8))


def test_layers_refuse_what_cannot_keep_the_laws():
    def body(g):
        layer = sb.nn.RowParallelLinear(256, 8, g, shards=2, quant="token")
        upcast = layer.state_dict() | {"weight": torch.ones(8, 256)}
        for make, words in [
            (lambda: sb.nn.ColumnParallelLinear(8, 7, g), "2 ranks do not divide out_features=7"),
            (lambda: sb.nn.RowParallelLinear(48, 8, g, shards=6), "use 2, 4 or 8"),
            (
                lambda: sb.nn.RowParallelLinear(128, 8, g, shards=2, quant="block"),
                "multiple of 128",
            ),
            (lambda: sb.nn.Linear(8, 8, quant="int4"), "int4"),
            (lambda: layer.load_state_dict(stock(128, 8, 0).state_dict()), "only all"),
            (lambda: sb.nn.Linear(128, 8).load_state_dict(layer.state_dict()), "it is quantized"),
            (lambda: layer.load_state_dict(upcast), "beside a weight_scale, expected e4m3"),
        ]:
            with pytest.raises(RuntimeError, match=words):
                make()

    sb.launch(body, 2)


def test_the_example_has_one_digest_for_every_world(device):
    digest = runpy.run_path(str(EXAMPLE))["digest"]
    for world in 1, 2, 4, 8:
        assert sb.launch(digest, world, device=device) == [EXAMPLE_DIGEST] * world


def test_torchrun_starts_the_example():
    result = torchrun(EXAMPLE)
    assert result.stdout.endswith(f"{EXAMPLE_DIGEST}\n")
    assert result.stdout.startswith("world size 2 on ")


@pytest.mark.parametrize("quant", [None, "token"])
def test_local_slice_is_what_a_layer_loads_from_the_whole(quant):
    whole = stock(256, 64, 0)
    weight = whole.weight.detach()

    def body(g):
        for layer in (
            sb.nn.Linear.from_linear(whole, quant=quant),
            sb.nn.ColumnParallelLinear.from_linear(whole, g, quant=quant),
            sb.nn.RowParallelLinear.from_linear(whole, g, shards=2, quant=quant),
        ):
            assert isinstance(layer, torch.nn.Linear)
            own = layer.local_slice(sb.quantize(weight, quant) if quant else weight)
            assert same(own.data, layer.weight)
            assert quant is None or same(own.scale, layer.weight_scale)
            assert same(layer.local_slice(whole.bias), layer.bias)
            with pytest.raises(RuntimeError, match=r"shape \[256, 64\]; expected the whole weight"):
                layer.local_slice(weight.T)
        with pytest.raises(RuntimeError, match="already quantized or divided"):
            sb.nn.Linear.from_linear(layer)

    sb.launch(body, 2, device="cpu")
