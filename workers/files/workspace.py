"""A job's files on a node.

Below `root`, the submitter's paths are mirrored: the code, the inputs and the working directory each stand where they
stood there. So relative paths between them keep working on a node that shares no disk. A trial always works there, so
that no two share a file.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from closeranks.built_ins.shards import is_shard_of
from closeranks.files import archives, submit_folder
from closeranks.files.places import sees
from closeranks.files.submit_folder import FOLDER, LINK, Source
from closeranks.messages.job import PARAMS_FILE_MACRO, AppKind, Program
from closeranks.messages.node import EARLIER_OUTPUTS
from closeranks.runtime.outputs.aside import OUTPUTS
from workers.facilities import Facilities
from workers.files import neighbours
from workers.files.mirror import Contents, Mirror
from workers.files.rank_folders import RankFolders
from workers.files.transfers import Transfers

OUR_PACKAGES = ("workers", "dashboard", "controlplane")
COPY_LIMIT = 64 << 20  # a larger input is a link to the cache's read-only file
SMALL_SIZE = 1 << 20  # of a file that is removed without a thread
EMPTY_JOB = b"job"  # the likeness of a spare folder
TIMELESS = 1 << 62  # for a file in the cache, whose name says what it holds and whose time when it was last used


class Workspace:
    def __init__(self, folder: Path, program: Program, node: Facilities, transfers: Transfers) -> None:
        self.folder, self._program, self._node, self._transfers = folder, program, node, transfers
        self.ranks = RankFolders(folder / "ranks", transfers, node.spare_folders)
        self._root = folder / "root"
        self.code = self._mirror(program.code_root)
        self._copies = Mirror(self._root)
        self._sees_directory = program.directory is not None and sees(program.directory)
        self.in_place = self._sees_directory and program.trial is None
        self.params_file = folder / "params.json"
        self._copy_of_directory = self._mirror(program.directory.path) if program.directory else self.code
        self.directory = (
            Path(program.directory.path) if program.directory and self.in_place else self._copy_of_directory
        )
        self._fetched: dict[str, str] = {}
        self._placed = folder / "placed.json"  # what the node itself put below the root, which is not an output
        if node.spare_folders.lend(EMPTY_JOB, folder) is None:
            (folder / "ranks").mkdir(parents=True, exist_ok=True)
        marker = folder / "segment"
        self.segment = marker.read_text() if marker.exists() else ""
        if not self.segment:
            self.segment = secrets.token_hex(8)
            with contextlib.suppress(OSError):  # a job must be able to close on a full disk too
                marker.write_text(self.segment)

    def _mirror(self, path: str) -> Path:
        return self._root / path.lstrip("/")

    async def prepare(self, resumed: bool, notify: Callable[[str], None]) -> None:
        program, inputs, unseen = self._program, {}, {}
        copy_limit = submit_folder.SIZE_LIMIT if program.trial else COPY_LIMIT
        for given in program.inputs:
            path = Path(given.place.path)
            # A program may replace a file beside it, its own checkpoint say, and must then find the new one.
            beside = self._sees_directory and program.directory and path.is_relative_to(program.directory.path)
            seen = sees(given.place) or (beside and os.access(path, os.R_OK))
            if given.sha256 is None or (seen and not self._wants_as_submitted(path)):
                inputs[str(path)] = Source(str(path), LINK)
            else:
                unseen[path] = given.sha256
        for path, cached in zip(unseen, await self._transfers.fetch_blobs(list(unseen.values())), strict=True):
            size = cached.stat().st_size
            inputs[str(path)] = Source(str(cached), (0o644, size, TIMELESS) if size <= copy_limit else LINK)
            absent_folders = itertools.takewhile(lambda folder: not folder.exists(), path.parents)
            self._fetched |= {str(it): str(self._mirror(str(it))) for it in (path, *absent_folders)}
        if not self._placed.exists():
            if program.trial:
                self._copies.contents = (
                    self._node.spare_folders.lend(self._likeness(), self._root) or self._copies.contents
                )
            wants_code = program.code and not self._copies.contents.has_code
            snapshot = (
                await self._transfers.fetch(program.code, f"blobs/{program.code}")
                if program.code and wants_code
                else None
            )
            for notice in await asyncio.to_thread(self._lay_out, snapshot, inputs):
                notify(notice)
            if resumed and not self.in_place:
                await self._transfers.download(self.directory, None)
            # Last, and whole or not at all: an attempt that finds it takes the folder to be ready.
            draft = self._placed.with_suffix(".part")
            # msgspec's own encoders refuse the name of a file that is not UTF-8.
            draft.write_text(json.dumps(msgspec.to_builtins(self._copies.contents)))
            draft.rename(self._placed)

    def note_new_start(self, occasion: str) -> None:
        """Older files may be those of a rank that has gone on elsewhere."""
        with contextlib.suppress(OSError):
            (self.folder / f"start-{occasion}").touch(exist_ok=False)

    def _wants_as_submitted(self, path: Path) -> bool:
        """An edit to a file of settings must not reach a sweep's later trials. A large input is copied where it is."""
        is_copied = self._program.trial is not None and str(path) not in self._arguments
        return is_copied and path.stat().st_size <= COPY_LIMIT

    @functools.cached_property
    def _arguments(self) -> set[str]:
        """An input that one of these names by its absolute path is read where it is."""
        return {argument.rpartition("=")[2] for app in self._program.apps for argument in app.args}

    def _likeness(self) -> bytes:
        """Equal for trials that can use each other's mirrors."""
        program = self._program
        targets = [app.target for app in program.apps]
        return msgspec.json.encode((program.code, program.code_root, program.directory, targets))

    def _lay_out(self, snapshot: Path | None, inputs: dict[str, Source]) -> list[str]:
        """Returns notices."""
        program, copies = self._program, self._copies
        self._root.mkdir(exist_ok=True)
        for folder in (self.code, self._copy_of_directory):
            copies.make_folder(str(folder).removeprefix(str(self._root)))
        if snapshot is not None:
            with snapshot.open("rb") as file:
                copies.note_code([*archives.extract(file, self.code), *self._mark_packages()])
        notices: list[str] = []
        if program.trial:
            self.params_file.write_bytes(msgspec.json.encode(program.trial.params))
            seen = [path for path, source in inputs.items() if source.path == path]
            survey = submit_folder.survey(self._read_by_trial(seen), program.needs, str(self._node.folder))
            fetched = {path: source for path, source in inputs.items() if source.path != path}
            inputs, notices = {source.path: source for source in survey.sources} | fetched, survey.notices
        elif program.torchrun and program.code and self.in_place:
            folders = {path for path, stamp in copies.contents.stamps.items() if stamp == FOLDER}
            inputs = neighbours.links(Path(program.code_root), self.directory, folders) | inputs
        copies.match(inputs)
        return notices

    def _read_by_trial(self, inputs: list[str]) -> list[str]:
        program, named = self._program, self._arguments
        paths = [path for path in inputs if path not in named]
        if program.directory is None or not self._sees_directory:
            return paths
        top = f"{program.directory.path.rstrip('/')}/"
        return [entry.path for entry in os.scandir(top)] + [path for path in paths if not path.startswith(top)]

    def _mark_packages(self) -> Iterator[Path]:
        """Without these files, Python would prefer our installed package of the same name to the user's folder."""
        scripts = [self.code / app.target for app in self._program.apps if app.kind is AppKind.SCRIPT]
        for root, name in itertools.product({self.code, *(script.parent for script in scripts)}, OUR_PACKAGES):
            marker = root / name / "__init__.py"
            if marker.parent.is_dir() and not marker.exists() and not (root / f"{name}.py").exists():
                marker.touch()
                yield marker

    def argument(self, text: str, kind: AppKind) -> str:
        """An argument as it must read on this node, where it names fetched inputs that it would not find."""
        if self._program.trial and PARAMS_FILE_MACRO in text:
            return text.replace(PARAMS_FILE_MACRO, str(self.params_file))
        whole = "=" not in text or os.path.normpath(self.directory / text) in self._fetched
        option, equals, value = ("", "", text) if whole else text.partition("=")
        if not (self.in_place or value.startswith("/")):
            return text
        path = os.path.normpath(self.directory / value)
        # The node may have a folder of that name with other shards in it. A script's folder may be where it writes.
        if kind is AppKind.BUILT_IN and any(is_shard_of(Path(path), Path(it)) for it in self._fetched):
            return option + equals + str(self._mirror(path))
        return option + equals + self._fetched.get(path, value)

    async def remove(self) -> None:
        with contextlib.suppress(OSError):
            for entry in os.scandir(self.folder):
                if entry.is_file() and entry.stat().st_size <= SMALL_SIZE:
                    Path(entry.path).unlink()
        await self._node.spare_folders.discard(self.folder, "ranks", EMPTY_JOB)

    async def deliver_new_files(self) -> None:
        """What the program wrote into the copies of its working directory and its code."""
        if not self._placed.exists():
            return
        if not self._copies.contents.stamps:  # an earlier supervisor has laid it out
            self._copies.contents = msgspec.convert(json.loads(self._placed.read_text()), Contents)
        untouched = self._copies.is_small_and_untouched()
        made, spoilt = ([], []) if untouched else await asyncio.to_thread(self._copies.differences)
        starts = self.folder.glob("start-*") if made else ()
        files, started_at = [], max((it.stat().st_ctime for it in starts), default=0)
        for path in filter(Path.is_file, map(self._mirror, made)):
            base = next(base for base in (self._copy_of_directory, self.code, self._root) if path.is_relative_to(base))
            folder = OUTPUTS if path.stat().st_ctime >= started_at else EARLIER_OUTPUTS
            files.append((f"{folder}/{path.relative_to(base)}", path))
        if files:
            await self._transfers.upload(files, None)
        if self._program.trial:
            self._placed.unlink()
            with contextlib.suppress(OSError):  # then the next trial makes its own
                if made or spoilt:
                    await asyncio.to_thread(self._copies.clear, made, spoilt)
                self._node.spare_folders.keep(self._likeness(), self._root, self._copies.contents)
