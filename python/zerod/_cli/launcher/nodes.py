"""How the nodes' launchers keep in step, through a store that node 0 serves."""

import json
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta

from torch._C._distributed_c10d import HashStore, Store, TCPStore
from torch.distributed import DistError

from zerod._base.waiting import poll
from zerod._cli.launcher.node_plan import Place
from zerod._launch.envelope import Recipient, encrypt_for
from zerod._launch.ranks import accepts
from zerod.errors import ConfigError, Unavailable

START_TIMEOUT_S = 900
# More than the agent may spend on stopping trainers after a failure, during which it is silent.
SILENCE_S = 90
_LEAVE_S = 5
_POLL_S = 0.05
_STORE_TIMEOUT = timedelta(seconds=60)


def serve_store(host: str, port: int) -> TCPStore:
    """Serves a store on `host` alone. By itself, a TCPStore listens on every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise Unavailable(
            f"cannot listen on {host} port {port}, as --master_addr and --master_port ask: "
            f"{str(error.strerror).partition(' (')[0]}"
        ) from None
    return TCPStore(
        host,
        listener.getsockname()[1],
        is_master=True,
        timeout=_STORE_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


class Nodes:
    """Every wait ends with Unavailable once any node has given up, and with DistError once node 0
    is gone. All of them poll, since the store's own waits ignore signals."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.store = _open_store(place)
        if self.store.add(f"rank/{place.rank}", 1) > 1:
            raise ConfigError(f"another launcher has --node_rank {place.rank} already")
        self.store.add("present", 1)
        self._heard = (0, time.monotonic())

    def broadcast(self, key: str, text: str, timeout_s: float) -> str:
        """Returns node 0's `text`."""
        if self.place.rank == 0:
            self.store.set(key, text)
        return self._read(key, "node 0", timeout_s)

    def broadcast_secret(self, text: str) -> str:
        """Works as `broadcast`, but encrypts for each node, since anyone may read the store."""
        if self.place.rank > 0:
            recipient = Recipient()
            self.store.set(f"certificate/{self.place.rank}", recipient.certificate)
            envelope = self._read(f"envelope/{self.place.rank}", "node 0", START_TIMEOUT_S)
            return recipient.decrypt(envelope)
        for rank in range(1, self.place.count):
            certificate = self._read(f"certificate/{rank}", f"node {rank}", START_TIMEOUT_S)
            self.store.set(f"envelope/{rank}", encrypt_for(certificate, text))
        return text

    def agree(self, terms: Mapping[str, object]) -> None:
        theirs = json.loads(self.broadcast("terms", json.dumps(terms), START_TIMEOUT_S))
        for name, value in terms.items():
            if value != theirs[name]:
                raise ConfigError(f"{name} is {value} here, but {theirs[name]} on node 0")

    def arrive(self, point: str) -> None:
        self.store.add(point, 1)

    def have_arrived(self, point: str) -> bool:
        return self.store.add(point, 0) >= self.place.count

    def barrier(self, point: str, timeout_s: float) -> None:
        self.arrive(point)
        self._wait(lambda: self.have_arrived(point), "the other nodes", timeout_s)
        self._heard = (self._heard[0], time.monotonic())

    def heartbeat(self) -> None:
        """Tells the node that watches this one that it is alive."""
        self.store.add(f"beat/{self.place.rank}", 1)

    def keep_watch(self) -> None:
        """Raises if the next node is silent or any has given up. Call it often during training."""
        self._raise_if_given_up()
        self.heartbeat()
        watched = (self.place.rank + 1) % self.place.count
        if (beats := self.store.add(f"beat/{watched}", 0)) != self._heard[0]:
            self._heard = (beats, time.monotonic())
        elif time.monotonic() - self._heard[1] > SILENCE_S:
            raise Unavailable(f"node {watched} has been silent for {SILENCE_S} s")

    def give_up(self, reason: str) -> None:
        """Ends the launch on all nodes. The first reason stands."""
        with suppress(DistError):
            self.store.compare_set("given up", "", f"node {self.place.rank} gave up: {reason}")

    def leave(self) -> None:
        """Waits for node 0, which calls this once it no longer needs the other nodes' daemons."""
        with suppress(DistError):
            if self.place.rank == 0:
                self.store.set("over", "")
            while not self.store.check(["over"]):
                time.sleep(_POLL_S)
            self.store.add("present", -1)
            deadline = time.monotonic() + _LEAVE_S
            if self.place.rank == 0:
                poll(lambda: not self.store.add("present", 0), deadline, "the other nodes")

    def _read(self, key: str, writer: str, timeout_s: float) -> str:
        self._wait(lambda: self.store.check([key]), writer, timeout_s)
        return self.store.get(key).decode()

    def _raise_if_given_up(self) -> None:
        if self.store.check(["given up"]):
            raise Unavailable(self.store.get("given up").decode())

    def _wait(self, ready: Callable[[], bool], whom: str, timeout_s: float) -> None:
        def is_over() -> bool:
            self._raise_if_given_up()
            return ready()

        _poll(is_over, whom, timeout_s)


def _open_store(place: Place) -> Store:
    host, port = place.master_host, place.master_port
    if place.count == 1:
        return HashStore()
    if place.rank == 0:
        return serve_store(host, port)
    _poll(lambda: accepts(host, port), f"node 0, at {host} port {port}", START_TIMEOUT_S)
    return TCPStore(host, port, timeout=_STORE_TIMEOUT, wait_for_workers=False)


def _poll(ready: Callable[[], bool], whom: str, timeout_s: float) -> None:
    if not poll(ready, time.monotonic() + timeout_s, whom):
        raise Unavailable(f"waited {timeout_s:g} s in vain for {whom}")
