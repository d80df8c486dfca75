"""A job's metrics, kept small enough to draw."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import itemgetter

Point = tuple[float, float, int]  # time, value, version
Row = tuple[str, int, float, float | None, int]  # name, rank, and a point whose NaN is None

WINDOWS = 400
MAX_CHARTS = 24
MAX_CURVES = 6  # in one chart

_time, _value = itemgetter(0), itemgetter(1)


def thin(points: Iterable[Point], windows: int = WINDOWS) -> list[Point]:
    """Keeps the ends and, of each window of time, the lowest value, the highest, and one that is not finite.

    The windows are powers of two long, so thinning a curve again as it grows does not make its old part jitter.
    """
    ordered = sorted(points, key=_time)
    if len(ordered) <= 2 * windows:
        return ordered
    width = 2.0 ** math.ceil(math.log2(max(ordered[-1][0] - ordered[0][0], 0.001) / windows))
    kept, start = [ordered[0], ordered[-1]], 0
    while start < len(ordered):
        end = bisect_left(ordered, (ordered[start][0] // width + 1) * width, start + 1, key=_time)
        window, start = ordered[start:end], end
        if finite := [point for point in window if math.isfinite(point[1])]:
            kept += (min(finite, key=_value), max(finite, key=_value))
        if len(finite) < len(window):
            kept.append(next(point for point in window if not math.isfinite(point[1])))
    return sorted(dict.fromkeys(kept), key=_time)


@dataclass
class Chart:
    curves: dict[int, list[Point]] = field(default_factory=dict)
    count: int = 0  # of the values in these curves, before thinning
    not_finite: int = 0
    ranks_left_out: set[int] = field(default_factory=set)


@dataclass
class Charts:
    by_name: dict[str, Chart] = field(default_factory=dict)
    more_names: bool = False

    def add(self, rows: Iterable[Row]) -> set[str]:
        """Returns the names of the charts that changed."""
        changed, grown = set(), set()
        for (name, rank), run in itertools.groupby(rows, itemgetter(0, 1)):
            if name not in self.by_name and len(self.by_name) == MAX_CHARTS:
                self.more_names = True
                continue
            chart = self.by_name.get(name) or self.by_name.setdefault(name, Chart())
            changed.add(name)
            if rank not in chart.curves and len(chart.curves) == MAX_CURVES:
                chart.ranks_left_out.add(rank)
                continue
            points = [(at, math.nan if value is None else value, version) for _, _, at, value, version in run]
            chart.curves.setdefault(rank, []).extend(points)
            chart.count += len(points)
            chart.not_finite += len(points) - sum(map(math.isfinite, map(_value, points)))
            grown.add((name, rank))
        for name, rank in grown:
            curves = self.by_name[name].curves
            curves[rank] = thin(curves[rank])
        return changed
