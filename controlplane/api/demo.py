"""Routes for the demo."""

from ninja import Router, Status

from controlplane.api.auth import UserRequest, at_least
from controlplane.services import demo
from controlplane.services.roles import Role

router = Router(tags=["demo"], auth=at_least(Role.ADMIN))


@router.post("/demo", response={202: None})
def start_demo(request: UserRequest) -> Status[None]:
    """Run the jobs of `closeranks demo`, on stand-in nodes that take no other job and stop at its end."""
    demo.start(request.auth)
    return Status(202, None)


@router.get("/demo", response=demo.Showing)
def show_demo(request: UserRequest) -> demo.Showing:
    """Whether the demo that was started here still runs, or why it has failed."""
    return demo.showing()
