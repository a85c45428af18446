"""The one timer that the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

Call = Callable[[], object]


def _medians(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """The candidates take turns, so that a drifting clock or a warming chip costs each the same."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    names = list(timers)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(timers[name]())
    return {name: statistics.median(values) for name, values in times.items()}


def _graph_timer(calls: Sequence[Call]) -> Callable[[], float]:
    calls[0]()  # loads the kernel, which cannot be done during a capture
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    def measure() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / len(calls)

    return measure


def gpu_microseconds(candidates: Mapping[str, Sequence[Call]], rounds: int = 7) -> dict[str, float]:
    """The time of one call, from a CUDA graph of each candidate's calls."""
    torch.cuda.empty_cache()  # earlier graphs' memory, which cannot be taken back during a capture
    return _medians({name: _graph_timer(calls) for name, calls in candidates.items()}, rounds)


def copy_rate() -> float:
    """In bytes a microsecond, read and written. A graph gives a plain copy of this size to the copy
    engines, which are slower than a kernel."""
    source = torch.randn(1 << 27, device="cuda")
    copy = partial(torch.neg, source, out=torch.empty_like(source))
    return 2 * source.nbytes / gpu_microseconds({"copy": [copy] * 4})["copy"]


def _wall_timer(calls: Sequence[Call], ready: Call) -> Callable[[], float]:
    calls[0]()

    def measure() -> float:
        time.sleep(0.05)  # lets the last candidate's threads stop spinning
        ready()
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) * 1e6 / len(calls)

    return measure


def cpu_microseconds(
    candidates: Mapping[str, Sequence[Call]], rounds: int = 7, ready: Call = lambda: None
) -> dict[str, float]:
    """The time that one call takes on the host. The clock starts when `ready` returns."""
    return _medians({name: _wall_timer(calls, ready) for name, calls in candidates.items()}, rounds)
