"""Which of a node's devices a job's ranks are shown."""

from collections.abc import Mapping, Sequence

from closeranks.messages.node import Device


def visible_devices(devices: Sequence[Device], held: Mapping[int, Sequence[str]]) -> dict[str, str]:
    """The job's devices in the order of their local ranks, so that `cuda:LOCAL_RANK` is a rank's own.

    Where a local rank has moved away, another device of the node keeps its place in the list. No rank opens that one.
    """
    each = max(map(len, held.values()), default=0)
    taken = {id for ids in held.values() for id in ids}
    spare = [device.id for device in reversed(devices) if device.id not in taken]
    shown: list[str] = []
    for local_rank in range(max(held, default=-1) + 1):
        shown += held.get(local_rank) or [spare.pop() for _ in range(min(each, len(spare)))]
    known = {device.id: device for device in devices}
    return {
        variable: ",".join(known[id].handle for id in shown if id in known and known[id].variable == variable)
        for variable in {device.variable for device in devices}
    }
