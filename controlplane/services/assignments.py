"""A job's rows as the orders for its nodes."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from closeranks.messages.node import (
    Assignment,
    AttemptOrder,
    Demand,
    Device,
    Meeting,
    Phase,
    StoredCheckpoint,
    StoredShard,
)
from controlplane.core.devices import visible_devices
from controlplane.core.terms import JobState
from controlplane.models import Job, Rank
from controlplane.services import bus
from controlplane.services.ledger import Ledger
from controlplane.services.rows import write


def revise(ledger: Ledger) -> dict[int, tuple[Assignment, bool]]:
    """Each node's assignment, and whether it is new. A new one gets the next revision."""
    job, fleet = ledger.job, ledger.fleet
    open_rows = [row for row in ledger.assignments.values() if not row.closed]
    if not open_rows:
        return {}
    by_node = defaultdict(list)
    roster = []
    for rank in ledger.ranks:
        assert rank.attempt is not None
        by_node[rank.node_id].append(rank)
        roster.append(rank.attempt.number + (job.state == JobState.RUNNING and not rank.attempt.authorised))
    common = Assignment(
        job=job.id,
        revision=0,
        program=ledger.program,
        generation=job.generation,
        roster=roster,
        attempts=[],
        stopping=[],
        saving=job.state != JobState.RUNNING,
        seated=[],
        checkpoint=_start_checkpoint(job),
        departed=job.departed,
        closing=job.closing,
        redis_user=bus.user("job", job.id),
        redis_password=bus.secret("redis", "job", job.id),
        key_prefix=bus.prefix("job", job.id),
        secret=bus.secret("links", job.id, job.generation),
        retries=ledger.view.policy.retries,
        groups=len(by_node),
        meeting=_meeting(ledger) if len(by_node) > 1 else None,
    )
    group_ranks = {node_id: number for number, node_id in enumerate(by_node)}
    common_digest = hashlib.blake2b(msgspec.json.encode(common), digest_size=16)
    revised = {}
    for row in open_rows:
        ranks, node = by_node[row.node_id], fleet.views[fleet.names[row.node_id]]
        # Healthy ones first, since a spare device may be listed and CUDA can fail on a broken one.
        devices = sorted(node.machine.devices, key=lambda it: node.condition_of((it.id,), unhealthy=True) is not None)
        live = [(rank, it) for rank in ranks if (it := rank.attempt) and it.phase != Phase.ENDED]
        own = {
            "attempts": [_order(rank, ranks, devices) for rank, attempt in live if attempt.authorised],
            "stopping": [attempt.id for _, attempt in live if not attempt.authorised],
            "seated": [rank.number for rank in ranks if rank.seated],
            "group_rank": group_ranks.get(row.node_id, 0),
        }
        digest = common_digest.copy()
        digest.update(msgspec.json.encode(own))
        if new := digest.hexdigest() != row.digest:
            write(row, digest=digest.hexdigest(), revision=row.revision + 1)
        revised[row.node_id] = replace(common, revision=row.revision, **own), new  # type: ignore[arg-type]
    return revised


def _meeting(ledger: Ledger) -> Meeting | None:
    """From the last report of rank 0's node. It is of use only while ranks start, and each heartbeat repeats it."""
    job, heard = ledger.job, ledger.fleet.heard.get(ledger.ranks[0].node_id)
    meeting = next((it.meeting for it in heard.report.jobs if it.job == job.id), None) if heard else None
    return meeting if meeting and meeting.generation == job.generation else None


def _start_checkpoint(job: Job) -> StoredCheckpoint | None:
    checkpoint = job.start_checkpoint
    if checkpoint is None:
        return None
    shards = [StoredShard(shard.id, shard.rank, shard.sha256) for shard in checkpoint.shards.order_by("id")]
    return StoredCheckpoint(checkpoint.version, shards)


def _order(rank: Rank, neighbours: Sequence[Rank], devices: Sequence[Device]) -> AttemptOrder:
    attempt = rank.attempt
    assert attempt is not None
    held = {other.local_rank: other.devices for other in neighbours if other.seated}
    return AttemptOrder(
        id=attempt.id,
        rank=rank.number,
        number=attempt.number,
        app=rank.app,
        app_rank=rank.app_rank,
        local_rank=rank.local_rank,
        node_rank=rank.node_rank,
        threads=rank.threads,
        cores=rank.cores,
        device_variables=visible_devices(devices, held),
        newcomer=attempt.newcomer,
        moved=attempt.moved,
        demand=Demand(attempt.demand),
    )
