"""The operators under autograd, torch.compile, CUDA graphs, streams, threads and fork."""

import multiprocessing
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from support import command, same, to, values
from torch._dynamo.testing import CompileCounterWithBackend

import samebits as sb

OPS = torch.ops.samebits
# Ours, PyTorch's, and the shapes of their arguments.
FUNCTIONS = {
    "matmul": (lambda a, b: sb.matmul(a, b, shards=2), torch.matmul, [(2, 1, 5, 16), (3, 16, 8)]),
    "matmul by one matrix": (sb.matmul, torch.matmul, [(2, 5, 16), (16, 8)]),
    "matmul by a vector": (sb.matmul, torch.matmul, [(2, 5, 16), (16,)]),
    "matmul of a vector": (sb.matmul, torch.matmul, [(16,), (2, 16, 8)]),
    "dot": (sb.matmul, torch.matmul, [(16,), (16,)]),
    "addmm": (
        lambda c, a, b: OPS.addmm(c, a, b, 0.5, 2.0, None),
        lambda c, a, b: torch.addmm(c, a, b, beta=0.5, alpha=2),
        [(8,), (5, 16), (16, 8)],
    ),
    "linear": (sb.linear, F.linear, [(2, 5, 16), (8, 16), (8,)]),
    "linear of a vector": (sb.linear, F.linear, [(16,), (8, 16)]),
    "relu2": (sb.relu2, lambda x: x.relu().square(), [(5, 16)]),
    "silu_mul": (sb.silu_mul, lambda x: F.silu(x[:, :8]) * x[:, 8:], [(5, 16)]),
    "sigmoid_mul": (sb.sigmoid_mul, lambda x: x[:, :8].sigmoid() * x[:, 8:], [(5, 16)]),
    "gelu_tanh_mul": (
        sb.gelu_tanh_mul,
        lambda x: F.gelu(x[:, :8], approximate="tanh") * x[:, 8:],
        [(5, 16)],
    ),
    "softcap": (lambda x: sb.softcap(x, 0.7), lambda x: 0.7 * (x / 0.7).tanh(), [(5, 16)]),
    "zero-centered rms_norm": (
        lambda x, w: sb.rms_norm(x, w, zero_centered=True),
        lambda x, w: F.rms_norm(x, (16,), 1 + w, 1e-6),
        [(2, 5, 16), (16,)],
    ),
    "layer_norm": (
        sb.layer_norm,
        lambda x, *p: F.layer_norm(x, (16,), *p),
        [(2, 5, 16), (16,), (16,)],
    ),
    "add_layer_norm": (
        lambda *given: torch.stack(sb.add_layer_norm(*given, zero_centered=True)),
        lambda x, r, w, b: torch.stack((F.layer_norm(x + r, (16,), 1 + w, b), x + r)),
        [(5, 16), (5, 16), (16,), (16,)],
    ),
    "rms_norm": (sb.rms_norm, lambda x, w: F.rms_norm(x, (16,), w, 1e-6), [(2, 5, 16), (16,)]),
    "add_rms_norm": (
        lambda x, r: torch.stack(sb.add_rms_norm(x, r)),
        lambda x, r: torch.stack((F.rms_norm(x + r, (16,), eps=1e-6), x + r)),
        [(5, 16), (5, 16)],
    ),
    "softmax": (lambda x: sb.softmax(x, 0), lambda x: x.softmax(0), [(5, 16)]),
    "log_softmax": (sb.log_softmax, lambda x: x.log_softmax(-1), [(5, 16)]),
    "sum": (lambda x: sb.sum(x, (0, 2), True), lambda x: x.sum((0, 2), True), [(2, 5, 16)]),
    "mean": (sb.mean, torch.mean, [(5, 16)]),
}


def gradients(function, inputs):
    """The first derivatives of a scalar made from the result, and derivatives of those."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    first = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
    return *first, *torch.autograd.grad(sum(g.square().sum() for g in first), inputs)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_are_pytorchs_and_repeat(device, name):
    ours, stock, shapes = FUNCTIONS[name]
    inputs = [values(shape, torch.float32, seed=i) / 2 for i, shape in enumerate(shapes)]
    got = gradients(ours, to(device, *inputs))
    for actual, exact in zip(got, gradients(stock, [x.double() for x in inputs]), strict=True):
        torch.testing.assert_close(actual.cpu().double(), exact, rtol=1e-3, atol=1e-3)
    assert all(map(same, got, gradients(ours, to(device, *inputs))))


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "addmm"])
def test_forward_mode_raises_and_never_drops_a_tangent(name):
    ours, _, shapes = FUNCTIONS[name]
    inputs = tuple(values(shape, torch.float32) for shape in shapes)
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(ours, inputs, inputs)


def test_forward_mode_raises_with_out_too():
    x = values((4, 4), torch.float32)
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(lambda a: sb.matmul(a, x, out=torch.empty(4, 4)), (x,), (x,))


def test_gradients_have_their_inputs_types(device):
    x, w = (values(s, torch.bfloat16).to(device).requires_grad_() for s in [(300, 64), (264, 64)])
    bias, scale = (torch.ones(n, device=device, requires_grad=True) for n in (264, 64))
    logits = sb.linear(sb.rms_norm(x, scale), w, bias, out_dtype=torch.float32)
    got = torch.autograd.grad(sb.log_softmax(logits / 8)[:, 0].sum(), (x, w, bias, scale))
    logits = F.linear(F.rms_norm(x.float(), (64,), scale), w.float(), bias)
    stock = torch.autograd.grad((logits / 8).log_softmax(-1)[:, 0].sum(), (x, w, bias, scale))
    for actual, expected in zip(got, stock, strict=True):
        assert actual.dtype == expected.dtype
        assert (actual - expected).float().norm() < 0.02 * expected.float().norm()


def every_op(x, w, bias):
    y, total = sb.add_rms_norm(sb.linear(x, w, bias, shards=2), x, bias)
    out = sb.matmul(y, w, out=torch.empty_like(x))
    z = sb.matmul(sb.rms_norm(total, bias), w.T, out_dtype=torch.float32)
    return out, sb.softmax(z), sb.log_softmax(y, 0), sb.sum(z, 1), sb.mean(y), sb.mean(z, 0, True)


def inputs_of_every_op(device, rows, seed=0):
    shapes = [(rows, 128), (128, 128), (128,)]
    return [values(s, torch.bfloat16, seed=seed + i).to(device) / 4 for i, s in enumerate(shapes)]


def test_compiles_once_for_any_rows_with_the_same_bits(device):
    counter = CompileCounterWithBackend("inductor")
    torch.compiler.reset()
    compiled = torch.compile(every_op, backend=counter, fullgraph=True)
    for rows in (17, 31, 63):
        inputs = inputs_of_every_op(device, rows)
        torch._dynamo.mark_dynamic(inputs[0], 0)
        assert all(map(same, compiled(*inputs), every_op(*inputs)))
    assert counter.frame_count == 1


def test_compiled_norm_has_the_eager_bits(device):
    x, weight = to(device, values((4096, 4096), torch.bfloat16), values((4096,), torch.float32))
    assert same(torch.compile(sb.rms_norm, fullgraph=True)(x, weight), sb.rms_norm(x, weight))


@pytest.mark.gpu
def test_graph_replays_with_new_inputs():
    """A host sync, or work on any other stream, would make the capture fail."""
    inputs = inputs_of_every_op("cuda", 70)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = every_op(*inputs)
    for seed in (3, 6, 9):
        fresh = inputs_of_every_op("cpu", 70, seed)
        for static, new in zip(inputs, fresh, strict=True):
            static.copy_(new)
        graph.replay()
        assert all(map(same, outputs, every_op(*fresh)))


@pytest.mark.gpu
def test_runs_behind_earlier_work_on_the_current_stream_without_waiting_for_it():
    fresh = inputs_of_every_op("cuda", 70)
    expected = every_op(*fresh)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        every_op(*(inputs := [torch.zeros_like(x) for x in fresh]))  # fills the allocator's cache
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        for stale, new in zip(inputs, fresh, strict=True):
            stale.copy_(new)
        outputs = every_op(*inputs)
        assert not stream.query()
    stream.synchronize()
    assert all(map(same, outputs, expected))


@pytest.mark.gpu
def test_product_waits_for_the_product_that_makes_its_operands():
    """Products overlap their predecessors, which must not show."""
    x = values((256, 256), torch.bfloat16) / 16

    def powers(a):
        for _ in range(12):
            a = sb.rms_norm(sb.linear(sb.matmul(a, a.T), sb.matmul(a.T, a))) / 16
        return a

    on_gpu, graph = x.cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = powers(on_gpu)
    graph.replay()
    assert same(result, powers(x))


def test_other_threads_run_during_a_call():
    x = values((512, 2048), torch.bfloat16)
    state, entered = [], threading.Event()

    def multiply():
        entered.set()
        sb.linear(x, x)
        state.append("finished")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # this thread then runs again only if the other lets go of the GIL
    try:
        thread = threading.Thread(target=multiply)
        thread.start()
        entered.wait()
        state.append("meanwhile")
        thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert state == ["meanwhile", "finished"]


def test_first_call_may_come_from_a_new_thread(device):
    inputs, results = inputs_of_every_op(device, 9), []
    thread = threading.Thread(target=lambda: results.extend(every_op(*inputs)))
    thread.start()
    thread.join()
    assert [same(*pair) for pair in zip(results, every_op(*inputs), strict=True)] == [True] * 6


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_forked_child_can_multiply():
    x = values((600, 64), torch.bfloat16)
    expected = sb.linear(x, x).view(torch.int16).numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(int((sb.linear(x, x).view(torch.int16).numpy() != expected).any()))
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_import_is_quiet_and_brings_in_no_server():
    code = "import samebits, sys; print(samebits.__version__, {'vllm', 'sglang'} & {*sys.modules})"
    code += "; samebits.enable()"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout == f"{command('--version').stdout.split()[1]} set()\n"
    assert "Overriding" not in result.stderr
