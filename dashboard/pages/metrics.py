"""A job's charts."""

from collections.abc import Collection

from django.db.models import Max

from closeranks.wording import counted
from controlplane.models import Metric
from controlplane.services import curves
from controlplane.services.live import Topic
from dashboard.pages.lanes import Zoom
from dashboard.pages.parts import Part

FIRST_CHARTS = 6


class Choice(Zoom, frozen=True):
    all: bool = False


class Metrics(Part):
    topics = (Topic.METRICS,)
    wish: Choice = Choice()

    def __init__(self, id: int, ranks: Collection[int]) -> None:
        self._id, self._ranks = id, ranks
        self._newest: object = None

    def read(self) -> object | None:
        newest = Metric.objects.filter(job=self._id).aggregate(Max("id"))
        if newest == self._newest:
            return None
        self._newest, most = newest, curves.MOST_NAMES if self.wish.all else FIRST_CHARTS
        since, until = self.wish.span or (None, None)
        found = curves.thinned(self._id, ranks=self._ranks, since=since, until=until, most_names=most)
        charts = [{"name": it.name, "note": _note(it), "curves": it.curves} for it in found.charts if it.curves]
        return {"charts": charts, "left_out": found.names_left_out}


def _note(chart: curves.Chart) -> str:
    notes = [counted(chart.count, "value")]
    if sum(len(curve.times) for curve in chart.curves) < chart.count:
        notes.append("thinned, keeping the spikes")
    if chart.not_finite:
        notes.append(f"{chart.not_finite:,} NaN or infinite, drawn as gaps")
    if chart.ranks_left_out:
        notes.append(f"{counted(chart.ranks_left_out, 'more rank')} left out")
    return " · ".join(notes)
