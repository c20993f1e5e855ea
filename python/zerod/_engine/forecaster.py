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
_LEAST_IDLE_CPUS = 0.75


class Forecaster:
    def __init__(self, membership: Membership, progress: Progress, local_trainers: int) -> None:
        self._membership = membership
        self._progress = progress
        self._cpus_each = (_native.usable_cpus() - _LEAST_IDLE_CPUS) / local_trainers
        self._began_s: tuple[float, float] | None = None  # On the clock, and in CPU time.
        self._has_idle_cpu = False

    def before_backward(self) -> None:
        if self._began_s is None:
            self._began_s = time.perf_counter(), time.process_time()
            if self._has_idle_cpu:
                self._membership.trainer.forecast(group_values(self._progress.optimizer))

    def after_pushes(self) -> None:
        """Judges by this step whether the next one leaves a core idle."""
        if self._began_s is not None:
            (began_s, began_cpu_s), self._began_s = self._began_s, None
            took_s, cpu_s = time.perf_counter() - began_s, time.process_time() - began_cpu_s
            self._has_idle_cpu = took_s > _LEAST_BACKWARD_S and cpu_s < took_s * self._cpus_each
