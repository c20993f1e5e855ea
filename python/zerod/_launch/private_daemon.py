"""A daemon for one launch, for scripts that name no address.

Its sockets are abstract, and its shared memory and secrets anonymous, so it leaves no file. It
stops by itself once its parent has released it or died, no live trainer is left, and no save is
under way.
"""

import fcntl
import os
import secrets
import select
import shutil
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from zerod._config import Config
from zerod._config.credentials import CredentialFiles
from zerod.errors import Unavailable

# A process with this variable has work left after a kill, so `python -m zerod run` spares it.
ENDS_BY_ITSELF = "ZEROD_ENDS_BY_ITSELF"
_START_TIMEOUT_S = 60
_EXIT_TIMEOUT_S = 5


class DaemonProcess:
    """A child that runs `zerod --private`. It serves once the constructor returns.

    While it runs, processes of the same user can read its secrets from `files`.
    """

    def __init__(
        self, command: list[str], environment: Mapping[str, str], secret_texts: list[str]
    ) -> None:
        *texts, tls_name = secret_texts
        held = {
            name: _in_memory(text)
            for name, text in zip(CredentialFiles._fields, texts, strict=False)
            if text
        }
        flags = [f"--{name.replace('_', '-')}=/proc/self/fd/{fd}" for name, fd in held.items()]
        flags += [f"--tls-name={tls_name}"] if tls_name else []
        try:
            # In a session of its own, Ctrl-C and Ctrl-Z reach only the trainers.
            self._process = subprocess.Popen(
                command + flags,
                pass_fds=list(held.values()),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            raise Unavailable(f"cannot start {command[0]}: {error.strerror}") from error
        finally:
            for fd in held.values():
                os.close(fd)
        self.pid = self._process.pid
        paths = {name: f"/proc/{self.pid}/fd/{fd}" for name, fd in held.items()}
        self.files = CredentialFiles(**paths, tls_name=tls_name)
        # It may end long after this trainer has released it, and must not stay behind as a zombie.
        threading.Thread(target=self._process.wait, name="zerod-daemon", daemon=True).start()
        try:
            self.address = self._await_ready()
        except BaseException:
            self.kill()
            self.release()
            raise

    @property
    def returncode(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._process.returncode

    @property
    def status_command(self) -> str:
        """A command that shows its status, for a shell of the same user on this host."""
        variables = [f"{k}={v}" for k, v in self.files.as_environment().items() if v]
        return " ".join([*variables, "zeroctl", "--address", self.address, "status"])

    def kill(self) -> None:
        self._process.kill()

    def release(self) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(b"\n")  # Closing would not do: forked children hold the pipe open.

    def _await_ready(self) -> str:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            poller = select.poll()
            poller.register(output, select.POLLIN)
            if not poller.poll(_START_TIMEOUT_S * 1000):
                raise Unavailable(f"the private daemon did not start in {_START_TIMEOUT_S} s")
            if not (line := output.readline().decode()):
                raise Unavailable("the private daemon failed to start; its own error is above")
        return line.removeprefix("zerod ready at ").strip()


@dataclass(frozen=True)
class DaemonResources:
    """What an engine's configuration gives a private daemon, which cannot get more later."""

    uses_gpus: bool
    gpu_memory_bytes: int | None
    nvme_path: str | None
    checkpoint_root: str | None

    @staticmethod
    def of(config: Config) -> "DaemonResources":
        saves = config.periodic_save.directory if config.periodic_save else None
        return DaemonResources(
            config.tier == "gpu", config.gpu_memory_bytes, config.nvme_path, saves
        )

    def serves(self, other: "DaemonResources") -> bool:
        """Returns whether a daemon with these resources can serve an engine that wants `other`."""
        has_its_gpus = self.uses_gpus and self.gpu_memory_bytes == other.gpu_memory_bytes
        return (
            (has_its_gpus or not other.uses_gpus)
            and self.nvme_path == other.nvme_path  # A daemon with disks takes less main memory.
            and other.checkpoint_root in (None, self.checkpoint_root)
        )


class PrivateDaemon(DaemonProcess):
    def __init__(
        self,
        resources: DaemonResources,
        gpus: Mapping[str, str],
        secret_texts: list[str],
        host: str = "",
        join: str = "",
    ) -> None:
        """`gpus` are the launch's on this host: the PCI address of each, by its UUID."""
        command = private_command(host, join) + gpu_flags(gpus, resources.uses_gpus)
        if resources.nvme_path is not None:
            command.append(f"--nvme-dir={resources.nvme_path}")
        if resources.checkpoint_root is not None:
            command.append(f"--checkpoint-root={resources.checkpoint_root}")
        environment = os.environ | {ENDS_BY_ITSELF: "1"}
        if resources.uses_gpus and gpus:
            if resources.gpu_memory_bytes is not None:
                command.append(f"--gpu-memory={resources.gpu_memory_bytes}")
            if len(gpus) > 1:  # A launcher may show each rank only its own.
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        super().__init__(command, environment, secret_texts)


def gpu_flags(gpus: Mapping[str, str], holds_state: bool) -> list[str]:
    """Returns the flags for a daemon beside these GPUs, whose PCI addresses are by UUID."""
    if not gpus:
        return []
    return [f"--gpu={','.join(gpus)}" if holds_state else f"--near-gpu={','.join(gpus.values())}"]


def private_command(host: str = "", join: str = "") -> list[str]:
    """Returns a command that listens on a free port of `host`, or else on an abstract socket."""
    listen = host_and_port(host, "0") if host else f"unix-abstract:zerod-{secrets.token_hex(8)}"
    command = [executable(), "--private", "--listen", listen, "--log-level", "error"]
    return command + [f"--join={join}"] * bool(join)


def host_and_port(host: str, port: str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def zeroctl_command(address: str) -> list[str]:
    return [executable("zeroctl"), "--address", address]


def await_exit(pid: int) -> None:
    """Waits a little for a daemon that is about to stop. It need not be this process's child."""
    deadline = time.monotonic() + _EXIT_TIMEOUT_S
    with suppress(OSError):
        while time.monotonic() < deadline:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return
            time.sleep(0.01)


def _in_memory(text: str) -> int:
    """Returns a descriptor of `text`. It is above 2, or the child's stdio would replace it."""
    with open(os.memfd_create("zerod-secret"), "w") as file:
        os.fchmod(file.fileno(), 0o600)
        file.write(text)
        return fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)


def executable(name: str = "zerod") -> str:
    """Returns the program of this very installation, whether or not that is on the PATH."""
    moved = Path(__file__).parents[2] / "bin" / name  # pip --target records another path.
    recorded = [file.locate() for file in metadata.files("zerod") or () if file.name == name]
    for path in map(str, [moved, *recorded]):
        if os.access(path, os.X_OK):
            return os.path.normpath(path)
    if found := shutil.which(name):
        return found
    raise Unavailable(f"cannot find the {name} program; install the package again")
