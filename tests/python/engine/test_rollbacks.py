"""How the script learns that its job has gone back, on doubles of the connection."""

from types import SimpleNamespace

import pytest

import zerod
from zerod._engine.rollbacks import Rollbacks
from zerod._parallel.layout import Layout


class Connection:
    """Its job is at step 7, and is a new one at step 5 after a rejoin."""

    job = "named"

    def __init__(self):
        self.trainer = self._trainer("first", 7, is_cut_off=True)

    def rejoin(self):
        self.trainer = self._trainer("second", 5, is_cut_off=False)

    def _trainer(self, job_id, step, is_cut_off):
        admission = SimpleNamespace(job_id=job_id, progress=SimpleNamespace(step=step))
        return SimpleNamespace(admission=admission, is_cut_off=lambda: is_cut_off)


@pytest.fixture
def rollbacks():
    return Rollbacks(Connection(), Layout(), SimpleNamespace(steps=7))


def test_a_rollback_within_a_step_is_raised_once(rollbacks):
    with pytest.raises(zerod.RolledBack, match="from step 7 to step 5") as raised:
        rollbacks.rejoin_in_step()
    assert raised.value.step == 5
    rollbacks.rejoin_in_step()


def test_a_loop_over_the_loader_is_only_warned(rollbacks, caplog):
    rollbacks.open_loops = 1
    rollbacks.rejoin_in_step()
    assert "the loader replays from there" in caplog.text
