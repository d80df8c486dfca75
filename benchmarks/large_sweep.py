"""A finished random search, written straight into a home's database. Django must be set up before it is imported."""

import json
import math
import random
from datetime import UTC, datetime, timedelta

import msgspec
from django.contrib.auth.models import User
from django.db import transaction

from benchmarks import large_home
from controlplane.core.sweeps import spec
from controlplane.core.sweeps.progress import Progress, Tally, TrialState
from controlplane.core.sweeps.walking import Point
from controlplane.models import Metric, Sweep, SweepFile, Trial
from controlplane.services import rows

FILE = """
program: train.py
method: random
run_cap: 1000000
repeats: 2
metric: {name: loss}
parameters:
  rate: {distribution: log_uniform_values, min: 0.00001, max: 1.0}
  dropout: {min: 0.0, max: 0.6}
  layers: {min: 1, max: 12}
  optimizer: {values: [sgd, adam, lion]}
contexts: {small: {fixed: {width: 64}}, large: {fixed: {width: 512}}}
"""
CURVES, STEPS = 8, 1000  # the best trials have logged so many values


@transaction.atomic
def add_sweep(name, count):
    owner, began, source = User.objects.earliest("id"), datetime.now(UTC) - timedelta(hours=12), random.Random(0)
    wish, points = spec.read(FILE), count // 4
    progress = Progress(2, {it: Tally(points, points) for it in wish.contexts}, metrics=["loss", "accuracy"])
    file = SweepFile.objects.create(text=FILE, recipes={}, fingerprints={}, seed=0)
    sweep = Sweep.objects.create(owner=owner, name=name, file=file, state="finished", active=False, counts={})
    jobs, trials = list(large_home.ended_jobs(owner, count, began, source)), []
    for number, job in enumerate(jobs):
        job.created_at = job.started_at = job.run_started_at = began + timedelta(seconds=number / 2)
        job.sweep_id, job.size, job.ended_at = sweep.id, 1, job.started_at + timedelta(seconds=5)
    rows.insert(*jobs)
    for number, job in enumerate(jobs):
        context = ("small", "large")[number % 2]
        params = wish.point(context, number // 4, 0)
        loss = (math.log10(params["rate"]) + 2.5) ** 2 + params["dropout"] + 1 / params["layers"] + source.random() / 9
        value, state = (None, TrialState.DIVERGED) if params["rate"] > 0.6 else (loss, TrialState.SUCCEEDED)
        progress.tallies[context].move(None, state)
        trials.append(
            Trial(
                sweep_id=sweep.id,
                point=Point.of(context, params).key,
                context=context,
                params_json=json.dumps(params),
                repeat=number // 2 % 2,
                job_id=job.id,
                state=state,
                value=value,
                metrics_json=json.dumps({"loss": value or math.nan, "accuracy": 1 / (1 + loss)}),
            )
        )
    rows.insert(*trials)
    for trial in sorted(trials, key=lambda it: it.value or math.inf)[:CURVES]:
        shared = {"job_id": trial.job_id, "name": "loss", "rank": 0, "version": 0}
        values = (trial.value * STEPS / (step + 1) for step in range(STEPS))
        rows.insert(*(Metric(**shared, position=step, value=it, at=step) for step, it in enumerate(values)))
    counts = msgspec.to_builtins(progress)
    rows.write(sweep, method="random", metric="loss", counts=counts, created_at=began, ended_at=jobs[-1].ended_at)
    return sweep
