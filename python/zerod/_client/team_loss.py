"""Turns the failure of a team's collective into an error that names the rank which is gone.

A backend reports only a broken connection, and perhaps one to a rank that only gave up later. The
coordinator knows who went first.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

from zerod import _native
from zerod.errors import TrainerLost, Unavailable, ZerodError

# The coordinator sees a process end when its teammates do, so its notice comes at once or never.
_NOTICE_S = 5
_POLL_S = 0.01
# Tensor parallelism runs its collectives within PyTorch, which raises plain RuntimeErrors.
_BACKENDS = re.compile("gloo|nccl", re.IGNORECASE)


class TeamLoss:
    def __init__(self, trainer: _native.Trainer | None, is_elastic: bool) -> None:
        """`trainer` is None if it has no team."""
        self._trainer = trainer
        self._is_elastic = is_elastic
        self._loss = ""

    @property
    def may_return_alone(self) -> bool:
        """Whether it may resume without its team, in order to save.

        In an elastic job it would only hold up those that train on.
        """
        return bool(self._loss) and not self._is_elastic

    @contextmanager
    def naming(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.explain(error)
            raise

    def explain(self, error: RuntimeError) -> None:
        """Raises another error in place of this one, if a teammate's loss is its cause."""
        if _is_from_a_collective(error):
            self._loss = self._loss or self._await_notice()
            self.raise_loss()

    def raise_loss(self) -> None:
        if self._loss and self._is_elastic:
            raise Unavailable(f"the team has ended: {self._loss}")
        if self._loss:
            raise TrainerLost(
                f"{self._loss}. The rest of its team takes no more steps, but "
                "engine.save_checkpoint still works"
            )

    def _await_notice(self) -> str:
        if (trainer := self._trainer) is None:
            return ""
        deadline = time.monotonic() + _NOTICE_S
        while not (trainer.team_loss() or trainer.is_cut_off()) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return trainer.team_loss()


def _is_from_a_collective(error: RuntimeError) -> bool:
    if isinstance(error, ZerodError):
        return isinstance(error, Unavailable)
    return bool(_BACKENDS.search(str(error)))
