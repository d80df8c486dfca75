"""One step of the reconciler: take in news, decide, and write, all in one transaction. Orders go out after it."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field

from django.db import OperationalError, transaction
from django.db.models import Q

from closeranks.messages.job import Place
from closeranks.messages.node import Assignment, JobReport
from controlplane import models
from controlplane.core import lifecycle, queue
from controlplane.core.steps import Blame, Conclude, Launch
from controlplane.core.terms import ACTIVE_STATES, Drain, JobState, NodeState
from controlplane.models import Cluster, Job, Rank
from controlplane.services import assignments
from controlplane.services.fleet import Fleet, Heard
from controlplane.services.ledger import Ledger

log = logging.getLogger(__name__)

QUEUE_DEPTH = 1000  # waiting jobs looked at in one pass, by priority and age
MOST_ROUNDS = 100_000


class Deposed(Exception):
    """Another reconciler has taken over."""


@dataclass
class News:
    jobs: set[int] = field(default_factory=set)
    reports: dict[int, Heard] = field(default_factory=dict)
    reload_nodes: bool = False
    sweep: bool = False  # look at everything, and send again what has not been confirmed


@dataclass
class Effects:
    orders: dict[int, list[Assignment]] = field(default_factory=lambda: defaultdict(list))
    launched: list[int] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)
    changed: set[int] = field(default_factory=set)
    wanted_places: set[Place] | None = None
    busy: bool = False


class Step:
    def __init__(self, fleet: Fleet, term: int, now: float) -> None:
        self._fleet, self._term, self._now = fleet, term, now
        self._ledgers: dict[int, Ledger] = {}
        self._was_active: set[int] = set()
        self._effects = Effects()

    @transaction.atomic
    def run(self, news: News) -> Effects:
        fleet, now, effects = self._fleet, self._now, self._effects
        if Cluster.objects.select_for_update().values_list("term", flat=True).get() != self._term:
            raise Deposed
        if (
            news.reload_nodes
            or news.sweep
            or any(fleet.rows[id].boot != it.report.boot for id, it in news.reports.items())
        ):
            fleet.reload(now)
        observations = self._hear(news.reports)
        fleet.find_lost(now)
        fleet.find_new_conditions(now)
        nodes_changed, fleet.changed = fleet.changed, set()

        wanted = Q(id__in=news.jobs | observations.keys())
        self._load_assigned(nodes_changed)
        if news.sweep:
            wanted |= Q(state__in=ACTIVE_STATES) & ~Q(state=JobState.QUEUED, started_at=None)
            wanted |= Q(state=JobState.QUEUED, cancel_requested=True)
            self._load(Q(resume_requested=True))
            self._load_assigned({id for id, node in fleet.rows.items() if node.state == NodeState.ONLINE})
        self._load(wanted)
        seats_changed = False
        for ledger in list(self._ledgers.values()):
            held = sum(rank.seated for rank in ledger.ranks)
            self._guarded(ledger, observations.get(ledger.job.id, []))
            seats_changed |= held != sum(rank.seated for rank in ledger.ranks) or self._wants_seats(ledger)
        if seats_changed or nodes_changed or news.sweep or self._ledgers.keys() & self._evacuating():
            self._schedule()

        for ledger in self._ledgers.values():
            self._conclude(ledger, resend=news.sweep, returned=nodes_changed)
        effects.changed |= {0} if nodes_changed else set()
        return effects

    def _hear(self, reports: dict[int, Heard]) -> dict[int, list[tuple[int, JobReport]]]:
        observations = defaultdict(list)
        for node_id, heard in reports.items():
            if heard.report.boot != self._fleet.rows[node_id].boot:
                continue
            before = self._fleet.heard.get(node_id)
            known = {it.job: it for it in before.report.jobs} if before else {}
            self._fleet.hear(node_id, heard, self._now)
            for report in heard.report.jobs:
                if report != known.get(report.job):
                    observations[report.job].append((node_id, report))
        return observations

    def _load(self, wanted: Q) -> None:
        for job in Job.objects.filter(wanted).exclude(id__in=self._ledgers):
            self._ledgers[job.id] = Ledger(job, self._fleet, self._now)
            if job.state in ACTIVE_STATES:
                self._was_active.add(job.id)

    def _load_assigned(self, nodes: set[int]) -> None:
        if nodes:
            self._load(Q(id__in=models.Assignment.objects.filter(closed=False, node__in=nodes).values("job")))

    def _guarded(self, ledger: Ledger, observations: list[tuple[int, JobReport]]) -> None:
        """A job that raises is left as it was, and cannot jam the others. The next sweep tries it again."""
        try:
            with transaction.atomic():
                for node_id, report in observations:
                    ledger.observe(self._fleet.rows[node_id], report, self._fleet.heard[node_id].skew_s)
                self._advance(ledger)
        except OperationalError:
            raise
        except Exception:
            log.exception("Cannot reconcile job %s", ledger.job.id)
            self._ledgers[ledger.job.id] = Ledger(Job.objects.get(id=ledger.job.id), self._fleet, self._now)

    def _advance(self, ledger: Ledger) -> None:
        for _ in range(MOST_ROUNDS):
            plan = lifecycle.advance(ledger.view, self._fleet.views, self._now)
            if not plan:
                return
            ledger.apply(plan)
        raise RuntimeError(f"the plan does not settle: {plan}")

    @staticmethod
    def _wants_seats(ledger: Ledger) -> bool:
        waiting = ledger.job.state in (JobState.QUEUED, JobState.RESTARTING, JobState.RUNNING)
        return waiting and not (ledger.ranks and all(rank.seated for rank in ledger.ranks))

    def _evacuating(self) -> set[int]:
        fleet = self._fleet
        ailing = [
            fleet.ids[node.name] for node in fleet.views.values() if node.drain is not Drain.NO or node.conditions
        ]
        return set(Rank.objects.filter(node__in=ailing, seated=True).values_list("job", flat=True)) if ailing else set()

    def _schedule(self) -> None:
        queued = (
            Job.objects.filter(state=JobState.QUEUED).order_by("-policy__priority", "id").values("id")[:QUEUE_DEPTH]
        )
        self._load(Q(state__in=set(ACTIVE_STATES) - {JobState.QUEUED}) | Q(id__in=queued))
        for _ in range(3):  # a step of the queue can free seats at once, as when a job shrinks
            jobs = [it.view for _, it in sorted(self._ledgers.items()) if it.job.state in ACTIVE_STATES]
            plan = queue.schedule(jobs, self._fleet.views, self._now)
            for id, steps in plan.items():
                self._ledgers[id].apply(steps)
                self._guarded(self._ledgers[id], [])
                if any(isinstance(step, Launch) for step in steps):
                    self._effects.launched.append(id)
            if not any(isinstance(step, Blame | Conclude) for steps in plan.values() for step in steps):
                break
        self._effects.busy = bool(jobs)
        self._effects.wanted_places = {
            place for job in jobs for place in (*job.needs, job.python, job.directory) if place
        }

    def _conclude(self, ledger: Ledger, resend: bool, returned: set[int]) -> None:
        job, effects = ledger.job, self._effects
        if ledger.changed:
            effects.changed.add(job.id)
        if job.id in self._was_active and job.state not in ACTIVE_STATES:
            effects.ended.append(job.id)
        if not (ledger.changed or resend or returned):
            return
        for node_id, (assignment, new) in assignments.revise(ledger).items():
            heard = self._fleet.heard.get(node_id)
            confirmed = heard and any(
                (it.job, it.revision) == (job.id, assignment.revision) for it in heard.report.jobs
            )
            if new or (not confirmed and (resend or node_id in returned)):
                effects.orders[node_id].append(assignment)
