"""The faults, and a seed's plan of them. Each is a context, which mends on leaving what does not mend itself."""

import contextlib
import itertools
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial

from harness import is_gone, wait_for
from namespaces import send_signal

from benchmarks.chaos.lab import HOSTS

MEAN_GAP_S = 1.5
LASTING_S = (0.3, 1, 2, 4, 7)  # on both sides of the lease's 3 s and of a node's 5 s
KILLING_SHARE = 2 / 3  # of the run. A restart would hide a leak, so after that only ranks are killed


@dataclass(frozen=True)
class Fault:
    after_s: float
    action: str
    target: str
    place: str
    lasting_s: float


def _victims(lab, place, target):
    if target == "rank":
        ranks = lab.ranks(place)
        return random.sample(ranks, min(1, len(ranks)))
    return lab.processes(place) if target in ("control plane", "postgresql") else lab.parts(place, target)


@contextlib.contextmanager
def _kill(target, lab, place):
    victims = _victims(lab, place, target)
    send_signal(victims, signal.SIGKILL)
    yield bool(victims)


@contextlib.contextmanager
def _freeze(target, lab, place):
    victims = _victims(lab, place, target)
    send_signal(victims, signal.SIGSTOP)
    try:
        yield bool(victims)
    finally:
        send_signal(victims, signal.SIGCONT)


@contextlib.contextmanager
def _between(begin, end):
    begin()
    try:
        yield True
    finally:
        end()


def _kill_control_plane(lab, place):
    def kill():
        below = lab.processes(place)
        lab.cluster.stop(signal.SIGKILL)
        wait_for(lambda: all(is_gone(process.pid) for process in below))

    return _between(kill, lab.start_again)


def _cut_port(port, lab, place):
    host, number = lab.hosts[place], lab.redis_port if port == "redis" else lab.cluster.port
    rules = f"table ip cut {{ chain input {{ type filter hook input priority 0; tcp sport {number} drop; }}; }}"
    return _between(partial(host.run, "nft", "-f", "-", text=rules), partial(host.run, "nft", "delete table ip cut"))


@contextlib.contextmanager
def _cut_links(lab, place):
    with lab.hosts[place].firewall("drop"):
        yield True


def _fill_disk(lab, place):
    ballast = lab.hosts[place].path(lab.hosts[place].disk / "ballast")

    def fill():
        with ballast.open("wb", buffering=0) as file, contextlib.suppress(OSError):
            while file.write(bytes(1 << 20)):
                pass

    return _between(fill, ballast.unlink)


def _on_host(begin, end):
    return lambda lab, place: _between(getattr(lab.hosts[place], begin), getattr(lab.hosts[place], end))


def _kill_host(lab, place):
    return _between(lab.hosts[place].kill, partial(lab.start_node, lab.hosts[place]))


def _signals(*targets):
    return {(act.__name__[1:], target): partial(act, target) for act in (_kill, _freeze) for target in targets}


ON_HOSTS = _signals("rank", "worker", "supervisor") | {
    ("kill", "host"): _kill_host,
    ("freeze", "host"): _on_host("freeze", "thaw"),
    ("partition", "host"): _on_host("partition", "heal"),
    ("partition", "ranks"): _cut_links,
    ("partition", "redis"): partial(_cut_port, "redis"),
    ("partition", "web"): partial(_cut_port, "web"),
    ("fill", "disk"): _fill_disk,
}
ON_HEAD = _signals("web", "reconciler", "redis", "control plane") | {("kill", "control plane"): _kill_control_plane}
ON_DATABASE = {
    ("kill", "postgresql"): lambda lab, _: _between(lab.postgres.stop, lab.postgres.start),
    ("freeze", "postgresql"): partial(_freeze, "postgresql"),
}
FAULTS = ON_HOSTS | ON_HEAD | ON_DATABASE


def plan(seed, seconds, postgresql):
    """Every kind is in each deal, in a number that depends on the seed. One place has one fault at a time."""
    rng, faults, now_s, free_at_s = random.Random(seed), [], 0.0, {}
    kinds = [kind for kind in FAULTS if postgresql or kind not in ON_DATABASE]
    deck = [kind for kind in kinds for _ in range(rng.choice((1, 1, 3)))] + [("kill", "rank")] * 6
    for kind in itertools.chain.from_iterable(rng.sample(deck, len(deck)) for _ in itertools.count()):
        (action, target), killing = kind, kind[0] == "kill"
        if killing and target != "rank" and now_s > KILLING_SHARE * seconds:
            continue
        place = rng.choice(HOSTS) if kind in ON_HOSTS else "head" if kind in ON_HEAD else "database"
        lasting_s = 0 if killing and target not in ("host", "control plane", "postgresql") else rng.choice(LASTING_S)
        now_s += rng.expovariate(1 / MEAN_GAP_S)
        if now_s > seconds:
            return sorted(faults, key=lambda fault: fault.after_s)
        if (after_s := max(now_s, free_at_s.get(place, 0))) + lasting_s <= seconds:
            faults.append(Fault(round(after_s, 2), action, target, place, lasting_s))
            free_at_s[place] = after_s + lasting_s
    raise AssertionError


def inflict(lab, history, faults):
    began, stop = time.monotonic(), threading.Event()
    # `up` does not start without its database.
    starting = threading.Lock()

    def in_turn(place):
        for fault in (it for it in faults if it.place == place):
            if stop.wait(began + fault.after_s - time.monotonic()):
                return
            apart = fault.action == "kill" and fault.target in ("control plane", "postgresql")
            with starting if apart else contextlib.nullcontext():
                since = time.time()
                with FAULTS[fault.action, fault.target](lab, place) as hit:
                    stop.wait(fault.lasting_s)
            history.add("fault", **asdict(fault), since=since, hit=hit)

    places = {fault.place for fault in faults}
    with ThreadPoolExecutor(len(places) or 1) as pool:
        try:
            list(pool.map(in_turn, places))
        finally:
            stop.set()


@contextlib.contextmanager
def lasting_loss(lab, history, seed):
    place, since = HOSTS[seed % len(HOSTS)], time.time()
    with _kill_host(lab, place):
        yield
    history.add("fault", action="lose", target="host", place=place, since=since, hit=True)
