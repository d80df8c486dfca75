"""Collectives that move trees of any size from rank to rank, a chunk to a round."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from closeranks.blocks import EMPTY, Block
from closeranks.errors import Mismatch
from closeranks.gang import Gang, sign
from closeranks.messages.ending import Ending
from closeranks.protocol.terms import KEPT, PASSING
from closeranks.supervisor import die
from closeranks.trees import pack, unpack

CHUNK_SIZE = 512 << 10
# What a broadcast's root sends whole to everyone. The rest goes through the other ranks, to spare its link.
BROADCAST_DIRECT_SIZE = 128 << 10
# Opens the first chunk: this parcel's size, the size of its sender's largest, and where a rotation goes.
_LABEL = struct.Struct("<qqq8x")

_ALLGATHER, _ALLTOALL, _ROTATE = sign("allgather()"), sign("alltoall()"), sign("rotate()")


class Outgoing:
    """A packed tree that is read off in order."""

    __slots__ = ("_parts", "left", "size")

    def __init__(self, tree: object) -> None:
        packed = pack(tree)
        self.size = self.left = packed.size
        self._parts = packed.parts()[::-1]

    def read(self, gang: Gang, size: int, label: bytes = b"") -> Block:
        size, position, parts = min(size, self.left), len(label), self._parts
        self.left -= size
        block = gang.take(position + size)
        view, end = block.view, block.size
        if label:
            view[:position] = label
        while position < end:
            part = parts.pop()
            if position + len(part) > end:
                parts.append(memoryview(part)[end - position :])
                part = memoryview(part)[: end - position]
            view[position : position + len(part)] = part
            position += len(part)
        return block


class Incoming:
    """A packed tree that arrives in order. Starts from its first, labelled chunk."""

    __slots__ = ("_data", "_filled", "_first", "largest", "left")

    def __init__(self, first: Block) -> None:
        size, self.largest, _ = _LABEL.unpack_from(first.view)
        self._first = first.view[_LABEL.size :]
        self._filled = len(self._first)
        self.left = size - self._filled
        self._data = None
        if self.left:
            self._data = np.empty(size, np.uint8).data
            self._data[: self._filled] = self._first

    def add(self, block: Block) -> None:
        if self._data is not None and block.size:
            self._data[self._filled : self._filled + block.size] = block.view
            self._filled += block.size
            self.left -= block.size

    def tree(self) -> Any:
        return unpack(self._first, copy=True) if self._data is None else unpack(self._data, copy=False)

    def starts(self, tree: object) -> bool:
        """Whether what has arrived so far is the start of `tree`."""
        arrived = self._first if self._data is None else self._data[: self._filled]
        own = b"".join(pack(tree).parts())
        return len(own) == self._filled + self.left and own.startswith(arrived)


def _open(first: Block, rounds_follow: bool) -> Incoming:
    incoming = Incoming(first)
    if rounds_follow and not incoming.left:  # the block is good only until the next round
        incoming = Incoming(Block(memoryview(bytes(first.view)), first.size))
    return incoming


def _more_rounds(largest: int) -> int:
    return max(0, -(-largest // CHUNK_SIZE) - 1)


def _check_own_start(echo: Incoming, tree: object) -> None:
    """A newcomer that goes on with a parcel which its predecessor began must have the same parcel."""
    if echo.left and not echo.starts(tree):
        die(Ending.UNRECOVERABLE, "the replacement's data differs from what its predecessor had begun to send")


def broadcast(gang: Gang, tree: object, root: int) -> Any:
    me, ranks, signature = gang.rank, gang.size, sign(f"broadcast(root={root})")
    outgoing = Outgoing(tree) if me == root else None
    gang.enter()
    # A root that replays takes what its predecessor sent, which need not be what it would draw itself.
    replaying = gang.replays(1)
    first, direct = EMPTY, CHUNK_SIZE if ranks <= 2 else BROADCAST_DIRECT_SIZE // (ranks - 1)
    if outgoing:
        first = outgoing.read(gang, direct, _LABEL.pack(outgoing.size, outgoing.size, 0))
    first = gang.gather(signature, first)[root]
    incoming = Incoming(first) if me != root or replaying else None
    left = _LABEL.unpack_from(first.view)[0] - (first.size - _LABEL.size)
    while left:
        if incoming and outgoing and not gang.replays(1 if ranks <= 2 else 2):
            _check_own_start(incoming, tree)
            incoming = None
        if ranks <= 2:
            blocks = gang.gather(signature, outgoing.read(gang, CHUNK_SIZE) if outgoing else EMPTY)
        else:
            width = min(CHUNK_SIZE, -(-left // (ranks - 1)))
            sent = [outgoing.read(gang, width) if outgoing and rank != root else EMPTY for rank in range(ranks)]
            mine = EMPTY if gang.skip_passing() else gang.copy_of(gang.round(PASSING, signature, sent)[root].view)
            blocks = gang.gather(signature, mine)
        for block in blocks:
            left -= block.size
            if incoming:
                incoming.add(block)
    return incoming.tree() if incoming else tree


def allgather(gang: Gang, tree: object) -> list[Any]:
    outgoing = Outgoing(tree)
    gang.enter()
    replaying = gang.replays(1)
    firsts = gang.gather(_ALLGATHER, outgoing.read(gang, CHUNK_SIZE, _LABEL.pack(outgoing.size, outgoing.size, 0)))
    rounds = _more_rounds(max([_LABEL.unpack_from(block.view)[1] for block in firsts]))
    incoming = [_open(block, rounds > 0) for block in firsts]
    for _ in range(rounds):
        if replaying and not gang.replays(1):
            _check_own_start(incoming[gang.rank], tree)
            replaying = False
        for parcel, block in zip(incoming, gang.gather(_ALLGATHER, outgoing.read(gang, CHUNK_SIZE)), strict=True):
            parcel.add(block)
    return [parcel.tree() for parcel in incoming]


def _deliver(gang: Gang, signature: bytes, outgoing: dict[int, Outgoing], to: int) -> tuple[list[Any], list[int]]:
    """Send each parcel to its rank. Returns what each rank sent here (None for nothing), and each one's `to`."""
    gang.enter()
    ranks, largest = range(gang.size), max([parcel.size for parcel in outgoing.values()])
    sent = [gang.copy_of(_LABEL.pack(0, largest, to))] * gang.size if len(outgoing) < gang.size else [EMPTY] * gang.size
    for rank, parcel in outgoing.items():
        sent[rank] = parcel.read(gang, CHUNK_SIZE, _LABEL.pack(parcel.size, largest, to))
    firsts = gang.round(KEPT, signature, sent)
    labels = [_LABEL.unpack_from(block.view) for block in firsts]
    rounds = _more_rounds(max([label[1] for label in labels]))
    incoming = {rank: _open(firsts[rank], rounds > 0) for rank in ranks if labels[rank][0]}
    for _ in range(rounds):
        sent = [outgoing[rank].read(gang, CHUNK_SIZE) if rank in outgoing else EMPTY for rank in ranks]
        blocks = gang.round(KEPT, signature, sent)
        for rank, arriving in incoming.items():
            if blocks[rank].size != min(CHUNK_SIZE, arriving.left):
                die(Ending.UNRECOVERABLE, f"the replacement of rank {rank} sent data of another size")
            arriving.add(blocks[rank])
    return [incoming[rank].tree() if rank in incoming else None for rank in ranks], [label[2] for label in labels]


def alltoall(gang: Gang, items: Sequence[object]) -> list[Any]:
    if len(items) != gang.size:
        raise ValueError(f"alltoall needs one item for each of the {gang.size} ranks, and got {len(items)}")
    return _deliver(gang, _ALLTOALL, {rank: Outgoing(item) for rank, item in enumerate(items)}, 0)[0]


def rotate(gang: Gang, tree: object, to: int) -> Any:
    received, targets = _deliver(gang, _ROTATE, {to: Outgoing(tree)}, to)
    if len(set(targets)) < gang.size:
        sends = ", ".join(f"rank {rank} to {target}" for rank, target in enumerate(targets))
        raise Mismatch(f"in rotate each rank must receive from exactly one, but the ranks sent: {sends}")
    return received[targets.index(gang.rank)]
