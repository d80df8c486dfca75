"""What the decisions ask for. A plan is a list of these."""

from dataclasses import dataclass

from closeranks.messages.node import Demand
from controlplane.core.terms import FaultView, Grounds, JobState, Seat


@dataclass(frozen=True)
class Blame:
    """Record a fault, and withdraw the attempts that its action names: its ranks', all, or none."""

    fault: FaultView


@dataclass(frozen=True)
class WriteOff:
    """Count attempts as ended, though their node has not said so."""

    ranks: tuple[int, ...]
    cause: str
    at: float


@dataclass(frozen=True)
class Ask:
    rank: int
    demand: Demand
    grounds: Grounds | None = None


@dataclass(frozen=True)
class Start:
    """A new attempt for one rank of a running gang."""

    rank: int
    seat: Seat
    remark: str = ""


@dataclass(frozen=True)
class Unseat:
    ranks: tuple[int, ...]


@dataclass(frozen=True)
class Launch:
    """A new generation."""

    seats: tuple[Seat, ...]
    threads: tuple[int, ...]
    stretched: bool
    python_needed: bool


@dataclass(frozen=True)
class Recovered:
    fault: int
    at: float


@dataclass(frozen=True)
class Release:
    departed: tuple[int, ...]


@dataclass(frozen=True)
class Conclude:
    outcome: JobState
    reason: str


@dataclass(frozen=True)
class Close:
    """Have the nodes deliver the job's files."""


@dataclass(frozen=True)
class End:
    pass


@dataclass(frozen=True)
class Resume:
    pass


@dataclass(frozen=True)
class Explain:
    """Say what the job waits for; nothing, if the reason is empty."""

    reason: str


@dataclass(frozen=True)
class Overtaken:
    times: int


Step = (
    Blame | WriteOff | Ask | Start | Unseat | Launch | Recovered | Release | Conclude | Close | End | Resume | Explain
) | Overtaken
