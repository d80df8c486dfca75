"""Who is waiting for whom."""

import enum
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from closeranks.messages.ending import Ending
from closeranks.messages.node import Phase


class Holdup(enum.StrEnum):
    LOST = "lost"
    STARTING = "starting"
    RESTORING = "restoring"
    STOPPED = "stopped"
    IDLE = "idle"
    BUSY = "busy"


class Signs(NamedTuple):
    """What is known of a rank's latest attempt. A node reports a sign once it has lasted a second or two."""

    rank: int
    phase: str
    ending: str
    waiting_since: float | None
    stopped_since: float | None
    idle_since: float | None


@dataclass(frozen=True)
class Waits:
    waiting: list[int]  # inside a collective call
    since: float | None  # when the first of them began to
    awaited: dict[Holdup, list[int]]


def who_waits(ranks: Iterable[Signs]) -> Waits:
    waiting, awaited = {}, defaultdict(list)
    for rank in sorted(ranks):
        if rank.waiting_since and not rank.ending and not rank.stopped_since:
            waiting[rank.rank] = rank.waiting_since
        elif rank.ending != Ending.CLEAN and (rank.ending or rank.phase != Phase.FINISHED):
            awaited[_holdup(rank)].append(rank.rank)
    ordered = {holdup: awaited[holdup] for holdup in Holdup if holdup in awaited}
    return Waits(list(waiting), min(waiting.values(), default=None), ordered if waiting else {})


def _holdup(rank: Signs) -> Holdup:
    if rank.ending:
        return Holdup.LOST
    if rank.stopped_since:
        return Holdup.STOPPED
    if rank.phase != Phase.LEVEL:
        return Holdup.RESTORING if rank.phase == Phase.RESTORING else Holdup.STARTING
    return Holdup.IDLE if rank.idle_since else Holdup.BUSY
