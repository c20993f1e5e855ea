"""The scheduler that `Accelerator.prepare` returns."""

from typing import Any

from accelerate.scheduler import AcceleratedScheduler


class CountedScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """Advances `count` times a step. Accelerate's own counts ranks, not copies of the model."""

    def __init__(self, scheduler: Any, optimizers: Any, count: int, with_optimizer: bool) -> None:
        super().__init__(scheduler, optimizers, with_optimizer, split_batches=True)
        self._count = count

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not (self.step_with_optimizer and self.gradient_state.sync_gradients):
            return super().step(*args, **kwargs)  # type: ignore[no-any-return]
        for _ in range(self._count):
            last = getattr(self.scheduler, "total_steps", None)  # OneCycleLR refuses to pass it.
            if last is None or self.scheduler._step_count <= last:
                super().step(*args, **kwargs)
