"""One's own password and tokens, and the users."""

from typing import cast

import msgspec
from django.contrib.auth.models import User
from django.http import HttpRequest

from controlplane.services import accounts, paging, roles
from controlplane.services.roles import Role
from dashboard.pages.parts import Context, Fragment, Page
from dashboard.pages.queries import Text, neighbours, query_of

ROWS_PER_PAGE = 50


class Query(msgspec.Struct):
    cursor: Text = ""


class Since(msgspec.Struct, frozen=True):
    """No change of an account is announced, so the browser that has made one asks for a new read."""

    changed_at: float = 0


def build_own(request: HttpRequest) -> Page:
    user, cursor = cast(User, request.user), query_of(request, Query).cursor

    def tokens(wish: Since) -> Context:
        found = paging.page(accounts.tokens_of(user), cursor, ROWS_PER_PAGE)
        return {"rows": [(it, accounts.is_homes_own(it)) for it in found.rows], **neighbours(request, found.cursor)}

    parts = {"accounts": Fragment("tokens", tokens, topics=(), wish=Since())}
    return Page("account", parts, {"role": roles.role_of(user)}, audience=(user.id, roles.role_of(user)))


def build_users(request: HttpRequest) -> Page:
    everyone, cursor = accounts.users_for(cast(User, request.user)), query_of(request, Query).cursor

    def users(wish: Since) -> Context:
        found = paging.page(everyone, cursor, ROWS_PER_PAGE)
        rows = [(it, roles.role_of(it)) for it in found.rows]
        return {"rows": rows, "roles": list(Role), **neighbours(request, found.cursor)}

    return Page("users", {"accounts": Fragment("users", users, topics=(), wish=Since())}, {"roles": list(Role)})
