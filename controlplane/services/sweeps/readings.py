"""What trials have logged, read through the index alone, so that a long history costs no more than a short one."""

import math
from collections import defaultdict
from collections.abc import Collection

from django.db import connection
from django.db.models import QuerySet, Subquery

from controlplane.core.sweeps.progress import MOST_METRICS
from controlplane.models import Job, Metric

_METRIC = Metric._meta.db_table
# Hops from each name to the next, where DISTINCT would read every row.
_LAST_VALUES = f"""
    WITH RECURSIVE names (job, name, place) AS (
        SELECT j.id, (SELECT MIN(m.name) FROM {_METRIC} m WHERE m.job_id = j.id), 1
        FROM {Job._meta.db_table} j WHERE j.id IN ({{jobs}})
        UNION ALL
        SELECT n.job, (SELECT MIN(m.name) FROM {_METRIC} m WHERE m.job_id = n.job AND m.name > n.name), n.place + 1
        FROM names n WHERE n.name IS NOT NULL AND n.place < {MOST_METRICS}
    )
    SELECT n.job, n.name, (
        SELECT m.value FROM {_METRIC} m WHERE m.job_id = n.job AND m.name = n.name
        AND m.rank = (SELECT MIN(r.rank) FROM {_METRIC} r WHERE r.job_id = n.job AND r.name = n.name)
        ORDER BY m.version DESC, m.position DESC LIMIT 1
    ) FROM names n WHERE n.name IS NOT NULL
"""


def last_values(jobs: Collection[int], metric: str | None) -> dict[int, dict[str, float]]:
    """Of each name, from the lowest rank that has logged it. `metric` is among them however many there are."""
    found: dict[int, dict[str, float]] = defaultdict(dict)
    if jobs:
        with connection.cursor() as cursor:
            cursor.execute(_LAST_VALUES.format(jobs=", ".join(["%s"] * len(jobs))), list(jobs))
            for job, name, value in cursor.fetchall():
                found[job][name] = math.nan if value is None else value
    for job, values in found.items():
        if metric and metric not in values and len(values) == MOST_METRICS:
            values.update((metric, math.nan if it is None else it) for it in _series(job, metric).reverse()[:1])
    return found


def values_from(job: int, metric: str, start: int, count: int) -> list[float | None]:
    """In the order in which they were logged. None is NaN."""
    return list(_series(job, metric)[start : start + count])


def _series(job: int, metric: str) -> "QuerySet[Metric, float | None]":
    rows = Metric.objects.filter(job=job, name=metric)
    first = rows.filter(rank=Subquery(rows.order_by("rank").values("rank")[:1]))
    return first.order_by("version", "position").values_list("value", flat=True)
