"""Surrounds each backward pass that reaches the model, whoever has started it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from zerod._client.connection import Connection
from zerod._engine.attached_model import AttachedModel
from zerod._engine.follower import Follower
from zerod._engine.open_step import OpenStep
from zerod._gradients.plain_backward import surround_backward
from zerod._parallel.layout import Layout
from zerod._weights.weights import Weights
from zerod.errors import ZerodError


class BackwardPasses:
    def __init__(
        self,
        connection: Connection,
        layout: Layout,
        weights: Weights,
        attached: AttachedModel,
        open_step: OpenStep,
        follower: Follower,
    ) -> None:
        self._connection = connection
        self._team_loss = connection.team_loss
        self._layout = layout
        self._weights = weights
        self._attached = attached
        self._gradients = open_step.gradients
        self._gradient = open_step.gradient
        self._micro_batches = open_step.micro_batches
        self._sealer = open_step.sealer
        self._follower = follower
        self._is_scaled = False  # `scale` was called since the last pass.
        self._gradients.on_plain_backward = self._on_plain_backward

    def run(
        self, loss: torch.Tensor, weight: float | None, retain_graph: bool, is_summed: bool
    ) -> int:
        """This is `engine.backward`. Returns what the loss is divided by."""
        with self._pass(weight, is_summed, is_plain=False):
            if weight != 0:  # An empty micro-batch's loss is likely 0/0.
                self._gradients.run_backward(loss, retain_graph)
                self._layout.note_loss(loss)
        return self._micro_batches.divisor(is_summed)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        self._is_scaled, scale = True, self._micro_batches.loss_scale()
        return loss if scale == 1 else loss.float() * scale

    def _on_plain_backward(self) -> None:
        if torch.is_grad_enabled():
            raise ZerodError(
                "backward(create_graph=True) cannot give .grad a graph, since the daemons hold it; "
                "take such gradients with torch.autograd.grad"
            )
        if self._micro_batches.loss_scale() != 1 and not self._is_scaled:
            raise ZerodError(
                "with fp16, the loss must be scaled: call engine.scale(loss).backward(), "
                "or engine.backward(loss)"
            )
        # As in PyTorch, what a failed pass has computed stays. A team could not agree on it.
        context = self._pass(None, False, is_plain=True)
        surround_backward(context, self._after_plain_backward, self._layout.is_alone)

    def _after_plain_backward(self) -> None:
        if self._sealer.has_others and self._micro_batches.meets_others:
            with self._team_loss.naming():
                self._sealer.seal()

    @contextmanager
    def _pass(self, weight: float | None, is_summed: bool, is_plain: bool) -> Iterator[None]:
        with self._team_loss.naming():
            self._team_loss.raise_loss()
            self._attached.end_forwards()
            self._follower.await_weights(with_team=True)
            self._sealer.restate("training")
            self._micro_batches.check(weight, is_summed)
            self._attached.refuse_changes()
            self._gradient.before_backward()
            if self._micro_batches.is_plain and not self._gradients.micro_batches:
                self._follower.finish_void()  # This batch need not be lost with the dropped ones.
            self._sealer.before_backward()
            self._gradients.restore_hooked_totals(self._gradient.has_sum)
            self._is_scaled = False
            adding = self._micro_batches.adding(weight, is_summed, is_plain)
            with self._weights.backward_pass(), adding:
                yield
            self._gradient.after_backward()
        if self._micro_batches.may_be_last:
            self._connection.review_gpu_memory()
