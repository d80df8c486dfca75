"""How far a sweep has got. It is kept as counts, so that no step has to look at the finished trials."""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from closeranks.wording import counted
from controlplane.core.sweeps.spec import Goal
from controlplane.core.terms import JobState

PROBATION_TRIALS = 5
MOST_METRICS = 500


class SweepState(enum.StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    FINISHED = "finished"
    CANCELLED = "cancelled"


class TrialState(enum.StrEnum):
    PENDING = "pending"  # to be run, or run again, once the sweep has room
    RUNNING = "running"  # its job has not ended, though that may be queued
    SUCCEEDED = "succeeded"
    DIVERGED = "diverged"
    STOPPED = "stopped"  # early, by hyperband
    FAILED = "failed"
    CANCELLED = "cancelled"  # by somebody who cancelled its job


RESULTS = (TrialState.SUCCEEDED, TrialState.STOPPED, TrialState.DIVERGED)  # in the order in which they rank
ENDED = (*RESULTS, TrialState.FAILED, TrialState.CANCELLED)


class Recall(enum.StrEnum):
    """Why the sweep itself has cancelled a trial's job."""

    STOPPED = "stopped"
    POSTPONED = "postponed"
    DROPPED = "dropped"  # the target was reached before it started


@dataclass
class Tally:
    """Of one context's trials that the present file asks for."""

    most_points: int | None
    points: int = 0
    states: dict[TrialState, int] = field(default_factory=dict)
    number: int = 0  # of the next point to try
    misses: int = 0  # points in a row that were no new ones
    exhausted: bool = False
    on_target: bool = False

    @property
    def is_open(self) -> bool:
        """Whether it is to get more points."""
        return not (self.exhausted or self.on_target) and (self.most_points is None or self.points < self.most_points)

    def total(self, repeats: int) -> int | None:
        return self.points * repeats if not self.is_open else self.most_points and self.most_points * repeats

    def count(self, *states: TrialState) -> int:
        return sum(self.states.get(state, 0) for state in states)

    def move(self, before: TrialState | None, after: TrialState | None) -> None:
        for state, change in ((before, -1), (after, 1)):
            if state is not None:
                self.states[state] = self.count(state) + change


@dataclass
class Probation:
    """The first trials to start, since those that fail at once are always the first to end."""

    jobs: list[int] = field(default_factory=list)
    failures: int = 0
    cause: str = ""

    def watch(self, job: int) -> None:
        if len(self.jobs) + self.failures < PROBATION_TRIALS:
            self.jobs.append(job)

    def hear(self, job: int, state: TrialState | None, reason: str) -> None:
        if job in self.jobs:
            self.jobs.remove(job)
            if state is TrialState.FAILED:
                self.failures, self.cause = self.failures + 1, self.cause or f"Job {job}: {reason}"

    def verdict(self, more_to_come: bool) -> str | None:
        if self.failures < (PROBATION_TRIALS if more_to_come else 1):
            return None
        first = "first trial" if self.failures == 1 else f"first {self.failures} trials all"
        return f"The {first} failed or reported no metric. {self.cause}"


@dataclass
class Progress:
    repeats: int
    tallies: dict[str, Tally]
    repeat: int = 0  # the one whose trials are being started
    after: int = 0  # for a later repeat: the last trial of repeat 0 that has been gone through
    skipping: bool = False  # that one had this repeat already, so the next are read many at a time
    probation: Probation | None = None  # until some trial has a result
    metrics: list[str] = field(default_factory=list)  # the names that trials have logged

    def count(self, *states: TrialState) -> int:
        return sum(tally.count(*states) for tally in self.tallies.values())

    @property
    def total(self) -> int | None:
        totals = [tally.total(self.repeats) for tally in self.tallies.values()]
        return None if None in totals else sum(filter(None, totals))

    @property
    def is_complete(self) -> bool:
        return self.count(*ENDED) == self.total

    def summary(self) -> str:
        counts = ", ".join(f"{count:,} {state}" for state in ENDED if (count := self.count(state)))
        remarks = {
            " The target was reached.": any(it.on_target for it in self.tallies.values()),
            " The search found no new point.": any(it.exhausted for it in self.tallies.values()),
        }
        return f"{counted(self.count(*ENDED), 'trial')}: {counts}." + "".join(filter(remarks.get, remarks))


def outcome(
    job: JobState, job_reason: str, recall: Recall | None, goal: Goal | None, metrics: Mapping[str, float]
) -> tuple[TrialState | None, str]:
    """What an ended job makes of its trial, and why. None takes the trial out of the sweep."""
    if job is JobState.FAILED:
        return TrialState.FAILED, job_reason
    if job is JobState.CANCELLED and recall is not Recall.STOPPED:
        states = {None: TrialState.CANCELLED, Recall.POSTPONED: TrialState.PENDING, Recall.DROPPED: None}
        return states[recall], "" if recall else job_reason
    if goal is not None and goal.metric not in metrics:
        logged = f" It logged {', '.join(sorted(metrics)[:10])}." if metrics else ""
        return TrialState.FAILED, f"It reported no {goal.metric}: print `{goal.metric}=VALUE`, or log it.{logged}"
    if goal is not None and not math.isfinite(metrics[goal.metric]):
        return TrialState.DIVERGED, ""
    return TrialState.SUCCEEDED if job is JobState.SUCCEEDED else TrialState.STOPPED, ""


def value_of(state: TrialState | None, goal: Goal | None, metrics: Mapping[str, float]) -> float | None:
    return metrics[goal.metric] if goal and state in (TrialState.SUCCEEDED, TrialState.STOPPED) else None
