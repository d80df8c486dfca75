"""The tail of a job's log."""

import msgspec

from controlplane.models import Job
from controlplane.services import logs
from controlplane.services.errors import Refusal
from dashboard.pages.parts import Part

MAX_LINES = 1000
MAX_LINE_LENGTH = 2000
TAIL_SIZE = logs.PAGE_SIZE // 2  # leaves room for what is written while the tail is being read


class Place(msgspec.Struct, frozen=True):
    """The browser holds this too, and so goes on from where it was after a lost connection."""

    rank: int | None = None
    cursor: str = ""


class Log(Part):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._asked: Place | None = None
        self._answered: Place | None = None
        self._cursor = ""

    def ask(self, wish: bytes) -> None:
        self._asked = msgspec.json.decode(wish, type=Place)

    def read(self) -> object | None:
        asked = self._asked  # once, since `ask` runs in another thread
        if asked is None:
            return None
        is_new = asked is not self._answered
        start = asked.cursor if is_new else self._cursor
        try:
            page = logs.read(self._job, start, asked.rank)
        except Refusal:
            return None
        # A rank may print faster than anyone can read, and then the page jumps ahead and does not fall behind.
        if jumped := page.more:
            page = logs.read(self._job, logs.tail_cursor(self._job, TAIL_SIZE), asked.rank)
        self._answered, self._cursor = asked, page.cursor
        if page.cursor == start and not is_new:
            return None
        return {
            "rank": asked.rank,
            "start": start,
            "cursor": page.cursor,
            "skipped": jumped or len(page.lines) > MAX_LINES,
            "lines": [(*line[:-1], _shorten(line.text)) for line in page.lines[-MAX_LINES:]],
        }


def _shorten(text: str) -> str:
    return text if len(text) <= MAX_LINE_LENGTH else text[:MAX_LINE_LENGTH] + "…"
