"""Where a Trainer is in its data, and how another process gets there."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from zerod._base.logs import log
from zerod._compat.transformers.bookmark import capture_random


class Position:
    """It counts the steps of an epoch, since a dataset may have no length."""

    def __init__(self, args: Any, timeout_s: float) -> None:
        self._args = args
        self._timeout_s = timeout_s
        self._epoch = self._steps = 0
        self._unread_batches = 0
        # The generator's state at the epoch's start, from which the loader's workers are seeded.
        self.workers_seed: torch.Tensor | None = None

    def begin_epoch(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those of Trainer's `_run_epoch`."""
        self._epoch, self._steps, self.workers_seed = arguments["epoch"], 0, None
        if self._epoch == arguments["epochs_trained"] and not self._args.ignore_data_skip:
            batches = arguments["steps_trained_in_current_epoch"]
            self._steps = batches // self._args.gradient_accumulation_steps

    def begin_step(self) -> tuple[int, int]:
        """Returns the epochs that are done, and the steps of this one."""
        if self.workers_seed is None and self._args.dataloader_num_workers:
            self.workers_seed = torch.get_rng_state()
        self._steps += 1
        return self._epoch, self._steps - 1

    def skip(self, by_index: Callable[[Any, int], Any], loader: Any, batches: int) -> Any:
        """Returns a loader that has skipped what it can without reading. `catch_up` follows."""
        is_indexed = not isinstance(loader.dataset, IterableDataset)
        if is_indexed and not (loader.num_workers and _draws_numbers(loader, self._timeout_s)):
            # A loader reads a batch ahead, which may take random numbers. So it starts early.
            self._unread_batches = 1
            return by_index(loader, batches - 1)
        log.warning("Trainer reads this epoch's first %d batches again, to find its place", batches)
        self._unread_batches = batches
        return loader

    def catch_up(self, batches: Iterator[Any], workers_seed: torch.Tensor | None) -> None:
        if workers_seed is not None:
            self.workers_seed = workers_seed
            torch.set_rng_state(workers_seed)
        deque(islice(batches, self._unread_batches), maxlen=0)


class _Probe(Dataset[bool]):
    """Its one item tells whether making a batch takes random numbers."""

    def __init__(self, loader: Any) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> bool:
        before = self._random_state()
        self._collate([self._dataset[index]])
        return self._random_state() != before

    @staticmethod
    def _random_state() -> bytes:
        state = capture_random(torch.device("cpu"))
        return pickle.dumps(state | {"cpu": state["cpu"].numpy()})


def _draws_numbers(loader: Any, timeout_s: float) -> bool:
    """It asks in a worker, since a dataset may open files that must not be inherited."""
    probe = DataLoader(
        _Probe(loader),
        batch_size=None,
        num_workers=1,
        timeout=timeout_s,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    return any(list(probe))
