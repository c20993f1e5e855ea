"""What a trained parameter's `.grad` is after a backward pass: a tensor without memory.

It stands for the step's gradient, which is the daemons' sum over all trainers. Norms, scaling,
clamping and zeroing need none of its values. Any other operator fetches them.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch._compile import _disable_dynamo
from torch.optim import optimizer as torch_optimizer
from torch.utils import _foreach_utils

from zerod._model.backing import Backing, Resident
from zerod._model.lazy import Cell, LazyTensor, backing_of, cell_of, read
from zerod._model.tensors import JobTensor
from zerod.errors import ZerodError

_aten = torch.ops.aten
_ENDED = (
    "the gradient of {} was used up by a step, or dropped; read or edit it before that, and keep a "
    "clone() of what you need later"
)


class Source(Protocol):
    """The step whose gradient it is. Its calls may wait for the other trainers."""

    def fetch(self, gradient: "TensorGradient") -> torch.Tensor:
        """Returns the values of the daemons' sum as a mean, in fp32, without pending edits."""

    def norm(self, gradient: "TensorGradient") -> float:
        """Returns the norm of the gradient, with all edits."""

    def note_limit(self, is_certain: bool) -> None:
        """Notes that the script has clamped a gradient or, if not `is_certain`, scaled one."""

    def make_room(self, gradient: "TensorGradient") -> None:
        """It is called before an operator that may edit the gradient's values in this process."""


class TensorGradient(Backing):
    """One tensor's gradient: clamp(factor * mean, low, high), unless values are `edited` here."""

    belongs_to_job = True

    def __init__(self, tensor: JobTensor, source: Source) -> None:
        super().__init__(tensor.name, tensor.device)
        self.tensor = tensor
        self.source = source
        self.handle = Gradient.make_owner(Cell(self, tensor.own_shape, tensor.dtype))
        self._own_references = sys.getrefcount(self.handle)
        self.reset()

    def reset(self) -> None:
        self.forget_edits()
        self.has_sum = False  # Some trainer may have pushed it in the open attempt.
        self.is_shown = False  # The parameter's `.grad` was set to `handle`.
        self.is_assigned = False  # It exists even if no trainer has pushed it.
        # An optimizer's step has used it up. Only its norm may still be known.
        self.is_spent = False
        self.spent_norm: float | None = None

    def forget_edits(self) -> None:
        self.factor, self.low, self.high = 1.0, -math.inf, math.inf
        self.edited: torch.Tensor | None = None
        self._precise: torch.Tensor | None = None  # The fp32 values that were last read or set.

    @property
    def is_zero(self) -> bool:
        return self.factor == 0 and self.edited is None

    @property
    def is_clamped(self) -> bool:
        return self.low > -math.inf or self.high < math.inf

    @property
    def is_changed(self) -> bool:
        return self.factor != 1 or self.is_clamped or self.edited is not None

    def is_referenced(self) -> bool:
        """Whether the script holds it or a view of it. It must be no parameter's `.grad`."""
        cell = cell_of(self.handle)
        assert cell is not None
        return bool(cell.views) or sys.getrefcount(self.handle) > self._own_references

    def detach(self, keeps_values: bool) -> None:
        """Separates the script's references from the step, whose gradient this is no longer."""
        cell = cell_of(self.handle)
        assert cell is not None
        is_readable = keeps_values and not self.is_spent
        cell.backing = Resident(self.name, self.copy()) if is_readable else _Ended(self)

    def precise(self) -> torch.Tensor:
        """Returns the values in fp32. Those that the script has not changed lose no precision."""
        if self.edited is not None:
            if self._precise is None or self.edited.dtype == torch.float32:
                return self.edited.float()
            is_same = self._precise.to(self.edited.dtype) == self.edited
            return torch.where(is_same, self._precise, self.edited)
        if self.is_zero:
            return torch.zeros(self.tensor.own_shape, device=self.device, dtype=torch.float32)
        if self.is_spent:
            raise ZerodError(_ENDED.format(self.name))
        values = self.source.fetch(self).mul_(self.factor)
        return values.clamp_(self.low, self.high) if self.is_clamped else values

    def read(self) -> torch.Tensor:
        return self.precise().to(self.tensor.dtype) if self.edited is None else self.edited

    def copy(self) -> torch.Tensor:
        return self.read() if self.edited is None else self.edited.clone()

    def writable(self) -> torch.Tensor:
        if self.edited is None:
            self.keep(self.precise())
        assert self.edited is not None
        return self.edited

    def keep(self, values: torch.Tensor) -> None:
        self.is_assigned |= self.is_spent
        self.forget_edits()
        self.is_spent = False
        self.edited = values.detach().to(self.tensor.dtype).contiguous()
        if values.dtype == torch.float32 != self.tensor.dtype:
            self._precise = values.detach()

    def scale(self, factor: float) -> None:
        if self.edited is not None:
            self.keep(self.precise() * factor)
        elif factor == 0 and (self.is_spent or math.isfinite(self.norm())):
            self.zero()
        elif factor == 0:  # Clipping an infinite gradient comes here, and must not hide it.
            self.factor = math.nan
        else:
            self.factor *= factor
            if math.isfinite(factor):
                self.low, self.high = sorted((self.low * factor, self.high * factor))
        self.source.note_limit(is_certain=False)

    def clamp(self, low: float, high: float) -> None:
        """The bounds must include 0."""
        if self.edited is not None or self.is_spent:
            self.writable().clamp_(low, high)
        else:
            self.low, self.high = max(self.low, low), min(self.high, high)
        self.source.note_limit(is_certain=True)

    def zero(self) -> None:
        self.is_assigned |= self.is_spent
        self.forget_edits()
        self.factor, self.is_spent = 0.0, False

    def norm(self) -> float:
        if self.is_zero:
            return 0.0
        if not self.is_spent:
            return self.source.norm(self)
        if self.spent_norm is None:
            raise ZerodError(_ENDED.format(self.name))
        return self.spent_norm * abs(self.factor)


class _Ended(Backing):
    def __init__(self, former: Backing) -> None:
        super().__init__(former.name, former.device)

    def read(self) -> torch.Tensor:
        raise ZerodError(_ENDED.format(self.name))

    def copy(self) -> torch.Tensor:
        return self.read()

    def keep(self, values: torch.Tensor) -> None:
        self.read()


class Gradient(LazyTensor):
    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if (shortcut := _SHORTCUTS.get(operator)) is not None:
            tensors = args[0] if isinstance(args[0], list | tuple) else args[:1]
            result = shortcut(tensors, *args[1:], **(kwargs or {}))
            if result is not NotImplemented:
                is_single = not isinstance(args[0], list | tuple)
                return (args[0] if result is None else result[0]) if is_single else result
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if isinstance(gradient := backing_of(first), TensorGradient):
            gradient.source.make_room(gradient)
        return super().__torch_dispatch__(operator, types, args, kwargs)


# PyTorch then clips all gradients with one operator, and not with one for each.
torch_optimizer._foreach_supported_types.append(Gradient)  # noqa: SLF001
_foreach_utils._foreach_supported_types.append(Gradient)  # noqa: SLF001


def _whole(tensor: torch.Tensor) -> TensorGradient | None:
    """Returns the gradient of which `tensor` has each element once, if there is one."""
    gradient = backing_of(tensor)
    if not isinstance(gradient, TensorGradient) or gradient.exposed is not None:
        return None
    is_all = tensor.is_contiguous() and tensor.dtype == gradient.handle.dtype
    return gradient if is_all and tensor.numel() == gradient.handle.numel() else None


def _number(value: Any) -> float | None:
    if isinstance(value, torch.Tensor):
        return float(read(value)) if value.numel() == 1 else None
    return float(value) if isinstance(value, int | float) else None


def _edit_each(
    tensors: Sequence[torch.Tensor],
    edit: Callable[[TensorGradient], None],
    otherwise: Callable[[torch.Tensor], object],
) -> Any:
    gradients = list(map(_whole, tensors))
    if len(tensors) == 1 and gradients[0] is None:
        return NotImplemented
    for tensor, gradient in zip(tensors, gradients, strict=True):
        otherwise(tensor) if gradient is None else edit(gradient)
    return None


def _multiply(tensors: Sequence[torch.Tensor], other: Any) -> Any:
    if (factor := _number(other)) is None:
        return NotImplemented
    return _edit_each(tensors, lambda each: each.scale(factor), lambda each: each.mul_(factor))


def _divide(tensors: Sequence[torch.Tensor], other: Any) -> Any:
    return _multiply(tensors, 1 / divisor) if (divisor := _number(other)) else NotImplemented


def _clamp(tensors: Sequence[torch.Tensor], min: Any = None, max: Any = None) -> Any:
    low, high = -math.inf if min is None else float(min), math.inf if max is None else float(max)
    if not low <= 0 <= high:
        return NotImplemented
    return _edit_each(
        tensors, lambda each: each.clamp(low, high), lambda each: each.clamp_(low, high)
    )


def _clamp_max(tensors: Sequence[torch.Tensor], high: Any) -> Any:
    return _clamp(tensors, None, high)


def _zero(tensors: Sequence[torch.Tensor]) -> Any:
    return _edit_each(tensors, TensorGradient.zero, lambda each: each.zero_())


def _norms(tensors: Sequence[torch.Tensor], order: Any = 2, dtype: Any = None) -> Any:
    gradients = list(map(_whole, tensors))
    if order != 2 and (sliced := [each.name for each in gradients if each and each.tensor.slice]):
        raise ZerodError(f"{sliced[0]} is split between ranks, so its gradient has only an L2 norm")
    if order != 2 or None in gradients:
        if len(tensors) == 1:
            return NotImplemented
        return [torch.linalg.vector_norm(each, order, dtype=dtype) for each in tensors]
    norms = [gradient.norm() for gradient in gradients if gradient is not None]
    together = torch.tensor(norms, dtype=dtype or tensors[0].dtype, device=tensors[0].device)
    return [norm.to(dtype or t.dtype) for norm, t in zip(together.unbind(), tensors, strict=True)]


def _vector_norm(
    tensors: Sequence[torch.Tensor],
    order: Any = 2,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Any:
    is_total = not keepdim and (not dim or len(dim) == tensors[0].dim())
    return _norms(tensors, order, dtype) if is_total else NotImplemented


def _unscale(tensors: Sequence[torch.Tensor], found_inf: torch.Tensor, factor: torch.Tensor) -> Any:
    """This is GradScaler's operator."""
    for tensor in tensors:
        gradient = _whole(tensor)
        if not (math.isfinite(gradient.norm()) if gradient else tensor.isfinite().all()):
            found_inf.fill_(1)
    if _multiply(tensors, factor) is NotImplemented:
        tensors[0].mul_(factor)


# Each takes a list of tensors, and returns a result for each, None if it has changed them in
# place, or NotImplemented if their values are needed.
_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    _aten.mul_.Tensor: _multiply,
    _aten.mul_.Scalar: _multiply,
    _aten._foreach_mul_.Tensor: _multiply,
    _aten._foreach_mul_.Scalar: _multiply,
    _aten.div_.Tensor: _divide,
    _aten.div_.Scalar: _divide,
    _aten._foreach_div_.Tensor: _divide,
    _aten._foreach_div_.Scalar: _divide,
    _aten.clamp_.default: _clamp,
    _aten.clamp_min_.default: _clamp,
    _aten.clamp_max_.default: _clamp_max,
    _aten._foreach_clamp_min_.Scalar: _clamp,
    _aten._foreach_clamp_max_.Scalar: _clamp_max,
    _aten.zero_.default: _zero,
    _aten._foreach_zero_.default: _zero,
    _aten.linalg_vector_norm.default: _vector_norm,
    _aten._foreach_norm.Scalar: _norms,  # noqa: SLF001
    _aten._amp_foreach_non_finite_check_and_unscale_.default: _unscale,
}
