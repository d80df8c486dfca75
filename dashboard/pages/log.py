"""The tail of a job's log."""

from typing import Annotated

import msgspec

from controlplane.models import Job
from controlplane.services import logs
from controlplane.services.live import Topic
from dashboard.pages.parts import Part

MAX_LINES = 500
MAX_LINE_LENGTH = 2000
TAIL_SIZE = logs.PAGE_SIZE // 2  # leaves room for what is written while the tail is being read

Number = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Source(msgspec.Struct, frozen=True):
    rank: Number | None = None
    attempt: Number | None = None


class Log(Part):
    topics = (Topic.LOG, Topic.STATE)
    wish: Source = Source()

    def __init__(self, job: Job) -> None:
        self._job = job
        self._cursor: str | None = None
        self._lines: list[logs.Line] = []
        self._new: list[logs.Line] | None = None
        self._cut = False

    def read(self) -> object | None:
        page = logs.read(self._job, self._cursor or "", self.wish.rank, self.wish.attempt)
        # A rank may print faster than anyone can read, and then the page jumps ahead and does not fall behind.
        if jumped := page.more:
            page = logs.read(self._job, logs.tail_cursor(self._job, TAIL_SIZE), self.wish.rank, self.wish.attempt)
        first, self._cursor = self._cursor is None, page.cursor
        if not first and not page.lines:
            return None
        new = [_shorten(line) for line in page.lines[-MAX_LINES:]]
        self._new = None if jumped or len(page.lines) > MAX_LINES else new
        self._cut |= jumped or len(self._lines) + len(page.lines) > MAX_LINES
        self._lines = (new if jumped else self._lines + new)[-MAX_LINES:]
        return {"lines": self._lines, "cut": self._cut}

    def changes(self) -> object | None:
        return None if self._new is None else {"more": self._new}


def _shorten(line: logs.Line) -> logs.Line:
    return line if len(line.text) <= MAX_LINE_LENGTH else line._replace(text=line.text[:MAX_LINE_LENGTH] + "…")
