"""Keeps each parameter's `.grad` and the daemons' sums in step.

PyTorch tells nobody when `.grad` is assigned, so the parameters are looked at before each backward
pass and each step. Whatever the script has done by then is carried out on the daemons.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from zerod._gradients.gradients import Gradients
from zerod._gradients.tensor import TensorGradient
from zerod._model.lazy import backing_of, copy_of
from zerod._model.tensors import JobTensor
from zerod._native import Kind
from zerod.errors import ZerodError

# Edited values go back to the daemons once a trainer holds more than this.
_MOST_EDITED_BYTES = 256 << 20

SumEdit = tuple[list[int], float, float, float]  # Tensors, a factor, and two bounds.


@dataclass(frozen=True)
class Norms:
    """The gradient as the daemons have measured it. That of a lost step is empty."""

    total: float = 0.0
    weight: float = 0.0  # The gradient is the sums divided by this.
    of_tensor: dict[int, float] = field(default_factory=dict)
    seat: tuple[int, int] = (0, 1)  # Among the trainers that have asked for these norms.


@dataclass
class Use:
    """How a step is to use the daemons' sums. zerod.v1.GradientUse has the meanings."""

    factors: dict[int, float] = field(default_factory=dict)
    ignored: list[int] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)


class Attempt(Protocol):
    """The open attempt, as the `Sealer` drives it."""

    @property
    def is_measured(self) -> bool: ...

    @property
    def has_others(self) -> bool: ...

    def measure(self) -> Norms: ...

    def fetch_sum(self, tensor: JobTensor) -> torch.Tensor: ...

    def reopen(self, continues: bool, cleared: list[int], edits: Sequence[SumEdit]) -> None: ...

    def restart(self) -> None: ...

    def push_mean(self, values: Iterable[tuple[JobTensor, torch.Tensor | None]]) -> None: ...


class StepGradient:
    def __init__(self, attempt: Attempt, gradients: Gradients) -> None:
        self.is_clipped_by_script = False  # It stays set, since a script may clip only at times.
        self.unclipped_norm: float | None = None  # From before `clip` has scaled the gradient.
        self.hides_overflow = False  # The script has edited a gradient that was not finite.
        self._attempt = attempt
        self._gradients = gradients
        self._tensors: list[JobTensor] = []
        self._present: dict[int, TensorGradient] = {}  # Those that PyTorch would have as `.grad`.
        self._spare: dict[int, TensorGradient] = {}
        self._dropped: set[int] = set()  # Their sums must not count.
        self._zeroed: set[int] = set()  # They are updated even if nobody pushes them.
        self._unreached: set[int] = set()  # They were read as zeros, where PyTorch has None.
        self._has_measured = False
        # `engine.step()` has ended a micro-batch of this step, which `zero_grad` must not drop.
        self._has_earlier = False
        self._touched: TensorGradient | None = None

    def bind(self, tensors: list[JobTensor], clears_new: bool) -> None:
        """It is called between steps. Each parameter keeps the kind of gradient that it has.

        If it `clears_new`, those that were gathered while they were not trained are forgotten.
        """
        trained = set(map(_parameter, self._tensors))
        shown = [(_parameter(g.tensor), g) for g in self._present.values() if g.is_shown]
        shown = [(each, g) for each, g in shown if each.grad is g.handle]
        spent = {each: g.spent_norm for each, g in shown if g.is_spent}
        shown = [(each, g) for each, g in shown if not g.is_spent]
        edited = {each: g.edited for each, g in shown if g.edited is not None}
        zeroed = {each for each, g in shown if g.is_zero or g.tensor.id in self._zeroed}
        self.reset()
        self._spare = {}
        self._tensors = [tensor for tensor in tensors if tensor.kind is Kind.TRAINABLE]
        for tensor in self._tensors:
            if (values := edited.get(parameter := _parameter(tensor))) is not None:
                parameter.grad = values if values.shape == parameter.shape else None
            elif parameter in zeroed:
                (gradient := self._add(tensor)).zero()
                gradient.is_assigned = True
            elif parameter in spent:
                gradient = self._add(tensor)
                gradient.is_spent, gradient.spent_norm = True, spent[parameter]
            elif clears_new and parameter not in trained:
                parameter.grad = None
        self._show()

    def reset(self) -> None:
        self.hide()
        for index in list(self._present):
            self._remove(index)
        self._zeroed = set()
        self._begin_attempt()

    @property
    def is_empty(self) -> bool:
        """Whether the script has dropped all that backward has pushed."""
        self.collect()
        return not any(each.has_sum or each.edited is not None for each in self._present.values())

    def has_sum(self, index: int) -> bool:
        return index in self._present and self._present[index].has_sum

    def before_backward(self) -> None:
        for tensor in self._tensors:
            found = _parameter(tensor).grad
            if found is not None and found._base is not None and backing_of(found) is None:
                raise ZerodError(
                    f"the .grad of {tensor.name} is a view of another tensor, which a backward "
                    "pass cannot add to; assign a clone() of it, or None"
                )
        self.unclipped_norm = None
        self.apply_edits()
        self.hide()

    def apply_edits(self) -> None:
        """Carries out all that the script has done, for a backward pass that is to follow."""
        self.collect(keeps_dropped=True)
        for index in self._gradients.hooked_totals.keys() & self._present.keys():
            if (gradient := self._present[index]).is_changed and not gradient.is_spent:
                self._gradients.hooked_totals[index] = gradient.copy()
        has_sums = bool(self._dropped) or any(each.has_sum for each in self._present.values())
        if not has_sums or any(not each.is_spent for each in self._present.values()):
            self._send_edits(continues=True)
        if has_sums and not any(each.has_sum for each in self._present.values()):
            self.restart()  # So that the earlier micro-batches lose their weight too.

    def after_backward(self) -> None:
        """With other trainers, any trained parameter may have a gradient."""
        has_others, taken = self._attempt.has_others, self._gradients.taken
        for tensor in self._tensors:
            is_reached = tensor.id in taken or (has_others and _parameter(tensor).requires_grad)
            if is_reached:
                gradient = self._present.get(tensor.id) or self._add(tensor)
                gradient.has_sum = True
                if tensor.id in taken:
                    gradient.spent_norm = None
        self._show()

    def end_micro_batch(self) -> None:
        """DeepSpeed's scripts call `zero_grad` after each micro-batch, and must find nothing."""
        self.collect()
        self._has_earlier = bool(self._present)
        self.hide()

    def hide(self) -> None:
        for gradient in self._present.values():
            if (
                gradient.is_shown
                and (parameter := _parameter(gradient.tensor)).grad is gradient.handle
            ):
                parameter.grad = None
            gradient.is_shown = False

    def restart(self) -> None:
        """Drops all that was pushed. Every trainer calls it."""
        self._attempt.restart()
        unreached = self._unreached  # The script may yet put back what it has read.
        self._begin_attempt()
        self._unreached = unreached

    def prepare_step(self, stepped: Container[int] | None = None) -> Use:
        """Sends the script's edits. The `stepped` tensors are to be updated, by default all."""
        self.collect()
        kept = []
        for index, gradient in self._present.items():
            if stepped is not None and index not in stepped:
                kept.append(index)
            elif gradient.is_spent and (gradient.spent_norm is not None or gradient.has_sum):
                raise ZerodError(
                    f"the gradient of {gradient.name} still includes that of the last step, which "
                    "the daemons no longer have; call zero_grad() between two steps"
                )
        self._send_edits()
        due = {index for index in self._zeroed if index not in kept}
        self._zeroed -= due
        if lacking := due - self._gradients.taken - self._dropped:
            self._attempt.push_mean((self._present[index].tensor, None) for index in lacking)
        factors = {i: each.factor for i, each in self._present.items() if each.factor != 1}
        kept = [index for index in kept if self._present[index].has_sum]
        return Use(factors, sorted(self._dropped), sorted(kept))

    def spend(self, stepped: Container[int], norms: Norms, keeps_sums: bool) -> None:
        """After `optimizer.step()`, its gradients stay in place, with their norms."""
        for index, gradient in list(self._present.items()):
            if index in stepped and index in norms.of_tensor:
                gradient.is_spent, gradient.spent_norm = True, norms.of_tensor[index]
                gradient.has_sum = gradient.is_assigned = False
            elif index in stepped or (gradient.has_sum and not keeps_sums):
                self._remove(index)
        self._begin_attempt()

    def clip(self, limit: float) -> float:
        """Does what PyTorch's `clip_grad_norm_` does for all parameters."""
        self.collect()
        self._send_edits()
        norms, present = self._attempt.measure(), self._present
        norm = norms.total
        if self._dropped or any(each.factor != 1 for each in present.values()):
            norm = math.hypot(*(norms.of_tensor.get(i, 0) * g.factor for i, g in present.items()))
        self.is_clipped_by_script |= limit < math.inf
        if (factor := clipping_factor(norm, limit)) < 1:
            self.unclipped_norm = self.unclipped_norm or norm
            for gradient in present.values():
                gradient.scale(factor)
        return norm

    def read(self, tensor: JobTensor) -> torch.Tensor | None:
        """Returns a copy in fp32, or None if the tensor has no gradient."""
        self.collect()
        gradient = self._present.get(tensor.id)
        return None if gradient is None else gradient.precise().clone()

    def assign(self, tensor: JobTensor, values: torch.Tensor) -> None:
        gradient = self._present.get(tensor.id) or self._add(tensor)
        gradient.keep(values)
        gradient.is_assigned = gradient.is_shown = True
        _parameter(tensor).grad = gradient.handle

    def take_out(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns each parameter with its gradient in main memory, and drops what was pushed."""
        self.collect()
        pushed = self._attempt.measure().of_tensor
        values = [
            (_parameter(each.tensor), each.precise().cpu())
            for index, each in self._present.items()
            if not each.is_spent and (index in pushed or each.is_assigned)
        ]
        self.reset()
        self.restart()
        return values

    # The next four are the `Source` of the gradients.

    def fetch(self, gradient: TensorGradient) -> torch.Tensor:
        if gradient.tensor.id not in self._attempt.measure().of_tensor:
            self._unreached.add(gradient.tensor.id)
        return self._attempt.fetch_sum(gradient.tensor)

    def norm(self, gradient: TensorGradient) -> float:
        self._has_measured = True
        if gradient.edited is not None and gradient.tensor.slice is None:
            return float(torch.linalg.vector_norm(gradient.precise(), dtype=torch.float64))
        if gradient.is_clamped or gradient.edited is not None:
            self._send_edits()
        norm = self._attempt.measure().of_tensor.get(gradient.tensor.id, 0.0)
        return norm * abs(gradient.factor)

    def note_limit(self, is_certain: bool) -> None:
        self.is_clipped_by_script |= is_certain or self._has_measured

    def make_room(self, gradient: TensorGradient) -> None:
        last, self._touched = self._touched, gradient
        if last is None or last is gradient or last.edited is None:
            return
        edited = (each.edited for each in self._present.values())
        if sum(values.nbytes for values in edited if values is not None) > _MOST_EDITED_BYTES:
            self._send_edits()

    def collect(self, keeps_dropped: bool = False) -> None:
        """Notes what the script has assigned. If it `keeps_dropped`, those values stay readable."""
        gone = []
        for tensor in self._tensors:
            found, gradient = _parameter(tensor).grad, self._present.get(tensor.id)
            if gradient is not None and gradient.exposed is not None:
                gradient.end_exposure()
            if found is None:
                if gradient is not None and gradient.is_shown:
                    gone.append(tensor.id)
            elif gradient is not None and _is_all_of(found, gradient):
                if found is not gradient.handle:
                    _parameter(tensor).grad = gradient.handle
            else:
                values = found.to_dense() if backing_of(found) is None else copy_of(found)
                if gradient is not None:
                    self._remove(tensor.id, keeps_dropped)
                self.assign(tensor, values)
                # The script has seen a gradient that PyTorch would lack, and has made this of it.
                if tensor.id in self._unreached and (gradient is not None or not values.any()):
                    self._present[tensor.id].is_assigned = False
        found = None
        zeroed = sum(each.is_shown and each.is_zero for each in self._present.values())
        if self._has_earlier and 0 < len(gone) + zeroed == len(self._present):
            self._refuse_discard()
        for index in gone:
            self._remove(index, keeps_dropped)

    def _begin_attempt(self) -> None:
        self._dropped, self._unreached = set(), set()
        self._has_earlier = self.hides_overflow = False
        self.unclipped_norm = None

    def _refuse_discard(self) -> None:
        for gradient in self._present.values():
            gradient.factor = gradient.factor or 1.0
        self._show()
        raise ZerodError(
            "zero_grad() cannot drop this micro-batch, since it has been added to the step's "
            "earlier ones; leave out its backward pass, or give that weight=0"
        )

    def _send_edits(self, continues: bool = False) -> None:
        """If the script `continues` with a backward pass, the sums take on the factors too."""
        attempt, changed, alike = self._attempt, [], defaultdict(list)
        for index, each in self._present.items():
            if each.is_spent:
                continue
            if each.edited is None and each.is_clamped and not math.isfinite(each.factor):
                each.writable()
            if each.edited is not None or each.is_zero:
                changed.append(each)
            elif each.is_clamped or (continues and each.factor != 1):
                if math.isfinite(each.factor):
                    alike[each.factor, each.low, each.high].append(index)
                else:
                    each.writable()
                    changed.append(each)
        cleared = self._dropped | {each.tensor.id for each in changed if each.has_sum}
        # A step can ignore the tensors that were dropped, unless they have got new values since.
        is_due = cleared if continues else cleared - (self._dropped - self._present.keys())
        if is_due or alike or (continues and attempt.is_measured):
            norms = attempt.measure()
            self.hides_overflow |= not math.isfinite(norms.total)
            for each in changed:
                each.is_assigned |= each.tensor.id in norms.of_tensor
            weight = norms.weight or 1.0
            edits = [(ids, f, low * weight, high * weight) for (f, low, high), ids in alike.items()]
            attempt.reopen(continues, sorted(cleared), edits)
            self._dropped = set()
            self._gradients.taken -= cleared
        # What no trainer has pushed would have been None, so the script could not have edited it.
        changed_values = [each for each in changed if each.is_assigned]
        self._zeroed.update(each.tensor.id for each in changed_values if each.is_zero)
        if edited := [each for each in changed_values if not each.is_zero]:
            attempt.push_mean((each.tensor, each.precise()) for each in edited)
        for each in changed:
            each.has_sum = each.is_assigned and not each.is_zero
        for each in (*changed, *(self._present[i] for ids in alike.values() for i in ids)):
            each.forget_edits()

    def _show(self) -> None:
        for gradient in self._present.values():
            gradient.is_shown, _parameter(gradient.tensor).grad = True, gradient.handle

    def _add(self, tensor: JobTensor) -> TensorGradient:
        gradient = self._spare.pop(tensor.id, None) or TensorGradient(tensor, self)
        self._present[tensor.id] = gradient
        return gradient

    def _remove(self, index: int, keeps_values: bool = False) -> None:
        gradient = self._present.pop(index)
        if gradient.exposed is not None:
            gradient.end_exposure()
        if (parameter := _parameter(gradient.tensor)).grad is gradient.handle:
            parameter.grad = None
        self._zeroed.discard(index)
        if gradient.has_sum:
            self._dropped.add(index)
        if gradient.is_referenced():
            gradient.detach(keeps_values)
        else:
            self._spare[index] = gradient
        gradient.reset()


def clipping_factor(norm: float, limit: float) -> float:
    """This is PyTorch's formula. It gives 1 for a limit of 0, or a norm that is not finite."""
    return limit / (norm + 1e-6) if 0 < limit < norm + 1e-6 < math.inf else 1.0


def _parameter(tensor: JobTensor) -> torch.Tensor:
    assert tensor.parameter is not None
    return tensor.parameter


def _is_all_of(found: torch.Tensor, gradient: TensorGradient) -> bool:
    return found is gradient.handle or (backing_of(found) is gradient and found.is_contiguous())
