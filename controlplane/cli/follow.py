"""Following a job to its end, through restarts of the control plane."""

import sys
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from closeranks.client import Client, Refused, Unreachable
from closeranks.wording import counted
from controlplane.cli.connect import Connection, connect, connect_to_home
from controlplane.cli.tables import Row, printable
from controlplane.home import Home

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.05, 0.4
ENDED = ("succeeded", "failed", "cancelled")


def say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_lines(lines: list[Row], labelled: bool, tracebacks: bool) -> None:
    for line in lines:
        if tracebacks or line["stream"] != "trace":
            label = f"[{line['rank']}] " if labelled else ""
            (sys.stdout if line["stream"] == "out" else sys.stderr).write(f"{label}{line['text']}\n")
    sys.stdout.flush()


def fetch(client: Client, route: str, folder: Path) -> None:
    from closeranks import archives

    folder.mkdir(parents=True, exist_ok=True)
    with client.open("GET", route) as response:
        say(f"Wrote {counted(len(archives.extract(response, folder)), 'file')} to {folder}.")


class Follower:
    def __init__(self, connection: Connection, job: int, from_now: bool = False) -> None:
        self.connection, self._job = connection, job
        self._after, self._cursor, self._reason = 0, "", ""
        self._shown: set[str] = set()
        while from_now and self._has_more(self._next()):
            pass

    def to_the_end(self, output: Path | None) -> int:
        """The exit code for the command. Ctrl-C cancels the job, and a second one stops waiting for that."""
        try:
            job = self._follow()
        except KeyboardInterrupt:
            say(f"Cancelling job {self._job}. Ctrl-C again stops waiting for it.")
            self._request("POST", "cancel")
            job = self._follow()
        except BrokenPipeError:
            say(f"Job {self._job} goes on, though its log is no longer read.")
            raise
        if output is not None:
            fetch(self.connection.client, f"jobs/{self._job}/outputs.tar", output)
        elif files := self._request("GET", "outputs"):
            say(f"`closeranks download {self._job}` fetches its {counted(len(files), 'output file')}.")
        return int(job["state"] != "succeeded")

    def _follow(self) -> Row:
        pause_s, began = FIRST_PAUSE_S, time.monotonic()
        while True:
            time.sleep(pause_s)
            progress = self._next()
            job: Row = progress["job"]
            lines = progress["log"]["lines"]
            for event in progress["events"]:
                at = datetime.fromisoformat(event["at"]).timestamp()
                earlier = next((index for index, line in enumerate(lines) if line["at"] >= at), len(lines))
                print_lines(lines[:earlier], job["size"] > 1, tracebacks=False)
                del lines[:earlier]
                self._tell(event)
            print_lines(lines, job["size"] > 1, tracebacks=False)
            if job["state"] in ENDED and not self._has_more(progress):
                say(f"Job {job['id']} {job['state']}. {job['reason']}")
                return job
            if job["state"] not in ("stopping", *ENDED) and job["reason"] and job["reason"] == self._reason:
                self._say_once(job["reason"])  # a wait that outlasts one look
            self._reason = job["reason"]
            pause_s = (
                0 if progress["log"]["more"] else min(LONGEST_PAUSE_S, FIRST_PAUSE_S + (time.monotonic() - began) / 20)
            )

    @staticmethod
    def _has_more(progress: Row) -> bool:
        return bool(progress["log"]["more"] or (progress["events"] and progress["events"][-1]["kind"] != "ended"))

    def _next(self) -> Any:
        progress = self._request("GET", "progress", after=self._after, cursor=self._cursor)
        self._after = max((event["id"] for event in progress["events"]), default=self._after)
        self._cursor = progress["log"]["cursor"]
        return progress

    def _tell(self, event: Row) -> None:
        fault = event["fault"] if event["kind"] == "fault" else None
        # One exception, raised on every rank and then again on every retry, is shown once.
        frames = fault["traceback"].removesuffix(fault["cause"] + "\n") if fault else ""
        repeated = fault and frames and not self._say_once(fault["traceback"].rstrip(), frames)
        told_at_the_end = event["kind"] == "ended" or (fault and fault["action"] == "fail")
        if not told_at_the_end and not (fault and repeated and fault["kind"] == "exception"):
            say(event["text"])

    def _say_once(self, text: str, key: str | None = None) -> bool:
        new = (key or text) not in self._shown
        if new:
            self._shown.add(key or text)
            say(text)
        return new

    def _request(self, method: str, route: str, **query: object) -> Any:
        lost_at = None
        while True:
            try:
                return self.connection.client.call(method, f"jobs/{self._job}/{route}", None, **query)
            except (Unreachable, Refused) as error:
                if isinstance(error, Refused) and error.status < 500:
                    raise
                if lost_at is None:
                    say(f"Waiting for the control plane ({error}). The job is not cancelled.")
                lost_at = lost_at or time.monotonic()
            time.sleep(0.2)
            before, home = self.connection.running, Home()
            if before and (running := home.running()):
                self.connection = connect_to_home(home, running)
            elif before and before.background:  # an `up` that its user has stopped stays stopped
                self.connection = connect()
