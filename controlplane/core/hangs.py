"""Telling a hung rank from one that is slow, or that only waits for the hung one."""

from collections.abc import Iterator

from closeranks.messages.node import Demand, Phase
from closeranks.wording import duration_text, name_ranks
from controlplane.core.steps import Ask, Blame, Step
from controlplane.core.terms import Action, FaultKind, FaultView, Grounds, JobView, RankView

STOPPED_S = 3  # a profiler stops its target too, but for moments
SUSPICIOUS_S = 600


def judge(job: JobView, now: float) -> list[Step]:
    suspects = {rank.number: (demand, grounds) for rank, demand, grounds in _suspects(job, now)}
    steps: list[Step] = []
    for rank in job.ranks:
        demand, grounds = suspects.get(rank.number, (Demand.RUN, None))
        asked = rank.attempt.demand
        if (
            rank.attempt.alive
            and asked is not demand
            and (
                asked in (Demand.RUN, Demand.INSPECT)
                or (asked is Demand.EVICT_AT_CHECKPOINT and demand is Demand.KILL_HUNG)
            )
        ):
            steps.append(Ask(rank.number, demand, grounds))
    return steps or _flag(job)


def _suspects(job: JobView, now: float) -> Iterator[tuple[RankView, Demand, Grounds]]:
    timeout_s = job.policy.hang_timeout_s
    suspicious_s = min(SUSPICIOUS_S, timeout_s or SUSPICIOUS_S)

    def lasted(since: float | None, duration_s: float | None) -> bool:
        return since is not None and duration_s is not None and now - since >= duration_s

    alive = [rank for rank in job.ranks if rank.attempt.alive]
    stopped = [rank for rank in alive if rank.attempt.stopped_since is not None]
    for rank in stopped:
        if lasted(since := rank.attempt.stopped_since, STOPPED_S):
            yield rank, Demand.KILL_HUNG, Grounds(FaultKind.HANG, "its process is stopped", since or now)
    # While a rank is missing or stopped, everyone's waiting is explained.
    if stopped or len(alive) < len(job.ranks) or any(rank.attempt.phase is Phase.ORDERED for rank in alive):
        return

    waiters = [rank for rank in alive if rank.attempt.waiting_since is not None]
    if waiters:
        since = max(rank.attempt.waiting_since or 0 for rank in waiters)
        for rank in alive:
            attempt = rank.attempt
            # A rank that has made a call of late, as a replacement does in its replay, is on its way.
            awaited = max(since, attempt.started_at or now)
            if attempt.waiting_since is None and attempt.phase is not Phase.FINISHED and lasted(awaited, suspicious_s):
                idle = lasted(attempt.idle_since, 0.9 * suspicious_s)
                kill = idle or lasted(awaited, timeout_s)
                wait = duration_text(timeout_s if kill and not idle and timeout_s else suspicious_s)
                cause = (
                    f"{'idle' if idle else 'busy'}, and awaited by {name_ranks(w.number for w in waiters)} for {wait}"
                )
                yield rank, Demand.KILL_HUNG if kill else Demand.INSPECT, Grounds(FaultKind.HANG, cause, awaited)
    if len(waiters) in (0, len(alive)) and all(lasted(rank.attempt.silent_since, suspicious_s) for rank in alive):
        since = max(rank.attempt.silent_since or 0 for rank in alive)
        kill = lasted(since, timeout_s)
        wait = duration_text(timeout_s if kill and timeout_s else suspicious_s)
        cause = f"no output and no collective call from any rank for {wait}"
        for rank in alive:
            yield rank, Demand.KILL_HUNG if kill else Demand.INSPECT, Grounds(FaultKind.HANG, cause, since)


def _flag(job: JobView) -> list[Step]:
    """Once the stacks that were asked for are in, record them as one fault that changes nothing."""
    inspected = [rank for rank in job.ranks if rank.attempt.alive and rank.attempt.demand is Demand.INSPECT]
    flagged = any(fault.kind is FaultKind.HANG and fault.action is Action.WAIT for fault in job.open_faults)
    if not inspected or flagged or not all(rank.attempt.traceback for rank in inspected):
        return []
    grounds = inspected[0].attempt.grounds
    assert grounds is not None
    stacks = "\n\n".join(f"Rank {rank.number}:\n{rank.attempt.traceback}" for rank in inspected[:16])
    why = "it may only be slow, and is replaced only past a --hang-timeout"
    ranks, nodes = tuple(rank.number for rank in inspected), {rank.attempt.node for rank in inspected}
    node = nodes.pop() if len(nodes) == 1 else None
    return [Blame(FaultView(FaultKind.HANG, grounds.cause, Action.WAIT, why, ranks, grounds.since, node, None, stacks))]
