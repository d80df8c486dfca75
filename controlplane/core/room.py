"""What is free on each node, and where a job's ranks could sit."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from closeranks.wording import counted
from controlplane.core import faults
from controlplane.core.placement import Host, NoRoom, Placed, move, place
from controlplane.core.steps import Launch
from controlplane.core.terms import Drain, JobView, NodeState, NodeView, RankView, Seat


class Room:
    def __init__(self, nodes: Mapping[str, NodeView], jobs: Iterable[JobView] = ()) -> None:
        self.nodes = nodes
        self._seats: dict[str, list[Seat]] = {name: [] for name in nodes}
        for job in jobs:
            self.take(rank.seat for rank in job.ranks if rank.seated)

    def take(self, seats: Iterable[Seat]) -> None:
        for seat in seats:
            self._seats[seat.node].append(seat)

    def without(self, job: JobView) -> "Room":
        room, own = Room(self.nodes), {rank.seat for rank in job.ranks}
        room.take(seat for seats in self._seats.values() for seat in seats if seat not in own)
        return room

    def is_empty(self, name: str) -> bool:
        return not self._seats[name]

    def fit_for(self, job: JobView) -> list[NodeView]:
        """The nodes that this job may use, however full they are."""
        fit = [node for node in self.nodes.values() if not _closed(node) and all(map(node.sees.get, job.needs))]
        return self._with_python(job, fit) or fit

    @staticmethod
    def _with_python(job: JobView, nodes: Iterable[NodeView]) -> list[NodeView]:
        return [node for node in nodes if job.python and node.sees.get(job.python)]

    def _free_devices(self, node: NodeView, own: Sequence[str] = ()) -> list[str]:
        """Degraded ones last. `own` are a dead rank's, on which its last process may still be showing."""
        if not node.machine.devices:
            return []
        taken = {device for seat in self._seats[node.name] for device in seat.devices} | (node.busy_devices - {*own})
        free = [it.id for it in node.machine.devices if it.id not in taken and not node.condition_of((it.id,), True)]
        return sorted(free, key=lambda id: (node.condition_of((id,), False) is not None, id not in own))

    def _host(self, job: JobView, node: NodeView, own: Sequence[str] = ()) -> Host:
        seats, each = self._seats[node.name], _devices_each(job, node)
        most = len(self._free_devices(node, own)) // each if each else None
        free = max(0, node.slots - len(seats))
        return Host(
            node.name,
            free if most is None else min(free, most),
            most,
            tuple(map(tuple, node.machine.packages)),
            frozenset([seat.placed.node_rank for seat in seats]),
            frozenset([core for seat in seats for core in seat.placed.cores]),
        )

    def _seats_for(self, job: JobView, ranks: Iterable[Placed], own: Sequence[str] = ()) -> tuple[Seat, ...]:
        free: dict[str, list[str]] = {}
        seats = []
        for placed in ranks:
            node = self.nodes[placed.node]
            if placed.node not in free:
                free[placed.node] = self._free_devices(node, own)[::-1]
            seats.append(Seat(placed, tuple(free[placed.node].pop() for _ in range(_devices_each(job, node)))))
        return tuple(seats)

    # A whole gang

    def launch(self, job: JobView, stretch: bool = False, nodes: Sequence[NodeView] | None = None) -> Launch:
        """Raises `NoRoom`. Tries the healthy nodes alone first, and without a node on which a rank keeps dying."""
        fit = self.fit_for(job) if nodes is None else nodes
        shunned = {rank.seat.node for rank in job.ranks if faults.keeps_dying(job, rank)}
        best = [node for node in fit if not node.conditions and node.name not in shunned]
        if best and len(best) < len(fit) and not stretch and job.policy.min_ranks is None:
            try:
                return self._launch_on(job, best, stretch)
            except NoRoom:
                pass
        return self._launch_on(job, sorted(fit, key=lambda node: bool(node.conditions)), stretch)

    def _launch_on(self, job: JobView, nodes: Sequence[NodeView], stretch: bool) -> Launch:
        request, hosts = job.policy.placement, [self._host(job, node) for node in nodes]
        if job.policy.min_ranks is not None:
            free = sum(host.slots for host in hosts)
            count = max(job.policy.min_ranks, min(free, request.counts[0]))
            request = replace(request, counts=(len(job.ranks) if job.has_local_state else count,))
        elif job.ranks and request.counts == (0,):  # it took all that was free at first, and keeps that size
            request = replace(request, counts=(len(job.ranks),))
        if stretch:
            request = replace(request, oversubscribe=True)
            hosts = [
                h if node.stretches else replace(h, max_slots=h.slots) for h, node in zip(hosts, nodes, strict=True)
            ]
        return self._launch_in(job, self._seats_for(job, place(hosts, request)), stretch)

    def _launch_in(self, job: JobView, seats: tuple[Seat, ...], stretched: bool) -> Launch:
        sharing = Counter(seat.node for seat in seats)
        cores = {name: sum(map(len, self.nodes[name].machine.packages)) for name in sharing}
        shares = (max(1, cores[seat.node] // sharing[seat.node]) for seat in seats)
        threads = tuple(min(share, len(seat.placed.cores) or share) for share, seat in zip(shares, seats, strict=True))
        return Launch(seats, threads, stretched, bool(self._with_python(job, (self.nodes[name] for name in sharing))))

    def relaunch(self, job: JobView, pinned: bool) -> Launch:
        """Every rank on the node where it was. Raises `NoRoom`."""
        again = Room(self.nodes)
        again._seats = {rank.seat.node: list(self._seats[rank.seat.node]) for rank in job.ranks}
        seats = []
        for rank in job.ranks:
            node = self.nodes[rank.seat.node]
            # A gentle drain waits for a job that cannot move.
            excused = pinned and node.drain is Drain.GENTLE
            if obstacle := _closed(replace(node, drain=Drain.NO) if excused else node):
                raise NoRoom(f"{node.name} is {obstacle}")
            if not pinned and (faults.keeps_dying(job, rank) or node.conditions):
                raise NoRoom(f"{node.name} is better avoided")
            seat = again._seat_on(job, rank, node)
            if seat is None:
                raise NoRoom(f"{node.name} is full")
            again.take([seat])
            seats.append(seat)
        return self._launch_in(job, tuple(seats), job.stretched)

    # One rank

    def _seat_on(self, job: JobView, rank: RankView, node: NodeView, others: Iterable[Placed] = ()) -> Seat | None:
        own = rank.seat.devices if node.name == rank.seat.node else ()
        host = self._host(job, node, own)
        crowds = job.policy.placement.oversubscribe or (job.stretched and node.stretches)
        if not host.slots and not (crowds and host.max_slots != 0):
            return None
        placed = move(rank.seat.placed, host, others, job.policy.placement.bind_to)
        if placed.node_rank in host.node_ranks:  # another job took it while this rank had no seat
            placed = placed._replace(node_rank=min(set(range(len(host.node_ranks) + 1)) - host.node_ranks))
        return self._seats_for(job, [placed], own)[0]

    def reseat(self, job: JobView, rank: RankView, others: Sequence[Placed], healthy_only: bool = False) -> Seat | None:
        """The best seat for one rank's replacement, beside the job's `others`."""
        before = self.nodes[rank.seat.node]
        shunned = before.name if faults.keeps_dying(job, rank) else None

        def preference(node: NodeView) -> tuple[object, ...]:
            unlike = node.machine.hardware != before.machine.hardware
            return node.name == shunned, unlike, node is not before, len(self._seats[node.name]) - node.slots

        fallback = None
        for node in sorted(self.fit_for(job), key=preference):
            seat = self._seat_on(job, rank, node, others)
            if seat is not None and node.condition_of(seat.devices, unhealthy=False) is None:
                return seat
            fallback = fallback or seat
        return None if healthy_only else fallback

    def limits(self, job: JobView) -> str:
        """What keeps this job from slots that look free."""
        fit = self.fit_for(job)
        limits = [f"{node.name} is {obstacle}" for node in self.nodes.values() if (obstacle := _closed(node))]
        open_nodes = [node for node in self.nodes.values() if not _closed(node)]
        for wanted in (*job.needs, *([job.python] if self._with_python(job, fit) and job.python else [])):
            if lacking := [node.name for node in open_nodes if not node.sees.get(wanted)]:
                limits.append(
                    f"{wanted.path} is not on {lacking[0] if len(lacking) == 1 else counted(len(lacking), 'node')}"
                )
        if any(_devices_each(job, node) for node in fit):
            free = sum(len(self._free_devices(node)) for node in fit)
            limits.append(f"ranks take devices unless --devices-per-rank is 0, and {free} are free")
        return "; ".join(limits[-4:])


def _closed(node: NodeView) -> str | None:
    """Why a node takes no new ranks."""
    if node.state is not NodeState.ONLINE:
        return node.state.value
    if node.drain is not Drain.NO:
        return "drained"
    if node.quarantined:
        return "quarantined"
    return "unhealthy" if node.condition_of((), unhealthy=True) else None


def _devices_each(job: JobView, node: NodeView) -> int:
    wanted = job.policy.devices_per_rank
    return int(bool(node.machine.devices)) if wanted is None else wanted
