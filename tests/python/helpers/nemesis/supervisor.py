"""Runs the processes of one episode, and restarts those that end, as systemd would."""

import itertools
import json
import signal
import subprocess
import time
from contextlib import suppress
from datetime import datetime

import psutil

from available import Etcd
from nemesis import training
from nemesis.history import History
from nemesis.plan import LEASE_S
from processes import BIN, READY, TIMEOUT_S, Launches, Trainer, free_ports, has_ended, run

_RESTART_DELAY_S = 0.5


class Child:
    """A process that this episode started."""

    def __init__(self, name, pid):
        self.name, self.pid = name, pid
        self.was_told_to_end = False
        self.paused_s = 0  # In all, as measured.
        self._pause = None  # When it began, and when it is to end.
        self._process = psutil.Process(pid)  # It signals no other process that gets the same id.

    @property
    def is_disturbed(self):
        return self.was_told_to_end or self._pause is not None

    def signal(self, number):
        self.was_told_to_end |= number in (signal.SIGKILL, signal.SIGTERM)
        with suppress(psutil.NoSuchProcess):
            self._process.send_signal(number)

    def pause(self, seconds):
        began_s = self._pause[0] if self._pause else time.monotonic()
        self._pause = began_s, time.monotonic() + seconds
        self.signal(signal.SIGSTOP)

    def wake_if_due(self):
        if self._pause and self._pause[1] <= time.monotonic():
            self.signal(signal.SIGCONT)
            self.paused_s += time.monotonic() - self._pause[0]
            self._pause = None


class Server(Child):
    """A daemon, or etcd."""

    def __init__(self, name, popen):
        super().__init__(name, popen.pid)
        self.popen = popen

    def end(self):
        self.signal(signal.SIGKILL)
        self.popen.wait(TIMEOUT_S)


class Rank(Child):
    def __init__(self, name, trainer):
        super().__init__(name, trainer.pid)
        self.trainer = trainer


class Servers:
    """The daemons "a" to "c", the spare "d" while it is wanted, and etcd if the shape has it."""

    def __init__(self, directory, has_etcd, log):
        self.directory, self._log = directory, log
        self.daemons = set("abc")  # Those that should run.
        self.running = {}
        self.crashes = []
        ports = zip("abcd", free_ports(4), strict=True)
        self.addresses = {name: f"127.0.0.1:{port}" for name, port in ports}
        self.address = ",".join(self.addresses[name] for name in "abc")
        self._restart_at_s = {}
        self.etcd = Etcd(directory) if has_etcd else None
        if has_etcd:
            self.running["etcd"] = Server("etcd", self.etcd.process)

    @property
    def wanted(self):
        return self.daemons | ({"etcd"} if self.etcd else set())

    def are_calm(self):
        is_disturbed = any(server.is_disturbed for server in self.running.values())
        return set(self.running) == self.wanted and not is_disturbed

    def keep_down(self, name, seconds):
        self._restart_at_s[name] = time.monotonic() + seconds

    def tend(self):
        for server in list(self.running.values()):
            server.wake_if_due()
            if server.popen.poll() is not None:
                self._note_the_end(self.running.pop(server.name))
        for name in sorted(self.wanted - set(self.running)):
            if self._restart_at_s.get(name, 0) <= time.monotonic():
                self.running[name] = Server(name, self._start(name))
                self._log(f"{name} starts as process {self.running[name].pid}")

    def _start(self, name):
        if name == "etcd":
            self.etcd.start()
            return self.etcd.process
        flags = ["--listen", self.addresses[name], "--lease", f"{LEASE_S}s", "--threads", "1"]
        flags += ["--state-dir", self.directory / name / "state", "--memory", "512MiB"]
        flags += ["--nvme-dir", self.directory / name / "nvme"]
        flags += ["--checkpoint-root", self.directory / "saves"]
        if self.etcd:
            flags += ["--etcd", self.etcd.url]
        elif name != "a":
            flags += ["--join", self.addresses["a"]]
        with (
            (self.directory / f"{name}.out").open("w") as out,
            (self.directory / f"{name}.log").open("a") as log,
        ):
            command = [BIN / "zerod", *flags]
            return subprocess.Popen(command, stdout=out, stderr=log, cwd=self.directory)

    def _note_the_end(self, server):
        name, status = server.name, server.popen.returncode
        self._log(f"{name} ended with status {status}")
        if server.was_told_to_end:
            is_expected = status in (0, 1, -signal.SIGKILL, -signal.SIGTERM)
        else:  # A daemon gives up if it finds no cluster to join as it starts.
            is_expected = status == 1 and name != "etcd" and not self._was_ready(name)
            self.keep_down(name, _RESTART_DELAY_S)
        if not is_expected:
            self.crashes.append(f"{name} ended with status {status}")

    def _was_ready(self, name):
        return READY in (self.directory / f"{name}.out").read_text()

    def zeroctl_command(self, *arguments):
        return [BIN / "zeroctl", "--address", self.address, *arguments]

    def status(self):
        """None while no coordinator answers."""
        status = json.loads(run(*self.zeroctl_command("status", "--json")).stdout or "{}")
        return None if status.get("is_partial", True) else status

    def close(self):
        for server in self.running.values():
            server.end()


class Trainers:
    """Lone elastic trainers, or one team of two that is restarted as a whole."""

    def __init__(self, directory, workload, settings, log):
        self.wanted = 0
        self.running = {}
        self.history = History(directory)
        self.crashes = []
        self.errors = []  # The name of each trainer that raised, and its exception.
        self.weights = []  # Of each trainer that reached its last step.
        self._directory, self._workload, self._settings = directory, workload, settings
        self._log, self._numbers, self._restart_at_s = log, itertools.count(), 0
        self._launches = None

    def are_calm(self):
        is_disturbed = any(rank.is_disturbed for rank in self.running.values())
        return len(self.running) == self.wanted and not is_disturbed

    def launch(self, last_step=None):
        self._launches = Launches()  # It holds a team's store.
        trainers = self._launches.start(2) if self._workload.is_team else [Trainer({})]
        for trainer in trainers:
            name = f"trainer{next(self._numbers)}"
            self.running[name] = Rank(name, trainer)
            arguments = self._directory, name, self._workload, self._settings, last_step
            trainer.submit(training.train, *arguments)
            self._log(f"{name} starts as process {trainer.pid}")

    def tend(self):
        for rank in list(self.running.values()):
            rank.wake_if_due()
            if rank.trainer.has_outcome() or has_ended(rank.pid):
                self._note_the_end(self.running.pop(rank.name))
        self.history.catch_up()
        has_room = not (self._workload.is_team and self.running)
        if len(self.running) < self.wanted and has_room and self._restart_at_s <= time.monotonic():
            self.launch()

    def _note_the_end(self, rank):
        outcome = None
        with suppress(EOFError, OSError):
            outcome = rank.trainer.outcome() if rank.trainer.has_outcome() else None
        rank.trainer.kill()
        self._restart_at_s = time.monotonic() + _RESTART_DELAY_S
        if isinstance(outcome, dict):
            self._log(f"{rank.name} has finished")
            self.weights.append(outcome)
            return
        self._log(f"{rank.name} ended. {''.join(getattr(outcome, '__notes__', []))}")
        if outcome is not None:
            self.errors.append((rank.name, outcome))
        elif not rank.was_told_to_end:
            self.crashes.append(f"{rank.name} died")
        if self._workload.is_team:
            self.signal_all(signal.SIGKILL)

    def signal_all(self, number):
        for rank in self.running.values():
            rank.signal(number)

    def close(self):
        for rank in self.running.values():
            rank.trainer.kill()


class Supervisor:
    def __init__(self, directory, shape):
        directory.mkdir(parents=True)
        self.directory, self.shape = directory, shape
        self.servers = Servers(directory, shape.has_etcd, self.log)
        saves = {"dir": str(directory / "saves"), "every_steps": training.SAVE_EVERY_STEPS}
        settings = {"address": self.servers.address, "replicas": shape.replicas}
        settings["checkpoint"] = saves | {"keep": shape.keep}
        self.trainers = Trainers(directory, shape.workload, settings, self.log)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.trainers.close()
        self.servers.close()

    def log(self, text):
        with (self.directory / "nemesis.log").open("a") as file:
            print(f"{datetime.now():%T.%f} {text}", file=file)

    def wait(self, seconds, condition=lambda: False, every_s=0.02):
        """Tends the processes meanwhile. Returns the last value of `condition()`."""
        deadline = time.monotonic() + seconds
        while True:
            self.servers.tend()
            self.trainers.tend()
            if (value := condition()) or time.monotonic() >= deadline:
                return value
            time.sleep(every_s)
