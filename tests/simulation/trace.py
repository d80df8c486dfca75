"""A trace of machines' faults, put to the real decisions for one large job. Only time is modelled."""

import json
from collections import Counter
from dataclasses import dataclass

from core.builders import DIRECTORY, NOW, node, waiting
from core.world import World

from controlplane.core import quarantine
from controlplane.core.lifecycle import NODE_PATIENCE_S
from controlplane.core.terms import Action, NodeState

DAY_S = 86_400
DETECTION_S = 5  # without a heartbeat


@dataclass(frozen=True)
class Outage:
    node: str
    began_s: float
    ended_s: float


@dataclass(frozen=True)
class Replay:
    """`stalls` has the times at which the job stood still, and at which it had all its seats again."""

    stalls: list[tuple[float, float]]
    actions: Counter
    duration_s: float

    def lost_s(self, recovery_s, redone_s):
        """Work is done again only if there was some since the last stall."""
        lost_s, working_since = 0.0, 0.0
        for stopped_at, seated_at in self.stalls:
            going_at = min(self.duration_s, max(working_since, seated_at + recovery_s))
            lost_s += going_at - max(working_since, stopped_at) + min(redone_s, max(0, stopped_at - working_since))
            working_since = going_at
        return lost_s


def read(path):
    """Faults that overlap on a node are one outage. One that lasts no time still kills the node's processes."""
    outages, open_faults, since = [], Counter(), {}
    events = json.loads(path.read_text())
    for event in sorted(events, key=lambda it: (it["event_time"], it["event_type"] != "fault_start")):
        name, at = event["node_id"], event["event_time"] * DAY_S
        since.setdefault(name, at)
        open_faults[name] += 1 if event["event_type"] == "fault_start" else -1
        if not open_faults[name]:
            outages.append(Outage(name, since.pop(name), at))
    end = max(event["event_time"] for event in events) * DAY_S
    return outages + [Outage(name, at, end) for name, at in since.items()]


def replay(outages, nodes, ranks, uses_library):
    """A node has one slot, and all share a disk. Those that the trace does not name never fail."""
    failing = sorted({outage.node for outage in outages})
    # Spread out, since the job takes the first nodes and its spares would otherwise be the faultless ones.
    names = {name: f"n{number * nodes // len(failing):05}" for number, name in enumerate(failing)}
    world = World(*(node(f"n{number:05}", slots=1, sees={DIRECTORY: True}) for number in range(nodes)))
    world.submit(waiting(1, ranks, uses_library=uses_library, directory=DIRECTORY))
    stalls, stopped_at, duration_s = [], None, max(outage.ended_s for outage in outages)
    for at, name, change in sorted(_changes(outages, names), key=lambda it: it[0]):
        world.now, faults = NOW + at, len(world.faults)
        world.change(name, **change)
        if stopped_at is None and len(world.faults) > faults:
            stopped_at = at - DETECTION_S * (change.get("state") is NodeState.LOST)
        job = world.jobs[1]
        if stopped_at is not None and not job.open_faults:
            stalls.append((stopped_at, at))
            stopped_at = None
    stalls += [(stopped_at, duration_s)] * (stopped_at is not None)
    actions = Counter(fault.action for fault in world.faults if fault.action is not Action.WAIT)
    return Replay([it for it in stalls if it[0] < duration_s], actions, duration_s)


def _changes(outages, names):
    """As the control plane would see them."""
    strikes = {name: [] for name in names.values()}
    for number, outage in enumerate(sorted(outages, key=lambda it: it.began_s)):
        name, noticed_at = names[outage.node], outage.began_s + DETECTION_S
        if outage.ended_s > noticed_at:
            yield noticed_at, name, {"state": NodeState.LOST, "since": NOW + outage.began_s}
            if outage.ended_s > outage.began_s + NODE_PATIENCE_S:
                yield outage.began_s + NODE_PATIENCE_S + 0.001, name, {}
            strikes[name] = [*quarantine.recent(strikes[name], noticed_at), noticed_at]
            if rested_at := quarantine.until(strikes[name]):
                yield noticed_at, name, {"quarantined": True}
                yield rested_at, name, {"quarantined": False}
        yield outage.ended_s, name, {"state": NodeState.ONLINE, "boot": str(number)}
