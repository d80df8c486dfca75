"""A job's part on one node: brings the attempts in line with the newest assignment, and carries their files."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from closeranks.client import Refused
from closeranks.errors import Error
from closeranks.messages import rank as notes
from closeranks.messages.ending import Ending
from closeranks.messages.job import AppKind
from closeranks.messages.node import Assignment, AttemptOrder, AttemptReport, JobReport, Phase
from closeranks.runtime.outputs.aside import OUTPUTS
from closeranks.runtime.points import Points
from workers.facilities import Facilities
from workers.files.cache import Damaged
from workers.files.transfers import Transfers
from workers.files.workspace import Workspace
from workers.jobs.attempt import Attempt
from workers.jobs.endings import from_failed_start
from workers.jobs.meetings import MeetingPlace
from workers.spools.courier import Sender
from workers.spools.log import Log
from workers.spools.series import Series
from workers.spools.spool import Spool, Unspooled
from workers.starting import spawning
from workers.uplink import persist
from workers.warm.request import Started

REMARKS_LIMIT = 50
REPLACED = 409


def _fetches_series(assignment: Assignment, order: AttemptOrder) -> bool:
    """What an attempt reported after it had been written off is not stored, so a retry must not skip that.

    Any other retry starts without the request, unless it is a trial's, whose values count as its iterations.
    """
    return order.after_loss or (order.number > 0 and assignment.program.trial is not None)


class Job:
    def __init__(self, assignment: Assignment, node: Facilities, folder: Path) -> None:
        self.assignment, self._node = assignment, node
        self.attempts: dict[int, Attempt] = {}
        self.closed = False
        self.sequel: Assignment | None = None  # of a job that was resumed while it closed here
        self._notices: list[str] = []
        self._disk_troubles: list[str] = []
        self._transfers = Transfers(assignment.job, node, self._on_disk_trouble)
        self._workspace = space = Workspace(folder, assignment.program, node, self._transfers)
        self._logs, self._metrics = Spool(folder / "log"), Spool(folder / "metrics")
        self._log = Log(self._logs, assignment.program.env.values(), self._on_disk_trouble)
        self._meeting_place = MeetingPlace(node)
        self._prepared: asyncio.Task[None] | None = None
        self._tidying = asyncio.Lock()
        self._unspooled = Unspooled()
        spools = self._logs, self._metrics, self._unspooled
        self._sender = Sender(assignment.job, space.segment, *spools, self._on_disk_trouble)
        node.courier.senders.append(self._sender)
        self._patient = assignment.program.trial is not None  # nobody waits for one trial's last moments

    def report(self) -> JobReport:
        assignment = self.assignment
        reports = {id: AttemptReport(id, Phase.ENDED, ending=Ending.STOPPED) for id in assignment.stopping}
        for id, attempt in self.attempts.items():
            attempt.note_progress()
            reports[id] = attempt.report
        return JobReport(
            assignment.job,
            assignment.revision,
            [*reports.values()],
            self._notices,
            self._disk_troubles,
            self.closed,
            self._workspace.in_place,
            self._meeting_place.offered,
        )

    def follow(self, assignment: Assignment) -> None:
        # Closing cannot be called off, and takes the job's folder with it.
        self.sequel = assignment if self.assignment.closing and not assignment.closing else None
        if self.sequel:
            return
        self.assignment, node = assignment, self._node
        self._meeting_place.follow(assignment)
        wanted = {order.id: order for order in assignment.attempts}
        unwanted = [attempt for id, attempt in self.attempts.items() if id not in wanted]
        self._stop(unwanted, Ending.STOPPED, "", assignment.saving)
        for attempt in unwanted:
            if attempt.ended.is_set() and attempt.order.id not in assignment.stopping:
                del self.attempts[attempt.order.id]
        for order in assignment.attempts:
            if order.id not in self.attempts:
                trial, writer = assignment.program.trial, (order.rank, order.number, len(assignment.roster))
                points = Points(
                    self._metrics.path, *writer, self._on_notice, self._on_disk_trouble, self._unspooled.add
                )
                series = Series(points, trial.metric if trial else None, _fetches_series(assignment, order))
                self.attempts[order.id] = Attempt(order, node, self._log, series, assignment.program.grace_s)
                node.begin(self.attempts[order.id].run(partial(self._spawn, assignment)))
            node.begin(self.attempts[order.id].obey(order.demand))
            self._brief(self.attempts[order.id])
        node.begin(self._tidy())

    def sample(self) -> None:
        for attempt in self.attempts.values():
            attempt.sample()
            with contextlib.suppress(OSError):
                outputs = self._workspace.ranks.of(attempt.order.rank) / OUTPUTS
                attempt.report.has_files = attempt.report.has_files or any(outputs.iterdir())

    async def leave(self) -> None:
        """The node is stopping. The rest of the job's folder stays, for when it is back."""
        self._stop([*self.attempts.values()], Ending.NODE_STOPPED, f"{self._node.name} was stopped", True)
        await self._all_ended()
        await self._node.courier.flush(self._sender, patient=False)
        async with self._tidying:
            with self._delivering(f"the outputs in {self._workspace.folder}"):
                for rank in () if self.closed else self._workspace.ranks.held():  # they may go on elsewhere
                    await self._workspace.ranks.deliver(rank, final=False)

    def _stop(self, attempts: list[Attempt], ending: Ending, cause: str, saving: bool) -> None:
        # One rank on each node stores the global state, since any other node may be the one that failed.
        able = [attempt for attempt in attempts if attempt.can_save]
        for attempt in attempts:
            save = notes.Save(with_state=attempt is able[0]) if saving and attempt in able else None
            self._node.begin(attempt.stop(ending, cause, save))

    async def _all_ended(self) -> None:
        for attempt in list(self.attempts.values()):
            await attempt.ended.wait()

    async def _spawn(
        self, assignment: Assignment, attempt: Attempt, fds: list[int]
    ) -> tuple[Started, asyncio.Future[int], bool]:
        order, built_in = attempt.order, [app.kind is AppKind.BUILT_IN for app in assignment.program.apps]
        if not all(built_in):
            self._meeting_place.offer(assignment, order)
        # A node that was taken for lost may still have this rank's stale attempt.
        for other in list(self.attempts.values()):
            if other.order.rank == order.rank and other.order.number < order.number:
                await other.ended.wait()
        if self._prepared is None or (self._prepared.done() and self._prepared.exception()):
            self._prepared = asyncio.create_task(self._workspace.prepare(assignment.generation > 0, self._on_notice))
        await asyncio.shield(self._prepared)
        if assignment.generation:
            self._workspace.note_new_start(f"generation-{assignment.generation}")
        if order.moved and all(it.report.phase in (Phase.ORDERED, Phase.ENDED) for it in self.attempts.values()):
            self._workspace.note_new_start(f"attempt-{order.id}")
        await self._workspace.ranks.receive(order.rank, order.number, order.moved)
        if _fetches_series(assignment, order):
            await self._node.courier.flush(self._sender, patient=False)
            await self._transfers.fetch_series(order.rank, self._metrics.path)
        meeting = None if built_in[order.app] else await self._meeting_place.find(assignment)
        return await spawning.spawn(
            self._node, self._workspace, assignment, order, meeting, attempt.ticket, fds, self._on_notice
        )

    # What ranks say

    def connect(self, attempt: Attempt, sock: socket.socket) -> bool:
        launch = spawning.launch(self._node, self._workspace, self.assignment, attempt.order, self._metrics.path)
        if attempt.stopping or not attempt.connect(sock, launch):
            return False
        self._brief(attempt)
        return True

    def _brief(self, attempt: Attempt) -> None:
        attempt.tell(notes.Roster(self.assignment.roster))
        if self.assignment.departed is not None:
            attempt.tell(notes.Release(self.assignment.departed))

    def on_note(self, attempt: Attempt, note: notes.Note) -> None:
        if isinstance(note, notes.Notice):
            self._on_notice(note.text)
        elif isinstance(note, notes.DiskTrouble):
            self._on_disk_trouble(note.cause)
        elif isinstance(note, notes.Unspooled):
            self._unspooled.add(note.line)
        elif isinstance(note, notes.ShardWritten):
            self._node.begin(self._upload_shard(attempt, note))
        elif isinstance(note, notes.FetchCheckpoint):
            self._node.begin(self._fetch_checkpoint(attempt))
        else:
            attempt.on_note(note)

    def _on_notice(self, text: str) -> None:
        self._remark(self._notices, text)

    def _on_disk_trouble(self, cause: str) -> None:
        self._remark(self._disk_troubles, cause)

    def _remark(self, remarks: list[str], text: str) -> None:
        if text not in remarks and len(remarks) < REMARKS_LIMIT:
            remarks.append(text)
            self._node.changed()

    @contextlib.contextmanager
    def _delivering(self, what: str) -> Iterator[None]:
        try:
            yield
        except (Error, OSError) as error:
            self._on_disk_trouble(f"{what} could not be stored: {error}")

    # Checkpoints

    async def _upload_shard(self, attempt: Attempt, note: notes.ShardWritten) -> None:
        path, stored = Path(note.path), False
        with self._delivering("a checkpoint"):
            try:
                await persist(lambda: self._transfers.upload_shard(path, attempt.order.id, note))
                stored = True
            except Refused as refusal:
                if refusal.status != REPLACED:  # which is the fence at work, and no trouble of any disk
                    raise
        path.unlink(missing_ok=True)
        attempt.tell(notes.ShardTaken(stored))

    async def _fetch_checkpoint(self, attempt: Attempt) -> None:
        checkpoint = self.assignment.checkpoint
        if checkpoint is None:
            return
        paths = {}
        try:
            for shard in checkpoint.shards:
                if shard.rank in (None, attempt.order.rank):
                    paths[shard.rank] = str(await self._transfers.fetch(shard.sha256, f"shards/{shard.id}"))
        except (Error, OSError) as error:
            ending = Ending.DAMAGED_CHECKPOINT if isinstance(error, Damaged) else from_failed_start(error)
            attempt.end_as(ending, f"cannot load the checkpoint of version {checkpoint.version}: {error}")
            self._node.changed()
        else:
            attempt.tell(notes.CheckpointFetched(paths[None], paths.get(attempt.order.rank)))

    # Logs, metrics and outputs

    async def _tidy(self) -> None:
        """Deliver the files of ranks that have left this node and, once the job is over, all the rest."""
        async with self._tidying:
            if self.closed:
                return
            closing, whole = self.assignment.closing, False
            with self._delivering(f"the outputs in {self._workspace.folder}"):
                for rank in self._workspace.ranks.held():
                    for attempt in list(self.attempts.values()):
                        if attempt.order.rank == rank and rank not in self.assignment.seated:
                            await attempt.stopped()
                    if rank not in self.assignment.seated:
                        await self._workspace.ranks.deliver(rank, final=closing)
                if closing:
                    await self._all_ended()
                    if self._prepared is not None:  # a thread may still be copying for an attempt that was stopped
                        await asyncio.wait([self._prepared])
                    await self._workspace.deliver_new_files()
                whole = True
            if closing:
                await self._node.courier.flush(self._sender, self._patient)
                await self._close(remove=whole)

    async def _close(self, remove: bool) -> None:
        self._node.courier.senders.remove(self._sender)
        self._log.close()
        self._meeting_place.close()
        self._transfers.release()
        if remove:
            await self._workspace.remove()
        self.closed = True
        self._node.changed(urgent=not self._patient)
