"""What the benchmarks share: a cluster, and keeping score."""

import contextlib
import sys
import tempfile
from pathlib import Path

from harness import Cluster

PROGRAMS = Path(__file__).with_name("programs")
BIN = Path(sys.executable).parent


@contextlib.contextmanager
def scratch():
    with tempfile.TemporaryDirectory(prefix="closeranks-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def running_cluster(*options):
    with scratch() as folder:
        cluster = Cluster(folder / "home", *options).start()
        try:
            yield cluster
        finally:
            cluster.stop()


def run_job(cluster, *words):
    """What a job prints. It is followed as a user's would be: the tests' own polling would take a core from it."""
    done = cluster.cli("run", "--retries", 0, *words, timeout_s=3600)
    return [line.removeprefix("[0] ") for line in done.stdout.splitlines()]


class Score:
    def __init__(self):
        self.misses = 0

    def show(self, what, figure, target, met):
        self.misses += not met
        print(f"{what:<58} {figure:<44} target {target:<14} {'met' if met else 'MISSED'}", flush=True)

    def exit(self):
        sys.exit(int(self.misses > 0))
