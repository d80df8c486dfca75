"""Hostfiles, host lists and rankfiles as people write them."""

import pytest

from controlplane.core.placement import Host, PlacementError, Request, check, layout_path, parse_hostfile, parse_hosts


@pytest.mark.parametrize(
    "text",
    [
        "a slots=4\nb slots=2\n",
        "a slots=4\r\nb slots=2",
        "# the lab\n\n\ta\tslots = 4  # the big one\n  \nb SLOTS= 2\n",
        "me@a slots=4\nme@b slots=2\n",
        "a:4\nb : 2\n",
        "a slots=3\nb\na\nb\n",
    ],
)
def test_every_spelling_of_a_hostfile_gives_the_same_hosts(text):
    assert parse_hostfile(text) == [Host("a", 4), Host("b", 2)]


def test_max_slots_is_kept_and_stands_in_for_slots():
    assert parse_hostfile("a slots=2 max_slots=4\nb max-slots=3\na") == [Host("a", 3, 4), Host("b", 3, 3)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("b 4", "has 'b 4'"),
        ("b slots=two", "has 'slots=two'"),
        ("b slots=-1", "has 'slots=-1'"),
        ("b slots=", "has 'b slots='"),
        ("b gpus=2", "has 'gpus=2'"),
        ("b,c", "has 'b,c'"),
        ("b:2 slots=3", "gives slots twice"),
        ("b slots=3 max_slots=2", "above its max_slots=2"),
        ("a slots=1 max_slots=9", "but it had 4"),
    ],
)
def test_a_bad_hostfile_line_is_named(line, message):
    with pytest.raises(PlacementError, match=f"line 3 of the hostfile .*{message}"):
        parse_hostfile(f"a slots=1 max_slots=4\n# spare\n{line}\n")


def test_a_hostfile_of_comments_is_refused():
    with pytest.raises(PlacementError, match="no host is listed"):
        parse_hostfile("# a\n")


def test_a_host_list_adds_up_repeats():
    assert parse_hosts("a:4, 10.0.0.2,a,") == [Host("a", 5), Host("10.0.0.2", 1)]


def test_a_bad_host_list_entry_is_named():
    with pytest.raises(PlacementError, match="entry 2 of the host list has 'b:x'"):
        parse_hosts("a:4,b:x")


@pytest.mark.parametrize("line", ["1=a slot=0", "rank 1=a slot=", "rank 1=a slot=2-1", "rank 1=a slot=0-999999999"])
def test_a_bad_rankfile_line_is_named(line):
    with pytest.raises(PlacementError, match="line 2 of the rankfile has"):
        check(Request((0,), "rankfile", layout=f"rank 0=a slot=0\n{line}"))


@pytest.mark.parametrize(
    ("map_by", "path"),
    [(None, None), ("core", None), ("seq:file=12:30/Order", "12:30/Order"), ("RANKFILE:FILE=Rf:OVERSUBSCRIBE", "Rf")],
)
def test_a_layouts_path_keeps_its_case_and_colons(map_by, path):
    assert layout_path(map_by) == path
