"""A job's logs: one file for each node's part in it, with lines of the form `TIME RANK ATTEMPT STREAM TEXT`."""

import contextlib
import fcntl
import heapq
import re
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

from django.conf import settings

from controlplane.models import Job, Node
from controlplane.services import live
from controlplane.services.errors import Refusal

PAGE_SIZE = 512 << 10


class Line(NamedTuple):
    at: float
    rank: int
    attempt: int
    stream: str  # out, err, or trace for a traceback that a fault holds too
    text: str


class Page(NamedTuple):
    lines: list[Line]
    cursor: str
    more: bool


def _folder(job: Job) -> Path:
    return Path(settings.HOME.path, "logs", "v1", str(job.id))


def append(job: Job, node: Node, segment: str, offset: int, lines: bytes) -> None:
    """What the file has already is skipped, so a node may send the same lines again."""
    if not re.fullmatch("[0-9a-f]{1,32}", segment) or offset < 0:
        raise Refusal(422, "that is no place in a log")
    try:
        _folder(job).mkdir(0o700, parents=True, exist_ok=True)
        with (_folder(job) / f"{node.id}-{segment}").open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(lines[max(0, file.seek(0, 2) - offset) :])
    except OSError as error:
        raise Refusal(507, f"the control plane cannot write it: {error.strerror}") from None
    live.announce([job.id])


def _segments(job: Job) -> list[Path]:
    return sorted(_folder(job).glob("*-*"))


def tail_cursor(job: Job, size: int) -> str:
    """A cursor about `size` bytes before the end."""
    segments, offsets = _segments(job), {}
    for path in segments:
        with path.open("rb") as file:
            if file.seek(max(0, path.stat().st_size - size // len(segments))):
                file.readline()
            offsets[path.name] = file.tell()
    return _encode(offsets)


def read(job: Job, cursor: str = "", rank: int | None = None, attempt: int | None = None) -> Page:
    """The lines after `cursor`, merged by time. An empty cursor is the start."""
    if not re.fullmatch(r"([0-9a-f-]+:[0-9]{1,18},?)*", cursor):
        raise Refusal(422, "that is not a cursor of this log")
    offsets = {name: int(offset) for name, offset in re.findall("([^:,]+):([0-9]+)", cursor)}
    lines, size, more = [], 0, False
    with contextlib.ExitStack() as stack:
        readers = [
            stack.enter_context(contextlib.closing(_lines(it, offsets.get(it.name, 0)))) for it in _segments(job)
        ]
        for line, name, end, length in heapq.merge(*readers, key=lambda entry: entry[0].at):
            if more := size >= PAGE_SIZE:
                break
            offsets[name], size = end, size + length
            if rank in (None, line.rank) and attempt in (None, line.attempt):
                lines.append(line)
    return Page(lines, _encode(offsets), more)


def _lines(path: Path, offset: int) -> Generator[tuple[Line, str, int, int]]:
    with path.open("rb") as file:
        file.seek(offset)
        for raw in file:
            if not raw.endswith(b"\n"):  # it is being written
                return
            offset += len(raw)
            with contextlib.suppress(ValueError):  # a line that a crash or a full disk cut short
                at, rank, attempt, stream, text = raw[:-1].decode(errors="replace").split(" ", 4)
                yield Line(float(at), int(rank), int(attempt), stream, text), path.name, offset, len(raw)


def _encode(offsets: dict[str, int]) -> str:
    return ",".join(f"{name}:{offset}" for name, offset in offsets.items())
