"""One look at one sweep: take its ended trials' results, stop those that are to stop, and start the next."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import msgspec
from django.db.models import F
from django.utils import timezone

from closeranks.wording import settings_text
from controlplane.core.sweeps import progress, walking
from controlplane.core.sweeps.progress import ENDED, MOST_METRICS, RESULTS, Recall, SweepState, TrialState
from controlplane.core.sweeps.spec import Method
from controlplane.core.sweeps.tpe import STARTUP_TRIALS
from controlplane.core.sweeps.walking import LOOKS_PER_STEP, Point
from controlplane.core.terms import ENDED_STATES, JobState
from controlplane.models import Event, Job, Sweep, Trial
from controlplane.services import rows, views
from controlplane.services.sweeps import control, readings
from controlplane.services.sweeps.adviser import Adviser, Question
from controlplane.services.sweeps.files import plan_of
from controlplane.services.sweeps.pruning import Pruner

RESULTS_PER_STEP = 500


@dataclass
class Seen:
    """What a look leaves for the reconciler."""

    touched: set[int] = field(default_factory=set)  # jobs that are new, or have a new wish
    queued: set[int] = field(default_factory=set)
    flying: set[int] = field(default_factory=set)  # all jobs that have not ended
    unfinished: bool = False  # there is more to do at once
    halted: bool = False  # it has finished, or has paused by itself


@dataclass
class _Flight:
    trial: Trial
    job: int
    state: JobState
    started: bool
    closing: bool  # its ranks are gone, and its files are on their way
    reason: str


class Tending:
    def __init__(self, sweep: Sweep, adviser: Adviser, pruner: Pruner | None) -> None:
        self._sweep, self._adviser, self._pruner = sweep, adviser, pruner
        self._plan, self._progress, self._seen = plan_of(sweep.file_id), sweep.progress, Seen()
        self._spec = self._plan.spec

    def run(self, ahead: int, prune: bool) -> Seen:
        """`ahead` is how many trials to keep waiting in the queue."""
        sweep, now, seen, flights = self._sweep, self._progress, self._seen, self._flights()
        ended = [it for it in flights if it.state in ENDED_STATES]
        self._settle(ended[:RESULTS_PER_STEP])
        seen.unfinished = len(ended) > RESULTS_PER_STEP
        flights = [it for it in flights if it.state not in ENDED_STATES]
        seen.flying = {it.job for it in flights}
        if sweep.state == SweepState.RUNNING:
            if verdict := now.probation and now.probation.verdict(not now.is_complete):
                self._halt(SweepState.PAUSED, verdict)
            else:
                seen.queued = {it.job for it in flights if it.state is JobState.QUEUED and not it.started}
                self._fill(min(ahead - len(seen.queued), self._room(flights)), flights)
        self._recall(flights, prune)
        if now.is_complete and (sweep.state == SweepState.RUNNING or sweep.reason == control.PAUSED_ON_REQUEST):
            self._halt(SweepState.FINISHED, now.summary())
        active = sweep.state == SweepState.RUNNING or bool(seen.flying) or seen.unfinished
        if rows.write(sweep, counts=msgspec.to_builtins(now), active=active):
            control.announce(sweep)
        return seen

    def _halt(self, state: SweepState, reason: str) -> None:
        sweep, self._seen.halted = self._sweep, True
        rows.write(sweep, state=state, reason=reason, ended_at=timezone.now() if state is SweepState.FINISHED else None)
        Event.objects.create(
            sweep=sweep, kind=Event.Kind.ENDED, text=f"Sweep {sweep.id} ({sweep.name}) {state}. {reason}"
        )

    def _flights(self) -> list[_Flight]:
        names = ("state", "resume_requested", "started_at", "closing", "reason")
        trials = self._sweep.trials.filter(state=TrialState.RUNNING).annotate(
            **{f"its_{it}": F(f"job__{it}") for it in names}
        )
        flights = []
        for trial in trials.order_by("id"):
            state, resuming, started_at, closing, reason = (getattr(trial, f"its_{it}") for it in names)
            state = JobState.QUEUED if resuming else JobState(state or JobState.CANCELLED)
            flights.append(_Flight(trial, trial.job_id or 0, state, started_at is not None, closing, reason or ""))
        return flights

    def _move(self, trial: Trial, state: TrialState | None) -> None:
        if trial.planned:
            self._progress.tallies[trial.context].move(TrialState(trial.state), state)
        trial.state = state or ""

    def _settle(self, ended: list[_Flight]) -> None:
        now, goal = self._progress, self._spec.goal
        logged = readings.last_values([it.job for it in ended], goal.metric if goal else None)
        for flight in ended:
            trial, metrics = flight.trial, logged[flight.job]
            recall = Recall(trial.recall) if trial.recall else None
            state, trial.reason = progress.outcome(flight.state, flight.reason, recall, goal, metrics)
            self._move(trial, state)
            trial.recall, trial.value = "", progress.value_of(state, goal, metrics)
            trial.metrics_json = json.dumps(metrics if state in ENDED else {})
            now.metrics += [name for name in metrics if name not in now.metrics][: MOST_METRICS - len(now.metrics)]
            if self._pruner and state in RESULTS:
                self._pruner.catch_up(trial)
            if trial.planned:
                tally = now.tallies[trial.context]
                tally.on_target |= goal is not None and goal.is_met_by(trial.value)
                tally.points -= state is None
            if state in RESULTS:
                now.probation = None
            elif now.probation:
                now.probation.hear(flight.job, state, trial.reason)
        rows.save([it.trial for it in ended if it.trial.state], "state", "recall", "reason", "value", "metrics_json")
        if dropped := [it.trial.id for it in ended if not it.trial.state]:
            Trial.objects.filter(id__in=dropped).delete()

    def _recall(self, flights: list[_Flight], prune: bool) -> None:
        now, state = self._progress, self._sweep.state
        flights = [it for it in flights if not it.trial.recall and it.state is not JobState.STOPPING]
        for flight in flights:
            trial, waiting = flight.trial, not flight.started
            if waiting and trial.planned and now.repeat == 0 == trial.repeat and self._is_needless(trial):
                trial.recall = Recall.DROPPED
            elif state == SweepState.CANCELLED or (waiting and (state != SweepState.RUNNING or not trial.planned)):
                trial.recall = Recall.POSTPONED
        if prune and self._pruner:
            for trial in self._pruner.losers([it.trial for it in flights if it.started and not it.trial.recall]):
                trial.recall = Recall.STOPPED
        if recalled := [it for it in flights if it.trial.recall]:
            rows.save([it.trial for it in recalled], "recall")
            rows.save([Job(id=it.job, cancel_requested=True) for it in recalled], "cancel_requested")
            self._seen.touched.update(it.job for it in recalled)

    def _is_needless(self, trial: Trial) -> bool:
        """Its context has reached the target, and the point has no other trial."""
        on_target = self._progress.tallies[trial.context].on_target
        return on_target and self._sweep.trials.filter(point=trial.point).count() == 1

    def _room(self, flights: list[_Flight]) -> int:
        """Where the next point depends on results, a trial counts against `parallel` until it has one."""
        spec = self._spec
        learns = spec.method is Method.BAYES or (spec.goal is not None and spec.goal.target is not None)
        return (
            LOOKS_PER_STEP if spec.parallel is None else spec.parallel - sum(learns or not it.closing for it in flights)
        )

    def _fill(self, wanted: int, flights: list[_Flight]) -> None:
        now = self._progress
        if wanted > 0 and now.count(TrialState.PENDING):
            pending = self._sweep.trials.filter(state=TrialState.PENDING, planned=True, repeat__lte=now.repeat)
            again = list(pending.order_by("id")[:wanted])
            self._start_again(again)
            wanted -= len(again)
        if wanted <= 0 or now.count(*TrialState) == now.total == now.count(*ENDED, TrialState.RUNNING):
            return None
        if now.repeat == 0 and (context := walking.next_context(now.tallies)) is not None:
            tallies = now.tallies
            if self._spec.method is Method.BAYES and tallies[context].count(*ENDED) >= STARTUP_TRIALS:
                return self._start_advised(context)
            wanted = 1 if self._spec.method is Method.BAYES else wanted
            points = walking.new_points(self._spec, self._plan.seed, tallies, wanted, self._find)
            self._start_new(points)
            self._seen.unfinished |= len(points) < wanted
        elif now.repeat == 0 or not self._start_repeats(wanted):
            dropping = any(it.trial.recall == Recall.DROPPED for it in flights)  # points that are to get no repeats
            if now.repeat + 1 < now.repeats and not dropping:
                now.repeat, now.after, self._seen.unfinished = now.repeat + 1, 0, True
        return None

    def _find(self, keys: Iterable[bytes]) -> set[bytes]:
        """Which of these points have the present repeat. Without the repeat, SQLite cannot take the wrong index."""
        found = self._sweep.trials.filter(point__in=keys).values_list("point", "repeat")
        return {bytes(key) for key, repeat in found if repeat == self._progress.repeat}

    def _start_advised(self, context: str) -> None:
        sweep, tally = self._sweep, self._progress.tallies[context]
        if (params := self._adviser.answer(Question(sweep.id, sweep.file_id, context, tally.number))) is not None:
            point = Point.of(context, params)
            if walking.accept(self._spec, tally, point, self._find([point.key])):
                self._start_new([point])
            else:  # a small space is nearly used up, and draws find the rest sooner
                self._start_new(walking.new_points(self._spec, self._plan.seed, {context: tally}, 1, self._find))
                self._seen.unfinished = True

    def _start_repeats(self, wanted: int) -> bool:
        """Goes on through the points in the order of their first trials. False once all have this repeat."""
        now = self._progress
        firsts = self._sweep.trials.filter(repeat=0, id__gt=now.after).order_by("id")
        most = LOOKS_PER_STEP if now.skipping else wanted
        found = list(firsts.values_list("id", "planned", "context", "params_json", "point")[:most])
        known, points = self._find([bytes(row[-1]) for row in found]), list[Point]()
        for id, planned, context, params_json, key in found:
            if len(points) < wanted:
                now.after, now.skipping = id, not planned or bytes(key) in known
                points += [] if now.skipping else [Point(context, json.loads(params_json), bytes(key))]
        self._start_new(points)
        self._seen.unfinished |= bool(found) and len(points) < wanted
        return bool(found)

    def _start_new(self, points: list[Point]) -> None:
        repeat, sweep = self._progress.repeat, self._sweep.id
        trials = [
            Trial(sweep_id=sweep, point=it.key, context=it.context, params_json=json.dumps(it.params), repeat=repeat)
            for it in points
        ]
        for trial in trials:
            self._progress.tallies[trial.context].move(None, TrialState.RUNNING)
        self._give_jobs(trials)
        rows.insert(*trials)

    def _start_again(self, trials: list[Trial]) -> None:
        """A job that the sweep has cancelled is resumed from its checkpoint, unless its options have changed."""
        earlier = Job.objects.in_bulk([it.job_id for it in trials if it.job_id])
        for trial in trials:
            self._move(trial, TrialState.RUNNING)
            job, fresh = earlier.get(trial.job_id), self._job_for(trial)
            if job and _settings(job) == _settings(fresh):
                rows.write(job, cancel_requested=False, resume_requested=job.state == JobState.CANCELLED)
                self._note(job.id)
            else:
                trial.job_id, trial.bands_json = None, "[]"
        self._give_jobs([it for it in trials if it.job_id is None])
        rows.save(trials, "state", "job", "bands_json")

    def _give_jobs(self, trials: list[Trial]) -> None:
        jobs = [self._job_for(trial) for trial in trials]
        rows.insert(*jobs)
        for trial, job in zip(trials, jobs, strict=True):
            trial.job_id = job.id
            self._note(job.id)

    def _note(self, job: int) -> None:
        for jobs in (self._seen.touched, self._seen.queued, self._seen.flying):
            jobs.add(job)
        if self._progress.probation:
            self._progress.probation.watch(job)

    def _job_for(self, trial: Trial) -> Job:
        sweep, recipe, params = self._sweep, self._plan.recipes[trial.context], trial.params
        shown = self._spec.contexts[trial.context].space.varying(params)
        name = f"{sweep.name}{trial.context and '/'}{trial.context}: {settings_text(shown)}" + f" #{trial.repeat}" * (
            self._spec.repeats > 1
        )
        return Job(
            owner_id=sweep.owner_id,
            sweep_id=sweep.id,
            name=name[:200],
            program=msgspec.to_builtins(recipe.program_for(self._spec, params, trial.repeat)),
            policy=msgspec.to_builtins(recipe.policy),
            size=sum(recipe.policy.placement.counts),
        )


def _settings(job: Job) -> object:
    """Not the snapshot, which has other bytes whenever a log beside the program has grown."""
    return replace(views.program_of(job), code=None), views.policy_of(job)
