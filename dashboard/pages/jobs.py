"""The list of jobs, under a strip of the nodes."""

from functools import partial
from typing import NamedTuple, cast

from django.db.models import Count
from django.http import HttpRequest

from controlplane.api.auth import UserRequest
from controlplane.api.cluster import list_nodes
from controlplane.api.responses import page
from controlplane.api.schemas import NodeOut
from controlplane.core.terms import Drain, NodeState
from controlplane.models import Fault, Job, Node
from controlplane.services.errors import Refusal
from dashboard.pages.parts import Context, Fragment, Page

JOBS_PER_PAGE = 25
MAX_NODES = 24


class Tile(NamedTuple):
    node: Node
    state: str


def build(request: HttpRequest) -> Page:
    before = request.GET.get("before")
    if before is not None and not (before.isdecimal() and len(before) < 10):
        raise Refusal(404, "there is no such page of jobs")
    parts = {
        "nodes": Fragment("nodes", partial(_nodes, request)),
        "jobs": Fragment("jobs", partial(_jobs, None if before is None else int(before))),
    }
    return Page("jobs", parts)


def _jobs(before: int | None) -> Context:
    found = list(page(Job.objects.select_related("owner").defer("program", "policy"), before, JOBS_PER_PAGE + 1))
    shown = found[:JOBS_PER_PAGE]
    faults = dict(Fault.objects.filter(job__in=shown).values_list("job").annotate(Count("id")))
    return {
        "rows": [(job, faults.get(job.id, 0)) for job in shown],
        "ticking": any(job.started_at and not job.ended_at for job in shown),
        "older": shown[-1].id if len(found) > len(shown) else None,
        "is_first": before is None,
    }


def _nodes(request: HttpRequest) -> Context:
    tiles = [Tile(node, _state_of(node)) for node in list_nodes(cast(UserRequest, request))]
    tiles.sort(key=lambda tile: (tile.state == NodeState.ONLINE) + 2 * (tile.state == NodeState.STOPPED))
    return {"tiles": tiles[:MAX_NODES], "left_out": len(tiles[MAX_NODES:])}


def _state_of(node: Node) -> str:
    """The one word that matters most."""
    if node.state != NodeState.ONLINE:
        return node.state
    if node.drain != Drain.NO:
        return "drained"
    if NodeOut.resolve_quarantined_until(node):
        return "quarantined"
    if conditions := node.conditions.all():
        return "unhealthy" if any(it.unhealthy and not it.card for it in conditions) else "degraded"
    return node.state
