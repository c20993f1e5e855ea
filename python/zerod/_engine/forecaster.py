"""Lets the daemons compute a step's weights during its backward pass, if there is a core for that.

They need the step's hyperparameters for it. A forecast that turns out wrong costs only time.
"""

import time

from zerod import _native
from zerod._client.membership import Membership
from zerod._engine.progress import Progress
from zerod._optim.rules import group_values

# A shorter backward pass has nothing worth hiding behind it.
_LEAST_BACKWARD_S = 0.01
# What this launch must leave of the CPUs that it may use.
_LEAST_SPARE_CPUS = 0.75
# What must be idle on the whole host, where the daemon may be computing ahead already.
_LEAST_IDLE_CPUS = 0.25


class Forecaster:
    def __init__(self, membership: Membership, progress: Progress, local_trainers: int) -> None:
        self._membership = membership
        self._progress = progress
        self._cpus_each = (_native.usable_cpus() - _LEAST_SPARE_CPUS) / local_trainers
        # The clock, this process's CPU time, and the host's idle time if it is of interest.
        self._began_s: tuple[float, float, float | None] | None = None
        self._leaves_cpus = self._should_forecast = False

    def before_backward(self) -> None:
        if self._began_s is None:
            idle_s = _host_idle_s() if self._leaves_cpus else None
            self._began_s = time.perf_counter(), time.process_time(), idle_s
            if self._should_forecast:
                self._membership.trainer.forecast(group_values(self._progress.optimizer))

    def after_pushes(self) -> None:
        """Judges by this step whether the next one leaves a core idle."""
        if self._began_s is None:
            return
        (began_s, began_cpu_s, began_idle_s), self._began_s = self._began_s, None
        took_s, cpu_s = time.perf_counter() - began_s, time.process_time() - began_cpu_s
        self._leaves_cpus = took_s > _LEAST_BACKWARD_S and cpu_s < took_s * self._cpus_each
        idle_s = 0 if began_idle_s is None else _host_idle_s() - began_idle_s
        self._should_forecast = self._leaves_cpus and idle_s > took_s * _LEAST_IDLE_CPUS


def _host_idle_s() -> float:
    """Returns the time for which the host's CPUs have been idle, all added up."""
    with open("/proc/uptime", "rb") as file:
        return float(file.read().split()[1])
