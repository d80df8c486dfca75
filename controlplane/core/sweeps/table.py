"""A sweep's trials as CSV, with a column for each parameter and metric."""

import csv
import io
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from controlplane.core.sweeps.spec import Spec

# What a spreadsheet would run as a formula, or turn into a number, a date or a time
_NOT_LEFT_AS_TEXT = re.compile(r" *([=+\-@\t\r]|\.?\d[\d.,:/-]*([eE][+-]?\d+|%)? *\Z)")


class Row(NamedTuple):
    context: str
    params_json: str
    repeat: int
    state: str
    metrics_json: str
    job_id: int | None
    reason: str


class Table:
    def __init__(self, spec: Spec, metrics: Iterable[str]) -> None:
        self._paths = sorted({path for it in spec.contexts.values() for path in it.space.parameters})
        own = [spec.goal.metric] if spec.goal else []
        self._metrics = own + sorted(set(metrics) - set(own))

    def header(self) -> bytes:
        taken = {"context", "repeat", "state", "job", "reason"}
        parameters = [f"parameters.{name}" if name in taken else name for name in map(".".join, self._paths)]
        metrics = [f"metrics.{name}" if name in taken or name in parameters else name for name in self._metrics]
        return _encoded([map(_cell, ["context", *parameters, "repeat", "state", *metrics, "job", "reason"])])

    def lines(self, rows: Iterable[Row]) -> bytes:
        return _encoded(map(self._cells, rows))

    def _cells(self, row: Row) -> list[Any]:
        params, metrics = json.loads(row.params_json), json.loads(row.metrics_json)
        return [
            _cell(row.context),
            *(_parameter(params, path) for path in self._paths),
            row.repeat,
            row.state,
            *map(metrics.get, self._metrics),
            row.job_id,
            _cell(row.reason.partition("\n")[0]),
        ]


def _parameter(tree: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        if not isinstance(tree, dict) or name not in tree:
            return None
        tree = tree[name]
    return _cell(tree)


def _cell(value: Any) -> Any:
    """A spreadsheet takes what follows an apostrophe as text."""
    if isinstance(value, str):
        return "'" + value if _NOT_LEFT_AS_TEXT.match(value) else value
    return value if type(value) in (int, float) else json.dumps(value, ensure_ascii=False)


def _encoded(lines: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(lines)
    return text.getvalue().encode()
