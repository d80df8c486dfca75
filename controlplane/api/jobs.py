"""Routes for jobs and what they leave behind."""

from typing import Any

import msgspec
from django.db.models import QuerySet
from django.http import HttpResponse, StreamingHttpResponse
from ninja import Query, Router, Status

from closeranks import archives
from controlplane.api import schemas
from controlplane.api.auth import UserRequest
from controlplane.api.responses import (
    KEY_HEADER,
    Count,
    Id,
    Key,
    Sha256,
    download,
    find,
    find_job,
    given,
    link_next,
    paged,
)
from controlplane.models import Blob, Checkpoint, Event, Fault, Job, Metric
from controlplane.services import commands, curves, jobs, listing, logs, metrics, outputs, roles, storing, views
from controlplane.services.errors import Refusal

router = Router()
EVENTS_PER_ANSWER = 1000
BINARY_BODY = {
    "requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
}


def _events(job: Job, after: int) -> QuerySet[Event]:
    return job.events.filter(id__gt=after).select_related("fault__node").order_by("id")


def _log_page(found: logs.Page) -> dict[str, Any]:
    return found._asdict() | {"lines": [line._asdict() for line in found.lines]}


@router.get("/jobs", response=list[schemas.JobOut], tags=["jobs"])
def list_jobs(request: UserRequest, response: HttpResponse, query: Query[schemas.JobsQuery]) -> list[Job]:
    found = listing.jobs(query.state, query.owner, query.name, query.sweep)
    return paged(request, response, found.select_related("owner"), query)


@router.post("/jobs", response={201: schemas.JobOut}, tags=["jobs"])
def submit(request: UserRequest, job: schemas.JobIn, key: Key = KEY_HEADER) -> Status[Job]:
    return Status(201, jobs.submit(request.auth, job.name, key or job.key, job.program, job.policy))


@router.post("/jobs/command", response={201: schemas.JobOut}, tags=["jobs"])
def submit_command(request: UserRequest, job: schemas.CommandIn, key: Key = KEY_HEADER) -> Status[Job]:
    """The short way to submit: a command line, and the uploads that it needs."""
    settings = given(env=job.env, needs=job.needs, python=job.python, drills=job.drills)
    program = commands.program_for(request.auth, job.command, job.files, **settings)
    try:
        return Status(201, jobs.submit(request.auth, job.name, key or job.key, program, job.policy()))
    except Refusal as refusal:
        ours = {"apps": "command", "inputs": "files"}
        refusal.fields = {ours.get(field, field): text for field, text in refusal.fields.items()}
        raise


@router.get("/jobs/{id}", response=schemas.JobDetail, tags=["jobs"])
def show(request: UserRequest, id: Id) -> Job:
    return find_job(id)


@router.get("/jobs/{id}/summary", response=schemas.JobOut, tags=["jobs"])
def summary(request: UserRequest, id: Id) -> Job:
    """The job without its ranks and faults, for polling."""
    return find_job(id)


@router.post("/jobs/{id}/again", response={201: schemas.JobOut}, tags=["jobs"])
def run_again(request: UserRequest, id: Id, key: Key = KEY_HEADER) -> Status[Job]:
    """A new job of the caller's, with the same code, inputs and settings."""
    return Status(201, jobs.run_again(request.auth, find_job(id), key))


@router.post("/jobs/{id}/cancel", response={202: None}, tags=["jobs"])
def cancel(request: UserRequest, id: Id) -> Status[None]:
    jobs.cancel(request.auth, find_job(id))
    return Status(202, None)


@router.post("/jobs/{id}/resume", response={202: None}, tags=["jobs"])
def resume(request: UserRequest, id: Id) -> Status[None]:
    jobs.resume(request.auth, find_job(id))
    return Status(202, None)


@router.post("/jobs/{id}/ranks/{rank}/kill", response={202: None}, tags=["jobs"])
def kill(request: UserRequest, id: Id, rank: int) -> Status[None]:
    """Kill a rank's process as a drill, which costs the job no retry."""
    jobs.kill(request.auth, find_job(id), rank)
    return Status(202, None)


@router.get("/jobs/{id}/events", response=list[schemas.EventOut], tags=["jobs"])
def events(request: UserRequest, response: HttpResponse, id: Id, query: Query[schemas.EventsQuery]) -> list[Event]:
    """The oldest first."""
    return paged(request, response, _events(find_job(id), query.after), query, "id")


@router.get("/jobs/{id}/logs", response=schemas.LogPage, tags=["jobs"])
def read_logs(request: UserRequest, id: Id, query: Query[schemas.LogQuery]) -> HttpResponse:
    """To follow the log, ask again with the answer's `cursor`. A search may need that too, while `more` is true."""
    read = logs.tail if query.tail else logs.read
    return _unchecked(_log_page(read(find_job(id), query.cursor, query.rank, query.attempt, query.search, query.limit)))


@router.get("/jobs/{id}/logs.txt", tags=["files"])
def download_logs(
    request: UserRequest, id: Id, rank: Id | None = None, attempt: Id | None = None
) -> StreamingHttpResponse:
    """Lines of the form `TIME RANK ATTEMPT STREAM TEXT`."""
    return download(logs.text(find_job(id), rank, attempt), f"job-{id}.log")


@router.get("/jobs/{id}/progress", response=schemas.Progress, tags=["jobs"])
def progress(request: UserRequest, id: Id, after: Count = 0, cursor: str = "") -> HttpResponse:
    """The job, its events after `after` and its log after `cursor`. Once it has ended, go on until no more come."""
    job = find_job(id)  # first, so that an ended job comes with all that it left
    news = [schemas.EventOut.from_orm(it).dict() for it in _events(job, after)[:EVENTS_PER_ANSWER]]
    return _unchecked(
        {"job": schemas.JobOut.from_orm(job).dict(), "events": news, "log": _log_page(logs.read(job, cursor))}
    )


def _unchecked(content: object) -> HttpResponse:
    """Checking each log line against its schema would take ten times as long as reading it."""
    return HttpResponse(msgspec.json.encode(content), content_type="application/json")


@router.get("/jobs/{id}/metrics", response=list[schemas.MetricOut], tags=["jobs"])
def list_metrics(
    request: UserRequest, response: HttpResponse, id: Id, query: Query[schemas.MetricsQuery]
) -> list[Metric]:
    """Every point, by name, rank and version."""
    found = metrics.page(find_job(id), query.name, query.rank, query.cursor, query.limit)
    link_next(request, response, found.cursor)
    return found.rows


@router.get("/jobs/{id}/curves", response=curves.Charts, tags=["jobs"])
def thinned_curves(request: UserRequest, id: Id, query: Query[schemas.CurvesQuery]) -> HttpResponse:
    """Metrics thinned for drawing: of each window of time, the lowest value, the highest and a gap (null), if any."""
    return _unchecked(curves.thinned(find_job(id).id, **query.dict()))


@router.get("/jobs/{id}/outputs", response=list[schemas.FileOut], tags=["files"])
def list_outputs(request: UserRequest, id: Id) -> list[dict[str, object]]:
    return [{"name": name, "size": it.size, "sha256": it.sha256} for name, it in outputs.merged(find_job(id)).items()]


@router.get("/jobs/{id}/outputs.tar", tags=["files"])
def download_outputs(request: UserRequest, id: Id) -> StreamingHttpResponse:
    return download(outputs.as_tar(outputs.merged(find_job(id))), f"job-{id}-outputs.tar")


@router.get("/jobs/{id}/outputs/{path:name}", tags=["files"])
def download_output(request: UserRequest, id: Id, name: str) -> StreamingHttpResponse:
    file = outputs.merged(find_job(id)).get(name)
    if file is None:
        raise Refusal(404, f"job {id} has no output {name}")
    return download(outputs.content_of(file), name.rpartition("/")[2])


@router.get("/jobs/{id}/code.tar", tags=["files"])
def download_code(request: UserRequest, id: Id) -> StreamingHttpResponse:
    job = find_job(id)
    roles.require_control(request.auth, job)
    blob = find(Blob.objects.all(), f"code in job {id}", owner=job.owner, sha256=views.program_of(job).code or "")
    return download(storing.pieces_of(blob), f"job-{id}-code.tar")


def _store(request: UserRequest, sha256: str | None) -> Blob:
    if request.content_type == "multipart/form-data":  # its wrapping would become part of the file
        raise Refusal(415, "send the file itself as the body, as `curl -T FILE` does, and not a form")
    return storing.store_blob(request.auth, sha256, request)


@router.put("/blobs", response={201: schemas.UploadOut}, tags=["files"], openapi_extra=BINARY_BODY)
def upload(request: UserRequest) -> Status[Blob]:
    """The body is a file. A job names it by the SHA-256 in the answer."""
    return Status(201, _store(request, None))


@router.get("/blobs/{sha256}", response=schemas.FileOut, tags=["files"])
def find_blob(request: UserRequest, sha256: Sha256) -> dict[str, object]:
    blob = find(Blob.objects.all(), "such upload of yours", owner=request.auth, sha256=sha256)
    return {"name": sha256, "size": blob.size, "sha256": sha256}


@router.put("/blobs/{sha256}", response={204: None}, tags=["files"], openapi_extra=BINARY_BODY)
def upload_blob(request: UserRequest, sha256: Sha256) -> Status[None]:
    """The same, but it is refused unless it arrives with this checksum."""
    _store(request, sha256)
    return Status(204, None)


@router.get("/faults", response=list[schemas.FaultOut], tags=["faults"])
def list_faults(request: UserRequest, response: HttpResponse, query: Query[schemas.FaultsQuery]) -> list[Fault]:
    found = listing.faults(query.kind, query.node, None if query.job is None else find_job(query.job).id)
    return paged(request, response, found.select_related("node"), query)


@router.get("/checkpoints", response=list[schemas.CheckpointOut], tags=["files"])
def list_checkpoints(
    request: UserRequest, response: HttpResponse, query: Query[schemas.CheckpointsQuery]
) -> list[Checkpoint]:
    found = Checkpoint.objects.exclude(stored_at=None).prefetch_related("shards")
    return paged(request, response, found if query.job is None else found.filter(job=find_job(query.job)), query)


@router.get("/checkpoints/{id}.tar", tags=["files"])
def download_checkpoint(request: UserRequest, id: Id) -> StreamingHttpResponse:
    checkpoint = find(Checkpoint.objects.exclude(stored_at=None), f"checkpoint {id}", id=id)
    shards = list(checkpoint.shards.all())
    members = (archives.Member(shard.name, shard.size, False, storing.pieces_of(shard)) for shard in shards)
    return download(archives.stream(members), f"job-{checkpoint.job_id}-version-{checkpoint.version}.tar")
