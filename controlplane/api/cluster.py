"""Routes for nodes."""

import time

from django.db.models import Count, FilteredRelation, Q, QuerySet
from ninja import Body, Router, Status

from closeranks.messages.node import Trouble
from controlplane.api import schemas
from controlplane.api.auth import UserRequest, at_least
from controlplane.api.responses import Text, find
from controlplane.core import gangs, submission
from controlplane.core.placement import PlacementError
from controlplane.core.room import Room
from controlplane.core.terms import JobState, JobView, Policy
from controlplane.models import Node
from controlplane.services import nodes, views
from controlplane.services.errors import invalid
from controlplane.services.roles import Role

router = Router()


def _node(name: str) -> Node:
    return find(Node.objects.all(), f"node {name}", name=name)


@router.get("/nodes", response=list[schemas.NodeOut], tags=["nodes"])
def list_nodes(request: UserRequest) -> QuerySet[Node]:
    seated = FilteredRelation("ranks", condition=Q(ranks__seated=True))
    return (
        Node.objects.annotate(seated=seated, used=Count("seated"))
        .select_related("join_token")
        .prefetch_related("conditions")
        .order_by("id")
    )


@router.post("/nodes/{name}/drain", response={202: None}, auth=at_least(Role.ADMIN), tags=["nodes"])
def drain(request: UserRequest, name: Text, how: schemas.DrainIn | None = None) -> Status[None]:
    nodes.drain(request.auth, _node(name), how is not None and how.force)
    return Status(202, None)


@router.post("/nodes/{name}/release", response={202: None}, auth=at_least(Role.ADMIN), tags=["nodes"])
def release(request: UserRequest, name: Text) -> Status[None]:
    """End a drain or a quarantine, and clear what was reported against the node."""
    nodes.release(request.auth, _node(name))
    return Status(202, None)


@router.post("/nodes/{name}/troubles", response={202: None}, auth=at_least(Role.ADMIN), tags=["nodes"])
def report_trouble(request: UserRequest, name: Text, trouble: schemas.TroubleIn) -> Status[None]:
    """Report an unhealthy or degraded device or node. It stands until the node is released."""
    nodes.report(request.auth, _node(name), Trouble(trouble.unhealthy, trouble.cause, trouble.device, lasting=True))
    return Status(202, None)


@router.post("/plan", response=list[schemas.PlacedOut], auth=at_least(Role.VIEWER), tags=["nodes"])
def plan(request: UserRequest, policy: Body[Policy]) -> list[dict[str, object]]:
    """Where a job would be placed if the cluster ran nothing else."""
    fleet = {
        node.name: views.node_view(node, time.time(), {}, ())
        for node in Node.objects.order_by("id").prefetch_related("conditions")
    }
    try:
        submission.check_placement(policy.placement)
        launch = gangs.start(JobView(0, JobState.QUEUED, policy), Room(fleet), Room(fleet), frozenset())
        return [seat.placed._asdict() for seat in launch.seats]
    except submission.Invalid as error:
        raise invalid(error.field, str(error)) from None
    except PlacementError as error:
        raise invalid("ranks", str(error)) from None
