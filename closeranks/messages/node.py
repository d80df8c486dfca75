"""Between the control plane and a node.

Both directions carry whole states and not changes: an assignment is all that a node should do for a job, and a report
is all that it is doing. So a message may be lost, repeated or late, and the next one puts things right.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

ASSIGN_TASK = "closeranks.assign"
HEARTBEAT_S = 1.0


class Ending(str, enum.Enum):
    CLEAN = "clean"
    EXIT_CODE = "exit_code"
    SIGNAL = "signal"
    EXCEPTION = "exception"
    GAVE_UP = "gave_up"  # cr.fail, or an error that no retry can mend
    DRILL = "drill"
    CANNOT_START = "cannot_start"
    UNRECOVERABLE = "unrecoverable"
    DAMAGED_CHECKPOINT = "damaged_checkpoint"
    NODE_LOST = "node_lost"
    STOPPED = "stopped"  # on the control plane's order


class Phase(str, enum.Enum):
    ORDERED = "ordered"
    STARTED = "started"
    RESTORING = "restoring"
    LEVEL = "level"
    FINISHED = "finished"
    ENDED = "ended"


class ProgramKind(str, enum.Enum):
    BUILT_IN = "built_in"
    SCRIPT = "script"
    MODULE = "module"
    EXECUTABLE = "executable"


@dataclass(frozen=True)
class Place:
    """A folder, with enough to tell whether a node sees that very folder under its path."""

    path: str
    inode: int


@dataclass(frozen=True)
class Drill:
    rank: int
    version: int
    call: int
    attempt: int

    def __str__(self) -> str:
        return f"{self.rank},{self.version},{self.call},{self.attempt}"


@dataclass(frozen=True)
class Program:
    kind: ProgramKind
    target: str  # a built-in's or module's name, a script's path in the snapshot, or an executable
    args: list[str] = field(default_factory=list)
    code: str | None = None  # the snapshot's SHA-256
    python: str | None = None
    directory: Place | None = None
    transport: str = "auto"
    drills: list[Drill] = field(default_factory=list)
    store_every_s: float = 30.0
    record_budget: int = 512 << 20
    grace_s: float = 10.0


@dataclass(frozen=True)
class StoredShard:
    rank: int | None  # None for the global state
    sha256: str


@dataclass(frozen=True)
class StoredCheckpoint:
    id: int
    version: int
    shards: list[StoredShard]


@dataclass(frozen=True)
class AttemptOrder:
    id: int
    rank: int
    local_rank: int
    threads: int
    newcomer: bool
    kill: bool  # as a drill


@dataclass(frozen=True)
class Assignment:
    job: int
    boot: str  # of the supervisor that it is meant for
    revision: int
    program: Program
    generation: int
    roster: list[int]
    attempts: list[AttemptOrder]  # any other attempt of this job is to be stopped and, once ended, forgotten
    awaited: list[int]  # attempts whose ending the control plane has yet to hear of
    checkpoint: StoredCheckpoint | None
    departed: list[int] | None  # set once no more replacements will come
    closing: bool  # deliver the job's files and forget it
    redis_user: str
    redis_password: str
    key_prefix: str
    secret: str


@dataclass
class AttemptReport:
    id: int
    phase: Phase = Phase.ORDERED
    pid: int | None = None
    warm: bool = False
    version: int = 0
    started_at: float | None = None
    joined_at: float | None = None
    level_at: float | None = None
    ended_at: float | None = None
    ending: Ending | None = None
    cause: str = ""
    traceback: str = ""


@dataclass
class JobReport:
    job: int
    revision: int
    attempts: list[AttemptReport]
    notices: list[str]
    disk_troubles: list[str]
    closed: bool


@dataclass
class NodeReport:
    boot: str
    leaving: bool
    jobs: list[JobReport]


@dataclass(frozen=True)
class JoinRequest:
    identity: str  # a secret of the node's own, by which it is known again
    name: str
    boot: str
    slots: int
    cores: int
    stretches: bool  # takes more ranks than slots for a job that is larger than the cluster


@dataclass(frozen=True)
class Welcome:
    node: int
    name: str
    token: str
    redis_url: str
    key_prefix: str


def orders_key(node_prefix: str) -> str:
    return f"{node_prefix}orders"


def reports_key(node_prefix: str) -> str:
    return f"{node_prefix}reports"
