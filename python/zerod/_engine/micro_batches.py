"""Decides how much each backward pass of a step counts, and when the step is complete."""

from collections.abc import Iterator
from contextlib import contextmanager

from zerod._config import Config
from zerod._engine.progress import Progress
from zerod._gradients.gradients import Gradients
from zerod._native import MAX_WEIGHT, MIN_WEIGHT
from zerod.errors import ConfigError


class MicroBatches:
    """In a plain loop, and without `scale_wrt_gas`, a trainer's passes count as one together.

    Otherwise a step with neither weights nor a deal counts as the accumulation count, as in
    DeepSpeed. In any other, passes without a weight that no `step` separates count as one.
    """

    def __init__(self, config: Config, progress: Progress, gradients: Gradients) -> None:
        self.accumulation_steps = config.gradient_accumulation_steps
        self.forced_boundary: bool | None = None if config.manages_accumulation else True
        self.is_in_no_sync = False
        self._was_in_no_sync = False  # At the last training forward pass.
        # The last step was ended by `optimizer.step()`, or there has been none.
        self.is_plain_loop = True
        self._config = config
        self._progress = progress
        self._gradients = gradients
        self.reset()

    def reset(self) -> None:
        self._weight = 0.0
        self._is_summed = False
        self._has_engine_backward = False
        self._unweighted: set[int] = set()  # The micro-batches that had a pass without a weight.
        self._fixed_weight: float | None = None

    @property
    def is_boundary(self) -> bool:
        if (deal := self._progress.deal) is not None:
            return self._progress.calls_in_step + 1 >= len(deal.numbers)
        if self.forced_boundary is not None:
            return self.forced_boundary
        return self._progress.calls_in_step + 1 >= self.accumulation_steps

    @property
    def is_plain(self) -> bool:
        """Whether the open step seems to be that of a plain loop, which has no count."""
        return self.is_plain_loop and not self._has_engine_backward and self._progress.deal is None

    @property
    def may_be_last(self) -> bool:
        """Whether the step may end after the present backward pass."""
        return self._syncs if self.is_plain else self.is_boundary

    @property
    def meets_others(self) -> bool:
        """Whether all trainers run the present pass, as one that DistributedDataParallel reduces.

        They must agree on this, so a trainer that has just joined goes by the job's last step.
        """
        if not (self._progress.was_plain and self.is_plain_loop) or self._has_engine_backward:
            return False
        if self._progress.deal is None:
            return self.forced_boundary is None and self._syncs
        # A deterministic step could take no further pass once it is sealed.
        return self.is_boundary and self._syncs and not self._config.deterministic

    @property
    def _syncs(self) -> bool:
        """DistributedDataParallel goes by where the forward pass was."""
        return not (self.is_in_no_sync or self._was_in_no_sync)

    def note_forward(self) -> None:
        self._was_in_no_sync = self.is_in_no_sync

    @property
    def weight(self) -> float:
        """What this trainer's part of the step counts for."""
        if self._fixed_weight is not None:
            return self._fixed_weight
        if self._weight == 0 or self._progress.deal is not None:
            return self._weight
        if self._is_summed or self.is_plain:
            return 1
        if self._progress.is_weighted:
            return self._weight
        return self.accumulation_steps

    def divisor(self, is_summed: bool = False) -> int:
        """Returns what `engine.backward` divides the loss by."""
        if self._progress.deal is not None:
            return len(self._progress.deal.numbers)
        return 1 if is_summed else self.accumulation_steps

    def loss_scale(self, is_summed: bool = False) -> float:
        """It overflows where DeepSpeed's does, and does so for any number of trainers."""
        deal, scale = self._progress.deal, self._progress.loss_scale
        if not self._config.scales_loss:
            return scale
        return scale / (self.divisor(is_summed) if deal is None else deal.total)

    def check(self, weight: float | None, is_summed: bool) -> None:
        self.check_dealt()
        if is_summed and (weight is not None or self._progress.deal is not None):
            raise ConfigError("scale_wrt_gas=False goes with neither weight= nor zerod's loader")
        if self._weight and is_summed != self._is_summed:
            raise ConfigError("scale_wrt_gas must be the same for all of a step's micro-batches")
        if weight and not MIN_WEIGHT <= weight <= MAX_WEIGHT:
            raise ConfigError(
                f"weight is {weight:g}: expected 0, or {MIN_WEIGHT:g} to {MAX_WEIGHT:g}"
            )

    def check_dealt(self) -> None:
        if self._config.deterministic and self._progress.deal is None:
            raise ConfigError(
                "with zerod.deterministic, every micro-batch must come from the loader that "
                "zerod.initialize returned"
            )

    @contextmanager
    def adding(self, weight: float | None, is_summed: bool, is_plain: bool) -> Iterator[None]:
        """Surrounds a backward pass, which `is_plain` unless it is `engine.backward`."""
        deal, index = self._progress.deal, self._progress.calls_in_step
        self._is_summed = is_summed
        self._has_engine_backward |= not is_plain
        self._progress.is_weighted |= weight is not None
        is_unweighted = weight is None and not is_summed
        if weight is None:
            weight = 1.0 if deal is None else deal.sizes[index]
        number = deal.numbers[index] if deal is not None and self._config.deterministic else None
        with self._gradients.taking(weight, self.loss_scale(is_summed), self.may_be_last, number):
            yield
        if not (is_unweighted and index in self._unweighted):
            self._count(weight)
        if is_unweighted:
            self._unweighted.add(index)

    def count_assigned(self) -> None:
        """Gradients that the script has assigned count as a pass, unless the step has had one."""
        if not self.weight:
            self._count(1.0)
        self._gradients.micro_batches = max(self._gradients.micro_batches, 1)

    def drop(self) -> None:
        """Forgets the step's passes so far, since the script has dropped their gradients."""
        self.reset()
        if (deal := self._progress.deal) is not None:
            deal.weights = [0.0] * len(deal.weights)

    def carry(self, weight: float) -> None:
        """Goes on with gradients from an earlier attempt, whose weight must stay the same."""
        if weight > 0:
            self._count(weight)
            self._fixed_weight, self._gradients.micro_batches = weight, 1

    def _count(self, weight: float) -> None:
        self._weight += weight
        if (deal := self._progress.deal) is not None and deal.numbers:
            deal.weights[self._progress.calls_in_step] += weight
