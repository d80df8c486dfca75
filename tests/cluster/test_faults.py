"""Each kind of fault, on real nodes."""

import http.server
import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import psutil
import pytest
from harness import ROOT, is_gone, kinds, latest, wait_for, write_script

STEPPER = """
    import closeranks as cr, os, time
    cr.init()
    print("devices", os.environ.get("CUDA_VISIBLE_DEVICES"), cr.local_rank())
    version, _, local = cr.load_checkpoint()
    assert (local or 0) == version
    while not cr.allreduce(os.path.exists("enough"), "bit_or"):
        print("step", version)
        with (cr.output_dir() / f"steps-{cr.rank()}").open("a") as file:
            print(version, file=file)
        time.sleep(0.02)
        version += 1
        cr.checkpoint(None, version)
"""


def start_stepping(cluster, folder, *options):
    id = cluster.submit(*options, write_script(folder, STEPPER), cwd=folder)
    cluster.level(id)
    cluster.until(id, lambda job: job["version"])
    return id


def recovered(cluster, id, faults=1):
    return cluster.until(id, lambda job: len(job["faults"]) >= faults and all(it["recover_s"] for it in job["faults"]))


def finish(cluster, id, folder):
    (folder / "enough").touch()
    return cluster.wait(id)


def nodes_of(job):
    return [rank["node"] for rank in job["ranks"]]


@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        ("raise SystemExit(3)", "exit_code", "exit code 3"),
        ("import os; os.kill(os.getpid(), 9)", "signal", "SIGKILL"),
        ("import ctypes; ctypes.string_at(0)", "signal", "SIGSEGV"),
        ("bytearray(1 << 60)", "out_of_memory", "MemoryError"),
        ("import os; raise OSError(os.getpid())", "exception", "OSError"),
    ],
)
def test_a_crash_loop_has_its_kind_and_cause_and_ends_with_the_retries(cluster, tmp_path, source, kind, cause):
    job = cluster.run("-n", 1, "--retries", 2, write_script(tmp_path, source), cwd=tmp_path, state="failed")
    assert kinds(job) == [(kind, "restart"), (kind, "restart"), (kind, "fail")]
    assert cause in job["cause"]["cause"]
    tried = [attempt["node"] for attempt in job["ranks"][0]["attempts"]]
    assert tried[0] == tried[1] != tried[2]
    assert not any(node["quarantined_until"] for node in cluster.api.get("nodes"))


def test_the_kernels_kill_for_memory_is_told_from_a_plain_sigkill(cluster, tmp_path):
    mounts = [it for it in psutil.disk_partitions(all=True) if it.fstype == "cgroup2" or "memory" in it.opts.split(",")]
    for mount in mounts if os.geteuid() == 0 else ():
        group = Path(mount.mountpoint, f"closeranks-test-{os.getpid()}")
        subprocess.run(["mkdir", group], capture_output=True)
        limit = next(filter(Path.exists, (group / "memory.max", group / "memory.limit_in_bytes")), None)
        if limit:
            break
        subprocess.run(["rmdir", group], capture_output=True)
    else:
        pytest.skip("needs the right to make a memory cgroup")
    try:
        limit.write_text(str(64 << 20))
        source = f"import os\nwith open('{group}/cgroup.procs', 'w') as file: file.write('0')\nb'x' * (4 << 30)"
        job = cluster.run("-n", 1, "--retries", 0, write_script(tmp_path, source), state="failed")
        assert kinds(job) == [("out_of_memory", "fail")]
    finally:
        group.rmdir()


def test_progress_refills_the_retries(cluster, tmp_path):
    script = write_script(
        tmp_path,
        """
        import closeranks as cr, os
        cr.init()
        version, _, _ = cr.load_checkpoint()
        for step in range(version, 6):
            cr.barrier()
            if cr.rank() == 1 and cr.attempt() < step:
                os._exit(1)
            cr.checkpoint(step)
        """,
    )
    assert kinds(cluster.run("-n", 2, "--retries", 1, script)) == [("exit_code", "replace")] * 5


def test_a_program_without_the_library_restarts_whole_and_shows_the_first_cause(cluster, tmp_path):
    script = write_script(
        tmp_path,
        """
        import os, socket
        name = b"\\0" + os.fsencode(os.getcwd())[-80:] + os.environ["CLOSERANKS_ATTEMPT"].encode()
        if os.environ["RANK"] == "1":
            peer = socket.create_server(name, family=socket.AF_UNIX).accept()
            raise KeyError("the first cause")
        link = socket.socket(socket.AF_UNIX)
        while link.connect_ex(name):
            pass
        link.recv(1)
        raise ConnectionError("only a consequence")
        """,
    )
    job = cluster.run("-n", 2, script, cwd=tmp_path, state="failed")
    assert kinds(job) == [("exception", "restart"), ("exception", "fail")]
    assert "the first cause" in job["cause"]["traceback"]


def test_a_stopped_process_is_replaced_with_its_stack(cluster, tmp_path):
    id = start_stepping(cluster, tmp_path, "-n", 3)
    os.kill(latest(cluster.job(id))[1]["pid"], signal.SIGSTOP)
    [fault] = recovered(cluster, id)["faults"]
    assert (fault["kind"], fault["action"], fault["ranks"]) == ("hang", "replace", [1])
    assert "train.py" in fault["traceback"]
    finish(cluster, id, tmp_path)


@pytest.mark.any_database
@pytest.mark.parametrize(("stall", "word"), [("time.sleep(600)", "idle"), ("while True: pass", "busy")])
def test_an_awaited_rank_is_replaced_and_not_those_who_wait(cluster, tmp_path, stall, word):
    source = f"import closeranks as cr, time\ncr.init()\ndef stall():\n  {stall}\n"
    script = write_script(tmp_path, source + "if (cr.rank(), cr.attempt()) == (2, 0): stall()\ncr.barrier()")
    [fault] = cluster.run("-n", 3, "--hang-timeout", 3, script)["faults"]
    assert (fault["kind"], fault["action"], fault["ranks"]) == ("hang", "replace", [2])
    assert "awaited by ranks 0, 1" in fault["cause"]
    assert word == "idle" or word in fault["cause"]
    assert "in stall" in fault["traceback"]


@pytest.mark.any_database
def test_a_slow_rank_that_nobody_awaits_is_not_hung_but_a_silent_job_is(cluster, tmp_path):
    slow = write_script(tmp_path, "import closeranks as cr, time\ncr.init()\ntime.sleep(6 * cr.rank())", "slow.py")
    silent = write_script(tmp_path, "import time\ntime.sleep(600)", "silent.py")
    ids = [cluster.submit("-n", 2, "--hang-timeout", 2, "--retries", 0, script) for script in (slow, silent)]
    assert cluster.wait(ids[0])["faults"] == []
    assert kinds(cluster.wait(ids[1], "failed")) == [("hang", "fail")]


@pytest.mark.parametrize("layout", [("--map-by", "node"), ("--map-by", "slot")])
def test_a_drain_moves_ranks_and_their_files_with_no_lost_step(cluster, tmp_path, layout):
    id = start_stepping(cluster, tmp_path, "-n", 4, "--retries", 0, *layout)
    drained, other = (node["name"] for node in cluster.api.get("nodes"))
    try:
        cluster.cli("drain", drained)
        cluster.until(id, lambda job: nodes_of(job) == [other] * 4)
        job = recovered(cluster, id)
        assert set(kinds(job)) == {("drain", "replace")}
        assert sorted(rank["local_rank"] for rank in job["ranks"]) == [0, 1, 2, 3]
        assert nodes_of(cluster.run("-n", 1, "true")) == [other]
    finally:
        cluster.cli("release", drained)
    steps = list(map(str, range(finish(cluster, id, tmp_path)["version"])))
    for rank in range(4):
        printed = [line[5:] for line in cluster.logs(id, "--rank", rank).splitlines() if line.startswith("step")]
        assert printed == cluster.outputs(id)[f"steps-{rank}"].decode().split() == steps


@pytest.mark.parametrize("policy", ["ignore", "grace", "force"])
def test_a_degraded_node_is_avoided_and_each_job_follows_its_policy(cluster, tmp_path, policy):
    id = start_stepping(cluster, tmp_path, "-n", 2, "--map-by", "node", "--retries", 0, "--on-subhealth", policy)
    degraded, other = nodes_of(cluster.job(id))
    try:
        cluster.cli("report", degraded, "a slow link", "--degraded")
        assert nodes_of(cluster.run("-n", 1, "true")) == [other]
        if policy != "ignore":
            assert kinds(recovered(cluster, id)) == [("subhealth", "replace")]
        job = finish(cluster, id, tmp_path)
    finally:
        cluster.cli("release", degraded)
    assert nodes_of(job) == [degraded if policy == "ignore" else other, other]
    assert (
        job["ranks"][0]["attempts"][0]["ending"] == {"ignore": "clean", "grace": "evicted", "force": "stopped"}[policy]
    )


def test_devices_are_given_out_one_each_and_only_ranks_on_a_bad_card_move(new_cluster, tmp_path):
    cards = [
        {"uuid": "GPU-foreign", "processes": [1]},
        {"uuid": "GPU-sliced", "xids": [], "slices": [{"uuid": "MIG-0"}, {"uuid": "MIG-1"}]},
        *({"uuid": f"GPU-{name}", "xids": []} for name in "abc"),
    ]

    def publish():
        (tmp_path / "next").write_text(json.dumps({"cards": cards}))
        (tmp_path / "next").rename(tmp_path / "cards.json")

    publish()
    stand_in = {"PYTHONPATH": str(ROOT / "tests/devices/stand_in"), "NVML_STAND_IN": str(tmp_path / "cards.json")}
    cluster = new_cluster("--slots", 8, env=stand_in | {"CLOSERANKS_HEALTH_EVERY_S": "0.05"}).start()
    id = start_stepping(cluster, tmp_path, "-n", 3, "--retries", 0)
    assert [rank["devices"] for rank in cluster.job(id)["ranks"]] == [["MIG-0"], ["MIG-1"], ["GPU-a"]]
    waiting = cluster.submit("-n", 3, "true")
    cluster.until(waiting, lambda job: "2 are free" in job["reason"])
    cluster.cli("cancel", waiting)

    cards[1]["xids"] += [13, 79]  # the first is the program's own fault
    publish()
    job = recovered(cluster, id)
    assert [(it["kind"], it["device"], it["ranks"]) for it in job["faults"]] == [("device", "GPU-sliced", [0, 1])]
    assert sorted(rank["devices"] for rank in job["ranks"][:2]) == [["GPU-b"], ["GPU-c"]]
    assert latest(job)[2]["number"] == 0
    assert len(cluster.api.get("faults")) == 1

    node = nodes_of(job)[0]
    assert "has no device GPU-z" in cluster.cli("report", node, "bad", "--device", "GPU-z", code=1).stderr
    cluster.cli("report", node, "it smokes", "--device", "GPU-a")
    cluster.until(id, lambda job: "a slot for rank 2" in job["reason"])
    cluster.cli("release", node)
    recovered(cluster, id, 2)
    job = finish(cluster, id, tmp_path)
    for rank in job["ranks"]:
        _, visible, local = [it for it in cluster.logs(id, "--rank", rank["rank"]).splitlines() if "devices" in it][
            -1
        ].split()
        assert [visible.split(",")[int(local)]] == rank["devices"]


def test_a_node_with_repeated_machine_faults_is_quarantined_and_the_webhook_hears(new_cluster):
    heard = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200 if len(heard) > 1 else 503)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        devices = write_script(new_cluster().home.parent, "Ascend910-0\nAscend910-1\nAscend910-2\n", "devices")
        cluster = new_cluster("--webhook", f"http://127.0.0.1:{server.server_port}/", "--device-file", devices).start()
        node = cluster.api.get("nodes")[0]["name"]
        for device in ("Ascend910-2c-100-0", "Ascend910-2c-101-0", "Ascend910-1"):
            cluster.cli("report", node, f"{device} is bad", "--device", device)
        cluster.run("-n", 1, "true")
        cluster.cli("report", node, "bad too", "--device", "Ascend910-2")
        id = cluster.submit("-n", 1, "--devices-per-rank", 0, "true")
        cluster.until(id, lambda job: "quarantined" in job["reason"])
        cluster.cli("release", node)
        cluster.wait(id)
        wait_for(lambda: len(heard) == 6)
        server.shutdown()
    told = [it["fault"]["device"] if it["event"] == "fault" else it["job"]["state"] for it in heard[1:]]
    assert told == ["Ascend910-0", "Ascend910-1", "succeeded", "Ascend910-2", "succeeded"]


def test_a_paused_supervisor_comes_back_as_one_node_and_ends_its_stale_rank(new_cluster, tmp_path):
    cluster = new_cluster("--nodes", 2, "--slots", 2).start()
    id = start_stepping(cluster, tmp_path, "-n", 2, "--map-by", "node", "--retries", 0)
    plain = cluster.submit(
        "-n", 2, "--map-by", "node", "sh", "-c", "until [ -e enough ]; do sleep 0.1; done", cwd=tmp_path
    )
    cluster.until(plain, lambda job: job["ranks"] and all(it["pid"] for it in latest(job)))
    stale = psutil.Process(latest(cluster.job(id))[1]["pid"])
    supervisor = stale.parent()
    supervisor.suspend()
    try:
        cluster.until(id, lambda job: "a slot for rank 1" in job["reason"])
        assert "to answer again" in cluster.job(plain)["reason"]
    finally:
        supervisor.resume()
    wait_for(lambda: is_gone(stale.pid))
    assert kinds(recovered(cluster, id)) == [("node_lost", "replace")]
    finish(cluster, id, tmp_path)
    job = cluster.wait(plain)
    assert (kinds(job), job["generation"]) == ([("node_lost", "wait")], 0)
    assert [node["state"] for node in cluster.api.get("nodes")] == ["online"] * 2
