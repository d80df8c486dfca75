"""The files that make up a table: one file, a folder of shards, or a pattern with {rank}.

A client lists them before it submits a job, so this module imports only the standard library.
"""

import glob
import re
from pathlib import Path

RANK = "{rank}"


class NoShards(Exception):
    pass


def is_pattern(source: Path) -> bool:
    return RANK in str(source) and not source.exists()


def list_shards(source: Path) -> list[Path]:
    """At least one file, in the table's order."""
    try:
        return _numbered(str(source)) if is_pattern(source) else _listed(source)
    except OSError as error:
        raise NoShards(f"{source}: {error.strerror}") from None


def _listed(source: Path) -> list[Path]:
    if not source.exists():
        raise NoShards(f"no such file: {source}")
    # Spark, Hadoop and file managers leave _SUCCESS, .crc files and .DS_Store beside the shards.
    shards = [it for it in source.iterdir() if it.name[0] not in "._"] if source.is_dir() else [source]
    if not shards:
        raise NoShards(f"the folder {source} has no files")
    for shard in shards:
        if not shard.is_file():
            raise NoShards(f"{shard} is not a regular file" + ("" if shard == source else ", as each shard must be"))
    return sorted(shards, key=_natural_order)


def is_shard_of(source: Path, path: Path) -> bool:
    """Judged by the names alone."""
    return path.parent == source or _spelling(str(source)).fullmatch(str(path)) is not None


def _spelling(pattern: str) -> re.Pattern[str]:
    return re.compile("([0-9]+)".join(map(re.escape, pattern.split(RANK))))


def _natural_order(path: Path) -> tuple[list[str | int], str]:
    pieces = re.split(r"([0-9]+)", path.name)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.name


def _numbered(pattern: str) -> list[Path]:
    pieces, spelling = pattern.split(RANK), _spelling(pattern)
    found: dict[int, Path] = {}
    for name in sorted(glob.glob("[0-9]*".join(map(glob.escape, pieces)))):  # noqa: PTH207  # it may be absolute
        match = spelling.fullmatch(name)
        if not match or len(set(map(int, match.groups()))) > 1 or not Path(name).is_file():
            continue
        if (twin := found.setdefault(int(match[1]), Path(name))) != Path(name):
            raise NoShards(f"{twin} and {name} are files for the same rank")
    for rank in range(max(len(found), 1)):
        if rank not in found:
            raise NoShards(f"no such file: {pattern.replace(RANK, str(rank))}, as ranks count from 0 without gaps")
    return [found[rank] for rank in range(len(found))]
