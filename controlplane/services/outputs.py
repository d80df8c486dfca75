"""What ranks wrote: taking it from nodes, passing it to a rank that has moved, and merging it for users."""

import hashlib
import tarfile
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from typing import Any

from django.core.files.storage import default_storage
from django.db import transaction
from django.utils import timezone

from closeranks import archives
from closeranks.errors import Error
from closeranks.messages.ending import Ending
from controlplane.core.outputs import Offered, merge
from controlplane.core.terms import NodeState
from controlplane.models import Attempt, Delivery, Event, Job, Node, OutputFile
from controlplane.services import live
from controlplane.services.errors import Refusal
from controlplane.services.storing import open_stored, pieces_of, store

PREFIX = "outputs/"  # beside which a rank's folder holds the library's own files


def take_delivery(job: Job, node: Node, rank: int | None, source: Any) -> None:
    attempt, late = None, False
    if rank is not None:
        attempts = Attempt.objects.filter(rank__job=job, rank__number=rank).order_by("-number")
        attempt = attempts.filter(node=node).exclude(phase="ordered").first()
        if attempt is None:
            raise Refusal(422, f"rank {rank} of job {job.id} has not run on {node.name}")
        late = (
            attempt.ending == Ending.NODE_LOST
            and attempts.filter(number__gt=attempt.number).exclude(started_at=None).exists()
        )
    stored = store(f"jobs/{job.id}/outputs", ".tar", source)
    delivery = Delivery(job=job, node=node, attempt=attempt, late=late, **stored._asdict())
    try:
        files = list(_index(delivery))
    except (tarfile.TarError, Error) as error:
        default_storage.delete(stored.path)
        raise Refusal(422, f"the files are not a whole tar archive: {error}") from None
    with transaction.atomic():
        # A rank's folder travels with it, so this delivery holds all that the earlier ones did.
        same = job.deliveries.filter(attempt=attempt, node=node)
        replaced = same if late or rank is None else job.deliveries.filter(attempt__rank__number=rank, late=False)
        for path in replaced.values_list("path", flat=True):
            transaction.on_commit(partial(default_storage.delete, path))
        replaced.delete()
        delivery.save()
        OutputFile.objects.bulk_create(files, batch_size=500)
        if late and files:
            text = f"The missing files of rank {rank} are back, and are kept apart in recovered/{node.name}/."
            job.events.create(kind=Event.Kind.NOTICE, text=text)
    live.announce([job.id])


def _index(delivery: Delivery) -> Iterator[OutputFile]:
    with open_stored(delivery) as file, tarfile.open(fileobj=file, mode="r:") as archive:
        for info in archive:
            archives.check_member(info)
            if info.name.startswith(PREFIX):
                sha256 = hashlib.file_digest(archive.extractfile(info), "sha256").hexdigest()  # type: ignore[call-overload]
                yield OutputFile(
                    delivery=delivery,
                    name=info.name.removeprefix(PREFIX).encode(errors="replace").decode(),
                    offset=info.offset_data,
                    size=info.size,
                    sha256=sha256,
                    executable=bool(info.mode & 0o100),
                )


def for_successor(job: Job, node: Node, rank: int | None) -> Iterator[bytes]:
    """A rank's folder as its last node delivered it or, with no rank, this node's working directory."""
    if rank is None:
        files = OutputFile.objects.filter(delivery__job=job, delivery__node=node, delivery__attempt=None)
        return as_tar({file.name: file for file in files.select_related("delivery")})
    ran = Attempt.objects.filter(rank__job=job, rank__number=rank, phase="ended", started_at__isnull=False)
    before = ran.select_related("node").order_by("-number").first()
    delivery = job.deliveries.filter(attempt__rank__number=rank, late=False).select_related("attempt").first()
    if before and before.node != node and _will_deliver(before):
        delivered = delivery and delivery.attempt and delivery.attempt.number >= before.number
        if not delivered and job.assignments.filter(node=before.node, closed=False).exists():
            raise Refusal(425, f"{before.node.name} has yet to deliver the files of rank {rank}")
    return pieces_of(delivery) if delivery else archives.stream([])


def _will_deliver(attempt: Attempt) -> bool:
    node = attempt.node
    if attempt.ending != Ending.NODE_LOST:
        return node.state == NodeState.ONLINE
    # A node that is stopped in order delivers before it exits.
    return (
        node.state == NodeState.STOPPED
        and node.boot == attempt.boot
        and timezone.now() - node.since < timedelta(minutes=1)
    )


def merged(job: Job) -> dict[str, OutputFile]:
    files = OutputFile.objects.filter(delivery__job=job).select_related("delivery__attempt__rank", "delivery__node")
    ordered = sorted(files, key=lambda file: (_precedence(file.delivery), file.id))
    names = merge(_offer(file) for file in ordered)
    return dict(sorted((name, file) for name, file in zip(names, ordered, strict=True) if name is not None))


def _precedence(delivery: Delivery) -> tuple[bool, bool, int]:
    return (
        delivery.late,
        delivery.attempt is None,
        delivery.attempt.rank.number if delivery.attempt else delivery.node_id,
    )


def _offer(file: OutputFile) -> Offered:
    delivery = file.delivery
    source = f"rank{delivery.attempt.rank.number}" if delivery.attempt else delivery.node.name
    # A stale attempt may have written these, so they are kept but never taken for the job's results.
    folder = f"recovered/{delivery.node.name}/{source}/" if delivery.late else ""
    return Offered(folder + file.name, file.sha256, source)


def content_of(file: OutputFile) -> Iterator[bytes]:
    return pieces_of(file.delivery, file.offset, file.size)


def as_tar(files: dict[str, OutputFile]) -> Iterator[bytes]:
    return archives.stream(archives.Member(name, it.size, it.executable, content_of(it)) for name, it in files.items())
