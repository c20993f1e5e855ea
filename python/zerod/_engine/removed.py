"""Trained parameters that have left the model, and so the job, but not the optimizer."""

from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from zerod._model.tensors import JobTensor
from zerod._native import Kind
from zerod._optim.combined import parameters_of
from zerod.errors import ZerodError


class RemovedParameters:
    """In PyTorch they do no harm, and would train on if they were used. Here that is an error."""

    def __init__(self) -> None:
        # By `id`: each one, and what the job knew it as.
        self._removed: dict[int, tuple[nn.Parameter, JobTensor]] = {}
        self._hooks: list[RemovableHandle] = []

    @property
    def names(self) -> dict[int, str]:
        return {key: tensor.name for key, (_, tensor) in self._removed.items()}

    def update(
        self, removed: list[JobTensor], present: list[JobTensor], optimizer: Optimizer
    ) -> None:
        """Call it after an amendment. It forgets those that are back, or are in no group."""
        listed = set(map(id, parameters_of(optimizer)))
        listed -= {id(tensor.parameter) for tensor in present}
        added = {id(t.parameter): (t.parameter, t) for t in removed if t.parameter is not None}
        self._removed = {key: v for key, v in (self._removed | added).items() if key in listed}
        self.remove_hooks()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(_refuse_gradient, tensor.name))
            for parameter, tensor in self._removed.values()
            if parameter.requires_grad
        ]

    def refuse_returns(self, tensors: list[JobTensor]) -> None:
        for tensor in tensors:
            _, former = self._removed.get(id(tensor.parameter), (None, None))
            if former is not None and former.kind is Kind.TRAINABLE:
                raise ZerodError(
                    f"{tensor.name} lost its optimizer state when it was removed from the model; "
                    "to keep the state, leave it in the model, and to start afresh, add a copy"
                )

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _refuse_gradient(name: str, _: torch.Tensor) -> None:
    raise ZerodError(
        f"{name} has been removed from the model, but is in the optimizer and gets a gradient; "
        "only the model's parameters train, so leave it in the model, or else freeze it"
    )
