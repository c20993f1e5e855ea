"""Strikes the faults of one burst, and keeps account of what they did."""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack

from nemesis.checks import Harm
from nemesis.plan import LEASE_S, Moment

_SIGNALS = {"kill": signal.SIGKILL, "replace": signal.SIGKILL, "stop": signal.SIGTERM}


class Burst:
    def __init__(self, supervisor, coordinator):
        self._supervisor, self._coordinator = supervisor, coordinator
        self._servers, self._trainers = supervisor.servers, supervisor.trainers
        self._harm = Harm()
        self._paused = {}  # Each daemon that was paused, and its `paused_s` before that.
        self._drains = []  # The daemon's process, if it ran, and zeroctl's.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for _, zeroctl in self._drains:
            zeroctl.kill()
            zeroctl.wait()

    def strike(self, fault):
        self._await_moment(fault)
        victims = self._victims(fault)
        self._supervisor.log(
            f"FAULT {fault.action} {fault.target} ({' '.join(victims)}) for {fault.lasts_s} s, "
            f"{fault.moment.value}"
        )
        if fault.action == "add":
            self._servers.daemons.add("d")
        elif fault.action == "drain":
            self._drain(*victims)
        elif fault.action == "resize":
            self._trainers.wanted = 3 if self._trainers.wanted == 2 else 2
            for rank in list(self._trainers.running.values())[self._trainers.wanted :]:
                rank.signal(signal.SIGTERM)
        else:
            for name in victims:
                self._disturb(name, fault)

    def is_over(self):
        is_draining = any(zeroctl.poll() is None for _, zeroctl in self._drains)
        return self._servers.are_calm() and self._trainers.are_calm() and not is_draining

    def harm(self):
        """A busy machine may stretch a short pause, and a heartbeat is due before it begins."""
        for daemon, before_s in self._paused.items():
            if daemon.paused_s - before_s > LEASE_S / 2:
                self._harm.lost.add(daemon.name)
        return self._harm

    def drained(self):
        """The daemons that must be empty now, since a restart or a failed drain undoes a drain."""
        failed = {daemon for daemon, zeroctl in self._drains if zeroctl.returncode != 0}
        running = set(self._servers.running.values())
        return {daemon.name for daemon, _ in self._drains if daemon in running - failed}

    def _victims(self, fault):
        daemons, trainers = self._servers.daemons, list(self._trainers.running)
        if fault.target == "daemon":
            name = self._coordinator if fault.victim == "coordinator" else fault.victim
            return [name if name in daemons or name in self._servers.running else "c"]
        if fault.target == "trainer":
            return [trainers[fault.victim % len(trainers)]] if trainers else []
        if fault.target == "etcd":
            return ["etcd"]
        # The cluster is stopped for maintenance, or killed by a power cut.
        return sorted(daemons) if fault.action == "stop" else [*self._servers.running, *trainers]

    def _disturb(self, name, fault):
        child = self._servers.running.get(name) or self._trainers.running.get(name)
        if child is None:
            return
        is_daemon = name in self._servers.addresses
        self._harm.hit_a_trainer |= name in self._trainers.running
        if fault.action == "pause":
            if is_daemon:
                self._paused.setdefault(child, child.paused_s)
            child.pause(fault.lasts_s)
            return
        child.signal(_SIGNALS[fault.action])
        self._servers.keep_down(name, fault.lasts_s)
        if is_daemon:
            (self._harm.stopped if fault.action == "stop" else self._harm.lost).add(name)
        if fault.action == "replace":
            child.end()
            shutil.rmtree(self._supervisor.directory / name, ignore_errors=True)

    def _drain(self, name):
        command = self._servers.zeroctl_command("drain", self._servers.addresses[name])
        with (self._supervisor.directory / "nemesis.log").open("a") as log:
            zeroctl = subprocess.Popen(command, stdout=log, stderr=log)
        self._drains.append((self._servers.running.get(name), zeroctl))

    def _await_moment(self, fault):
        directory, wait = self._supervisor.directory, self._supervisor.wait
        if fault.moment is Moment.SAVE:
            before = set(directory.glob("saves/*"))
            wait(2 * LEASE_S, lambda: set(directory.glob("saves/*")) - before, every_s=0.003)
        elif fault.moment is Moment.RECOVERY:
            with ExitStack() as stack:
                logs = [stack.enter_context(path.open("rb")) for path in directory.glob("?.log")]
                lines = []
                for log in logs:
                    log.seek(0, os.SEEK_END)

                def has_logged_enough():
                    lines.extend(line for log in logs for line in log if b" saved " not in line)
                    return len(lines) >= fault.log_lines

                wait(1.5 * LEASE_S, has_logged_enough, every_s=0.003)
        wait(fault.delay_s, every_s=0.003)
