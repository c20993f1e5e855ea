"""The trainers that were started together, and how rank 0 tells the others where to go."""

import itertools
import socket
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore

from zerod._logging import log
from zerod.errors import ConfigError, StepTimeout, Unavailable

_POLL_S = 0.02
_REMINDER_S = 30
_STORE_TIMEOUT = timedelta(seconds=30)
_broadcasts = itertools.count()


@dataclass(frozen=True)
class Launch:
    rank: int
    local_rank: int
    world_size: int
    environ: Mapping[str, str]

    @staticmethod
    def discover(environ: Mapping[str, str]) -> "Launch":
        """From the default process group, else from a launcher's variables."""
        if dist.is_initialized():
            rank, world_size = dist.get_rank(), dist.get_world_size()
        else:
            rank, world_size = _integer(environ, "RANK", 0), _integer(environ, "WORLD_SIZE", 1)
        if world_size > 1 and not dist.is_initialized() and not environ.get("RANK"):
            raise ConfigError(f"WORLD_SIZE is {world_size}, but RANK is not set")
        if rank < 0 or world_size < 1 or 1 < world_size <= rank:
            raise ConfigError(f"RANK is {rank}, but WORLD_SIZE is {world_size}")
        return Launch(rank, _integer(environ, "LOCAL_RANK", rank), world_size, environ)

    @property
    def has_store(self) -> bool:
        """Whether `broadcast` has anyone to reach, and a way to."""
        has_master = self.environ.get("MASTER_ADDR") and self.environ.get("MASTER_PORT")
        return self.world_size > 1 and (dist.is_initialized() or bool(has_master))

    @property
    def spans_hosts(self) -> bool:
        return _integer(self.environ, "LOCAL_WORLD_SIZE", self.world_size) < self.world_size

    def broadcast(self, text: str, timeout_s: float) -> str:
        """Returns rank 0's `text`. Rank 0 does not wait, and no process group is started."""
        deadline = time.monotonic() + timeout_s
        restart = self.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"zerod/{restart}/{next(_broadcasts)}/"
        try:
            store = self._store(deadline)
            if self.rank == 0:
                for rank in range(1, self.world_size):
                    store.set(f"{prefix}{rank}", text)
                return text
            key = f"{prefix}{self.rank}"
            _poll(lambda: store.check([key]), deadline)
            text = store.get(key).decode()
            store.delete_key(key)  # The launcher's store may outlive this launch.
        except dist.DistError as error:
            cause = str(error).splitlines()[0]
            raise Unavailable(f"cannot use the launch's store: {cause}") from None
        return text

    def _store(self, deadline: float) -> Store:
        if dist.is_initialized():
            return dist.distributed_c10d._get_default_store()
        host, port = self.environ["MASTER_ADDR"], _integer(self.environ, "MASTER_PORT", 0)
        serves = self.rank == 0 and self.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        if not serves:
            _poll(lambda: _accepts(host, port), deadline)  # TCPStore's own wait ignores Ctrl-C.
        return _tcp_store(host, port, serves)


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


def _accepts(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True


def _poll(ready: Callable[[], bool], deadline: float) -> None:
    reminder = time.monotonic() + _REMINDER_S
    while not ready():
        if time.monotonic() >= deadline:
            raise StepTimeout("rank 0 did not call zerod.initialize within step_timeout_s")
        if time.monotonic() >= reminder:
            reminder += _REMINDER_S
            log.warning("still waiting for rank 0 to call zerod.initialize")
        time.sleep(_POLL_S)


def _integer(environ: Mapping[str, str], name: str, default: int) -> int:
    try:
        return int(environ.get(name) or default)
    except ValueError:
        raise ConfigError(f'{name} is "{environ[name]}": expected a whole number') from None
