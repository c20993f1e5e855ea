"""The object that a training script drives."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from zerod._base.device import choose_device
from zerod._base.logs import log, warn_once
from zerod._checkpoint.description import describe
from zerod._checkpoint.model_file import whole_state, write_state
from zerod._client.connection import Connection
from zerod._config import Config
from zerod._engine.attached_model import AttachedModel
from zerod._engine.checkpoints import Checkpoints, Load
from zerod._engine.control import Control
from zerod._engine.follower import Follower, StepResult
from zerod._engine.micro_batches import MicroBatches
from zerod._engine.open_step import OpenStep
from zerod._engine.passes import BackwardPasses
from zerod._engine.progress import Progress
from zerod._engine.rollbacks import Rollbacks
from zerod._engine.sealer import Sealer
from zerod._engine.stepper import Stepper
from zerod._gradients.gradients import Gradients
from zerod._gradients.step_gradient import StepGradient
from zerod._launch.ranks import Launch
from zerod._model.lazy import backing_of
from zerod._model.tensors import list_tensors
from zerod._native import fail_at_exit
from zerod._optim.rules import hyperparameters
from zerod._optim.schedule import Scheduler, check_scheduler, classes_of
from zerod._optim.schema import Schema
from zerod._optim.twin import StepCall
from zerod._parallel.choice import connect_layout, plan_layout
from zerod._parallel.layout import Layout
from zerod._updates.modes import Modes
from zerod._updates.optimizer_hooks import OptimizerHooks, first_states
from zerod._updates.own_updates import OwnUpdates
from zerod._updates.states import States
from zerod._updates.stored_state import StoredState
from zerod._weights.released import JobBacking
from zerod._weights.weights import Weights
from zerod.errors import CheckpointError, ConfigError, ZerodError

if TYPE_CHECKING:
    from zerod._native import Foreign

# The open engines in the order of their making, which is the same on all trainers.
_engines: list["weakref.ref[Engine]"] = []


def open_engines() -> list["Engine"]:
    engines = [e for ref in _engines if (e := ref()) is not None and e.zerod_control.is_open]
    _engines[:] = map(weakref.ref, engines)
    return engines


class Engine(nn.Module):
    """Made by `zerod.initialize`. Attributes that it lacks are looked up on the model."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None,
        scheduler: Scheduler | None,
        config: Config,
        launch: Launch,
        data_settings: str,
        takes_over: bool,
    ) -> None:
        """`data_settings` says what trainers of one job must agree on about its data.

        If it `takes_over`, the weights may be with another engine, which is about to close.
        """
        super().__init__()
        self.module = model
        self.optimizer = optimizer
        self.global_rank = launch.rank
        self.local_rank = launch.local_rank
        self.world_size = launch.world_size
        self.data_parallel_rank = launch.rank // config.tensor_parallel
        self.data_parallel_size = launch.world_size // config.tensor_parallel
        self.training = model.training
        self._config = config
        if optimizer is None:  # The job's tensors are all frozen.
            optimizer = torch.optim.SGD([{"params": []}])
        self._progress = progress = Progress(model, optimizer, scheduler, config)
        self.device = choose_device(model, config.on_gpu, launch.local_rank)
        tensors = list_tensors(model, optimizer, config.dtype, self.device)
        for tensor in tensors:
            if isinstance(backing_of(tensor.parameter), JobBacking) and not takes_over:
                raise ConfigError(f"{tensor.name} belongs to another engine; close that one first")
        layout = plan_layout(model, config, launch, self.device)
        layout.assign_boxes(tensors)
        data_settings += f", split {config.tensor_parallel} ways" * (config.tensor_parallel > 1)
        first = first_states(optimizer)
        schema = Schema(optimizer, tensors, self.device)
        data_settings += schema.describe()
        is_adam_w = hyperparameters(optimizer)[0].get("decoupled_weight_decay")
        classes = ("AdamW with " if is_adam_w else "") + classes_of(scheduler)
        settings = (
            f"gradient_clipping {config.gradient_clipping:g} and {classes}{data_settings}",
            f"optimizer and scheduler settings {self._progress.schedule_id}",
        )
        self._connection = connection = Connection(
            config, launch, self.device, tensors, describe(model, tensors), schema, *settings
        )
        self._membership = membership = connection.membership
        self._team_loss = connection.team_loss
        try:
            admission = membership.admission
            self.resumed = admission.is_resumed
            progress.resume(admission)
            self._layout = layout = connect_layout(layout, config, connection)
            self._rollbacks = Rollbacks(membership, layout, progress)
            self._weights = weights = Weights(
                model, config, connection, layout, self._rollbacks.rejoin_in_step
            )
            self._gradients = gradients = Gradients(config, connection.transfers, layout)
            stored = StoredState(connection)
            self._states, self._own_updates = States(stored), OwnUpdates(connection, stored)
            self._hooks = hooks = OptimizerHooks(optimizer, self._states, self._own_updates)
            self._attached = AttachedModel(
                model, config, connection, layout, progress, weights, gradients, hooks, tensors
            )
            self._edits = self._attached.edits
            if admission.progress.client_state:
                progress.extra_states.follow(admission.progress.client_state)
            self._assemble(launch, gradients)
            if self.optimizer is not None:
                self._take_over(first)
        except BaseException:
            layout.close()
            connection.close()
            raise
        parts = weights, gradients, self._attached, self._hooks, self._states, self._checkpoints
        self._shut_down = partial(_shut_down, config, connection, layout, progress, *parts)
        self._finalize = weakref.finalize(self, _shut_down_unasked, self._shut_down)
        _engines.append(weakref.ref(self))
        if self.resumed or launch.rank == 0:
            self._announce()

    def _assemble(self, launch: Launch, gradients: Gradients) -> None:
        """Makes the parts that take the attached model through its steps."""
        config, connection, layout = self._config, self._connection, self._layout
        progress, weights, attached = self._progress, self._weights, self._attached
        states, hooks = self._states, self._hooks
        self._micro_batches = micro_batches = MicroBatches(config, progress, gradients)
        basics = config, connection, layout, progress, weights
        sealer = Sealer(*basics, gradients, attached, micro_batches, hooks)
        gradient = StepGradient(sealer, gradients)
        step = OpenStep(gradients, gradient, micro_batches, sealer, states, self._own_updates)
        gradients.on_bind = step.bind
        step.bind(attached.tensors)
        self._checkpoints = checkpoints = Checkpoints(
            config, self.module, connection, progress, weights, step, attached, launch.rank == 0
        )
        self._follower = follower = Follower(*basics, attached, step, self._rollbacks, checkpoints)
        self._passes = BackwardPasses(connection, layout, weights, attached, step, follower)
        self._stepper = Stepper(
            config, connection, progress, weights, attached, checkpoints, step, follower, hooks
        )
        states.run_reading, states.run_writing = follower.run_reading, self._stepper.run_writing
        parts = self._membership, layout, weights, step, attached, follower, hooks
        self.zerod_control = Control(self.module, config, launch, *parts)

    def _take_over(self, first: dict[Optimizer, dict[Any, Any]]) -> None:
        schema, states = self._connection.schema, self._states
        modes = {
            own.twin.optimizer: Modes(own, schema, states, self._weights)
            for own in schema.own_optimizers
            if hasattr(own.twin.optimizer, "train") and hasattr(own.twin.optimizer, "eval")
        }
        self._hooks.begin(weakref.WeakMethod(self._step_optimizer), modes)
        self._hooks.take_first_states(first, self.resumed)
        self._own_updates.take_state_of_groups(self._progress.overruled_groups)
        self._own_updates.take_shared()

    @property
    def global_steps(self) -> int:
        """Applied and skipped steps, over the job's whole life."""
        return self._progress.steps

    @property
    def skipped_steps(self) -> int:
        return self._progress.skipped_steps

    @property
    def global_samples(self) -> int:
        """The data position: the samples of those steps, if `train_batch_size` is known."""
        if self._progress.lacks_position:
            raise ConfigError(
                f"the run goes on from step {self.global_steps}, but global_samples needs "
                "train_batch_size or train_micro_batch_size_per_gpu in the configuration to say "
                "where its data stands; set one, or use global_steps"
            )
        return self._progress.samples

    @property
    def lr_scheduler(self) -> Scheduler | None:
        """What the engine steps and saves. A script that does both itself sets it to None."""
        return self._progress.scheduler

    @lr_scheduler.setter
    def lr_scheduler(self, scheduler: Scheduler | None) -> None:
        if scheduler is not None:
            self._need_optimizer()
            check_scheduler(scheduler, self._progress.optimizer)
        self._progress.replace_scheduler(scheduler)

    def get_lr(self) -> list[float]:
        """What the next step will use in each parameter group."""
        return self._progress.learning_rates

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step()` updates the weights."""
        return self._micro_batches.is_boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Decides whether `step()` updates, in place of the count, until it is called with None.

        It has no effect on the micro-batches that zerod's loader deals.
        """
        if not self._config.manages_accumulation:
            raise ConfigError("managed_gradient_accumulation is false, so every step() updates")
        self._micro_batches.forced_boundary = is_boundary

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._attached.sees_forwards:
            self.zerod_control.before_forward()
        if self._config.auto_cast:
            args, kwargs = tree_map_only(torch.Tensor, _to_half, (args, kwargs))
        try:
            if (dtype := self._config.autocast_dtype) is None:
                return self.module(*args, **kwargs)
            with torch.autocast(self.device.type, dtype):
                return self.module(*args, **kwargs)
        except RuntimeError as error:  # A `with` here would cut a compiled graph in two.
            self._team_loss.explain(error)
            raise
        except KeyboardInterrupt:
            self._attached.end_forwards()
            raise

    def backward(
        self,
        loss: torch.Tensor,
        retain_graph: bool = False,
        scale_wrt_gas: bool = True,
        *,
        weight: float | torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Adds a micro-batch: the step's gradient is sum(weight * gradient) / sum(weight).

        The weight is by default 1, and less for a short micro-batch of zerod's loader; 0 adds
        nothing. With neither weights nor that loader, a trainer's sum(weight) is the accumulation
        count. Returns the loss over that count, as DeepSpeed does. Without `scale_wrt_gas`, a
        trainer's micro-batches are summed, and only trainers are averaged.
        """
        self._need_optimizer()
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise ConfigError("engine.backward takes the loss, a tensor of one element")
        number = None if weight is None else float(weight)
        return loss / self._passes.run(loss, number, retain_graph, not scale_wrt_gas)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns the loss times the loss scale. With fp16, call `backward()` on that."""
        return self._passes.scale(loss)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Tells a plain loop's backward passes that more will follow."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    @property
    def require_backward_grad_sync(self) -> bool:
        """As in DistributedDataParallel, it is false within `no_sync`, and a script may set it."""
        return not self._micro_batches.is_in_no_sync

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, syncs: bool) -> None:
        self._micro_batches.is_in_no_sync = not syncs

    def clip_grad_norm_(self, max_norm: float) -> float:
        """Returns the norm of the step's gradient, and limits it.

        Call it between a step's last `backward` and `step()`. It waits for the other trainers. A
        finite `max_norm` replaces the default limit, but not a lower `gradient_clipping` key.
        """
        self._need_optimizer()
        if not float(max_norm) > 0:
            raise ConfigError(f"max_norm is {max_norm}: expected more than 0")
        config = self._config
        if config.has_gradient_clipping and 0 < config.gradient_clipping < max_norm < math.inf:
            warn_once(
                f"gradient_clipping is {config.gradient_clipping:g}, so a max_norm of "
                f"{max_norm:g} has no effect"
            )
        with self._team_loss.naming():
            return self._stepper.clip(float(max_norm))

    def step(self) -> StepResult | None:
        """Call it after every micro-batch. Returns None between accumulation boundaries.

        At a boundary it waits for the other trainers, and returns with the new weights in place;
        with `overlap_step`, each is waited for when it is first used.
        """
        self._need_optimizer()
        return self._run_step(self._stepper.step)

    def wait_for_weights(self) -> None:
        """With `overlap_step`, call it before a use of the weights that bypasses PyTorch."""
        self._weights.wait()

    def full_state_dict(self) -> dict[str, Any]:
        """Copies of the fp32 master weights and the buffers, keyed like `model.state_dict()`.

        They are in main memory. One trainer may call it alone.
        """
        return self._follower.run_reading(self._weights.full_state_dict)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Sets the model's weights and the masters. Optimizer state stays. All trainers call it.

        Keys are those of `model.state_dict()`, or of the engine's own, which start with "module.".
        """
        if assign:
            raise ConfigError("load_state_dict cannot replace parameters: leave out assign=True")
        self.zerod_control.synchronize()
        prefixed = all(key.startswith("module.") for key in state_dict)
        if prefixed and not hasattr(self.module, "module"):
            state_dict = {key.removeprefix("module."): value for key, value in state_dict.items()}
        with self._follower.resumable():
            self._attached.follow_changes()
            self._attached.barrier("load_state_dict")
            mismatches = self._edits.load_state_dict(state_dict, strict)
            self._attached.follow_changes()  # A module may resize its buffers to those it is given.
            return mismatches

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        wait: bool = True,
    ) -> Any:
        """Saves the last step as `save_dir/tag`, by default `global_stepN`, and returns True.

        One trainer or all may call it. With `wait=False` it returns a PendingSave at once.
        """
        place = _path(save_dir), _tag(tag)
        options = bool(save_latest), bool(exclude_frozen_parameters)

        def save() -> Any:
            with self._follower.resumable():
                pending = self._checkpoints.save(*place, client_state, *options)
            if not wait:
                return pending
            pending.wait()
            return True

        self._follower.await_weights()
        self._hooks.follow_assignments()
        return self._follower.run_connected(save)

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns (path, client_state), or (None, None) if `load_dir` has no checkpoint.

        All trainers call it. Without a `tag` it takes the latest, or else the newest that is whole.
        """
        if custom_load_fn is not None:
            raise ConfigError("custom_load_fn is not supported: weights go straight to the daemons")
        self.zerod_control.synchronize()
        optimizer_state = bool(load_optimizer_states) and not load_module_only
        optimizer_state &= self.optimizer is not None
        has_schedule = optimizer_state or self.lr_scheduler is not None
        schedule = bool(load_lr_scheduler_states) and has_schedule
        place = _path(load_dir), _tag(tag)
        request = Load(
            *place,
            strict=bool(load_module_strict),
            optimizer_state=optimizer_state,
            schedule=schedule,
            progress=not load_module_only,
            foreign=self._find_foreign(*place, optimizer_state, schedule and not load_module_only),
        )
        self._hooks.follow_assignments()
        if optimizer_state:
            self._states.forget_departed(self._progress.optimizer)
        with self._follower.resumable():
            loaded = self._checkpoints.load(request)
            if loaded[0] is not None and optimizer_state:
                self._own_updates.take_state_of_groups(self._progress.overruled_groups)
            self._own_updates.take_shared()
        return loaded

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Rank 0 writes the model's `state_dict()`, as safetensors if the name ends that way.

        Returns False, and writes nothing, if the configuration forbids gathering the weights.
        """
        if not self._config.gathers_on_save:
            log.warning("the model is not saved: gather_16bit_weights_on_model_save is false")
            return False
        if (state := self._whole_state(exclude_frozen_parameters)) is not None:
            write_state(state, Path(_path(save_dir), save_filename), self._config.step_timeout_s)
        return True

    def close(self) -> None:
        """Waits for saves, and leaves the job. Also done at exit.

        The model keeps its weights; at stage 3, only if they are within `max_live_parameters`.
        Raises CheckpointError, once it has left, if a save in the background has failed.
        """
        self._connection.note_closing()
        if self._finalize.detach() and (error := self._shut_down()):
            raise CheckpointError(error)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module":
                raise
            return getattr(self.module, name)

    def __getstate__(self) -> dict[str, Any]:
        raise ZerodError("an engine cannot be copied or pickled; save engine.full_state_dict()")

    def _whole_state(self, without_frozen: bool) -> dict[str, Any] | None:
        """Returns the model's `state_dict()` in main memory on rank 0, and None on the others."""
        if self._membership.usable:
            self._follower.await_weights()
            if self._membership.is_step_lost():
                self.zerod_control.synchronize()
        if self.global_rank > 0:
            return None
        return whole_state(self.module, without_frozen, self._layout.whole_of)

    def _step_optimizer(self, call: StepCall) -> None:
        if not self._membership.usable:
            raise ZerodError(
                "the engine is closed, and the optimizer's state stayed with its job; to train on "
                "without zerod, make a new optimizer"
            )
        self._run_step(partial(self._stepper.step_optimizer, call))

    def _run_step(self, step: Callable[[], StepResult | None]) -> StepResult | None:
        with self._team_loss.naming():
            result = step()
        if result is not None:
            self._connection.report_gpu_memory()
        return result

    def _need_optimizer(self) -> None:
        if self.optimizer is None:
            raise ConfigError(
                'there is no optimizer: add an "optimizer" section to the configuration, '
                "or pass optimizer= to initialize"
            )

    def _find_foreign(
        self, directory: str, tag: str, optimizer_state: bool, schedule: bool
    ) -> "Foreign | None":
        """Returns a reader if the checkpoint is another program's."""
        return None

    def _announce(self) -> None:
        admission = self._membership.admission
        job = f"job '{self._membership.job}'"
        if self.resumed:
            if restored := admission.restored_from:
                log.warning("%s had lost its state, and has gone back to %s", job, restored)
            job = f"resumed {job} at step {self.global_steps}, with lr {self.get_lr()[0]:g}"
        log.info(
            "%s: stage %d%s, %d trainer%s%s, %s",
            job,
            self._config.stage,
            "" if self.optimizer is not None else " without an optimizer",
            admission.trainers,
            "" if admission.trainers == 1 else "s",
            self._layout.description,
            self._connection.describe(),
        )
        self._own_updates.announce()
        tier, replicas = admission.tier.name, admission.replicas
        if tier != self._config.tier and (tier, self._config.tier) != ("cpu", "gpu"):
            log.warning("the job stays on the %s tier, where it was created", tier)
        if replicas != self._config.replicas:
            log.warning("the job stays with zerod.replicas %d, as it was created", replicas)


def _path(directory: object) -> str:
    name = os.fspath(directory) if isinstance(directory, os.PathLike) else directory
    if not isinstance(name, str) or not name or not name.isprintable():
        raise CheckpointError(f"expected the path of a directory, not {directory!r}")
    return name


def _tag(tag: object) -> str:
    if tag is not None and not (str(tag) and str(tag).isprintable()):
        raise CheckpointError(f"the tag cannot be {tag!r}")
    return "" if tag is None else str(tag)


def _to_half(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor


def _shut_down_unasked(shut_down: Callable[[], str]) -> None:
    if shut_down():
        fail_at_exit()


def _shut_down(
    config: Config,
    connection: Connection,
    layout: Layout,
    progress: Progress,
    weights: Weights,
    gradients: Gradients,
    attached: AttachedModel,
    hooks: OptimizerHooks,
    states: States,
    checkpoints: Checkpoints,
) -> str:
    """Leaves the job. Returns the error of a save that the script has not been told of."""
    attached.remove_hooks()
    membership = connection.membership
    is_used = threading.main_thread().is_alive()  # At exit nobody is left to use the model.
    with membership.without_resuming():
        hooks.end(is_used and membership.usable)
    if not membership.usable:
        weights.give_back(restore=False)
        return ""
    state = b""
    try:
        trainer = membership.trainer
        is_committed = trainer.phase == "committed"
        if gradients.micro_batches and not is_committed:
            log.warning("closing in mid-step drops %d micro-batches", gradients.micro_batches)
        with suppress(ZerodError):
            weights.wait(recovers=is_used)
            with membership.without_resuming():
                checkpoints.send_saved_edits()
                if config.job is not None and weights.has_unsent_edits():
                    log.warning("edits of weights since the last step did not reach the job")
                if config.job is not None and states.has_edits():
                    log.warning(
                        "edits of optimizer.state since the last step did not reach the job"
                    )
        if attached.has_the_jobs_groups() and not (is_committed or trainer.is_behind()):
            with hooks.as_in_job():
                state = progress.state_for_leaving()
        checkpoints.restate_last()
        layout.close()
        weights.give_back(restore=is_used)
        return checkpoints.close()
    finally:
        connection.close(state)
