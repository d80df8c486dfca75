"""A job's charts."""

import itertools
import math
from datetime import datetime

from django.db.models import F, Max, QuerySet

from closeranks.wording import counted
from controlplane.models import Fault, Job, Metric
from controlplane.services.live import Topic
from dashboard.curves import MAX_CHARTS, Chart, Charts
from dashboard.pages.parts import Part

ROWS_AT_ONCE = 50_000
MAX_NEW_ROWS = 10_000  # in one read of a job that is being followed
SAMPLED_RUN = 50
MAX_FAULT_LINES = 50


class Metrics(Part):
    """Reads the job's rows once, and from then on only the rows that are new."""

    topics = (Topic.METRICS, Topic.STATE)

    def __init__(self, id: int) -> None:
        self._id = id
        self._charts = Charts()
        self._last_row: int | None = None
        self._ended_at: datetime | None = None
        self._sampled = False
        self._sent: object = None

    def read(self) -> object | None:
        started_at, ended_at = Job.objects.values_list("started_at", "ended_at").get(id=self._id)
        origin = started_at.timestamp() if started_at else 0
        changed = self._take_rows(ended_at)
        faults = Fault.objects.filter(job=self._id).order_by("-id").values_list("began_at", flat=True)
        frame = {
            "faults": [at.timestamp() - origin for at in faults[:MAX_FAULT_LINES]],
            "note": self._note(),
        }
        if not changed and frame == self._sent:
            return None
        self._sent = frame
        return frame | {"charts": [_draw(name, self._charts.by_name[name], origin) for name in sorted(self._charts.by_name)]}

    def _take_rows(self, ended_at: datetime | None) -> set[str]:
        newest = Metric.objects.aggregate(id=Max("id"))["id"] or 0
        # Following may sample rows, or miss some that PostgreSQL commits out of order, so final curves are read afresh.
        if self._last_row is None or (ended_at is not None and ended_at != self._ended_at):
            self._charts, self._sampled = Charts(), False
            rows = Metric.objects.filter(job=self._id, id__lte=newest)
        else:
            rows = self._rows_between(self._last_row, newest)
        self._last_row, self._ended_at = newest, ended_at
        found = rows.order_by("name", "rank").values_list("name", "rank", "at", "value", "version").iterator()
        changed: set[str] = set()
        while batch := list(itertools.islice(found, ROWS_AT_ONCE)):
            changed |= self._charts.add(batch)
        return changed

    def _rows_between(self, after: int, newest: int) -> QuerySet[Metric]:
        # With a plain `job=`, the database would walk the job's whole index and not this short run of ids.
        rows = Metric.objects.alias(of=F("job_id") + 0).filter(of=self._id, id__gt=after, id__lte=newest)
        if newest - after <= MAX_NEW_ROWS or (count := rows.count()) <= MAX_NEW_ROWS:
            return rows
        self._sampled = True
        # Short runs and not single rows, since the names take turns and a stride could miss one for good.
        period = count * SAMPLED_RUN // MAX_NEW_ROWS
        return rows.alias(phase=F("id") % period).filter(phase__lt=SAMPLED_RUN)

    def _note(self) -> str:
        if not self._charts.by_name:
            return "No metrics yet. A rank records one with cr.log(loss=value)."
        if self._sampled:
            return "Values come too fast to follow, so the newest are sampled. A reload, or the job's end, reads all."
        return f"Only {MAX_CHARTS} metrics are drawn. The API has them all." if self._charts.more_names else ""


def _draw(name: str, chart: Chart, origin: float) -> dict[str, object]:
    notes = [counted(chart.count, "value")]
    if sum(map(len, chart.curves.values())) < chart.count:
        notes.append("thinned, keeping the spikes")
    if chart.not_finite:
        notes.append(f"{chart.not_finite:,} NaN or infinite, drawn as gaps")
    if chart.ranks_left_out:
        notes.append(f"{counted(len(chart.ranks_left_out), 'more rank')} left out")
    curves = [
        {
            "rank": rank,
            "times": [round(at - origin, 6) for at, _, _ in points],
            "values": [value if math.isfinite(value) else None for _, value, _ in points],
            "versions": [version for _, _, version in points],
        }
        for rank, points in sorted(chart.curves.items())
    ]
    return {"name": name, "note": " · ".join(notes), "curves": curves}
