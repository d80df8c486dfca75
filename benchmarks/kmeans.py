"""k-means beside scikit-learn and faiss: `python -m benchmarks.kmeans [PART ...]`.

- `lloyd`: in one process and on one thread, 20 iterations from the same random rows, then the labels. The peers get
  the rows as float32, which is faiss's only type and scikit-learn's faster one, and faiss is told to use all of them.
  Ours gets float64, and its time includes making its own small copy. A peer counts only if it ends within 0.5% of
  our inertia. scikit-learn's Elkan is tried too. Each time is the best of a few runs.
- `command`: `closeranks run -n 2` on a running node, from the file to the three outputs, beside a script that does the
  same with pandas and each peer on two threads: with the same start and 20 iterations, and then with the defaults of
  ours and of scikit-learn. faiss's defaults cluster a sample, and so do not reach the same inertia.
- `scaling`: one rank beside two, and ten times the rows, as the ranks time it from their rows in memory to their
  labels, with a start drawn by k-means++. Memory is what the largest rank gained at its peak.
- `quality`: the median inertia over seeds, with the defaults of ours and of scikit-learn.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.csv
from sklearn.cluster import KMeans
from threadpoolctl import threadpool_limits

import closeranks as cr
from benchmarks.programs.kmeans_timed import cluster_rows, make_rows
from benchmarks.stage import PROGRAMS, Score, run_job, running_cluster, scratch

ITERATIONS = 20
# Rows, columns, k, and the number of groups that the rows are drawn around.
SHAPES = [
    (500_000, 2, 100, 100),
    (500_000, 3, 8, 0),
    (200_000, 16, 50, 50),
    (200_000, 16, 50, 0),
    (40_000, 32, 1000, 0),
    (50_000, 128, 100, 100),
    (50_000, 128, 100, 0),
    (50_000, 128, 5, 0),
    (10_000, 768, 20, 20),
    (10_000, 768, 256, 0),
]
REAL_DATA = Path(__file__).parents[2] / "shared" / "data"


def name(count, width, k, groups):
    return f"{count:,} x {width}, k = {k}, {'clustered' if groups else 'no clusters'}"


def timed(work, budget_s=1.0):
    """The least time of up to five runs, and the result."""
    times = []
    while len(times) < 5 and sum(times) < budget_s:
        began = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - began)
    return min(times), result


def inertia_of(rows, centroids, labels):
    return float(np.square(rows - centroids[labels]).sum())


def by_scikit_learn(singles, start, algorithm):
    model = KMeans(len(start), init=start, n_init=1, max_iter=ITERATIONS, tol=0, algorithm=algorithm).fit(singles)
    return model.cluster_centers_, model.labels_


def by_faiss(singles, start):
    model = faiss.Kmeans(singles.shape[1], len(start), niter=ITERATIONS, max_points_per_centroid=len(singles))
    model.train(singles, init_centroids=start)
    return model.centroids, model.index.search(singles, 1)[1][:, 0]


def compare_lloyd(shape):
    count, width, k, groups = shape
    rows = make_rows(count, width, groups)
    singles, start = rows.astype(np.float32), rows[:k].astype(np.float32)
    ours_s, ours = timed(lambda: cluster_rows(rows, k, start=rows[:k], iterations=ITERATIONS))
    peers = {
        "scikit-learn": lambda: by_scikit_learn(singles, start, "lloyd"),
        "faiss": lambda: by_faiss(singles, start),
    }
    if groups:  # its bounds spare it nothing elsewhere
        peers["Elkan"] = lambda: by_scikit_learn(singles, start, "elkan")
    runs = {peer: timed(work) for peer, work in peers.items()}
    return ours_s, {peer: s for peer, (s, result) in runs.items() if inertia_of(rows, *result) < 1.005 * ours.inertia}


def show_ratios(score, what, measured):
    ratios = []
    for title, (ours_s, peers_s) in measured:
        ratios.append(min(peers_s.values()) / ours_s)
        others = ", ".join(f"{peer} {s:.3f}" for peer, s in peers_s.items())
        score.show(f"{what} {title}", f"{ours_s:.3f} s; {others}: {ratios[-1]:.1f}x", "1x", ratios[-1] >= 1)
    mean = statistics.geometric_mean(ratios)
    score.show(f"{what} geometric mean", f"{mean:.1f}x", "2x", mean >= 2)


def lloyd(score):
    with threadpool_limits(1):
        show_ratios(score, "Lloyd,", ((name(*shape), compare_lloyd(shape)) for shape in SHAPES))


def compare_commands(cluster, folder, shape, suffix, defaults):
    count, width, k, groups = shape
    rows, data = make_rows(count, width, groups), folder / f"rows{suffix}"
    if suffix == ".npy":
        np.save(data, rows.astype(np.float32))
    else:
        pyarrow.csv.write_csv(pa.table({f"x{j}": rows[:, j].astype(np.float32) for j in range(width)}), data)
    np.save(folder / "start.npy", rows[:k])
    options = [] if defaults else ["--init", folder / "start.npy", "--iterations", ITERATIONS]

    def inertia():
        return json.loads((folder / "out" / "result.json").read_text())["inertia"]

    def by_peer(peer):
        words = [sys.executable, PROGRAMS / "kmeans_peer.py", peer, data, folder / "out", k, *options[1::2]]
        subprocess.run(list(map(str, words)), env=os.environ | {"OMP_NUM_THREADS": "2"}, check=True)
        return inertia()

    ours_s, _ = timed(lambda: run_job(cluster, "-n", 2, "--output", folder / "out", "kmeans", data, "-k", k, *options))
    ours = inertia()
    if defaults:  # each from its own start: `quality` compares where they end
        return ours_s, {"scikit-learn": timed(lambda: by_peer("scikit-learn"))[0]}
    runs = {peer: timed(lambda peer=peer: by_peer(peer)) for peer in ("scikit-learn", "faiss")}
    return ours_s, {peer: s for peer, (s, theirs) in runs.items() if theirs < 1.005 * ours}


def command(score):
    cases = [(SHAPES[0], ".csv"), (SHAPES[3], ".csv"), (SHAPES[5], ".npy"), (SHAPES[9], ".npy")]
    with running_cluster("--slots", 2) as cluster, scratch() as folder:
        np.save(folder / "first.npy", np.eye(2))
        run_job(cluster, "-n", 2, "kmeans", folder / "first.npy", "-k", 2)  # a node's first job loads the kernels
        for what, defaults in (("Command,", False), ("Defaults,", True)):
            measured = (
                (f"{name(*shape)}, {suffix}", compare_commands(cluster, folder, shape, suffix, defaults))
                for shape, suffix in cases
            )
            show_ratios(score, what, measured)


def scaling(score):
    def measure(ranks, *shape):
        words = "-n", ranks, "--env", "OMP_NUM_THREADS=1", PROGRAMS / "kmeans_timed.py", *shape, ITERATIONS
        return json.loads(next(line for line in run_job(cluster, *words) if line.startswith("{")))

    with running_cluster("--slots", 2) as cluster:
        for count, *rest in ((2_000_000, 2, 100, 100), (1_000_000, 16, 50, 0), (200_000, 128, 100, 0)):
            one, two, tenth = measure(1, count, *rest), measure(2, count, *rest), measure(1, count // 10, *rest)
            title, ratio = name(count, *rest), one["s"] / two["s"]
            score.show(
                f"Two ranks, {title}", f"{two['s']:.3f} s; one {one['s']:.3f}: {ratio:.2f}x", "1.8x", ratio >= 1.8
            )
            for what, key in (("time", "s"), ("memory", "MiB")):
                ratio = one[key] / tenth[key]
                figure = f"{one[key]:.3g} {key}; a tenth {tenth[key]:.3g}: {ratio:.1f}x"
                score.show(f"Ten times the rows, {what}", figure, "10x at most", ratio <= 10)


def quality(score):
    cases = {name(*it): (make_rows(it[0], it[1], it[3]), it[2]) for it in ((10_000, 2, 100, 100), (5000, 64, 30, 50))}
    cases["10,000 x 8, k = 20, no clusters"] = make_rows(10_000, 8, 0), 20
    cases["10,000 x 5, k = 40, long tails"] = np.random.default_rng(0).lognormal(size=(10_000, 5)), 40
    if REAL_DATA.exists():
        cases["S1, k = 15"] = np.loadtxt(REAL_DATA / "s1.data"), 15
        letters = np.loadtxt(REAL_DATA / "letter-recognition.data", delimiter=",", usecols=range(1, 17))
        cases["letters, k = 26"] = letters, 26
    for title, (rows, k) in cases.items():
        with threadpool_limits(1):
            ours = statistics.median(cluster_rows(rows, k, seed=seed).inertia for seed in range(31))
            theirs = statistics.median(KMeans(k, random_state=seed).fit(rows).inertia_ for seed in range(31))
        figure = f"{ours:.6g}; scikit-learn {theirs:.6g}: {ours / theirs:.4f}"
        score.show(f"Median inertia, {title}", figure, "1 at most", ours <= theirs * (1 + 1e-9))


PARTS = {part.__name__: part for part in (lloyd, command, scaling, quality)}

if __name__ == "__main__":
    cr.init()
    score = Score()
    for part in sys.argv[1:] or PARTS:
        PARTS[part](score)
    score.exit()
