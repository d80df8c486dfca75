"""Following the running trials of a sweep with hyperband, to find those that are to stop."""

import json
import math
import time
from dataclasses import dataclass

from controlplane.core.sweeps.hyperband import Hyperband
from controlplane.core.sweeps.spec import Goal
from controlplane.models import Trial
from controlplane.services import rows
from controlplane.services.sweeps import readings

PEERS = 1000  # the latest trials of its context and repeat, with which a trial is compared
VALUES_PER_LOOK = 20_000
LOOK_S = 0.02  # after which the rest wait for the next look


@dataclass
class _Read:
    count: int = 0
    best: float = math.inf
    at: float = 0.0


class Pruner:
    """What it remembers only saves reading the same values again."""

    def __init__(self, hyperband: Hyperband, goal: Goal) -> None:
        self._hyperband, self._goal = hyperband, goal
        self._read: dict[int, _Read] = {}
        self._thresholds: dict[tuple[str, int], list[float]] = {}

    def catch_up(self, trial: Trial) -> None:
        assert trial.job_id is not None
        read, passed = self._read.setdefault(trial.job_id, _Read()), json.loads(trial.bands_json)
        values = readings.values_from(trial.job_id, self._goal.metric, read.count, VALUES_PER_LOOK)
        end = read.count + len(values)
        reached = [
            values[band - read.count] for band in self._hyperband.bands[len(passed) :] if read.count <= band < end
        ]
        read.count, read.best, read.at = end, min([read.best, *map(self._goal.score, values)]), time.monotonic()
        if reached:
            rows.write(trial, bands_json=json.dumps(passed + reached))
            self._thresholds.pop((trial.context, trial.repeat), None)

    def losers(self, running: list[Trial]) -> list[Trial]:
        self._read = {it.job_id: self._read.get(it.job_id) or _Read() for it in running if it.job_id}
        until, looked = time.monotonic() + LOOK_S, []
        for trial in sorted(running, key=lambda it: self._read[it.job_id or 0].at):
            self.catch_up(trial)
            looked.append(trial)
            if time.monotonic() > until:
                break
        return [trial for trial in looked if self._loses(trial)]

    def _loses(self, trial: Trial) -> bool:
        read, passed, group = (
            self._read[trial.job_id or 0],
            self._scores(trial.bands_json),
            (trial.context, trial.repeat),
        )
        if not passed or read.count <= self._hyperband.bands[len(passed) - 1]:
            return False
        if group not in self._thresholds:
            peers = Trial.objects.filter(sweep=trial.sweep_id, repeat=trial.repeat, context=trial.context, planned=True)
            latest = peers.order_by("-id").values_list("bands_json", flat=True)[:PEERS]
            self._thresholds[group] = self._hyperband.thresholds(map(self._scores, latest))
        return self._hyperband.stops(passed, read.best, self._thresholds[group])

    def _scores(self, bands_json: str) -> list[float]:
        return [self._goal.score(value) for value in json.loads(bands_json)]
