"""Why a process is gone, when it did not say."""

import errno
import re
import signal
from pathlib import Path

from closeranks.messages.ending import Ending


def _oom_kills() -> int:
    found = re.search(r"^oom_kill (\d+)$", Path("/proc/vmstat").read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


class OomKills:
    """The kernel counts the processes that it kills for memory, in a cgroup too, but does not tell their parent."""

    def __init__(self) -> None:
        self._claimed = self._seen = _oom_kills()

    def age(self) -> None:
        """Called each heartbeat. A kill that no rank's death has claimed by the next one was someone else's."""
        self._claimed, self._seen = max(self._claimed, self._seen), _oom_kills()

    def claim(self) -> bool:
        claimed = _oom_kills() > self._claimed
        self._claimed += claimed
        return claimed


def from_exit_code(code: int, oom_kills: OomKills) -> tuple[Ending, str]:
    if code >= 0:
        return (Ending.EXIT_CODE, f"exit code {code}") if code else (Ending.CLEAN, "")
    if code == -signal.SIGKILL and oom_kills.claim():
        return Ending.OUT_OF_MEMORY, "killed by the kernel, which had run out of memory"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return Ending.SIGNAL, f"killed by {name}"


def from_failed_start(error: Exception) -> Ending:
    """A full disk is one node's trouble, so the job may yet start on another."""
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return Ending.DISK if is_full else Ending.CANNOT_START
