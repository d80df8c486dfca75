"""A training step with closeranks.torch, protection on, beside DDP on Gloo: `python -m benchmarks.pytorch [DEVICE]`.

Two ranks train a stack of linear layers. A batch of one with plain SGD is the case in which communication dominates.
Both sides run as jobs of one cluster, so with the same threads, in turns; each figure is the better of two runs.
With `cuda` both ranks share one GPU, which NCCL refuses, so it is timed with one rank.
"""

import sys

from benchmarks.stage import PROGRAMS, Score, running_cluster

SECONDS, RUNS = 1.5, 2
# The model in MiB, the batch, the optimizer, and the ratio to reach
CASES = [(1, 1, "SGD", 2), (1, 128, "Adam", 1), (100, 1, "SGD", 2), (100, 32, "Adam", 1)]
# On a GPU, also a batch that keeps it busy
GPU_CASES = [*CASES, (100, 16384, "Adam", 1)]


def step_s(cluster, library, device, case, ranks=2):
    words = PROGRAMS / "steptime.py", library, device, SECONDS, case
    printed = cluster.cli("torchrun", "--nproc-per-node", ranks, "--max-restarts", 0, *words, timeout_s=600).stdout
    return float(printed.rpartition("step ")[2].split()[0])


def main(device="cpu"):
    score = Score()
    with running_cluster() as cluster:
        for mib, batch, optimizer, target in GPU_CASES if device == "cuda" else CASES:
            case = f"{mib},{batch},{optimizer}"
            runs = [[step_s(cluster, it, device, case) for it in ("closeranks", "gloo")] for _ in range(RUNS)]
            we, they = map(min, zip(*runs, strict=True))
            figure = f"{we * 1e3:.2f} ms, DDP {they * 1e3:.2f} ms: {they / we:.2f}x"
            score.show(f"A step of {mib} MiB, batch {batch}, {optimizer}", figure, f"{target}x", they / we >= target)
            if device == "cuda":
                alone_s = step_s(cluster, "nccl", device, case, ranks=1)
                print(f"{'  One rank on NCCL, which sends nothing':<58} {alone_s * 1e3:.2f} ms", flush=True)
    score.exit()


if __name__ == "__main__":
    main(*sys.argv[1:])
