"""From a context, and what the submitter's machine knows, to the job of each of its trials."""

import posixpath
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from closeranks.messages.job import App, AppKind, Input, Place, Program, Trial
from controlplane.core import placement, submission
from controlplane.core.sweeps import commands
from controlplane.core.sweeps.distributions import Choice
from controlplane.core.sweeps.document import Mistake
from controlplane.core.sweeps.space import Params
from controlplane.core.sweeps.spec import Context, Spec
from controlplane.core.terms import NamedHost, Policy


@dataclass(frozen=True)
class Outline:
    """What a context names on the submitter's machine, and so what its `Source` has to bring."""

    command: list[str]
    example: list[str]  # the command for its first point
    values: list[str]  # of parameters, which are inputs if they name files
    variables: list[str]
    texts: list[str]
    inputs: list[str]
    needs: list[str]
    code: str | None
    python: str | None


@dataclass(frozen=True)
class Source:
    """What a sweep file only names. `code` to `python_required` are as in a job's program."""

    app: App  # with the macros still in its arguments
    code: str | None = None
    code_root: str = Program.code_root
    directory: Place | None = None
    inputs: list[Input] = field(default_factory=list)
    python: str | None = None
    python_required: bool = False
    named_inputs: dict[str, Input] = field(default_factory=dict)  # for the trials with a parameter of that value
    variables: dict[str, str] = field(default_factory=dict)  # for `${envvar:NAME}`, and `env` without a value
    texts: dict[str, str] = field(default_factory=dict)  # of the files that `hostfile` and `map_by` name
    watched: dict[str, str] = field(default_factory=dict)  # the SHA-256 of code that trials read where it is


@dataclass(frozen=True)
class Recipe:
    program: Program  # with the macros still in its arguments
    policy: Policy
    named_inputs: dict[str, Input]
    watched: dict[str, str] = field(default_factory=dict)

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


def make(context: Context, source: Source) -> Recipe:
    """Raises `Mistake`, or what a job with these options would."""
    options, app = context.options, source.app
    if unset := (_variables(context) | commands.wanted_variables(app.args)) - source.variables.keys():
        raise Mistake(f"the variable {min(unset)} is not set where the file is submitted. Set it, or write its value")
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
    return Recipe(program, policy, source.named_inputs, source.watched)


def _texts(context: Context) -> list[str]:
    options = context.options
    return list(filter(None, (options.hostfile, placement.layout_path(options.placement.get("map_by")))))


def _policy(context: Context, source: Source) -> Policy:
    options = context.options
    try:
        if absent := set(_texts(context)) - source.texts.keys():
            raise Mistake(f"{min(absent)} did not come with the sweep file. Submit with `closeranks sweep`")
        if options.hostfile and options.host:
            raise Mistake("name the nodes with either `hostfile` or `host`")
        hosts = placement.parse_hosts(",".join(options.host)) if options.host else []
        hosts = placement.parse_hostfile(source.texts[options.hostfile]) if options.hostfile else hosts
        layout = source.texts.get(placement.layout_path(options.placement.get("map_by")) or "")
    except placement.PlacementError as error:
        raise Mistake(str(error)) from None
    request = placement.Request((options.ranks,), layout=layout, **options.placement)
    return Policy(request, tuple(NamedHost(it.name, it.slots, it.max_slots) for it in hosts), **options.policy)


def outline(spec: Spec, context: Context, built_ins: Collection[str]) -> Outline:
    options, given = context.options, spec.given(spec.point(context.name, 0, spec.seed or 0), 0)
    choices = (it for path, it in context.space.parameters.items() if isinstance(it, Choice) and len(path) == 1)
    return Outline(
        command=context.command,
        example=list(commands.expand(context.command, given, 0, context.command[0] in built_ins)),
        values=[value for it in choices for value in it.values if isinstance(value, str)],
        variables=sorted(_variables(context)),
        texts=_texts(context),
        inputs=options.input,
        needs=options.needs,
        code=options.code,
        python=options.python,
    )


def _variables(context: Context) -> set[str]:
    unset = {name for name, value in context.options.env.items() if value is None}
    return commands.wanted_variables(context.command) | unset
