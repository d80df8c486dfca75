"""What a sweep file asks for. `read` raises `Mistake`, with the line, for all that is wrong with one."""

import enum
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from controlplane.core.sweeps import commands, distributions, document, hyperband, options
from controlplane.core.sweeps.distributions import Choice, Distribution
from controlplane.core.sweeps.document import Entry
from controlplane.core.sweeps.hyperband import Hyperband
from controlplane.core.sweeps.options import Options
from controlplane.core.sweeps.space import Params, Space

MOST_TRIALS, MOST_CONTEXTS, MOST_PARAMETERS, MOST_REPEATS = 10_000_000, 500, 500, 1000
MOST_VALUES = 500_000
MOST_POINT_CHARACTERS = 100_000  # Linux takes no argument above 128 KiB
_REMARKS = ("description", "project", "entity", "apiVersion", "kind", "controller")
_OF_A_CONTEXT = ("fixed", "parameters", "program", "command", "description", *options.KEYS)
_OF_A_SWEEP = (
    *("name", "program", "command", "method", "metric", "parameters", "early_terminate", "run_cap"),
    *("contexts", "repeats", "repeat_as", "parallel", "seed", *options.KEYS, *_REMARKS),
)


class Method(enum.StrEnum):
    GRID = "grid"
    RANDOM = "random"
    BAYES = "bayes"


@dataclass(frozen=True)
class Goal:
    metric: str
    maximize: bool = False
    target: float | None = None

    def score(self, value: float | None) -> float:
        """Lower is better, and a diverged value is worst."""
        return math.inf if value is None or not math.isfinite(value) else -value if self.maximize else value

    def is_met_by(self, value: float | None) -> bool:
        return self.target is not None and self.score(value) <= self.score(self.target)


@dataclass(frozen=True)
class Context:
    name: str  # empty in a file without contexts
    space: Space
    command: list[str]
    options: Options
    most_points: int | None  # None: it goes on until it is stopped


@dataclass(frozen=True)
class Spec:
    name: str | None
    method: Method
    goal: Goal | None
    contexts: dict[str, Context]
    repeats: int
    repeat_as: str | None  # the parameter that carries the repeat's number
    parallel: int | None
    seed: int | None
    hyperband: Hyperband | None

    def point(self, context: str, number: int, seed: int) -> Params:
        space = self.contexts[context].space
        return space.at(number) if self.method is Method.GRID else space.draw(f"{seed} {number} {context}")

    def given(self, params: Params, repeat: int) -> Params:
        """The parameters as the program gets them."""
        return params | {self.repeat_as: repeat} if self.repeat_as else params


def read(text: str) -> Spec:
    root = document.read(text)
    top = _settings(root, _OF_A_SWEEP)
    method = Method(top["method"].choice(list(Method))) if "method" in top else Method.GRID
    goal = _goal(top["metric"]) if "metric" in top else None
    if goal is None and (needy := top["method"] if method is Method.BAYES else top.get("early_terminate")):
        needy.refuse("needs a `metric`, as in {name: loss, goal: minimize}")
    repeats = top["repeats"].whole(1, MOST_REPEATS) if "repeats" in top else 1
    repeat_as = "seed" if "repeats" in top else None
    if named := root.mapping().get("repeat_as"):
        repeat_as = None if named.content in (None, False) else named.text(200)
    contexts = {it.name: it for it in _contexts(root, top, method, repeat_as)}
    if repeats > 1 and any(it.most_points is None for it in contexts.values()):
        top["repeats"].refuse("needs a `run_cap`, since all points run once before any runs again")
    if (total := repeats * sum(it.most_points or 0 for it in contexts.values())) > MOST_TRIALS:
        count = f"{total:,}" if total < 10**15 else "over 10^15"
        (top.get("run_cap") or top.get("parameters") or top["contexts"]).refuse(
            f"makes {count} trials, and the limit is {MOST_TRIALS:,}. "
            "Use fewer values, or `method: random` with a `run_cap`"
        )
    return Spec(
        name=top["name"].text(200) if "name" in top else None,
        method=method,
        goal=goal,
        contexts=contexts,
        repeats=repeats,
        repeat_as=repeat_as,
        parallel=top["parallel"].whole(1) if "parallel" in top else None,
        seed=top["seed"].whole(0, 2**63 - 1) if "seed" in top else None,
        hyperband=hyperband.read(top["early_terminate"]) if "early_terminate" in top else None,
    )


def _settings(entry: Entry, known: tuple[str, ...]) -> dict[str, Entry]:
    """An option may be spelt with hyphens, as on the command line. A key with nothing after it says nothing."""
    given = {key.replace("-", "_"): it for key, it in entry.mapping().items()}
    return {key: it for key, it in replace(entry, content=given).mapping(known).items() if it.content is not None}


def _goal(entry: Entry) -> Goal:
    given = _settings(entry, ("name", "goal", "target", "impute", "impute_while_running"))
    return Goal(
        entry.required("name").text(200),
        "goal" in given and given["goal"].choice(("minimize", "maximize")) == "maximize",
        given["target"].number() if "target" in given else None,
    )


def _contexts(root: Entry, top: Mapping[str, Entry], method: Method, repeat_as: str | None) -> Iterator[Context]:
    named = top["contexts"].mapping() if "contexts" in top else {"": Entry("", root.line, None)}
    if not 0 < len(named) <= MOST_CONTEXTS:
        top["contexts"].refuse(f"must name from 1 to {MOST_CONTEXTS} contexts")
    cap, grid = top["run_cap"].whole(1) if "run_cap" in top else None, method is Method.GRID
    shared = dict(_parameters(top.get("parameters"), (), grid))
    listed = 0
    for name, entry in sorted(named.items()):
        if "contexts" in top and not 0 < len(name) <= 100:
            entry.refuse("must have a name of 1 to 100 characters")
        own = {} if entry.content is None else _settings(entry, _OF_A_CONTEXT)
        parameters = shared
        for overriding in (dict(_parameters(own.get("parameters"), (), grid)), dict(_fixed(own.get("fixed"), ()))):
            groups = {path[:depth] for path in overriding for depth in range(len(path))}
            parameters = {
                path: it
                for path, it in parameters.items()
                if path not in groups and not any(path[:depth] in overriding for depth in range(len(path)))
            } | overriding
        if not parameters and "contexts" not in top and "repeats" not in top:
            root.refuse("needs `parameters`, with at least one")
        if len(parameters) > MOST_PARAMETERS:
            entry.refuse(f"has more than {MOST_PARAMETERS} parameters")
        listed += sum(it.size for it in parameters.values() if isinstance(it, Choice))
        if listed > MOST_VALUES:
            top["contexts"].refuse(f"have more than {MOST_VALUES:,} listed values between them")
        names = {path[0] for path in parameters}
        if repeat_as in names:
            (top.get("repeat_as") or top["repeats"]).refuse(
                f"gives each trial its repeat as `{repeat_as}`, which is a parameter already. "
                "Take that out, or name another with `repeat_as`"
            )
        # The sweep's command need not fit a program that it does not name.
        shared_command = top.get("command")
        if "program" in own and shared_command and all(it.content != "${program}" for it in shared_command.items()):
            shared_command = None
        program, command = own.get("program") or top.get("program"), own.get("command") or shared_command
        words, variables = commands.read(entry, program, command, sorted(names | set(filter(None, [repeat_as]))))
        chosen, space = options.read(top, own), Space(dict(sorted(parameters.items())))
        most = min(filter(None, (cap, space.size)), default=None)
        if cap is None and not grid and (most or 0) > MOST_TRIALS:
            most = None
        yield Context(name, space, words, replace(chosen, env=chosen.env | variables), most)


def _parameters(
    group: Entry | None, path: tuple[str, ...], grid: bool
) -> Iterator[tuple[tuple[str, ...], Distribution]]:
    for name, entry in _members(group):
        if isinstance(entry.content, dict) and "parameters" in entry.content:
            yield from _parameters(entry.mapping(["parameters"])["parameters"], (*path, name), grid)
        else:
            yield (*path, name), _bounded(entry, distributions.read(entry, grid))


def _fixed(group: Entry | None, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Distribution]]:
    for name, entry in _members(group):
        if isinstance(entry.content, dict) and entry.content:
            yield from _fixed(entry, (*path, name))
        else:
            yield (*path, name), _bounded(entry, Choice([entry.plain()]))


def _members(group: Entry | None) -> Iterator[tuple[str, Entry]]:
    for name, entry in group.mapping().items() if group else ():
        yield (name, entry) if name else entry.refuse("must have a name")


def _bounded(entry: Entry, distribution: Distribution) -> Distribution:
    if isinstance(distribution, Choice) and any(
        len(json.dumps(it)) > MOST_POINT_CHARACTERS for it in distribution.values
    ):
        entry.refuse(
            f"has a value of over {MOST_POINT_CHARACTERS:,} characters. Put it in a file, and give the file's name"
        )
    return distribution
