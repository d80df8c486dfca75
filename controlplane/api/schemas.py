"""What the API takes and gives."""

import math
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from django.db.models import QuerySet
from ninja import Schema
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from closeranks.messages.job import MASK, Drill, Program
from closeranks.messages.node import Machine
from controlplane import models
from controlplane.api.responses import Count, Filters, Id, Key, Limit, Paging, Sha256, Text
from controlplane.core import faults, quarantine, submission
from controlplane.core.placement import Request
from controlplane.core.terms import Action, Drain, FaultKind, JobState, NodeState, Policy
from controlplane.services import accounts, curves, jobs, views


class Strict(Schema):
    model_config = ConfigDict(extra="forbid")


def shown_as(example: dict[str, Any]) -> ConfigDict:
    """The body that the reference offers to send. Left to itself, it fills each optional field with nonsense."""
    return ConfigDict(json_schema_extra={"examples": [example]})


class JobIn(Strict):
    model_config = shown_as(
        {
            "program": {"apps": [{"kind": "executable", "target": "echo", "args": ["hello"]}]},
            "policy": {"placement": {"counts": [2]}},
        }
    )

    program: Program
    policy: Policy
    name: Text = ""
    key: Key = Field("", description="A second submit with the same key returns the first job.")


class CommandIn(Strict):
    model_config = shown_as({"command": "echo hello", "ranks": 2, "files": {}})

    command: str | list[str] = Field(description="As after `closeranks run`.", examples=["train.py --rate 0.1"])
    files: dict[str, Sha256] = Field({}, description="Uploads, by the names that the program finds them under.")
    ranks: int = Field(1, ge=1, le=submission.MOST_RANKS)
    name: Text = ""
    key: Key = ""
    env: dict[str, str] = {}
    needs: list[str] = Field([], description="Paths that a node must have.")
    python: str | None = None
    drills: list[Drill] = []
    map_by: str | None = None
    rank_by: str | None = None
    bind_to: str | None = None
    oversubscribe: bool = False
    retries: Id = Policy.retries
    devices_per_rank: Id | None = None
    priority: int = Policy.priority
    preemptible: bool = False

    def policy(self) -> Policy:
        placement = Request((self.ranks,), self.map_by, self.rank_by, self.bind_to, self.oversubscribe)
        return Policy(placement, **self.dict(include={"retries", "devices_per_rank", "priority", "preemptible"}))


class JobsQuery(Paging):
    state: list[JobState] = Field([], description="Repeat it for several.")
    owner: Text | None = None
    name: Text | None = Field(None, description="A part of the name, in any case.")
    sweep: Id | None = Field(None, description="That sweep's trials. Without it, trials are left out.")


class FaultsQuery(Paging):
    job: Id | None = None
    node: Text | None = None
    kind: FaultKind | None = None


class EventsQuery(Paging):
    after: Count = Field(0, description="An event's id.")
    limit: int = Field(1000, ge=1, le=1000)


class CheckpointsQuery(Paging):
    job: Id | None = None


class FaultOut(Schema):
    id: int
    job: int | None = Field(validation_alias="job_id")
    node: str | None
    device: str | None
    kind: FaultKind
    cause: str
    ranks: list[int]
    action: Action
    why: str
    story: str
    traceback: str
    began_at: datetime
    detect_s: float
    recover_s: float | None

    @staticmethod
    def resolve_node(fault: models.Fault) -> str | None:
        return fault.node.name if fault.node else None

    @staticmethod
    def resolve_device(fault: models.Fault) -> str | None:
        return fault.device or None

    @staticmethod
    def resolve_story(fault: models.Fault) -> str:
        return faults.story(views.fault_view(fault, {fault.node.id: fault.node.name} if fault.node else {}))


# A job may have thousands of these two. As plain models, made from plain values, they cost far less than a `Schema`.
class AttemptOut(BaseModel):
    number: int
    generation: int
    node: str = Field(validation_alias="node__name")
    phase: str
    pid: int | None
    warm: bool
    ending: str
    cause: str
    traceback: str
    ordered_at: datetime
    started_at: datetime | None
    level_at: datetime | None
    ended_at: datetime | None


class RankOut(BaseModel):
    rank: int = Field(validation_alias="number")
    node: str = Field(validation_alias="node__name")
    app: int
    app_rank: int
    local_rank: int
    node_rank: int
    threads: int
    cores: list[int]
    devices: list[str]
    attempts: list[AttemptOut]


def _columns(shape: type[BaseModel]) -> list[str]:
    return [str(field.validation_alias or name) for name, field in shape.model_fields.items() if name != "attempts"]


class JobOut(Schema):
    id: int
    name: str
    owner: str = Field(validation_alias="owner.username")
    sweep: int | None = Field(validation_alias="sweep_id", description="Of which it is a trial.")
    command: str
    state: JobState
    reason: str = Field(description="What it waits for or, once it is over, why it ended.")
    size: int
    generation: int
    version: int
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None

    @staticmethod
    def resolve_command(job: models.Job) -> str:
        return jobs.command_line(views.program_of(job))

    @staticmethod
    def resolve_state(job: models.Job) -> str:
        return JobState.QUEUED if job.resume_requested else job.state

    @staticmethod
    def resolve_reason(job: models.Job) -> str:
        return "Waiting to be resumed." if job.resume_requested else job.waiting_for or job.reason


class JobDetail(JobOut):
    program: Program
    policy: Policy
    cause: FaultOut | None = Field(description="The fault that a failed job ended with.")
    ranks: list[RankOut]
    faults: list[FaultOut]

    @staticmethod
    def resolve_program(job: models.Job) -> Program:
        masked = {part: dict.fromkeys(job.program.get(part, ()), MASK) for part in ("env", "inherited")}
        return msgspec.convert(job.program | masked, Program)

    @staticmethod
    def resolve_policy(job: models.Job) -> Policy:
        return views.policy_of(job)

    @staticmethod
    def resolve_ranks(job: models.Job) -> list[dict[str, Any]]:
        ranks = list(job.ranks.filter(number__lt=job.size).order_by("number").values("id", *_columns(RankOut)))
        attempts = defaultdict(list)
        for it in models.Attempt.objects.filter(rank__job=job).order_by("number").values("rank", *_columns(AttemptOut)):
            attempts[it["rank"]].append(it)
        return [rank | {"attempts": attempts[rank["id"]]} for rank in ranks]

    @staticmethod
    def resolve_faults(job: models.Job) -> QuerySet[models.Fault]:
        return job.faults.select_related("node").order_by("id")


class EventOut(Schema):
    id: int
    kind: str
    text: str
    at: datetime
    fault: FaultOut | None


class LineOut(Schema):
    at: float
    rank: int
    attempt: int
    stream: Literal["out", "err", "trace"]
    text: str


class LogQuery(Filters):
    cursor: str = ""
    rank: Id | None = None
    attempt: Id | None = None
    search: Text = Field("", description="A part of a line's text, whatever the case of its ASCII letters.")
    tail: bool = Field(False, description="The last lines before the cursor or the end, and not the first after it.")
    limit: Limit = 10_000


class LogPage(Schema):
    lines: list[LineOut]
    start: str = Field(description="The cursor before these lines.")
    cursor: str = Field(description="The cursor after them.")
    more: bool = Field(description="Whether the log goes on, in the direction in which it was read.")


class Progress(Schema):
    job: JobOut
    events: list[EventOut]
    log: LogPage


class MetricOut(Schema):
    name: str
    rank: int
    version: int
    position: int
    value: float | Literal["NaN", "Infinity", "-Infinity"]
    at: float

    @staticmethod
    def resolve_value(metric: models.Metric) -> float | str:
        value = metric.value
        return "NaN" if value is None else value if math.isfinite(value) else "Infinity" if value > 0 else "-Infinity"


class MetricsQuery(Paging):
    name: Text | None = None
    rank: Id | None = None
    limit: Limit = 1000


class CurvesQuery(Filters):
    names: list[Text] = Field([], alias="name", description="Repeat it for several. The default is the first so many.")
    ranks: list[Id] = Field([], alias="rank", description="Likewise.")
    since: FiniteFloat | None = Field(None, description="Seconds since 1970.")
    until: FiniteFloat | None = None
    most_names: int = Field(curves.MOST_NAMES, ge=1, le=100)
    most_ranks: int = Field(curves.MOST_RANKS, ge=1, le=32)
    windows: int = Field(curves.WINDOWS, ge=1, le=2000)


class UploadOut(Schema):
    sha256: str
    size: int


class FileOut(Schema):
    name: str
    size: int
    sha256: str


class CheckpointOut(Schema):
    id: int
    job: int = Field(validation_alias="job_id")
    generation: int
    version: int
    stored_at: datetime
    damaged: bool
    shards: list[FileOut]


class ConditionOut(Schema):
    unhealthy: bool
    card: str
    cause: str
    since: datetime


class NodeOut(Schema):
    name: str
    state: NodeState
    since: datetime
    joined_at: datetime
    local: bool = Field(description="Whether it is one of the home's own.")
    slots: int
    used: int
    drain: Drain
    quarantined_until: datetime | None
    conditions: list[ConditionOut]
    machine: Machine

    @staticmethod
    def resolve_local(node: models.Node) -> bool:
        return accounts.is_homes_own(node.join_token) and not node.machine.get("stand_in")

    @staticmethod
    def resolve_quarantined_until(node: models.Node) -> datetime | None:
        until = views.moment(quarantine.until(node.strikes))
        return until if until > datetime.now(UTC) else None

    @staticmethod
    def resolve_machine(node: models.Node) -> Machine:
        return views.machine_of(node)


class DrainIn(Strict):
    force: bool = Field(False, description="Move ranks at once, and not at their next checkpoint.")


class TroubleIn(Strict):
    cause: Text = Field(min_length=1)
    unhealthy: bool = Field(True, description="False for a node or device that is only degraded.")
    device: Text | None = Field(None, description="A card or a slice of one. Leave it out for the whole node.")


class PlacedOut(Schema):
    rank: int
    node: str
    app: int
    app_rank: int
    local_rank: int
    node_rank: int
    package: int | None
    cores: list[int]
