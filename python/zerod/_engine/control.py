"""The operations on an engine that `zerod.hf`, `zerod.zero` and `zerod.utils` need."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from zerod._client.membership import Membership
from zerod._config import Config
from zerod._engine.attached_model import AttachedModel
from zerod._engine.follower import Follower
from zerod._engine.open_step import OpenStep
from zerod._launch.ranks import Launch
from zerod._model.lazy import copy_of, showing
from zerod._model.tensors import JobTensor
from zerod._parallel.layout import Layout
from zerod._updates.optimizer_hooks import OptimizerHooks
from zerod._weights.weights import Weights
from zerod.errors import ConfigError


class Control:
    """An engine's `zerod_control`. It is not for scripts.

    These are no methods of the engine because each of its names hides the model's attribute.
    """

    def __init__(
        self,
        model: nn.Module,
        config: Config,
        launch: Launch,
        membership: Membership,
        layout: Layout,
        weights: Weights,
        open_step: OpenStep,
        attached: AttachedModel,
        follower: Follower,
        hooks: OptimizerHooks,
    ) -> None:
        self.config = config
        self._model = model
        self._launch = launch
        self._membership = membership
        self._layout = layout
        self._weights = weights
        self._gradients = open_step.gradients
        self._gradient = open_step.gradient
        self._states = open_step.states
        self._sealer = open_step.sealer
        self._micro_batches = open_step.micro_batches
        self._progress = follower.progress
        self._edits = attached.edits
        self._attached = attached
        self._follower = follower
        self._hooks = hooks
        self.has_finished = False  # `let_go` was called, and `attach_model` not since.
        attached.watch_forwards(self.before_forward)

    @property
    def is_open(self) -> bool:
        return self._membership.usable

    @property
    def bookmark(self) -> Any:
        """What a framework has had committed with the job's last step, as JSON, or None."""
        return self._progress.bookmark

    def set_next_bookmark(self, bookmark: Any) -> None:
        self._progress.next_bookmark = bookmark

    def replace_bookmark(self, bookmark: Any) -> None:
        """The job gets it when this trainer leaves, and a checkpoint when it saves."""
        self._progress.bookmark = bookmark

    def sync_random_state(self) -> None:
        self._layout.sync_random_state()

    def before_forward(self) -> None:
        """Prepares for a forward pass, which may or may not go through the engine."""
        if not self._membership.usable or self._gradients.is_running:
            return
        if self._follower.is_interrupted:
            self._follower.finish_pending()
        is_training = self._model.training and torch.is_grad_enabled()
        if is_training:
            self._follower.before_training_forward()
            self._micro_batches.note_forward()
        self._sealer.restate("training" if is_training else "other")
        # Peers that have gone on to the step would never answer this pass.
        needs_peers = is_training and self._weights.gathers_in_passes and self._sealer.is_measured
        if self._gradients.micro_batches and (needs_peers or self._attached.has_urgent_change()):
            self._gradient.apply_edits()  # If the script has dropped them, the step ends here.
        self._attached.follow_due_changes(in_forward=True)

    def let_go(self) -> None:
        """Makes the model an ordinary one if it can, but keeps the job. All trainers call it."""
        self.synchronize()
        self.has_finished = True
        with self._follower.resumable():
            self._attached.let_go()

    def attach_model(self, engine: nn.Module) -> None:
        """Undoes any `let_go`. A model whose weights are with the job then keeps its `engine`."""
        self.has_finished = False
        with self._follower.resumable():
            self._attached.take_back()
        if self.config.stage == 3 or self.config.tensor_parallel > 1:
            self._attached.keep_alive(engine)

    def keep_state_off_gpus(self, is_off: bool) -> None:
        """Moves the job's state from the GPUs to main memory, or back. All trainers call it."""
        self.synchronize()
        with self._follower.resumable():
            self._attached.keep_state_off_gpus(is_off)

    def select(self, parameters: list[torch.Tensor]) -> dict[int, JobTensor]:
        """Returns those of the `parameters` that are this engine's, by their `id`."""
        wanted = set(map(id, parameters))
        return {id(t.parameter): t for t in self._attached.tensors if id(t.parameter) in wanted}

    def read(self, tensor: JobTensor, slot: str) -> torch.Tensor | None:
        """Returns a copy of the whole "master", "gradient" or slot, if the tensor has one.

        As in DeepSpeed, the gradient is multiplied by the loss scale.
        """
        if slot == "gradient":
            own = self._whole(tensor, self._gradient.read(tensor))
            return None if own is None else own.mul_(self._progress.loss_scale)
        self._hooks.follow_assignments()
        states, parameter = self._states, tensor.value_as_found()
        if slot != "master" and slot in states.outline(parameter):
            return torch.as_tensor(states.read(parameter, slot)).clone()
        return self._follower.run_reading(lambda: self._weights.read(tensor, slot))

    def write(self, tensor: JobTensor, slot: str, values: torch.Tensor) -> None:
        """Sets what `read` returns. All trainers call it."""
        if values.numel() != tensor.shape.numel():
            raise ConfigError(
                f"{tensor.name} has the shape {list(tensor.shape)}, not {list(values.shape)}"
            )
        values = copy_of(values).reshape(tensor.shape).to(tensor.device, torch.float32)
        if slot == "gradient":
            values /= self._progress.loss_scale
            self._gradient.collect()
            self._gradient.assign(
                tensor, values if tensor.slice is None else tensor.slice.of(values)
            )
        elif slot != "master":
            self._hooks.follow_assignments()
            self._states.set_slot(tensor.value_as_found(), slot, values)
        else:
            self.synchronize()
            with self._follower.resumable():
                self._attached.barrier("load_state_dict")
                self._edits.write_master(tensor, values)

    def _whole(self, tensor: JobTensor, own: torch.Tensor | None) -> torch.Tensor | None:
        if own is not None and tensor.slice is not None:
            raise ConfigError(f"{tensor.name} is split between ranks: read each rank's .grad")
        return own

    @contextmanager
    def gathering(self, tensors: list[JobTensor], modifier_rank: int | None) -> Iterator[None]:
        """Surrounds `GatheredParameters`. The job then takes any `modifier_rank`'s edits."""
        if modifier_rank is not None and modifier_rank not in range(self._launch.world_size):
            raise ConfigError(
                f"modifier_rank is {modifier_rank!r}: expected None, or 0 to "
                f"{self._launch.world_size - 1}"
            )
        if modifier_rank is not None and (sliced := [t.name for t in tensors if t.slice]):
            raise ConfigError(
                f"{sliced[0]} is split between ranks: edit each rank's slice, or call "
                "engine.load_state_dict"
            )
        self.synchronize()
        if modifier_rank is None:
            yield
            return
        weights = self._weights
        try:
            yield
        except BaseException:
            weights.discard_edits(weights.edited(tensors))
            raise
        if self._launch.rank != modifier_rank:
            weights.discard_edits(weights.edited(tensors))
        with self._follower.resumable():
            self._attached.barrier("GatheredParameters")
            self._edits.write(weights.edited(tensors))

    @contextmanager
    def showing_whole(self, parameters: list[torch.Tensor]) -> Iterator[None]:
        """Gives those that are split their whole values meanwhile. Changes to these are refused."""
        split = [t.value() for t in self.select(parameters).values() if t.slice is not None]
        wholes = [self._layout.whole_of(each).to(each.device) for each in split]
        with ExitStack() as undo:
            for parameter, whole in zip(split, wholes, strict=True):
                undo.enter_context(showing(parameter, whole.clone()))
            yield
            is_changed = not all(map(torch.equal, split, wholes))
        if is_changed:
            raise ConfigError(
                "a weight that is split between ranks was changed while it was gathered; edit "
                "each rank's slice, or call engine.load_state_dict"
            )

    def synchronize(self) -> None:
        """Returns once the trainer is in its job, and has the last step's weights."""
        self._follower.synchronize()
