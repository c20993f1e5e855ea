"""The operations on an engine that `zerod.hf`, `zerod.zero` and `zerod.utils` need."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from zerod._client.membership import Membership
from zerod._config import Config
from zerod._engine.attached_model import AttachedModel
from zerod._engine.gradients import Gradients
from zerod._engine.stepper import Stepper
from zerod._launch.ranks import Launch
from zerod._model.tensors import JobTensor
from zerod._parallel.layout import Layout
from zerod._weights.weights import Weights
from zerod.errors import ConfigError, ZerodError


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
        gradients: Gradients,
        attached: AttachedModel,
        stepper: Stepper,
    ) -> None:
        self.config = config
        self._model = model
        self._launch = launch
        self._membership = membership
        self._layout = layout
        self._weights = weights
        self._gradients = gradients
        self._attached = attached
        self._stepper = stepper
        self.has_finished = False  # `let_go` was called, and `attach_model` not since.
        attached.watch_forwards(self.before_forward)

    @property
    def is_open(self) -> bool:
        return self._membership.usable

    def drop_gradient(self) -> None:
        """Ends the open step as void, if it has any micro-batch. All trainers call it."""
        if self._stepper.is_interrupted:
            self._stepper.finish_pending()
        if self._gradients.micro_batches:
            self._stepper.forced_boundary = True
            self._stepper.discard("zero_grad came in place of step")

    def sync_random_state(self) -> None:
        self._layout.sync_random_state()

    def before_forward(self) -> None:
        """Prepares for a forward pass, which may or may not go through the engine."""
        if not self._membership.usable or self._gradients.is_running:
            return
        if self._stepper.is_interrupted:
            self._stepper.finish_pending()
        if self._stepper.is_measured:
            if self.config.stage == 3:
                raise ZerodError(
                    "at stage 3, no forward pass can come between clip_grad_norm_ and step"
                )
            return
        if self._model.training and torch.is_grad_enabled():
            self._stepper.before_training_forward()
        self._attached.follow_due_changes(in_forward=True)

    def let_go(self) -> None:
        """Makes the model an ordinary one if it can, but keeps the job. All trainers call it."""
        self.synchronize()
        self.has_finished = True
        with self._stepper.resumable():
            self._attached.let_go()

    def attach_model(self, engine: nn.Module) -> None:
        """Undoes any `let_go`. A model whose weights are with the job then keeps its `engine`."""
        self.has_finished = False
        with self._stepper.resumable():
            self._attached.take_back()
        if self.config.stage == 3 or self.config.tensor_parallel > 1:
            self._attached.keep_alive(engine)

    def select(self, parameters: list[torch.Tensor]) -> dict[int, JobTensor]:
        """Returns those of the `parameters` that are this engine's, by their `id`."""
        wanted = set(map(id, parameters))
        return {id(t.parameter): t for t in self._attached.tensors if id(t.parameter) in wanted}

    def read(self, tensor: JobTensor, slot: str) -> torch.Tensor:
        """Returns a copy of the whole master or slot, in main memory."""
        self._stepper.await_weights()
        return self._stepper.run_connected(lambda: self._weights.read(tensor, slot))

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
        with self._stepper.resumable():
            self._attached.barrier("GatheredParameters")
            weights.write(weights.edited(tensors))

    def synchronize(self) -> None:
        """Returns once the trainer is in its job, and has the last step's weights."""
        self._stepper.await_weights()
        self._stepper.reconnect()
