"""The list of sweeps."""

from functools import partial
from typing import NamedTuple

import msgspec
from django.http import HttpRequest

from controlplane.core.sweeps.progress import ENDED, Progress, SweepState, Tally, TrialState
from controlplane.models import Sweep
from controlplane.services import paging
from controlplane.services.live import Topic
from dashboard.pages.parts import Context, Fragment, Page
from dashboard.pages.queries import Text, neighbours, query_of

SWEEPS_PER_PAGE = 25


class Query(msgspec.Struct):
    state: SweepState | None = None
    name: Text | None = None
    cursor: Text = ""


class Meter(NamedTuple):
    """For the template `meter.html`."""

    ended: int
    total: int | None
    stretches: list[tuple[TrialState, int, float, float]]  # each with its count, and its start and width in percent


def meter_of(counted: Progress | Tally, total: int | None) -> Meter:
    whole, start, stretches = max(total or 0, counted.count(*TrialState), 1), 0.0, []
    for state in (*ENDED, TrialState.RUNNING):
        if count := counted.count(state):
            stretches.append((state, count, start, 100 * count / whole))
            start += 100 * count / whole
    return Meter(counted.count(*ENDED), total, stretches)


def build(request: HttpRequest) -> Page:
    query = query_of(request, Query)
    parts = {"sweeps": Fragment("sweeps", partial(_sweeps, request, query), topics=[Topic.SWEEP])}
    return Page("sweeps", parts, {"query": query, "states": list(SweepState)})


def _sweeps(request: HttpRequest, query: Query) -> Context:
    sweeps = Sweep.objects.filter(name__icontains=query.name or "").select_related("owner")
    found = paging.page(sweeps.filter(state=query.state) if query.state else sweeps, query.cursor, SWEEPS_PER_PAGE)
    rows = [(sweep, meter_of(progress := sweep.progress, progress.total)) for sweep in found.rows]
    return {"rows": rows, "filtered": query != Query(), **neighbours(request, found.cursor)}
