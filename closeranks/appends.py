"""Keeps a replay from doubling what a program appends to files in its output folder.

A file that is rewritten needs no help, since the replay rewrites it. For one that is opened for appending, a ledger
notes its size at each checkpoint, and a replacement cuts it back to the size at the version that it starts from.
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
        self._sizes: dict[Path, int] = {}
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
        sizes: dict[str, tuple[int, int]] = {}
        for line in self._ledger.read_text().splitlines():
            with contextlib.suppress(ValueError):  # a line cut short by a full disk
                noted, name, size = json.loads(line)
                if noted <= version or name not in sizes:
                    sizes[name] = min(noted, version), size
        with contextlib.suppress(OSError):
            fresh = self._ledger.with_suffix(".new")
            fresh.write_text("".join(json.dumps([noted, name, size]) + "\n" for name, (noted, size) in sizes.items()))
            fresh.replace(self._ledger)
        self._sizes = {self._folder / name: size for name, (_, size) in sizes.items()}
        for path, size in self._sizes.items():
            if _size_of(path) > size:
                os.truncate(path, size)

    def mark(self, version: int) -> None:
        """Call before the checkpoint that leads to `version`, since a death may follow it at once."""
        self._version = version
        for path, size in list(self._sizes.items()):
            if _size_of(path) != size:
                self._note(path)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_APPEND and not isinstance(arguments[0], int):
            path = Path(os.fsdecode(arguments[0])).absolute()
            if path not in self._sizes and path.is_relative_to(self._folder):
                self._note(path)

    def _note(self, path: Path) -> None:
        size = self._sizes[path] = _size_of(path)
        with contextlib.suppress(OSError), self._ledger.open("a") as ledger:
            print(json.dumps([self._version, str(path.relative_to(self._folder)), size]), file=ledger)


def _size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
