"""Takes the output folder back to a version, by its journal.

A file that is new since then is only moved out of the way, in case the replay does not make it again. It then returns
once the replay has passed the step that made it. A new folder stays if anything that the journal has not seen is in it.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import shutil
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from closeranks.runtime.outputs.aside import OUTPUTS
from closeranks.runtime.outputs.journal import AT_CHECKPOINT, FOLDER, JOURNAL, LINKS, Link, newest_first
from closeranks.runtime.outputs.paths import below, is_folder, link_in, move, same_file

UNDONE, LEFTOVERS = "undone", "leftovers.json"  # in the rank's folder


class Gone(NamedTuple):
    link: str
    went: str


@dataclass
class Plan:
    firsts: dict[str, str | None] = field(default_factory=dict)  # what each changed name was
    stamps: dict[str, tuple[int, float]] = field(default_factory=dict)  # its size and time, unless it was growing
    gone: dict[str, Gone] = field(default_factory=dict)  # what the predecessor did away with before its first call
    made: set[str] = field(default_factory=set)  # and what it made
    length: int = 0  # of the journal that stays
    last_version: int = 0
    is_whole: bool = True


def plan(lines: Iterable[tuple[int, Any]], version: int, links: set[str]) -> Plan:
    found, new_names, stamps = Plan(), set(), {}
    for end, (*moment, name, was, went, stamp) in lines:
        found.last_version = max(found.last_version, moment[0])
        if not version or moment > [version, AT_CHECKPOINT]:
            found.firsts[name], stamps[name] = was, stamp
            new_names.add(went)
            continue
        found.length = found.length or end
        if moment < [version, AT_CHECKPOINT]:
            break
        (found.made.add if was is None else found.made.discard)(name)
        if was in links and went is not None:
            found.gone.setdefault(name, Gone(was, went))
    files = {name: Link.named(was) for name, was in found.firsts.items() if was and was != FOLDER}
    lacking = {name for name, link in files.items() if str(link) not in links or link.first > version}
    found.is_whole = not any(files[name].serves([version]) for name in lacking)
    if found.is_whole:
        found.firsts = {name: was for name, was in found.firsts.items() if name not in lacking}
    else:  # half a renaming would lose the file
        found.firsts = {name: None for name, was in found.firsts.items() if was is None and name not in new_names}
    found.stamps = {name: stamps[name] for name in found.firsts if stamps[name]}
    return found


def go_back(rank_folder: Path, version: int) -> Plan:
    """It can be done again, should this attempt die too."""
    journal, links, outputs = rank_folder / JOURNAL, rank_folder / LINKS, rank_folder / OUTPUTS
    if not journal.exists():
        return Plan()
    inodes = {path.name: path.lstat().st_ino for path in links.glob("*")}
    found, counts = plan(newest_first(journal), version, set(inodes)), Counter(inodes.values())
    leftovers = leftover_folders(rank_folder)
    for name in sorted((name for name, was in found.firsts.items() if was is None), reverse=True):
        if is_folder(outputs / name):
            try:
                (outputs / name).rmdir()
            except OSError:
                leftovers.add(name)
        elif os.path.lexists(outputs / name):
            move(outputs / name, rank_folder / UNDONE / str(found.last_version) / name)
    restored = {name: was for name, was in found.firsts.items() if was is not None}
    for name in restored:
        if not is_folder(outputs / name):
            (outputs / name).unlink(missing_ok=True)
    for name, was in sorted(restored.items()):
        if was == FOLDER:
            (outputs / name).mkdir(parents=True, exist_ok=True)
        elif is_folder(outputs / name):  # it holds what the journal has not seen
            continue
        elif (links / was).lstat().st_nlink == counts[inodes[was]]:
            link_in(links / was, outputs / name)
        else:  # it has another name too, perhaps outside, which must not be cut or grow with it
            (part := links.with_suffix(".part")).unlink(missing_ok=True)
            shutil.copy2(links / was, part, follow_symlinks=False)
            move(part, outputs / name)
        if name in found.stamps:
            _restamp(outputs / name, *found.stamps[name])
    for name, (link, went) in found.gone.items():  # a predecessor died with it on loan
        if same_file(links / link, outputs / name) and os.path.lexists(outputs / went):
            (outputs / name).unlink()
    outputs.mkdir(exist_ok=True)
    if leftovers:
        (rank_folder / LEFTOVERS).write_text(json.dumps(sorted(leftovers)))
    os.truncate(journal, found.length)
    return found


def _restamp(path: Path, size: int, time: float) -> None:
    """It may have grown under its next name, and a later time would mean that it was written unseen."""
    if path.lstat().st_size > size:
        os.truncate(path, size)
    os.utime(path, (time, time), follow_symlinks=False)


def leftover_folders(rank_folder: Path) -> set[str]:
    """Those that a replay may make again, though they are still there."""
    with contextlib.suppress(OSError, ValueError):
        return set(json.loads((rank_folder / LEFTOVERS).read_text()))
    return set()


class Undone:
    """The new files that are out of the way, in a folder for the last version that their attempt reached."""

    def __init__(self, rank_folder: Path) -> None:
        self._outputs, self._folders = rank_folder / OUTPUTS, list((rank_folder / UNDONE).glob("*"))

    def forgo(self, name: str) -> None:
        for folder in self._folders:
            with contextlib.suppress(OSError):
                (folder / name).unlink()

    def give_back(self, reached: float = math.inf) -> None:
        for folder in [it for it in self._folders if int(it.name) < reached]:
            for name in below(folder, "."):
                if not (is_folder(folder / name) or os.path.lexists(self._outputs / name)):
                    with contextlib.suppress(OSError):
                        move(folder / name, self._outputs / name)
            shutil.rmtree(folder, ignore_errors=True)
            self._folders.remove(folder)
