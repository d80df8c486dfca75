"""SIGKILLs at random moments."""

import contextlib
import os
import random
import signal
import time

from harness import latest


def kill_at_random(cluster, id, seed, most):
    """Kills one or two ranks at a time, also while others recover, until the job ends. Returns how many."""
    draws, killed = random.Random(seed), set()
    cluster.until(id, lambda job: job["version"] or (job["ranks"] and latest(job)[0]["level_at"]))
    while len(killed) < most and (job := cluster.job(id))["ended_at"] is None:
        time.sleep(draws.uniform(0, 0.2))
        pids = [it["pid"] for it in latest(job) if it["pid"] and not it["ending"]]
        for pid in draws.sample(pids, min(len(pids), draws.choice((1, 1, 1, 2)))):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                killed.add(pid)
    return len(killed)
