"""Keeps a replay from doubling what a program appends to files in its output folder.

A file that is rewritten needs no help, since the replay rewrites it. For those that are opened for appending, a ledger
has lines of the form `[VERSION, {NAME: SIZE}]`, and a replacement cuts them back to the version that it starts from.
All lines up to that version stay, because a later restart of the gang may go back further.
"""

from __future__ import annotations

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any


class Appends:
    def __init__(self, folder: Path, ledger: Path) -> None:
        self._folder, self._ledger = folder, ledger
        self._sizes: dict[str, int] = {}
        self._version = 0
        self._watching = False

    def watch(self) -> None:
        if not self._watching:
            self._watching = True
            sys.addaudithook(self._on_event)

    def roll_back(self, version: int) -> None:
        self._version = version
        if not self._ledger.exists():
            return
        lines, sizes = self._ledger.read_bytes(), {}
        end = len(lines)
        while end:
            start = lines.rfind(b"\n", 0, end - 1) + 1
            with contextlib.suppress(ValueError):  # a line cut short by a death or a full disk
                noted, found = json.loads(lines[start:end])
                sizes.update(found)  # a file that was first opened later keeps the size that it had then
                if noted <= version:
                    break
            end = start
        for name, size in sizes.items():
            if self._size_of(name) > size:
                os.truncate(self._folder / name, size)
        os.truncate(self._ledger, end)
        self._note(sizes)

    def mark(self, version: int) -> None:
        """Call before the checkpoint that leads to `version`, since a death may follow it at once."""
        self._version = version
        if self._sizes and (sizes := {name: self._size_of(name) for name in list(self._sizes)}) != self._sizes:
            self._note(sizes)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_APPEND and not isinstance(arguments[0], int):
            path = Path(os.fsdecode(arguments[0])).absolute()
            if path.is_relative_to(self._folder) and (name := str(path.relative_to(self._folder))) not in self._sizes:
                self._note(self._sizes | {name: self._size_of(name)})

    def _note(self, sizes: dict[str, int]) -> None:
        self._sizes = sizes
        with contextlib.suppress(OSError), self._ledger.open("a") as ledger:
            ledger.write("\n" + json.dumps([self._version, sizes]))

    def _size_of(self, name: str) -> int:
        try:
            return (self._folder / name).stat().st_size
        except OSError:
            return 0
