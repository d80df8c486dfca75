"""What the run sees of the machines themselves: the parts' memory, and what is left once all work has ended."""

import contextlib
from pathlib import Path

import psutil

from benchmarks.chaos.lab import role_of

MEMORY_EVERY_S = 2


def watch_memory(lab, history, stop):
    while not stop.wait(MEMORY_EVERY_S):
        sizes = {}
        for place in ("head", *lab.hosts):
            for process in lab.processes(place):
                with contextlib.suppress(psutil.Error):
                    if (role := role_of(process)) and (size := process.memory_info().rss):
                        sizes[f"{role} {process.pid} on {place}"] = size
        history.add("memory", bytes=sizes)


def _is_stray(host, process):
    """A rank has its template's command line, but works in its job's folder."""
    if process.status() == psutil.STATUS_ZOMBIE:
        return role_of(process.parent()) is not None
    return host.node.pid not in (process.pid, *(it.pid for it in process.parents())) or (
        Path(process.cwd()).is_relative_to(host.disk) or process.name() == "sleep"
    )


def _memory_files(process):
    targets = (str(fd.readlink()) for fd in Path(f"/proc/{process.pid}/fd").iterdir())
    return [target for target in targets if target.startswith("/memfd:")]


def leftovers(lab):
    found = {"processes": [], "ports": [], "shared memory": [], "folders": []}
    for name, host in lab.hosts.items():
        for process in host.processes():
            with contextlib.suppress(psutil.Error, OSError):
                if _is_stray(host, process):
                    found["processes"].append(f"{name}: {process.pid} {process.name()} in {process.cwd()}")
                found["shared memory"] += [f"{name}: {it} of {process.pid}" for it in _memory_files(process)]
        sockets = host.run("ss", "-Htn", "state", "listening", "state", "established", "not", "dst", lab.address)
        found["ports"] += [f"{name}: {' '.join(line.split())}" for line in sockets.splitlines()]
        found["shared memory"] += [f"{name}: {it.name}" for it in host.path("/dev/shm").iterdir()]
        found["folders"] += [f"{name}: job {it.name}" for it in host.path(host.disk).glob("nodes/*/jobs/*")]
    with lab.redis() as server:
        found["Redis keys"] = server.keys("*:job:*")
        found["Redis users"] = [user for user in server.acl_users() if "-job-" in user]
    return found
