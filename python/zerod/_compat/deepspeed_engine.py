"""The engine under the names that DeepSpeed's scripts use."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zerod._checkpoint.storage import Storage
from zerod._compat import parameters
from zerod._compat.checkpoint import Importer, Unreachable, find_checkpoint
from zerod._compat.monitor import Monitor
from zerod._config import Config
from zerod._config.reading import read
from zerod._engine.engine import Engine
from zerod._engine.follower import Follower, StepResult
from zerod._engine.loader import Loader
from zerod._engine.rollbacks import Rollbacks
from zerod._engine.stepper import Stepper
from zerod._launch.ranks import Launch
from zerod._optim.schedule import Scheduler
from zerod.errors import ConfigError, StorageTimeout


class DeepSpeedEngine(Engine):
    """What `zerod.initialize` returns."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        scheduler: Scheduler | None,
        config: Config,
        launch: Launch,
        data_settings: str,
        takes_over: bool,
        source: object,
        make_loader: Callable[[Stepper, Follower, Rollbacks], Loader] | None,
    ) -> None:
        monitor = Monitor(config.reports, is_reporter=launch.rank == 0 and optimizer is not None)
        super().__init__(model, optimizer, scheduler, config, launch, data_settings, takes_over)
        self.config = copy.copy(read(source))
        self.training_dataloader: Loader | None = None
        if make_loader is not None:
            self.training_dataloader = make_loader(self._stepper, self._follower, self._rollbacks)
        self.micro_steps = 0
        self._monitor = monitor
        self._last: StepResult | None = None
        self._step_applied = False
        monitor.watch(model, self.device)
        self._show_on_optimizer()
        if config.stage == 3:
            parameters.label(model)

    def backward(
        self,
        loss: torch.Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
        *,
        weight: float | torch.Tensor | None = None,
    ) -> torch.Tensor:
        with self._monitor.timing("backward"):
            scaled_loss = super().backward(loss, retain_graph, scale_wrt_gas, weight=weight)
        self._monitor.note_loss(scaled_loss)
        return scaled_loss

    def clip_grad_norm_(self, max_norm: float) -> float:
        with self._monitor.timing("step"):
            return super().clip_grad_norm_(max_norm)

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> StepResult | None:
        if lr_kwargs:
            raise ConfigError("lr_kwargs is not supported: step such a scheduler in the script")
        return super().step()

    def _run_step(self, step: Callable[[], StepResult | None]) -> StepResult | None:
        samples = self._progress.samples
        with self._monitor.timing("step"):
            result = super()._run_step(step)
        self.micro_steps += 1
        self._step_applied = result is not None and result.outcome == "applied"
        if result is not None:
            self._last = result
            self._show_on_optimizer()
            self._monitor.report(result, samples, self._progress, self.fp16_enabled())
        return result

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().load_checkpoint(*args, **kwargs)
        finally:
            self._show_on_optimizer()

    def close(self) -> None:
        self._monitor.close()
        super().close()

    def destroy(self) -> None:
        self.close()

    def empty_partition_cache(self) -> None:
        self._weights.drop_cache()

    def get_global_grad_norm(self) -> float | None:
        """Returns the last step's gradient norm, before clipping."""
        return None if self._last is None else self._last.grad_norm

    def was_step_applied(self) -> bool:
        return self._step_applied

    def fp16_enabled(self) -> bool:
        return self._config.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.dtype == torch.bfloat16

    def train_batch_size(self) -> int | None:
        return self._config.train_batch_size

    def train_micro_batch_size_per_gpu(self) -> int | None:
        return self._config.train_micro_batch_size_per_gpu

    def gradient_accumulation_steps(self) -> int:
        return self._config.gradient_accumulation_steps

    def get_batch_info(self) -> tuple[int | None, int | None, int]:
        sizes = self.train_batch_size(), self.train_micro_batch_size_per_gpu()
        return *sizes, self.gradient_accumulation_steps()

    def gradient_clipping(self) -> float:
        return self._config.gradient_clipping

    def zero_optimization_stage(self) -> int:
        return self._config.stage

    def zero_optimization(self) -> bool:
        return self._config.stage > 0

    def steps_per_print(self) -> int | None:
        return self._config.reports.every_steps or None

    def wall_clock_breakdown(self) -> bool:
        return self._config.reports.wall_clock

    def autotp_size(self) -> int:
        return self._config.tensor_parallel

    @property
    def dp_world_size(self) -> int:
        return self.data_parallel_size

    @property
    def mp_world_size(self) -> int:
        return self._config.tensor_parallel

    def _show_on_optimizer(self) -> None:
        """Sets the attributes that scripts read from DeepSpeed's optimizer."""
        scale = self._progress.loss_scale
        overflow = self._last is not None and self._last.outcome == "skipped"
        vars(self._progress.optimizer).update(loss_scale=scale, cur_scale=scale, overflow=overflow)

    def _find_foreign(
        self, directory: str, tag: str, optimizer_state: bool, schedule: bool
    ) -> Importer | Unreachable | None:
        storage = Storage(directory, self._config.step_timeout_s)
        try:
            path = storage.call(find_checkpoint, directory, tag, self._config.prefers_universal)
        except StorageTimeout as error:
            return Unreachable(error)
        if path is None:
            return None
        return Importer(
            path, storage, self._attached.tensors, self._progress, optimizer_state, schedule
        )
