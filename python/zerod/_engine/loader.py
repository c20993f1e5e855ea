"""The loader that `initialize` makes of `training_data`.

A step's samples depend only on the seed and on the job's data position, which counts the samples of
all its steps. They are cut into micro-batches, which are dealt anew for each attempt.
"""

import ctypes
import hashlib
import math
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from zerod._config import Config
from zerod._engine.follower import Follower
from zerod._engine.progress import Deal
from zerod._engine.rollbacks import Rollbacks
from zerod._engine.stepper import Stepper
from zerod.errors import ConfigError, ZerodError

_PR_SET_PDEATHSIG = 1

# A step's position, and the number of one of its micro-batches.
_Place = tuple[int, int]
# The indexes of a micro-batch's samples, and what to seed the generators with first.
_Order = tuple[list[int], int | None]


class Batching:
    """Which samples each micro-batch has."""

    def __init__(self, dataset: Any, config: Config) -> None:
        if isinstance(dataset, IterableDataset | DataLoader) or not (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        ):
            raise ConfigError(
                f"training_data is a {type(dataset).__name__}, but zerod's loader needs a dataset "
                "with len() and indexing; or leave it out, and use a loader of your own"
            )
        assert config.loader and config.train_batch_size and config.train_micro_batch_size_per_gpu
        self.settings = config.loader
        self.batch_size = config.train_batch_size
        self.micro_size = config.train_micro_batch_size_per_gpu
        self.deterministic = config.deterministic
        self._samples = len(dataset)
        dropped = self._samples % self.batch_size if self.settings.drop_last else 0
        self.epoch_samples = self._samples - dropped
        if self.epoch_samples == 0:
            raise ConfigError(f"training_data has {self._samples} samples, too few for one step")
        self._shuffled: tuple[int, torch.Tensor] | None = None

    def __str__(self) -> str:
        order = f"shuffled by seed {self.settings.seed}" if self.settings.shuffle else "in order"
        return (
            f"{self.epoch_samples} of {self._samples} samples {order}, in batches of "
            f"{self.batch_size} and micro-batches of {self.micro_size}"
            + ", deterministic"
            * self.deterministic
        )

    def step_samples(self, position: int) -> int:
        return min(self.batch_size, self.epoch_samples - position % self.epoch_samples)

    def deal(self, position: int, seat: tuple[int, int]) -> Deal:
        samples = self.step_samples(position)
        total = math.ceil(samples / self.micro_size)
        numbers = range(seat[0], total, seat[1])
        sizes = [min(1, (samples - n * self.micro_size) / self.micro_size) for n in numbers]
        return Deal(samples, total, numbers, sizes, [0.0] * len(numbers))

    def places(self, first: _Place, seat: tuple[int, int]) -> Iterator[_Place]:
        """Yields the micro-batches that a seat gets from `first` on, if nobody comes or goes."""
        position, start = first
        while True:
            for number in self.deal(position, seat).numbers:
                if number >= start:
                    yield position, number
            position, start = position + self.step_samples(position), 0
            if seat[0] * self.micro_size >= min(self.batch_size, self.epoch_samples):
                return

    def order(self, place: _Place) -> _Order:
        position, number = place
        epoch, offset = divmod(position, self.epoch_samples)
        start = offset + number * self.micro_size
        stop = min(start + self.micro_size, offset + self.step_samples(position))
        seed = self.seed("data", *place) if self.deterministic else None
        if not self.settings.shuffle:
            return list(range(start, stop)), seed
        if self._shuffled is None or self._shuffled[0] != epoch:
            generator = torch.Generator().manual_seed(self.seed("epoch", epoch))
            self._shuffled = epoch, torch.randperm(self._samples, generator=generator, device="cpu")
        return self._shuffled[1][start:stop].tolist(), seed

    def seed(self, *purpose: object) -> int:
        digest = hashlib.sha256(repr((self.settings.seed, *purpose)).encode()).digest()
        return int.from_bytes(digest[:8], "little") >> 1


@dataclass
class _Collated(Dataset[Any]):
    """A dataset whose items are whole micro-batches."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __getitem__(self, order: _Order) -> Any:
        indexes, seed = order
        if seed is not None:
            _seed_all(seed)
        if (get_all := getattr(self.dataset, "__getitems__", None)) is not None:
            return self.collate(get_all(indexes))
        return self.collate([self.dataset[index] for index in indexes])


@dataclass
class _Sampler:
    """A DataLoader's sampler, from which its workers prefetch."""

    batching: Batching
    first: _Place = (0, 0)
    seat: tuple[int, int] = (0, 1)

    def __iter__(self) -> Iterator[_Order]:
        return map(self.batching.order, self.batching.places(self.first, self.seat))


class Loader:
    """Yields this trainer's micro-batches. Call `engine.step()` once after each."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[list[Any]], Any] | None,
        batching: Batching,
        stepper: Stepper,
        follower: Follower,
        rollbacks: Rollbacks,
        pin_memory: bool,
    ) -> None:
        self.dataset = dataset
        self._batching = batching
        self._stepper = stepper
        self._follower = follower
        self._progress = follower.progress
        self._rollbacks = rollbacks
        self._sampler = _Sampler(batching)
        workers = batching.settings.workers
        self._source = DataLoader(
            _Collated(dataset, collate_fn or default_collate),
            batch_size=None,
            sampler=self._sampler,
            collate_fn=_as_it_is,
            num_workers=workers,
            prefetch_factor=batching.settings.prefetch if workers else None,
            persistent_workers=workers > 0,
            pin_memory=pin_memory,
        )
        self._coming: Iterator[Any] = iter(())
        self._expected: Iterator[_Place] = iter(())

    @property
    def epoch(self) -> int:
        """The epochs that the job has finished."""
        return self._progress.samples // self._batching.epoch_samples

    def __len__(self) -> int:
        """This trainer's micro-batches in a whole epoch, if nobody comes or goes."""
        batching, seat = self._batching, self._follower.seat
        full, rest = divmod(batching.epoch_samples, batching.batch_size)
        last = len(batching.deal(batching.epoch_samples - rest, seat).numbers) if rest else 0
        return full * len(batching.deal(0, seat).numbers) + last

    def __iter__(self) -> Iterator[Any]:
        """Yields micro-batches until the end of the job's present epoch."""
        end = (self.epoch + 1) * self._batching.epoch_samples
        return self._until(lambda: self._progress.samples >= end)

    def until(self, step: int) -> Iterator[Any]:
        """Yields micro-batches across epochs, until the job has taken `step` steps."""
        return self._until(lambda: self._progress.steps >= step)

    def _until(self, is_done: Callable[[], bool]) -> Iterator[Any]:
        self._rollbacks.open_loops += 1
        try:
            yield from self._deal_until(is_done)
        finally:
            self._rollbacks.open_loops -= 1

    def _deal_until(self, is_done: Callable[[], bool]) -> Iterator[Any]:
        follower, progress = self._follower, self._progress
        while True:
            if progress.deal is None:
                follower.reconnect()
            if is_done():  # The job may yet go back while the last weights arrive.
                follower.await_weights()
                follower.reconnect()
                if is_done():
                    return
            if progress.deal is None:
                if progress.calls_in_step:
                    raise ZerodError("the loader cannot begin within a step of other batches")
                progress.deal = self._batching.deal(progress.samples, follower.seat)
            deal, index = progress.deal, progress.calls_in_step
            if not deal.numbers:
                self._stepper.sit_out()
                continue
            place = progress.samples, deal.numbers[index]
            batch = self._fetch(place, (deal.numbers.start, deal.numbers.step))
            if self._batching.deterministic:
                _seed_all(self._batching.seed("model", *place))
            yield batch
            follower.finish_pending()
            if progress.deal is deal and progress.calls_in_step == index:
                raise ZerodError(
                    "call engine.step() after each of the loader's micro-batches, even one that "
                    "gets no backward"
                )

    def _fetch(self, place: _Place, seat: tuple[int, int]) -> Any:
        expected, self._expected = self._expected, iter(())  # In case this is interrupted.
        if seat != self._sampler.seat or next(expected, None) != place:
            self._sampler.first, self._sampler.seat = place, seat
            # The kernel takes the thread that forks for the parent.
            is_on_main = threading.current_thread() is threading.main_thread()
            self._source.worker_init_fn = _die_with_the_trainer if is_on_main else None
            self._coming = iter(self._source)
            next(expected := self._batching.places(place, seat))
        batch = next(self._coming)
        self._expected = expected
        return batch


def _as_it_is(batch: Any) -> Any:
    return batch


def _die_with_the_trainer(_worker: int) -> None:
    """A worker holds copies of the trainer's sockets, and would hide its death for a lease."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if (numpy := sys.modules.get("numpy")) is not None:
        numpy.random.seed(seed % 2**32)
