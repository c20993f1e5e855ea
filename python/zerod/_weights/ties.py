"""Steps tensors that share memory, but are different tensors to the optimizer.

In PyTorch each has its own gradient and state, and the memory gets all their updates. The job holds
them apart, so after a step the trainers add the updates up, and write the result to all of them.
"""

from collections.abc import Callable

import torch

from zerod._config import Config
from zerod._model.lazy import cell_of
from zerod._model.sharing import SharedMemory, find_shared
from zerod._model.tensors import JobTensor, in_form
from zerod._native import Kind

Masters = dict[JobTensor, torch.Tensor]


class Ties:
    def __init__(self, config: Config, read_master: Callable[[JobTensor], torch.Tensor]) -> None:
        self._is_read_between_steps = config.periodic_save is not None or config.elastic
        self._read_master = read_master
        self._shared: list[SharedMemory] = []
        self._addresses: list[tuple[JobTensor, int]] = []  # From which `_shared` was found.
        self._before_step: list[tuple[SharedMemory, torch.Tensor]] = []

    def find(self, tensors: list[JobTensor]) -> list[SharedMemory]:
        found = find_shared(tensors)
        if found and self._is_read_between_steps:
            raise found[0].refusal("which periodic saves and joiners would see half updated")
        return found

    def before_step(self, tensors: list[JobTensor]) -> None:
        """Call it once all edits are in the job. A script may tie or untie at any time."""
        values = in_form(tensors)
        addresses = [(t, value.data_ptr()) for t, value in values if cell_of(value) is None]
        if addresses != self._addresses:
            self._shared, self._addresses = self.find([t for t, _ in addresses]), addresses
        self._before_step = [(each, _lay_out(each, self._masters(each))) for each in self._shared]

    @property
    def is_due(self) -> bool:
        return bool(self._before_step)

    def after_step(self) -> Masters:
        """Returns the masters to write. There are none if the step has not parted them."""
        merged: Masters = {}
        for shared, before in self._before_step:
            masters = self._masters(shared)
            memory = _lay_out(shared, masters)
            if all(torch.equal(shared.view(memory, t).to(m.dtype), m) for t, m in masters.items()):
                continue
            memory.copy_(before)
            for tensor, master in masters.items():
                if tensor.kind is Kind.TRAINABLE:
                    shared.view(memory, tensor).add_(master.sub_(shared.view(before, tensor)))
            merged |= {t: shared.view(memory, t).to(m.dtype) for t, m in masters.items()}
        self._before_step = []
        return merged

    def _masters(self, shared: SharedMemory) -> Masters:
        return {tensor: self._read_master(tensor) for tensor in shared.places}


def _lay_out(shared: SharedMemory, masters: Masters) -> torch.Tensor:
    """The trained tensors come last, since only their masters have full precision."""
    memory = torch.zeros(shared.elements, dtype=torch.float32, device="cpu")
    for tensor in sorted(masters, key=lambda tensor: tensor.kind is Kind.TRAINABLE):
        shared.view(memory, tensor).copy_(masters[tensor])
    return memory
