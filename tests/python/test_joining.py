"""A `Group()` that fails does so promptly, and leaves nothing behind that spoils the next."""

import contextlib
import gc
import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from ranks import Processes, arrange, error_of, torchrun

import samebits as sb
from samebits.distributed import _connect, _transfers
from samebits.ops import _errors

PROMPTLY = 20
TRANSPORTS = pytest.mark.parametrize("transport", ["heap", "distributed"])


@pytest.fixture(scope="module")
def three():
    with arrange("cpu-processes", 3) as ranks:
        yield ranks


def can_join(transport="auto", timeout=PROMPTLY):
    with sb.Group(transport=transport, timeout=timeout) as g:
        return g.all_reduce(torch.ones(1)).item() == g.world_size


def with_a_bad_argument(g, bad, transport):
    start = time.monotonic()
    with pytest.raises(RuntimeError) as raised:
        sb.Group(**{"transport": transport} | (bad if g.rank == 1 else {}))
    assert time.monotonic() - start < PROMPTLY
    assert can_join(transport)
    return str(raised.value)


@TRANSPORTS
@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"transport": "pigeon"}, "transport='pigeon'"),
        ({"timeout": -1}, "timeout=-1"),
        ({"device": "cuda:99"}, "no GPU cuda:99"),
        ({"transport": "auto"}, "transport='auto'"),
    ],
)
def test_bad_argument_on_one_rank_is_told_to_all_and_spoils_nothing(three, transport, bad, words):
    assert all(words in error for error in three.run(with_a_bad_argument, bad, transport))


def skipping(g):
    for _ in range(2 * (g.rank != 2)):
        with pytest.raises(RuntimeError, match=r"did not arrive within 0\.3 s"):
            sb.Group(timeout=0.3)
    g.barrier()
    return can_join()


def late_for_the_first_call(g):
    time.sleep(1.5 * (g.rank == 2))
    with pytest.raises(RuntimeError, match=r"did not arrive within 0\.5 s"):
        sb.Group(timeout=0.5)
    return can_join()


def retrying(g):
    time.sleep(2.5 * (g.rank == 2))
    for _ in range(20):
        with contextlib.suppress(RuntimeError):
            return can_join(timeout=1)
    return False


@pytest.mark.parametrize("scenario", [skipping, late_for_the_first_call, retrying])
def test_late_rank_spoils_no_later_group(three, scenario):
    assert three.run(scenario) == [True] * 3
    assert three.run(sb.Group.barrier, is_new=True) == [None] * 3


RESTARTED = """
import os, pathlib, sys, time, torch, samebits as sb

rank, restart = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
time.sleep(0 if restart == "0" else 1 - rank)
os.environ["TORCH_GLOO_LAZY_INIT"] = "1"  # or Gloo itself may find a stale address in the store
torch.distributed.init_process_group("gloo")
if restart == "0":
    sb.Group(timeout=60).close()
    time.sleep(60 * rank)
    sb.Group(timeout=0.2)
total = sb.Group(timeout=60).all_reduce(torch.ones(1))
pathlib.Path(sys.argv[1], str(rank)).write_text(f"{restart} {total.item()}")
"""


def test_group_can_be_made_after_torchrun_has_restarted_the_ranks(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(RESTARTED)
    torchrun(script, tmp_path, flags=["--max-restarts=1"])
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["1 2.0"] * 2


def dying_before_joining(g, moment):
    if g.rank == 1:
        if moment == "while it waits":
            threading.Timer(0.5, os._exit, (1,)).start()
            sb.Group()
        if moment == "midway":
            _connect.HeapTransport = lambda *_: os._exit(1)
            sb.Group()
        os._exit(1)
    time.sleep(1.5 * (g.rank == 2 and moment == "while it waits"))
    start = time.monotonic()
    with pytest.raises(RuntimeError, match="rank 1 has died"):
        sb.Group()
    return time.monotonic() - start


@pytest.mark.parametrize("moment", ["before", "while it waits", "midway"])
def test_rank_that_dies_before_it_has_joined_is_named_promptly(moment):
    with arrange("cpu-processes", 3) as ranks:
        ranks.start(dying_before_joining, moment)
        assert max(ranks.results(but=1)) < PROMPTLY


NEVER_JOINS = """
import os, sys, torch, samebits as sb

rank, store = int(sys.argv[1]), torch.distributed.FileStore(sys.argv[2], 2)
torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
torch.distributed.barrier()
os._exit(0) if rank == 1 else sb.Group()
"""


def test_rank_that_never_made_a_group_is_named_when_it_dies(tmp_path):
    def start(rank):
        command = [sys.executable, "-c", NEVER_JOINS, str(rank), tmp_path / "store"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)

    with start(0) as waiting, start(1):
        try:
            assert "Group: rank 1 has died" in waiting.communicate(timeout=120)[1]
        finally:
            waiting.kill()


def resources():
    gc.collect()
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def faulting(g):
    def fault():
        g.barrier()
        with sb.Group(transport="distributed", timeout=2) as own:
            if g.rank == 0:
                error_of(own, lambda: own.all_reduce(torch.ones(8)))
                own.close()
                closed = resources()  # while the others have yet to hang up
            g.barrier()
        return closed if g.rank == 0 else resources()

    before = resources()
    return before, [fault() for _ in range(2)]


def test_faulted_gloo_group_leaves_no_thread_or_file(three):
    for before, afterwards in three.run(faulting):
        assert all(
            now <= then for after in afterwards for now, then in zip(after, before, strict=True)
        )


def without_peer_access(g):
    """Only the heap's refusal is made up; tests/cpp/join_test.cpp has its cause."""

    def refuse(*_):
        raise RuntimeError("Group: what rank 1 wrote to the heap did not arrive")

    _connect.HeapTransport, _connect.code_of = refuse, lambda _: _errors.Code.NO_PEER_ACCESS
    with pytest.raises(RuntimeError, match="did not arrive"):
        sb.Group(transport="heap")
    with pytest.warns(RuntimeWarning, match="did not arrive. The group takes the distributed"):
        return sb.Group().transport


def test_gpus_that_cannot_share_memory_fall_back_with_a_warning():
    with Processes("cpu", "gloo", "distributed", 2) as ranks:
        assert ranks.run(without_peer_access) == ["distributed"] * 2


def giving_up_before_the_first_transfer(g):
    """NCCL's first transfer blocks on the host for as long as a peer has not made its own."""
    warm_up, released = _transfers.Transfers.warm_up, threading.Event()

    def blocks_or_fails(*_):
        if g.rank == 1:
            raise RuntimeError("it ran out of time")
        released.wait(2 * PROMPTLY)

    _transfers.Transfers.warm_up, start = blocks_or_fails, time.monotonic()
    try:
        with pytest.raises(RuntimeError, match="it ran out of time"):
            sb.Group(transport="distributed")
    finally:
        _transfers.Transfers.warm_up = warm_up
        released.set()
    return time.monotonic() - start < PROMPTLY and can_join("distributed")


def test_rank_that_gives_up_before_the_first_transfer_hangs_no_other(three):
    assert three.run(giving_up_before_the_first_transfer) == [True] * 3
