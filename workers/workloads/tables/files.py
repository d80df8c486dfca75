"""A shard's bytes, whether or not it is gzipped."""

import io
from pathlib import Path
from typing import cast

from isal import igzip

Stream = io.BufferedReader


def is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def open_stream(path: Path) -> Stream:
    """Seek only forwards in it: going back would inflate a gzipped file again from its start."""
    return cast(Stream, igzip.IGzipFile(path)) if is_gzipped(path) else path.open("rb")  # type: ignore[no-untyped-call]
