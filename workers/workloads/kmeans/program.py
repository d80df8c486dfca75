"""The program around the method: options, input, refusals and outputs."""

import contextlib
import json
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

import closeranks as cr
from closeranks.built_ins.options import kmeans_parser, parse
from closeranks.wording import counted
from workers.workloads.inputs import read_own, refuse_reordered
from workers.workloads.kmeans.fitting import Fit, State, first_state, fit
from workers.workloads.kmeans.lloyd import Metric, to_unit_length
from workers.workloads.kmeans.search import Screen, magnitudes
from workers.workloads.kmeans.seeding import plus_plus_start, random_start
from workers.workloads.tables import Floats, Hints, Share, TableError, read_share

# Beyond these, a sum of squared distances can overflow or vanish.
_LARGEST_VALUE, _SMALLEST_SCALE = 1e140, 1e-140
_LABELS_PER_WRITE = 1 << 16


def main() -> None:
    cr.init()
    options = parse(kmeans_parser(), refuse=cr.fail)
    metric = Metric(options.metric)
    share = _load_rows(options, metric)
    screen = Screen(share.rows, centred=metric is not Metric.DOT)
    _refuse_huge(options.data, screen.largest)
    version, saved, _ = cr.load_checkpoint()
    state = _begin(share, screen, options, metric) if version == 0 else State(**saved)
    _report(fit(screen, state, metric, options.iterations, options.tolerance), metric)
    cr.finalize()


def _load_rows(options: Namespace, metric: Metric) -> Share:
    share = read_own(read_share, options.data, options)
    if options.k > share.total_rows:
        cr.fail(f"{options.data}: has {counted(share.total_rows, 'row')}, too few for -k {options.k}")
    return replace(share, rows=_prepared(str(options.data), share.rows, metric, share.first_row))


def _read_centroids(path: Path, shape: tuple[int, int]) -> Share:
    """No option says how to read this file, but its shape is known, which settles lines such as 0,1 and 21,5."""
    try:
        return read_share(path)
    except TableError as error:
        readings = []
        for hints in (Hints(skip=0, decimal="point"), Hints(skip=0, decimal="comma")):
            with contextlib.suppress(TableError):
                readings.append(read_share(path, hints=hints))
        fitting = {it.rows.tobytes(): it for it in readings if it.rows.shape == shape}
        if len(fitting) != 1:
            wanted = f"{counted(shape[0], 'row')} of {counted(shape[1], 'number')}"
            cr.fail(f"--init {error.problem}; it should hold {wanted}, as centroids.csv does")
        return fitting.popitem()[1]


def _load_centroids(options: Namespace, data: Share, metric: Metric) -> Floats:
    path, k, width = options.init, options.k, data.rows.shape[1]
    table = _read_centroids(path, (k, width))
    refuse_reordered(f"--init {path}", table.names, options.data, data.names)
    centroids = table.rows
    if centroids.shape != (k, width):
        cr.fail(
            f"--init {path}: has {counted(len(centroids), 'row')} of {counted(centroids.shape[1], 'column')}, "
            f"but -k and the data call for {k} of {width}"
        )
    centroids = _prepared(f"--init {path}", centroids, metric)
    _refuse_huge(path, magnitudes(centroids)[1])
    return centroids


def _prepared(source: str, rows: Floats, metric: Metric, first_row: int = 0) -> Floats:
    """In the layout that the kernels take, and for cosines of length one."""
    if metric is not Metric.COSINE:
        return np.require(rows, requirements=["C", "A"])
    rows = np.require(rows, requirements=["C", "A", "W"])
    if len(zeros := to_unit_length(rows)):
        cr.fail(
            f"{source}: row {first_row + zeros[0] + 1:,} of the table is all zeros, so it has no cosine with anything; "
            "remove it, or use another --metric"
        )
    return rows


def _refuse_huge(path: Path, largest: float) -> None:
    if largest > _LARGEST_VALUE:
        cr.fail(f"{path}: a value of size {largest:g} is too large to square; scale them to below {_LARGEST_VALUE:g}")


def _begin(share: Share, screen: Screen, options: Namespace, metric: Metric) -> State:
    width = share.rows.shape[1]
    if 0 < cr.allreduce(screen.largest, op="max") < _SMALLEST_SCALE:
        cr.fail(f"{options.data}: the values are too small to square; scale them to above {_SMALLEST_SCALE:g}")
    if cr.rank() == 0:
        skipped = f", below {counted(share.skipped_lines, 'line')} of title or header" if share.skipped_lines else ""
        print(f"{options.data.name}: {counted(share.total_rows, 'row')} of {counted(width, 'column')}{skipped}")
    if isinstance(options.init, Path):
        centroids = cr.broadcast(_load_centroids(options, share, metric) if cr.rank() == 0 else None)
    elif options.init == "random":
        centroids = random_start(share, options.k, options.seed)
    else:
        centroids = plus_plus_start(share, screen, options.k, options.seed)
        if metric is Metric.COSINE:
            centroids = centroids.copy()
            centroids[to_unit_length(centroids), 0] = 1  # rows that cancel out favour no direction
    return first_state(screen, share.total_rows, centroids)


def _report(result: Fit, metric: Metric) -> None:
    state, k = result.state, len(result.state.centroids)
    own = result.labels.astype(np.min_scalar_type(k - 1))
    parts = cr.alltoall([own] + [None] * (cr.world_size() - 1))
    if cr.rank() != 0:
        return
    folder, labels = cr.output_dir(), np.concatenate(parts)
    with (folder / "centroids.csv").open("wb") as file:
        file.writelines(msgspec.json.encode(centroid.tolist())[1:-1] + b"\n" for centroid in state.centroids)
    # A power of two is the width that NumPy copies fastest. The padding is then taken out again.
    lines, sizes = np.array([f"{c}\n" for c in range(k)], f"S{1 << len(str(k - 1)).bit_length()}"), np.zeros(k, int)
    with (folder / "labels.csv").open("wb") as file:
        for start in range(0, len(labels), _LABELS_PER_WRITE):
            block = labels[start : start + _LABELS_PER_WRITE].astype(np.intp)
            file.write(lines.take(block).tobytes().translate(None, b"\0"))
            sizes += np.bincount(block, minlength=k)
    summary = {"inertia": result.inertia, "iterations": state.iterations, "converged": state.converged}
    (folder / "result.json").write_text(json.dumps(summary, indent=2) + "\n")
    ending = "converged after" if state.converged else "stopped at the limit of"
    print(f"inertia {result.inertia:.6g}, {ending} {counted(state.iterations, 'iteration')}")
    if empty := k - int(np.count_nonzero(sizes)):
        cause = "no row has its largest dot product there" if metric is Metric.DOT else "too few rows are different"
        print(f"{counted(empty, 'cluster')} of {k} stayed empty{f': {cause}' if state.converged else ''}")
