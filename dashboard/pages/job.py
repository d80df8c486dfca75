"""One job."""

from functools import partial
from typing import cast

from django.contrib.auth.models import User
from django.db.models import Avg, Count, F, Max, Sum
from django.http import HttpRequest

from controlplane.api.responses import find
from controlplane.api.schemas import JobOut
from controlplane.core.terms import ACTIVE_STATES, JobState
from controlplane.models import Delivery, Event, Fault, Job
from controlplane.services import checkpoints, jobs, outputs
from dashboard.pages.lanes import lanes
from dashboard.pages.log import Log
from dashboard.pages.metrics import Metrics
from dashboard.pages.parts import Context, Fragment, Page

MAX_FAULTS = 30
MAX_EVENTS = 100
MAX_OUTPUTS = 100


def build(request: HttpRequest, id: int) -> Page:
    job = find(Job.objects.all(), f"job {id}", id=id)
    may_control = jobs.may_control(cast(User, request.user), job)
    last_event = partial(_last_event, job)  # whatever becomes of a fault is told in an event too
    parts = {
        "summary": Fragment("summary", partial(_summary, id, may_control)),
        "lanes": Fragment("lanes", partial(lanes, id, may_control)),
        "faults": Fragment("faults", partial(_faults, job), last_event),
        "events": Fragment("events", partial(_events, job), last_event),
        "files": Fragment("files", partial(_files, job), partial(_files_stamp, job)),
        "metrics": Metrics(id),
        "log": Log(job),
    }
    return Page("job", parts, {"job": job}, job=id, audience=may_control)


def _summary(id: int, may_control: bool) -> Context:
    job = Job.objects.select_related("owner").get(id=id)
    state = JobOut.resolve_state(job)
    faults = job.faults.aggregate(count=Count("id"), recovery=Avg(F("recovered_at") - F("began_at")))
    return {
        "job": job,
        "ticking": job.ended_at is None,
        "command": JobOut.resolve_command(job),
        "faults": faults["count"],
        "recovery_s": None if faults["recovery"] is None else faults["recovery"].total_seconds(),
        "may_cancel": may_control and state in ACTIVE_STATES,
        "may_resume": may_control and state in (JobState.CANCELLED, JobState.FAILED),
    }


def _last_event(job: Job) -> object:
    return Event.objects.filter(job=job).aggregate(Max("id"))


def _faults(job: Job) -> Context:
    faults = Fault.objects.filter(job=job)
    shown = list(faults.select_related("node").order_by("-id")[:MAX_FAULTS])
    return {"job": job, "faults": shown, "left_out": faults.count() - len(shown)}


def _events(job: Job) -> Context:
    shown = list(job.events.order_by("-id")[:MAX_EVENTS])
    return {"events": shown, "left_out": job.events.count() - len(shown)}


def _files_stamp(job: Job) -> object:
    return Delivery.objects.filter(job=job).aggregate(Max("id")), list(checkpoints.listed(job).values("id", "damaged"))


def _files(job: Job) -> Context:
    files = list(outputs.merged(job).items())
    return {
        "job": job,
        "outputs": files[:MAX_OUTPUTS],
        "left_out": len(files[MAX_OUTPUTS:]),
        "checkpoints": checkpoints.listed(job).annotate(size=Sum("shards__size")),
    }
