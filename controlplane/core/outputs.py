"""Merging the ranks' output folders into one."""

import itertools
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import NamedTuple


class Offered(NamedTuple):
    name: str
    sha256: str
    source: str  # such as "rank2"
    apart: str = ""  # the folder for it in a clash, if it may be out of date


def merge(files: Iterable[Offered]) -> list[str | None]:
    """A name for each file, or None for a mere copy of an earlier one. In a clash, the later file gains its source."""
    files = list(files)
    holders = {name.rpartition("/")[0] for file in files for name in (file.name, file.apart + file.name)}
    folders = {str(folder) for path in map(PurePosixPath, holders) for folder in (path, *path.parents)}
    asked, given = {file.name for file in files}, set[str]()
    seen: set[tuple[str, str]] = set()
    names: list[str | None] = []
    for file in files:
        if (file.name, file.sha256) in seen:
            names.append(None)
            continue
        seen.add((file.name, file.sha256))
        name, tries = file.name, itertools.count()
        if name in given:
            name = file.apart + name
        while name in given or name in folders or (name != file.name and name in asked):
            path = PurePosixPath(name)
            name = str(path.with_name(_renamed(path, file.source, next(tries))))
        given.add(name)
        names.append(name)
    return names


def _renamed(path: PurePosixPath, source: str, tries: int) -> str:
    name = f"{path.stem}.{source}{path.suffix}"
    if len(name.encode()) <= 255:
        return name
    return f"{path.stem.encode()[:100].decode(errors='ignore')}.{source}.{tries}{path.suffix[:10]}"
