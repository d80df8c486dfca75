"""`model.safetensors`, filled in a block at a time so that no rank has to hold the whole model."""

import json
import mmap
import os
from pathlib import Path
from typing import Any

import numpy as np

from closeranks.trees import pack, unpack
from workers.workloads.mf.matrix import Matrix, Side
from workers.workloads.mf.sgd import FIRST_FACTOR, ITEM_BIAS, USER_BIAS, Rows

FORMAT = 1
_ROWS_AT_ONCE = 1024


class ModelFile:
    def __init__(self, path: Path, matrix: Matrix, factors: int) -> None:
        self._matrix, self._factors = matrix, factors
        known: dict[str, Any] = {"format": np.array(FORMAT), "mean": np.array(matrix.mean)}
        blank = {}  # never touched, so they take no memory
        for name, side in (("user", matrix.users), ("item", matrix.items)):
            count = int(side.deal.sizes.sum())
            known[f"{name}_ids"] = _ids(side)
            blank[f"{name}_biases"] = np.empty(count, np.float32)
            blank[f"{name}_factors"] = np.empty((count, factors), np.float32)
        size, (header, *_) = pack(known | blank)
        with path.open("w+b") as file:
            os.posix_fallocate(file.fileno(), 0, size)  # or a full disk would be a SIGBUS later
            memory = memoryview(mmap.mmap(file.fileno(), size))
        memory[: len(header)] = header
        self._tensors = unpack(memory, copy=False)
        for name, array in known.items():
            self._tensors[name][...] = array

    def add_users(self, rank: int, rows: Rows) -> None:
        self._add("user", self._matrix.users, rank, rows, USER_BIAS)

    def add_items(self, slice: int, rows: Rows) -> None:
        self._add("item", self._matrix.items, slice, rows, ITEM_BIAS)

    def _add(self, name: str, side: Side, hand: int, rows: Rows, bias: int) -> None:
        seats, scale = side.deal.seats[side.counts > 0], self._matrix.scale
        in_hand = np.flatnonzero(seats[:, 0] == hand)
        for start in range(0, len(in_hand), _ROWS_AT_ONCE):
            places = in_hand[start : start + _ROWS_AT_ONCE]
            some = rows[seats[places, 1]]
            self._tensors[f"{name}_biases"][places] = some[:, bias] * scale
            some *= scale**0.5
            self._tensors[f"{name}_factors"][places] = some[:, FIRST_FACTOR : FIRST_FACTOR + self._factors]


def _ids(side: Side) -> Any:
    """The format has no strings, so text ids are the bytes of a JSON array."""
    if isinstance(side.ids, np.ndarray):
        return side.ids[side.counts > 0]
    text = json.dumps([id for id, count in zip(side.ids, side.counts.tolist(), strict=True) if count])
    return np.frombuffer(text.encode(), np.uint8)
