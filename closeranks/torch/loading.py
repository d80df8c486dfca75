"""A DataLoader's batches from any place in an epoch, without loading those before it.

Three things make that exact: the epoch's order comes from one seed, a worker seeds each batch afresh, and starting the
workers draws nothing from the program's generators. Without workers a batch draws from the program's own generators,
which the checkpoint holds.
"""

from __future__ import annotations

import hashlib
import itertools
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, get_worker_info

from closeranks.torch.state import borrowing, seed_globals


def mix(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def check(loader: object) -> None:
    if getattr(type(loader), "__iter__", None) is not DataLoader.__iter__:
        raise TypeError(f"batches takes torch's DataLoader, not a {type(loader).__qualname__}: loop with range instead")
    if isinstance(loader.dataset, IterableDataset):  # type: ignore[attr-defined]
        raise TypeError(
            "an IterableDataset cannot be resumed in mid-epoch. Loop over its loader inside training.range(epochs), "
            "and a replacement redoes the epoch"
        )


def draw_seed(loader: Any, place: object) -> int:
    """One draw from torch's generator, as the loader itself would make, so that dropout sees the same numbers."""
    if loader.generator is not None:
        return mix(loader.generator.initial_seed(), place)
    return int(torch.empty((), dtype=torch.int64).random_())


def sampler_of(loader: Any) -> Any:
    """The one that shuffles, which may be inside a BatchSampler."""
    outer = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return outer if hasattr(outer, "set_epoch") else getattr(outer, "sampler", outer)


def order_of(loader: Any, seed: int, place: object) -> list[Any]:
    """The indices of each batch. A sampler's own generator is never advanced, so it needs no restoring."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    own = getattr(sampler_of(loader), "generator", None)
    generators = [own] if isinstance(own, torch.Generator) else []
    with borrowing(generators):
        for generator in generators:
            generator.manual_seed(mix(generator.initial_seed(), place))
        seed_globals(seed)
        return list(itertools.islice(sampler, len(loader)))


def fingerprint(loader: Any, order: list[Any]) -> int:
    """Takes in a Subset's indices, which an unseeded `random_split` draws anew in each process."""
    chosen = loader.dataset.indices if isinstance(loader.dataset, Subset) else []
    samples = order[:: len(order) // 16 + 1], [int(index) for index in chosen[:16]]
    return zlib.crc32(repr(samples).encode())


class Batches:
    """A dataset whose items are whole batches of the user's."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self._collate, self._batched = loader.dataset, loader.collate_fn, loader.batch_sampler is not None

    def __getitem__(self, key: tuple[int | None, Any]) -> Any:
        seed, indices = key
        if seed is not None:
            seed_globals(seed)
        if not self._batched:
            return self._collate(self.dataset[indices])
        together = getattr(self.dataset, "__getitems__", None)
        return self._collate(together(indices) if together else [self.dataset[index] for index in indices])


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_worker(users_own: Any, worker: int) -> None:
    info = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # the user's code expects its own there
    if users_own is not None:
        users_own(worker)


class Resumable:
    """A twin of the user's loader. It is kept from epoch to epoch, as its persistent workers are."""

    def __init__(self, loader: Any) -> None:
        self._keys: list[tuple[int | None, Any]] = []
        names = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
        self._twin = DataLoader(
            Batches(loader),
            batch_size=None,
            sampler=self._keys,
            collate_fn=_as_it_is,
            worker_init_fn=partial(_start_worker, loader.worker_init_fn),
            generator=torch.Generator(),
            persistent_workers=loader.persistent_workers,
            **{name: getattr(loader, name) for name in names},
        )

    def load(self, order: list[Any], first: int, seed: int) -> Iterator[Any]:
        workers = self._twin.num_workers
        self._keys[:] = [(mix(seed, at) if workers else None, order[at]) for at in range(first, len(order))]
        self._twin.generator.manual_seed(seed)
        batches: Iterator[Any] = iter(self._twin)
        return batches
