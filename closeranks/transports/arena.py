"""The memory from which a rank sends.

It is a memfd and not a file in /dev/shm. So a container's small /dev/shm does not limit it, and the kernel frees it
with its last user, however that one dies.
"""

from __future__ import annotations

import mmap
import os
import threading

from closeranks.blocks import EMPTY, Block

FIRST_SIZE = 64 << 20
ALIGNMENT = 64


class Lent(Block):
    """A block that goes back to its arena when the last reference to it is dropped."""

    __slots__ = ()
    home: list[int]

    def __del__(self) -> None:
        self.home.append(self.offset)


class Mapping:
    """An arena, this rank's or a peer's, as this process sees it. Takes over `fd`."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.refresh()

    def refresh(self) -> memoryview:
        """Follow the arena's growth. Blocks keep the older mapping alive."""
        self.map = mmap.mmap(self.fd, 0)
        self.view = memoryview(self.map)
        return self.view


class Arena(Mapping):
    def __init__(self) -> None:
        fd = os.memfd_create("closeranks")
        os.ftruncate(fd, FIRST_SIZE)
        super().__init__(fd)
        self._used = 0
        self._free: list[list[int]] = [[] for _ in range(64)]  # by the bit length of the size
        self._growing = threading.Lock()

    def take(self, size: int) -> Block:
        if not size:
            return EMPTY
        bits = (size - 1).bit_length()
        free = self._free[bits]
        try:
            offset = free.pop()  # the newest is the likeliest to be in the cache
        except IndexError:
            offset = self.reserve(1 << bits)
        return Lent(self.view[offset : offset + size], size, offset, free)

    def reserve(self, size: int) -> int:
        """The offset of `size` bytes that were never used."""
        with self._growing:
            offset = self._used
            self._used += size + -size % ALIGNMENT
            if self._used > len(self.view):
                os.ftruncate(self.fd, 4 * self._used)  # pages cost nothing until they are touched
                self.refresh()
            return offset
