"""What a program is about to do in its output folder, from Python's audit events."""

from __future__ import annotations

import enum
import functools
import os
import sys
from typing import Any, NamedTuple


class Verb(enum.Enum):
    READ = enum.auto()
    APPEND = enum.auto()
    EMPTY = enum.auto()
    CREATE = enum.auto()  # opens a file that must not exist
    MAKE = enum.auto()  # a folder, or a file that is left as it is if it exists
    TOUCH = enum.auto()
    LINK = enum.auto()
    REMOVE = enum.auto()
    REMOVE_FOLDER = enum.auto()
    REMOVE_TREE = enum.auto()
    RENAME = enum.auto()


class Deed(NamedTuple):
    verb: Verb
    name: str | None  # None is outside the folder, as one end of a renaming may be
    new_name: str | None = None


# The verb, which arguments are its paths, and where the descriptors begin that they may be relative to.
_CALLS = {
    "os.mkdir": (Verb.MAKE, [0], 2),
    "os.utime": (Verb.TOUCH, [0], 3),
    "os.link": (Verb.LINK, [1], 3),
    "os.symlink": (Verb.LINK, [1], 2),
    "os.remove": (Verb.REMOVE, [0], 1),
    "os.rmdir": (Verb.REMOVE_FOLDER, [0], 1),
    "shutil.rmtree": (Verb.REMOVE_TREE, [0], 1),
    "os.rename": (Verb.RENAME, [0, 1], 2),
}
_OPENINGS = ((os.O_EXCL, Verb.CREATE), (os.O_TRUNC, Verb.EMPTY), (os.O_APPEND, Verb.APPEND), (os.O_CREAT, Verb.MAKE))
EVENTS = frozenset({"open", *_CALLS})


def deed_of(event: str, arguments: tuple[Any, ...], folder: str) -> Deed | None:
    if event == "open":
        name = name_in(folder, arguments[0])
        return Deed(next((verb for flag, verb in _OPENINGS if arguments[2] & flag), Verb.READ), name) if name else None
    verb, paths, descriptors = _CALLS[event]
    if {*arguments[descriptors:]} - {-1, None}:  # as within `rmtree`
        return None
    names = [name_in(folder, arguments[at]) for at in paths]
    return Deed(verb, *names) if any(names) else None


def name_in(folder: str, given: Any) -> str | None:
    if isinstance(given, int):
        return None
    path = os.path.abspath(os.fsdecode(given))  # noqa: PTH100  # this runs for each file that the program opens
    return path[len(folder) + 1 :] or "." if f"{path}/".startswith(f"{folder}/") else None


def audit_torch_save() -> None:
    """It opens a path in C++, with no event."""
    module: Any = sys.modules.get("torch.serialization")
    opener = getattr(module, "_open_zipfile_writer", None)
    if opener is None or hasattr(opener, "__wrapped__"):
        return

    @functools.wraps(opener)
    def audited(target: Any) -> Any:
        if isinstance(target, str | os.PathLike):
            sys.audit("open", os.fspath(target), "wb", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        return opener(target)

    module._open_zipfile_writer = audited
