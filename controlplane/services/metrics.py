"""What ranks log with `cr.log`."""

import contextlib
import json
import math
import re
from collections.abc import Iterator

from closeranks.messages.ending import Ending
from controlplane.models import Attempt, Job, Metric, Node
from controlplane.services import live, rotation, rows

_COLUMNS = ("job_id", "name", "rank", "version", "position", "value", "at")
_METRIC, _REPORT = re.compile(rb"^\[.*", re.MULTILINE), re.compile(rb"^\{.*", re.MULTILINE)  # they share a spool


def take(job: Job, node: Node, lines: bytes) -> None:
    """Lines of the form `[RANK, ATTEMPT, VERSION, POSITION, TIME, {NAME: VALUE}]`. The first for each place stays."""
    attempts = Attempt.objects.filter(rank__job=job, node=node)
    # Once an attempt has been written off, nothing that it logs counts.
    valid_until = {
        (rank, number): ended_at.timestamp() if ending == Ending.NODE_LOST and ended_at else math.inf
        for rank, number, ending, ended_at in attempts.values_list("rank__number", "number", "ending", "ended_at")
    }
    rows.insert_new(Metric, _COLUMNS, list(_rows(job.id, lines, valid_until)))
    rotation.take(job, _REPORT.findall(lines), valid_until)
    live.announce([job.id])


def _rows(
    job: int, lines: bytes, valid_until: dict[tuple[int, int], float]
) -> Iterator[tuple[int | str | float | None, ...]]:
    for line in _METRIC.findall(lines):
        with contextlib.suppress(ValueError, TypeError, AttributeError):  # a line that a full disk cut short
            rank, attempt, version, position, at, values = json.loads(line)
            if at <= valid_until.get((rank, attempt), -math.inf):
                for name, value in values.items():
                    text = name.replace("\0", "").encode(errors="replace").decode()[:200]
                    yield job, text, rank, int(version), int(position), None if math.isnan(value) else value, at
