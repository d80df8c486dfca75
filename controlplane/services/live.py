"""Tells open pages what has changed. They read the news itself from the database, so a lost message only delays it."""

import asyncio
import contextlib
import enum
import threading
import time
from collections.abc import Iterable

import redis
from channels.layers import get_channel_layer
from django.db import transaction

GROUP = "changes"
MERGE_S = 0.05  # a burst becomes one message
RECOVERY_S = 0.06  # after a fault, in which no page competes with the recovery for a processor


class Topic(enum.StrEnum):
    STATE = "state"  # of jobs, ranks, nodes and files
    FAULT = "fault"  # one was recorded, or recovered from
    LOG = "log"
    METRICS = "metrics"
    SWEEP = "sweep"  # with the ids of sweeps, and not of jobs
    ROTATION = "rotation"


_changed: dict[str, set[int]] = {}
_first_fault_at = 0.0  # of those in `_changed`
_news = threading.Condition()
_sender: threading.Thread | None = None


def announce(jobs: Iterable[int], topic: Topic = Topic.STATE) -> None:
    """Sends `{"type": "changed", "jobs": {TOPIC: [ID, ...]}}` to the group. The id 0 stands for the nodes."""
    global _first_fault_at, _sender
    with _news:
        if topic is Topic.FAULT and topic not in _changed:
            _first_fault_at = time.monotonic()
        _changed.setdefault(topic.value, set()).update(jobs)
        _news.notify()
        if _sender is None:
            _sender = threading.Thread(target=_send, name="live", daemon=True)
            _sender.start()


def announce_fault(job: int | None) -> None:
    """Once the transaction that records it has been committed."""
    transaction.on_commit(lambda: announce([job or 0], Topic.FAULT))


def _send() -> None:
    loop, layer = asyncio.new_event_loop(), get_channel_layer()  # one loop, since each has its own connection
    while True:
        with _news:
            _news.wait_for(lambda: _changed)
        time.sleep(MERGE_S)
        time.sleep(max(0, _first_fault_at + RECOVERY_S - time.monotonic()))
        with _news:
            message = {"type": "changed", "jobs": {topic: list(jobs) for topic, jobs in _changed.items()}}
            _changed.clear()
        with contextlib.suppress(redis.RedisError, OSError):
            loop.run_until_complete(asyncio.wait_for(layer.group_send(GROUP, message), 3))
