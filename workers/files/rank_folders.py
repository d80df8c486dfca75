"""Each rank's own folder, which outlives its attempts and follows it from node to node."""

import asyncio
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from closeranks.runtime.outputs.appends import APPENDS
from closeranks.runtime.outputs.aside import OUTPUTS, return_set_aside
from closeranks.runtime.outputs.journal import travelling
from closeranks.runtime.outputs.removals import INCOMPLETE, REMOVALS
from closeranks.runtime.outputs.undoing import Undone
from workers.files.spare_folders import SpareFolders
from workers.files.transfers import Transfers

EMPTY_RANK = b"rank"  # the likeness of a spare folder
ARRIVING = "arriving"  # marks a folder that has only a part of what the control plane holds


def _files_below(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        yield from (path for name in sorted(names) if (path := Path(parent, name)).is_file())


class RankFolders:
    def __init__(self, folder: Path, transfers: Transfers, spare_folders: SpareFolders) -> None:
        self._folder, self._transfers, self._spare_folders = folder, transfers, spare_folders
        self._moving = asyncio.Lock()

    def of(self, rank: int) -> Path:
        return self._folder / str(rank)

    def held(self) -> list[int]:
        return [int(path.name) for path in self._folder.iterdir()]

    async def receive(self, rank: int, attempt: int, moved: bool) -> None:
        folder = self.of(rank)
        async with self._moving:
            if folder.exists():
                if not (moved or (folder / ARRIVING).exists()):
                    return
                shutil.rmtree(folder, ignore_errors=True)
            if self._spare_folders.lend(EMPTY_RANK, folder) is None:
                (folder / OUTPUTS).mkdir(parents=True)
        if attempt:
            (folder / ARRIVING).touch()
            await self._transfers.download(folder, rank)
            (folder / ARRIVING).unlink()

    async def deliver(self, rank: int, final: bool) -> None:
        folder = self.of(rank)
        async with self._moving:
            return_set_aside(folder)
            Undone(folder).give_back()
            files = [(str(path.relative_to(folder)), path) for path in _files_below(folder / OUTPUTS)]
            if files or not final:
                records = APPENDS, REMOVALS, INCOMPLETE, *travelling(folder)
                files += [(name, folder / name) for name in records if (folder / name).is_file()]
            # A successor on another node waits to hear, even that there is nothing.
            if (files or not final) and not (folder / ARRIVING).exists():
                await self._transfers.upload(files, rank)
            await self._spare_folders.discard(folder, OUTPUTS, EMPTY_RANK)
