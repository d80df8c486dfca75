"""The supervisor's children: learning of their deaths, and ending whatever they leave behind."""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from closeranks import linux

FOLDER_VARIABLE = "CLOSERANKS_NODE_FOLDER"


def end_leftovers(folder: Path) -> None:
    """Ranks die with their supervisor, but if that was killed, their children may have outlived both."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(FOLDER_VARIABLE) == str(folder):
                process.kill()


def _children() -> set[int]:
    """Orphans go to the main thread, which starts all the others too. psutil reads every process of the machine."""
    try:
        return set(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_bytes().split()))
    except FileNotFoundError:  # a kernel without CONFIG_PROC_CHILDREN
        return {child.pid for child in psutil.Process().children()}


class Children:
    def __init__(self) -> None:
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_signal_handler(signal.SIGCHLD, self._reap)
        linux.adopt_orphans()

    def expect(self, pid: int) -> asyncio.Future[int]:
        """The exit code to come, negative for a signal. Call before the event loop runs again."""
        self._exits[pid] = exit = self._loop.create_future()
        return exit

    def spawn(self, command: Sequence[str], **options: Any) -> tuple[int, asyncio.Future[int]]:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True, cwd="/", **options)
        process.returncode = 0  # or Popen would compete with _reap for the real one
        return process.pid, self.expect(process.pid)

    def signal_group(self, pid: int, signum: int) -> None:
        if pid in self._exits:  # once it is reaped, the number may be someone else's
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, signum)
                return
            os.kill(pid, signum)  # it has not made its group yet

    def end_strays(self) -> bool:
        """Kill each child that nobody expects. Its own children then come here and meet the same end."""
        strays = _children() - self._exits.keys()
        for stray in strays:
            with contextlib.suppress(OSError):
                os.kill(stray, signal.SIGKILL)  # the number stays its own until _reap has run
        return bool(strays)

    async def end_all(self) -> None:
        self._exits.clear()
        while self.end_strays():
            await asyncio.sleep(0.005)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
                exit = self._exits.pop(reaped[0], None)
                if exit is not None and not exit.done():
                    exit.set_result(os.waitstatus_to_exitcode(reaped[1]))
        self._loop.call_later(0.002, self.end_strays)  # so that the death is reported first
