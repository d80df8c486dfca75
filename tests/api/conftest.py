import http.client
import json
import re
import subprocess
import sys
from typing import NamedTuple

import pytest
from harness import ROOT, Cluster

from closeranks.client import Client


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Visitor:
    """Sends plain requests, with a bearer token or with the cookies that it is given, and follows no redirect."""

    def __init__(self, cluster, token=None):
        self._port, self._token, self.cookies = cluster.port, token, {}

    @property
    def headers(self):
        headers = {"Cookie": "; ".join(f"{name}={value}" for name, value in self.cookies.items())}
        headers |= (("X-CSRFToken", value) for name, value in self.cookies.items() if "csrf" in name)
        return headers | ({} if self._token is None else {"Authorization": f"Bearer {self._token}"})

    def send(self, method, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=60)
        headers = self.headers | {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        response = connection.getresponse()
        answer = Answer(response.status, response.headers, response.read())
        connection.close()
        self.cookies |= (re.match("(.*?)=(.*?);", it).groups() for it in answer.headers.get_all("Set-Cookie", []))
        return answer


@pytest.fixture(scope="session")
def people(shared_cluster):
    """Makes a user with a role on first use, and gives a `Client`, a `Visitor` with a token, or one logged in."""

    class People:
        def token(self, role, name=None, kind="api"):
            name, admin = name or f"some-{role}", shared_cluster.api
            if name not in {user["name"] for user in admin.each("users")}:
                admin.post("users", {"name": name, "role": role})
            return admin.post("tokens", {"kind": kind, "user": name})["token"]

        def client(self, role, name=None):
            return Client(shared_cluster.url, self.token(role, name))

        def stranger(self, token=None):
            return Visitor(shared_cluster, token)

        def bearer(self, role, name=None):
            return Visitor(shared_cluster, self.token(role, name))

        def browser(self, role, name=None):
            visitor = Visitor(shared_cluster)
            assert visitor.send("GET", f"/login/{self.token(role, name, 'login')}").status == 302
            return visitor

    return People()


@pytest.fixture(scope="session")
def ask_django():
    """Runs a function's body against a cluster's database, and gives what it returns."""

    def ask(cluster, source):
        code = f"import json; from controlplane import boot; boot.configure()\ndef asked():{source}\n"
        command = [sys.executable, "-c", code + "print(json.dumps(asked()))"]
        done = subprocess.run(command, env=cluster.env, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return ask


@pytest.fixture(scope="session")
def filled(tmp_path_factory):
    """A cluster with a fiftieth of the benchmarks' history, and the ids of its large jobs."""
    sys.path.append(str(ROOT))
    from benchmarks.large_home import fill

    cluster = Cluster(tmp_path_factory.mktemp("filled") / "home", "--nodes", 0)
    ids = fill(cluster, 0.02)
    yield cluster.start(), ids
    cluster.stop()
    assert "Traceback" not in cluster.log.read_text(), cluster.log.read_text()
