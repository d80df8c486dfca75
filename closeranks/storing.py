"""Getting snapshots to the control plane and back, through files that the node's supervisor carries."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from closeranks.messages import rank as notes
from closeranks.protocol.terms import Snapshot
from closeranks.supervisor import Line
from closeranks.trees import unpack

# However large the model, storing it takes at most one part in this many of the time.
REST_FACTOR = 10


class Storer:
    def __init__(self, line: Line) -> None:
        self._line, self._launch = line, line.launch
        self.answers: queue.SimpleQueue[notes.Note] = queue.SimpleQueue()
        self._working = threading.Lock()
        self._due_at = time.monotonic() + self._launch.store_every_s
        self._sent: set[tuple[int, int | None]] = set()

    @property
    def busy(self) -> bool:
        return self._working.locked()

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due_at

    def fetch(self) -> tuple[Any, Any]:
        """The global and the local state that this generation starts from."""
        self._line.progress[notes.WAITING] = notes.ON_NODE
        self._line.send(notes.FetchCheckpoint())
        fetched = self.answers.get()
        self._line.progress[notes.WAITING] = 0
        assert isinstance(fetched, notes.CheckpointFetched)
        state, local = (
            path and unpack(np.memmap(path, mode="r").data, True) for path in (fetched.state_path, fetched.local_path)
        )
        return state, local

    def start(self, snapshot: Snapshot) -> None:
        if self._working.acquire(blocking=False):
            threading.Thread(target=self._store, args=(self._own_shards(snapshot),), daemon=True).start()

    def finish(self, snapshot: Snapshot) -> None:
        self._line.progress[notes.WAITING] = notes.AT_END
        self._working.acquire()
        self._store(self._own_shards(snapshot))

    def rescue(self, snapshots: Iterable[Snapshot], with_state: bool) -> None:
        """Store the copies of others' local states too, since their owners may be dead."""
        self._working.acquire()
        self._store([(it, owner) for it in snapshots for owner in (*[None] * with_state, *it.locals)])

    def _own_shards(self, snapshot: Snapshot) -> list[tuple[Snapshot, int | None]]:
        rank = self._launch.rank
        return [(snapshot, None)] * (rank == 0) + [(snapshot, rank)] * (rank in snapshot.owners)

    def _store(self, shards: list[tuple[Snapshot, int | None]]) -> None:
        began = time.monotonic()
        try:
            for snapshot, owner in shards:
                self._send(snapshot, owner)
        finally:
            now = time.monotonic()
            self._due_at = now + max(self._launch.store_every_s, (REST_FACTOR - 1) * (now - began))
            self._working.release()

    def _send(self, snapshot: Snapshot, owner: int | None) -> None:
        if (snapshot.version, owner) in self._sent:
            return
        path = Path(self._launch.folder, f"shard-{self._launch.attempt}.safetensors")
        try:
            path.write_bytes((snapshot.state if owner is None else snapshot.locals[owner]).view)
        except OSError as error:
            path.unlink(missing_ok=True)
            self._line.send(notes.DiskTrouble(f"a checkpoint could not be written: {error.strerror}"))
            return
        self._line.send(notes.ShardWritten(str(path), snapshot.version, owner, len(snapshot.owners)))
        taken = self.answers.get()
        if isinstance(taken, notes.ShardTaken) and taken.stored:
            self._sent = {sent for sent in self._sent if sent[0] >= snapshot.version - 1} | {(snapshot.version, owner)}
