"""From a context, and what the submitter's machine knows, to the job of each of its trials."""

import json
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from closeranks.messages.job import App, AppKind, Input, Place, Program, Trial
from controlplane.core import placement, submission
from controlplane.core.submission import Invalid
from controlplane.core.sweeps import commands
from controlplane.core.sweeps.space import Params
from controlplane.core.sweeps.spec import Context, Spec
from controlplane.core.terms import NamedHost, Policy


@dataclass(frozen=True)
class Source:
    """What a sweep file only names. `code` to `python_required` are as in a job's program."""

    app: App | None = None  # with the macros still in its arguments; None: as the command reads, within `code`
    code: str | None = None
    code_root: str = Program.code_root
    directory: Place | None = None
    inputs: list[Input] = field(default_factory=list)
    python: str | None = None
    python_required: bool = False
    named_inputs: dict[str, Input] = field(default_factory=dict)  # for the trials with a parameter of that value
    variables: dict[str, str] = field(default_factory=dict)  # for `${envvar:NAME}`, and `env` without a value
    texts: dict[str, str] = field(default_factory=dict)  # of the files that `hostfile` and `map_by` name


@dataclass(frozen=True)
class Recipe:
    program: Program  # with the macros still in its arguments
    policy: Policy
    named_inputs: dict[str, Input]

    def program_for(self, spec: Spec, params: Params, repeat: int) -> Program:
        given, app = spec.given(params, repeat), self.program.apps[0]
        named = (self.named_inputs.get(value) for value in given.values() if isinstance(value, str))
        return replace(
            self.program,
            apps=[replace(app, args=list(commands.expand(app.args, given, repeat, app.kind is AppKind.BUILT_IN)))],
            inputs=list(dict.fromkeys([*self.program.inputs, *filter(None, named)])),
            trial=Trial(given, repeat, spec.goal.metric if spec.goal else None),
        )

    @property
    def inputs(self) -> list[Input]:
        return [*self.program.inputs, *self.named_inputs.values()]


def make(context: Context, source: Source, built_ins: Collection[str]) -> Recipe:
    """Raises `Invalid`."""
    options = context.options
    wanted = commands.wanted_variables(context.command) | {name for name, it in options.env.items() if it is None}
    if unset := wanted - source.variables.keys():
        raise Invalid(
            f"the variable {min(unset)} is not set where the file is submitted, so write its value in the file"
        )
    app = source.app or _read_app([commands.with_variables(it, source.variables) for it in context.command], built_ins)
    if app.kind is AppKind.SCRIPT and not source.code:
        raise Invalid(f"{app.target} needs its code: upload that with the file, or submit with `closeranks sweep`")
    if commands.wanted_variables(app.args) - wanted:
        raise Invalid("the source's arguments use a variable that the file's command does not")
    directory = source.directory.path if source.directory else source.code_root
    program = Program(
        apps=[replace(app, args=[commands.with_variables(word, source.variables) for word in app.args])],
        code=source.code,
        code_root=source.code_root,
        directory=source.directory,
        inputs=source.inputs,
        needs=[posixpath.normpath(posixpath.join(directory, path)) for path in options.needs],
        python=source.python or (None if app.kind is AppKind.BUILT_IN else options.python),
        python_required=source.python_required or options.python is not None,
        env={name: source.variables[name] if value is None else value for name, value in options.env.items()},
        **options.program,
    )
    policy = submission.accept(
        replace(program, inputs=[*source.inputs, *source.named_inputs.values()]), _policy(context, source)
    )
    return Recipe(program, policy, source.named_inputs)


def named_texts(context: Context) -> list[str]:
    options = context.options
    return list(filter(None, (options.hostfile, placement.layout_path(options.placement.get("map_by")))))


def _policy(context: Context, source: Source) -> Policy:
    options = context.options
    try:
        if absent := set(named_texts(context)) - source.texts.keys():
            raise Invalid(f"{min(absent)} did not come with the sweep file. Submit with `closeranks sweep`")
        if options.hostfile and options.host:
            raise Invalid("name the nodes with either `hostfile` or `host`")
        hosts = placement.parse_hosts(",".join(options.host)) if options.host else []
        hosts = placement.parse_hostfile(source.texts[options.hostfile]) if options.hostfile else hosts
        layout = source.texts.get(placement.layout_path(options.placement.get("map_by")) or "")
    except placement.PlacementError as error:
        raise Invalid(str(error)) from None
    request = placement.Request((options.ranks,), layout=layout, **options.placement)
    return Policy(request, tuple(NamedHost(it.name, it.slots, it.max_slots) for it in hosts), **options.policy)


def _read_app(words: Sequence[str], built_ins: Collection[str]) -> App:
    """With no files to look at, the words alone must say what kind of program they name."""
    first, *args = words
    if re.fullmatch("python3?", first) and args and (args[0] == "-m" or args[0].endswith(".py")):
        first, *args = args
    if first == "-m" and args:
        return App(AppKind.MODULE, args[0], args[1:])
    if first.endswith(".py"):
        return App(AppKind.SCRIPT, posixpath.normpath(first), args)
    return App(AppKind.BUILT_IN if first in built_ins else AppKind.EXECUTABLE, first, args)


def label(context: str, params: Params) -> str:
    """A point in a few words, as in `sarsa lr=0.1 decay=0.9`."""
    pairs = (
        f"{name}={value if isinstance(value, str) and value else json.dumps(value)}" for name, value in params.items()
    )
    return " ".join(filter(None, (context, *pairs)))
