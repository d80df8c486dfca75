"""Between the control plane and a node.

Both directions carry whole states and not changes: an assignment is all that a node should do for a job, and a report
is all that it is doing. So a message may be lost, repeated or late, and the next one puts things right.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from closeranks.messages.ending import Ending
from closeranks.messages.job import Place, Program

ORDER_TASK = "closeranks.order"
ORDERS_KEY, REPORTS_KEY = "orders", "reports"  # after the node's own prefix
HEARTBEAT_S, LOST_AFTER_S = 1.0, 5
LOAD_KEY, LOAD_EVERY_S = "load", 5  # a stream of the percentages `cpu` and `memory`
SETTINGS_VARIABLE = "CLOSERANKS_NODE_SETTINGS"

EARLIER_OUTPUTS = "earlier"  # in a delivery, the folder for files older than the ranks that ran there last


class Phase(str, enum.Enum):
    ORDERED = "ordered"
    STARTED = "started"
    RESTORING = "restoring"
    LEVEL = "level"
    FINISHED = "finished"
    ENDED = "ended"


class Demand(str, enum.Enum):
    """What the control plane wants of a running attempt."""

    RUN = "run"
    INSPECT = "inspect"  # run on, and report its stack
    EVICT_AT_CHECKPOINT = "evict_at_checkpoint"
    KILL_HUNG = "kill_hung"
    KILL_AS_DRILL = "kill_as_drill"


@dataclass(frozen=True)
class NodeSettings:
    """From the command line to the node's process, through the environment, which other users cannot read."""

    url: str
    token: str
    name: str
    folder: str
    slots: int | None = None
    stretches: bool = False
    share: tuple[int, int] = (0, 1)  # use the first number's part of the machine, cut into the second number of parts
    address: str | None = None
    device_file: str | None = None
    health_command: str | None = None
    cache_limit: int = 20 << 30
    quiet: bool = False
    stand_in: bool = False


@dataclass(frozen=True)
class Device:
    id: str
    card: str  # the physical card: `id` itself, unless this is a slice
    model: str
    variable: str  # through which a rank is shown its devices
    handle: str  # what stands for it in that variable


@dataclass(frozen=True)
class Machine:
    id: str
    packages: list[list[int]]  # the CPU ids of each
    memory: int
    hardware: str  # equal on nodes that compute the same bytes
    devices: list[Device] = field(default_factory=list)
    stand_in: bool = False  # one of the demo's, and no machine of its own


@dataclass(frozen=True)
class Trouble:
    unhealthy: bool  # or else only degraded
    cause: str
    device: str | None = None  # a card or a slice of one; None for the node as a whole
    lasting: bool = False  # stands until an admin releases the node, whatever later reports say


@dataclass(frozen=True)
class JoinRequest:
    identity: str  # a secret of the node's own, by which it is known again
    name: str
    boot: str
    slots: int
    stretches: bool  # takes more ranks than slots, for a job that is larger than the cluster
    machine: Machine


@dataclass(frozen=True)
class Welcome:
    name: str
    token: str
    redis_url: str
    key_prefix: str


@dataclass(frozen=True)
class StoredShard:
    id: int
    rank: int | None  # None for the global state
    sha256: str


@dataclass(frozen=True)
class StoredCheckpoint:
    version: int
    shards: list[StoredShard]


@dataclass(frozen=True)
class Meeting:
    """Where rank 0 of one generation may listen, for a program that brings its own collectives."""

    generation: int
    host: str
    port: int


@dataclass(frozen=True)
class AttemptOrder:
    id: int
    rank: int
    number: int
    app: int
    app_rank: int
    local_rank: int
    node_rank: int
    threads: int
    cores: list[int]
    device_variables: dict[str, str]
    newcomer: bool
    moved: bool  # its predecessor ran elsewhere
    after_loss: bool  # an earlier attempt of its rank was written off
    demand: Demand


@dataclass(frozen=True)
class Assignment:
    job: int
    revision: int
    program: Program
    generation: int
    roster: list[int]
    attempts: list[AttemptOrder]
    stopping: list[int]  # attempts to stop and report as ended. Any other is stopped and forgotten
    saving: bool  # store the newest checkpoint before stopping them
    seated: list[int]  # ranks whose files stay on this node
    checkpoint: StoredCheckpoint | None
    departed: list[int] | None  # set once no more replacements will come
    closing: bool  # deliver the job's files and forget it
    redis_user: str
    redis_password: str
    key_prefix: str
    secret: str
    retries: int = 0
    groups: int = 1  # the job's nodes
    group_rank: int = 0  # this node's place among them, in the order of their lowest ranks
    meeting: Meeting | None = None  # once rank 0's node has reported it


@dataclass(frozen=True)
class Order:
    boot: str  # of the supervisor that it is meant for
    assignments: list[Assignment]
    survey: list[Place] | None  # say from now on which of these you see
    settled: list[tuple[int, int]]  # jobs, with revisions, whose closing has been heard and need not be repeated


@dataclass(frozen=True)
class Spooled:
    """Whole lines of a job's log and metrics. Sending them again is harmless."""

    job: int
    segment: str
    offset: int  # of `log` in its segment
    log: bytes
    metrics: bytes


@dataclass
class AttemptReport:
    id: int
    phase: Phase = Phase.ORDERED
    pid: int | None = None
    warm: bool = False
    version: int = 0
    ending: Ending | None = None  # may come before the process is gone
    cause: str = ""
    traceback: str = ""  # or the stack that was asked for
    has_files: bool = False
    has_local_state: bool = False
    # Times by the node's clock
    started_at: float | None = None
    joined_at: float | None = None
    level_at: float | None = None
    ended_at: float | None = None
    # Signs of a hang, each set once it has lasted a few seconds
    stopped_since: float | None = None
    waiting_since: float | None = None
    silent_since: float | None = None
    idle_since: float | None = None


@dataclass
class JobReport:
    job: int
    revision: int
    attempts: list[AttemptReport]
    notices: list[str]
    disk_troubles: list[str]
    closed: bool
    in_place: bool = True  # its ranks work in the submit directory itself
    meeting: Meeting | None = None  # that this node keeps free for a job on several nodes


@dataclass
class NodeReport:
    boot: str
    leaving: bool
    jobs: list[JobReport]
    seen: list[tuple[Place, bool]]
    troubles: list[Trouble]
    busy_devices: list[str]
