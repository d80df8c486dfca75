"""The node's template processes: one for each interpreter, set of variables and choice of modules to preload."""

import asyncio
import contextlib
import importlib.util
import json
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from closeranks.errors import Error
from workers.processes import Children
from workers.starting.preloads import Experience
from workers.warm.request import PACKAGE, THREAD_VARIABLES, Request, Started, Wish

KEPT = 8
PROGRAMS_KEPT = 1000
FORK_S = 3
# Forking a template with torch takes over 10 ms for each rank, one after another. So that is done ahead, once the
# ranks before have got going, and as many times as there were of them.
MOST_SPARES, SPARES_AFTER_S = 16, 0.25


class NoTemplate(Error):
    """The interpreter cannot run our launcher: it is too old, say."""


@dataclass(frozen=True)
class Spare:
    pid: int
    sock: socket.socket
    exit: asyncio.Future[int]


@dataclass
class Template:
    pid: int
    sock: socket.socket
    ready: asyncio.Task[bytes]
    spares: list[Spare] = field(default_factory=list)
    spares_wanted: int = 0
    ranks_in_a_row: int = 0
    timer: asyncio.TimerHandle | None = None


class Templates:
    def __init__(self, folder: Path, children: Children) -> None:
        self._children = children
        self._templates: dict[tuple[str, tuple[tuple[str, str], ...], tuple[str, ...]], Template] = {}
        self._experiences: dict[object, Experience] = {}
        # What the node supplies to any interpreter. Its own packages come first, so that both sides speak one protocol.
        # The libraries come last, so that they never replace the user's.
        self.first, self.libraries = folder / "first", folder / "libraries"
        _link(self.first, {"closeranks": "closeranks", PACKAGE: "workers.warm"})
        _link(self.libraries, {"redis": "redis", "async_timeout": "async_timeout", "threadpoolctl.py": "threadpoolctl"})

    def experience(self, program: object) -> Experience:
        known = self._experiences.pop(program, Experience())
        self._experiences[program] = known
        if len(self._experiences) > PROGRAMS_KEPT:
            del self._experiences[next(iter(self._experiences))]
        return known

    def is_ready(self, python: str, environment: Mapping[str, str], preload: tuple[str, ...]) -> bool:
        template = self._templates.get((python, tuple(sorted(environment.items())), preload))
        return template is not None and template.ready.done()

    def warm_up(self, python: str, environment: Mapping[str, str], preload: tuple[str, ...] = ()) -> Template:
        key = python, tuple(sorted(environment.items())), preload
        template = self._templates.pop(key, None) or self._start(python, environment, preload)
        self._templates[key] = template
        for old in list(self._templates)[:-KEPT]:
            if self._templates[old].ready.done():
                self._drop(self._templates[old])
        return template

    async def fork(
        self,
        python: str,
        environment: Mapping[str, str],
        request: Request,
        fds: Sequence[int],
        preload: tuple[str, ...] = (),
    ) -> tuple[Started, asyncio.Future[int]]:
        for _ in range(3):  # a template may have died, or found its packages changed
            template = self.warm_up(python, environment, preload)
            if not await asyncio.shield(template.ready):
                self._drop(template)
                raise NoTemplate(f"{python} cannot run Closeranks' launcher, which needs Python 3.10 or newer")
            if "torch" in preload:
                self._plan_spares(template)
            if template.spares and _ask(template.sock, Wish.CHECK).pid:
                spare = template.spares.pop()
                with spare.sock:
                    if (started := _ask_for_rank(spare.sock, request, fds)).pid:
                        return started, spare.exit
                self._children.signal_group(spare.pid, signal.SIGKILL)
            if (started := _ask_for_rank(template.sock, request, fds)).pid:
                return started, self._children.expect(started.pid)
            self._drop(template)
        raise Error(f"the template process of {python} does not answer")

    def _plan_spares(self, template: Template) -> None:
        template.ranks_in_a_row += 1
        template.spares_wanted = min(max(template.spares_wanted, template.ranks_in_a_row), MOST_SPARES)
        if template.timer is not None:
            template.timer.cancel()
        template.timer = asyncio.get_running_loop().call_later(SPARES_AFTER_S, self._add_spare, template)

    def _add_spare(self, template: Template) -> None:
        template.ranks_in_a_row = 0
        if len(template.spares) >= template.spares_wanted:
            return
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            pid = _ask(template.sock, Wish.SPARE, [theirs.fileno()]).pid
        if pid:
            template.spares.append(Spare(pid, ours, self._children.expect(pid)))
            template.timer = asyncio.get_running_loop().call_later(0, self._add_spare, template)
        else:
            ours.close()
            self._drop(template)

    def _start(self, python: str, environment: Mapping[str, str], preload: tuple[str, ...]) -> Template:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        code = "import sys; sys.version_info < (3, 10) and sys.exit(); del sys.path[0]; "
        code += f"from {PACKAGE}.template import main; main()"
        with theirs:
            pid, _ = self._children.spawn(
                [python, "-c", code, str(os.getpid()), str(theirs.fileno()), str(self.libraries), *preload],
                env={**environment, **dict.fromkeys(THREAD_VARIABLES, "1")},  # a thread pool does not survive a fork
                pass_fds=[theirs.fileno()],
            )
        ours.setblocking(False)
        return Template(pid, ours, asyncio.create_task(asyncio.get_running_loop().sock_recv(ours, 16)))

    def _drop(self, template: Template) -> None:
        self._templates = {key: kept for key, kept in self._templates.items() if kept is not template}
        self._children.signal_group(template.pid, signal.SIGKILL)
        for sock in (template.sock, *(spare.sock for spare in template.spares)):
            sock.close()  # at which a spare exits
        template.spares.clear()
        if template.timer is not None:
            template.timer.cancel()


def _ask_for_rank(sock: socket.socket, request: Request, fds: Sequence[int]) -> Started:
    with os.fdopen(os.memfd_create("request"), "w") as file:
        file.write(json.dumps(request))
        file.flush()
        return _ask(sock, Wish.RANK, [file.fileno(), *fds])


def _ask(sock: socket.socket, wish: Wish, fds: Sequence[int] = ()) -> Started:
    """Blocks the event loop for the fork's few milliseconds, so that no new rank can be taken for a stray."""
    with contextlib.suppress(OSError, ValueError):
        sock.settimeout(FORK_S)
        socket.send_fds(sock, [wish.value], fds)
        try:
            answer = sock.recv(64)
        except TimeoutError:
            sock.shutdown(socket.SHUT_RD)  # the answer is here now or cannot be sent, and then that rank never runs
            answer = sock.recv(64)
        return Started(*json.loads(answer))
    return Started(0, False)


def _link(folder: Path, modules: Mapping[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, module in modules.items():
        spec = importlib.util.find_spec(module)
        assert spec and spec.origin
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(Path(spec.origin).parent if spec.submodule_search_locations else spec.origin)
