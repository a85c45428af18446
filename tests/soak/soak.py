"""Runs seeded random calls of every kernel from several processes at once, to find races.

A round draws its cases, and runs them back to back in shuffled orders: on two streams, and from
CUDA graphs. Every result must have the bits of the first, and every process the same digest. The
processes take turns at the GPU, which stops kernels at moments that a test alone never would.
"""

import argparse
import concurrent.futures
import contextlib
import itertools
import multiprocessing
import os
import sys
import time

import torch
from soak_cases import Draw, collectives, on_one_rank

import samebits as sb

GRAPH_REPLAYS = 6
CALLS_IN_A_ROW = 3


def bits(x):
    return x.contiguous().view(-1).view(torch.uint8)


class Tally:
    """Compares on the device, so that the queue stays full."""

    def __init__(self, cases):
        self.cases, self.calls = cases, 0
        self.first = [[bits(x) for x in case.run()] for case in cases]
        self.differs = torch.zeros(2, len(cases), dtype=torch.bool, device=self.first[0][0].device)

    def run(self, order, lane=0):
        results = [self.cases[i].run() for i in order]
        for i, own in zip(order, results, strict=True):
            for x, first in zip(own, self.first[i], strict=True):
                self.differs[lane, i] |= (bits(x) != first).any()

    def shuffled(self, draw, is_captured=False):
        order = draw.sample(range(len(self.cases)), len(self.cases))
        self.calls += len(order) * CALLS_IN_A_ROW * (GRAPH_REPLAYS if is_captured else 1)
        return [i for i in order for _ in range(CALLS_IN_A_ROW)]

    def finish(self):
        """The number of calls, and a digest of each case's results."""
        for case, differs in zip(self.cases, self.differs.any(0).tolist(), strict=True):
            if differs:
                raise RuntimeError(f"the bits of {case.name} do not repeat")
        sums = ([int(x.sum()) for x in results] for results in self.first)
        return self.calls, [(case.name, own) for case, own in zip(self.cases, sums, strict=True)]


def round_on_one_rank(draw):
    tally, on_gpu = Tally(on_one_rank(draw)), draw.device == "cuda"
    if not on_gpu:
        tally.run(tally.shuffled(draw))
        return tally.finish()
    lanes = [(torch.cuda.Stream(), torch.cuda.CUDAGraph()) for _ in range(2)]
    for lane, (stream, graph) in enumerate(lanes):
        with torch.cuda.graph(graph, stream=stream):
            tally.run(tally.shuffled(draw, is_captured=True), lane)
    for turn, (lane, (stream, graph)) in itertools.product(range(GRAPH_REPLAYS), enumerate(lanes)):
        with torch.cuda.stream(stream):
            graph.replay()
            if turn == 0:
                tally.run(tally.shuffled(draw), lane)
    torch.cuda.synchronize()
    return tally.finish()


def round_of_a_rank(g, draw):
    tally = Tally(list(collectives(draw, g)))
    tally.run(tally.shuffled(draw))
    if draw.device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with g.graph_capture() as capture, torch.cuda.graph(graph, stream=capture.stream):
            tally.run(tally.shuffled(draw, is_captured=True))
        g.barrier()
        for _ in range(GRAPH_REPLAYS):
            graph.replay()
    g.barrier()
    return tally.finish()


def one_round(seed, device, shrink):
    """Odd seeds are for the collectives, whose ranks are threads."""
    if seed % 2 == 0:
        return round_on_one_rank(Draw(seed, device, shrink))
    world_size = 2 if seed % 4 == 1 else 4
    ranks = sb.launch(
        lambda g: round_of_a_rank(g, Draw(seed, device, shrink)),
        world_size,
        device=device,
        timeout=60,
    )
    return sum(calls for calls, _ in ranks), [digest for _, own in ranks for digest in own]


def one_process(options):
    rounds, start = [], time.monotonic()
    for seed in itertools.count(options.seed):
        try:
            rounds.append(one_round(seed, options.device, options.shrink))
        except RuntimeError as error:
            raise RuntimeError(f"with --seed {seed}: {error}") from error
        if len(rounds) > 1 and time.monotonic() - start > options.seconds:
            return rounds


def compare(processes, first_seed):
    for seed, rounds in enumerate(itertools.zip_longest(*processes), first_seed):
        for cases in zip(*(digests for _, digests in filter(None, rounds)), strict=True):
            if any(case != cases[0] for case in cases):
                raise RuntimeError(f"with --seed {seed}: processes differ in {cases[0][0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180, help="for which to start new rounds")
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides the large sizes")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("soak: there is no GPU")
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # a queue for each rank's stream
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(
            concurrent.futures.ProcessPoolExecutor(options.processes, context)
        )
        # One that fails may leave the others waiting, and a kernel that hangs never returns.
        stack.callback(lambda: [child.kill() for child in context.active_children()])
        started = [pool.submit(one_process, options) for _ in range(options.processes)]
        finished = concurrent.futures.as_completed(started, options.seconds + 240)
        processes = [future.result() for future in finished]
    compare(processes, options.seed)
    calls = sum(calls for rounds in processes for calls, _ in rounds)
    rounds = max(map(len, processes))
    print(f"soak: {calls} calls, {rounds} rounds from {len(processes)} processes; all bits repeat")


if __name__ == "__main__":
    main()
