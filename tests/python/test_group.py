"""Making a group, and what it refuses."""

import contextlib
import copy
import ctypes
import pickle

import pytest
import torch
import torch.distributed as dist
from ranks import Processes, arrange, torchrun
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import samebits as sb
from samebits.ops._errors import Code, code_of

CAPABILITY_VERSION, PR_SET_DUMPABLE = 0x20080522, 4
STARTED_BY_TORCHRUN = """
import logging, pathlib, sys, torch, samebits as sb

logging.basicConfig(level=logging.INFO)
torch.distributed.init_process_group("gloo")
g = sb.Group()
total = g.all_reduce(torch.tensor([g.rank + 1.0]))
pathlib.Path(sys.argv[1], str(g.rank)).write_text(f"{g.transport} {g.device} {total.item()}")
"""


def test_torchrun_starts_a_group_that_says_what_it_chose(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(STARTED_BY_TORCHRUN)
    result = torchrun(script, tmp_path)
    assert result.stderr.count("chose the heap transport") == 2
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["heap cpu 3.0"] * 2


def summed_ranks(g):
    return g.transport, g.all_reduce(torch.tensor([float(g.rank)])).item()


def test_more_ranks_than_the_heap_takes_are_distributed():
    with Processes("cpu", "gloo", "auto", 17) as ranks:
        assert ranks.run(summed_ranks) == [("distributed", 136.0)] * 17


def out_of_reach(g):
    """Rank 1 hides its descriptors, as if it were on another machine."""
    libc = ctypes.CDLL(None)
    # Root would see them all the same, so each gives up any privileges that it has.
    assert libc.capset((ctypes.c_uint32 * 2)(CAPABILITY_VERSION), (ctypes.c_uint32 * 6)()) == 0
    assert libc.prctl(PR_SET_DUMPABLE, int(g.rank != 1), 0, 0, 0) == 0
    with pytest.raises(RuntimeError, match="the heap of rank 1 is out of reach"):
        sb.Group(transport="heap")
    with sb.Group() as chosen:
        return summed_ranks(chosen)


def test_ranks_that_cannot_share_memory_are_distributed():
    with arrange("gloo", 2) as ranks:
        assert ranks.run(out_of_reach) == [("distributed", 1.0)] * 2


def in_pairs(g):
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    with sb.Group(pairs[g.rank % 2], transport=g.transport) as pair:
        return pair.rank, pair.all_reduce(torch.tensor([float(g.rank)])).item()


@pytest.mark.parametrize("name", ["cpu-processes", "gloo"])
def test_a_group_may_be_of_some_ranks(name):
    with arrange(name, 4) as ranks:
        assert ranks.run(in_pairs) == [(0, 2.0), (0, 4.0), (1, 2.0), (1, 4.0)]


def test_bad_arguments_leave_a_rank_in_step():
    def body(g):
        x = torch.ones(5, 8)
        refused = [
            (lambda: g.all_reduce(x.double()), "x is torch.float64"),
            (lambda: g.all_reduce(x.to("meta")), "x is on meta, but the group is on cpu"),
            (lambda: g.all_reduce(x, accumulate=torch.float16), "accumulate=torch.float16"),
            (lambda: g.reduce_scatter(x[0, 0]), "1 or more dimensions"),
            (lambda: g.reduce_scatter(x, out=x[:2]), r"expected \[3, 8\]"),
            (lambda: g.all_reduce(x[:4], out=x[1:]), "overlap"),
            (lambda: g.reduce_scatter_norm(x[0]), "2 or more dimensions"),
            (lambda: g.reduce_scatter_norm(x, x[0, :7]), r"weight has shape \[7\]"),
            (lambda: g.reduce_scatter_norm(x, residual=x), r"expected \[3, 8\]"),
            (lambda: g.reduce_scatter_norm(x, eps=-1.0), "eps=-1"),
            (lambda: g.reduce_scatter_norm(x, quant="rows"), "rows"),
            (lambda: g.empty((-1,), torch.float32), "expected sizes"),
        ]
        for call, words in refused * (g.rank == 0):
            with pytest.raises(RuntimeError, match=words):
                call()
        with pytest.raises(RuntimeError, match="give a larger heap_size"):
            g.empty(1 << 30, torch.float32)
        return g.all_reduce(x).unique().tolist()

    assert sb.launch(body, 2) == [[2.0]] * 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"world_size": 17}, "world_size=17; use 1 to 16"),
        ({"heap_size": 100}, "heap_size=100 is too small"),
        ({"heap_size": 1e9}, "a whole number of bytes"),
        ({"timeout": 0}, "timeout=0"),
        ({"device": "cuda:99"}, "no GPU cuda:99"),
        ({"device": "meta"}, "expected the CPU or an NVIDIA GPU"),
    ],
)
def test_launch_refuses(options, words):
    with pytest.raises(RuntimeError, match=words):
        sb.launch(sb.Group.barrier, **{"world_size": 2, **options})


def test_a_group_needs_a_process_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        sb.Group()


def test_a_group_is_not_copied_and_is_closed_after_launch():
    [g] = sb.launch(lambda g: g, 1)
    assert copy.deepcopy(g) is g
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(g)
    with pytest.raises(RuntimeError, match="the group is closed"):
        g.all_reduce(torch.ones(1))


@pytest.mark.parametrize("mode", [FakeTensorMode, torch.inference_mode, sb.mode])
def test_a_group_waits_refuses_and_closes_in_any_mode(mode):
    def body(g):
        with mode():
            g.barrier()
            with pytest.raises(RuntimeError, match="shards=3"):
                sb.nn.Linear(64, 8, shards=3)
            with pytest.raises(torch.OutOfMemoryError):
                g.empty(1 << 30, torch.float32)

    sb.launch(body, 1)


def test_a_wait_is_no_part_of_a_graph():
    def body(g):
        def step(x):
            y = g.all_reduce(x)
            g.barrier()
            return y + 1

        def backend(graph, inputs):
            codes.append(graph.code)
            return graph

        codes = [make_fx(step)(torch.ones(2)).code]
        assert torch.compile(step, backend=backend)(torch.ones(2)).tolist() == [2, 2]
        return "".join(codes)

    assert "samebits_host" not in sb.launch(body, 1)[0]


def test_an_error_carries_its_own_code_whatever_its_message():
    def body(g):
        with pytest.raises(RuntimeError) as fault:
            g.all_reduce(torch.ones(1 + g.rank))
        assert code_of(RuntimeError(str(fault.value))) == Code.OTHER
        with contextlib.suppress(RuntimeError):
            sb.linear(torch.ones(1, 2), torch.ones(1, 3))
        return code_of(fault.value)

    assert sb.launch(body, 2) == [Code.GROUP_FAULT] * 2


def test_ranks_of_launch_inherit_the_gradient_mode():
    with torch.inference_mode():
        results = sb.launch(lambda g: g.all_reduce(x := torch.ones(2), out=x), 2)
    assert all(result.is_inference() and result.tolist() == [2, 2] for result in results)


def test_ranks_of_launch_inherit_autocast_and_the_default_device(device):
    x = torch.ones(2, 2, device=device)
    with torch.autocast(device, torch.float16), torch.device("meta"):
        results = sb.launch(
            lambda g: (sb.linear(x, x).dtype, torch.ones(1).is_meta), 2, device=device
        )
    assert results == [(torch.float16, True)] * 2
    assert sb.launch(lambda g: sb.linear(x, x).dtype, 1, device=device) == [torch.float32]
