"""Where a Trainer is in its data, and how another process gets there."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, TypedDict

import torch
from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import DataLoader, Dataset, IterableDataset

from zerod._base.logs import log
from zerod._compat.transformers.bookmark import Journal, SideFiles
from zerod._compat.transformers.randomness import Randomness

_PROBED_SAMPLES = 64


class Start(TypedDict):
    """Where a loader began to read. Its workers, and often its order, follow from `random`."""

    epoch: int
    skipped_batches: int  # A run that goes on from a checkpoint begins in mid-epoch.
    random: dict[str, Any]


class Starts(TypedDict):
    epoch: Start | None
    workers: Start | None  # Only persistent workers have one, since they are seeded only once.


class Position:
    """It counts the steps of an epoch, since a dataset may have no length.

    An iterable dataset has to be read again, and the model does not run meanwhile. So if both draw
    from one generator, the `journal` gets that generator's state before each step's batches.
    """

    def __init__(
        self, args: Any, randomness: Randomness, files: SideFiles, timeout_s: float
    ) -> None:
        self.starts = Starts(epoch=None, workers=None)
        self.journal = Journal(epoch=0, size_bytes=0, checksum=0)
        self._args = args
        self._randomness = randomness
        self._files = files
        self._timeout_s = timeout_s
        self._epoch = self._steps = 0
        self._skipped_batches = self._unread_batches = 0
        self._must_read = False  # No batch can be made without those before it.
        self._reads_stream = False  # This very process reads an iterable dataset.
        self._left_by_data: dict[str, Any] = {}  # The random state that reading again would reach.
        self._entries: Iterator[tuple[int, dict[str, Any]]] = iter(())  # Of the earlier process.

    def begin_epoch(self, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those of Trainer's `_run_epoch`."""
        self._epoch, self._skipped_batches, self.starts["epoch"] = arguments["epoch"], 0, None
        if self._epoch == arguments["epochs_trained"] and not self._args.ignore_data_skip:
            self._skipped_batches = arguments["steps_trained_in_current_epoch"]
        self._steps = self._skipped_batches // self._args.gradient_accumulation_steps
        self.journal = Journal(epoch=self._epoch, size_bytes=0, checksum=0)
        loader = arguments["train_dataloader"]
        self._reads_stream = (
            isinstance(getattr(loader, "dataset", None), IterableDataset)
            and loader.num_workers == 0
            and (self._args.process_index == 0 or not isinstance(loader, DataLoaderDispatcher))
        )

    def begin_step(self, random: dict[str, Any]) -> tuple[int, int]:
        """Returns the epochs that are done, and the steps of this one."""
        if self.starts["epoch"] is None:
            start = Start(epoch=self._epoch, skipped_batches=self._skipped_batches, random=random)
            self.starts["epoch"], self._left_by_data = start, dict(random)
            # To skip batches, Trainer makes another loader, whose workers end with the epoch.
            if self._args.dataloader_persistent_workers and not self._skipped_batches:
                self.starts["workers"] = self.starts["workers"] or start
        self._steps += 1
        return self._epoch, self._steps - 1

    def note_batches(self, before: dict[str, Any]) -> None:
        """Call it once the step has its batches, with the random state that `begin_step` got."""
        if not self._reads_stream:
            return
        after, left = self._randomness.capture(), self._left_by_data
        drawn = [path for path, state in before.items() if state != after[path]]
        # Something else, such as dropout, has drawn from these since the dataset last did.
        if shared := {path: before[path] for path in drawn if before[path] != left.get(path)}:
            self.journal = self._files.append(self.journal, (self._steps - 1, shared))
        left.update({path: after[path] for path in drawn})

    def return_to_epoch(self, loader: Any, starts: Starts | None, journal: Journal | None) -> None:
        """Brings the loader to where the earlier process began this epoch. `skip` may follow."""
        if self._args.ignore_data_skip:
            return
        self.starts = starts or self.starts
        if self._reads_stream and journal and journal["size_bytes"]:
            if (entries := self._files.read_journal(journal)) is not None:
                self.journal, self._entries = journal, entries
            else:
                log.warning(
                    "the random numbers that the dataset has drawn are not in %s, so Trainer may "
                    "repeat or miss samples of this epoch",
                    self._args.output_dir,
                )
        self._must_read = isinstance(loader.dataset, IterableDataset) or (
            loader.num_workers > 0 and _draws_numbers(loader, self._timeout_s)
        )
        if (start := self.starts["workers"]) is None:
            return
        if not self._must_read:  # Their start takes a random number, which it must not do later.
            iter(getattr(loader, "base_dataloader", loader))
        elif epochs := range(start["epoch"], self._epoch):
            log.warning("Trainer reads %d epochs again, for its persistent workers", len(epochs))
            self._randomness.restore(start["random"])
            for epoch in epochs:
                loader.set_epoch(epoch)
                deque(loader, maxlen=0)

    def skip(self, by_index: Callable[[Any, int], Any], loader: Any, batches: int) -> Any:
        """Returns a loader that has skipped what it can without reading. `catch_up` follows."""
        # A loader reads a batch ahead, which may take random numbers. So it starts early.
        skipped = batches - 1
        if self._must_read:
            log.warning("Trainer reads this epoch's %d batches again, to find its place", batches)
            skipped = start["skipped_batches"] if (start := self.starts["epoch"]) else 0
        self._unread_batches = batches - skipped
        return by_index(loader, skipped) if skipped else loader

    def catch_up(self, batches: Iterator[Any]) -> None:
        if (start := self.starts["epoch"]) is not None:
            self._randomness.restore(start["random"])
        done = self._skipped_batches - self._unread_batches
        for step, random in self._entries:
            before = step * self._args.gradient_accumulation_steps
            deque(islice(batches, before - done), maxlen=0)
            self._randomness.restore(random)
            done = before
        deque(islice(batches, self._skipped_batches - done), maxlen=0)


class _Probe(Dataset[bool]):
    """Its one item tells whether making a batch takes random numbers, for samples from all over."""

    def __init__(self, loader: Any) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> bool:
        randomness = Randomness(torch.device("cpu"), (self._dataset, self._collate))
        before, samples = randomness.capture(), len(self._dataset)
        for index in range(0, samples, max(samples // _PROBED_SAMPLES, 1)):
            self._collate([self._dataset[index]])
        randomness.search()
        return randomness.capture() != before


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
