"""All that a trainer knows of the step that it is computing."""

from collections.abc import Container
from dataclasses import dataclass

from zerod import _native
from zerod._engine.micro_batches import MicroBatches
from zerod._engine.sealer import Sealer
from zerod._gradients.gradients import Gradients
from zerod._gradients.step_gradient import Norms, StepGradient
from zerod._model.tensors import JobTensor
from zerod._updates.own_updates import OwnUpdates
from zerod._updates.states import States


@dataclass
class OpenStep:
    """Begins and ends the step in all its parts. Others take the parts that they work with."""

    gradients: Gradients
    gradient: StepGradient
    micro_batches: MicroBatches
    sealer: Sealer
    states: States
    own_updates: OwnUpdates
    # If `optimizer.step()` has ended it: the tensors of that optimizer, and the gradient's norms.
    plain_end: tuple[Container[int], Norms] | None = None

    @property
    def has_gradients(self) -> bool:
        """Whether a backward pass has added to it."""
        return self.gradients.micro_batches > 0

    def bind(self, tensors: list[JobTensor]) -> None:
        # `engine.step()` stands for `zero_grad()` too.
        self.gradient.bind(tensors, clears_new=not self.micro_batches.is_plain_loop)
        self.states.bind(tensors)

    def end(self, decision: _native.Decision) -> None:
        """After `optimizer.step()`, the gradients stay until the script drops them."""
        plain_end, weight = self.plain_end, self.micro_batches.weight
        self._reset()
        self.own_updates.expect(set(decision.changed))
        if plain_end is None or decision.outcome == "void":
            return self.gradient.reset()
        self.gradient.spend(*plain_end, decision.keeps_sums)
        if decision.keeps_sums:
            self.micro_batches.carry(weight)

    def drop(self, is_state_replaced: bool) -> None:
        """Forgets the step, since the job has loaded or this trainer has rejoined."""
        self._reset()
        self.gradient.reset()
        if is_state_replaced:
            self.states.note_replacement()
            self.own_updates.expect(None)

    def _reset(self) -> None:
        self.plain_end = None
        self.gradients.reset()
        self.micro_batches.reset()
        self.sealer.reset()
        self.states.note_change()
