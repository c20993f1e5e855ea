"""Takes each gradient as backward produces it, and sends it or adds it up."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle, unserializable_hook

from zerod._client.push_bucket import Bucket
from zerod._client.transfers import Transfers
from zerod._config import Config
from zerod._gradients import tied
from zerod._model.tensors import JobTensor
from zerod._native import Kind
from zerod._parallel.layout import Layout


@dataclass
class _Backward:
    weight: float
    scale: float
    holds_back: bool
    number: int | None  # The micro-batch's number in the whole step, if it is added in order.
    took_any: bool = False
    # The tensors on which the script has hooks that see `.grad`. They are taken at the pass's end.
    hooked: dict[int, torch.Tensor] = field(default_factory=dict)


class _EngineBackwards(threading.local):
    depth = 0  # How many calls of any engine's `backward` this thread is in.


_engine_backwards = _EngineBackwards()


class _Take(partial[None]):
    """The hook by which an engine takes a parameter's gradient."""


class Gradients:
    """Takes the gradients of the open step's backward passes out of `.grad`.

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
        self._aside: dict[int, torch.Tensor | None] = {}  # `.grad`, in another engine's backward.
        # `BackwardPasses` sets this. It is called when a plain `backward()` reaches the model.
        self.on_plain_backward: Callable[[], None] = lambda: None
        # The engine replaces this with `OpenStep.bind`, once it has made that object.
        self.on_bind: Callable[[list[JobTensor]], None] = _drop_all

    def bind(self, tensors: list[JobTensor], takes: bool = True) -> None:
        """If it `takes`, takes these tensors' gradients from now on. It is called between steps."""
        self.on_bind(tensors)
        if not takes:
            return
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
            take = _Take(self._take_grad, tensor.id)
            requires_grad = parameter.requires_grad  # A frozen one may be unfrozen again.
            parameter.requires_grad_(True)
            begin = unserializable_hook(partial(self._before_accumulating, tensor))
            self._hooks.append(parameter.register_hook(begin))
            self._hooks.append(parameter.register_post_accumulate_grad_hook(take))
            parameter.requires_grad_(requires_grad)
        # Another engine's backward may pass through a model that has no optimizer.
        for tensor in () if self._trained else tensors:
            if tensor.parameter is not None and tensor.parameter.requires_grad:
                self._hooks.append(tensor.parameter.register_post_accumulate_grad_hook(_discard))
        self.reset()

    def reset(self) -> None:
        self.micro_batches = 0
        self.taken: set[int] = set()  # The tensors that this trainer has had a gradient for.
        self.has_ignored = False  # It has ignored the gradients of another engine's `backward`.
        # The gradients so far of the tensors on which the script has hooks that see `.grad`.
        self.hooked_totals: dict[int, torch.Tensor] = {}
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

    def run_backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        """Call it while `taking`. Other engines take no gradient from it, as in DeepSpeed."""
        assert self._running is not None
        scaled = loss if self._running.scale == 1 else loss.float() * self._running.scale
        _engine_backwards.depth += 1
        try:
            # On autograd's own thread for a GPU, our waits would not heed Ctrl-C.
            with (
                torch.autograd.set_multithreading_enabled(False),
                tied.taking_each_use(scaled, self._tied, partial(self._take, self._running)),
            ):
                scaled.backward(retain_graph=retain_graph)
        finally:
            _engine_backwards.depth -= 1

    @contextmanager
    def taking(
        self, weight: float, scale: float, is_last: bool, number: int | None
    ) -> Iterator[None]:
        """Surrounds a micro-batch's backward pass."""
        running = _Backward(weight, scale, self._accumulates_locally and not is_last, number)
        try:
            self._running = running
            with self._layout.backward_pass(is_last):
                yield
                self._take_hooked(running)
            self._bucket.send()
            self._transfers.flush()
            self.micro_batches += weight > 0
        except BaseException as error:
            self._bucket.drop()
            if running.took_any:
                self._transfers.abandon(f"backward stopped half way with {type(error).__name__}")
            for _, parameter in self._trained:
                parameter.grad = None
            raise
        finally:
            self._running = None

    def restore_hooked_totals(self, still_present: Callable[[int], bool]) -> None:
        """Lets the script's hooks see the total of its plain backward passes, as in PyTorch."""
        totals = self.hooked_totals
        self.hooked_totals = {index: totals[index] for index in totals if still_present(index)}
        for index, total in self.hooked_totals.items():
            self._tensors[index].value_as_found().grad = total.clone()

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

    @contextmanager
    def _sending_the_rest(self) -> Iterator[None]:
        try:
            yield
            self._bucket.send()
        except BaseException as error:
            self._bucket.drop()
            self._transfers.abandon(f"step stopped half way with {type(error).__name__}")
            raise

    def _before_accumulating(self, tensor: JobTensor, _: torch.Tensor) -> None:
        if self._running is not None or not _is_accumulating():
            return
        if not _engine_backwards.depth:
            return self.on_plain_backward()
        parameter = tensor.value_as_found()
        self._aside[tensor.id], parameter.grad = parameter.grad, None
        self.has_ignored = True

    def _take_grad(self, index: int, parameter: Any) -> None:
        if index in self._aside:
            parameter.grad = self._aside.pop(index)
        elif self._running is None:
            return
        elif _has_hooks_of_script(parameter):
            self._running.hooked[index] = parameter
        elif parameter.grad is not None:
            gradient, parameter.grad = parameter.grad, None
            self._take(self._running, index, gradient)

    def _take_hooked(self, running: _Backward) -> None:
        for index, parameter in running.hooked.items():
            total, earlier = parameter.grad, self.hooked_totals.pop(index, None)
            parameter.grad = None
            if total is not None:
                self.hooked_totals[index] = total = total.detach().to_dense()
            if earlier is not None:
                total = -earlier if total is None else total - earlier
            if total is not None:
                self._take(running, index, total)
        for index in self.hooked_totals:
            self._tensors[index].value_as_found().grad = None

    def _take(self, running: _Backward, index: int, gradient: torch.Tensor) -> None:
        running.took_any = True
        self.taken.add(index)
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


def _is_accumulating() -> bool:
    """In a parameter's hook, tells `backward()` from `torch.autograd.grad`."""
    engine: Any = torch._C
    try:
        return bool(engine._will_engine_execute_node(engine._current_autograd_node()))  # noqa: SLF001
    except RuntimeError:
        return False


def _copy(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.clone(memory_format=torch.contiguous_format)


def _drop_all(tensors: list[JobTensor]) -> None:
    """Gradients from before `initialize` are no part of the first step."""
    for tensor in tensors:
        if tensor.kind is Kind.TRAINABLE:
            tensor.value_as_found().grad = None


def _discard(parameter: Any) -> None:
    """Another engine may train the parameter."""
    if not any(isinstance(hook, _Take) for hook in parameter._post_accumulate_grad_hooks.values()):
        parameter.grad = None


def _has_hooks_of_script(parameter: Any) -> bool:
    hooks = parameter._post_accumulate_grad_hooks
    return len(hooks) > 1 and sum(hook is not _discard for hook in hooks.values()) > 1
