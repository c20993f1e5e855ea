"""Compares and combines a trainer's weights with the job's masters."""

import torch

from zerod._client.transfers import Transfers
from zerod._model import lazy
from zerod._model.tensors import JobTensor, export
from zerod._native import Kind, fingerprint

# Adding something to a tensor and subtracting it again leaves an error of about 0.3 epsilons of the
# sum. These limits on the relative error allow for a sum that is several times the tensor.
_ROUNDING_EPSILONS = 2
_LEAST_ROUNDING = 1e-5


def master_dtype(tensor: JobTensor) -> torch.dtype:
    return torch.float32 if tensor.kind is Kind.TRAINABLE else tensor.dtype


def read_master(transfers: Transfers, tensor: JobTensor, slot: str = "master") -> torch.Tensor:
    """Returns all of the job's master or slot, in main memory."""
    values = torch.empty(tensor.shape, dtype=master_dtype(tensor), device="cpu")
    transfers.read([(tensor.id, export(values))], slot)
    return values


def overlay(tensor: JobTensor, master: torch.Tensor) -> None:
    """Gives a copy of the master the values that this trainer has changed."""
    value = lazy.read(tensor.value()).detach().cpu()
    own = master if tensor.slice is None else tensor.slice.of(master)
    is_narrow = own.dtype != value.dtype
    own.copy_(torch.where(own.to(value.dtype) == value, own, value) if is_narrow else value)


def is_rounding(value: torch.Tensor, master: torch.Tensor) -> bool:
    """Whether an edit that was undone, such as merging an adapter, could have left this value."""
    value = lazy.read(value).detach().cpu()
    if not value.is_floating_point() or value.itemsize == 1:
        return fingerprint(export(value)) == fingerprint(export(master))
    limit = max(_ROUNDING_EPSILONS * torch.finfo(value.dtype).eps, _LEAST_ROUNDING)
    before = master.to(value.dtype).float()
    error = value.float() - before
    return bool(torch.linalg.vector_norm(error) <= limit * torch.linalg.vector_norm(before))
