"""A single-threaded process with the heavy imports done, from which ranks are forked."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import signal
import socket
import sys
from pathlib import Path

from closeranks import linux
from closeranks.messages.job import AppKind
from closeranks.runtime import imports

from . import launcher, pytorch
from .leaving import Leaving, leave_now
from .preloading import Preloader, Unsafe
from .request import BARE, Request, Started, Wish
from .thaw import Preloaded

LEAST = ("closeranks.metrics",)
LIBRARY = (*LEAST, "numpy", "numpy.random", "closeranks.api")
SUPPLIED = ("threadpoolctl", "closeranks.transports.mesh", "encodings.idna")


def main() -> None:
    supervisor, fd, libraries, *extra = sys.argv[1:]
    linux.die_with(int(supervisor), signal.SIGKILL)
    at_start, path, preloader = set(sys.modules), list(sys.path), Preloader()
    bare, extra = BARE in extra, [name for name in extra if name != BARE]
    preloader.load(LEAST if bare else LIBRARY, careful=False)
    try:
        preloader.load(extra, careful=not any(name.startswith("workers.") for name in extra))
    except Unsafe as unsafe:
        # An import cannot be undone, so begin again without that one and its submodules.
        kept = [name for name in extra if not f"{name}.".startswith(f"{unsafe}.")]
        os.execve(sys.executable, [*sys.orig_argv[: -len(extra)], *kept], preloader.environment)
    with imports.supplied(libraries):
        Preloader().load(() if bare else SUPPLIED, careful=False)
    pytorch.prepare_template()
    preloaded, variables = Preloaded(at_start, path, preloader), dict(os.environ)
    gc.freeze()  # or each rank's first collection, and its exit, would walk and so copy all of these objects

    with socket.socket(fileno=int(fd)) as sock:
        try:
            request, warm, fds = _serve(sock, int(supervisor), preloaded)
        except ConnectionError:  # the supervisor has died with an answer unread
            os._exit(0)
    _settle_in(request, fds, variables)
    stack_fd, *lesson_fds = fds[3:]
    if request.kind == AppKind.EXECUTABLE:
        launcher.become(request.target, request.args)
    if not warm:
        for lesson_fd in lesson_fds:
            os.close(lesson_fd)
        launcher.start_cold(request, stack_fd)
    preloaded.thaw(request, lesson_fds, lambda: launcher.start_cold(request, stack_fd))
    leaving = Leaving()
    launcher.run(request, stack_fd)
    if request.kind == AppKind.BUILT_IN:  # it has closed its files, and Numba's modules are slow to take apart
        leave_now()
    leaving.leave_early()


def _serve(sock: socket.socket, supervisor: int, preloaded: Preloaded) -> tuple[Request, bool, list[int]]:
    """Returns only in a new rank process."""
    sock.send(b"ready")
    while True:
        wish, fds, _, _ = socket.recv_fds(sock, 16, 5)
        if not wish or preloaded.outdated():
            _answer(sock, Started(0, False))
            os._exit(0)
        if wish == Wish.CHECK:
            _answer(sock, Started(os.getpid(), True))
        elif wish == Wish.SPARE:
            if _fork(sock, supervisor, True):
                sock.close()
                return _stand_by(socket.socket(fileno=fds[0]), preloaded)
        else:
            request, warm = _read(fds[0], preloaded)
            if _fork(sock, supervisor, warm):
                return request, warm, fds
        for fd in fds:
            os.close(fd)


def _stand_by(sock: socket.socket, preloaded: Preloaded) -> tuple[Request, bool, list[int]]:
    """As a spare, which becomes a rank with no fork."""
    with sock:
        _, fds, _, _ = socket.recv_fds(sock, 16, 5)
        if not fds:
            os._exit(0)
        request, warm = _read(fds[0], preloaded)
        if not _answer(sock, Started(os.getpid(), warm)):
            os._exit(0)
    return request, warm, fds


def _read(fd: int, preloaded: Preloaded) -> tuple[Request, bool]:
    """The request, and whether it can start warm."""
    request = Request(*json.loads(os.pread(fd, os.fstat(fd).st_size, 0)))
    return request, request.kind != AppKind.EXECUTABLE and not request.cold and not preloaded.hides(request)


def _answer(sock: socket.socket, started: Started) -> bool:
    """False if the supervisor has given up waiting, and so starts the rank elsewhere."""
    with contextlib.suppress(OSError):
        return sock.send(json.dumps(started).encode()) > 0
    return False


def _fork(sock: socket.socket, supervisor: int, warm: bool) -> bool:
    """True in the new process. Forking twice makes it a child of the supervisor, which so learns of its death."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    if pid := os.fork():
        if not _answer(sock, Started(pid, warm)):
            os.kill(pid, signal.SIGKILL)
        os._exit(0)
    while os.getppid() not in (supervisor, 1) and Path(f"/proc/{supervisor}").exists():
        os.sched_yield()
    os.setsid()  # not sooner, so that it ends with a template that is killed before the answer
    linux.die_with(supervisor, signal.SIGKILL)
    return True


def _settle_in(request: Request, fds: list[int], own: dict[str, str]) -> None:
    """`own` are the template's variables."""
    for fd, standard in ((fds[1], 1), (fds[2], 2)):
        os.dup2(fd, standard)
    for fd in fds[:3]:
        os.close(fd)
    # While the rank lives, its orphans stay below it. So whatever the supervisor inherits belongs to a dead rank.
    linux.adopt_orphans()
    with contextlib.suppress(OSError):  # when memory runs out, the kernel should take a rank and not the supervisor
        os.write(score := os.open("/proc/self/oom_score_adj", os.O_WRONLY), b"500")
        os.close(score)
    if request.cores:
        os.sched_setaffinity(0, request.cores)
    os.chdir(request.directory)
    for name in own.keys() - request.environment.keys():
        del os.environ[name]
    os.environ.update(request.environment.items() - own.items())
