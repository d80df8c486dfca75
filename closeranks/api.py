"""The calls that a training program makes. docs/library.md is their manual."""

from __future__ import annotations

import atexit
import operator
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np

from closeranks import exchanges, reductions, supervisor
from closeranks.errors import Error, Mismatch
from closeranks.gang import Gang, sign
from closeranks.messages.ending import Ending
from closeranks.results import Array
from closeranks.session import RankSession, Session

T = TypeVar("T")
METRIC_NAME_LIMIT = 200
_BARRIER = sign("barrier()")


class _NoSession:
    def __getattr__(self, name: str) -> NoReturn:
        raise Error("call closeranks.init() first")


_session: Session = _NoSession()  # type: ignore[assignment]


def init() -> None:
    """Join the job, or make a world of one under plain `python`. Calling it again does nothing."""
    global _session
    if not isinstance(_session, Session):
        _session = RankSession() if supervisor.supervised() else Session()
        atexit.register(_at_exit)


def _at_exit() -> None:
    # Closeranks' own launcher knows the exit status, and decides by that. This is for `python` under a shell script.
    try:
        conclude(clean=not hasattr(sys, "last_value"))
    except Mismatch as error:
        supervisor.die(Ending.MISMATCH, str(error))


def conclude(clean: bool) -> None:
    """For the launcher: the program has ended."""
    atexit.unregister(_at_exit)
    if clean and isinstance(_session, Session):
        _session.leave()


def finalize() -> None:
    """Make no more collective calls. A clean exit implies it."""
    _session.finalize()


def fail(reason: str) -> NoReturn:
    """End the whole job as failed, with this reason and no retry."""
    if supervisor.supervised():
        supervisor.die(Ending.GAVE_UP, str(reason))
    sys.exit(str(reason))


def rank() -> int:
    return _session.gang.rank


def world_size() -> int:
    return _session.gang.size


def local_rank() -> int:
    """This rank's place among the job's ranks on its node."""
    return _session.local_rank


def node_name() -> str:
    return _session.node_name


def attempt() -> int:
    """How many processes have held this rank before this one."""
    return _session.attempt


def version() -> int:
    """The number of checkpoints so far."""
    return _session.gang.version


def output_dir() -> Path:
    """This rank's own folder. It outlives the process, and is merged with the others' when the job ends."""
    return _session.output_dir()


def log(**metrics: Any) -> None:
    """Record numbers for the job's charts. A replay does not record them twice."""
    for name, value in metrics.items():
        if not hasattr(value, "__float__") or len(name) > METRIC_NAME_LIMIT:
            raise TypeError(
                f"a metric is a number with a name of up to {METRIC_NAME_LIMIT} characters: {name}={value!r}"
            )
        metrics[name] = float(value)
    _session.log(metrics)


def load_checkpoint() -> tuple[int, Any, Any]:
    """The version to go on from, with its global and its local state: `(0, None, None)` on a fresh job."""
    return _session.load_checkpoint()


def checkpoint(state: object, local: object = None, lazy: bool = False) -> None:
    """Mark a point to recover from. `state` must be equal on all ranks; `local` is this rank's own.

    A lazy checkpoint is copied only now and then, and a replacement redoes the steps since the last copy.
    """
    _session.checkpoint(state, local, lazy)


def _rank_of(gang: Gang, name: str, value: int) -> int:
    if not 0 <= operator.index(value) < gang.size:
        raise ValueError(f"{name}={value} is not a rank: the ranks are 0 to {gang.size - 1}")
    return int(value)


def _as_array(call: str, x: object) -> Array:
    if not isinstance(x, np.ndarray | np.generic | list | tuple) or isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{call} takes a NumPy array or a number, not a {type(x).__qualname__}")
    return np.asarray(x)


def allreduce(x: Any, op: str = "sum", prepare: Callable[[Any], Any] | None = None) -> Any:
    """Combine `x` over all ranks. An array is changed in place and returned.

    `prepare(x)` fills in or returns this rank's part. A replacement skips it where the result is already known.
    """
    gang = _session.gang
    if type(x) is np.ndarray:
        return reductions.allreduce_array(gang, x, op, prepare)
    if type(x) in reductions.NUMBERS:
        return reductions.combine_numbers(gang, "allreduce({})", x, op, prepare)
    result = reductions.allreduce_array(gang, _as_array("allreduce", x), op, prepare)
    return result[()] if isinstance(x, np.generic) else result


def reduce(x: Any, op: str = "sum", root: int = 0) -> Any:
    """As `allreduce`, for the root alone. The others get None and keep their `x`."""
    gang = _session.gang
    root = _rank_of(gang, "root", root)
    if type(x) in reductions.NUMBERS:
        number = reductions.combine_numbers(gang, f"reduce({{}}, root={root})", x, op)
        return number if gang.rank == root else None
    result = reductions.reduce_array(gang, _as_array("reduce", x), op, root)
    return result[()] if result is not None and isinstance(x, np.generic) else result


def reduce_scatter(x: Any, op: str = "sum") -> Array:
    """Combine `x` over all ranks, and return this rank's part of it as `numpy.array_split` would cut it."""
    return reductions.reduce_scatter(_session.gang, _as_array("reduce_scatter", x), op)


def broadcast(x: Any = None, root: int = 0) -> Any:
    """Return the root's `x` on every rank. What the others pass is ignored."""
    gang = _session.gang
    return exchanges.broadcast(gang, x, _rank_of(gang, "root", root))


def allgather(x: T) -> list[T]:
    """Return every rank's `x`, by rank."""
    return exchanges.allgather(_session.gang, x)


def alltoall(items: Sequence[Any] | Array) -> list[Any]:
    """Send `items[r]` to rank r. Returns what each rank sent to this one, by rank."""
    return exchanges.alltoall(_session.gang, list(items))


def rotate(x: Any, shift: int = 1, *, to: int | None = None) -> Any:
    """Send `x` to the rank `shift` places on, or to rank `to`, and return what this rank receives."""
    gang = _session.gang
    return exchanges.rotate(gang, x, _rank_of(gang, "to", (gang.rank + shift) % gang.size if to is None else to))


def barrier() -> None:
    """Wait until every rank has got here."""
    gang = _session.gang
    gang.enter()
    gang.gather(_BARRIER)
