"""A real etcd, daemons that elect their coordinator through it, and ways to disturb them."""

import json
import select
import signal
import socket
import subprocess
import threading
from contextlib import suppress

from deployed import output, tool
from processes import BIN, TIMEOUT_S, Daemon, eventually, free_ports, freeze, run

LEASE_S = 2


class Etcd:
    """One member, or one of `peers`, which are the ports at which the members talk."""

    def __init__(self, directory, *flags, host="127.0.0.1", scheme="http", prefix=(), peers=None):
        self.port, peer = free_ports(2)
        peer, peers = peers or (peer, [peer])
        self.url = f"{scheme}://{host}:{self.port}"
        self.data = directory / f"etcd-{peer}"
        self._log, self._prefix = directory / f"etcd-{peer}.log", prefix
        members = ",".join(f"m{each}=http://127.0.0.1:{each}" for each in peers)
        self._command = [
            *(*prefix, tool("etcd"), f"--name=m{peer}", f"--data-dir={self.data}"),
            *(f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"),
            f"--listen-peer-urls=http://127.0.0.1:{peer}",
            f"--initial-advertise-peer-urls=http://127.0.0.1:{peer}",
            *(f"--initial-cluster={members}", "--heartbeat-interval=50", "--election-timeout=500"),
            *flags,
        ]
        self.start()

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def await_ready(self):
        eventually(lambda: "ready to serve client requests" in self._log.read_text())
        return self

    def etcdctl(self, *arguments):
        return output(*self._prefix, tool("etcdctl"), "--endpoints", self.url, *arguments)

    def keys(self):
        """With the revision that last changed each."""
        text = self.etcdctl("get", "--prefix", "/", "--keys-only", "--write-out", "fields")
        fields = [line.split(" : ", 1) for line in text.splitlines()]
        names = [json.loads(value) for field, value in fields if field == '"Key"']
        changed = [int(value) for field, value in fields if field == '"ModRevision"']
        return dict(zip(names, changed, strict=True))

    def kill(self):
        self.process.kill()
        self.process.wait(TIMEOUT_S)


class Relay:
    """Passes connections on to a port of this host, while it `is_open`."""

    def __init__(self, port, records=False):
        self._recorded = {} if records else None  # By the socket that the bytes came from.
        self._port, self._server = port, socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        self.is_open = threading.Event()
        self.is_open.set()
        self.drops_answers = False
        threading.Thread(target=self._accept, daemon=True).start()

    def traffic(self):
        """All that it has passed on, in either direction."""
        return b"".join(data for stream in list(self._recorded.values()) for data in stream)

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._server.accept()[0]
                threading.Thread(target=self._connect, args=(near,), daemon=True).start()

    def _connect(self, near):
        with suppress(OSError), near, socket.create_connection(("127.0.0.1", self._port)) as far:
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                for source in select.select([near, far], [], [])[0]:
                    if not (data := source.recv(1 << 20)) or not self.is_open.wait(TIMEOUT_S):
                        return
                    if self._recorded is not None:
                        self._recorded.setdefault(source, []).append(data)
                    if source is near:
                        far.sendall(data)
                    elif not self.drops_answers:
                        near.sendall(data)

    def close(self):
        self.is_open.set()
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()


class ElectingCluster:
    """Daemons with state directories and fixed addresses. Others reach each through a Relay."""

    def __init__(self, directory, etcd, lease_s):
        self.directory, self.etcd = directory, etcd
        self._flags = ["--lease", f"{lease_s}s", "--threads", "1"]
        self._ports = dict(zip("abcd", free_ports(4), strict=True))
        self.relays = {name: Relay(port) for name, port in self._ports.items()}
        self.address = ",".join(f"127.0.0.1:{port}" for port in self._ports.values())
        self.daemons = {}

    def start(self, *names, etcd_url=None):
        for name in names:
            flags = ["--state-dir", self.directory / name, "--checkpoint-root", self.directory]
            flags += ["--advertise", self.relays[name].address, *self._flags]
            flags += ["--etcd", etcd_url or self.etcd.url]
            self.daemons[name] = Daemon(*flags, listen=f"127.0.0.1:{self._ports[name]}")

    def stop(self, name):
        assert self.daemons.pop(name).stop() == 0

    def kill(self, name):
        daemon = self.daemons.pop(name)
        daemon.process.kill()
        daemon.stop()

    def signal(self, name, number):
        self.daemons[name].process.send_signal(number)

    def freeze(self, name):
        freeze(self.daemons[name].process.pid)

    def zeroctl(self, *arguments):
        return run(BIN / "zeroctl", "--address", self.address, *arguments)

    def status(self):
        """None while there is no coordinator."""
        status = json.loads(self.zeroctl("status", "--json").stdout or "{}")
        return None if status.get("is_partial", True) else status

    def await_job(self, condition):
        def job():
            jobs = (self.status() or {}).get("jobs")
            return jobs and condition(jobs[0]) and jobs[0]

        return eventually(job)

    def coordinator(self):
        def name():
            daemons = (self.status() or {}).get("daemons", [])
            elected = [daemon["address"] for daemon in daemons if daemon["is_coordinator"]]
            return next((n for n, relay in self.relays.items() if relay.address in elected), None)

        return eventually(name)

    def close(self):
        self.etcd.process.send_signal(signal.SIGCONT)
        for name in list(self.daemons):
            self.kill(name)
        for relay in self.relays.values():
            relay.close()
