"""Ends this trainer's part of an attempt, and takes that back if the script goes on.

The gradient is known only once all trainers have sealed. So a script that reads it seals, and one
that then edits it, or runs another backward pass, reopens the attempt and seals again. A plain
loop also seals wherever DistributedDataParallel would reduce, since one trainer alone may read.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from zerod import _native
from zerod._client.connection import Connection
from zerod._config import Config
from zerod._engine.attached_model import AttachedModel
from zerod._engine.forecaster import Forecaster
from zerod._engine.micro_batches import MicroBatches
from zerod._engine.progress import Progress
from zerod._engine.script_schedule import Moment
from zerod._gradients.gradients import Gradients
from zerod._gradients.step_gradient import Norms, SumEdit, Use
from zerod._model.tensors import JobTensor, Target, export
from zerod._optim.rules import group_values
from zerod._parallel.layout import Layout
from zerod._updates.optimizer_hooks import OptimizerHooks
from zerod._weights.weights import Weights
from zerod.errors import ConfigError, ZerodError

_NOTHING = nullcontext()


class Sealer:
    def __init__(
        self,
        config: Config,
        connection: Connection,
        layout: Layout,
        progress: Progress,
        weights: Weights,
        gradients: Gradients,
        attached: AttachedModel,
        micro_batches: MicroBatches,
        hooks: OptimizerHooks,
    ) -> None:
        self.someone_sat_out = False  # In some step, a trainer was dealt no micro-batch.
        self._is_ordered = config.deterministic
        self._membership = connection.membership
        self._transfers = connection.transfers
        self._schema = connection.schema
        self._rank_monitor = connection.rank_monitor
        self._layout = layout
        self._progress = progress
        self._weights = weights
        self._gradients = gradients
        self._attached = attached
        self._edits = attached.edits
        self._micro_batches = micro_batches
        self._hooks = hooks
        self._forecaster = Forecaster(self._membership, progress, connection.local_trainers)
        self._sealed_weight = 0.0
        self.reset()

    def reset(self) -> None:
        self._norms: Norms | None = None
        self._has_pushed_all = False
        self._ended_number: int | None = None

    @property
    def is_measured(self) -> bool:
        return self._trainer.phase == "measured"

    @property
    def has_others(self) -> bool:
        return self._membership.trainers > 1

    def before_backward(self) -> None:
        if self._is_ordered and self._has_pushed_all:
            raise ZerodError(
                "with zerod.deterministic, a step's gradient can be read, edited or dropped only "
                "after its last backward pass"
            )
        self._has_pushed_all = False
        self._forecaster.before_backward()

    def end_micro_batch(self) -> None:
        """If micro-batches are ordered, each starts from the step's buffers; the first's count."""
        deal = self._progress.deal
        if not self._is_ordered or deal is None or not deal.numbers:
            return
        number = deal.numbers[self._progress.calls_in_step]
        if number == self._ended_number:
            return
        with self._membership.resumable():
            self._gradients.end_micro_batch(number)
            self._membership.unless_lost(lambda: self._edits.rewind_buffers(offer=number == 0))
        self._ended_number = number

    def push_all(self) -> None:
        """Pushes what this trainer and its peers still hold of the backward passes so far."""
        if self._has_pushed_all:
            return
        self.end_micro_batch()
        self._gradients.push_sums()
        self._forecaster.after_pushes()
        self._attached.barrier("step")
        try:
            self._layout.confirm()
        except ConfigError:
            self._transfers.abandon("the ranks of its group disagree")
            raise
        membership = self._membership
        self._rank_monitor.await_others(self._progress.steps, membership.count_trainers)
        if membership.has_resumed_in_step:
            membership.count_trainers()  # Some may have come back later, and the commit counts all.
        self._has_pushed_all = True

    def seal(self) -> None:
        """Lets any other trainer read the gradient without this one. It waits only for peers."""
        with self._membership.resumable():
            self.push_all()
            self._seal_unless_sealed(None)

    def restate(self, moment: Moment) -> None:
        """Tells the job what the script has done to the schedule since `optimizer.step()`."""
        if not self._progress.may_restate:
            return
        with self._membership.lock:  # Any thread may run a forward pass.
            with self._hooks.as_in_job():
                state = self._progress.restatement(moment)
            if state:
                self._membership.unless_lost(lambda: self._trainer.restate(state, moment == "last"))

    def measure(self) -> Norms:
        """Seals unless it has, and waits for the other trainers to do so."""
        if self._norms is not None and self._is_sealed_as_is():
            return self._norms
        if self._is_ordered and not self._micro_batches.is_boundary:
            raise ZerodError(
                "with zerod.deterministic, the gradient is known only at an accumulation boundary"
            )
        with self._membership.resumable():
            self.seal()
            found = self._membership.unless_lost(self._trainer.norms)
        self._norms = Norms()
        if found is not None:
            self._norms = Norms(found.total, found.weight, found.of_tensor, found.seat)
        return self._norms

    def fetch_sum(self, tensor: JobTensor) -> torch.Tensor:
        """Returns this rank's box of the mean gradient. A lost step has zeros."""
        norms = self.measure()
        values = torch.zeros(tensor.own_shape, dtype=torch.float32, device=tensor.device)
        if tensor.id in norms.of_tensor and norms.weight > 0:
            arrays = [(tensor.target, export(values))]
            self._membership.unless_lost(lambda: self._transfers.read(arrays, "gradient"))
            values.div_(norms.weight)
        return values

    def reopen(
        self,
        continues: bool = False,
        cleared: Sequence[int] = (),
        edits: Sequence[SumEdit] = (),
        restarts: bool = False,
    ) -> None:
        """Takes the seal back, if there is one. It waits for the other trainers."""
        if not self.is_measured:
            return
        with self._abandoning():
            self._end_fetches()
            reopen = self._trainer.reopen
            self._membership.defer_failure(lambda: reopen(continues, restarts, cleared, edits))
            if continues:
                self._trainer.raise_void_error()

    def restart(self) -> None:
        self.measure()
        self.reopen(continues=True, restarts=True)
        self._gradients.reset()
        self._micro_batches.drop()

    def push_mean(self, values: Iterable[tuple[JobTensor, torch.Tensor | None]]) -> None:
        """Pushes this trainer's part of gradients that all trainers have. None stands for zeros."""
        self._micro_batches.count_assigned()
        if self._is_ordered and self._norms is None:
            self.measure()
        weight, deal = self._micro_batches.weight, self._progress.deal
        if self._is_ordered and deal is not None:  # One trainer pushes, so the order is fixed.
            weight = (self._norms or Norms()).weight if 0 in deal.numbers else 0
        self.reopen()
        with self._abandoning():
            for tensor, own in values:
                if tensor.is_pushed and weight > 0 and tensor.shape.numel() > 0:
                    target, own = _one_zero(tensor) if own is None else (tensor.target, own)
                    self._transfers.push([(target, export(own))], weight=weight)
            self._transfers.flush()

    def commit(
        self, use: Use, max_norm: float, as_if_applied: AbstractContextManager[None] = _NOTHING
    ) -> None:
        """Sends the commit, with a seal unless the last one still holds."""
        self.restate("last")
        factors = [use.factors.get(i, 1.0) for i in range(max(use.factors, default=-1) + 1)]
        groups = group_values(self._progress.optimizer)
        description = self._attached.new_description()
        with as_if_applied:
            # A step that keeps sums is followed by another for the same samples.
            trainers = 0 if use.kept else self._membership.trainers
            state, restates = self._progress.state_for_commit(trainers)
        self._send((groups, max_norm, state, description, factors, use.ignored, use.kept, restates))

    def commit_void(self) -> None:
        """Ends an attempt that is void, or that this trainer has abandoned."""
        self._send((group_values(self._progress.optimizer), 0, b"", b"", [], [], [], False))

    def _send(self, commit: Any) -> None:
        if not self._seal_unless_sealed(commit):
            self._end_fetches()
            self._membership.defer_failure(lambda: self._trainer.commit(commit))

    @property
    def _trainer(self) -> _native.Trainer:
        return self._membership.trainer

    def _end_fetches(self) -> None:
        """The client drops those that are under way when it seals, commits or reopens."""
        self._weights.wait()
        # An optimizer that runs in the trainers needs the memory.
        self._weights.drop_cache(for_step=not self._schema.own_optimizers)

    def _is_sealed_as_is(self) -> bool:
        phase = self._trainer.phase
        is_same = self._sealed_weight == self._micro_batches.weight
        return phase == "void" or (phase == "measured" and is_same)

    def _seal_unless_sealed(self, commit: Any) -> bool:
        if not self._is_sealed_as_is():
            self.reopen()
        if self._trainer.phase != "computing":
            return False
        deal = self._progress.deal
        self.someone_sat_out |= deal is not None and deal.total < deal.numbers.step
        self._norms, self._sealed_weight = None, self._micro_batches.weight
        weight = self._sealed_weight
        dealt = [] if deal is None else list(zip(deal.numbers, deal.weights, strict=True))
        if not self._layout.reports_weight:
            weight, dealt = 0, []
        self._end_fetches()
        total = 0 if deal is None else deal.total
        self._membership.defer_failure(lambda: self._trainer.seal(weight, commit, total, dealt))
        return True

    @contextmanager
    def _abandoning(self) -> Iterator[None]:
        """After an exception in the block, the sums cannot be relied on."""
        with self._membership.resumable():
            try:
                yield
            except BaseException as error:
                self._transfers.abandon(
                    f"an edit of the gradient stopped with {type(error).__name__}"
                )
                raise


def _one_zero(tensor: JobTensor) -> tuple[Target, torch.Tensor]:
    """The daemons take a tensor's other elements to be zeros too."""
    ones = [1] * len(tensor.shape)
    target: Target = (tensor.id, [0] * len(ones), ones) if ones else tensor.id
    return target, torch.zeros(ones, dtype=torch.float32, device="cpu")
