import enum

from django.db import models


def choices(kind: type[enum.Enum]) -> list[tuple[str, str]]:
    return [(member.value, member.value.replace("_", " ")) for member in kind]


def one_of(name: str, field: str, kind: type[enum.Enum], blank: bool = False) -> models.CheckConstraint:
    values = [member.value for member in kind] + [""] * blank
    return models.CheckConstraint(name=name, condition=models.Q(**{f"{field}__in": values}))
