"""What a job must be to be accepted."""

import math
import posixpath
import re
from collections.abc import Iterator
from dataclasses import replace

from closeranks.messages.job import MOST_INPUTS, AppKind, Place, Program
from controlplane.core import placement
from controlplane.core.terms import Policy

MOST_RANKS = 10_000
MOST_DRILLS = 10_000
LARGEST = 2**31 - 1


class Invalid(ValueError):
    """The request cannot be carried out as it stands. The text says why."""


def accept(program: Program, policy: Policy) -> Policy:
    """The policy with its defaults filled in. Raises `Invalid`."""
    try:
        placement.check(policy.placement)
    except placement.PlacementError as error:
        raise Invalid(str(error)) from None
    for problem in _problems(program, policy):
        raise Invalid(problem)
    if policy.devices_per_rank is None and all(app.kind is AppKind.BUILT_IN for app in program.apps):
        return replace(policy, devices_per_rank=0)
    return policy


def needs(program: Program) -> tuple[Place, ...]:
    """What a node must see to take one of this job's ranks."""
    python = [Place(program.python)] if program.python and program.python_required else []
    return (*map(Place, program.needs), *(given.place for given in program.inputs if given.sha256 is None), *python)


def _problems(program: Program, policy: Policy) -> Iterator[str]:
    counts = policy.placement.counts
    if len(counts) != len(program.apps):
        yield f"there are {len(program.apps)} apps but {len(counts)} counts of ranks"
    if sum(counts) > MOST_RANKS:
        yield f"a job has at most {MOST_RANKS:,} ranks"
    if policy.min_ranks is not None and not (len(counts) == 1 and 1 <= policy.min_ranks <= counts[0]):
        yield "-n MIN:MAX is for a job of one app, with MIN from 1 to MAX"
    if policy.min_ranks is not None and policy.placement.layout is not None:
        yield "-n MIN:MAX cannot go with a file that places every rank"
    if shape := policy.shape:
        each = shape.per_node if isinstance(shape.per_node, int) else 1
        if not (1 <= shape.fewest_nodes <= shape.most_nodes and 1 <= each * shape.most_nodes <= MOST_RANKS):
            yield f"--nnodes and --nproc-per-node count from 1, with MIN first, up to {MOST_RANKS:,} ranks in all"
        if len(counts) > 1 or policy.min_ranks is not None or policy.placement.map_by or policy.placement.rank_by:
            yield "a number of nodes goes with one app, and with no -n MIN:MAX, --map-by or --rank-by"
    if len({host.name for host in policy.hosts if host.slots >= 0}) < len(policy.hosts):
        yield "a host is listed twice, or has a negative number of slots"
    if len(program.inputs) + len(program.needs) > MOST_INPUTS or len(program.drills) > MOST_DRILLS:
        yield f"a job has at most {MOST_INPUTS:,} inputs and {MOST_DRILLS:,} drills; name a large folder with --needs"
    for drill in program.drills:
        if min(drill.rank, drill.version, drill.call, drill.attempt) < 0:
            yield f"--kill {drill} has a negative number"
        if all(counts) and drill.rank >= sum(counts):
            yield f"--kill {drill} names rank {drill.rank}, but the ranks are 0 to {sum(counts) - 1}"

    amounts = {
        "--retries": policy.retries,
        "--devices-per-rank": policy.devices_per_rank,
        "--hang-timeout": policy.hang_timeout_s,
        "--grace": program.grace_s,
        "--store-every": program.store_every_s,
        "--record-budget": program.record_budget >> 20,
    }
    for option, amount in amounts.items():
        if amount is not None and not (math.isfinite(amount) and 0 <= amount <= LARGEST):
            yield f"{option} must be a number from 0 to {LARGEST}"
    if policy.hang_timeout_s == 0:
        yield "--hang-timeout must be more than 0"
    if abs(policy.priority) > LARGEST:
        yield "--priority is out of range"

    paths = [program.code_root, *program.needs, *(given.place.path for given in program.inputs)]
    paths += filter(None, (program.python, program.directory.path if program.directory else None))
    for path in paths:
        if not path.startswith("/") or posixpath.normpath(path) != path:
            yield f"{path!r} is not a plain absolute path"
    for app in program.apps:
        if not app.target:
            yield "an app has no program"
        if app.kind is AppKind.SCRIPT and (not program.code or app.target[:1] == "/" or ".." in app.target.split("/")):
            yield f"the script {app.target} must be a path inside the job's code"
    for name in (*program.env, *program.inherited):
        if not re.fullmatch(r"[A-Za-z_]\w*", name) or name.startswith("CLOSERANKS_"):
            yield f"--env cannot set {name!r}"
    words = [*paths, *program.env.values(), *(word for app in program.apps for word in (app.target, *app.args))]
    words += program.inherited.values()
    words += [program.torchrun.run_id, program.torchrun.role] if program.torchrun else []
    if any(re.search("[\0\ud800-\udfff]", word) for word in words):
        yield "a path, argument or value has a NUL character, or is not UTF-8"
