"""What holds for every job on every cluster, however uneven or busy."""

from collections import Counter
from dataclasses import replace
from itertools import count, islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from controlplane.core.placement import Host, NoRoom, PlacementError, Request, check, move, place

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)

BY_OBJECT = ["core", "package", "core:span", "package:span"]
RULES = [(mapping, ranking) for mapping in ["slot", "node", *BY_OBJECT] for ranking in (None, "slot", "node")]
RULES += [(mapping, ranking) for mapping in BY_OBJECT for ranking in ("fill", "span")]


@st.composite
def clusters(draw):
    hosts = []
    for node in range(draw(st.integers(1, 5))):
        ids = count(draw(st.integers(0, 5)), draw(st.integers(1, 2)))
        packages = tuple(tuple(islice(ids, size)) for size in draw(st.lists(st.integers(1, 4), min_size=1, max_size=3)))
        slots = draw(st.integers(0, 6))
        max_slots = draw(st.none() | st.integers(slots, slots + 3))
        others = st.frozensets(st.integers(0, 8), max_size=4)
        hosts.append(Host(f"n{node}", slots, max_slots, packages, draw(others), draw(others)))
    return hosts


def room(host, oversubscribe):
    if not oversubscribe:
        return host.slots
    return 20 if host.max_slots is None else host.max_slots


@st.composite
def jobs(draw, bindings=(None, "core", "package")):
    """A cluster, and a request that it has room for."""
    oversubscribe = draw(st.booleans())
    hosts = draw(clusters().filter(lambda hosts: any(room(host, oversubscribe) for host in hosts)))
    size = draw(st.integers(1, sum(room(host, oversubscribe) for host in hosts)))
    ends = sorted({size, *draw(st.lists(st.integers(1, size), max_size=2))})
    counts = tuple(end - start for start, end in zip([0, *ends], ends, strict=False))
    return hosts, Request(counts, *draw(st.sampled_from(RULES)), draw(st.sampled_from(bindings)), oversubscribe)


def on(host, ranks):
    return [rank for rank in ranks if rank.node == host.name]


@seeded
@given(jobs())
def test_ranks_have_no_gaps_and_each_app_holds_an_unbroken_range(job):
    hosts, request = job
    ranks = place(hosts, request)
    assert [rank.rank for rank in ranks] == list(range(sum(request.counts)))
    expected = [(app, app_rank) for app, size in enumerate(request.counts) for app_rank in range(size)]
    assert [(rank.app, rank.app_rank) for rank in ranks] == expected


@seeded
@given(jobs())
def test_each_node_keeps_to_its_limit_and_numbers_its_ranks_from_the_lowest_free(job):
    hosts, request = job
    ranks = place(hosts, request)
    for host in hosts:
        here = on(host, ranks)
        limit = host.max_slots if request.oversubscribe else host.slots
        assert limit is None or len(here) <= limit
        assert [rank.local_rank for rank in here] == list(range(len(here)))
        assert [rank.node_rank for rank in here] == sorted(set(range(200)) - host.node_ranks)[: len(here)]


@seeded
@given(clusters(), st.sampled_from(RULES))
def test_one_rank_more_than_the_free_slots_has_to_wait(hosts, rule):
    with pytest.raises(NoRoom):
        place(hosts, Request((sum(host.slots for host in hosts) + 1,), *rule))


@seeded
@given(jobs())
def test_ranking_renumbers_processes_and_never_moves_them(job):
    hosts, request = job
    first, second = (
        Counter((rank.app, rank.node, rank.package, rank.cores) for rank in place(hosts, variant))
        for variant in (request, replace(request, rank_by="node"))
    )
    assert first == second


@seeded
@given(jobs(bindings=["core"]))
def test_a_core_is_shared_only_when_none_within_reach_is_idle(job):
    hosts, request = job
    ranks = place(hosts, request)
    for host in hosts:
        users = Counter(core for rank in on(host, ranks) for core in rank.cores) + Counter(host.taken_cores)
        for rank in on(host, ranks):
            [core] = rank.cores
            assert core in host.packages[rank.package]
            reach = host.packages[rank.package] if "package" in request.map_by else sum(host.packages, ())
            assert users[core] == 1 or all(users[other] for other in reach)


@seeded
@given(jobs(), st.data())
def test_numbers_stay_distinct_on_each_node_however_ranks_move(job, data):
    hosts, request = job
    ranks = place(hosts, request)
    for rank, host in data.draw(
        st.lists(st.tuples(st.integers(0, len(ranks) - 1), st.sampled_from(hosts)), max_size=8)
    ):
        before = ranks[rank]
        after = ranks[rank] = move(before, host, ranks, request.bind_to)
        assert (after.rank, after.app, after.app_rank, after.node) == (rank, before.app, before.app_rank, host.name)
        assert bool(after.cores) == bool(request.bind_to)
        assert set(after.cores) <= set(sum(host.packages, ()))
        here = on(host, ranks)
        assert len({other.local_rank for other in here}) == len(here)
        assert len({other.node_rank for other in here} - host.node_ranks) == len(here)


@seeded
@given(jobs(bindings=[None]), st.randoms(use_true_random=False))
def test_a_placement_written_as_a_shuffled_rankfile_gives_itself_back(job, random):
    hosts, request = job
    ranks = [rank._replace(package=None) for rank in place(hosts, request)]
    lines = [f"rank {rank.rank}={rank.node}" for rank in ranks]
    random.shuffle(lines)
    assert place(hosts, replace(request, map_by="rankfile", layout="\n".join(lines))) == ranks


@seeded
@given(st.lists(st.sampled_from(["rank ", "0", "1", "=", "a", " slot=", ":", "-", ",", "*", "+n", "\n", "٣", "#"])))
def test_a_garbled_rankfile_is_refused_in_one_line_or_placed(pieces):
    request = Request((0,), "rankfile", layout="rank 0=a slot=0" + "".join(pieces), oversubscribe=True)
    try:
        check(request)
        assert place([Host("a", 2, packages=((0, 1), (2, 3)))], request)[0].cores
    except PlacementError as error:
        assert len(str(error).splitlines()) == 1
