"""A job's metrics, thinned for drawing. All but the newest few thousand are read from packs, as arrays."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
from django.db import connection

from controlplane.core import thinning
from controlplane.models import Metric, MetricPack

PACK_ROWS = 4096
MOST_NAMES, MOST_RANKS, WINDOWS = 24, 6, 400
# A pack's points are four rows of these: the ranks, the times, the values and the versions.
_DOUBLE = np.dtype("<f8")
_UNPACKED = (
    f"FROM {Metric._meta.db_table} WHERE job_id = %s AND id > "
    f"(SELECT COALESCE(MAX(last_row), 0) FROM {MetricPack._meta.db_table} WHERE job_id = %s) ORDER BY id"
)

Points = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Curve:
    rank: int
    times: list[float]  # seconds since 1970
    values: list[float | None]  # None where it was NaN or infinite
    versions: list[int]


@dataclass(frozen=True)
class Chart:
    name: str
    curves: list[Curve]
    count: int  # of the points in these curves, before thinning
    not_finite: int
    ranks_left_out: int


@dataclass(frozen=True)
class Charts:
    charts: list[Chart]
    names_left_out: int


def pack(job: int) -> None:
    """Pack the job's newest rows, if there are enough of them."""
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT id {_UNPACKED} LIMIT 1 OFFSET {PACK_ROWS - 1}", (job, job))
        if cursor.fetchone() is None:
            return
    last_row, counts, points = _newest(job)
    MetricPack.objects.create(job_id=job, last_row=last_row, counts=counts, points=points.tobytes())


def _newest(job: int) -> tuple[int, list[tuple[str, int]], Points]:
    with connection.cursor() as cursor:
        cursor.execute(f'SELECT name, "rank", "at", value, version, id {_UNPACKED}', (job, job))
        rows = cursor.fetchall()
    last_row = rows[-1][-1] if rows else 0
    rows.sort(key=itemgetter(0, 1, 2))
    counts = [(name, len(list(run))) for name, run in itertools.groupby(rows, itemgetter(0))]
    return last_row, counts, np.array(list(zip(*rows, strict=True))[1:5], _DOUBLE).reshape(4, -1)


def _packs(job: int) -> Iterator[tuple[list[tuple[str, int]], Points]]:
    last_row, counts, newest = _newest(job)
    packs = MetricPack.objects.filter(job=job).order_by("last_row").values_list("last_row", "counts", "points")
    covered = 0
    for covered, packed_counts, points in packs:  # noqa: B007
        yield packed_counts, np.frombuffer(points, _DOUBLE).reshape(4, -1)
    if covered < last_row:  # or else they were packed in the meantime
        yield counts, newest


def thinned(
    job: int,
    names: Collection[str] = (),
    ranks: Collection[int] = (),
    since: float | None = None,
    until: float | None = None,
    most_names: int = MOST_NAMES,
    most_ranks: int = MOST_RANKS,
    windows: int = WINDOWS,
) -> Charts:
    """Without `names` or `ranks`, the first so many. A curve also has its nearest point beyond each end of the span."""
    runs: defaultdict[str, list[Points]] = defaultdict(list)
    for counts, points in _packs(job):
        start = 0
        for name, count in counts:
            if name in names or not names:
                runs[name].append(points[:, start : start + count])
            start += count
    span = (-np.inf if since is None else since, np.inf if until is None else until)
    charts = [_chart(name, runs[name], ranks, most_ranks, span, windows) for name in sorted(runs)[:most_names]]
    return Charts(charts, len(runs) - len(charts))


def _chart(
    name: str, runs: list[Points], ranks: Collection[int], most_ranks: int, span: tuple[float, float], windows: int
) -> Chart:
    points = np.concatenate(runs, axis=1)
    present = np.flatnonzero(np.bincount(points[0].astype(np.intp))).tolist()
    wanted = [rank for rank in present if rank in ranks or not ranks]
    curves, count, not_finite = [], 0, 0
    for rank in wanted[:most_ranks]:
        own = points[1:] if len(present) == 1 else points[1:].take(np.flatnonzero(points[0] == rank), axis=1)
        if (own[0, 1:] < own[0, :-1]).any():
            own = own.take(np.argsort(own[0], kind="stable"), axis=1)
        first, end = int(np.searchsorted(own[0], span[0])), int(np.searchsorted(own[0], span[1], "right"))
        end = max(first, end)
        inside = first + thinning.keep(own[0, first:end], own[1, first:end], windows)
        kept = np.concatenate([np.arange(max(0, first - 1), first), inside, np.arange(end, min(end + 1, own.shape[1]))])
        times, values, versions = own[:, kept]
        gapped = np.where(np.isfinite(values), values, np.array(None))
        curves.append(Curve(rank, times.tolist(), gapped.tolist(), versions.astype(np.int64).tolist()))
        count += end - first
        not_finite += end - first - int(np.count_nonzero(np.isfinite(own[1, first:end])))
    return Chart(name, curves, count, not_finite, len(wanted) - len(curves))
