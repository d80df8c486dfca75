"""Which jobs give way to a more urgent one, and how."""

from bisect import bisect_left
from collections.abc import Sequence

from closeranks.messages.node import Demand
from controlplane.core import faults, gangs
from controlplane.core.room import Room, fewest_ranks, rules_of
from controlplane.core.steps import Ask, Blame, Step
from controlplane.core.terms import FaultKind, Grounds, JobState, JobView


def may_preempt(urgent: JobView, other: JobView) -> bool:
    return other.policy.preemptible and other.policy.priority < urgent.policy.priority


def is_asked(job: JobView) -> bool:
    return job.state is JobState.RUNNING and job.ranks[0].attempt.leaving_for is FaultKind.PREEMPTION


def _is_leaving(job: JobView) -> bool:
    return job.state in (JobState.STOPPING, JobState.QUEUED) or is_asked(job)


def victims(urgent: JobView, jobs: Sequence[JobView], room: Room, empty: Room) -> list[JobView]:
    """Jobs whose going would let `urgent` start, with none to spare; or none. Some may be on their way out already."""
    usable = gangs.usable_nodes(urgent, empty)
    held = {job.id: sum(seat.node in usable for seat in job.seats) for job in jobs}
    candidates = [job for job in jobs if held[job.id] and (job.state is JobState.STOPPING or may_preempt(urgent, job))]
    crowds = urgent.stretched or rules_of(urgent.policy.placement).oversubscribe or gangs.must_stretch(urgent, empty)
    free = sum(max(0, room.nodes[it].slots - len(room.host(urgent, room.nodes[it]).node_ranks)) for it in usable)
    lacking = 0 if crowds else fewest_ranks(urgent) - free

    def suffice(going: Sequence[JobView]) -> bool:
        if sum(held[job.id] for job in going) < lacking:  # far cheaper than trying
            return False
        return gangs.fits(urgent, room.without(seat for job in going for seat in job.seats), empty)

    def cost(job: JobView) -> tuple[bool, int]:
        return not _is_leaving(job), job.policy.priority

    if not candidates or not suffice(candidates):
        return []
    # Large ones first, so that few are needed.
    candidates.sort(key=lambda job: (*cost(job), -held[job.id], -job.id))
    needed = bisect_left(range(1, len(candidates)), True, key=lambda count: suffice(candidates[:count]))
    chosen, last = candidates[:needed], candidates[needed]
    # The last need only be as large as what is still lacking.
    peers = sorted(
        (job for job in candidates[needed:] if cost(job) == cost(last)), key=lambda it: (held[it.id], -it.id)
    )
    chosen.append(next(job for job in peers if suffice([*chosen, job])))
    for spared in chosen[-2::-1]:
        if suffice(fewer := [job for job in chosen if job is not spared]):
            chosen = fewer
    return chosen


def give_way(victim: JobView, urgent: JobView, now: float) -> list[Step]:
    if victim.state is not JobState.RUNNING or is_asked(victim):
        return []
    grounds = Grounds(FaultKind.PREEMPTION, f"job {urgent.id} has a higher priority", now)
    if victim.uses_library and all(rank.attempt.alive for rank in victim.ranks):
        # When one rank stays at its checkpoint, the others cannot commit a later one.
        return [Ask(0, Demand.EVICT_AT_CHECKPOINT, grounds)]
    return [Blame(faults.judge(victim, victim.ranks, grounds))]
