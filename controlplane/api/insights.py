"""Routes for what the dashboard works out from the jobs, nodes and faults."""

from typing import Annotated

from ninja import Router, Schema
from pydantic import Field

from controlplane.api import schemas
from controlplane.api.auth import UserRequest
from controlplane.api.responses import Id, Text, find, find_job
from controlplane.core.goodput import Goodput
from controlplane.core.waits import Waits
from controlplane.models import Job, Node
from controlplane.services import goodput, listing, occupancy, overview, waits

router = Router()

Hours = Annotated[int, Field(ge=1, le=24 * 366)]


class LoadOut(Schema):
    at: float
    cpu_percent: float
    memory_percent: float


@router.get("/overview", response=overview.Overview, tags=["insights"])
def show_overview(request: UserRequest, hours: Hours = 24) -> overview.Overview:
    """The jobs by state, the faults and the goodput of the last hours."""
    return overview.overview(overview.start_of(hours))


@router.get("/occupancy", response=list[occupancy.Occupancy], tags=["insights"])
def show_occupancy(request: UserRequest) -> list[occupancy.Occupancy]:
    """Each node's health, and the jobs that hold its slots and devices. Nodes in trouble come first."""
    return occupancy.occupancies(occupancy.standings())


@router.get("/failing-nodes", response=list[overview.NodeFaults], tags=["insights"])
def failing_nodes(request: UserRequest, hours: Hours = overview.FAILING_HOURS) -> list[overview.NodeFaults]:
    """The nodes that had faults in the last hours, the worst first. Drills, drains and pre-emptions do not count."""
    return overview.failing_nodes(overview.start_of(hours))


@router.get("/jobs/{id}/goodput", response=Goodput, tags=["insights"])
def job_goodput(request: UserRequest, id: Id) -> Goodput:
    return goodput.of_job(find_job(id))


@router.get("/jobs/{id}/waits", response=Waits, tags=["insights"])
def job_waits(request: UserRequest, id: Id) -> Waits:
    """The ranks that have been inside one collective call for some seconds, and what those that they await do."""
    return waits.of_job(find_job(id))


@router.get("/nodes/{name}/load", response=list[LoadOut], tags=["insights"])
def node_load(request: UserRequest, name: Text) -> list[occupancy.Load]:
    """The machine's use of its processors and memory, every 5 s for the last hour."""
    return occupancy.load(find(Node.objects.all(), f"node {name}", name=name).id)


@router.get("/nodes/{name}/jobs", response=list[schemas.JobOut], tags=["insights"])
def node_jobs(request: UserRequest, name: Text) -> list[Job]:
    """The last 100 jobs that had ranks on the node."""
    return listing.last_jobs_on(find(Node.objects.all(), f"node {name}", name=name), 100)
