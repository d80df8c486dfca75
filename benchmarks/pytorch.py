"""A training step with closeranks.torch, protection on, beside DDP on Gloo: `python -m benchmarks.pytorch [DEVICE]`.

Two ranks train a stack of linear layers. A batch of one with plain SGD is the case in which communication dominates.
Both sides run as jobs of one cluster, so with the same threads, in turns; each figure is the better of two runs.
"""

import sys

from benchmarks.stage import PROGRAMS, Score, run_job, running_cluster

SECONDS, RUNS = 1.5, 2
# The model in MiB, the batch, the optimizer, and the ratio to reach
CASES = [(1, 1, "SGD", 2), (1, 128, "Adam", 1), (100, 1, "SGD", 2), (100, 32, "Adam", 1)]


def step_s(cluster, library, device, case):
    lines = run_job(cluster, "-n", 2, "--oversubscribe", PROGRAMS / "steptime.py", library, device, SECONDS, case)
    return next(float(line.split()[1]) for line in lines if line.startswith("step "))


def main(device="cpu"):
    score = Score()
    with running_cluster() as cluster:
        for mib, batch, optimizer, target in CASES:
            case = f"{mib},{batch},{optimizer}"
            runs = [[step_s(cluster, it, device, case) for it in ("closeranks", "gloo")] for _ in range(RUNS)]
            we, they = map(min, zip(*runs, strict=True))
            figure = f"{we * 1e3:.2f} ms, DDP {they * 1e3:.2f} ms: {they / we:.2f}x"
            score.show(f"A step of {mib} MiB, batch {batch}, {optimizer}", figure, f"{target}x", they / we >= target)
    score.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
