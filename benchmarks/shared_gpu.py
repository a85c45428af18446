"""Times graphs of ranks that are streams on one GPU."""

import statistics
from collections.abc import Mapping

import torch
from timing import Call

import samebits as sb

#: Row-parallel layers, as K for each rank and N; and their numbers of rows.
LAYERS = [(4224, 512), (1024, 8192), (3584, 8192)]
ROWS = [1 << shift for shift in range(14)]


def microseconds(
    g: sb.Group, candidates: Mapping[str, Call], repeats: int, rounds: int = 7
) -> dict[str, float]:
    """Of one call on all ranks, as the median of the slowest rank's time."""
    graphs = {name: torch.cuda.CUDAGraph() for name in candidates}
    token = torch.zeros(1, device=g.device)
    with g.graph_capture():
        for name, call in candidates.items():
            call()
            g.barrier()
            graphs[name].capture_begin()
            for _ in range(repeats):
                call()
            graphs[name].capture_end()
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, graph in graphs.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Each thread queues all of its work before any of it starts.
            torch.cuda._sleep(4_000_000)
            g.all_reduce(token)
            start.record()
            graph.replay()
            end.record()
            g.barrier()
            own = torch.tensor([start.elapsed_time(end) * 1000 / repeats], device=g.device)
            times[name].append(g.all_gather(own).max().item())
    g.barrier()
    return {name: statistics.median(values) for name, values in times.items()}
