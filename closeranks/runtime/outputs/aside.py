"""Files that wait beside the output folder while a replacement repeats the lines that would empty or remove them."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
from pathlib import Path

from closeranks.runtime.outputs.open_files import descriptors_of, seek_to_end
from closeranks.runtime.outputs.paths import below, clear, is_folder, move

OUTPUTS, ASIDE, UNCUT = "outputs", "aside", "uncut"  # in the rank's folder


def return_set_aside(rank_folder: Path) -> None:
    """For what an attempt had set aside when it ended."""
    for folder in (rank_folder / ASIDE, rank_folder / UNCUT):
        for path in [path for path in folder.rglob("*") if not path.is_dir()]:
            os.renames(path, rank_folder / OUTPUTS / path.relative_to(folder))


class Aside:
    def __init__(self, rank_folder: Path) -> None:
        self._outputs, self._path = rank_folder / OUTPUTS, rank_folder / ASIDE
        self._part = self._path.with_suffix(".part")
        self.names: set[str] = set()
        self._inherited: set[str] = set()  # the files and folders that a replacement's setup finds
        self._strays: set[str] = set()  # the names that it gives them

    def take_stock(self) -> None:
        """Call before the setup changes anything."""
        self._inherited = self._inherited or set(below(self._outputs, "."))

    def put(self, name: str) -> None:
        if name not in self.names and os.path.lexists(self._outputs / name):
            move(self._outputs / name, self._path / name)
            self.names.add(name)

    def put_inherited(self, name: str) -> None:
        """A file, or a folder with all that is in it."""
        for each in self._inherited.intersection(below(self._outputs, name)):
            if is_folder(self._outputs / each):
                (self._path / each).mkdir(parents=True, exist_ok=True)
            else:
                self.put(each)
        if name in self._inherited and is_folder(self._outputs / name):
            clear(self._outputs / name)

    def stand_in(self, name: str, new_name: str | None) -> None:
        """For a setup that renames an old log, which the first attempt did not find."""
        if name in self._inherited and name not in self.names:
            path = self._outputs / name
            make = path.mkdir if is_folder(path) else path.touch
            self.put_inherited(name)
            make()
            self._strays |= {new_name} if new_name else set()

    def undo_setup(self) -> None:
        for name in self._strays - self._inherited:
            clear(self._outputs / name)
        for folder in filter(is_folder, self._path.rglob("*")):
            (self._outputs / folder.relative_to(self._path)).mkdir(parents=True, exist_ok=True)
        while self.names:
            self._bring_back(self.names.pop())
        self.forget()

    def forget(self) -> None:
        shutil.rmtree(self._path, ignore_errors=True)
        self.names.clear()

    def join(self, name: str) -> None:
        """Put it back in front of what has been written since, less what it began with the first time too."""
        if name in self.names:
            self.names.remove(name)
            with contextlib.suppress(OSError):
                written = (self._outputs / name).read_bytes()
                with (self._path / name).open("r+b") as file:
                    lines = written.splitlines(keepends=True)
                    header_size = sum(map(len, itertools.takewhile(lambda it: file.read(len(it)) == it, lines)))
                    file.seek(0, os.SEEK_END)
                    file.write(written[header_size:])
                self._bring_back(name)

    def copy_in(self, name: str, source: Path, left_out: range = range(0)) -> None:
        """Give a file those contents, even while the program has it open. Half a copy must never be found."""
        shutil.copyfile(source, self._part)
        if left_out:
            with source.open("rb") as whole, self._part.open("r+b") as part:
                whole.seek(left_out.stop)
                part.truncate(part.seek(left_out.start))
                shutil.copyfileobj(whole, part)
        os.renames(self._part, self._path / name)
        self.names.discard(name)
        self._bring_back(name)

    def _bring_back(self, name: str) -> None:
        path, aside = self._outputs / name, self._path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if descriptors_of([path], readers_too=True):
            with aside.open("rb") as source, path.open("r+b") as target:
                shutil.copyfileobj(source, target)
                target.truncate()
            seek_to_end(path)
            aside.unlink()
        else:
            aside.replace(path)
