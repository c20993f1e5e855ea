"""How the script learns that its job has gone back, on a double of the membership."""

from types import SimpleNamespace

import pytest

import zerod
from zerod._engine.rollbacks import Rollbacks
from zerod._parallel.layout import Layout


class Membership:
    """Its job is at step 7, and is a new one at step 5 after a rejoin."""

    job = "named"

    def __init__(self):
        self._admit("first", 7)

    def is_cut_off(self):
        return self.admission.job_id == "first"

    def rejoin(self):
        self._admit("second", 5)

    def _admit(self, job_id, step):
        self.admission = SimpleNamespace(job_id=job_id, progress=SimpleNamespace(step=step))


@pytest.fixture
def rollbacks():
    return Rollbacks(Membership(), Layout(), SimpleNamespace(steps=7))


def test_a_rollback_within_a_step_is_raised_once(rollbacks):
    with pytest.raises(zerod.RolledBack, match="from step 7 to step 5") as raised:
        rollbacks.rejoin_in_step()
    assert raised.value.step == 5
    rollbacks.rejoin_in_step()


def test_a_loop_over_the_loader_is_only_warned(rollbacks, caplog):
    rollbacks.open_loops = 1
    rollbacks.rejoin_in_step()
    assert "the loader replays from there" in caplog.text
