"""What each name in the output folder stood for before the program changed it, so that the change can be undone.

A line is `[VERSION, MOMENT, NAME, WAS, WENT, STAMP]`, for a name's first change in that moment. WAS is null where there
was nothing, "folder", or the name of a hard link to the file or to a copy. WENT is null, "" for a removal, or the
file's new name. STAMP is the file's size and time, unless `appends` measures it. Lines stay. A link stays only while it
is the first of its name after a checkpoint that the job can go back to.

What happens between a checkpoint and the next call may or may not be replayed, so it is not undone. There each renaming
or removal has a line, by which a replay that does it again can be given the file.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import shutil
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from closeranks.runtime.outputs.aside import OUTPUTS
from closeranks.runtime.outputs.paths import is_folder

FORMAT = 1  # it is stored with the outputs, for a move or a resume
JOURNAL, LINKS, STORED = f"changes.v{FORMAT}.jsonl", "links", "stored.json"  # in the rank's folder
AT_CHECKPOINT, AT_FIRST_CALL, LATER = range(3)
FOLDER, REMOVED = "folder", ""
STORED_KEPT = 2  # the newest may not have arrived
TRAVELLING_BYTES = 16 << 20
COPIED_BYTES = 4096  # a file this small may be a lock, which must stay the same file when it is emptied


class Link(NamedTuple):
    first: int  # the versions for which it has the file as it was
    last: int
    size: int  # that it alone holds on the disk
    tag: int

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def named(cls, name: str) -> Link:
        return cls(*map(int, name.split(".")))

    def serves(self, versions: Collection[int]) -> bool:
        return any(self.first <= version <= self.last for version in versions if version)


def add_line(path: Path, line: list[Any]) -> None:
    with path.open("a") as file:
        file.write("\n" + json.dumps(line))


def newest_first(path: Path) -> Iterator[tuple[int, Any]]:
    """Each line of JSON, with where it ends."""
    lines = path.read_bytes()
    end = len(lines)
    while end:
        start = lines.rfind(b"\n", 0, end - 1) + 1
        with contextlib.suppress(ValueError):  # a line cut short by a death or a full disk
            yield end, json.loads(lines[start:end])
        end = start


def travelling(rank_folder: Path) -> list[str]:
    """The journal, and the smallest of the old files. Large ones would be sent and stored at the end of every job."""
    sizes = {f"{LINKS}/{it.name}": it.lstat().st_size for it in (rank_folder / LINKS).glob("*") if not it.is_symlink()}
    names = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(map(sizes.__getitem__, names))
    return [JOURNAL, *(name for name, total in zip(names, totals, strict=True) if total <= TRAVELLING_BYTES)]


class Journal:
    def __init__(self, rank_folder: Path) -> None:
        self._outputs, self._links = rank_folder / OUTPUTS, rank_folder / LINKS
        self._lines, self._stored_file = rank_folder / JOURNAL, rank_folder / STORED
        # Until a program is known to go on from our checkpoints, nothing of it may be undone.
        self._unwritten: list[list[Any]] | None = None if self._lines.exists() else []
        self._changed_at: dict[str, list[int]] = {}
        self._made_now: set[str] = set()
        self._passing: dict[str, Link] = {}  # by their new names, files that were made and renamed in this moment
        self._recent: set[Link] = set()
        self._for_stored: set[Link] = set()
        self._stored: list[tuple[int, float]] = []  # versions, each with a time after its step
        self._held_bytes = 0

    def take_over(self, version: int) -> None:
        """From a predecessor, whose later changes have been undone."""
        if self._unwritten is None:
            with contextlib.suppress(OSError, ValueError):
                self._stored = [(it, at) for it, at in json.loads(self._stored_file.read_text()) if it <= version]
                self._stored_file.write_text(json.dumps(self._stored))  # the replay stores the later ones anew
            self._recent = {Link.named(path.name) for path in self._links.glob("*")}
            self._held_bytes = sum(link.size for link in self._recent)
            self._drop([link for link in self._recent if link.last > version or not version])

    @property
    def is_started(self) -> bool:
        return self._unwritten is None

    def start(self) -> None:
        lines, self._unwritten = self._unwritten, None
        with contextlib.suppress(OSError):
            for line in lines or ():
                self._write(line)

    def note(self, moment: list[int], name: str, went: str | None, grows: bool, is_open: bool) -> None:
        """Call before the change."""
        path, before = self._outputs / name, self._changed_at.get(name, [0, AT_CHECKPOINT])
        is_first, link = name not in self._changed_at or before != moment, None
        if went is not None and (passed := self._passing.pop(went or name, None)):
            self._drop([passed])
        is_made_now = not is_first and name in self._made_now
        if not (is_first or (moment[1] == AT_CHECKPOINT and went is not None and (went or not is_made_now))):
            return
        if not os.path.lexists(path):
            was = None
        elif is_folder(path):
            was = FOLDER
        elif self._unwritten is None:
            # It may have been written unseen, and is then of no use to a version from before that.
            since = [it + 1 for it, at in self._stored if not grows and path.lstat().st_mtime > at]
            first = max([before[0] + (before[1] != AT_CHECKPOINT), *since])
            link = self._keep(path, first, moment[0], went, is_open)
            was = str(link)
        else:
            return
        status = path.lstat() if link and not grows else None
        self._write([*moment, name, was, went, status and [status.st_size, status.st_mtime]])
        self._changed_at[name] = [*moment]
        if is_first:
            (self._made_now.add if was is None else self._made_now.discard)(name)
        elif link and went:
            self._passing[went] = link

    def _keep(self, path: Path, first: int, last: int, went: str | None, is_open: bool) -> Link:
        """What the program has done away with gets at most half of the room that is left."""
        link = Link(first, last, 0 if went else path.lstat().st_size, int.from_bytes(os.urandom(8), "big"))
        self._links.mkdir(parents=True, exist_ok=True)
        if link.size and self._held_bytes + link.size > shutil.disk_usage(self._links).free:
            self._drop([it for it in self._recent | self._for_stored if it.size])
        else:
            keep = shutil.copy2 if is_open or (went is None and link.size <= COPIED_BYTES) else os.link
            keep(path, self._links / str(link), follow_symlinks=False)
            self._recent.add(link)
            self._held_bytes += link.size
        return link

    def _drop(self, links: list[Link]) -> None:
        for link in links:
            if link in self._recent or link in self._for_stored:
                self._held_bytes -= link.size
            self._recent.discard(link)
            self._for_stored.discard(link)
            (self._links / str(link)).unlink(missing_ok=True)

    def _write(self, line: list[Any]) -> None:
        if self._unwritten is not None:
            self._unwritten.append(line)
        else:
            add_line(self._lines, line)

    def thin_out(self, copied: int, stored: int) -> None:
        """At a checkpoint. A replacement would start from `copied`, and a restart of the gang perhaps from `stored`."""
        self._passing, self._made_now = {}, set()
        if self._unwritten is not None:  # the program has not loaded our checkpoint, and may have one of its own
            self._unwritten, self._changed_at = [], {}
            return
        if stored > max(self._stored, default=(0, 0))[0]:
            self._stored = [*self._stored, (stored, time.time())][-STORED_KEPT:]
            self._recent, self._for_stored = self._recent | self._for_stored, set()
            oldest = self._stored[0][0]
            self._changed_at = {name: at for name, at in self._changed_at.copy().items() if at[0] >= oldest}
            with contextlib.suppress(OSError):
                self._stored_file.write_text(json.dumps(self._stored))
        if self._recent:
            self._for_stored |= (pinned := {link for link in [*self._recent] if link.serves(dict(self._stored))})
            self._recent -= pinned
            self._drop([link for link in [*self._recent] if not link.serves([copied])])
