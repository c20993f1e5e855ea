"""Counts the tensor bytes that an engine has the C++ client push and fetch."""

from collections import Counter

import torch


class _CountingTrainer:
    """Stands in front of a `_native.Trainer`. It knows whole tensors and runs of chunks."""

    def __init__(self, trainer):
        self.counts = Counter()
        self._trainer = trainer

    def __getattr__(self, name):
        return getattr(self._trainer, name)

    def push(self, arrays, *arguments, **options):
        return self._trainer.push(self._count("pushed", arrays), *arguments, **options)

    def fetch(self, arrays, *arguments):
        return self._trainer.fetch(self._count("fetched", arrays), *arguments)

    def start_fetch(self, arrays, *arguments):
        return self._trainer.start_fetch(self._count("fetched", arrays), *arguments)

    def _count(self, direction, arrays):
        """Returns new arrays, since a capsule can be opened only once."""
        tensors = [(target, torch.from_dlpack(capsule)) for target, capsule in arrays]
        shards = self._trainer.admission.shards
        for target, values in tensors:
            tensor, first, count = (target, 0, None) if isinstance(target, int) else target
            chunks = self._trainer.chunks(tensor)[first:][:count]
            assert sum(chunk.elements for chunk in chunks) == values.numel()
            for chunk in chunks:
                for key in direction, shards[chunk.shard].transport.name:
                    self.counts[key] += chunk.elements * values.element_size()
        return [(target, torch.to_dlpack(values)) for target, values in tensors]


def count_bytes(engine):
    """Returns the bytes since its first call: "pushed", "fetched", and by each transport's name."""
    membership = engine._membership
    if not isinstance(membership.trainer, _CountingTrainer):
        membership._trainer = _CountingTrainer(membership.trainer)
    return membership.trainer.counts.copy()


def fetched_bytes(engine):
    return count_bytes(engine)["fetched"]
