"""Has the programs below this one take zerod for DeepSpeed, and finds out whether any uses it."""

import os
import secrets
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from zerod._base.logs import log

_FILES = Path(__file__).parents[1] / "_stand_in"
# The abstract socket to which a trainer sends a datagram once it has attached.
_NOTICES = "ZEROD_ATTACH_NOTICES"


@contextmanager
def standing_in(environ: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Surrounds a command, and gives the variables that it needs beyond `environ`.

    If one such command runs within another, only the outer one reports.
    """
    variables = {
        "PYTHONPATH": _put_first(_FILES / "path", environ.get("PYTHONPATH", "")),
        "PATH": program_path(environ),
        "ZEROD_PYTHON": sys.executable,
    }
    if environ.get(_NOTICES):
        yield variables
        return
    name = f"zerod-{secrets.token_hex(8)}"
    with _open_socket() as notices:
        notices.bind(f"\0{name}")
        log.info("standing in for DeepSpeed")
        yield variables | {_NOTICES: name}
        try:
            notices.recv(1)
        except BlockingIOError:
            log.warning(
                "no trainer on this host has attached, so zerod has trained nothing here; the "
                "program must ask for DeepSpeed, and must keep PYTHONPATH"
            )


def program_path(environ: Mapping[str, str]) -> str:
    """Returns the PATH on which `deepspeed` is zerod's launcher."""
    return _put_first(_FILES / "bin", environ.get("PATH", os.defpath))


def note_attach(environ: Mapping[str, str]) -> None:
    if name := environ.get(_NOTICES):
        with suppress(OSError), _open_socket() as notices:  # It may be full, or on another host.
            notices.sendto(b".", f"\0{name}")


def _open_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)


def _put_first(directory: Path, search_path: str) -> str:
    others = search_path.split(os.pathsep) if search_path else []
    return os.pathsep.join([str(directory), *(each for each in others if each != str(directory))])
