"""One step of the reconciler: take in news, decide, and write, all in one transaction. Orders go out after it."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from django.db import OperationalError, connection, transaction
from django.db.models import Q

from closeranks.messages.job import Place
from closeranks.messages.node import Assignment, JobReport
from controlplane import models
from controlplane.core import lifecycle, queue
from controlplane.core.steps import Blame, Conclude, Launch
from controlplane.core.terms import ACTIVE_STATES, Drain, JobState, NodeState
from controlplane.models import Cluster, Job, Rank
from controlplane.services import assignments
from controlplane.services.books import Books
from controlplane.services.fleet import Fleet, Heard
from controlplane.services.ledger import Ledger

log = logging.getLogger(__name__)

MOST_ROUNDS = 100_000


class Deposed(Exception):
    """Another reconciler has taken over."""


def hold_term(term: int) -> None:
    """The row stays locked until the commit, so a successor waits for this step and sees all of it."""
    with connection.cursor() as cursor:
        lock = " FOR UPDATE" * connection.features.has_select_for_update
        cursor.execute(f"SELECT term FROM {Cluster._meta.db_table}{lock}")
        if cursor.fetchone()[0] != term:
            raise Deposed


@dataclass
class News:
    jobs: set[int] = field(default_factory=set)
    reports: dict[int, Heard] = field(default_factory=dict)
    reload_nodes: bool = False
    patrol: bool = False  # look at everything, and send again what has not been confirmed


@dataclass
class Effects:
    orders: dict[int, list[Assignment]] = field(default_factory=lambda: defaultdict(list))
    launched: list[int] = field(default_factory=list)
    admitted: list[int] = field(default_factory=list)  # jobs that get a user in Redis
    expelled: list[int] = field(default_factory=list)  # and those that lose it
    ended: list[int] = field(default_factory=list)
    changed: set[int] = field(default_factory=set)
    wanted_places: set[Place] | None = None
    busy: bool = False


class Step:
    def __init__(self, fleet: Fleet, books: Books, term: int, now: float) -> None:
        self._fleet, self._books, self._term, self._now = fleet, books, term, now
        self._ledgers: dict[int, Ledger] = {}  # those that this step has to do with
        self._effects = Effects()

    @transaction.atomic
    def run(self, news: News) -> Effects:
        fleet, books, now, effects = self._fleet, self._books, self._now, self._effects
        hold_term(self._term)
        if (
            news.reload_nodes
            or news.patrol
            or any(fleet.rows[id].boot != it.report.boot for id, it in news.reports.items())
        ):
            fleet.reload(now)
        observations = self._hear(news.reports)
        fleet.find_lost(now)
        fleet.find_new_conditions(now)
        nodes_changed, fleet.changed = fleet.changed, set()

        self._read(news, nodes_changed)
        self._take(books.get(observations.keys() - self._ledgers.keys(), now))
        seats_changed = False
        for ledger in list(self._ledgers.values()):
            held = sum(rank.seated for rank in ledger.ranks)
            self._guarded(ledger, observations.get(ledger.job.id, []))
            seats_changed |= held != sum(rank.seated for rank in ledger.ranks) or self._wants_seats(ledger)
        if seats_changed or nodes_changed or news.patrol or self._ledgers.keys() & self._evacuating():
            self._schedule(everyone=news.patrol or bool(nodes_changed))

        for ledger in self._ledgers.values():
            self._conclude(ledger, resend=news.patrol, returned=nodes_changed)
        books.close_ended(self._ledgers.values())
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

    def _read(self, news: News, nodes_changed: set[int]) -> None:
        """Whatever may differ from the books."""
        books, now, nodes = self._books, self._now, set(nodes_changed)
        if news.patrol:
            books.read_queue(now)
            nodes |= {id for id, node in self._fleet.rows.items() if node.state == NodeState.ONLINE}
        ids = news.jobs - {0}
        if nodes:
            ids |= set(models.Assignment.objects.filter(closed=False, node__in=nodes).values_list("job", flat=True))
        if news.patrol:
            stirring = ~Q(state=JobState.QUEUED, started_at=None) | Q(cancel_requested=True)
            for wanted in (Q(state__in=ACTIVE_STATES) & stirring, Q(resume_requested=True)):  # each has its index
                ids |= set(Job.objects.filter(wanted).values_list("id", flat=True))
        if ids:
            self._take(books.read(Q(id__in=ids), now))

    def _take(self, ledgers: Iterable[Ledger]) -> None:
        for ledger in ledgers:
            if self._ledgers.get(ledger.job.id) is not ledger:
                ledger.begin(self._now)
                ledger.changed = ledger.job.id in self._ledgers and self._ledgers[ledger.job.id].changed
                self._ledgers[ledger.job.id] = ledger

    def _guarded(self, ledger: Ledger, observations: list[tuple[int, JobReport]]) -> None:
        """A job that raises is left as it was, and cannot jam the others. The next patrol tries it again."""
        try:
            if not observations and not lifecycle.advance(ledger.view, self._fleet.views, self._now):
                return
            with transaction.atomic():
                for node_id, report in observations:
                    ledger.observe(self._fleet.rows[node_id], report, self._fleet.heard[node_id].skew_s)
                self._advance(ledger)
        except OperationalError:
            raise
        except Exception:
            log.exception("Cannot reconcile job %s", ledger.job.id)
            self._take(self._books.read(Q(id=ledger.job.id), self._now))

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

    def _schedule(self, everyone: bool) -> None:
        """Only with `everyone` do those deep in the queue have their reasons brought up to date."""
        books = self._books
        for _ in range(4):  # a step of the queue can free seats at once, as when a job shrinks
            ledgers, last = books.contenders(self._now, books.ledgers if everyone else self._ledgers)
            jobs = [it.view for it in ledgers]
            plan = queue.schedule(jobs, self._fleet.views, self._now)
            self._take(books.get(plan.keys() - self._ledgers.keys(), self._now))
            for id, steps in plan.items():
                self._ledgers[id].apply(steps)
                self._guarded(self._ledgers[id], [])
                if any(isinstance(step, Launch) for step in steps):
                    self._effects.launched.append(id)
                    self._effects.admitted += [id] * self._ledgers[id].uses_redis
            if any(not self._ledgers[id].is_new for id in last & plan.keys()):  # jobs that crowd a node, say
                everyone = True
            elif not any(isinstance(step, Blame | Conclude) for steps in plan.values() for step in steps):
                break
        self._effects.busy = bool(jobs)
        self._effects.wanted_places = {
            place for job in jobs for place in (*job.needs, job.python, job.directory) if place
        }

    def _conclude(self, ledger: Ledger, resend: bool, returned: set[int]) -> None:
        job, effects = ledger.job, self._effects
        if ledger.changed:
            effects.changed.add(job.id)
        if ledger.was_active and job.state not in ACTIVE_STATES:
            effects.ended.append(job.id)
            effects.expelled += [job.id] * ledger.uses_redis
        ledger.was_active = job.state in ACTIVE_STATES
        if not (ledger.changed or resend or returned):
            return
        for node_id, (assignment, new) in assignments.revise(ledger).items():
            heard = self._fleet.heard.get(node_id)
            confirmed = heard and any(
                (it.job, it.revision) == (job.id, assignment.revision) for it in heard.report.jobs
            )
            if new or (not confirmed and (resend or node_id in returned)):
                effects.orders[node_id].append(assignment)
