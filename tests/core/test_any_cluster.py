"""Whatever happens to whatever cluster, seats stay apart, plans settle, and a job that waits says why."""

import random
from dataclasses import replace

from core.builders import DIRECTORY, NOW, broken, degraded, died, node, waiting
from core.world import World
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.core.terms import Drain, NodeState

WELL = {"state": NodeState.ONLINE, "drain": Drain.NO, "conditions": (), "quarantined": False}
CHANGES = [
    WELL,
    {"state": NodeState.LOST, "since": NOW - 60},
    {"state": NodeState.LOST, "since": NOW},
    {"drain": Drain.GENTLE},
    {"drain": Drain.FORCED},
    {"quarantined": True},
    *({"conditions": trouble(card)} for trouble in (broken, degraded) for card in (None, "X")),
]
nodes = st.fixed_dictionaries(
    {
        "slots": st.integers(1, 4),
        "hardware": st.sampled_from(["x86", "arm"]),
        "cards": st.sampled_from(["", "XY", "XXYZ"]),
        "stretches": st.booleans(),
        "sees": st.sampled_from([{DIRECTORY: True}, {DIRECTORY: False}, {}]),
    }
)
jobs = st.fixed_dictionaries(
    {
        "size": st.integers(1, 6),
        "map_by": st.sampled_from([None, "node", "ppr:2:node"]),
        "min_ranks": st.sampled_from([None, None, 1]),
        "devices_per_rank": st.sampled_from([None, 0, 2]),
        "priority": st.integers(0, 2),
        "preemptible": st.booleans(),
        "on_subhealth": st.sampled_from(["ignore", "grace", "force"]),
        "owner": st.integers(0, 1),
        "uses_library": st.sampled_from([True, True, False]),
    }
)


@settings(max_examples=100)
@given(st.lists(nodes, min_size=1, max_size=4), st.lists(jobs, min_size=3, max_size=8), st.integers())
def test_no_slot_device_or_number_is_given_twice_and_no_job_that_fits_is_left_waiting(machines, queue, seed):
    rng, world = random.Random(seed), World(*(node(f"n{n}", **it) for n, it in enumerate(machines)))
    for id, fields in enumerate(queue):
        job = waiting(id, directory=DIRECTORY, **fields)
        placement = replace(job.policy.placement, oversubscribe=rng.random() < 0.1)
        world.submit(replace(job, policy=replace(job.policy, placement=placement)))
        for _ in range(4):
            event, whole = rng.randrange(6), [it for it in world.jobs.values() if is_whole(it)]
            if event == 0 and whole:
                world.finish(rng.choice(whole).id)
            elif event == 1 and whole:
                victim = rng.choice(whole)
                world.submit(died(victim, rng.choice(victim.ranks).number))
            elif event == 2:
                world.checkpoint()
            else:
                world.change(rng.choice(list(world.nodes)), **rng.choice([WELL, rng.choice(CHANGES)]))
    for name in world.nodes:
        world.change(name, **WELL)
    while whole := [it for it in world.jobs.values() if is_whole(it)]:
        world.finish(whole[0].id)
    if not any(job.seats for job in world.jobs.values()):
        assert all(job.reason.startswith("Waiting for nodes") for job in world.jobs.values())


def is_whole(job):
    return bool(job.ranks) and all(rank.attempt.alive for rank in job.ranks)
