"""The one reader of the built-in programs: a rank's contiguous share of a table of numbers."""

import zlib
from pathlib import Path

from workers.workloads.tables.npy import read_npy
from workers.workloads.tables.share import Floats, Hints, Share, TableError
from workers.workloads.tables.text import read_text

__all__ = ["Floats", "Hints", "Share", "TableError", "read_share"]

_NO_HINTS = Hints()


def read_share(path: Path, rank: int = 0, world_size: int = 1, hints: Hints = _NO_HINTS) -> Share:
    """Read one rank's rows, or raise TableError. A bad row is found by the rank whose share holds it."""
    read = read_npy if path.suffix.lower() == ".npy" else read_text
    try:
        return read(path, rank, world_size, hints)
    except TableError as error:
        raise TableError(f"{path}: {error.problem}", error.advice) from None
    except (OSError, EOFError, zlib.error) as error:
        raise TableError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
