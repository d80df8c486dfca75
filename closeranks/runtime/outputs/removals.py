"""What earlier attempts have removed. A replay does so again, though the journal may not have had it to bring back.

A line is `[VERSION, NAME]`, with null for a removal that any replacement may repeat.
"""

from __future__ import annotations

import functools
import sys
from pathlib import Path

from closeranks.runtime.outputs.journal import add_line, newest_first

FORMAT = 1  # it is stored with the outputs, for a move or a resume
REMOVALS = f"removals.v{FORMAT}.jsonl"
INCOMPLETE = "incomplete"  # marks a rank's folder that lacks what was lost with a node


class Removals:
    def __init__(self, rank_folder: Path, start_version: int) -> None:
        self._path, self._start_version = rank_folder / REMOVALS, start_version
        self._inherited_bytes = self._path.stat().st_size if self._path.exists() else 0
        if not start_version:  # all is made again
            (rank_folder / INCOMPLETE).unlink(missing_ok=True)
        self._is_incomplete = (rank_folder / INCOMPLETE).exists()
        self._done: set[str] = set()

    @functools.cached_property
    def _ahead(self) -> set[str]:
        """Read only once a removal would fail, so that a long job recovers no slower."""
        lines = (line for end, line in newest_first(self._path) if end <= self._inherited_bytes + 1)
        return {name for version, name in lines if version is None or version >= self._start_version}

    def note(self, version: int | None, name: str) -> None:
        if self._inherited_bytes or self._is_incomplete:
            self._done.add(name)
        add_line(self._path, [version, name])

    def end_setup(self) -> None:
        self._done.clear()

    def is_excused(self, name: str) -> bool:
        """Only until it is done, since a program may also learn something from a removal that fails."""
        if name in self._done or not (self._is_incomplete or self._inherited_bytes) or _caller_does_not_mind():
            return False
        return self._is_incomplete or name in self._ahead


def _caller_does_not_mind() -> bool:
    """`Path.unlink` and `rmtree` have an option for that, which no audit event shows."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    option = {"unlink": "missing_ok", "rmtree": "ignore_errors"}.get(frame.f_code.co_name)
    return bool(option and frame.f_locals.get(option))
