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

from closeranks import imports, linux
from closeranks.messages.job import AppKind

from . import launcher, pytorch
from .leaving import Leaving
from .preloading import Preloader, Unsafe
from .request import Request, Started, Wish
from .thaw import Preloaded

LIBRARY = ("numpy", "numpy.random", "closeranks.api")
SUPPLIED = ("threadpoolctl", "closeranks.transports.mesh", "encodings.idna")


def main() -> None:
    supervisor, fd, libraries, *extra = sys.argv[1:]
    linux.die_with(int(supervisor), signal.SIGKILL)
    at_start, path, preloader = set(sys.modules), list(sys.path), Preloader()
    preloader.load(LIBRARY, careful=False)
    try:
        preloader.load(extra, careful=not any(name.startswith("workers.") for name in extra))
    except Unsafe as unsafe:
        # An import cannot be undone, so begin again without that one and its submodules.
        kept = [name for name in extra if not f"{name}.".startswith(f"{unsafe}.")]
        os.execve(sys.executable, [*sys.orig_argv[: -len(extra)], *kept], preloader.environment)
    with imports.supplied(libraries):
        Preloader().load(SUPPLIED, careful=False)
    pytorch.prepare_template()
    preloaded = Preloaded(at_start, path, preloader)
    gc.freeze()  # or each rank's first collection, and its exit, would walk and so copy all of these objects

    with socket.socket(fileno=int(fd)) as sock:
        request, warm, (stack_fd, *lesson_fds) = _serve(sock, int(supervisor), preloaded)
    if request.kind == AppKind.EXECUTABLE:
        launcher.become(request.target, request.args)
    if not warm:
        for lesson_fd in lesson_fds:
            os.close(lesson_fd)
        launcher.start_cold(request, stack_fd)
    preloaded.thaw(request, lesson_fds, lambda: launcher.start_cold(request, stack_fd))
    leaving = Leaving()
    launcher.run(request, stack_fd)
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
                _settle_in(request, fds)
                return request, warm, fds[3:]
        for fd in fds:
            os.close(fd)


def _stand_by(sock: socket.socket, preloaded: Preloaded) -> tuple[Request, bool, list[int]]:
    """As a spare, which becomes a rank with no fork."""
    with sock:
        _, fds, _, _ = socket.recv_fds(sock, 16, 5)
        if not fds:
            os._exit(0)
        request, warm = _read(fds[0], preloaded)
        _answer(sock, Started(os.getpid(), warm))
    _settle_in(request, fds)
    return request, warm, fds[3:]


def _read(fd: int, preloaded: Preloaded) -> tuple[Request, bool]:
    """The request, and whether it can start warm."""
    request = Request(*json.loads(os.pread(fd, os.fstat(fd).st_size, 0)))
    return request, request.kind != AppKind.EXECUTABLE and not request.cold and not preloaded.hides(request)


def _answer(sock: socket.socket, started: Started) -> None:
    with contextlib.suppress(OSError):
        sock.send(json.dumps(started).encode())


def _fork(sock: socket.socket, supervisor: int, warm: bool) -> bool:
    """True in the new process. Forking twice makes it a child of the supervisor, which so learns of its death."""
    if middle := os.fork():
        os.waitpid(middle, 0)
        return False
    if pid := os.fork():
        _answer(sock, Started(pid, warm))
        os._exit(0)
    os.setsid()
    while os.getppid() not in (supervisor, 1) and Path(f"/proc/{supervisor}").exists():
        os.sched_yield()
    linux.die_with(supervisor, signal.SIGKILL)
    return True


def _settle_in(request: Request, fds: list[int]) -> None:
    for fd, standard in ((fds[1], 1), (fds[2], 2)):
        os.dup2(fd, standard)
    for fd in fds[:3]:
        os.close(fd)
    # While the rank lives, its orphans stay below it. So whatever the supervisor inherits belongs to a dead rank.
    linux.adopt_orphans()
    with contextlib.suppress(OSError):  # when memory runs out, the kernel should take a rank and not the supervisor
        Path("/proc/self/oom_score_adj").write_text("500")
    if request.cores:
        os.sched_setaffinity(0, request.cores)
    os.chdir(request.directory)
    os.environ.clear()
    os.environ.update(request.environment)
