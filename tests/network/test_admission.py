"""What a token and a Redis user let a machine do."""

import subprocess

import pytest
import redis
from harness import COMMAND, clean_environment, wait_for, write_script

from closeranks.client import Client
from closeranks.messages.node import ORDERS_KEY, REPORTS_KEY

pytestmark = pytest.mark.any_database

TELLER = """
    import closeranks as cr, gc, time
    cr.init()
    launch = next(it for it in gc.get_objects() if type(it).__name__ == "Launch")
    print(launch.redis_url, launch.key_prefix, flush=True)
    time.sleep(600)
"""


def test_a_wrong_token_gets_one_clear_line(lab):
    host = lab.hosts[0]
    command = [*host.wrapper, COMMAND, "node", lab.url, "--token", "wrong", "--name", "unwelcome"]
    env = clean_environment() | {"CLOSERANKS_HOME": str(host.disk)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=30)
    [line] = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 1
    assert "closeranks token --join" in line
    assert lab.node("unwelcome") is None


def test_revoking_a_join_token_shuts_out_its_node_alone(lab):
    host = lab.hosts[2]
    host.node.terminate()
    host.node.wait(20)
    lab.mend()
    lab.cli("revoke", max(token["id"] for token in lab.api.get("tokens") if token["kind"] == "join"))
    assert host.node.wait(10) == 1
    wait_for(lambda: not host.processes())
    assert "revoked" in lab.log.read_text().splitlines()[-1]
    assert [it.node.poll() for it in lab.hosts[:2]] == [None, None]


def test_each_job_and_each_node_has_only_its_own_keys_in_redis(lab, tmp_path):
    ids = [lab.submit("-n", 2, write_script(tmp_path, TELLER), cwd=tmp_path) for _ in range(2)]
    users = [wait_for(lambda id=id: lab.logs(id, "--rank", 0).split()[-2:]) for id in ids]
    joiner = Client(lab.url, lab.api.post("tokens", {"kind": "join"})["token"])
    for name in ("x", "y"):
        request = {"identity": name, "name": name, "boot": name, "slots": 1, "stretches": False}
        welcome = joiner.post("node/join", request | {"machine": lab.node("a")["machine"]})
        users.append([welcome["redis_url"], welcome["key_prefix"]])
    for url, own in users:
        with redis.Redis.from_url(url, protocol=2) as connection:
            connection.rpush(own + "own", "letter")
            assert connection.blpop([own + "own"], 1)[1] == b"letter"
            others = [prefix + key for _, prefix in users if prefix != own for key in ("0:0", ORDERS_KEY, REPORTS_KEY)]
            for command in [("KEYS", "*"), ("SCAN", 0), *(("BLPOP", key, 1) for key in others)]:
                with pytest.raises(redis.exceptions.NoPermissionError):
                    connection.execute_command(*command)
