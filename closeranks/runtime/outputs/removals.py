"""What earlier attempts have removed. A replay does so again, though the journal may not have had it to bring back.

A line is `[VERSION, NAME]`.
"""

from __future__ import annotations

import functools
from pathlib import Path

from closeranks.runtime.outputs.journal import add_line, newest_first

FORMAT = 1  # it is stored with the outputs, for a move or a resume
REMOVALS = f"removals.v{FORMAT}.jsonl"


class Removals:
    def __init__(self, rank_folder: Path, start_version: int) -> None:
        self._path, self._start_version = rank_folder / REMOVALS, start_version
        self._inherited_bytes = self._path.stat().st_size if self._path.exists() else 0
        self._done: set[str] = set()

    @functools.cached_property
    def _ahead(self) -> set[str]:
        """Read only once a removal would fail, so that a long job recovers no slower."""
        lines = (line for end, line in newest_first(self._path) if end <= self._inherited_bytes + 1)
        return {name for version, name in lines if version >= self._start_version}

    def note(self, version: int, name: str) -> None:
        if self._inherited_bytes:
            self._done.add(name)
        add_line(self._path, [version, name])

    def is_awaited(self, name: str) -> bool:
        """Only until it is done, since a program may also learn something from a removal that fails."""
        return bool(self._inherited_bytes) and name not in self._done and name in self._ahead
