"""The steps that trainers report, and what they show about the job."""

import json
from collections import Counter, defaultdict
from typing import NamedTuple

_FILE = "steps.jsonl"


class Step(NamedTuple):
    trainer: str
    number: int
    grad_norm: float
    # The step was decided between these two times, on the clock that all processes share.
    called_s: float
    returned_s: float


class Rollback(NamedTuple):
    from_step: int
    to_step: int


def report(directory, step):
    """One short write appends the line whole, whichever process is killed."""
    with (directory / _FILE).open("a") as file:
        file.write(json.dumps(step) + "\n")


class History:
    def __init__(self, directory):
        self.norms = defaultdict(set)  # By step, from every trainer and every replay.
        self.steps_by_trainer = Counter()
        self.rollbacks = []
        self._path, self._read_bytes = directory / _FILE, 0
        self._newest = Step("", 0, 0, 0, 0)
        self._rolled_back_s = 0
        self._path.touch()

    def catch_up(self):
        with self._path.open("rb") as file:
            file.seek(self._read_bytes)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._read_bytes += len(line)
                self._add(Step(*json.loads(line)))

    def _add(self, step):
        """A paused trainer reports late, so only the times can tell that a step was taken again."""
        self.norms[step.number].add(step.grad_norm)
        self.steps_by_trainer[step.trainer] += 1
        if step.called_s < self._rolled_back_s:
            return
        if step.number > self._newest.number:
            self._newest = step
        elif step.called_s > self._newest.returned_s:
            self.rollbacks.append(Rollback(self._newest.number, step.number - 1))
            self._newest, self._rolled_back_s = step, step.returned_s
