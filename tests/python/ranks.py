"""The six ways in which ranks can be arranged. Each runs `scenario(group, *arguments)` on all."""

import contextlib
import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

import samebits as sb

# The device, and for processes the back end and the transport.
ARRANGEMENTS = {
    "cpu-threads": ("cpu", None, None),
    "cpu-processes": ("cpu", "gloo", "heap"),
    "gloo": ("cpu", "gloo", "distributed"),
    "gpu-streams": ("cuda", None, None),
    "gpu-processes": ("cuda", "gloo", "heap"),
    "nccl": ("cuda", "nccl", "distributed"),
}
TIMEOUT = 60.0

_context = multiprocessing.get_context("forkserver")
# The compiler is slow to import, but that would start CUDA, which does not survive a fork.
_compiler = ["torch._inductor.compile_fx"] * (torch.cuda.device_count() == 0)
_context.set_forkserver_preload(["samebits", "hypothesis", "numpy", "pytest", *_compiler])


def arrangements(*names):
    """As parameters, with those that need a GPU marked."""

    def marks(device, backend, _):
        return [pytest.mark.gpu] * (device == "cuda") + [pytest.mark.processes] * bool(backend)

    return [pytest.param(name, marks=marks(*ARRANGEMENTS[name])) for name in names or ARRANGEMENTS]


EVERY = arrangements()
THREADS = arrangements("cpu-threads", "gpu-streams")
ON_GPU = arrangements("gpu-streams", "gpu-processes", "nccl")
PROCESSES = arrangements("cpu-processes", "gloo", "gpu-processes", "nccl")


def arrange(name, world_size, spares=0, **environment):
    device, backend, transport = ARRANGEMENTS[name]
    if backend is None:
        return Threads(device, world_size)
    return Processes(device, backend, transport, world_size, spares, environment)


def padded(g, x):
    return torch.cat([x, x.new_zeros(-len(x) % g.world_size, *x.shape[1:])])


def own_rows(g, x):
    return padded(g, x).tensor_split(g.world_size)[g.rank]


def error_of(g, call):
    """What a call raises, or else `synchronize`. If there is a result, it is all NaN."""
    results = []

    def call_and_wait():
        results.append(call())
        g.synchronize()

    with pytest.raises(RuntimeError) as raised:
        call_and_wait()
    assert all(result.isnan().all() for result in results)
    with pytest.raises(RuntimeError, match="cannot be used again"):
        g.all_gather(torch.ones(1, device=g.device))
    return str(raised.value)


def torchrun(script, *arguments, flags=()):
    """On two processes."""
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *flags]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *flags, script, *arguments],
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result


class Threads(contextlib.AbstractContextManager):
    takes_turns = False

    def __init__(self, device, world_size):
        self.device, self.world_size = device, world_size

    def run(self, scenario, *arguments, **options):
        options = {"device": self.device, "timeout": TIMEOUT, **options}
        return sb.launch(lambda g: scenario(g, *arguments), self.world_size, **options)

    run_on_new_group = run

    def __exit__(self, *_):
        """Nothing outlives a run."""


class Processes(contextlib.AbstractContextManager):
    """They outlive a run, since they are slow to start on a GPU. So do their groups."""

    def __init__(self, device, backend, transport, world_size, spares=0, environment=()):
        self.world_size, self._spares = world_size, spares
        self._settings = {"device": device, "transport": transport}, backend, dict(environment)
        self.takes_turns = device == "cuda"  # at the GPU, which costs milliseconds a call
        self._directory, self._generation = None, 0
        self.processes, self.pipes = [], []

    def __exit__(self, *_):
        self.close()

    def _spawn(self):
        self._directory = self._directory or tempfile.TemporaryDirectory()
        while len(self.processes) < self.world_size + self._spares:
            ours, theirs = _context.Pipe()
            self.processes.append(_context.Process(target=_serve, args=(theirs, *self._settings)))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def start(self, scenario, *arguments, is_new=True, **options):
        """Returns when every rank has its group, or has failed to make one."""
        self._spawn()
        store = f"{self._directory.name}/{self._generation}"
        for rank in range(self.world_size):
            self.pipes[rank].send(
                ((store, rank, self.world_size), scenario, arguments, is_new, options)
            )
        for rank in range(self.world_size):
            self._receive(rank)

    def _receive(self, rank):
        assert self.pipes[rank].poll(2 * TIMEOUT), f"rank {rank} hangs"
        return self.pipes[rank].recv()

    def results(self, but=None):
        outcomes = [self._receive(rank) for rank in range(self.world_size) if rank != but]
        failures = [outcome for has_failed, outcome in outcomes if has_failed]
        assert not failures, "\n".join(failures)
        return [outcome for _, outcome in outcomes]

    def run(self, scenario, *arguments, is_new=False, **options):
        try:
            self.start(scenario, *arguments, is_new=is_new, **options)
            return self.results()
        except BaseException:
            self.close()
            raise

    run_on_new_group = functools.partialmethod(run, is_new=True)

    def replace(self, rank):
        """A spare takes the place of a rank that was killed, in a new process group."""
        self.processes[rank].join()
        self.pipes[rank].close()
        self.processes[rank] = self.processes.pop(self.world_size)
        self.pipes[rank] = self.pipes.pop(self.world_size)
        self._generation += 1

    def close(self):
        for process in self.processes:
            process.kill()
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            process.join()
            pipe.close()
        if self._directory is not None:
            self._directory.cleanup()
        self.processes, self.pipes, self._directory = [], [], None


def _serve(pipe, place, backend, environment):
    # NCCL takes two ranks on one GPU only if they seem to be on different machines.
    os.environ.update(
        CUDA_DEVICE_MAX_CONNECTIONS="4",  # a GPU has only so many for all processes
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        NCCL_HOSTID=f"process-{os.getpid()}",
        **environment,
    )
    torch.set_num_threads(1)
    torch.zeros(1, device=place["device"])

    @functools.lru_cache(1)
    def take_seat(path, rank, world_size):
        if dist.is_initialized():
            dist.destroy_process_group()
        store = dist.FileStore(path, world_size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=world_size)

    def join(**options):
        try:
            return sb.Group(**{**place, "timeout": TIMEOUT, **options})
        except BaseException:
            pipe.send(None)
            raise

    kept = functools.cache(join)
    while True:
        seat, scenario, arguments, is_new, options = pipe.recv()
        take_seat(*seat)
        try:
            group = join(**options) if is_new else kept(**options)
            pipe.send(None)
            try:
                result = scenario(group, *arguments)
            except BaseException:
                with group:  # tells the others
                    raise
            if is_new:
                group.close()
            pipe.send((False, result))
        except BaseException:
            pipe.send((True, f"on rank {seat[1]}: {traceback.format_exc()}"))
