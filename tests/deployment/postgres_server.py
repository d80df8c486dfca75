"""A PostgreSQL server of a test's own."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path


def programs():
    """The folder of PostgreSQL's server programs, which Debian keeps off PATH."""
    found = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None) or shutil.which("initdb")
    return Path(found).resolve().parent if found else None


def free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


class Postgres:
    def __init__(self):
        # It refuses to run as root, and no other user may enter pytest's folders.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="closeranks-postgres-"))
        if self._user:
            shutil.chown(self._folder, self._user)
        (self.port,) = free_ports(1)

    def _run(self, program, *words):
        environment = {"PGDATA": str(self._folder / "data"), "PGPORT": str(self.port)}
        command = [programs() / program, *words]
        done = subprocess.run(command, user=self._user, cwd=self._folder, env=environment, capture_output=True)
        assert done.returncode == 0, done

    def create(self, user="tester", password="secret", database=None):
        (self._folder / "password").write_text(password)
        (self._folder / "password").chmod(0o644)
        self._run("initdb", "--no-sync", "--encoding=UTF8", "--auth=scram-sha-256", "--pwfile=password", "-U", user)
        self.url = f"postgres://{user}:{password}@127.0.0.1:{self.port}/postgres"
        self.start()
        if database:
            self._run("createdb", "--maintenance-db", self.url, database)
        return self

    def start(self):
        self._run("pg_ctl", "start", "--log=log", "-o", "-F -h 127.0.0.1 -c unix_socket_directories=")
        return self

    @property
    def pid(self):
        return int((self._folder / "data" / "postmaster.pid").read_text().split()[0])

    def stop(self):
        self._run("pg_ctl", "stop", "--mode=immediate")

    def remove(self):
        if (self._folder / "data" / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self._folder)
