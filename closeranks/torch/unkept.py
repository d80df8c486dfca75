"""Finds what moves on from step to step and was not passed to Training, long before a fault would lose it.

A replacement would start such a thing afresh, and after a gang restart the ranks would even agree on the wrong result.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from closeranks.errors import Error
from closeranks.torch.loading import Batches

WRAPPERS_DEEP = 3  # as from a SequentialLR, through its list, to the schedulers whose state it keeps
_LOST = "this {name} goes on from step to step, but a replacement would start it afresh: "
_PASS_IT = "pass it to Training, which is made once, before the first loop"
_ITERATE = "take the batches from training.steps(loader, count) or training.batches(loader)"


@dataclass
class _Suspect:
    count: int
    epoch: object = None  # of an iterator. With persistent workers, one serves all epochs
    moved: bool = False  # in the last version

    def on_step(self, *arguments: object) -> None:
        self.count += 1


class Unkept:
    """The optimizers, schedulers and loaders' iterators that exist now, but for those within the kept things."""

    def __init__(self, kept: Iterable[Any]) -> None:
        self._suspects: weakref.WeakKeyDictionary[Any, _Suspect] = weakref.WeakKeyDictionary()
        held = _within([*kept])
        for thing in gc.get_objects():
            if not issubclass(type(thing), (Optimizer, LRScheduler, _BaseDataLoaderIter)) or id(thing) in held:
                continue
            if not isinstance(getattr(thing, "_dataset", None), Batches):
                self._suspects[thing] = suspect = _Suspect(_count_of(thing), getattr(thing, "_sampler_iter", None))
                if isinstance(thing, Optimizer) and thing.state:
                    thing.register_step_post_hook(suspect.on_step)

    def check(self) -> None:
        """Once in each version."""
        for thing, suspect in self._suspects.items():
            if isinstance(thing, _BaseDataLoaderIter):
                # One that is drawn from only now and then is for a look at validation data.
                moved = _count_of(thing) > suspect.count and thing._sampler_iter is suspect.epoch
                if moved and suspect.moved:
                    raise Error(_LOST.format(name="iterator over a DataLoader") + _ITERATE)
                suspect.count, suspect.epoch, suspect.moved = _count_of(thing), thing._sampler_iter, moved
            elif _count_of(thing) != suspect.count:
                raise Error(_LOST.format(name=type(thing).__qualname__) + _PASS_IT)


def _count_of(thing: Any) -> int:
    """An optimizer has no count of its own, and so stays at 0 while its hook counts."""
    return int(getattr(thing, "_num_yielded", None) or getattr(thing, "last_epoch", 0))


def _within(things: list[Any]) -> set[int]:
    found = {id(thing) for thing in things}
    for _ in range(WRAPPERS_DEEP):
        things = [part for thing in things for part in _parts_of(thing)]
        found.update(map(id, things))
    return found


def _parts_of(thing: Any) -> Iterable[Any]:
    if isinstance(thing, list | tuple):
        return thing
    if not hasattr(type(thing), "load_state_dict"):
        return ()
    # A scheduler points to its optimizer, and does not keep it.
    parts = getattr(thing, "__dict__", {})
    return [part for name, part in parts.items() if not (name == "optimizer" and isinstance(thing, LRScheduler))]
