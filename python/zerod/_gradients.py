"""Takes each gradient as backward produces it, and sends it or adds it up."""

from dataclasses import dataclass
from functools import partial

import torch

from zerod import _tied
from zerod._connection import Connection
from zerod._native import Kind, Transport
from zerod._tensors import JobTensor, export
from zerod.errors import ConfigError, ZerodError

# Within these, the square of a weighted gradient neither overflows nor vanishes in float32.
_MIN_WEIGHT, _MAX_WEIGHT = 1e-9, 1e12


@dataclass
class _Backward:
    weight: float
    scale: float
    holds_back: bool
    took_any: bool = False


class Gradients:
    """The gradients of the open step. A trained parameter's `.grad` is None between calls.

    With `accumulates_locally` (stages 0 and 1), those of a step's earlier micro-batches are summed
    here in fp32, and go with the last one's.
    """

    def __init__(
        self, tensors: list[JobTensor], connection: Connection, accumulates_locally: bool
    ) -> None:
        self._connection = connection
        self._accumulates_locally = accumulates_locally
        self._trained = [
            (tensor, tensor.parameter)
            for tensor in tensors
            if tensor.kind is Kind.TRAINABLE and tensor.parameter is not None
        ]
        # Over a network, the second push of a tied weight would cost more than it saves.
        shards = connection.trainer.admission.shards
        splits = not accumulates_locally and all(s.transport is Transport.shm for s in shards)
        self._tied = [
            tensor
            for tensor, parameter in self._trained
            if splits and len(tensor.names) > 1 and parameter.numel() >= _tied.MIN_ELEMENTS
        ]
        self._running: _Backward | None = None
        self._hooks = []
        for tensor, parameter in self._trained:
            parameter.grad = None
            take = partial(self._take_grad, tensor.id)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(take))
        self.reset()

    def reset(self) -> None:
        self.weight = 0.0
        self.micro_batches = 0
        self._sums: dict[int, torch.Tensor] = {}

    def remove_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def backward(
        self, loss: torch.Tensor, weight: float, scale: float, is_last: bool, retain_graph: bool
    ) -> None:
        if weight == 0:  # An empty micro-batch, whose loss is likely 0/0.
            return
        if not _MIN_WEIGHT <= weight <= _MAX_WEIGHT:
            raise ConfigError(
                f"weight is {weight:g}: expected 0, or {_MIN_WEIGHT:g} to {_MAX_WEIGHT:g}"
            )
        self.refuse_strays()
        trainer = self._connection.trainer
        running = _Backward(weight, scale, holds_back=self._accumulates_locally and not is_last)
        try:
            self._running = running
            scaled = loss if scale == 1 else loss.float() * scale
            with _tied.taking_each_use(scaled, self._tied, partial(self._take, running)):
                scaled.backward(retain_graph=retain_graph)
            trainer.flush()
            self.micro_batches += 1
            self.weight += weight
        except BaseException as error:
            if running.took_any:
                trainer.abandon(f"backward stopped half way with {type(error).__name__}")
            for _, parameter in self._trained:
                parameter.grad = None
            raise
        finally:
            self._running = None

    def push_sums(self) -> None:
        """Sends those of tensors that the last micro-batch did not reach."""
        trainer = self._connection.trainer
        try:
            while self._sums:
                index, total = self._sums.popitem()
                trainer.push([(index, export(total))], 0, self.micro_batches)
        except BaseException as error:
            trainer.abandon(f"step stopped half way with {type(error).__name__}")
            raise

    def refuse_strays(self) -> None:
        """A gradient that came from anywhere else has neither a weight nor the loss scale."""
        for tensor, parameter in self._trained:
            if parameter.grad is None:
                continue
            if parameter.grad.to_dense().any():
                raise ZerodError(
                    f"{tensor.name} has a gradient that did not come from engine.backward: call "
                    "engine.backward(loss) in place of loss.backward(), or drop it with zero_grad()"
                )
            parameter.grad = None

    def _take_grad(self, index: int, parameter: torch.Tensor) -> None:
        if self._running is not None and parameter.grad is not None:
            gradient, parameter.grad = parameter.grad, None
            self._take(self._running, index, gradient)

    def _take(self, running: _Backward, index: int, gradient: torch.Tensor) -> None:
        running.took_any = True
        gradient = gradient.detach().to_dense()
        trainer = self._connection.trainer
        total = self._sums.pop(index, None)
        if total is None and not running.holds_back:
            arrays = [(index, export(gradient))]
            trainer.push(arrays, self.micro_batches, 1, running.weight, running.scale)
            return
        factor = running.weight / running.scale
        if total is None:
            total = gradient.to(torch.float32, copy=True).mul_(factor)
        else:
            total.add_(gradient, alpha=factor)
        if running.holds_back:
            self._sums[index] = total
        else:
            trainer.push([(index, export(total))], 0, self.micro_batches + 1)
