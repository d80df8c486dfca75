"""Lists of nodes: hostfiles and `--host`."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from controlplane.core.placement.terms import Host, PlacementError

NODE = r"(?:[^\s@]+@)?(?P<node>\w[\w.-]*)"
NUMBER = r"[0-9]{1,9}"

_ENTRY = re.compile(rf"{NODE}(?:\s*:\s*(?P<slots>{NUMBER}))?(?P<settings>(?:\s+[\w-]+\s*=\s*[^\s=]+)*)")
_SETTING = re.compile(r"([\w-]+)\s*=\s*(\S+)")


class Entry(NamedTuple):
    node: str
    slots: int
    max_slots: int | None


def parse_hostfile(text: str) -> list[Host]:
    return _merge((f"line {number} of the hostfile", line) for number, line in lines_of(text))


def parse_hosts(inline: str) -> list[Host]:
    entries = enumerate(map(str.strip, inline.split(",")), start=1)
    return _merge((f"entry {number} of the host list", entry) for number, entry in entries if entry)


def lines_of(text: str) -> Iterator[tuple[int, str]]:
    """The lines that say something, without their comments, numbered as an editor would."""
    for number, line in enumerate(text.splitlines(), start=1):
        if content := line.partition("#")[0].strip():
            yield number, content


def unreadable(where: str, text: str, form: str) -> PlacementError:
    shown = text if len(text) <= 80 else f"{text[:77]}..."
    return PlacementError(f"{where} has {shown!r}, which is not of the form {form}")


def parse_entry(where: str, text: str) -> Entry:
    entry = _ENTRY.fullmatch(text)
    if not entry:
        raise unreadable(where, text, "'host', 'host:N' or 'host slots=N max_slots=M'")
    settings = {"slots": int(entry["slots"])} if entry["slots"] else {}
    for spelling, value in _SETTING.findall(entry["settings"]):
        key = spelling.lower().replace("-", "_")
        if key not in ("slots", "max_slots") or not re.fullmatch(NUMBER, value):
            raise unreadable(where, f"{spelling}={value}", "slots=N or max_slots=N, with N a whole number")
        if key in settings:
            raise PlacementError(f"{where} gives {key} twice")
        settings[key] = int(value)
    return Entry(entry["node"], settings.get("slots", settings.get("max_slots", 1)), settings.get("max_slots"))


def _merge(entries: Iterable[tuple[str, str]]) -> list[Host]:
    hosts: dict[str, Host] = {}
    for where, text in entries:
        name, slots, max_slots = parse_entry(where, text)
        if earlier := hosts.get(name):
            slots += earlier.slots
            if max_slots is None:
                max_slots = earlier.max_slots
            elif earlier.max_slots not in (None, max_slots):
                raise PlacementError(f"{where} gives {name} max_slots={max_slots}, but it had {earlier.max_slots}")
        if max_slots is not None and slots > max_slots:
            raise PlacementError(f"{where} brings {name} to slots={slots}, which is above its max_slots={max_slots}")
        hosts[name] = Host(name, slots, max_slots)
    if not hosts:
        raise PlacementError("no host is listed; name at least one")
    return list(hosts.values())
