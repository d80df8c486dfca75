"""What ranks wrote: taking it from nodes, passing it to a rank that has moved, and merging it for users."""

import hashlib
import itertools
import math
import tarfile
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

from django.core.files.storage import default_storage
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from closeranks.errors import Error
from closeranks.files import archives
from closeranks.messages.ending import WITH_ITS_NODE, Ending
from closeranks.messages.node import EARLIER_OUTPUTS
from closeranks.runtime.outputs.aside import OUTPUTS
from closeranks.runtime.outputs.removals import INCOMPLETE
from controlplane.core.outputs import Offered, merge
from controlplane.core.terms import NodeState
from controlplane.models import Attempt, Delivery, Event, Job, Node, OutputFile
from controlplane.services import live, rows
from controlplane.services.errors import Refusal
from controlplane.services.storing import hold_uploads, open_stored, pieces_of, store


class Output(NamedTuple):
    """A row of `OutputFile`, whose model takes ten times as long to build."""

    name: str
    offset: int
    size: int
    sha256: str
    executable: bool
    earlier: bool
    delivery: Delivery


_COLUMNS = (*Output._fields[:-1], "delivery_id")


def take_delivery(job: Job, node: Node, rank: int | None, source: Any) -> None:
    attempt = None
    if rank is not None:
        attempts = Attempt.objects.filter(rank__job=job, rank__number=rank).order_by("-number")
        attempt = attempts.filter(node=node).exclude(phase="ordered").first()
        if attempt is None:
            raise Refusal(422, f"rank {rank} of job {job.id} has not run on {node.name}")
    stored = store(f"jobs/{job.id}/outputs", ".tar", source)
    delivery = Delivery(job=job, node=node, attempt=attempt, **stored._asdict())
    try:
        files = list(_index(delivery))
    except (tarfile.TarError, Error) as error:
        default_storage.delete(stored.path)
        raise Refusal(422, f"the files are not a whole tar archive: {error}") from None
    with transaction.atomic():
        hold_uploads(job.owner)  # or on PostgreSQL two deliveries at once would both stay
        same = job.deliveries.filter(attempt=attempt, node=node)
        delivery.late = late = attempt is not None and _has_gone_on(attempt) and not same.filter(late=False).exists()
        # A rank's folder travels with it, so this delivery holds all that the earlier ones did.
        replaced = same if late or rank is None else job.deliveries.filter(attempt__rank__number=rank, late=False)
        for path in replaced.values_list("path", flat=True):
            transaction.on_commit(partial(default_storage.delete, path))
        replaced.delete()
        delivery.save()
        rows.insert_new(OutputFile, _COLUMNS, [(*file[:-1], delivery.id) for file in files])
        if late and files:
            text = f"The missing files of rank {rank} are back, and are kept apart in recovered/{node.name}/."
            job.events.create(kind=Event.Kind.NOTICE, text=text)
    live.announce([job.id])


def _has_gone_on(attempt: Attempt) -> bool:
    """A successor on another node waits for the files, so one that has started does without them."""
    later = Attempt.objects.filter(rank=attempt.rank_id, number__gt=attempt.number).exclude(node=attempt.node_id)
    return later.filter(Q(started_at__isnull=False) | Q(deliveries__files__isnull=False)).exists()


def _index(delivery: Delivery) -> Iterator[Output]:
    with open_stored(delivery) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for info in archive:
            archives.check_member(info)
            folder, _, name = info.name.encode(errors="replace").decode().partition("/")
            if name and folder in (OUTPUTS, EARLIER_OUTPUTS):  # the rest are the library's own files
                digest = hashlib.sha256()
                file.seek(info.offset_data)
                for piece in archives.read_pieces(file, info.size):
                    digest.update(piece)
                flags = bool(info.mode & 0o100), folder == EARLIER_OUTPUTS
                yield Output(name, info.offset_data, info.size, digest.hexdigest(), *flags, delivery)


def _outputs_in(deliveries: QuerySet[Delivery]) -> list[Output]:
    found = list(OutputFile.objects.filter(delivery__in=deliveries).order_by("id").values_list(*_COLUMNS))
    ids = {row[-1] for row in found}
    by_id = deliveries.select_related("attempt__rank", "node").in_bulk(ids)
    if len(by_id) < len(ids):  # one was replaced between the two queries
        return _outputs_in(deliveries)
    return [Output._make((*file, by_id[id])) for *file, id in found]


def for_successor(job: Job, node: Node, rank: int | None) -> Iterator[bytes]:
    """A rank's folder as its last node delivered it or, with no rank, this node's working directory."""
    if rank is None:
        return as_tar({file.name: file for file in _outputs_in(job.deliveries.filter(node=node, attempt=None))})
    ended = Attempt.objects.filter(rank__job=job, rank__number=rank, phase="ended").select_related("node")
    before = ended.filter(started_at__isnull=False).order_by("-number").first()
    delivery = job.deliveries.filter(attempt__rank__number=rank, late=False).select_related("attempt").first()
    delivered = before and delivery and delivery.attempt and delivery.attempt.number >= before.number
    if before and before.node != node and not delivered:
        if _will_deliver(before) and job.assignments.filter(node=before.node, closed=False).exists():
            raise Refusal(425, f"{before.node.name} has yet to deliver the files of rank {rank}")
        if before.has_files and before.ending != Ending.NODE_LOST and before.node.state != NodeState.ONLINE:
            cause = f"{before.node.name} fell silent before it sent them"  # a write-off says so itself
            _tell_once(job, before, f"The output files of rank {rank} are missing: {cause}.")
    since = delivery.attempt.number if delivery and delivery.attempt else -1
    unheard = ended.filter(started_at=None, ending=Ending.NODE_LOST, number__gt=since).first()  # it may have run
    if unheard and job.version:
        _tell_once(job, unheard, f"Any output files that rank {rank} wrote on {unheard.node.name} are missing.")
    is_incomplete = unheard or (before and not delivered and not _will_deliver(before))
    marks = [tarfile.TarInfo(INCOMPLETE).tobuf()] if is_incomplete else []
    try:
        return itertools.chain(marks, pieces_of(delivery) if delivery else archives.stream([]))
    except Refusal:
        if delivery is None or job.deliveries.filter(id=delivery.id).exists():
            raise
        return for_successor(job, node, rank)  # a newer delivery has just replaced it


def _tell_once(job: Job, attempt: Attempt, text: str) -> None:
    if not job.events.filter(text=text, at__gte=attempt.ordered_at).exists():
        job.events.create(kind=Event.Kind.NOTICE, text=text)


def _will_deliver(attempt: Attempt) -> bool:
    node = attempt.node
    if attempt.ending not in WITH_ITS_NODE:
        return node.state == NodeState.ONLINE
    # A node that is stopped in order delivers before it exits.
    return (
        node.state == NodeState.STOPPED
        and node.boot == attempt.boot
        and timezone.now() - node.since < timedelta(minutes=1)
    )


def merged(job: Job) -> dict[str, Output]:
    files = _outputs_in(job.deliveries.all())
    directories = {file.delivery.node_id for file in files if file.delivery.attempt_id is None}
    ranks, left = _whereabouts(job) if len(directories) > 1 else ({}, set())

    def is_left_over(file: Output) -> bool:
        node = file.delivery.node_id
        return file.delivery.attempt_id is None and node in left and (file.earlier or node not in ranks)

    def precedence(file: Output) -> tuple[bool, bool, bool, float, int]:
        delivery, attempt = file.delivery, file.delivery.attempt
        rank = attempt.rank.number if attempt else ranks.get(delivery.node_id, math.inf)
        return delivery.late, is_left_over(file), attempt is None, rank, -delivery.id

    files.sort(key=precedence)
    names = merge(_offer(file, is_left_over(file)) for file in files)
    return dict(sorted((name, file) for name, file in zip(names, files, strict=True) if name is not None))


def _whereabouts(job: Job) -> tuple[dict[int, int], set[int]]:
    """The lowest rank that has run last on each node, and the nodes that a rank has left."""
    attempts = Attempt.objects.filter(rank__job=job).order_by("number")
    stays = list(attempts.values_list("rank__number", "node_id", "started_at"))
    last = {rank: node for rank, node, started_at in stays if started_at}
    left = {node for rank, node, _ in stays if last.get(rank, node) != node}  # it may have run there unreported
    return {node: rank for rank, node in sorted(last.items(), reverse=True)}, left


def _offer(file: Output, is_left_over: bool) -> Offered:
    attempt, node = file.delivery.attempt, file.delivery.node.name
    source = f"rank{attempt.rank.number}" if attempt else node
    if file.delivery.late:  # a stale attempt may have written it, so it is kept but never taken for a result
        return Offered(f"recovered/{node}/{source}/{file.name}", file.sha256, source)
    return Offered(file.name, file.sha256, source, f"recovered/{node}/" * is_left_over)


def content_of(file: Output) -> Iterator[bytes]:
    return pieces_of(file.delivery, file.offset, file.size)


def as_tar(files: dict[str, Output]) -> Iterator[bytes]:
    def members() -> Iterator[archives.Member]:
        by_delivery = sorted(files.items(), key=lambda entry: (entry[1].delivery.id, entry[1].offset))
        for delivery, entries in itertools.groupby(by_delivery, lambda entry: entry[1].delivery):
            with open_stored(delivery) as stored:
                for name, file in entries:
                    stored.seek(file.offset)
                    yield archives.Member(name, file.size, file.executable, archives.read_pieces(stored, file.size))

    return archives.stream(members())
