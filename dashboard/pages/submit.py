"""The forms that submit a built-in, a script or a sweep. The browser sends them to the API."""

import argparse
from dataclasses import dataclass
from typing import cast

import msgspec
from django.contrib.auth.models import User
from django.http import HttpRequest

from controlplane.core.submission import MOST_RANKS
from controlplane.core.terms import Policy
from controlplane.services import commands, roles
from controlplane.services.errors import Refusal
from controlplane.services.roles import Role
from dashboard.pages.parts import Page
from dashboard.pages.queries import Text, query_of

KINDS = {"script": "Script", **{name: name for name in commands.BUILT_IN_NAMES}, "sweep": "Sweep"}


class Query(msgspec.Struct):
    kind: Text = "script"


@dataclass(frozen=True)
class Option:
    label: str
    flag: str  # empty for one that goes by its position
    called: str  # in the parser's messages
    help: str
    default: str
    choices: list[str]
    required: bool
    is_file: bool


def _option(action: argparse.Action) -> Option:
    flag = action.option_strings[0] if action.option_strings else ""
    is_file = not flag or action.metavar == "FILE"
    return Option(
        label=action.dest,
        flag=flag,
        called=flag or str(action.metavar),
        help=(action.help or "").replace(", a folder, or data/part-{rank}", "") % {"default": action.default},
        default="" if action.default is None else str(action.default),
        choices=list(action.choices or ()),
        required=action.required,
        is_file=is_file,
    )


def build(request: HttpRequest) -> Page:
    roles.require(cast(User, request.user), Role.OPERATOR)
    kind = query_of(request, Query).kind
    if kind not in KINDS:
        raise Refusal(404, f"there is no form for {kind}")
    context: dict[str, object] = {"kind": kind, "kinds": KINDS, "most_ranks": MOST_RANKS, "retries": Policy.retries}
    if kind in commands.BUILT_IN_NAMES:
        parser = commands.parser_of(kind)
        options = [_option(it) for it in parser._actions if it.dest != "help"]
        context |= {
            "description": parser.description,
            "options": [it for it in options if it.required or it.is_file],
            "rare_options": [it for it in options if not (it.required or it.is_file)],
        }
    return Page("submit", {}, context)
