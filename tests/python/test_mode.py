"""sb.mode(), and the names for it in sb.compat."""

import subprocess
import sys
import threading
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import FLOATS, ROOT, assert_bits, same, to, values

import samebits as sb
from samebits import compat, reference

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def mode_ends_off():
    yield
    was_on = compat.is_batch_invariant_mode_enabled()
    compat.disable_batch_invariant_mode()
    assert not was_on


def is_taken_over():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.ones(2, 2) @ torch.ones(2, 2)
    return any(event.name == "samebits::matmul" for event in profile.events())


def covered_calls(device, dtype):
    """(PyTorch's function, its arguments, the result that is wanted of it)."""
    shapes = [(3, 20, 520), (3, 520, 24), (24,), (520,)]
    a, b, bias, v = (values(s, dtype, seed=i).to(device) for i, s in enumerate(shapes))
    x, w = a[0], b[0].T
    flat = a.flatten(1)
    return [
        (torch.mm, (x, b[0]), sb.matmul(x, b[0])),
        (torch.bmm, (a, b), sb.matmul(a, b)),
        (torch.mv, (x, v), sb.matmul(x, v)),
        (torch.dot, (v, x[0]), sb.matmul(v, x[0])),
        (torch.addmm, (bias, x, b[0]), sb.linear(x, w, bias)),
        (torch.addmv, (bias, w, v), sb.linear(v, w, bias)),
        (torch.baddbmm, (bias, a, b[:1].expand(3, -1, -1)), sb.linear(a, w, bias)),
        *((torch.matmul, pair, sb.matmul(*pair)) for pair in [(a, b[0]), (x, b), (a[:, None], b)]),
        *((torch.matmul, pair, sb.matmul(*pair)) for pair in [(a, v), (v, b), (v, v)]),
        (F.linear, (a, w), sb.linear(a, w)),
        *((F.linear, (t, w, bias), sb.linear(t, w, bias)) for t in (a, v, a.transpose(0, 1))),
        (torch.softmax, (a, 1), sb.softmax(a, 1)),
        (torch.log_softmax, (a, -1), sb.log_softmax(a)),
        (torch.sum, (a, (0, 2), True), sb.sum(a, (0, 2), True)),
        (torch.mean, (a, -1), sb.mean(a, -1)),
        (torch.mean, (a,), sb.mean(a)),
        (aten.sum, (a,), sb.sum(a)),
        (partial(torch.sum, dtype=torch.float32), (a, 1), sb.sum(a.float(), 1)),
        (F.softmax, (a, -1, 3, torch.float32), sb.softmax(a, dtype=torch.float32)),
        (F.rms_norm, (a, (520,), v, 1e-5), sb.rms_norm(a, v, 1e-5)),
        (F.rms_norm, (a / 999, (20, 520)), sb.rms_norm(flat / 999, eps=2**-23).view_as(a)),
        (torch.einsum, ("bmk,bkn->bmn", a, b), sb.matmul(a, b)),
    ]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_covered_calls_and_their_out_overloads_are_samebits(device, dtype, context):
    calls = covered_calls(device, dtype)
    with sb.mode(), context():
        for number, (function, arguments, expected) in enumerate(calls):
            assert same(function(*arguments), expected), number
            if function not in (F.softmax, F.rms_norm, torch.einsum):
                for out in (expected.new_empty(0), torch.full_like(expected, torch.nan)):
                    assert function(*arguments, out=out) is out
                    assert same(out, expected), number


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (0.3, -1.7), (0, 0.1), (2, 0)])
def test_addmm_equals_the_reference(device, dtype, beta, alpha):
    x, w = values((5, 48), dtype), values((24, 48), dtype, seed=1)
    c = values((5, 24), dtype, seed=2)
    c[0, 0] = torch.nan
    expected = reference.addmm(c, x, w, beta, alpha)
    c, x, w = to(device, c, x, w)
    with sb.mode():
        assert_bits(torch.addmm(c, x, w.T, beta=beta, alpha=alpha), expected)
        assert_bits(c.addmm_(x, w.T, beta=beta, alpha=alpha), expected)


@pytest.mark.gpu
def test_out_dtype_overloads():
    a = values((2, 8, 64), torch.bfloat16).cuda()
    expected = sb.matmul(a, a.mT, out_dtype=torch.float32)
    with sb.mode():
        assert same(torch.bmm(a, a.mT, out_dtype=torch.float32), expected)
        assert same(torch.mm(a[0], a[0].T, out_dtype=torch.float32), expected[0])


def test_other_types_and_layouts_pass_through(device):
    x = values((9, 300), torch.float32).to(device, torch.float64)
    n = torch.arange(12, device=device).view(3, 4)

    def results():
        sparse = x.float().to_sparse()
        yield from (x @ x.T, F.linear(x, x, x[:, 0]), x.softmax(1), x.mean(), F.rms_norm(x, (300,)))
        yield from (n.sum(), n.sum(1, dtype=torch.float32), (n > 3).sum(0))
        yield from (x.float().sum(dtype=torch.float64), torch.sum(n, 0, out=n.new_empty(0)))
        yield from ((sparse @ torch.eye(300, device=device)), n.cpu() @ n.cpu().T)

    expected = list(results())
    with sb.mode():
        assert all(map(torch.equal, results(), expected))


def test_wrong_arguments_still_raise(device):
    x = torch.ones(2, 3, device=device)
    with sb.mode():
        for error, call in [
            (RuntimeError, lambda: torch.mm(x, x)),
            (RuntimeError, lambda: torch.mm(x[None], x.T)),
            (RuntimeError, lambda: torch.bmm(x[None], x.T.expand(2, 3, 2))),
            (RuntimeError, lambda: torch.mm(x, x.T.half())),
            (RuntimeError, lambda: torch.mm(x, x.T, out=x.new_empty(0).half())),
            (RuntimeError, lambda: F.rms_norm(x, (2,))),
            (IndexError, lambda: x.sum(2)),
            (IndexError, lambda: x.softmax(2)),
        ]:
            with pytest.raises(error):
                call()


def small_model(device, dtype=torch.bfloat16):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 256), torch.nn.RMSNorm(256), torch.nn.Linear(256, 200)]
    return torch.nn.Sequential(*layers, torch.nn.LogSoftmax(-1)).to(device, dtype)


def test_model_gives_a_row_the_same_bits_in_any_batch_and_on_the_cpu(device):
    model, x = small_model(device), values((300, 512), torch.bfloat16)
    with sb.mode():
        expected = small_model("cpu")(x[:1])
        for rows in (1, 7, 300):
            assert same(model(x[:rows].to(device))[:1], expected)


def test_training_gives_stock_gradients(device):
    model, x = small_model(device, torch.float32), values((2, 9, 512), torch.float32).to(device)

    def gradients():
        return torch.autograd.grad(model(x)[..., 0].mean(), list(model.parameters()))

    expected = gradients()
    with sb.mode():
        torch.testing.assert_close(gradients(), expected, rtol=1e-3, atol=1e-5)


def test_forward_mode_is_right_or_raises():
    x = values((4, 16), torch.float32)

    def tangent(function):
        return torch.func.jvp(function, (x,), (x.flip(0),))[1]

    def covered(t):
        return F.linear(t, x, x[:, 0]).softmax(-1).mean(0)

    expected = tangent(covered)
    with sb.mode():
        torch.testing.assert_close(tangent(covered), expected)
        with pytest.raises(RuntimeError, match="rms_norm: forward-mode"):
            tangent(lambda t: F.rms_norm(t, (16,)))


def test_autocast_comes_first(device):
    model, x = small_model(device, torch.float32)[0], values((9, 512), torch.float32).to(device)
    expected = sb.linear(x.bfloat16(), model.weight.bfloat16(), model.bias.bfloat16())
    with sb.mode(), torch.autocast(device, torch.bfloat16):
        assert same(model(x), expected)


def test_compiled_function_gives_the_eager_bits_even_if_compiled_before(device):
    def function(x):
        return (x * 1.1 + 0.3).softmax(-1).sum(0)

    x = values((50, 1000), torch.bfloat16).to(device)
    graphs_run = []

    def backend(graph, inputs):
        return lambda *arguments: graphs_run.append(1) or graph(*arguments)

    torch.compiler.reset()
    before = torch.compile(function, backend=backend, fullgraph=True)
    before(x)
    with sb.mode():
        expected = sb.sum(sb.softmax(x * 1.1 + 0.3), 0)
        assert same(before(x), expected)
        assert same(torch.compile(function, fullgraph=True)(x), expected)
    before(x)
    assert len(graphs_run) == 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_switching_inside_a_compiled_function_raises(fullgraph):
    @torch.compile(backend="eager", fullgraph=fullgraph)
    def function(x):
        with sb.mode():
            return x.sum()

    torch.compiler.reset()
    with pytest.raises(Exception, match=r"compile"):
        function(torch.ones(3))


def test_mode_nests_and_survives_an_exception():
    assert not is_taken_over()
    with sb.mode():
        with pytest.raises(KeyError), sb.mode():
            raise KeyError
        sb.enable()
        sb.disable()
        assert is_taken_over()
    assert not is_taken_over()
    sb.disable()
    sb.enable()
    assert is_taken_over()
    sb.disable()


def test_mode_is_for_the_whole_process():
    x, results = values((4, 4096), torch.float32), []
    thread = threading.Thread(target=lambda: results.append(x @ x.T))
    with sb.mode():
        thread.start()
        thread.join()
    assert same(results[0], sb.matmul(x, x.T))


def test_compat_switches_do_not_count():
    compat.enable_batch_invariant_mode()
    compat.enable_batch_invariant_mode()
    with compat.set_batch_invariant_mode(False):
        assert not compat.is_batch_invariant_mode_enabled()
        assert not is_taken_over()
        with compat.set_batch_invariant_mode():
            assert is_taken_over()
    assert compat.is_batch_invariant_mode_enabled()
    compat.disable_batch_invariant_mode()
    assert not is_taken_over()


def test_example_shows_that_the_mode_ends_the_drift(device):
    example = [sys.executable, ROOT / "examples/batch_invariance.py", "--device", device]
    stock, ours = subprocess.check_output(example, text=True).splitlines()[-2:]
    assert ours.endswith("the same bits in every batch")
    assert device == "cpu" or "differ" in stock
