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

from closeranks import supervisor
from closeranks.appends import Appends
from closeranks.checkpoints import Checkpoints
from closeranks.gang import Gang, sign
from closeranks.messages import rank as notes
from closeranks.messages.ending import Ending
from closeranks.storing import Storer

_FINALIZE = sign("finalize() or exited")


class Session:
    """A world of one, as under plain `python`. Nothing is stored."""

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

    def checkpoint(self, state: object, local: object, lazy: bool) -> None:
        self.checkpoints.save(state, local, lazy)

    def log(self, values: dict[str, float]) -> None:
        print(
            f"version {self.gang.version}:", *(f"{name}={value:g}" for name, value in values.items()), file=sys.stderr
        )

    def finalize(self) -> None:
        gang = self.gang
        if not gang.closed:
            gang.enter()
            gang.closed = "closeranks.finalize() has been called"
            gang.gather(_FINALIZE)

    def leave(self) -> None:
        """The program has ended cleanly."""


class RankSession(Session):
    """A rank of a job."""

    def __init__(self) -> None:
        self._line = line = supervisor.Line()
        launch, mesh = line.launch, None
        if len(launch.roster) > 1:
            sys.path.append(launch.libraries)
            from closeranks.transports.mesh import Mesh  # plain `python` needs neither Redis nor Linux

            sys.path.remove(launch.libraries)
            mesh = Mesh(launch, lambda text: line.send(notes.Notice(text)))
        self.local_rank, self.attempt, self.node_name = launch.local_rank, launch.attempt, launch.node
        self._pid = os.getpid()
        self._outputs = Path(launch.folder, "outputs")
        self._appends = Appends(self._outputs, Path(launch.folder, "appends.jsonl"))
        self._metrics = os.open(launch.metrics_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        self._logged = 0  # since the last checkpoint
        self._metrics_failed = False
        self._storer = Storer(line)
        self._joined = False
        self.gang = Gang(mesh, launch.drills, line.progress)
        self.gang.on_level = lambda: line.send(notes.Level())
        line.listen(self._on_note)
        self.gang.join()
        self.checkpoints = Checkpoints(self.gang, self._storer, launch.stored_version)
        self._joined = True
        self._appends.roll_back(self.checkpoints.start_version)

    def output_dir(self) -> Path:
        self._appends.watch()
        return self._outputs

    def load_checkpoint(self) -> tuple[int, Any, Any]:
        before = self.gang.version
        loaded = super().load_checkpoint()
        if self.gang.version != before:
            self._appends.roll_back(self.gang.version)  # once more, for what the setup has just appended again
            self._on_version()
        return loaded

    def checkpoint(self, state: object, local: object, lazy: bool) -> None:
        self._appends.mark(self.gang.version + 1)
        if local is not None:
            self.gang.progress[notes.LOCAL_STATE] = True
        evicted = self.gang.progress[notes.EVICT]
        self.checkpoints.save(state, local, lazy, insist=bool(evicted))
        self._on_version()
        if evicted or (self.gang.progress[notes.EVICT] and not lazy):
            supervisor.die(Ending.EVICTED, f"left at version {self.gang.version}")

    def _on_version(self) -> None:
        self._logged = 0
        self.gang.progress[notes.VERSION] = self.gang.version

    def log(self, values: dict[str, float]) -> None:
        # A replay logs under the same version and position, which is how the control plane knows a repeat.
        gang = self.gang
        line = f"[{gang.rank},{self.attempt},{gang.version},{self._logged},{time.time()!r},{json.dumps(values)}]\n"
        self._logged += 1
        try:
            os.write(self._metrics, line.encode())
        except OSError as error:
            if not self._metrics_failed:
                self._metrics_failed = True
                self._line.send(notes.DiskTrouble(f"metrics could not be written: {error.strerror}"))

    def leave(self) -> None:
        if os.getpid() != self._pid:
            return
        self.finalize()
        self.checkpoints.store_last()
        supervisor.flush_output()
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
