"""Jobs that ask, as torchrun does, for a number of nodes and a number of ranks on each."""

from collections.abc import Sequence
from dataclasses import replace

from closeranks.wording import counted
from controlplane.core.placement import Host, NoRoom
from controlplane.core.terms import NodeView, Policy, Shape


def fewest_ranks(shape: Shape) -> int:
    return shape.fewest_nodes * (shape.per_node if isinstance(shape.per_node, int) else 1)


def shares_devices(policy: Policy, node: NodeView) -> bool:
    """With more ranks than the node has devices, the job takes them all and every rank is shown them all."""
    if policy.shape is None or policy.devices_per_rank is not None or policy.shape.per_node in ("gpu", "auto"):
        return False
    return 0 < len(node.machine.devices) < _ranks_on(node, policy.shape)


def _ranks_on(node: NodeView, shape: Shape) -> int:
    """Where they are not counted by its devices."""
    return shape.per_node if isinstance(shape.per_node, int) else min(node.slots, sum(map(len, node.machine.packages)))


def choose(
    policy: Policy, offers: Sequence[tuple[NodeView, Host]], using_devices: set[str], stretch: bool, size: int | None
) -> list[Host]:
    """Hosts whose slots are just the ranks that each is to have. `size` is the job's, if it is settled.

    `using_devices` names the nodes on which other jobs hold any. Raises `NoRoom`.
    """
    shape, chosen = policy.shape, []
    assert shape is not None
    for node, host in offers:
        has_devices = bool(node.machine.devices) and policy.devices_per_rank != 0
        by_devices = shape.per_node == "gpu" or (shape.per_node == "auto" and has_devices)
        ranks = (host.max_slots or 0) * has_devices if by_devices else _ranks_on(node, shape)
        crowds = policy.placement.oversubscribe or (stretch and node.stretches)
        room = (ranks if host.max_slots is None else host.max_slots) if crowds else host.slots
        awaits_devices = node.name in using_devices and (by_devices or shares_devices(policy, node))
        if 0 < ranks <= room and not awaits_devices:
            chosen.append(replace(host, slots=ranks, max_slots=ranks))
        if len(chosen) == shape.most_nodes or sum(it.slots for it in chosen) == size:
            break
    if len(chosen) < shape.fewest_nodes:
        there = "there is none" if not chosen else f"there {'is' if len(chosen) == 1 else 'are'} only {len(chosen):,}"
        raise NoRoom(f"the job needs {counted(shape.fewest_nodes, 'node')} with {_wanted(shape)}, but {there}")
    if size not in (None, sum(it.slots for it in chosen)):
        raise NoRoom(f"the job's local state needs nodes that hold {counted(size or 0, 'rank')} together")
    return chosen


def _wanted(shape: Shape) -> str:
    if isinstance(shape.per_node, int):
        return f"room for {counted(shape.per_node, 'rank')}"
    return {"gpu": "GPUs", "cpu": "cores", "auto": "GPUs or cores"}[shape.per_node] + " that are all free"
