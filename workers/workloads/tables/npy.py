"""NumPy's .npy files, mapped so that a rank touches only its own rows."""

from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

from workers.workloads.tables.columns import advise_without, choose_columns
from workers.workloads.tables.share import Hints, Share, TableError, share_of


def read_npy(path: Path, rank: int, world_size: int, hints: Hints) -> Share:
    if hints.skip is not None or hints.decimal is not None:
        raise TableError("is not text", "leave out --skip and --decimal")
    try:
        stored = open_memmap(path, mode="r")
    except ValueError as error:
        raise TableError(f"is not a .npy file of numbers: {error}") from None
    if stored.dtype.kind not in "biuf" or stored.ndim not in (1, 2) or not stored.size:
        raise TableError(f"holds an array of {stored.dtype} with shape {stored.shape}, not rows of real numbers")
    table = stored.reshape(len(stored), -1)
    width = table.shape[1]
    columns = range(width) if hints.columns is None else choose_columns(hints.columns, (), width)
    mine = share_of(len(table), rank, world_size)
    rows = np.ascontiguousarray(table[mine.start : mine.stop, list(columns)], dtype=np.float64)
    finite = np.isfinite(rows)
    if not finite.all():
        row, index = divmod(int(finite.argmin()), len(columns))
        raise TableError(
            f"row {mine[row]}, column {columns[index]}: {rows[row, index]} is not a finite number",
            advise_without(columns[index], columns),
        )
    return Share(rows, mine.start, len(table))
