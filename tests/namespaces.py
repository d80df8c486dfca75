"""Test hosts on one machine, each with a network and a disk of its own. Needs root, iproute2 and nftables.

The hosts have no default route, so they reach each other and the bridge, and nothing else.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
from harness import is_gone, wait_for

# The shell stays in the host's disk while it is covered, and so can mount it back. `cat` then holds the namespaces.
_BOOT = """
cd "$2"
mount -t tmpfs tmpfs "$1"
mkdir -p "$2"
mount --no-canonicalize --bind . "$2"
mount -t tmpfs -o size=1m tmpfs /dev/shm
echo ready
exec cat
"""


def obstacle():
    """Why test hosts cannot be made here, or None."""
    if os.geteuid() != 0:
        return "test hosts need root"
    if missing := [tool for tool in ("ip", "nft", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"test hosts need {', '.join(missing)}"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "test hosts need the right to make namespaces"
    return None


def _run(*command, text=None):
    done = subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout


def _ip(*lines, wrapper=()):
    _run(*wrapper, "ip", "-batch", "-", text="\n".join(lines))


def _free_subnet():
    while True:
        subnet = f"10.{secrets.randbelow(256)}.{secrets.randbelow(256)}"
        if all(line.startswith("default") for line in _run("ip", "route", "list", "match", f"{subnet}.1").splitlines()):
            return subnet


class Network:
    """A bridge at `address`. Its hosts see nothing below `hidden` but their own disks.

    Stop whatever talks to it before leaving the `with` block: afterwards its addresses belong to the default route.
    """

    def __init__(self, hidden):
        self.hidden, self.bridge, self._subnet = Path(hidden), f"cr{secrets.token_hex(4)}", _free_subnet()
        self.address = f"{self._subnet}.1"
        self.hosts = []
        self._undo = contextlib.ExitStack()

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            # Left to itself, a bridge borrows a port's MAC address, and changes it when that port is cut off.
            _ip(f"link add {self.bridge} address 02:{secrets.token_bytes(5).hex(':')} type bridge")
            undo.callback(_ip, f"link del {self.bridge}")
            _ip(f"addr add {self.address}/24 dev {self.bridge}", f"link set {self.bridge} up")
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        self._undo.close()

    def add(self, name):
        number = len(self.hosts) + 2
        host = Host(self, name, f"{self._subnet}.{number}", f"{self.bridge}-{number}")
        self._undo.callback(host.remove)
        host.plug_in()
        self.hosts.append(host)
        return host


class Host:
    """Its /dev/shm has 1 MiB. `wrapper` runs a command on it."""

    def __init__(self, network, name, address, port):
        self._network, self.name, self.address, self._port = network, name, address, port
        self.disk = network.hidden / port
        self.disk.mkdir()
        boot = ["unshare", "--net", "--mount", "sh", "-ec", _BOOT, "sh", network.hidden, self.disk]
        self._holder = subprocess.Popen(boot, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        assert self._holder.stdout.readline() == b"ready\n"
        self._namespace = Path(f"/proc/{self._holder.pid}/ns/net").readlink()
        self.wrapper = ("nsenter", "--target", str(self._holder.pid), "--net", "--mount")
        self.node = None

    def plug_in(self):
        _ip(f"link add {self._port} up type veth peer name eth0 netns {self._holder.pid}")
        _ip("link set lo up", f"addr add {self.address}/24 dev eth0", "link set eth0 up", wrapper=self.wrapper)
        self.heal()

    def remove(self):
        self.kill()
        # A socket that still retransmits would keep the namespace, and so the port, for minutes.
        subprocess.run(["ip", "link", "del", self._port], capture_output=True)
        self._holder.communicate()

    def run(self, *command, text=None):
        return _run(*self.wrapper, *command, text=text)

    def path(self, path):
        """Where to reach, from outside, what this host has at an absolute path."""
        return Path(f"/proc/{self._holder.pid}/root{path}")

    def write(self, path, text=""):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)

    def join(self, cluster, *options, url=None):
        """Starts `closeranks node` here, and waits until it is online."""
        home = {"CLOSERANKS_HOME": str(self.disk)}
        self.node = cluster.join(self.name, *options, wrapper=self.wrapper, env=home, url=url)

    # Faults

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == self._namespace:
                    found.append(process)
        return [process for process in found if process.pid != self._holder.pid]

    def freeze(self):
        frozen = set()
        while running := set(self.processes()) - frozen:  # one may have forked meanwhile
            send_signal(running, signal.SIGSTOP)
            frozen |= running

    def thaw(self):
        send_signal(self.processes(), signal.SIGCONT)

    def kill(self):
        """Frozen first, so that no process lives to report another's death."""
        self.freeze()
        doomed = self.processes()
        send_signal(doomed, signal.SIGKILL)
        wait_for(lambda: all(is_gone(process.pid) for process in doomed))
        if self.node is not None:
            self.node.wait()

    def partition(self):
        _ip(f"link set {self._port} nomaster")

    def heal(self):
        _ip(f"link set {self._port} master {self._network.bridge}")
        self.run("ip", "neigh", "flush", "all")

    @contextlib.contextmanager
    def firewall(self, rule):
        """An nftables rule for what arrives from the other hosts."""
        others = f"iifname eth0 ip saddr != {self._network.address}"
        table = f"table ip test {{ chain input {{ type filter hook input priority 0; {others} {rule}; }}; }}"
        self.run("nft", "-f", "-", text=table)
        try:
            yield
        finally:
            self.run("nft", "delete table ip test")

    def links(self):
        """The TCP connections to other hosts, each as its port here and its address and port there."""
        lines = self.run("ss", "-Htn", "state", "established", "not", "dst", self._network.address).splitlines()
        return {(int(own.rpartition(":")[2]), other) for *_, own, other in map(str.split, lines)}


def send_signal(processes, signum):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signum)
