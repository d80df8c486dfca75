"""The files that a program holds open, which an audit hook knows only by their paths."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any

_BUFFERED = (io.BufferedWriter, io.BufferedRandom)


def descriptors_of(paths: Collection[Path], readers_too: bool = False) -> dict[Path, list[int]]:
    """For those of the files that are open for writing."""
    by_inode: dict[tuple[int, int], list[int]] = {}
    for fd in map(int, os.listdir("/proc/self/fd") if paths else ()):  # noqa: PTH208  # this may run at each step
        with contextlib.suppress(OSError):  # the listing's own is gone by now
            by_inode.setdefault(_inode(os.fstat(fd)), []).append(fd)
    found = {}
    for path in paths:
        with contextlib.suppress(OSError, KeyError):
            if fds := [fd for fd in by_inode[_inode(path.stat())] if readers_too or _writes(fd)]:
                found[path] = fds
    return found


def _writes(fd: int) -> bool:
    import fcntl  # plain `python` needs no Linux

    return fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY


def _inode(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def seek_to_end(path: Path) -> None:
    for fd in descriptors_of([path]).get(path, ()):
        os.lseek(fd, 0, os.SEEK_END)


class Buffers:
    """The program's file objects. What waits in one at a checkpoint would die with the process."""

    def __init__(self) -> None:
        self._files: weakref.WeakSet[Any] = weakref.WeakSet()

    def find(self, fds: list[int]) -> None:
        for file in gc.get_objects():
            if type(file) is io.TextIOWrapper or type(file) in _BUFFERED:
                with contextlib.suppress(OSError, ValueError):  # it is closed or detached, or has no descriptor
                    # Flushing a compressor would change its bytes.
                    if type(getattr(file, "buffer", file)) in _BUFFERED and file.fileno() in fds:
                        self._files.add(file)

    def flush(self) -> None:
        for file in list(self._files) if self._files else ():
            with contextlib.suppress(OSError, ValueError):  # a full disk is for the program's own write to meet
                file.flush()
