"""Pausing, resuming and cancelling. These store the wish; the reconciler deals with the jobs."""

from typing import Any

import msgspec
from django.contrib.auth.models import User
from django.db import transaction
from django.utils import timezone

from controlplane.core.sweeps.progress import ENDED, Progress, SweepState
from controlplane.models import Sweep
from controlplane.services import bus, live, roles
from controlplane.services.errors import Refusal
from controlplane.services.rows import write

PAUSED_ON_REQUEST = "Paused on request."
WAKE = -1  # in place of a job's id, has the reconciler look at the sweeps


def locked(id: int) -> Sweep:
    return Sweep.objects.select_for_update(no_key=True).get(id=id)


def announce(sweep: Sweep) -> None:
    transaction.on_commit(lambda: live.announce([sweep.id], live.Topic.SWEEP))


def change(sweep: Sweep, **fields: Any) -> None:
    write(sweep, active=True, **fields)
    announce(sweep)
    bus.wake(WAKE)


def set_running(sweep: Sweep, progress: Progress) -> None:
    since = {"resumed_at": timezone.now(), "ended_before": progress.count(*ENDED)}
    change(sweep, state=SweepState.RUNNING, reason="", ended_at=None, counts=msgspec.to_builtins(progress), **since)


@transaction.atomic
def pause(user: User, sweep: Sweep) -> None:
    """No more trials start. Those that are running go on to their end."""
    roles.require_control(user, sweep)
    sweep = locked(sweep.id)
    if sweep.state == SweepState.RUNNING:
        change(sweep, state=SweepState.PAUSED, reason=PAUSED_ON_REQUEST)
    elif sweep.state != SweepState.PAUSED:
        raise Refusal(409, f"sweep {sweep.id} is {sweep.state}, and only a running one can be paused")


@transaction.atomic
def resume(user: User, sweep: Sweep) -> None:
    roles.require_control(user, sweep)
    sweep = locked(sweep.id)
    if sweep.superseded:
        raise Refusal(409, f"sweep {sweep.id} was replaced by a fresh start under its name")
    if sweep.state == SweepState.FINISHED:
        raise Refusal(409, f"sweep {sweep.id} has finished. Submit its file again to add trials or retry failed ones")
    if sweep.state != SweepState.RUNNING:
        progress = sweep.progress
        if progress.probation and progress.probation.verdict(not progress.is_complete):
            progress.probation = None  # the user has been told, and wants the rest anyway
        set_running(sweep, progress)


@transaction.atomic
def cancel(user: User, sweep: Sweep, reason: str = "Cancelled on request.") -> None:
    """Does nothing to a sweep that has ended. Trials that it stops go on from their checkpoints if it is resumed."""
    roles.require_control(user, sweep)
    sweep = locked(sweep.id)
    if sweep.state in (SweepState.RUNNING, SweepState.PAUSED):
        change(sweep, state=SweepState.CANCELLED, reason=reason, ended_at=timezone.now())
