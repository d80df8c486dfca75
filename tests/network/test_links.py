"""Direct links between nodes, and what happens where the network will not have them."""

import contextlib

import pytest
from harness import kinds, wait_for

pytestmark = pytest.mark.any_database


def went_through_redis(cluster, id):
    return any("goes through Redis" in text for text in cluster.events(id))


def test_nodes_link_directly_and_ranks_on_one_node_need_no_room_in_dev_shm(lab, gate, clean):
    lab.at_gate(id := lab.mixed(4, gate=gate))
    assert [len(host.links()) for host in lab.hosts] == [4, 3, 3]  # none between the two ranks on a
    assert lab.hosts[0].run("df", "--output=size", "/dev/shm").split()[-1] == "1024"
    lab.open(gate)
    assert lab.results(id) == clean(4)
    assert not went_through_redis(lab, id)


@pytest.mark.parametrize("verdict", ["reject with tcp reset", "drop"])
def test_a_closed_port_sends_the_data_through_redis_and_says_so(lab, clean, verdict):
    with lab.hosts[1].firewall(f"ip protocol tcp {verdict}"):
        ids = [lab.mixed(3), lab.mixed(3, "--kill", "1,2,1,0")]
        assert [lab.results(id) for id in ids] == [clean(3)] * 2
    assert [kinds(lab.job(id)) for id in ids] == [[], [("drill", "replace")]]
    assert all(went_through_redis(lab, id) for id in ids)


@pytest.mark.parametrize("unaware", [0, 2], ids=["the caller is not told", "the callee is not told"])
def test_a_link_that_is_reset_heals(lab, gate, clean, unaware):
    lab.at_gate(id := lab.mixed(3, gate=gate))
    host, others = lab.hosts[unaware], [it for it in lab.hosts if it is not lab.hosts[unaware]]
    before = [it.links() for it in others]
    pairs = ", ".join(f"{there.rpartition(':')[2]} . {here}" for here, there in host.links())
    with host.firewall(f"tcp flags & rst == 0 tcp sport . tcp dport {{ {pairs} }} reject with tcp reset"):
        lab.open(gate, others)
        wait_for(lambda: any(links - it.links() for links, it in zip(before, others, strict=True)), 10)
    lab.open(gate)
    assert lab.results(id) == clean(3)
    assert lab.job(id)["faults"] == []
    assert not went_through_redis(lab, id)


def test_links_that_fall_silent_in_mid_job_give_way_to_redis(lab, gate, clean):
    lab.at_gate(id := lab.mixed(3, gate=gate))
    with lab.hosts[1].firewall("ip protocol tcp drop"):
        lab.open(gate)
        assert lab.results(id) == clean(3)
    assert lab.job(id)["faults"] == []
    assert went_through_redis(lab, id)


def test_a_node_on_the_control_planes_machine_links_directly_with_a_remote_one(network, new_cluster, tmp_path):
    cluster = new_cluster("--host", "0.0.0.0", "--name", network.address, "--slots", 2).start()
    remote = network.add("remote")
    with contextlib.ExitStack() as stack:
        stack.callback(remote.kill)
        remote.join(cluster, "--slots", 2, url=f"http://{network.address}:{cluster.port}")
        (tmp_path / "sum.py").write_text("import closeranks as cr\ncr.init()\nassert cr.allreduce(1) == 4")
        job = cluster.run("-n", 4, "--map-by", "node", "sum.py", cwd=tmp_path)  # each side calls the other
    assert [rank["node"] == "remote" for rank in job["ranks"]] == [False, True, False, True]
    assert not went_through_redis(cluster, job["id"])
