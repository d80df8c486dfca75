"""Which rank runs where. A request is read into a policy, then mapped to nodes, bound to cores and ranked."""

from controlplane.core.placement.hostfiles import parse_hostfile, parse_hosts
from controlplane.core.placement.placing import check, move, place
from controlplane.core.placement.policy import layout_path
from controlplane.core.placement.terms import (
    MAX_APPS,
    MAX_CORES,
    MAX_RANKS,
    Host,
    NoRoom,
    Placed,
    PlacementError,
    Request,
)

__all__ = [
    "MAX_APPS",
    "MAX_CORES",
    "MAX_RANKS",
    "Host",
    "NoRoom",
    "Placed",
    "PlacementError",
    "Request",
    "check",
    "layout_path",
    "move",
    "parse_hostfile",
    "parse_hosts",
    "place",
]
