"""The replay of a trace, on traces small enough to work out by hand."""

import json

import pytest
from simulation.trace import DAY_S, Outage, read, replay

from controlplane.core.terms import Action


def test_faults_that_overlap_are_one_outage_and_one_that_lasts_no_time_is_kept(tmp_path):
    events = [
        ("a", 1, "start"),
        ("a", 2, "start"),
        ("a", 3, "end"),
        ("b", 4, "end"),
        ("b", 4, "start"),
        ("a", 5, "end"),
    ]
    rows = [{"node_id": node, "event_time": day, "event_type": f"fault_{kind}"} for node, day, kind in events]
    (tmp_path / "trace.json").write_text(json.dumps(rows))
    assert read(tmp_path / "trace.json") == [Outage("b", 4 * DAY_S, 4 * DAY_S), Outage("a", DAY_S, 5 * DAY_S)]


@pytest.mark.parametrize(("library", "action", "stall_s"), [(True, Action.REPLACE, 5), (False, Action.RESTART, 60)])
def test_a_spare_takes_over_once_the_node_is_given_up(library, action, stall_s):
    replayed = replay([Outage("a", 1000, 5000)], nodes=3, ranks=2, uses_library=library)
    assert replayed.actions == {action: 1}
    assert replayed.lost_s(recovery_s=10, redone_s=100) == pytest.approx(stall_s + 10 + 100, abs=0.01)


def test_without_a_spare_the_job_stands_still_until_a_node_is_back():
    outages = [Outage("a", 1000, 3000), Outage("b", 1000, 2000), Outage("c", 9000, 9000)]
    replayed = replay(outages, nodes=4, ranks=3, uses_library=True)
    assert replayed.lost_s(recovery_s=1, redone_s=0) == 1001
