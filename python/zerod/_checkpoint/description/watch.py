"""Keeps the job's description true while a script changes its adapters between steps."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import nn

from zerod._checkpoint.description.describe import describe
from zerod._model.tensors import JobTensor


class AdapterWatch:
    """Watches adapters' scales, and which are active or merged. No tensor records those."""

    def __init__(self, model: nn.Module, tensors: Sequence[JobTensor]) -> None:
        self._model = model
        self._tensors = tensors
        module = sys.modules.get("peft.tuners.lora")
        self._layers: list[Any] = (
            [each for each in model.modules() if isinstance(each, module.LoraLayer)]
            if module is not None
            else []
        )
        self._settings = self._present_settings()
        self._description = b""

    def for_commit(self) -> bytes:
        """Returns nothing until they first change, then always, since any step may be void."""
        if (settings := self._present_settings()) != self._settings:
            self._settings = settings
            self._description = describe(self._model, self._tensors)
        return self._description

    def _present_settings(self) -> list[object]:
        return [
            (dict(layer.scaling), list(layer.active_adapters), layer.merged)
            for layer in self._layers
        ]
