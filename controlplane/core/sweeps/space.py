"""The points of one context. Each is computed from its number, so a grid is never listed."""

import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from controlplane.core.sweeps.distributions import Distribution, Range, Steps

Params = dict[str, Any]


@dataclass(frozen=True)
class Space:
    parameters: dict[tuple[str, ...], Distribution]  # by their paths through the groups, sorted

    @cached_property
    def size(self) -> int | None:
        sizes = [it.size for it in self.parameters.values()]
        return None if None in sizes else math.prod(filter(None, sizes))

    @cached_property
    def _groups(self) -> dict[tuple[str, ...], set[str]]:
        groups: dict[tuple[str, ...], set[str]] = {(): set()}
        for path in self.parameters:
            for depth, name in enumerate(path):
                groups.setdefault(path[:depth], set()).add(name)
        return groups

    def point(self, values: Iterable[Any]) -> Params:
        params: Params = {}
        for path, value in zip(self.parameters, values, strict=True):
            group = params
            for name in path[:-1]:
                group = group.setdefault(name, {})
            group[path[-1]] = value
        return params

    def values(self, params: Params) -> Iterator[Any]:
        return (_below(params, path) for path in self.parameters)

    def varying(self, params: Params) -> Params:
        """The parameters that can have another value, with dots in the names of nested ones."""
        return {".".join(path): _below(params, path) for path, it in self.parameters.items() if it.size != 1}

    def at(self, number: int) -> Params:
        """Of a grid. The last parameter changes fastest."""
        values = []
        for distribution in reversed(self.parameters.values()):
            assert not isinstance(distribution, Range)
            number, position = divmod(number, distribution.size)
            values.append(distribution.at(position))
        return self.point(reversed(values))

    def draw(self, seed: str) -> Params:
        source = random.Random(seed)
        return self.point(it.draw(source) for it in self.parameters.values() if not isinstance(it, Steps))

    def holds(self, params: Params) -> bool:
        for path, names in self._groups.items():  # a group comes after the one that has it
            group = _below(params, path)
            if not isinstance(group, dict) or group.keys() != names:
                return False
        return all(it.holds(_below(params, path)) for path, it in self.parameters.items())


def _below(tree: Any, path: tuple[str, ...]) -> Any:
    for name in path:
        tree = tree[name]
    return tree
