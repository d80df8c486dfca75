"""The sizes of the files that grow: those that are opened for appending, or are open at a checkpoint.

A line is `[VERSION, MOMENT, WHOLE, {NAME: SIZE}, [NAME], SEAMS]`, the list being of those that were emptied again in
mid-job. Unless WHOLE, it has only what has changed. SIZE is null for a file that is not measured until its next use.
A replacement cuts the files back to the version that it starts from. All lines up to that version stay, because a later
restart of the gang may go back further.

A program that has not called `load_checkpoint` may resume from a file of its own, and so not write again what was cut.
So nothing is: SEAMS has where each attempt began in each file, and the earlier parts go only once they are repeated.
It is null for any other program. A newcomer that replays its predecessor's calls is the exception, since the gang
restarts unless it has started over. Its files are cut, and the whole ones wait until it is level.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from closeranks.runtime.outputs.aside import OUTPUTS, UNCUT
from closeranks.runtime.outputs.journal import AT_CHECKPOINT, AT_FIRST_CALL, add_line, newest_first
from closeranks.runtime.outputs.open_files import descriptors_of
from closeranks.runtime.outputs.paths import move

FORMAT = 1  # it is stored with the outputs, for a resume
APPENDS = f"appends.v{FORMAT}.jsonl"
RECENT = 16  # closed files that are still measured at each step, since another process may be writing them

Sizes = dict[str, int | None]
Seams = dict[str, list[int]]


@dataclass
class Past:
    sizes: Sizes = field(default_factory=dict)
    at_first_call: Sizes | None = None  # what had changed by then, if the predecessor got that far
    rewritten: set[str] = field(default_factory=set)
    seams: Seams | None = field(default_factory=dict)
    length: int = 0  # of the lines that stay


def past(lines: Iterable[tuple[int, Any]], version: int) -> Past:
    """From the newest line to the oldest."""
    found, needed, checkpoint = Past(), [], [version, AT_CHECKPOINT]
    for end, (*moment, is_whole, sizes, rewritten, seams) in lines:
        needed.append((end, moment, is_whole, sizes, rewritten, seams))
        if is_whole and moment <= checkpoint:
            break
    for end, moment, is_whole, sizes, rewritten, seams in reversed(needed):
        if moment <= checkpoint:
            found.length = end
        else:  # a file that was first opened later keeps the size that it had then
            if found.at_first_call is None:
                found.at_first_call = sizes if moment == [version, AT_FIRST_CALL] else {}
            sizes = {name: size for name, size in sizes.items() if found.sizes.get(name) is None}
        found.sizes.update(sizes)
        found.rewritten.update(rewritten)
        if is_whole or seams is None or found.seams is None:
            found.seams = seams
        else:
            found.seams.update(seams)
    return found


class Appends:
    def __init__(self, rank_folder: Path) -> None:
        self._outputs, self._path, self._uncut = rank_folder / OUTPUTS, rank_folder / APPENDS, rank_folder / UNCUT
        self.moment = [0, AT_CHECKPOINT]
        self.sizes: Sizes = {}
        self.seams: Seams | None = {}
        self._rewritten: set[str] = set()
        self._measured: dict[str, float] = {}  # with the time of their last use
        self._most_measured = 2 * RECENT
        self._until_whole = 0  # lines

    def note(self, sizes: Sizes | None = None, rewritten: Collection[str] = (), seams: Seams | None = None) -> None:
        self.sizes.update(sizes := sizes or {})
        for name, size in sizes.items():
            if size is None:
                self._measured.pop(name, None)
            else:
                self._measured[name] = time.monotonic()
        self._rewritten.update(rewritten)
        self._until_whole -= 1 + len(sizes)
        if is_whole := self._until_whole <= 0:
            sizes, rewritten, seams = self.sizes.copy(), self._rewritten, self.seams
            self._until_whole = len(sizes)
        try:
            seams = None if self.seams is None else seams or {}
            add_line(self._path, [*self.moment, is_whole, sizes, sorted(rewritten), seams])
        except OSError:
            self._until_whole = 0

    def wake(self, name: str) -> None:
        """Call before the file changes."""
        if name in self._measured:
            self._measured[name] = time.monotonic()
        elif name in self.sizes:
            self.note({name: self.size_of(name)})

    def changes(self) -> Sizes:
        return {name: size for name in [*self._measured] if (size := self.size_of(name)) != self.sizes[name]}

    def note_checkpoint(self) -> None:
        changes = self.changes()
        if len(self._measured) > self._most_measured:
            by_use = sorted(self._measured, key=self._measured.__getitem__)
            idle = [self._outputs / name for name in by_use[:-RECENT] if name not in changes]
            closed = set(idle) - descriptors_of(idle).keys()
            changes |= dict.fromkeys(str(path.relative_to(self._outputs)) for path in closed)
            self._most_measured = len(self._measured) - len(closed) + RECENT
        if changes:
            self.note(changes)

    def size_of(self, name: str) -> int:
        try:
            return os.stat(f"{self._outputs}/{name}").st_size  # noqa: PTH116  # this runs for each file at each step
        except OSError:
            return 0

    def grows(self, name: str) -> bool:
        return name in self.sizes and name not in self._rewritten

    def forget_seams(self, name: str) -> None:
        if self.seams and self.seams.pop(name, None):
            self.note(seams={name: []})

    def cut_back(self, version: int, known: Mapping[str, int], replays: bool = False) -> dict[str, bytes]:
        """Returns what it has cut of the time before the version's first call. `known` are the journal's sizes."""
        self.moment = [version, AT_CHECKPOINT]
        if not self._path.exists():
            return {}
        found, cuts = past(newest_first(self._path), version), {}
        self.seams = None if version or found.seams is None else {name: it for name, it in found.seams.items() if it}
        sizes = {name: self.size_of(name) if size is None else size for name, size in found.sizes.items()}
        sizes |= {name: known[name] for name in sizes.keys() & known}
        for name, size in sizes.items():
            if self.size_of(name) <= size:
                continue
            if self.seams is not None and replays:
                self._cut_for_now(name, self.seams.get(name, [size])[-1])
            elif self.seams is not None:
                self.seams[name] = [*self.seams.get(name, [size]), self.size_of(name)]
            else:
                until = found.at_first_call
                with (self._outputs / name).open("r+b") as file:
                    file.seek(size)
                    cuts[name] = file.read(-1 if until is None else max(0, (until.get(name) or 0) - size))
                    file.truncate(size)
        os.truncate(self._path, found.length)
        self._until_whole = 0
        self.note({**sizes}, found.rewritten)
        return cuts

    def _cut_for_now(self, name: str, size: int) -> None:
        whole = self._uncut / name
        move(self._outputs / name, whole)
        if size:
            shutil.copy(whole, self._outputs / name)
            os.truncate(self._outputs / name, size)

    def settle_cuts(self) -> None:
        shutil.rmtree(self._uncut, ignore_errors=True)
