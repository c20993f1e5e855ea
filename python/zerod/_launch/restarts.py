"""A name for one start of a launch's trainers, in a store that may hold earlier starts' keys.

torchrun keeps its store when it restarts the trainers. Its restart count cannot tell the starts
apart, because each node counts only the failures that it has seen itself.

So rank 0 makes up a name. Every other rank draws a numbered ticket, and rank 0 publishes its name
with the highest number that it has seen. A name that covers a rank's ticket was published after
that rank started, so it is not that of a rank 0 which had ended by then.
"""

import atexit
import secrets
import threading
from contextlib import suppress

from torch._C._distributed_c10d import Store
from torch.distributed import DistError

_TICKETS = "zerod/round/tickets"
_NAME = "zerod/round/name"
_POLL_S = 0.02
_STOP_S = 1


def announce_round(store: Store, others: int) -> str:
    """Returns rank 0's new name at once. A thread publishes it until all `others` have it."""
    name, stop = secrets.token_hex(8), threading.Event()

    def answer() -> None:
        answered = 0
        with suppress(DistError):  # Whoever uses the store next reports that.
            while store.add(_arrivals(name), 0) < others:
                if (drawn := store.add(_TICKETS, 0)) > answered:
                    store.set(_NAME, f"{drawn} {name}")
                    answered = drawn
                if stop.wait(_POLL_S):
                    return

    def end() -> None:
        stop.set()
        thread.join(_STOP_S)

    thread = threading.Thread(target=answer, name="zerod-round", daemon=True)
    thread.start()
    atexit.register(end)  # A thread that is inside PyTorch when Python ends aborts the process.
    return name


class Ticket:
    """A request for the round's name, by a rank other than 0."""

    def __init__(self, store: Store) -> None:
        self.name = ""
        self._store = store
        self._number = store.add(_TICKETS, 1)

    def is_answered(self) -> bool:
        """Returns whether rank 0 has answered, and if so sets `name`."""
        if not self.name and self._store.check([_NAME]):
            drawn, name = self._store.get(_NAME).decode().split()
            if int(drawn) >= self._number:
                self._store.add(_arrivals(name), 1)
                self.name = name
        return bool(self.name)


def _arrivals(name: str) -> str:
    return f"zerod/{name}/arrivals"
