"""What ranks log with `cr.log`."""

import contextlib
import json
import math
from collections.abc import Iterator

from django.db import connection, transaction
from django.db.models.constants import OnConflict

from closeranks.messages.ending import Ending
from controlplane.models import Attempt, Job, Metric, Node
from controlplane.services import live

_COLUMNS = ("job_id", "name", "rank", "version", "position", "value", "at")


def take(job: Job, node: Node, lines: bytes) -> None:
    """Lines of the form `[RANK, ATTEMPT, VERSION, POSITION, TIME, {NAME: VALUE}]`. The first for each place stays."""
    attempts = Attempt.objects.filter(rank__job=job, node=node)
    # Once an attempt has been written off, nothing that it logs counts.
    valid_until = {
        (rank, number): ended_at.timestamp() if ending == Ending.NODE_LOST and ended_at else math.inf
        for rank, number, ending, ended_at in attempts.values_list("rank__number", "number", "ending", "ended_at")
    }
    # bulk_create spends ten times as long on making models as the database does on the rows.
    operations = connection.ops
    statement = (
        f"{operations.insert_statement(OnConflict.IGNORE)} {Metric._meta.db_table} "
        f"({', '.join(map(operations.quote_name, _COLUMNS))}) VALUES ({', '.join(['%s'] * len(_COLUMNS))}) "
        f"{operations.on_conflict_suffix_sql([], OnConflict.IGNORE, [], [])}"
    )
    rows = list(_rows(job.id, lines, valid_until))
    for start in range(0, len(rows), 2000):  # short transactions, since a recovery may be waiting to write
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.executemany(statement, rows[start : start + 2000])
    live.announce([job.id])


def _rows(
    job: int, lines: bytes, valid_until: dict[tuple[int, int], float]
) -> Iterator[tuple[int | str | float | None, ...]]:
    for line in lines.splitlines():
        with contextlib.suppress(ValueError, TypeError, AttributeError):  # a line that a full disk cut short
            rank, attempt, version, position, at, values = json.loads(line)
            if at <= valid_until.get((rank, attempt), -math.inf):
                for name, value in values.items():
                    text = name.replace("\0", "").encode(errors="replace").decode()[:200]
                    yield job, text, rank, int(version), int(position), None if math.isnan(value) else value, at
