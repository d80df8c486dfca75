from typing import Any

import msgspec
from django.conf import settings
from django.db import models
from django.db.models import Q
from django.utils import timezone

from controlplane.core.sweeps.progress import Progress, Recall, SweepState, TrialState
from controlplane.models.fields import choices, one_of
from controlplane.models.jobs import Job


class SweepFile(models.Model):
    """One submit. It never changes, and it may hold the values of `env`."""

    text = models.TextField()
    recipes = models.JSONField()  # by context
    fingerprints = models.JSONField()  # of the program that each context's results are from
    seed = models.BigIntegerField()  # the file's, or else the one drawn at the sweep's first submit


class Sweep(models.Model):
    """Whoever writes to a sweep or its trials holds this row's lock."""

    owner = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT)
    name = models.CharField(max_length=200)
    superseded = models.BooleanField(default=False)  # by a fresh start under its name
    file = models.ForeignKey(SweepFile, models.PROTECT, related_name="+")
    key = models.CharField(max_length=100, blank=True)  # of the last submit, which makes a repeat of that harmless
    method = models.CharField(max_length=10)
    metric = models.CharField(max_length=200, blank=True)
    maximize = models.BooleanField(default=False)
    state = models.CharField(max_length=10, choices=choices(SweepState), default=SweepState.RUNNING.value)
    reason = models.TextField(blank=True)  # why it is not running
    active = models.BooleanField(default=True, db_index=True)  # it is running, or some of its jobs have not ended
    counts = models.JSONField()
    created_at = models.DateTimeField(default=timezone.now)
    resumed_at = models.DateTimeField(default=timezone.now)
    ended_before = models.PositiveIntegerField(default=0)  # trials, at that time
    ended_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [
            one_of("sweep_state_is_known", "state", SweepState),
            models.UniqueConstraint(name="sweep_once", fields=["owner", "name"], condition=Q(superseded=False)),
        ]

    @property
    def progress(self) -> Progress:
        return msgspec.convert(self.counts, Progress)


class Trial(models.Model):
    sweep = models.ForeignKey(Sweep, models.CASCADE, related_name="trials", db_index=False)
    point = models.BinaryField()  # sorts by context and parameters
    context = models.CharField(max_length=100, blank=True)
    # JSON, as text, since PostgreSQL's own type would turn 1e20 into an integer and has no NaN
    params_json = models.TextField()
    repeat = models.PositiveIntegerField()
    planned = models.BooleanField(default=True)  # the present file asks for it
    job = models.OneToOneField(Job, models.SET_NULL, null=True, related_name="trial")  # the latest
    state = models.CharField(max_length=10, choices=choices(TrialState), default=TrialState.RUNNING.value)
    recall = models.CharField(max_length=10, choices=choices(Recall), blank=True)
    reason = models.TextField(blank=True)  # for a failure
    value = models.FloatField(null=True)  # the last of the sweep's metric, if that is a result and finite
    metrics_json = models.TextField(default="{}")  # the last value of each
    bands_json = models.TextField(default="[]")  # its values at hyperband's bands

    class Meta:
        indexes = [
            models.Index(name="trials_by_state", fields=["sweep", "state", "id"]),
            models.Index(name="trials_by_repeat", fields=["sweep", "repeat", "id"]),
        ]
        constraints = [
            one_of("trial_state_is_known", "state", TrialState),
            models.UniqueConstraint(name="trial_once", fields=["sweep", "point", "repeat"]),
        ]

    @property
    def params(self) -> dict[str, Any]:
        return msgspec.json.decode(self.params_json, type=dict[str, Any])
