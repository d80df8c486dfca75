"""Checks on numbers that were stored as numbers, in .npy and Parquet. Their rows count from 0."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from workers.workloads.tables.columns import Choice
from workers.workloads.tables.share import Hints, TableError

BATCH_VALUES = 1 << 16


def refuse_text_options(hints: Hints) -> None:
    if hints.skip is not None or hints.decimal is not None:
        raise TableError("is not text", "leave out --skip and --decimal")


def refuse_infinite(values: NDArray[Any], first_row: int, positions: Sequence[int], choice: Choice) -> None:
    """`positions` has the column in the file for each column of `values`."""
    finite = np.isfinite(values)
    if not finite.all():
        row, index = np.argwhere(~finite)[0]
        problem = f"{values[row, index]} is not a finite number"
        raise choice.refusal(f"row {first_row + row}", positions[index], problem)


def whole_ids(values: NDArray[Any], first_row: int, position: int, choice: Choice) -> pa.Array:
    """An array of ratings holds its ids as floats. Past the mantissa, two ids may have become one."""
    if values.dtype.kind == "f":
        exact = (values == np.rint(values)) & (np.abs(values) < 2 ** (np.finfo(values.dtype).nmant + 1))
        if not exact.all():
            row = int(exact.argmin())
            problem = f"{values[row]} is not an id: it is no whole number that {values.dtype} holds exactly"
            raise choice.refusal(f"row {first_row + row}", position, problem)
    unsigned = values.dtype.kind == "u" and values.itemsize == 8
    stored = np.ascontiguousarray(values, np.uint64 if unsigned else np.int64)
    # pa.array would load pandas wherever that is installed.
    return pa.Array.from_buffers(pa.from_numpy_dtype(stored.dtype), len(stored), [None, pa.py_buffer(stored)])
