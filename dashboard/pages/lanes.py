"""A lane for each rank of a job."""

import time
from collections import defaultdict
from typing import NamedTuple

from django.db.models import F

from closeranks.messages.ending import Ending
from closeranks.messages.node import Phase
from controlplane.core.terms import ACTIVE_STATES, JobState
from controlplane.models import Attempt, Job, Rank
from dashboard import timeline
from dashboard.pages.parts import Context

MAX_LANES = 32
MAX_ATTEMPTS = 128
MAX_MARKS = 100

_TIMES = ("ordered_at", "started_at", "joined_at", "level_at", "ended_at")


class Mark(NamedTuple):
    fault: int
    kind: str
    place: float


class Lane(NamedTuple):
    rank: int
    attempt: Attempt
    stage: timeline.Stage
    bars: list[timeline.Bar]
    marks: list[Mark]
    may_kill: bool


def lanes(id: int, may_control: bool) -> Context:
    job = Job.objects.defer("program", "policy").get(id=id)
    if job.started_at is None:
        return {"job": job}
    axis = timeline.Axis(job.started_at.timestamp(), job.ended_at.timestamp() if job.ended_at else time.time())
    faults = list(job.faults.order_by("-id").values_list("id", "kind", "began_at", "ranks")[: MAX_MARKS + 1])
    numbers = timeline.ranks_to_draw(job.size, (rank for *_, hit in faults for rank in hit), MAX_LANES)
    ranks = list(
        job.ranks.filter(number__in=numbers)
        .select_related("attempt__node")
        .defer("attempt__traceback", "attempt__node__machine")
        .order_by("number")
    )

    hits = [(rank, fault, kind, at) for fault, kind, at, hit in faults for rank in set(hit).intersection(numbers)]
    marks = defaultdict(list)
    for rank, fault, kind, at in hits[:MAX_MARKS]:
        marks[rank].append(Mark(fault, kind, axis.place(at.timestamp())))

    # The latest attempts come with the ranks, so that a lane which has long been quiet is never the one cut short.
    earlier = Attempt.objects.filter(rank__in=ranks, number__lt=F("rank__attempt__number"))
    attempts = list(earlier.order_by("-id").only("rank_id", "number", *_TIMES)[: MAX_ATTEMPTS + 1])
    lives = defaultdict(list)
    for attempt in reversed(attempts[:MAX_ATTEMPTS]):
        lives[attempt.rank_id].append(_life(attempt))

    return {
        "job": job,
        "ticking": job.ended_at is None,
        "ticks": axis.ticks(),
        "stages": list(timeline.Stage),
        "lanes": [_lane(job, rank, lives[rank.id], marks[rank.number], axis, may_control) for rank in ranks],
        "ranks_left_out": job.size - len(ranks),
        "history_is_cut": len(attempts) > MAX_ATTEMPTS or max(len(hits), len(faults)) > MAX_MARKS,
    }


def _life(attempt: Attempt) -> timeline.Life:
    return timeline.Life(attempt.number, *(at and at.timestamp() for at in (getattr(attempt, it) for it in _TIMES)))


def _lane(
    job: Job, rank: Rank, earlier: list[timeline.Life], marks: list[Mark], axis: timeline.Axis, may_control: bool
) -> Lane:
    attempt = rank.attempt
    assert attempt is not None
    awaited = job.state in ACTIVE_STATES and job.state != JobState.STOPPING and attempt.ending != Ending.CLEAN
    # The rank may have been replaced between the two queries.
    lives = [*(life for life in earlier if life.attempt < attempt.number), _life(attempt)]
    spans = timeline.spans(lives, job.uses_library, awaited, axis.end)
    alive = attempt.authorised and not attempt.ending and attempt.phase != Phase.ORDERED
    return Lane(rank.number, attempt, spans[-1].stage, timeline.bars(axis, spans), marks, may_control and alive)
