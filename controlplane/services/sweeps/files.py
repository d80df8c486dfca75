"""Stored sweep files, as the decisions see them."""

import functools
from dataclasses import dataclass

import msgspec

from controlplane.core.sweeps import spec
from controlplane.core.sweeps.recipes import Recipe
from controlplane.core.sweeps.spec import Spec
from controlplane.models import SweepFile


@dataclass(frozen=True)
class Plan:
    text: str
    spec: Spec
    recipes: dict[str, Recipe]
    seed: int


@functools.lru_cache(64)
def plan_of(file_id: int) -> Plan:
    file = SweepFile.objects.get(id=file_id)
    return Plan(file.text, spec.read(file.text), msgspec.convert(file.recipes, dict[str, Recipe]), file.seed)
