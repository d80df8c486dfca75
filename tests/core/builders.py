"""Views of jobs and nodes, with little to say for the usual case."""

from collections import Counter
from dataclasses import replace

from closeranks.messages.ending import Ending
from closeranks.messages.job import Place
from closeranks.messages.node import Device, Machine, Phase
from controlplane.core import lifecycle, queue
from controlplane.core.placement import Placed, Request
from controlplane.core.steps import Blame
from controlplane.core.terms import AttemptView, Condition, JobState, JobView, NodeView, Policy, RankView, Seat

NOW = 10_000.0
DIRECTORY = Place("/home/ada/run", 7)


def node(name, slots=2, hardware="x86", cards=(), **fields):
    """`cards` has the card of each device, so a card that is named twice has two slices."""
    devices = [Device(f"{name}/{n}", card, "model", "VISIBLE", str(n)) for n, card in enumerate(cards)]
    return NodeView(name, slots, Machine(name, [list(range(8))], 1 << 30, hardware, devices), **fields)


def fleet(*nodes):
    return {it.name: it for it in nodes}


def broken(card=None):
    return (Condition(True, "it is broken", card, NOW - 1),)


def degraded(card=None):
    return (Condition(False, "it is slow", card, NOW - 1),)


def waiting(id, size, map_by=None, **fields):
    policy = {name: fields.pop(name) for name in list(fields) if name in Policy.__dataclass_fields__}
    return JobView(id, JobState.QUEUED, Policy(Request((size,), map_by), **policy), **fields)


def running(id, nodes, devices=False, first_node_rank=0, **fields):
    """A level library job with a rank on each of `nodes`, as in "aab"."""
    ranks, before = [], Counter()
    for number, name in enumerate(nodes):
        placed = Placed(number, name, 0, number, before[name], first_node_rank + before[name])
        seat = Seat(placed, (f"{name}/{placed.node_rank}",) if devices else ())
        ranks.append(RankView(number, seat, True, AttemptView(name, started_at=1.0, level_at=2.0)))
        before[name] += 1
    job = waiting(id, len(nodes), **{"uses_library": True} | fields)
    return replace(job, state=JobState.RUNNING, ranks=tuple(ranks))


def attempts(job, *numbers, **fields):
    """Change the attempts of these ranks, or of all."""
    ranks = (
        replace(rank, attempt=replace(rank.attempt, **fields)) if not numbers or rank.number in numbers else rank
        for rank in job.ranks
    )
    return replace(job, ranks=tuple(ranks))


def died(job, *numbers, ending=Ending.EXIT_CODE, cause="exit code 1", at=NOW):
    return attempts(job, *numbers, phase=Phase.ENDED, ending=ending, cause=cause, ended_at=at)


def withdrawn(job, *numbers):
    return attempts(died(job, *numbers), *numbers, authorised=False)


def unseated(job, *numbers):
    job = withdrawn(job, *numbers)
    ranks = (replace(rank, seated=False) if not numbers or rank.number in numbers else rank for rank in job.ranks)
    return replace(job, ranks=tuple(ranks))


def restarting(job, state=JobState.RESTARTING):
    return replace(unseated(job), state=state)


def advance(job, *nodes, now=NOW):
    return lifecycle.advance(job, fleet(*(node(rank.seat.node) for rank in job.ranks), *nodes), now)


def fault(job, *nodes, now=NOW):
    [step] = advance(job, *nodes, now=now)
    assert isinstance(step, Blame)
    return step.fault


def schedule(jobs, *nodes):
    return queue.schedule(jobs, fleet(*nodes), NOW)


def where(steps):
    [launch] = steps
    return "".join(seat.node for seat in launch.seats)


def reason(steps):
    return steps[0].reason
