import hashlib
import io
import json
import re
import tarfile

import pytest
from harness import write_script

from closeranks.client import Client, Refused

TRUE = {"program": {"apps": [{"kind": "executable", "target": "true"}]}, "policy": {"placement": {"counts": [1]}}}


def status_of(call, *arguments, **query):
    with pytest.raises(Refused) as refusal:
        call(*arguments, **query)
    return refusal.value.status


@pytest.fixture(scope="module")
def colleague(shared_cluster):
    shared_cluster.cli("adduser", "colleague")
    return Client(shared_cluster.url, shared_cluster.cli("token", "--user", "colleague").stdout.strip())


def test_a_job_is_its_owners_to_control_and_its_code_is_private(cluster, colleague, tmp_path):
    id = cluster.submit("-n", 1, write_script(tmp_path, "import time; time.sleep(60)"))
    assert colleague.get(f"jobs/{id}")["owner"] == cluster.api.get("users/me")["name"]
    for route in ("cancel", "resume", "ranks/0/kill"):
        assert status_of(colleague.post, f"jobs/{id}/{route}") == 403
    assert status_of(colleague.get, f"jobs/{id}/code.tar") == 403
    code = cluster.job(id)["program"]["code"]
    assert status_of(colleague.post, "jobs", TRUE | {"program": TRUE["program"] | {"code": code}}) == 422
    with (
        cluster.api.open("GET", f"jobs/{id}/code.tar") as response,
        tarfile.open(fileobj=response, mode="r|") as archive,
    ):
        assert archive.getnames() == ["train.py"]

    theirs = colleague.post("jobs", TRUE)
    assert cluster.wait(theirs["id"])["owner"] == "colleague"


def test_only_an_admin_manages_nodes_and_users(cluster, colleague):
    node = cluster.api.get("nodes")[0]["name"]
    wishes = {f"nodes/{node}/drain": {}, f"nodes/{node}/troubles": {"cause": "x"}, "users": {"name": "x"}}
    for route, wish in [*wishes.items(), ("tokens", {"kind": "join"}), ("tokens", {"user": "someone"})]:
        assert status_of(colleague.post, route, wish) == 403


def test_a_revoked_token_stops_working(cluster):
    made = cluster.api.post("tokens", {})
    client = Client(cluster.url, made["token"])
    assert client.get("users/me")["role"] == "admin"
    cluster.cli("revoke", made["id"])
    assert status_of(client.get, "jobs") == 401


@pytest.mark.parametrize(
    ("program", "policy", "message"),
    [
        ({"apps": []}, {}, "0 apps"),
        ({"apps": [{"kind": "script", "target": "../x.py"}]}, {}, "inside the job's code"),
        ({"code_root": "/a/../.."}, {}, "plain absolute path"),
        ({"env": {"A=B": ""}}, {}, "--env"),
        ({"env": {"A": "\0"}}, {}, "NUL"),
        ({"transport": "pigeon"}, {}, "transport"),
        ({"grace": 1}, {}, "grace"),
        ({}, {"placement": {"counts": [10**5]}}, "at most 10,000 ranks"),
        ({}, {"retries": -1}, "--retries"),
    ],
)
def test_a_job_that_cannot_run_is_refused_with_the_cause(cluster, program, policy, message):
    with pytest.raises(Refused, match=message):
        cluster.api.post("jobs", {"program": TRUE["program"] | program, "policy": TRUE["policy"] | policy})


def test_code_that_would_unpack_outside_its_folder_is_not_run(cluster, tmp_path):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(str(tmp_path / "escaped")))
    sha256 = hashlib.sha256(packed.getvalue()).hexdigest()
    assert status_of(cluster.api.call, "PUT", f"blobs/{sha256}", b"something else") == 422
    cluster.api.call("PUT", f"blobs/{sha256}", packed.getvalue())
    job = cluster.api.post("jobs", TRUE | {"program": TRUE["program"] | {"code": sha256}})
    assert "not a regular file below its root" in cluster.wait(job["id"], "failed")["reason"]
    assert not (tmp_path / "escaped").exists()


def test_login_is_remembered_and_variables_come_first(cluster, new_cluster):
    other, token = new_cluster(), cluster.cli("token").stdout.strip()
    assert "token is missing, wrong or revoked" in other.cli("login", cluster.url, "--token", "x", code=1).stderr
    other.cli("login", cluster.url, "--token", token)
    assert "the remembered login" in other.cli("run", "-n", 1, "true").stderr
    variables = {"CLOSERANKS_URL": cluster.url, "CLOSERANKS_TOKEN": token}
    assert "from CLOSERANKS_URL" in other.cli("run", "-n", 1, "true", env=variables).stderr
    assert not (other.home / "running.json").exists()


def test_lists_are_json_arrays_and_names_cannot_steer_the_terminal(cluster):
    cluster.run("-n", 1, "--name", "[bold]\x1b[2J", "true")
    assert "[bold]\\x1b[2J" in cluster.cli("jobs").stdout
    for command in ("jobs", "nodes", "faults", "tokens"):
        assert isinstance(json.loads(cluster.cli(command, "--json").stdout), list)
    assert cluster.cli("show", 10**6, code=1).stderr == "Error: there is no job 1000000\n"


def test_a_client_command_loads_neither_django_nor_numpy(cluster):
    loaded = cluster.cli("run", "-n", 1, "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert re.search(r"\| +click\b", loaded)
    assert not re.search(r"\| +(django|numpy|celery|redis)\b", loaded)
