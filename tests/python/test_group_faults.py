"""A fault never hangs a rank, and never passes for a result."""

import contextlib
import itertools
import os
import queue
import random
import re
import signal
import stat
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ranks import ON_GPU, PROCESSES, arrange, arrangements, error_of

import samebits as sb
from samebits.distributed._monitor import Monitor, Progress

# Far less than the group's timeout, and far more than it takes.
PROMPTLY = 20


def ones(g, *shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=g.device)


def short_timeout(ranks):
    """It covers joining too, which takes seconds for processes that share a GPU."""
    return 10 if ranks.takes_turns else 3


def late(g, timeout):
    x = ones(g, 8)
    g.barrier()
    if g.rank == 2:
        time.sleep(timeout + 1.5)
    return error_of(g, lambda: g.all_reduce(x))


def test_a_late_rank_is_named(ranks):
    ranks.run(sb.Group.barrier)  # the processes have started before the short timeout does
    timeout = short_timeout(ranks)
    for error in ranks.run_on_new_group(late, timeout, timeout=timeout):
        assert f"rank 2 did not arrive within {timeout} s" in error


def disagreeing(g, what):
    x = ones(g, 8, 2)
    other = {
        "op": lambda: g.reduce_scatter(x),
        "shape": lambda: g.all_reduce(x.view(2, 8)),
        "dtype": lambda: g.all_reduce(x.view(torch.float16)[:, :2]),
    }
    return error_of(g, other[what] if g.rank == 1 else lambda: g.all_reduce(x))


@pytest.mark.parametrize(
    ("what", "theirs"),
    [
        ("op", "reduce_scatter of fp32 [8, 2]"),
        ("shape", "all_reduce of fp32 [2, 8]"),
        ("dtype", "all_reduce of fp16 [8, 2]"),
    ],
)
def test_a_rank_that_asks_for_something_else_is_named(ranks, what, theirs):
    errors = ranks.run_on_new_group(disagreeing, what)
    # It names whichever of the others it heard from first.
    assert re.search(r"rank [023] asked for all_reduce of fp32 \[8, 2\]", errors.pop(1))
    for error in errors:
        assert f"rank 1 asked for {theirs}" in error


def test_a_disagreement_is_explained_to_a_rank_that_the_digests_never_reach():
    inboxes = [queue.SimpleQueue() for _ in range(2)]
    gave_up = [threading.Event() for _ in range(2)]

    def monitor(rank, digests):
        def listen(seconds):
            with contextlib.suppress(queue.Empty):
                yield 1 - rank, inboxes[rank].get(timeout=seconds)

        mesh = SimpleNamespace(
            listen=listen, tell=lambda news, **_: inboxes[1 - rank].put(news), close=lambda: None
        )
        progress = Progress(entered=1, finished=0, is_broken=False, requests=digests)
        return Monitor(mesh, rank, 2, 60, lambda: progress, gave_up[rank].set)

    unreached = monitor(0, [0, 0])
    unreached.requests[10] = "a sum"
    reached = monitor(1, [10, 11])
    explained = gave_up[0].wait(30)
    unreached.stop()
    reached.stop()
    assert explained
    assert unreached.fault == "rank 1 asked for something else, but rank 0 for a sum"


def leaving(g):
    return None if g.rank == 3 else error_of(g, lambda: g.all_reduce(ones(g, 8)))


def test_a_rank_that_leaves_is_named(ranks):
    for error in ranks.run_on_new_group(leaving)[:3]:
        assert "rank 3 has already returned, or closed the group" in error


def test_launch_raises_the_cause(device):
    def body(g):
        if g.rank == 1:
            raise KeyError("the cause")
        errors.append(error_of(g, lambda: g.all_reduce(ones(g, 8))))

    errors = []
    with pytest.raises(KeyError, match="the cause"):
        sb.launch(body, 3, device=device)
    assert len(errors) == 2
    assert all("rank 1 has failed" in error for error in errors)


def test_launch_does_not_wait_for_a_rank_that_is_blocked_elsewhere(device, caplog):
    def body(g):
        if g.rank == 1:
            raise KeyError("the cause")
        released.wait(3 * PROMPTLY)

    released, start = threading.Event(), time.monotonic()
    with pytest.raises(KeyError, match="the cause"):
        sb.launch(body, 2, device=device)
    released.set()
    assert time.monotonic() - start < PROMPTLY
    assert "rank 0 is blocked outside the group" in caplog.text


def until_it_fails(g):
    """Every result is right, or else comes with an error."""
    x = ones(g, 1 << 19)
    for step in itertools.count():
        part = x[: 1 << step * 7 % 20] * (step % 1000)
        try:
            total = g.all_reduce(part)
            g.synchronize()
        except RuntimeError as error:
            return str(error)
        assert (total == g.world_size * (step % 1000)).all()


def shared_files():
    return {*Path("/dev/shm").glob("*samebits*"), *Path("/tmp").glob("samebits-*")}


@pytest.mark.parametrize("name", PROCESSES)
def test_a_rank_that_is_killed_at_any_moment_is_named(name):
    draw, before = random.Random(0), shared_files()
    with arrange(name, 3, spares=2) as ranks:
        for _ in range({"cpu-processes": 20, "gpu-processes": 10}.get(name, 4)):
            victim = draw.randrange(3)
            ranks.start(until_it_fails, heap_size=1 << 22)
            time.sleep(draw.random() / 5)
            ranks.processes[victim].kill()
            killed = time.monotonic()
            for error in ranks.results(but=victim):
                assert f"rank {victim} has died" in error
            assert time.monotonic() - killed < PROMPTLY
            ranks.replace(victim)
    assert shared_files() == before


def mapped(g):
    files = [path for path in Path("/proc/self/fd").iterdir() if "samebits" in str(path.resolve())]
    found = [path.stat() for path in files]
    g.barrier()
    g.close()
    left = "memfd:samebits" in Path("/proc/self/maps").read_text()
    return {(stat.S_IMODE(file.st_mode), file.st_nlink) for file in found}, left


@pytest.mark.parametrize("name", arrangements("cpu-processes", "gpu-processes"))
def test_shared_memory_is_private_has_no_name_and_goes_with_the_group(name):
    with arrange(name, 2) as ranks:
        assert ranks.run_on_new_group(mapped) == [({(0o600, 0)}, False)] * 2


def heed_ctrl_c():
    """A job that a shell starts in the background ignores it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def interrupted(g):
    heed_ctrl_c()
    x = ones(g, 1 << 16)  # two shots, of which the second must not pass on an unfinished first
    g.barrier()
    if g.rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            g.all_reduce(x), g.synchronize()
    else:
        time.sleep(1.5)
    return error_of(g, lambda: g.all_reduce(x))


@pytest.mark.parametrize("name", PROCESSES)
def test_ctrl_c_ends_a_wait(name):
    with arrange(name, 2) as ranks:
        assert all("rank 0 was interrupted" in error for error in ranks.run(interrupted))


def test_ctrl_c_ends_launch(device):
    def body(g):
        g.barrier()
        if g.rank == 0:
            os.kill(os.getpid(), signal.SIGINT)
            released.wait(PROMPTLY)
        errors.append(error_of(g, lambda: g.all_reduce(ones(g, 8))))
        released.set()

    heed_ctrl_c()
    errors, released = [], threading.Event()
    with pytest.raises(KeyboardInterrupt):
        sb.launch(body, 2, device=device)
    assert released.wait(PROMPTLY)
    assert "has failed" in errors[0]


def replayed_by_all_but_one(g, timeout):
    x, graph = ones(g, 4, 256), torch.cuda.CUDAGraph()
    with g.graph_capture() as capture:
        g.reduce_scatter_norm(x, quant="token")
        with torch.cuda.graph(graph, stream=capture.stream):
            total, q = g.all_reduce(x), g.reduce_scatter_norm(x, quant="token")
    g.barrier()
    if g.rank == 2:
        time.sleep(timeout + 1.5)
        return None
    error = error_of(g, lambda: graph.replay() or total)
    assert q.scale.isnan().all()
    assert q.data.float().isnan().all()
    return error


@pytest.mark.parametrize("ranks", ON_GPU, indirect=True)
def test_a_replay_cannot_hide_a_fault(ranks):
    ranks.run(sb.Group.barrier)
    timeout = short_timeout(ranks)
    errors = ranks.run_on_new_group(replayed_by_all_but_one, timeout, timeout=timeout)
    for error in filter(None, errors):
        assert f"rank 2 did not arrive within {timeout} s" in error


@pytest.mark.parametrize("name", arrangements("cpu-processes", "gpu-processes"))
def test_a_heap_that_does_not_fit_is_refused_on_every_rank(name):
    with arrange(name, 2) as ranks, pytest.raises(AssertionError) as raised:
        ranks.run(sb.Group.barrier, heap_size=1 << 50)
    assert str(raised.value).count("give a smaller heap_size") == 2


def forked(g):
    child = os.fork()
    if child == 0:
        try:
            g.all_reduce(ones(g, 8))
        except RuntimeError as error:
            g.close()
            os._exit(0 if "forked" in str(error) else 1)
        os._exit(2)
    return os.waitpid(child, 0)[1], g.all_reduce(ones(g, 1)).item()


@pytest.mark.parametrize("name", ["cpu-processes", "gloo"])
def test_a_forked_child_cannot_act_for_its_parent(name):
    with arrange(name, 2) as ranks:
        assert ranks.run(forked) == [(0, 2.0)] * 2
