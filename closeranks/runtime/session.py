"""One process's part in a job, from `init` to its exit."""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Any

from closeranks.collectives.checkpoints import Capture, Checkpoints
from closeranks.collectives.gang import Gang, sign
from closeranks.errors import Error, Mismatch
from closeranks.messages import rank as notes
from closeranks.messages.ending import Ending
from closeranks.runtime import imports, supervision
from closeranks.runtime.outputs.folder import OutputFolder
from closeranks.runtime.points import Points
from closeranks.runtime.storing import Storer

# A value's position within its version, which has to fit in 63 bits.
LOGS_PER_CALL, LOGS_PER_ATTEMPT, LOGS_BEFORE_CALLS, LOGS_PER_GENERATION = 10**9, 10**11, 10**15, 10**16
MOST_ATTEMPTS, MOST_GENERATIONS = LOGS_BEFORE_CALLS // LOGS_PER_ATTEMPT - 1, 800
ASTRAY = (
    "the program did not reach the loop that its checkpoint was made in: the way there depends on something that is "
    "not kept, or on a count of its own. Count epochs with training.range"
)
_FINALIZE = sign("finalize() or exited")


class Session:
    """A world of one, as under plain `python`. Nothing is stored."""

    resuming = False  # it is running lines from before its checkpoint, which the others have left behind

    def __init__(self) -> None:
        self.gang = Gang(None, (), memoryview(bytearray(notes.PROGRESS_SIZE)).cast("q"))
        self.gang.join()
        self.checkpoints = Checkpoints(self.gang, None, 0)
        self.local_rank = self.attempt = 0
        self.node_name = socket.gethostname()

    def output_dir(self) -> Path:
        return Path.cwd()

    def load_checkpoint(self) -> tuple[int, Any, Any]:
        return self.checkpoints.load()

    def checkpoint(self, capture: Capture, lazy: bool) -> None:
        self.checkpoints.save(capture, lazy)

    def log(self, values: dict[str, float]) -> None:
        print(
            f"version {self.gang.version}:", *(f"{name}={value:g}" for name, value in values.items()), file=sys.stderr
        )

    def report(self, kind: str, content: object) -> None:
        """Tell the control plane of a rotation, by the way that metrics take."""

    def finalize(self) -> None:
        gang = self.gang
        if self.resuming:
            raise Mismatch(ASTRAY)
        if not gang.closed:
            with gang:
                gang.unproven = False  # this call brings no result, and is the same from any step
                gang.enter()
                gang.closed = "closeranks.finalize() has been called"
                gang.gather(_FINALIZE)

    def leave(self) -> None:
        """The program has ended cleanly."""


class RankSession(Session):
    """A rank of a job."""

    def __init__(self) -> None:
        self._line = line = supervision.Line()
        launch, mesh = line.launch, None
        if len(launch.roster) > 1:
            with imports.supplied(launch.libraries):
                from closeranks.transports.mesh import Mesh  # plain `python` needs neither Redis nor Linux

                mesh = Mesh(launch, self._notify)
        self.local_rank, self.attempt, self.node_name = launch.local_rank, launch.attempt, launch.node
        self._outputs = OutputFolder(Path(launch.folder), self._notify)
        writer = launch.rank, launch.attempt, len(launch.roster)
        self._points = Points(Path(launch.metrics_path), *writer, self._notify, self._on_trouble, self._on_unspooled)
        self._logged: dict[str, int] = {}  # how often, since the last call
        self._logged_after, self._first_position = (-1, 0), 0
        self._is_unversioned: bool | None = None  # settled at its first value
        self._forked = False
        os.register_at_fork(after_in_child=self._on_fork)
        self._storer = Storer(line)
        self._joined = False
        self.gang = Gang(mesh, launch.drills, line.progress)
        self.gang.on_level = self._on_level
        line.listen(self._on_note)
        self.gang.join()
        self.checkpoints = Checkpoints(self.gang, self._storer, launch.stored_version)
        self._joined = True
        self._replays = self.gang.member.known > 0
        self._outputs.begin(self.checkpoints.start_version, self._replays)
        self.gang.on_first_call = self._outputs.mark_first_call

    def _on_level(self) -> None:
        self._line.send(notes.Level())
        if self._joined:
            self._outputs.on_level()

    def _on_fork(self) -> None:
        self._forked, self.gang.issued = True, 0  # the thread of the calls in flight has not come along
        self.gang.break_off("only the rank's own process can log and make collective calls, not one forked from it")

    def output_dir(self) -> Path:
        if not self._outputs.watching:
            self._outputs.watch()
            self._line.send(notes.HasFiles())
        return self._outputs.path

    def load_checkpoint(self) -> tuple[int, Any, Any]:
        before = self.gang.version
        loaded = super().load_checkpoint()
        self._outputs.on_load()
        if self.gang.version != before:
            self._outputs.end_setup(self.gang.version)
            self._on_version()
        return loaded

    def checkpoint(self, capture: Capture, lazy: bool) -> None:
        if self.gang.member.record.setup_end < 0 and self._line.launch.stored_version > self.gang.version == 0:
            self._notify("The program checkpoints without having called load_checkpoint(), so it has started over.")
        if not self.gang.calls:
            self._outputs.mark_first_call(self.gang.version)
        self._outputs.mark(self.gang.version + 1, self.checkpoints.start_version, self._storer.latest_version)
        evicted = self.gang.progress[notes.EVICT]
        self.checkpoints.save(capture, lazy, insist=bool(evicted))
        self._on_version()
        if evicted or (self.gang.progress[notes.EVICT] and not lazy):
            supervision.die(Ending.EVICTED, f"left at version {self.gang.version}")

    def _notify(self, text: str) -> None:
        self._line.send(notes.Notice(text))

    def _on_trouble(self, cause: str) -> None:
        self._line.send(notes.DiskTrouble(cause))

    def _on_unspooled(self, line: str) -> None:
        if len(line) <= notes.TEXT_LIMIT:
            self._line.send(notes.Unspooled(line))

    def _on_version(self) -> None:
        self.gang.progress[notes.VERSION] = self.gang.version

    def log(self, values: dict[str, float]) -> None:
        gang = self.gang
        if self._forked:
            raise Error(gang.closed)
        # A replay logs under the same version and position, which is how the control plane knows a repeat. Counting
        # by name and from the last call keeps that true where it skips a `prepare`, or the lines after a checkpoint.
        calls = gang.issued or gang.calls
        if self._logged_after != (gang.version, calls):
            self._logged_after, self._logged = (gang.version, calls), {}
            self._first_position = self._position_after(calls)
        points, now, logged = [], time.time(), self._logged
        for name, value in values.items():
            logged[name] = count = logged.get(name, -1) + 1
            points.append((name, value, gang.version, self._first_position + count, now))
        self._points.add(points)

    def _position_after(self, calls: int) -> int:
        """A program that logs before `load_checkpoint` may go on from a file of its own, with its calls counted anew.

        Such a retry is no replay, so its values come after the earlier ones and do not take their places.
        """
        gang, launch = self.gang, self._line.launch
        if self._is_unversioned is None:
            self._is_unversioned = gang.member.record.setup_end < 0 and not self.checkpoints.start_version
        position = LOGS_BEFORE_CALLS + calls * LOGS_PER_CALL if calls else 0
        if self._is_unversioned and not gang.version:
            position += min(launch.generation, MOST_GENERATIONS) * LOGS_PER_GENERATION
            if launch.newcomer and not (calls or self._replays):
                position += min(self.attempt, MOST_ATTEMPTS) * LOGS_PER_ATTEMPT
        return position

    def report(self, kind: str, content: object) -> None:
        self._points.write_text(json.dumps({kind: [self.gang.rank, self.attempt, time.time(), content]}) + "\n")

    def leave(self) -> None:
        gang = self.gang
        self._points.flush()
        if not gang.in_step or gang.progress[notes.STOPPING]:
            return
        self._outputs.drop_repeats()
        self.finalize()
        copied = self.checkpoints.store_last()
        gang.progress[notes.VERSION] = max(copied, gang.version)
        if gang.rank == 0 and copied < gang.version:
            stored = f"the stored checkpoint is of version {copied}" if copied else "no checkpoint is stored"
            self._notify(f"Version {gang.version} was lazy and was never copied, so {stored}. End with lazy=False.")
        supervision.flush_output()
        self._line.send(notes.Finished())
        self.gang.linger()

    def _on_note(self, note: notes.Note) -> None:
        if isinstance(note, notes.Release):
            self.gang.release(note.departed)
        elif isinstance(note, notes.Roster):
            if self.gang.mesh is not None:
                self.gang.mesh.fence(note.roster)
        elif isinstance(note, notes.Save):
            threading.Thread(target=self._save, args=(note.with_state,), daemon=True).start()
        else:
            self._storer.answers.put(note)

    def _save(self, with_state: bool) -> None:
        if self._joined:
            self._line.send(notes.Saving(done=False))
            self.checkpoints.store_for_stop(with_state)
        self._line.send(notes.Saving(done=True))
