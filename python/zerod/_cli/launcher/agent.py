"""PyTorch's elastic agent, with a rendezvous in which all nodes restart together.

Its static rendezvous restarts only the node that failed, and counts on collectives to bring down
the others; our trainers would go on. It also keeps one store across restarts, in which restarted
trainers would find the addresses of the dead. Its dynamic one ignores --node_rank, and lets the
nodes' restart counts differ.
"""

import signal
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch._C._distributed_c10d import PrefixStore, TCPStore
from torch.distributed import DistError
from torch.distributed.elastic.agent.server.api import (
    RunResult,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.api import (
    DefaultLogsSpecs,
    SignalException,
    SubprocessContext,
)
from torch.distributed.elastic.rendezvous import (
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
)
from torch.distributed.elastic.utils.api import macros

from zerod._base.logs import log
from zerod._cli.launcher.node_plan import NodePlan
from zerod._cli.launcher.nodes import SILENCE_S, START_TIMEOUT_S, Nodes, serve_store
from zerod._cli.launcher.parent_death import dying_with_parent

# A large model takes minutes to save. Whoever is in a hurry sends a second signal.
_TIME_TO_SAVE_S = 1800
_REMINDER_S = 10


def run_trainers(plan: NodePlan, nodes: Nodes, check: Callable[[], None]) -> int:
    """Returns the launch's exit status. `check` is called often, and raises to end it."""
    command = dying_with_parent([*plan.program, *plan.script_arguments])
    command[1:] = [word.replace("$", "$$") for word in command[1:]]  # The agent expands templates.
    if plan.passes_local_rank:
        position = len(command) - len(plan.script_arguments)
        command.insert(position, f"--local_rank={macros.local_rank}")
    rounds = _Rounds(nodes)
    spec = WorkerSpec(
        role="trainer",
        local_world_size=plan.trainers,
        rdzv_handler=rounds,
        entrypoint=command[0],
        args=tuple(command[1:]),
        max_restarts=plan.max_restarts,
        monitor_interval=0.1,
    )
    with tempfile.TemporaryDirectory(prefix="zerod-launch-", ignore_cleanup_errors=True) as logs:
        agent = _Agent(spec, logs, rounds, check)
        agent.run()
    return agent.status


class _Rounds(RendezvousHandler):
    """A round is one start of all trainers. Each round gives them an empty store."""

    def __init__(self, nodes: Nodes) -> None:
        self.nodes = nodes
        self.number = -1
        self._trainers_store: TCPStore | None = None

    def key(self, name: str) -> str:
        return f"round/{self.number}/{name}"

    def next_rendezvous(self) -> RendezvousInfo:
        place = self.nodes.place
        self.number += 1
        self.nodes.barrier(self.key("ready"), SILENCE_S if self.number else START_TIMEOUT_S)
        port = 0
        if place.rank == 0:
            self._trainers_store = None  # Frees its port.
            # Several launchers use --master_port themselves.
            wanted = place.master_port if place.count == 1 else 0
            self._trainers_store = serve_store(place.master_host, wanted)
            port = self._trainers_store.port
        port = int(self.nodes.broadcast(self.key("port"), str(port), SILENCE_S))
        store = PrefixStore(self.key("agent"), self.nodes.store)
        address = RendezvousStoreInfo(place.master_host, port)
        return RendezvousInfo(store, place.rank, place.count, address)

    @property
    def use_agent_store(self) -> bool:
        return True

    def get_backend(self) -> str:
        return "zerod"

    def get_run_id(self) -> str:
        return "zerod"

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


class _Agent(LocalElasticAgent):
    """Reports failure if any node's trainers have failed, and success once all nodes' have."""

    def __init__(
        self, spec: WorkerSpec, logs: str, rounds: _Rounds, check: Callable[[], None]
    ) -> None:
        super().__init__(spec, DefaultLogsSpecs(log_dir=logs))
        self.status = 0
        self._rounds = rounds
        self._check = check
        self._success: RunResult | None = None

    def _invoke_run(self, *arguments: Any, **options: Any) -> RunResult:
        try:
            return super()._invoke_run(*arguments, **options)
        except SignalException as stop:
            try:
                self._let_trainers_finish(stop.sigval)
            finally:
                self._shutdown(signal.SIGKILL)
            raise

    def _let_trainers_finish(self, number: signal.Signals) -> None:
        """Passes the signal on, and waits. PyTorch's agent would kill them after 30 s."""
        if not isinstance(self._pcontext, SubprocessContext):
            return
        trainers = self._pcontext.subprocess_handlers.values()
        for trainer in trainers:
            if trainer.proc.poll() is None:
                trainer.close(number)
        start = reminded = time.monotonic()
        while any(trainer.proc.poll() is None for trainer in trainers):
            if time.monotonic() - start > _TIME_TO_SAVE_S:
                log.error(
                    "the trainers have not ended in %g s, so they are killed", _TIME_TO_SAVE_S
                )
                return
            if time.monotonic() - reminded > _REMINDER_S:
                reminded = time.monotonic()
                log.warning("still waiting for the trainers to end; another signal kills them")
            with suppress(DistError):  # They may finish without node 0's launcher.
                self._rounds.nodes.heartbeat()
            time.sleep(0.1)

    def _shutdown(self, *arguments: Any, **options: Any) -> None:
        try:
            super()._shutdown(*arguments, **options)
        except SignalException:  # It cuts the trainers' grace period short.
            super()._shutdown(signal.SIGKILL)
            raise

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        rounds, nodes = self._rounds, self._rounds.nodes
        failed, done = rounds.key("failed"), rounds.key("done")
        result = self._success or super()._monitor_workers(worker_group)
        self._check()
        nodes.keep_watch()
        if result.state == WorkerState.SUCCEEDED and self._success is None:
            self._success = result
            nodes.arrive(done)
        elif result.state not in (WorkerState.SUCCEEDED, WorkerState.HEALTHY):
            nodes.store.compare_set(failed, "", _failure_of(result))

        if nodes.store.check([failed]):
            status, _, cause = nodes.store.get(failed).decode().partition(" ")
            self.status, self._success = int(status), None
            if rounds.number < (allowed := worker_group.spec.max_restarts):
                log.warning("%s; restart %d of %d", cause, rounds.number + 1, allowed)
            else:
                log.error("%s%s", cause, "; no restarts are left" * bool(allowed))
            return RunResult(WorkerState.FAILED, failures=result.failures)
        if self._success is not None and nodes.have_arrived(done):
            self.status = 0
            return self._success
        return RunResult(WorkerState.HEALTHY)


def _failure_of(result: RunResult) -> str:
    """Returns an exit status as a shell would give it, a space, and the cause."""
    # Trainers that the agent stopped because of the first come after it.
    for rank, failure in result.failures.items():
        if (code := failure.exitcode) < 0:
            return f"{128 - code} rank {rank} was killed by {failure.signal_name()}"
        return f"{code} rank {rank} exited with status {code}"
    return "1 a trainer is stuck"
