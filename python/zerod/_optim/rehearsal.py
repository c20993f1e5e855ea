"""Tries an optimizer on made-up values, to learn what its state is like and whether it splits."""

import copy
import logging
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from zerod._model.tensors import JobTensor
from zerod._optim.muon import Muon
from zerod._optim.state_codec import StateCodec
from zerod._optim.twin import Shared, StepCall, Twin, Work, is_same
from zerod.errors import ConfigError

# The sizes of the gradients in consecutive steps. A limit on all of them together shows only at
# the largest.
_SCALES = 1e-2, 1e-4, 1e3, 1.0
_MOST_COMPARED_ELEMENTS = 1 << 24  # Larger tensors are taken to be treated as these are.
_MOST_DRAWN = 1_000_003


class Rehearsal:
    def __init__(self, twin: Twin, codec: StateCodec, device: torch.device) -> None:
        self.shared_words = codec.learn({})
        kind = type(twin.optimizer)
        self.is_known_to_split = kind is Muon or kind.__module__.startswith("torch.optim.")
        # The keys of its groups that the class changes itself, and that are therefore state.
        self.keys_in_groups: set[str] = set()
        self._twin = twin
        self._codec = codec
        self._device = device
        self._words: dict[Any, int] = {}
        state = twin.optimizer.state
        # What the constructor has put there, such as a flag for each parameter, or the script.
        self._first_states = {each: dict(values) for each, values in _of_parameters(state)}

    def words_for(self, tensor: JobTensor) -> int:
        """Returns the size of that tensor's packed state. It tries each kind of tensor once."""
        first = self._first_states.get(tensor.value_as_found(), {})
        flags = {k: v for k, v in (vars(tensor.parameter) | first).items() if type(v) is bool}
        key = tensor.group, tensor.shape, type(tensor.owner), repr(flags)
        if key not in self._words:
            sizes = []

            def measure(batch: Sequence[Work], shared: Shared) -> None:
                sizes.append(self._codec.learn(batch[0].state))
                self.shared_words = max(self.shared_words, self._codec.learn(shared))

            self._run([[tensor]], _SCALES[:2], measure)
            self._words[key] = max(sizes)
        return self._words[key]

    def may_split(self, tensors: Sequence[JobTensor]) -> bool:
        """Whether stepping the tensors one at a time has the result of stepping them together."""
        if self.is_known_to_split:
            return True
        if len(sample := self.sample_of(tensors)) < 2:
            return False
        # A class may treat large tensors differently, so each shape is tried beside the next.
        pairs = (
            list(pair)
            for kind in self._by_kind(tensors)
            for pair in pairwise(_two_of_each_shape(kind))
            if _elements(pair[1]) <= _MOST_COMPARED_ELEMENTS
        )
        return all(map(self._splits, [sample, *pairs]))

    def sample_of(self, tensors: Sequence[JobTensor]) -> list[JobTensor]:
        """Returns the two smallest of each kind."""
        return [tensor for kind in self._by_kind(tensors) for tensor in kind[:2]]

    def _by_kind(self, tensors: Sequence[JobTensor]) -> list[list[JobTensor]]:
        """Sorts them by size. A kind has one number of dimensions, and like groups' settings.

        Of groups that differ only in their rates, the one with the most tensors stands for all.
        """
        counts = Counter(tensor.group for tensor in tensors)
        groups = {id(p): g for g in self._twin.optimizer.param_groups for p in g["params"]}
        chosen: dict[tuple[str, int], int] = {}
        kinds: dict[tuple[str, int], list[JobTensor]] = defaultdict(list)
        settings: dict[int, str] = {}
        for tensor in sorted(tensors, key=lambda each: (-counts[each.group], _elements(each))):
            if tensor.group not in settings:
                settings[tensor.group] = self._settings_of(groups[id(tensor.parameter)])
            kind = settings[tensor.group], len(tensor.shape)
            is_chosen = chosen.setdefault(kind, tensor.group) == tensor.group
            if _elements(tensor) > 1 and (is_chosen or len(kinds[kind]) < 2):
                kinds[kind].append(tensor)
        return list(kinds.values())

    def _settings_of(self, group: dict[str, Any]) -> str:
        left_out = {"params", "param_names", "lr", "initial_lr", *self.keys_in_groups}
        return repr({key: value for key, value in group.items() if key not in left_out})

    def _splits(self, sample: list[JobTensor]) -> bool:
        strays: list[object] = []

        def note_strays(*_: object) -> None:
            strays.extend(self._twin.stray_states)

        together = self._run([sample], _SCALES)
        apart = self._run([[tensor] for tensor in sample], _SCALES, note_strays)
        return not strays and is_same(together, apart, _is_close)

    def splits_now(
        self, sample: Sequence[JobTensor], fetch: Callable[[], list[Work]], step: StepCall
    ) -> bool:
        """Like `may_split`, for the coming step. `fetch` gives the `sample`'s present values.

        A class may couple its tensors only after a warm-up, or once a setting has changed.
        """
        results = []
        for size in (len(sample), 1):
            works = fetch()
            starts = [work.master.clone() for work in works]
            for tensor, work in zip(sample, works, strict=True):
                work.gradient = self._random(tensor, 1) * 1e2
            with self._trying():
                for batch in (works[at : at + size] for at in range(0, len(works), size)):
                    shared = self._twin.call("step", batch, step=replace(step))
            results.append([shared, [w.master - s for w, s in zip(works, starts, strict=True)]])
        return is_same(results[0], results[1], _is_close)

    def _run(
        self,
        batches: Sequence[Sequence[JobTensor]],
        scales: Sequence[float],
        observe: Callable[[Sequence[Work], Shared], None] = lambda *_: None,
    ) -> list[Any]:
        """Returns how each tensor has changed, with the shared values that its batch has left."""
        starts = [[self._random(tensor, 0) * 0.02 for tensor in batch] for batch in batches]
        works = [
            [self._work(tensor, start) for tensor, start in zip(batch, own, strict=True)]
            for batch, own in zip(batches, starts, strict=True)
        ]
        shared: list[Shared] = [{} for _ in batches]
        with self._trying():
            # A schedule may begin at a rate of 0, at which nothing would show.
            for index, group in enumerate(self._twin.optimizer.param_groups):
                if isinstance(lr := group.get("lr"), int | float) and lr < 1e-4:
                    shared = [each | {(index, "lr"): 1e-4} for each in shared]
            if all(hasattr(self._twin.optimizer, method) for method in ("eval", "train")):
                for method in ("eval", "train"):
                    switched = self._twin.call(method, [], shared[0])
                    self._note_keys(switched)
                    shared = [each | switched for each in shared]
            for step, scale in enumerate(scales, start=1):
                for batch, own, values in zip(batches, works, shared, strict=True):
                    for tensor, work in zip(batch, own, strict=True):
                        work.gradient = self._random(tensor, step) * scale
                    values |= (changes := self._twin.call("step", own, values))
                    self._note_keys(changes)
                    observe(own, values)
        return [
            (work.master - start, values)
            for own, own_starts, values in zip(works, starts, shared, strict=True)
            for work, start in zip(own, own_starts, strict=True)
        ]

    def _note_keys(self, changes: Shared) -> None:
        self.keys_in_groups.update(key for place, key in changes if isinstance(place, int))

    def _work(self, tensor: JobTensor, start: torch.Tensor) -> Work:
        parameter = tensor.value_as_found()
        first = self._first_states.get(parameter, {})
        # An optimizer that has stepped has tensors for the model's present dtype and device.
        has_stepped = any(isinstance(value, torch.Tensor) for value in first.values())
        state = as_of_master(first, self._device) if has_stepped else first
        return Work(parameter, start.clone(), None, copy.deepcopy(state))

    def _random(self, tensor: JobTensor, step: int) -> torch.Tensor:
        """A large tensor repeats its values, so that the host need not draw them all."""
        generator = torch.Generator().manual_seed(tensor.id * len(_SCALES) * 2 + step)
        elements = tensor.shape.numel()
        drawn = torch.empty(min(elements, _MOST_DRAWN), dtype=torch.float32, device="cpu")
        values = drawn.normal_(generator=generator).to(self._device)
        return values.repeat(-(-elements // _MOST_DRAWN))[:elements].view(tensor.shape)

    @contextmanager
    def _trying(self) -> Iterator[None]:
        devices = [] if self._device.type == "cpu" else [self._device]
        level = logging.root.manager.disable
        logging.disable(logging.WARNING)
        try:
            with (
                torch.random.fork_rng(devices, device_type=self._device.type),
                torch.compiler.set_stance("force_eager"),
                warnings.catch_warnings(action="ignore"),
                _WithoutCollectives(),  # type: ignore[no-untyped-call]
            ):
                yield
        except ConfigError:
            raise
        except Exception as error:
            raise ConfigError(
                f"zerod cannot run {self._twin.name}. Its step() must work without a closure and "
                "without other ranks, on dense gradients, and for any subset of its parameters; "
                f"but a trial raised {type(error).__name__}: {error}"
            ) from error
        finally:
            logging.disable(level)


def _elements(tensor: JobTensor) -> int:
    return tensor.shape.numel()


def _two_of_each_shape(tensors: list[JobTensor]) -> list[JobTensor]:
    by_shape = defaultdict(list)
    for tensor in tensors:
        by_shape[tensor.shape].append(tensor)
    return [tensor for alike in by_shape.values() for tensor in alike[:2]]


def as_of_master(state: dict[Any, Any], device: torch.device) -> dict[Any, Any]:
    """Converts a parameter's state as PyTorch would to load it for that parameter's master."""

    def convert(value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or (value.is_cpu and value.dim() == 0):
            return value
        is_half = type(value) is torch.Tensor and value.dtype in (torch.float16, torch.bfloat16)
        return value.to(device, torch.float32 if is_half else None)

    return {key: convert(value) for key, value in state.items()}


class _WithoutCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace:
            raise RuntimeError("it calls a collective; use its variant for a single device")
        return operator(*args, **(kwargs or {}))


def _of_parameters(state: Any) -> list[tuple[torch.Tensor, Any]]:
    return [(key, values) for key, values in state.items() if isinstance(key, torch.Tensor)]


def _is_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not first.is_floating_point() or first.numel() == 0:
        return torch.equal(first, second)
    return bool((first - second).abs().max() <= 1e-6 * first.abs().max())
