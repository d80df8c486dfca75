"""The built-in `kmeans`: Lloyd's method over the ranks' shares of a table, one allreduce to an iteration."""

import json
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import closeranks as cr
from workers.workloads.lloyd import Labels, assign, blocks, next_centroids, squared_norms, tally
from workers.workloads.options import kmeans_parser, parse
from workers.workloads.seeding import plus_plus_start, random_start
from workers.workloads.tables import Floats, Hints, Share, TableError, read_share

# Beyond this, a sum of squared distances can overflow.
_LARGEST_VALUE = 1e140


class State(NamedTuple):
    """All that a replacement needs besides its rows."""

    centroids: Floats
    mean: Floats
    variance: float
    iterations: int = 0
    converged: bool = False


def main() -> None:
    cr.init()
    options = parse(kmeans_parser(), refuse=cr.fail)
    share = _load_rows(options)
    version, saved, _ = cr.load_checkpoint()
    state = _first_state(share, options) if version == 0 else State(**saved)
    while not state.converged and state.iterations < options.iterations:
        state = _iterate(share.rows, state, options.tolerance)
        cr.checkpoint(state._asdict())
    _finish(share.rows, state)
    cr.finalize()


def _load_rows(options: Namespace) -> Share:
    try:
        share = read_share(
            options.data, cr.rank(), cr.world_size(), Hints(options.columns, options.skip, options.decimal)
        )
    except TableError as error:
        cr.fail(str(error))
    if options.k > share.total_rows:
        cr.fail(f"{options.data}: has {_count(share.total_rows, 'row')}, too few for -k {options.k}")
    _refuse_huge_values(options.data, share.rows)
    return share


def _load_centroids(path: Path, k: int, width: int) -> Floats:
    try:
        centroids = read_share(path).rows
    except TableError as error:
        cr.fail(f"--init {error.problem}")
    if centroids.shape != (k, width):
        cr.fail(
            f"--init {path}: has {_count(len(centroids), 'row')} of {_count(centroids.shape[1], 'column')}, "
            f"but -k and the data call for {k} of {width}"
        )
    _refuse_huge_values(path, centroids)
    return centroids


def _refuse_huge_values(path: Path, rows: Floats) -> None:
    extreme = max(rows.min(initial=0), rows.max(initial=0), key=abs)
    if abs(extreme) > _LARGEST_VALUE:
        cr.fail(f"{path}: {extreme:g} is too large to square; scale the values to below {_LARGEST_VALUE:g}")


def _first_state(share: Share, options: Namespace) -> State:
    rows, width = share.rows, share.rows.shape[1]
    if isinstance(options.init, Path):
        centroids = cr.broadcast(_load_centroids(options.init, options.k, width) if cr.rank() == 0 else None)
    elif options.init == "random":
        centroids = random_start(share, options.k, options.seed)
    else:
        centroids = plus_plus_start(share, options.k, options.seed)
    mean = cr.allreduce(rows.sum(axis=0)) / share.total_rows
    spread = cr.allreduce(float(sum(squared_norms(rows[block] - mean).sum() for block in blocks(len(rows), width))))
    if cr.rank() == 0:
        skipped = f", below {_count(share.skipped_lines, 'line')} of title or header" if share.skipped_lines else ""
        print(f"{options.data.name}: {_count(share.total_rows, 'row')} of {_count(width, 'column')}{skipped}")
    return State(centroids, mean, spread / (share.total_rows * width))


def _iterate(rows: Floats, state: State, tolerance: float) -> State:
    total = tally(rows, state.centroids, state.mean, cr.rank(), cr.world_size())
    cr.allreduce(total.packed)
    cr.log(inertia=total.inertia)
    centroids = next_centroids(total, state.centroids, state.mean)
    shift = float(squared_norms(centroids - state.centroids).sum())
    return state._replace(
        centroids=centroids, iterations=state.iterations + 1, converged=shift <= tolerance * state.variance
    )


def _finish(rows: Floats, state: State) -> None:
    k = len(state.centroids)
    labels, distances = assign(rows, state.centroids)
    inertia = cr.allreduce(float(distances.sum()))
    # Every rank receives every label, so they travel in the smallest type that holds them.
    all_labels = cr.allgather(labels.astype(np.min_scalar_type(k - 1)))
    if cr.rank() != 0:
        return
    _write_outputs(cr.output_dir(), state, all_labels, inertia)
    ending = "converged after" if state.converged else "stopped at the limit of"
    print(f"inertia {inertia:.6g}, {ending} {_count(state.iterations, 'iteration')}")
    sizes = np.sum([np.bincount(part, minlength=k) for part in all_labels], axis=0)
    if empty := k - int(np.count_nonzero(sizes)):
        cause = ": the table has too few different rows" if state.converged else ""
        print(f"{_count(empty, 'cluster')} of {k} stayed empty{cause}")


def _write_outputs(folder: Path, state: State, all_labels: list[Labels], inertia: float) -> None:
    with (folder / "centroids.csv").open("w") as file:
        file.writelines(",".join(map(repr, centroid.tolist())) + "\n" for centroid in state.centroids)
    with (folder / "labels.csv").open("w") as file:
        for labels in all_labels:
            file.writelines("\n".join(map(str, labels[block].tolist())) + "\n" for block in blocks(len(labels), 1))
    result = {"inertia": inertia, "iterations": state.iterations, "converged": state.converged}
    (folder / "result.json").write_text(json.dumps(result, indent=2) + "\n")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


if __name__ == "__main__":
    main()
