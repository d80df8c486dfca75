"""Who may do what. A viewer reads, an operator submits and controls their own, and an admin controls all."""

import enum
from typing import Protocol

from django.contrib.auth.models import User

from controlplane.services.errors import Refusal


class Role(enum.StrEnum):
    """Each may do all that the one before it may."""

    VIEWER = "viewer"
    OPERATOR = "operator"
    ADMIN = "admin"


class Owned(Protocol):
    """A job or a sweep."""

    @property
    def owner_id(self) -> int: ...


def role_of(user: User) -> Role:
    return Role.ADMIN if user.is_superuser else Role.OPERATOR if user.is_staff else Role.VIEWER


def assign(user: User, role: Role) -> None:
    """Django's own two flags hold the role, so its `createsuperuser` makes an admin."""
    user.is_superuser, user.is_staff = role is Role.ADMIN, role is not Role.VIEWER


def has(user: User, role: Role) -> bool:
    ladder = list(Role)
    return ladder.index(role_of(user)) >= ladder.index(role)


def require(user: User, role: Role) -> None:
    if not has(user, role):
        who = "an admin" if role is Role.ADMIN else "an operator or an admin"
        raise Refusal(403, f"only {who} may do that, and {user.username}'s role is {role_of(user)}")


def may_control(user: User, owned: Owned) -> bool:
    return has(user, Role.OPERATOR if owned.owner_id == user.id else Role.ADMIN)


def require_control(user: User, owned: Owned) -> None:
    require(user, Role.OPERATOR)
    if not may_control(user, owned):
        what = type(owned).__name__.lower()
        raise Refusal(403, f"this {what} is another user's, and only they or an admin may do that")
