"""A trial's command line: W&B's macros, and ours."""

import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from closeranks.messages.job import PARAMS_FILE_MACRO
from controlplane.core.sweeps.document import Entry, advice
from controlplane.core.sweeps.space import Params

_INLINE = re.compile(r"\$\{(?:(envvar|param):([^}]*)|repeat)\}")
_FLAGS: dict[str, Callable[[str, Any], list[str]]] = {
    "${args}": lambda name, value: [f"--{name}={value}"],
    "${args_no_hyphens}": lambda name, value: [f"{name}={value}"],
    "${args_no_equals}": lambda name, value: [f"--{name}", str(value)],
    "${args_no_boolean_flags}": lambda name, value: (
        [f"--{name}"] * value if isinstance(value, bool) else [f"--{name}={value}"]
    ),
    "${args_append_hydra}": lambda name, value: [f"+{name}={value}"],
    "${args_override_hydra}": lambda name, value: [f"++{name}={value}"],
}
_WHOLE = ("${env}", "${interpreter}", "${program}", "${args_json}", PARAMS_FILE_MACRO, *_FLAGS)


def read(
    holder: Entry, program: Entry | None, command: Entry | None, names: Collection[str]
) -> tuple[list[str], dict[str, str]]:
    """The words, with the program filled in, and the variables that they set through `env`."""
    if command is None:
        first = (program or holder.refuse("needs a `program` or a `command`")).text()
        return [first, "${args}"], {}
    if not isinstance(command.content, list):
        command.refuse("must be a list of words, as in [python, train.py, '${args}']")
    words = []
    for entry in command.items():
        word = entry.word()
        if re.fullmatch(r"\$\{[^}]*\}", word) and word not in _WHOLE and not _INLINE.fullmatch(word):
            entry.refuse(f"is {word}, which is no macro. {advice(word, _WHOLE)}")
        # A shell would take it for an empty variable, and every trial would run with the program's defaults.
        if inside := next((it for it in (*_FLAGS, "${args_json}") if it in word and it != word), None):
            entry.refuse(
                f"has {inside} inside it, and that must be a word of its own. "
                """To pass it through a shell, write [sh, -c, 'python train.py "$@"', sh, '${args}']"""
            )
        for kind, name in _INLINE.findall(word):
            if kind == "param" and name not in names:
                entry.refuse(f"names {name!r}, which is no parameter. {advice(name, names)}")
        if word == "${program}":
            word = (program or entry.refuse("is ${program}, but the file has no `program`")).text()
        words.append("python" if word == "${interpreter}" else word)
    variables: dict[str, str] = {}
    while words and (words[0] in ("${env}", "env", "/usr/bin/env") or re.match(r"[A-Za-z_]\w*=", words[0])):
        name, equals, value = words.pop(0).partition("=")
        variables |= {name: value} if equals else {}
    if not words or words[0] in _WHOLE or words[0].startswith("-"):
        command.refuse("must begin with a program")
    return words, variables


def wanted_variables(words: Sequence[str]) -> set[str]:
    return {name for word in words for kind, name in _INLINE.findall(word) if kind == "envvar"}


def with_variables(word: str, variables: Mapping[str, str]) -> str:
    return _INLINE.sub(lambda found: variables[found[2]] if found[1] == "envvar" else found[0], word)


def expand(words: Sequence[str], params: Params, repeat: int, built_in: bool = False) -> Iterator[str]:
    """A parameter that has a place of its own, by `${param:NAME}`, is not given again as an option."""
    placed = {name for word in words for kind, name in _INLINE.findall(word) if kind == "param"}
    options = {name: value for name, value in params.items() if name not in placed}

    def fill(found: re.Match[str]) -> str:
        return str(params[found[2]]) if found[1] == "param" else found[0] if found[1] else str(repeat)

    for word in words:
        if word == "${args}" and built_in:
            for name, value in options.items():
                flags = _FLAGS["${args_no_boolean_flags}"](name.replace("_", "-"), value)
                yield from (flag[len(name) == 1 :] for flag in flags)  # -k, but --seed
        elif word in _FLAGS:
            yield from (flag for name, value in options.items() for flag in _FLAGS[word](name, value))
        else:
            yield json.dumps(params) if word == "${args_json}" else _INLINE.sub(fill, word)
