"""What `offload_states` takes, and what it does with the weights."""

from collections.abc import Container
from enum import StrEnum

from zerod._model.tensors import JobTensor, in_form
from zerod.errors import ConfigError


class OffloadDeviceEnum(StrEnum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(StrEnum):
    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


def kinds_to_offload(include: Container[str] | None, device: str) -> set[OffloadStateTypeEnum]:
    if device not in (OffloadDeviceEnum.none, OffloadDeviceEnum.cpu):
        raise ConfigError(f'offload_states moves state only to "cpu", and not to "{device}"')
    if device == OffloadDeviceEnum.none:
        return set()
    return {kind for kind in OffloadStateTypeEnum if include is None or kind in include}


class OffloadedWeights:
    """Keeps a model's weights in main memory. The model cannot be used meanwhile."""

    def __init__(self) -> None:
        self._moved: list[JobTensor] = []

    def move_out(self, tensors: list[JobTensor]) -> None:
        for tensor, value in in_form(tensors):
            if tensor.parameter is not None and not tensor.must_stay and tensor.can_become_lazy:
                self._moved.append(tensor)
                value.data = value.data.cpu()

    def move_back(self) -> None:
        while self._moved:
            tensor = self._moved.pop()
            value = tensor.value_as_found()
            value.data = value.data.to(tensor.device)
