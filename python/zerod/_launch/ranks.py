"""The trainers that were started together, and how rank 0 tells the others where to go."""

import itertools
import json
import socket
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from zerod._base.logs import first_line
from zerod._base.waiting import poll
from zerod._launch.restarts import Ticket, announce_round
from zerod._launch.tasks import DEFAULT_PORT, export_task, integer
from zerod._launch.torch_nccl import start_default_group
from zerod.errors import ConfigError, StepTimeout, Unavailable, ZerodError

MAX_TIMEOUT_S = 1e8  # The longest timeout that PyTorch can represent.
_STORE_TIMEOUT = timedelta(seconds=30)
_broadcasts = itertools.count()
_collections = itertools.count()
_groups = itertools.count()
_rounds: dict[str, str | Ticket] = {}  # By the port of the launch's store.


@dataclass(frozen=True)
class TeamInfo:
    name: str
    rank: int  # This trainer's rank in the team.
    launch_ranks: list[int]
    store: Store  # The team's own part of the launch's store.


@dataclass(frozen=True)
class Launch:
    rank: int
    local_rank: int
    world_size: int
    environ: Mapping[str, str]

    @staticmethod
    def discover(environ: MutableMapping[str, str], port: int = DEFAULT_PORT) -> "Launch":
        """Reads the launch from the default process group, or else from a launcher's variables.

        Under Slurm or MPI it adds torchrun's variables to `environ`, for scripts read them too.
        """
        export_task(environ, port, dist.get_world_size() if dist.is_initialized() else None)
        if dist.is_initialized():
            rank, world_size = dist.get_rank(), dist.get_world_size()
        else:
            rank, world_size = integer(environ, "RANK", 0), integer(environ, "WORLD_SIZE", 1)
        if world_size > 1 and not dist.is_initialized() and not environ.get("RANK"):
            raise ConfigError(f"WORLD_SIZE is {world_size}, but RANK is not set")
        if rank < 0 or world_size < 1 or 1 < world_size <= rank:
            raise ConfigError(f"RANK is {rank}, but WORLD_SIZE is {world_size}")
        return Launch(rank, integer(environ, "LOCAL_RANK", rank), world_size, environ)

    @property
    def has_store(self) -> bool:
        """Whether `broadcast` has anyone to reach, and a way to."""
        has_master = self.environ.get("MASTER_ADDR") and self.environ.get("MASTER_PORT")
        return self.world_size > 1 and (dist.is_initialized() or bool(has_master))

    @property
    def local_size(self) -> int:
        return max(1, integer(self.environ, "LOCAL_WORLD_SIZE", self.world_size))

    @property
    def spans_hosts(self) -> bool:
        return self.local_size < self.world_size

    @property
    def is_launched(self) -> bool:
        """Whether torchrun, or a launcher like it, has started this process."""
        return all(self.environ.get(name) for name in ("RANK", "MASTER_ADDR", "MASTER_PORT"))

    @property
    def host(self) -> str:
        return f"{socket.gethostname()} {self.environ.get('GROUP_RANK', '')}"

    @property
    def _agent_serves_store(self) -> bool:
        return self.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"

    def broadcast(self, text: str, timeout_s: float) -> str:
        """Returns rank 0's `text`. Rank 0 does not wait, and no process group is started."""
        return self.scatter([text] * self.world_size, timeout_s)

    def scatter(self, texts: list[str], timeout_s: float) -> str:
        """Works as `broadcast`, but each rank gets its own one of rank 0's `texts`."""
        deadline = time.monotonic() + timeout_s
        prefix = f"{next(_broadcasts)}/"
        with _using_the_store():
            store = self._store_of_round(deadline)
            if self.rank == 0:
                for rank in range(1, self.world_size):
                    store.set(f"{prefix}{rank}", texts[rank])
                return texts[0]
            return _take(store, f"{prefix}{self.rank}", deadline, "rank 0")

    def collect(self, text: str, whom: str, timeout_s: float) -> list[str]:
        """Rank 0 gets every rank's `text`. The others get nothing, and do not wait."""
        deadline = time.monotonic() + timeout_s
        prefix = f"collected/{next(_collections)}/"
        with _using_the_store():
            store = self._store_of_round(deadline)
            if self.rank > 0:
                store.set(f"{prefix}{self.rank}", text)
                return []
            return [text] + [
                _take(store, f"{prefix}{rank}", deadline, f"rank {rank}, {whom},")
                for rank in range(1, self.world_size)
            ]

    def start_process_group(
        self, backend: str, timeout_s: float, device: torch.device | None = None
    ) -> None:
        """Starts the default group once every rank has come. Without a launcher it has one rank."""
        deadline = time.monotonic() + timeout_s
        try:
            store: Store = HashStore()
            if self.world_size > 1:
                store = PrefixStore(f"group/{next(_groups)}", self._store_of_round(deadline))
            store.set(f"came/{self.rank}", "")
            for rank in range(self.world_size if self.world_size > 1 else 0):
                _poll(partial(store.check, [f"came/{rank}"]), deadline, f"rank {rank}")
            start_default_group(
                backend,
                device,
                store=store,
                rank=self.rank if self.world_size > 1 else 0,
                world_size=self.world_size,
                timeout=timedelta(seconds=min(timeout_s, MAX_TIMEOUT_S)),
            )
        except RuntimeError as error:
            if isinstance(error, ZerodError):
                raise
            reason = first_line(error)
            raise Unavailable(f"cannot start torch.distributed: {reason}") from None

    def form_team(self, launch: str, host: str, settings: str, timeout_s: float) -> TeamInfo:
        """Forms a team of the ranks that name one `host`. All call it, with the same `settings`.

        `launch` is a name that has never been used before.
        """
        deadline = time.monotonic() + timeout_s
        with _using_the_store():
            store = PrefixStore(f"zerod/{launch}", self._store(deadline))
            store.set(str(self.rank), json.dumps([host, settings]))
            keys = [str(rank) for rank in range(self.world_size)]
            for key in keys:
                _poll(partial(store.check, [key]), deadline, f"rank {key}, with a zerod.team,")
            answers = [json.loads(answer) for answer in store.multi_get(keys)]
        for rank, (_, theirs) in enumerate(answers):
            if theirs != answers[0][1]:
                raise ConfigError(f"rank 0 has {answers[0][1]}, but rank {rank} has {theirs}")
        ranks = [rank for rank, (theirs, _) in enumerate(answers) if theirs == host]
        name = f"{launch}-{ranks[0]}"
        return TeamInfo(name, ranks.index(self.rank), ranks, PrefixStore(name, store))

    def store_for(self, name: str, timeout_s: float) -> Store | None:
        """Returns a new part of the launch's store, if it has one. `name` must be unused."""
        if not self.has_store:
            return None
        with _using_the_store():
            return PrefixStore(f"zerod/{name}", self._store(time.monotonic() + timeout_s))

    def _store_of_round(self, deadline: float) -> Store:
        """Returns the part of the store that no earlier start of the trainers has used."""
        store = self._store(deadline)
        if not self._agent_serves_store:  # Rank 0 serves it, so it is no older than rank 0.
            return PrefixStore("zerod", store)
        port = self.environ.get("MASTER_PORT", "")
        if port not in _rounds:
            # A connection of its own, which no wait of another thread can block.
            own = TCPStore(
                self.environ["MASTER_ADDR"],
                int(port),
                timeout=_STORE_TIMEOUT,
                wait_for_workers=False,
            )
            _rounds[port] = Ticket(own) if self.rank else announce_round(own, self.world_size - 1)
        if isinstance(ticket := _rounds[port], Ticket):
            _poll(ticket.is_answered, deadline, "rank 0")
            _rounds[port] = ticket.name
        return PrefixStore(f"zerod/{_rounds[port]}", store)

    def _store(self, deadline: float) -> Store:
        if dist.is_initialized():
            return dist.distributed_c10d._get_default_store()
        host, port = self.environ["MASTER_ADDR"], integer(self.environ, "MASTER_PORT", 0)
        serves = self.rank == 0 and not self._agent_serves_store
        if not serves:
            # TCPStore's own wait ignores Ctrl-C.
            _poll(lambda: accepts(host, port), deadline, "rank 0")
        return _tcp_store(host, port, serves)


def route_to(name: str, port: int) -> tuple[str, str]:
    """Returns the IP address of the interface that leads to that host, and the host's own."""
    routes = socket.getaddrinfo(name, port, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(routes, key=lambda route: route[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # Sends nothing.
        return probe.getsockname()[0], probe.getpeername()[0]


@cache  # Rank 0 must serve for as long as others may ask.
def _tcp_store(host: str, port: int, serves: bool) -> Store:
    # A multi-tenant server shares its port with a later init_process_group.
    return TCPStore(
        host,
        port,
        is_master=serves,
        timeout=_STORE_TIMEOUT,
        wait_for_workers=False,
        multi_tenant=True,
    )


def _take(store: Store, key: str, deadline: float, whom: str) -> str:
    _poll(lambda: store.check([key]), deadline, whom)
    text = store.get(key).decode()
    store.delete_key(key)  # The launcher's store may outlive this launch.
    return text


@contextmanager
def _using_the_store() -> Iterator[None]:
    try:
        yield
    except dist.DistError as error:
        raise Unavailable(f"cannot use the launch's store: {first_line(error)}") from None


def accepts(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True


def _poll(ready: Callable[[], bool], deadline: float, whom: str) -> None:
    if not poll(ready, deadline, f"{whom} to call zerod.initialize"):
        raise StepTimeout(f"{whom} did not call zerod.initialize within step_timeout_s")
