"""Moving healthy ranks: off a node that is drained or degraded, or out of the way of a more urgent job."""

from closeranks.messages.node import Demand, Phase
from controlplane.core import faults
from controlplane.core.placement import NoRoom
from controlplane.core.room import Room
from controlplane.core.steps import Ask, Blame, Step
from controlplane.core.terms import Drain, FaultKind, Grounds, JobView, NodeView, RankView


def is_pinned(job: JobView, room: Room) -> bool:
    """A program without the library keeps its own checkpoint files, so it can move only if its directory is shared."""
    if job.uses_library or not any(rank.attempt.started_at for rank in job.ranks):
        return False
    seeing = {name for name, node in room.nodes.items() if job.directory and node.sees.get(job.directory)}
    own = {rank.seat.node for rank in job.ranks}
    return not own < seeing


def _grounds(job: JobView, rank: RankView, node: NodeView, now: float) -> tuple[Grounds, bool] | None:
    """Why a rank should leave, and whether at once."""
    condition = node.condition_of(rank.seat.devices, unhealthy=False) if job.policy.on_subhealth != "ignore" else None
    if node.drain is not Drain.NO:
        return Grounds(FaultKind.DRAIN, f"{node.name} is being drained", now), node.drain is Drain.FORCED
    if condition is not None:
        return Grounds(FaultKind.SUBHEALTH, condition.cause, now, condition.card), job.policy.on_subhealth == "force"
    return None


def evacuate(job: JobView, room: Room, now: float) -> list[Step]:
    wanted = {rank.number: why for rank in job.ranks if (why := _grounds(job, rank, room.nodes[rank.seat.node], now))}
    asked = [rank for rank in job.ranks if rank.attempt.alive and rank.attempt.demand is Demand.EVICT_AT_CHECKPOINT]
    called_off: list[Step] = [
        Ask(rank.number, Demand.RUN)
        for rank in asked
        if rank.number not in wanted and rank.attempt.grounds and rank.attempt.grounds.kind is not FaultKind.PREEMPTION
    ]
    if called_off or not wanted:
        return called_off
    if not job.uses_library:
        return _restart_elsewhere(job, room, wanted)

    # One node at a time, and from a gang that is level, so that a copy of every rank's state stays behind.
    first = asked[0] if asked else job.ranks[min(wanted)]
    leavers = [rank for rank in job.ranks if rank.number in wanted and rank.seat.node == first.seat.node]
    if len(leavers) == len(job.ranks):
        leavers = leavers[:1]
    others, movable = [rank.seat.placed for rank in job.ranks], []
    for rank in leavers:
        if rank.seated and (seat := room.reseat(job, rank, others, healthy_only=True)):
            room.take([seat])  # kept for it until it leaves
            movable.append(rank)
    if not movable or not all(rank.attempt.alive and rank.attempt.phase is Phase.LEVEL for rank in job.ranks):
        return []
    grounds, at_once = wanted[movable[0].number]
    if at_once:
        return [Blame(faults.judge(job, movable, grounds))]
    return [Ask(rank.number, Demand.EVICT_AT_CHECKPOINT, grounds) for rank in movable if rank not in asked]


def _restart_elsewhere(job: JobView, room: Room, wanted: dict[int, tuple[Grounds, bool]]) -> list[Step]:
    """We cannot see this program's checkpoints, so only force moves it, and only if its files can follow."""
    forced = [rank for rank in job.ranks if rank.number in wanted and wanted[rank.number][1]]
    if not forced or is_pinned(job, room):
        return []
    spare = room.without(job)
    healthy = [
        node for node in spare.fit_for(job) if not node.conditions and job.directory and node.sees.get(job.directory)
    ]
    try:
        spare.launch(job, nodes=healthy)
    except NoRoom:
        return []
    return [Blame(faults.judge(job, forced, wanted[forced[0].number][0]))]


def preempt(victim: JobView, urgent: JobView, now: float) -> list[Step]:
    grounds = Grounds(FaultKind.PREEMPTION, f"job {urgent.id} has a higher priority", now)
    if victim.uses_library and all(rank.attempt.alive for rank in victim.ranks):
        # When one rank stays at its checkpoint, the others cannot commit a later one.
        return [Ask(0, Demand.EVICT_AT_CHECKPOINT, grounds)]
    return [Blame(faults.judge(victim, victim.ranks, grounds))]
