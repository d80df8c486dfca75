"""How long placement takes, for every mapping and ranking, and how that grows with the job.

Run `python -m benchmarks.placement`. It exits 1 if a time is over its target.
"""

import platform
import sys
import time
from collections.abc import Callable, Iterator, Sized
from functools import partial

from closeranks.messages.node import Machine
from controlplane.core import queue
from controlplane.core.placement import Host, PlacementError, Request, check, place
from controlplane.core.steps import Launch
from controlplane.core.terms import JobState, JobView, NodeView, Policy

NODES = 1_000
SLOTS = 10
PACKAGES = (tuple(range(32)), tuple(range(32, 64)))
TARGET_S = 0.1  # and ten times that for ten times the ranks and nodes

MAPPINGS = ("slot", "node", "core", "package", "core:span", "package:span", "ppr:10:node", "ppr:5:package")
RANKINGS = ("slot", "node", "fill", "span")


def requests(nodes: int) -> Iterator[tuple[str, Request]]:
    size = nodes * SLOTS
    for map_by in MAPPINGS:
        for rank_by in RANKINGS:
            request = Request((size,), map_by, rank_by)
            try:
                check(request)
            except PlacementError:
                continue
            yield f"{map_by}, ranked by {rank_by}", request
    for bind_to in ("core", "package"):
        yield f"package, bound to {bind_to}", Request((size,), "package", bind_to=bind_to)
    yield "core, ten apps", Request((nodes,) * SLOTS)
    rankfile = "".join(f"rank {rank}=n{rank % nodes} slot={rank // nodes}\n" for rank in range(size))
    yield "rankfile", Request((size,), "rankfile", layout=rankfile)
    yield "seq", Request((size,), "seq", layout="".join(f"n{rank % nodes}\n" for rank in range(size)))


def placers(nodes: int) -> Iterator[tuple[str, Callable[[], Sized]]]:
    hosts = [Host(f"n{node}", SLOTS, packages=PACKAGES) for node in range(nodes)]
    for name, request in requests(nodes):
        yield name, partial(place, hosts, request)

    machine = Machine("machine", [list(cores) for cores in PACKAGES], 0, "hardware")
    views = {host.name: NodeView(host.name, SLOTS, machine) for host in hosts}
    job = JobView(1, JobState.QUEUED, Policy(Request((nodes * SLOTS,))))

    def schedule() -> Sized:
        [launch] = queue.schedule([job], views, 0.0)[job.id]
        assert isinstance(launch, Launch)
        return launch.seats

    yield "a whole pass of the queue", schedule


def best_s(nodes: int, placer: Callable[[], Sized], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        # Processor time, so that other work on the machine does not count.
        start = time.process_time()
        ranks = placer()
        times.append(time.process_time() - start)
        assert len(ranks) == nodes * SLOTS
        del ranks
    return min(times)


def main() -> int:
    print(f"Python {platform.python_version()} on {platform.machine()}; {SLOTS} slots and 64 cores on each node")
    print(f"{'':32}{NODES * SLOTS:>9,} ranks{NODES * SLOTS * 10:>9,} ranks   growth")
    smalls, larges = [], []
    for (name, small), (_, large) in zip(placers(NODES), placers(NODES * 10), strict=True):
        smalls.append(best_s(NODES, small, repeats=5))
        larges.append(best_s(NODES * 10, large, repeats=2))
        print(f"{name:32}{smalls[-1]:13.3f} s{larges[-1]:13.3f} s{larges[-1] / smalls[-1]:8.1f}x")
    print(f"{'slowest':32}{max(smalls):13.3f} s{max(larges):13.3f} s")
    print(f"{'target':32}{TARGET_S:13.3f} s{TARGET_S * 10:13.3f} s")
    print(f"growth over all rows: {sum(larges) / sum(smalls):.1f}x, where 10x is in proportion")
    return int(max(smalls) > TARGET_S or max(larges) > TARGET_S * 10)


if __name__ == "__main__":
    sys.exit(main())
