"""One cluster and one job, from their start through bursts of faults to their removal."""

import json
import re
import signal
import time

from nemesis import checks, leftovers, training
from nemesis.burst import Burst
from nemesis.history import History
from nemesis.plan import LEASE_S, Fault
from processes import Daemon, Launches, run

# It is ample for a machine that runs several seeds on each core.
PATIENCE_S = 120


class Hang(Exception):
    pass


class Episode:
    def __init__(self, supervisor, timeout_s=PATIENCE_S):
        self.findings = []
        self.faults = 0
        self._supervisor, self._patience_s = supervisor, timeout_s
        self._shape, self._directory = supervisor.shape, supervisor.directory
        self._servers, self._trainers = supervisor.servers, supervisor.trainers
        self._history = supervisor.trainers.history
        self._status = None  # As of the last time that all was well.
        self._saved_step = 0

    def run(self, plan, deadline_s):
        """After `deadline_s` it begins no burst but the first."""
        try:
            self.start(awaits_the_job=not plan.strikes_the_creation)
            for faults in plan.bursts:
                self.survive(faults)
                if time.monotonic() > deadline_s:
                    break
            self.finish_training()
            self.remove_everything()
        except Hang as hang:
            self._find([f"hang: {hang}"])
            self._supervisor.log(f"status: {json.dumps(self._servers.status())}")
            self._trainers.signal_all(signal.SIGUSR1)  # They log their stacks.
            self._supervisor.wait(1)
        self._find(f"crash: {text}" for text in self._servers.crashes + self._trainers.crashes)

    def start(self, awaits_the_job=True):
        self._await("the cluster did not form", self._whole_status)
        self._trainers.wanted = 2
        if awaits_the_job:
            self._await_health()

    def survive(self, faults):
        """Then it ends the maintenance of the drained daemons, one at a time."""
        drained = self._run_burst(faults)
        self.faults += len(faults)
        while draining := self._names("is_draining"):
            name = draining[0]
            if name == "d" and name in drained:  # The spare goes for good.
                self._servers.daemons.remove(name)
            drained.discard(name)
            self._run_burst([Fault("stop", "daemon", name)], drained)

    def _run_burst(self, faults, drained=frozenset()):
        """Returns the daemons that are `drained` afterwards."""
        saved_step = self._saved_step
        coordinator = self._names("is_coordinator")[0] if self._status else "a"
        with Burst(self._supervisor, coordinator) as burst:
            for fault in faults:
                burst.strike(fault)
            self._await("a process did not stop, start or finish its drain", burst.is_over)
            self._await_health()
            drained = drained | burst.drained()
            self._judge(burst.harm(), saved_step)
        addresses = [self._servers.addresses[name] for name in drained]
        self._find(checks.forgotten_drains(self._status, addresses))
        return set(drained)

    def _judge(self, harm, saved_step):
        rollbacks, errors = self._history.rollbacks, self._trainers.errors
        steps = self._history.steps_by_trainer
        self._supervisor.log(f"all is well again, after {harm} and {rollbacks}")
        self._find(checks.lost_steps(rollbacks, harm, self._shape.replicas, saved_step))
        self._find(checks.failed_trainers(errors, harm, self._shape.workload, steps, saved_step))
        rollbacks.clear()
        errors.clear()

    def finish_training(self):
        """A new launch takes the job past one more periodic save, and its result is checked."""
        trainers, workload = self._trainers, self._shape.workload
        trainers.wanted = 0
        trainers.signal_all(signal.SIGKILL)
        self._await("a trainer outlived SIGKILL", lambda: not trainers.running)
        trainers.errors.clear()
        every = training.SAVE_EVERY_STEPS
        last_step = (max(self._history.norms) // every + 2) * every
        trainers.launch(last_step)
        self._await("the last launch did not finish", lambda: not trainers.running)
        self._judge(checks.Harm(), self._saved_step)
        norms, weights = _train_undisturbed(self._directory / "undisturbed", workload, last_step)
        self._find(checks.wrong_norms(self._history.norms, norms))
        if trainers.weights:
            self._find(checks.wrong_weights(trainers.weights[0], weights, workload, last_step))
        else:
            self._find(["failed trainer: the last launch gave no weights"])

    def remove_everything(self):
        servers, directory = self._servers, self._directory
        self._expect_none(leftovers.among_checkpoints, directory / "saves", self._shape.keep)
        self._expect_none(leftovers.among_checkpoints, directory / "own-saves", 1)
        for checkpoint in directory.glob("*saves/[!.]*/"):
            self._zeroctl("verify", checkpoint)
        self._zeroctl("delete", "nemesis")
        self._expect_none(leftovers.in_daemons, servers)
        self._expect_none(leftovers.on_daemons_disks, directory)
        stopping = [servers.running[name] for name in servers.daemons]
        servers.daemons.clear()
        for daemon in stopping:
            daemon.signal(signal.SIGTERM)
        self._await("a daemon did not stop", servers.are_calm)
        self._find(f"crash: {each.name} failed to stop" for each in stopping if each.popen.poll())
        if servers.etcd:
            self._expect_none(leftovers.in_etcd, servers.etcd)
        self._expect_none(leftovers.processes, directory)

    def _zeroctl(self, *arguments):
        if (result := run(*self._servers.zeroctl_command(*arguments))).returncode:
            self._find([f"zeroctl {arguments[0]} failed: {result.stderr.strip()}"])

    def _expect_none(self, find, *arguments):
        """Some things go only when a lease has run out."""
        seconds = min(self._patience_s, 10 * LEASE_S)
        if not self._supervisor.wait(seconds, lambda: not list(find(*arguments)), every_s=0.2):
            self._find(f"left behind: {text}" for text in find(*arguments))

    def _await_health(self):
        """Every trainer takes steps, every copy is whole, and there is a checkpoint."""
        steps = self._history.steps_by_trainer
        before = steps.copy()

        def status_if_healthy():
            is_calm = self._servers.are_calm() and self._trainers.are_calm()
            if not is_calm or any(steps[n] < before[n] + 3 for n in self._trainers.running):
                return None
            status = self._whole_status()
            job = status["jobs"][0] if status and status["jobs"] else None
            is_whole = job and job["copies"] >= self._shape.replicas
            if is_whole and (saved := re.search(r"global_step(\d+)[^/]*$", job["last_checkpoint"])):
                self._saved_step = int(saved[1])
            return is_whole and self._saved_step and status

        self._status = self._await("the job did not recover", status_if_healthy)

    def _whole_status(self):
        """None unless just the daemons that should run have joined."""
        status = self._servers.status()
        wanted = sorted(self._servers.addresses[name] for name in self._servers.daemons)
        joined = sorted(daemon["address"] for daemon in status["daemons"]) if status else None
        return status if joined == wanted else None

    def _names(self, flag):
        addresses = [daemon["address"] for daemon in self._status["daemons"] if daemon[flag]]
        return [name for name, address in self._servers.addresses.items() if address in addresses]

    def _await(self, failure, condition):
        if value := self._supervisor.wait(self._patience_s, condition, every_s=0.1):
            return value
        errors = [f"; {name} raised {error!r}" for name, error in self._trainers.errors[-1:]]
        raise Hang(f"{failure} within {self._patience_s} s{''.join(errors)}")

    def _find(self, findings):
        for finding in findings:
            self._supervisor.log(f"FINDING {finding}")
            self.findings.append(finding)


def _train_undisturbed(directory, workload, steps):
    """On one daemon. Returns the norms and the last weights."""
    directory.mkdir()
    history, launches = History(directory), Launches()
    flags = ["--state-dir", directory / "state", "--nvme-dir", directory / "nvme"]
    daemon = Daemon(*flags, "--threads", "1", "--log-level", "error")
    try:
        trainers = launches.start(2 if workload.is_team else 1)
        for rank, trainer in enumerate(trainers):
            settings = {"address": daemon.address}
            trainer.submit(training.train, directory, f"rank{rank}", workload, settings, steps)
        weights = [trainer.result(PATIENCE_S + steps) for trainer in trainers]
    finally:
        launches.kill()
        daemon.stop()
    history.catch_up()
    return history.norms, weights[0]
