"""The engine under the names that DeepSpeed's scripts use."""

import copy
import math
import os
import weakref
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zerod._checkpoint.storage import Storage
from zerod._compat import parameters, zero_to_fp32
from zerod._compat.checkpoint import Importer, Unreachable, find_checkpoint
from zerod._compat.config_getters import ConfigGetters
from zerod._compat.lacking import advice_for
from zerod._compat.monitor import Monitor
from zerod._compat.offloading import OffloadedWeights, OffloadStateTypeEnum, kinds_to_offload
from zerod._compat.optimizer_attributes import add_attributes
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


class _EpochCounter:
    """All that scripts use of DeepSpeed's throughput timer. `steps_per_print` logs the rate."""

    def __init__(self) -> None:
        self.epoch_count = 0

    def update_epoch_count(self) -> None:
        self.epoch_count += 1


class DeepSpeedEngine(Engine, ConfigGetters):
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
        self.config: Any = copy.copy(read(source))
        self.training_dataloader: Loader | None = None
        if make_loader is not None:
            self.training_dataloader = make_loader(self._stepper, self._follower, self._rollbacks)
        self.micro_steps = 0
        self.stands_in = False  # The script takes it for DeepSpeed's own engine.
        self.monitor = monitor
        # These two are of the job's last step.
        self._grad_norm = self._membership.admission.last_grad_norm if self.global_steps else None
        self._was_skipped = not math.isfinite(self._grad_norm or 0)
        self._step_applied = False
        self._micro_batch_size = config.train_micro_batch_size_per_gpu
        self._batch_size = config.train_batch_size
        self._offloaded = OffloadedWeights()
        self._offloaded_kinds: set[OffloadStateTypeEnum] = set()
        self.tput_timer = _EpochCounter()
        monitor.watch(model, self.device)
        self._show_on_optimizer()
        if optimizer is not None:
            names = "offload_states", "reload_states"
            moves = {name: _weakly(getattr(self, name)) for name in names}
            add_attributes(optimizer, model, **moves)
        if config.stage == 3:
            parameters.label(*model.parameters())

    def backward(
        self,
        loss: torch.Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
        *,
        weight: float | torch.Tensor | None = None,
    ) -> torch.Tensor:
        with self.monitor.timing("backward"):
            scaled_loss = super().backward(loss, retain_graph, scale_wrt_gas, weight=weight)
        self.monitor.note_loss(scaled_loss)
        return scaled_loss

    def clip_grad_norm_(self, max_norm: float) -> float:
        with self.monitor.timing("step"):
            return super().clip_grad_norm_(max_norm)

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> StepResult | None:
        if lr_kwargs:
            raise ConfigError("lr_kwargs is not supported: step such a scheduler in the script")
        if not self._config.manages_accumulation and self._batch_size:
            per_pass = self._batch_size // self.gradient_accumulation_steps()
            self._progress.usual_batch_size = per_pass * self._gradients.micro_batches
        return super().step()

    def is_gradient_accumulation_boundary(self) -> bool:
        """If the script ends the steps itself, no backward pass is known to be the last."""
        return self._config.manages_accumulation and super().is_gradient_accumulation_boundary()

    def _run_step(self, step: Callable[[], StepResult | None]) -> StepResult | None:
        samples = self._progress.samples
        with self.monitor.timing("step"):
            result = super()._run_step(step)
        self.micro_steps += 1
        self._step_applied = result is not None and result.outcome == "applied"
        if result is not None:
            self._grad_norm, self._was_skipped = result.grad_norm, result.outcome == "skipped"
            self._show_on_optimizer()
            self.monitor.report(result, samples, self._progress, self._config.scales_loss)
        return result

    @wraps(Engine.save_checkpoint)  # Frameworks look for names in its signature.
    def save_checkpoint(self, save_dir: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        saved = super().save_checkpoint(save_dir, *args, **kwargs)
        if self.stands_in and self.local_rank == 0:
            zero_to_fp32.leave_script(save_dir, self._config.step_timeout_s)
        return saved

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().load_checkpoint(*args, **kwargs)
        finally:
            self._show_on_optimizer()

    def close(self) -> None:
        self.monitor.close()
        super().close()

    def destroy(self) -> None:
        """A model that cannot hold its weights keeps the job, for its next engine to take over."""
        if self.zerod_control.is_open and not self._weights.fit_in_memory(self._attached.tensors):
            return self._attached.keep_alive(self)
        self.close()

    def compile(
        self,
        backend: Any = "inductor",
        compile_kwargs: Mapping[str, Any] | None = None,
        schedule: None = None,
        compiled_autograd_enabled: bool = False,
        **options: Any,
    ) -> None:
        """Compiles the model in place, once."""
        if schedule is not None or compiled_autograd_enabled:
            raise ConfigError("engine.compile takes neither a schedule nor compiled autograd")
        if not self.is_compiled:
            self.module.compile(**{**(compile_kwargs or {}), **options, "backend": backend})

    @property
    def is_compiled(self) -> bool:
        return self.module._compiled_call_impl is not None

    def offload_states(
        self,
        include: Container[str] | None = None,
        device: str = "cpu",
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Frees GPU memory until `reload_states`. All trainers call it, between steps."""
        kinds = kinds_to_offload(include, device) | self._offloaded_kinds
        if kinds == self._offloaded_kinds:
            return
        self._offloaded.move_back()  # The state can move only while the weights are in place.
        if kinds & {"optim_states", "hp_params"}:
            self.zerod_control.keep_state_off_gpus(True)
        if "lp_params" in kinds:
            self.zerod_control.synchronize()
            self._weights.drop_cache()
            if self.device.type != "cpu":
                self._offloaded.move_out(self._weights.kept)
        self._offloaded_kinds = kinds

    def reload_states(self, non_blocking: bool = False) -> None:
        self._offloaded.move_back()
        self._offloaded_kinds = set()
        self.zerod_control.keep_state_off_gpus(False)

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the number of micro-batches in a step."""
        each = self._sizes_may_change() * self.dp_world_size
        if train_batch_size < each or train_batch_size % each:
            raise ConfigError(
                f"train_batch_size is {train_batch_size}: expected a multiple of {each}"
            )
        self._micro_batches.accumulation_steps = train_batch_size // each
        self._batch_size = self._progress.usual_batch_size = train_batch_size

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        self._sizes_may_change()
        if micro_batch_size < 1:
            raise ConfigError(f"micro_batch_size is {micro_batch_size}: expected at least 1")
        self._micro_batch_size = micro_batch_size
        micro_batches = self.gradient_accumulation_steps() * self.dp_world_size
        self.set_train_batch_size(micro_batch_size * micro_batches)

    def _consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        return self._whole_state(exclude_frozen_parameters)

    _zero3_consolidated_16bit_state_dict = _consolidated_16bit_state_dict

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        state: dict[str, Any] = self.module.state_dict(
            destination=destination, prefix=prefix, keep_vars=keep_vars
        )
        if exclude_frozen_parameters:
            for name, parameter in self.module.named_parameters(remove_duplicate=False):
                if not parameter.requires_grad:
                    state.pop(prefix + name, None)
        return state

    def get_mom(self) -> list[Any]:
        """Returns each group's `momentum` for SGD and RMSprop, and otherwise its `betas`, or 0."""
        if self.optimizer is None:
            return []
        key = "momentum" if str(self.optimizer_name()).lower() in ("sgd", "rmsprop") else "betas"
        return [group.get(key, 0.0) for group in self.optimizer.param_groups]

    def optimizer_name(self) -> str | None:
        if self._config.optimizer is not None:
            return self._config.optimizer.type.lower()
        return None if self.optimizer is None else type(self.optimizer).__name__

    @property
    def data_parallel_group(self) -> Any:
        if self._config.tensor_parallel > 1:
            raise ConfigError("under tensor parallelism, make that group from data_parallel_rank")
        return torch.distributed.group.WORLD

    def __getattr__(self, name: str) -> Any:
        with suppress(AttributeError):
            return super().__getattr__(name)
        raise AttributeError(f"neither zerod's engine nor its model has {name}; {advice_for(name)}")

    def empty_partition_cache(self) -> None:
        self._weights.drop_cache()

    def get_global_grad_norm(self) -> float | None:
        """Returns the last step's gradient norm, before clipping."""
        return self._grad_norm

    def was_step_applied(self) -> bool:
        return self._step_applied

    def train_batch_size(self) -> int | None:
        return self._batch_size

    def train_micro_batch_size_per_gpu(self) -> int | None:
        return self._micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self._micro_batches.accumulation_steps

    def get_batch_info(self) -> tuple[int | None, int | None, int]:
        sizes = self.train_batch_size(), self.train_micro_batch_size_per_gpu()
        return *sizes, self.gradient_accumulation_steps()

    @property
    def dp_world_size(self) -> int:
        return self.data_parallel_size

    def _sizes_may_change(self) -> int:
        """Returns the micro-batch's size."""
        if self._micro_batch_size is None or self.training_dataloader is not None:
            raise ConfigError(
                "the batch size can change only if the configuration has one, and the script has "
                "its own loader"
            )
        if self._progress.calls_in_step:
            raise ConfigError("the batch size can change only between two steps")
        return self._micro_batch_size

    def _show_on_optimizer(self) -> None:
        """Sets the attributes that scripts read from DeepSpeed's optimizer."""
        scale, overflow = self._progress.loss_scale, self._was_skipped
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


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    """An optimizer must not keep its engine open."""
    find = weakref.WeakMethod(method)

    def call(*args: Any, **kwargs: Any) -> None:
        if (found := find()) is None:
            raise ConfigError("the optimizer's engine is closed")
        found(*args, **kwargs)

    return call
