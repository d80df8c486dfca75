"""Every collective beside Gloo, Open MPI and XGBoost's Rabit."""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys

from benchmarks.stage import BIN, PROGRAMS, Score, run_job, running_cluster, scratch
from closeranks.wording import size_text

PROGRAM = PROGRAMS / "collectives.py"
CALLS = "allreduce,broadcast,allgather,reduce,reduce_scatter,alltoall,rotate,barrier"
SIZES = ",".join(map(str, (8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20)))
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}


def run_each(commands_and_variables):
    processes = [
        subprocess.Popen(command, env=ONE_THREAD | own, stdout=subprocess.DEVNULL)
        for command, own in commands_and_variables
    ]
    if any([process.wait() for process in processes]):  # noqa: C419  # waits for all
        raise RuntimeError(f"{processes[0].args} failed")


def gloo(ranks, words):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    run_each(([sys.executable, PROGRAM, "gloo", *words], store | {"RANK": str(rank)}) for rank in range(ranks))


def mpi(ranks, words):
    flags = ["--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    run_each([([BIN / "mpirun", *flags, "-n", str(ranks), sys.executable, PROGRAM, "mpi", *words], {})])


def rabit(ranks, words):
    from xgboost.tracker import RabitTracker

    tracker = RabitTracker(ranks, "127.0.0.1")
    tracker.start()
    run_each(
        [([sys.executable, PROGRAM, "rabit", *words], {"RABIT_TRACKER": json.dumps(tracker.worker_args())})] * ranks
    )
    tracker.wait_for()


def measure(cluster, ranks, options):
    def closeranks(*flags):
        return lambda ranks, words: run_job(cluster, "-n", ranks, *flags, PROGRAM, "closeranks", *words)

    runners = {
        "ours": closeranks(),
        "links": closeranks("--transport", "links"),
        "gloo": gloo,
        "mpi": mpi,
        "rabit": rabit,
    }
    results = {}
    for name in options.libraries.split(","):
        with scratch() as folder:
            runners[name](ranks, [str(folder / "result"), options.calls, options.sizes])
            for case, time_s in json.loads((folder / "result").read_text()).items():
                # A library that is named twice, as Gloo is because its times swing, gets its better run.
                results.setdefault(case, {})[name] = min(time_s, results.get(case, {}).get(name, time_s))
    return results


def targets(ranks, size):
    """How many times faster than each peer."""
    against_tcp = 10 if size <= 4 << 10 else 5 if size < 1 << 20 else 2
    wanted = {("ours", "gloo"): against_tcp, ("ours", "rabit"): against_tcp, ("links", "gloo"): 1}
    if size >= 64 << 10 and ranks <= len(os.sched_getaffinity(0)):
        wanted["ours", "mpi"] = 2 if size >= 128 << 20 else 1
    return wanted


def report(score, ranks, results):
    pairs = [("ours", "gloo"), ("ours", "rabit"), ("ours", "mpi"), ("links", "gloo")]
    names = ("ours", "links", "gloo", "rabit", "mpi")
    print(f"\n{ranks} ranks. Microseconds, then how many times faster; * marks a missed target.")
    print(f"{'':<24}" + "".join(f"{name:>10}" for name in names) + "".join(f"{'/'.join(pair):>13}" for pair in pairs))
    verdicts = {pair: [] for pair in pairs}
    for case, times_s in sorted(results.items(), key=lambda entry: CALLS.split(",").index(entry[0].split()[0])):
        call, size = case.split()[0], int(case.split()[1])
        row = f"{call:<15}{size_text(size) * (call != 'barrier'):>9}"
        row += "".join(f"{1e6 * times_s[name]:>10,.1f}" if name in times_s else f"{'-':>10}" for name in names)
        for pair in pairs:
            ratio = times_s[pair[1]] / times_s[pair[0]] if set(pair) <= times_s.keys() else None
            target = targets(ranks, size).get(pair)
            if ratio and target:
                verdicts[pair].append((ratio, ratio >= target))
            row += f"{ratio:>12.1f}{'*' if target and ratio < target else ' '}" if ratio else f"{'-':>12} "
        print(row)
    for pair, found in verdicts.items():
        if found:
            mean, met = statistics.geometric_mean(ratio for ratio, _ in found), sum(met for _, met in found)
            figure = f"{met} of {len(found)} cases; geometric mean {mean:.1f}x"
            whole = met == len(found) and (pair[0] == "ours" or mean >= 2)
            score.show(
                f"{ranks} ranks, {pair[0]} against {pair[1]}", figure, "all" if pair[0] == "ours" else "all, 2x", whole
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"ranks": "2,4,8", "calls": CALLS, "sizes": SIZES, "libraries": "gloo,ours,links,mpi,rabit,gloo"}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", default=default, help="default: %(default)s")
    options, score = parser.parse_args(), Score()
    with running_cluster() as cluster:
        for ranks in map(int, options.ranks.split(",")):
            report(score, ranks, measure(cluster, ranks, options))
            sent = dict(map(str.split, run_job(cluster, "-n", ranks, "--transport", "links", PROGRAMS / "traffic.py")))
            figure = ", ".join(f"{call} {times}" for call, times in sent.items())
            score.show(
                f"{ranks} ranks, bytes that a rank sends per byte of array",
                figure,
                "under 2",
                max(map(float, sent.values())) < 2,
            )
    score.exit()


if __name__ == "__main__":
    main()
