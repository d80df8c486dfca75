"""From the words of a command line to a job's apps, code and inputs."""

import hashlib
import io
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click

from closeranks import archives
from closeranks.client import Client, Refused
from closeranks.errors import Error
from closeranks.messages.job import MOST_INPUTS, App, AppKind, Input
from closeranks.places import locate
from controlplane.cli import snapshot
from workers.workloads.options import BUILT_INS, files_named

# An input up to this size is uploaded even to a cluster on this machine, since another node may join later.
ALWAYS_UPLOADED = 32 << 20


@dataclass(frozen=True)
class Command:
    kind: AppKind
    target: str
    args: list[str]
    file: Path | None = None  # if it is to run from the snapshot
    python: str | None = None  # if the command line names one
    inputs: Sequence[Path] = ()  # of a built-in, whose arguments may stand for many files

    @property
    def folder(self) -> Path | None:
        return self.file.parent if self.file else Path.cwd() if self.kind is AppKind.MODULE else None


def absolute(path: str | Path) -> Path:
    """With `..` taken out, but links left as they are: a virtual environment's `python` is one."""
    return Path(os.path.normpath(Path(path).absolute()))


def split_apps(words: Sequence[str], uncounted: bool) -> list[list[str]]:
    """A colon is an ordinary argument unless an app can follow it: one with -n, or any where a file places them."""
    apps: list[list[str]] = [[]]
    for word, following in itertools.zip_longest(words, words[1:]):
        if word == ":" and (following == "-n" or (uncounted and following)):
            apps.append([])
        else:
            apps[-1].append(word)
    return apps


def read_command(words: Sequence[str]) -> Command:
    first, *args = words or [""]
    if re.fullmatch(r"python[0-9.]*", Path(first).name):
        # Ranks are unbuffered anyway, and their bytecode goes with the snapshot.
        rest = list(itertools.dropwhile(("-u", "-B").__contains__, args))
        if rest and (rest[0] == "-m" or rest[0].endswith(".py")):
            return replace(read_command(rest), python=None if first in ("python", "python3") else first)
        if "-c" not in rest and any(word == "-m" or word.endswith(".py") for word in rest):
            raise click.UsageError(
                f"give the script without {first} {rest[0]}. For such a flag use --env PYTHON...=VALUE."
            )
    if first == "-m":
        if not args or not re.fullmatch(r"\w+(\.\w+)*", args[0]):
            raise click.UsageError("-m needs a module's name")
        return Command(AppKind.MODULE, args[0], args[1:])
    if first in BUILT_INS:
        return Command(AppKind.BUILT_IN, first, args, inputs=files_named(BUILT_INS[first]().parse_args(args)))
    path = Path(first)
    if path.is_file() and first.endswith(".py"):
        return Command(AppKind.SCRIPT, first, args, path.resolve())  # as Python does, to find its neighbours
    if path.is_file() and not path.is_absolute() and ("/" in first or not shutil.which(first)):
        if not os.access(path, os.X_OK):
            raise click.UsageError(f"{first} is neither a .py file nor executable")
        return Command(AppKind.EXECUTABLE, first, args, path.parent.resolve() / path.name)
    if first.endswith(".py") or not shutil.which(first):
        raise click.UsageError(f"{first}: no such file, command or built-in ({', '.join(BUILT_INS)})")
    return Command(AppKind.EXECUTABLE, first, args)


def code_root(commands: Sequence[Command], chosen: Path | None) -> Path | None:
    folders = [folder for command in commands if (folder := command.folder)]
    if chosen is None:
        return Path(os.path.commonpath(folders)) if folders else None
    for command in commands:
        if command.file and not command.file.is_relative_to(chosen.resolve()):
            raise click.UsageError(f"{command.target} is not inside --code {chosen}")
    return chosen.resolve()


def app_of(command: Command, root: Path | None) -> App:
    if command.file is None or root is None:
        return App(command.kind, command.target, command.args)
    return App(
        command.kind, f"{'./' * (command.kind is AppKind.EXECUTABLE)}{command.file.relative_to(root)}", command.args
    )


def find_inputs(commands: Sequence[Command], named: Iterable[Path], needs: Sequence[Path]) -> list[Path]:
    words = (it for command in commands for word in command.args for it in (word, word.partition("=")[2]))
    paths = [absolute(word) for word in words if os.path.isfile(word)]  # noqa: PTH113  # Path raises on a long word
    paths += [absolute(path) for command in commands for path in command.inputs]
    for path in map(absolute, named):
        paths += itertools.islice(filter(Path.is_file, path.rglob("*")), MOST_INPUTS + 1) if path.is_dir() else [path]
    if len(paths) > MOST_INPUTS:
        raise Error(
            f"a job has at most {MOST_INPUTS:,} input files. Put the folder on the nodes and name it with --needs."
        )
    return [path for path in dict.fromkeys(paths) if not any(map(path.is_relative_to, needs))]


def pack_code(root: Path, commands: Sequence[Command], apart: Iterable[Path]) -> io.BytesIO:
    files = snapshot.collect(root, [it.file for it in commands if it.file], [it for it in apart if it.suffix != ".py"])
    return io.BytesIO(b"".join(archives.stream(archives.members_of(files))))


def upload(client: Client, file: io.BytesIO | io.BufferedReader) -> str:
    """Returns its SHA-256. What the control plane has already is not sent again."""
    file.seek(0)
    sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    try:
        client.get(f"blobs/{sha256}")
    except Refused as refusal:
        if refusal.status != 404:
            raise
        file.seek(0)
        client.call("PUT", f"blobs/{sha256}", file)
    return sha256


def upload_input(client: Client, path: Path, one_machine: bool) -> Input:
    place = locate(path)
    if one_machine and path.stat().st_size > ALWAYS_UPLOADED:
        return Input(place)
    with path.open("rb") as file:
        return Input(place, upload(client, file))
