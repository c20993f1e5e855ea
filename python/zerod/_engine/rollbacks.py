"""Tells the script when its job has lost its state, and has gone back to a checkpoint."""

from zerod._base.logs import log
from zerod._client.membership import Membership
from zerod._engine.progress import Progress
from zerod._parallel.layout import Layout
from zerod.errors import RolledBack


class Rollbacks:
    """It knows a job that has gone back by its new id."""

    def __init__(self, membership: Membership, layout: Layout, progress: Progress) -> None:
        self.open_loops = 0  # Loops over zerod's loader, which replay the steps that were lost.
        self._membership = membership
        self._layout = layout
        self._progress = progress
        self._told_job_id = membership.admission.job_id

    def rejoin_in_step(self) -> None:
        """Rejoins without catching up, since the script may hold a graph or a batch."""
        if self._membership.is_cut_off() or not self._layout.is_alone:
            self._membership.rejoin()
        admission = self._membership.admission
        if admission.job_id != self._told_job_id:
            self.tell(admission.job_id, self._progress.steps, admission.progress.step)

    def tell(self, job_id: str, before: int, now: int) -> None:
        """Raises RolledBack, unless a loader will replay the steps from `now` to `before`."""
        self._told_job_id = job_id
        message = f"job '{self._membership.job}' has gone back from step {before} to step {now}"
        if not self.open_loops:
            raise RolledBack(f"{message}, its last good checkpoint", now)
        log.warning("%s, and the loader replays from there", message)
