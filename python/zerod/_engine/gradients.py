"""Takes each gradient as backward produces it, and sends it or adds it up."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.hooks import RemovableHandle

from zerod._client.push_bucket import Bucket
from zerod._client.transfers import Transfers
from zerod._config import Config
from zerod._engine import tied
from zerod._model.tensors import JobTensor
from zerod._native import MAX_WEIGHT, MIN_WEIGHT, Kind
from zerod._parallel.layout import Layout
from zerod.errors import ConfigError, ZerodError


@dataclass
class _Backward:
    weight: float
    scale: float
    holds_back: bool
    number: int | None  # The micro-batch's number in the whole step, if it is added in order.
    took_any: bool = False


class Gradients:
    """The gradients of the open step. A trained parameter's `.grad` is None between calls.

    At stages 0 and 1, the gradients of a step's earlier micro-batches are summed here in fp32, and
    are sent with the last one's. The layout decides which way they travel.

    In `deterministic` mode the daemons add micro-batches in the order of their numbers, and each
    may push a tensor once. A tensor that gets two gradients costs one void attempt, and from then
    on is kept until its micro-batch ends.

    A gradient's memory is only lent: a CUDA graph writes there again at its next replay. So one
    that is to be read after `backward` has returned is copied first, on the stream that made it.
    """

    def __init__(self, config: Config, transfers: Transfers, layout: Layout) -> None:
        self._transfers = transfers
        self._layout = layout
        self._bucket = Bucket(transfers)
        self._accumulates_locally = config.stage < 2 and not config.deterministic
        self._may_split_tied = config.stage >= 2 and not config.deterministic
        # Pushes from a GPU outlast `backward`, unless the layout packs its own copy.
        self._is_read_later = transfers.accelerator is not None and not layout.is_partitioned
        self._running: _Backward | None = None
        self._hooks: list[RemovableHandle] = []

    def bind(self, tensors: list[JobTensor]) -> None:
        """Takes the gradients of these tensors from now on. It is called between steps."""
        self._tensors = tensors
        self._repeated: set[int] = set()
        self._trained = [
            (tensor, tensor.parameter)
            for tensor in tensors
            if tensor.kind is Kind.TRAINABLE and tensor.parameter is not None
        ]
        # Over a network or from a GPU, a tied weight's second push costs more than it saves.
        is_local = self._transfers.is_all_over_shm() and self._transfers.accelerator is None
        splits = is_local and self._may_split_tied and not self._layout.is_partitioned
        self._tied = [
            tensor
            for tensor, parameter in self._trained
            if splits and len(tensor.names) > 1 and parameter.numel() >= tied.MIN_ELEMENTS
        ]
        for tensor, parameter in self._trained:
            parameter.grad = None
            take = partial(self._take_grad, tensor.id)
            requires_grad = parameter.requires_grad  # A frozen one may be unfrozen again.
            parameter.requires_grad_(True)
            self._hooks.append(parameter.register_post_accumulate_grad_hook(take))
            parameter.requires_grad_(requires_grad)
        # Another engine's backward may pass through a model that has no optimizer.
        for tensor in () if self._trained else tensors:
            if tensor.parameter is not None and tensor.parameter.requires_grad:
                self._hooks.append(tensor.parameter.register_post_accumulate_grad_hook(_drop))
        self.reset()

    def reset(self) -> None:
        self.weight = 0.0
        self.micro_batches = 0
        self._sums: dict[int, torch.Tensor] = {}
        self._sent_in_order: set[int] = set()
        self._kept_to_end: dict[int, tuple[torch.Tensor, float, float]] = {}
        self._bucket.drop()
        self._layout.drop_gradients()

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def backward(
        self,
        loss: torch.Tensor,
        weight: float,
        scale: float,
        is_last: bool,
        retain_graph: bool,
        number: int | None,
    ) -> None:
        if weight == 0:  # An empty micro-batch, whose loss is likely 0/0.
            with self._layout.backward_pass(is_last):
                return
        if not MIN_WEIGHT <= weight <= MAX_WEIGHT:
            raise ConfigError(
                f"weight is {weight:g}: expected 0, or {MIN_WEIGHT:g} to {MAX_WEIGHT:g}"
            )
        self.refuse_outside_gradients()
        running = _Backward(weight, scale, self._accumulates_locally and not is_last, number)
        try:
            self._running = running
            scaled = loss if scale == 1 else loss.float() * scale
            take = partial(self._take, running)
            # On autograd's own thread for a GPU, our waits would not heed Ctrl-C.
            with (
                torch.autograd.set_multithreading_enabled(False),
                self._layout.backward_pass(is_last),
                tied.taking_each_use(scaled, self._tied, take),
            ):
                scaled.backward(retain_graph=retain_graph)
            self._bucket.send()
            self._transfers.flush()
            self.micro_batches += 1
            self.weight += weight
        except BaseException as error:
            self._bucket.drop()
            if running.took_any:
                self._transfers.abandon(f"backward stopped half way with {type(error).__name__}")
            for _, parameter in self._trained:
                parameter.grad = None
            raise
        finally:
            self._running = None

    def push_sums(self) -> None:
        """Sends the summed gradients of tensors that the last micro-batch did not reach."""
        with self._sending_the_rest():
            while self._sums:
                index, total = self._sums.popitem()
                self._send(index, total, range(self.micro_batches))

    def end_micro_batch(self, number: int) -> None:
        with self._sending_the_rest():
            while self._kept_to_end:
                index, (values, weight, scale) = self._kept_to_end.popitem()
                self._bucket.add(index, values, (range(number, number + 1), weight, scale, True))
        self._sent_in_order = set()
        self._transfers.flush(ending=number)

    def refuse_outside_gradients(self) -> None:
        """Refuses gradients from outside `backward`, which have neither a weight nor the scale."""
        for tensor, parameter in self._trained:
            if parameter.grad is None:
                continue
            if parameter.grad.to_dense().any():
                raise ZerodError(
                    f"{tensor.name} has a gradient that did not come from engine.backward: call "
                    "engine.backward(loss) in place of loss.backward(), or drop it with zero_grad()"
                )
            parameter.grad = None

    @contextmanager
    def _sending_the_rest(self) -> Iterator[None]:
        try:
            yield
            self._bucket.send()
        except BaseException as error:
            self._bucket.drop()
            self._transfers.abandon(f"step stopped half way with {type(error).__name__}")
            raise

    def _take_grad(self, index: int, parameter: torch.Tensor) -> None:
        if self._running is not None and parameter.grad is not None:
            gradient, parameter.grad = parameter.grad, None
            self._take(self._running, index, gradient)

    def _take(self, running: _Backward, index: int, gradient: torch.Tensor) -> None:
        running.took_any = True
        if not self._tensors[index].is_pushed:
            return
        gradient = gradient.detach().to_dense()
        if running.number is not None:
            return self._take_in_order(running, running.number, index, gradient)
        total = self._sums.pop(index, None)
        if total is None and not running.holds_back:
            this_one = range(self.micro_batches, self.micro_batches + 1)
            values = self._safe_to_send(gradient)
            return self._send(index, values, this_one, running.weight, running.scale)
        factor = running.weight / running.scale
        if total is None:
            total = gradient.to(torch.float32, copy=True).mul_(factor)
        else:
            total.add_(gradient, alpha=factor)
        if running.holds_back:
            self._sums[index] = total
        else:
            self._send(index, total, range(self.micro_batches + 1))

    def _take_in_order(
        self, running: _Backward, number: int, index: int, values: torch.Tensor
    ) -> None:
        weight, scale = running.weight, running.scale
        if index in self._kept_to_end:
            earlier, its_weight, its_scale = self._kept_to_end[index]
            total = earlier.to(torch.float32, copy=True).mul_(its_weight / its_scale)
            self._kept_to_end[index] = total.add_(values, alpha=weight / scale), 1, 1
        elif index in self._repeated:
            self._kept_to_end[index] = _copy(values), weight, scale
        elif index in self._sent_in_order:
            self._repeated.add(index)
            self._transfers.abandon("it has learnt which tensors get several gradients")
        else:
            self._sent_in_order.add(index)
            contribution = range(number, number + 1), weight, scale, True
            self._bucket.add(index, self._safe_to_send(values), contribution)

    def _safe_to_send(self, gradient: torch.Tensor) -> torch.Tensor:
        return _copy(gradient) if self._is_read_later else gradient

    def _send(
        self,
        index: int,
        values: torch.Tensor,
        micro_batches: range,
        weight: float = 1,
        scale: float = 1,
    ) -> None:
        contribution = micro_batches, weight, scale, False
        self._layout.send_gradient(self._tensors[index], values, contribution, self._bucket)


def _copy(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.clone(memory_format=torch.contiguous_format)


def _drop(parameter: torch.Tensor) -> None:
    parameter.grad = None
