"""Who gets free slots: replacements first, then restarting gangs, then the queue."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from closeranks.messages.node import Demand
from closeranks.wording import name_ranks
from controlplane.core import evictions
from controlplane.core.placement import NoRoom, PlacementError
from controlplane.core.room import Room
from controlplane.core.steps import Blame, Conclude, Explain, Launch, Overtaken, Start, Step
from controlplane.core.terms import Action, FaultKind, FaultView, JobState, JobView, NodeState, NodeView

# Nobody knows how long a job will run, so backfill cannot be proven harmless. It is rationed instead: after so many
# jobs have passed the one at the head, its nodes are kept for it.
OVERTAKES = 4

Plan = dict[int, list[Step]]


def schedule(jobs: Sequence[JobView], nodes: Mapping[str, NodeView], now: float) -> Plan:
    """`jobs` are all that have not ended, oldest first."""
    plan: Plan = defaultdict(list)
    room = Room(nodes, jobs)
    for job in sorted(jobs, key=lambda job: -job.policy.priority):
        if job.state is JobState.RUNNING:
            plan[job.id] += _reseat(job, room, now)
    for job in jobs:
        if job.state is JobState.RUNNING:
            plan[job.id] += evictions.evacuate(job, room, now)
    _Admission(jobs, room, plan, now).run()
    reasons = {job.id: job.reason for job in jobs}
    fresh = {id: [step for step in steps if step != Explain(reasons[id])] for id, steps in plan.items()}
    return {id: steps for id, steps in fresh.items() if steps}


def _reseat(job: JobView, room: Room, now: float) -> list[Step]:
    steps: list[Step] = []
    others = [rank.seat.placed for rank in job.ranks if rank.seated]
    homeless: list[int] = []
    for rank in job.ranks:
        if rank.seated:
            continue
        seat = None if homeless else room.reseat(job, rank, others)
        if seat is None:
            homeless.append(rank.number)
            continue
        room.take([seat])
        others.append(seat.placed)
        before, after = (room.nodes[it.node].machine.hardware for it in (rank.seat, seat))
        remark = "" if before == after else f"no node with like hardware had room, so results may differ on {seat.node}"
        steps.append(Start(rank.number, seat, remark))
    if not homeless:
        return steps
    if job.policy.min_ranks is not None and not job.has_local_state and len(others) >= job.policy.min_ranks:
        cause, why = "there is no room for a replacement", f"the job can shrink to {len(others)} ranks"
        return [Blame(FaultView(FaultKind.UNRECOVERABLE, cause, Action.RESTART, why, tuple(homeless), now))]
    return [*steps, _waiting(f"a slot for {name_ranks(homeless)}", room.limits(job))]


def _waiting(what: str, *details: str) -> Explain:
    detail = "; ".join(filter(None, details))
    return Explain(f"Waiting for {what}{detail and ': '}{detail}.")


class _Admission:
    def __init__(self, jobs: Sequence[JobView], room: Room, plan: Plan, now: float) -> None:
        self._jobs, self._room, self._plan, self._now = jobs, room, plan, now
        # What others use of a device may end too, so the empty cluster has none busy.
        self._empty = Room({name: replace(node, busy_devices=frozenset()) for name, node in room.nodes.items()})
        self._held = Counter(job.owner for job in jobs for rank in job.ranks if rank.seated)
        self._head: JobView | None = None
        self._kept: set[str] = set()  # the nodes that the head could use
        self._passes = 0  # how many more jobs may take some of them

    def run(self) -> None:
        for job in self._in_order():
            try:
                self._admit(job)
            except PlacementError as error:
                self._plan[job.id].append(Conclude(JobState.FAILED, f"Cannot be placed: {error}."))

    def _in_order(self) -> Iterator[JobView]:
        """By priority, then to the user who holds least, then by age. What a user holds changes as this goes on."""
        lines: dict[tuple[bool, int, bool, int], list[JobView]] = defaultdict(list)
        for job in reversed(self._jobs):
            if job.state in (JobState.QUEUED, JobState.RESTARTING) and not any(rank.seated for rank in job.ranks):
                lines[job.state is JobState.QUEUED, -job.policy.priority, job.overtaken < OVERTAKES, job.owner].append(
                    job
                )
        heap = [(*key[:3], self._held[key[3]], line[-1].id, key) for key, line in lines.items()]
        heapq.heapify(heap)
        while heap:
            *_, held, _, key = heapq.heappop(heap)
            line = lines[key]
            if held == self._held[key[3]]:
                yield line.pop()
            if line:
                heapq.heappush(heap, (*key[:3], self._held[key[3]], line[-1].id, key))

    def _admit(self, job: JobView) -> None:
        room, steps = self._room, self._plan[job.id]
        wanted = [place for place in (*job.needs, job.python) if place]
        online = [node for node in room.nodes.values() if node.state is NodeState.ONLINE]
        if any(place not in node.sees for node in online for place in wanted):
            steps.append(_waiting("the nodes to say which of its files they have"))
            return
        fit = room.fit_for(job)
        allowed = fit if self._head is None or self._passes else [node for node in fit if node.name not in self._kept]
        try:
            launch = self._try(job, allowed)
        except NoRoom as no_room:
            self._block(job, str(no_room), len(allowed) < len(fit))
            return
        room.take(launch.seats)
        self._held[job.owner] += len(launch.seats)
        steps.append(launch)
        if self._head is not None and any(seat.node in self._kept for seat in launch.seats):
            self._passes -= 1
            self._plan[self._head.id].append(Overtaken(OVERTAKES - self._passes))

    def _try(self, job: JobView, allowed: list[NodeView]) -> Launch:
        room, names = self._room, {node.name for node in allowed}
        if job.ranks:
            own = {rank.seat.node for rank in job.ranks}
            pinned = evictions.is_pinned(job, room)
            try:
                if job.state is JobState.QUEUED and not own <= names:
                    raise NoRoom(f"{', '.join(sorted(own - names))} cannot take it now")
                return room.relaunch(job, pinned)
            except NoRoom as no_room:
                if pinned:
                    raise NoRoom(f"{no_room}, and the program's own files are on the nodes where it ran") from None
            if not job.uses_library:
                allowed = [node for node in allowed if job.directory and node.sees.get(job.directory)]
        try:
            return room.launch(job, nodes=allowed)
        except NoRoom:
            if self._stretches(job) and allowed and all(room.is_empty(node.name) for node in room.fit_for(job)):
                return room.launch(job, stretch=True, nodes=allowed)
            raise

    def _stretches(self, job: JobView) -> bool:
        return any(node.stretches for node in self._room.fit_for(job)) and not _fits(job, self._empty, stretch=False)

    def _block(self, job: JobView, no_room: str, behind_head: bool) -> None:
        steps = self._plan[job.id]
        if self._head is not None and behind_head:
            steps.append(_waiting(f"job {self._head.id}, which is ahead in the queue"))
            return
        stretch = self._stretches(job)
        if not _fits(job, self._empty, stretch) or evictions.is_pinned(job, self._room):
            steps.append(_waiting("nodes", no_room, self._room.limits(job)))
            return
        steps.append(_waiting("other jobs to end", "" if stretch else no_room, self._room.limits(job)))
        if self._head is None:
            self._head, self._kept = job, {node.name for node in self._room.fit_for(job)}
            self._passes = 0 if self._preempt_for(job, stretch) else max(0, OVERTAKES - job.overtaken)

    def _preempt_for(self, job: JobView, stretch: bool) -> bool:
        """Whether room is being made. The fewest jobs give way: of the lowest priority, and of those the youngest."""
        holders = [other for other in self._jobs if any(rank.seated for rank in other.ranks)]
        candidates = [it for it in holders if it.policy.preemptible and it.policy.priority < job.policy.priority]
        candidates.sort(key=lambda other: (not _is_leaving(other), other.policy.priority, -other.id))

        def suffice(victims: Sequence[JobView]) -> bool:
            gone = {victim.id for victim in victims}
            room = Room(self._empty.nodes, [other for other in holders if other.id not in gone])
            room.take(
                seat for steps in self._plan.values() for it in steps if isinstance(it, Launch) for seat in it.seats
            )
            return _fits(job, room, stretch) and (not stretch or all(map(room.is_empty, self._kept)))

        if not candidates or not suffice(candidates):
            return False
        victims = candidates
        for spared in reversed(candidates):
            if suffice(fewer := [victim for victim in victims if victim is not spared]):
                victims = fewer
        for victim in victims:
            if not _is_leaving(victim):
                self._plan[victim.id] = evictions.preempt(victim, job, self._now)
        return True


def _is_leaving(job: JobView) -> bool:
    asked = (rank.attempt.grounds for rank in job.ranks if rank.attempt.demand is Demand.EVICT_AT_CHECKPOINT)
    return job.state is not JobState.RUNNING or any(it and it.kind is FaultKind.PREEMPTION for it in asked)


def _fits(job: JobView, room: Room, stretch: bool) -> bool:
    try:
        room.launch(job, stretch)
    except NoRoom:
        return False
    return True
