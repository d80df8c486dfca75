"""A cluster in memory. It applies plans as the reconciler does, and checks the seats after every step."""

from collections import Counter
from dataclasses import replace

from core.builders import NOW, attempts, died, fleet

from closeranks.messages.ending import Ending
from closeranks.messages.node import Demand, Phase
from controlplane.core import lifecycle, queue, steps
from controlplane.core.terms import ENDED_STATES, Action, AttemptView, JobState, RankView


class World:
    def __init__(self, *nodes):
        self.nodes, self.jobs, self.faults, self.now = fleet(*nodes), {}, [], NOW

    def submit(self, *jobs):
        self.jobs |= {job.id: job for job in jobs}
        self.settle()

    def change(self, name, **fields):
        self.nodes[name] = replace(self.nodes[name], **fields)
        self.settle()

    def finish(self, id):
        self.submit(died(self.jobs[id], ending=Ending.CLEAN))

    def checkpoint(self):
        for job in list(self.jobs.values()):
            if asked := [rank.number for rank in job.ranks if rank.attempt.leaving_for]:
                self.jobs[job.id] = died(job, *asked, ending=Ending.EVICTED, at=self.now)
        self.settle()

    def is_running(self, id):
        return id in self.jobs and self.jobs[id].state is JobState.RUNNING

    def where(self, id):
        return "".join(seat.node for seat in self.jobs[id].seats)

    def settle(self):
        for _ in range(200):
            plan = {id: its for id, job in self.jobs.items() if (its := lifecycle.advance(job, self.nodes, self.now))}
            plan = plan or queue.schedule([job for _, job in sorted(self.jobs.items())], self.nodes, self.now)
            if not plan:
                assert all(job.reason for job in self.jobs.values() if len(job.seats) < (len(job.ranks) or 1))
                return
            for id, its in plan.items():
                for step in its:
                    self.jobs[id] = self._apply(self.jobs[id], step)
                    self._check_seats()
            self.jobs = {id: job for id, job in self.jobs.items() if job.state not in ENDED_STATES}
        raise AssertionError(f"the plans do not settle: {plan}")

    def _check_seats(self):
        held = [(job, seat) for job in self.jobs.values() for seat in job.seats]
        for claims in (
            [(seat.node, seat.placed.node_rank) for _, seat in held],
            [(job.id, seat.node, seat.placed.local_rank) for job, seat in held],
            [device for _, seat in held for device in seat.devices],
        ):
            assert len(claims) == len(set(claims))
        loads = Counter(seat.node for job, seat in held if not (job.stretched or job.policy.placement.oversubscribe))
        assert all(load <= self.nodes[name].slots for name, load in loads.items())

    def _fresh(self, number, seat):
        node = self.nodes[seat.node]
        assert not any(node.condition_of((device,), unhealthy=True) for device in seat.devices)
        return RankView(number, seat, True, AttemptView(node.name, node.boot, started_at=self.now, level_at=self.now))

    def _withdraw(self, job, *numbers):
        job = attempts(job, *numbers, authorised=False)
        alive = [it.number for it in job.ranks if not it.attempt.authorised and it.attempt.phase is not Phase.ENDED]
        return died(job, *alive, ending=Ending.STOPPED) if alive else job

    def _apply(self, job, step):
        match step:
            case steps.Blame(fault):
                return self._blame(job, replace(fault, id=len(self.faults), detected_at=self.now))
            case steps.WriteOff(ranks, cause, at):
                return died(job, *ranks, ending=Ending.NODE_LOST, cause=cause, at=at)
            case steps.Ask(rank, demand, grounds):
                assert demand in (Demand.RUN, Demand.EVICT_AT_CHECKPOINT)
                return attempts(job, rank, demand=demand, grounds=grounds)
            case steps.Start(rank, seat):
                return replace(job, ranks=(*job.ranks[:rank], self._fresh(rank, seat), *job.ranks[rank + 1 :]))
            case steps.Unseat(numbers):
                ranks = (replace(it, seated=False) if it.number in numbers else it for it in job.ranks)
                return replace(job, ranks=tuple(ranks))
            case steps.Launch(seats, _, stretched):
                ranks = tuple(self._fresh(number, seat) for number, seat in enumerate(seats))
                return replace(job, state=JobState.RUNNING, ranks=ranks, stretched=stretched, reason="")
            case steps.Recovered(id):
                return replace(job, open_faults=tuple(it for it in job.open_faults if it.id != id))
            case steps.Release():
                return replace(job, released=True)
            case steps.Conclude():
                return replace(self._withdraw(job), state=JobState.STOPPING)
            case steps.Close():
                return replace(job, closing=True)
            case steps.End():
                return replace(job, state=JobState.SUCCEEDED)
            case steps.Explain(reason):
                return replace(job, reason=reason)
            case steps.Overtaken(times):
                return replace(job, overtaken=times)
        raise TypeError(step)

    def _blame(self, job, fault):
        self.faults.append(fault)
        job = replace(job, open_faults=(*job.open_faults, fault))
        if fault.action is Action.WAIT:
            return job
        if fault.action is Action.REPLACE:
            return self._withdraw(job, *fault.ranks)
        states = {Action.RESTART: JobState.RESTARTING, Action.REQUEUE: JobState.QUEUED, Action.FAIL: JobState.STOPPING}
        return replace(self._withdraw(job), state=states[fault.action], overtaken=0)
