"""Packs an optimizer's state, which may be any Python objects, into one tensor of a job.

The tensor's bytes are the length of a pickle as 8 bytes, that pickle, and the values of each tensor
that the pickle names, at multiples of 64. All zeros are an empty state.
"""

import io
import pickle
from typing import Any

import torch

from zerod._model.lazy import LazyTensor, read
from zerod.errors import ZerodError

WORD = torch.int32  # The dtype of packed state.
_LENGTH_BYTES = 8
_ALIGNMENT_BYTES = 64
_PAGE_BYTES = 4096


class StateCodec:
    """It unpacks only classes that `learn` has seen, so a checkpoint cannot make it run code."""

    def __init__(self, optimizer_name: str) -> None:
        self._name = optimizer_name
        self._known: set[tuple[str, str]] = set()

    def learn(self, state: dict[Any, Any]) -> int:
        """Takes a sample of the state. Returns how many words suffice for any that is like it."""
        header, tensors = _pickle(state)
        _Unpickler(header, self._known, iter(tensors).__next__, learns=True).load()
        header_bytes = _PAGE_BYTES * (1 + 2 * len(header) // _PAGE_BYTES)
        return (header_bytes + sum(_aligned(each.nbytes) for each in tensors)) // WORD.itemsize

    def pack(self, state: dict[Any, Any], words: int, device: torch.device) -> torch.Tensor:
        header, tensors = _pickle(state)
        try:
            _Unpickler(header, self._known, iter(tensors).__next__).load()
        except pickle.UnpicklingError as error:
            raise self._unexpected(str(error)) from None
        start = _aligned(_LENGTH_BYTES + len(header))
        size_bytes = start + sum(_aligned(each.nbytes) for each in tensors)
        if size_bytes > words * WORD.itemsize:
            raise self._unexpected(f"it takes {size_bytes} bytes, not {words * WORD.itemsize}")
        packed = torch.empty(words * WORD.itemsize, dtype=torch.uint8, device=device)
        head = bytearray(len(header).to_bytes(_LENGTH_BYTES, "little") + header).ljust(start, b"\0")
        packed[:start] = torch.frombuffer(head, dtype=torch.uint8)
        for tensor in tensors:
            _view(packed, start, tensor.dtype, tensor.shape).copy_(tensor.detach())
            packed[start + tensor.nbytes : start + _aligned(tensor.nbytes)] = 0
            start += _aligned(tensor.nbytes)
        packed[start:] = 0
        return packed.view(WORD)

    def unpack(self, words: torch.Tensor) -> dict[Any, Any]:
        """The result's large tensors share the memory of `words`."""
        packed = words.view(torch.uint8)
        length = int(packed[:_LENGTH_BYTES].view(torch.int64))
        if length == 0:
            return {}
        header = bytes(packed[_LENGTH_BYTES : _LENGTH_BYTES + length].tolist())
        start = _aligned(_LENGTH_BYTES + length)

        def take(dtype: str, shape: tuple[int, ...], is_on_cpu: bool) -> torch.Tensor:
            nonlocal start
            tensor = _view(packed, start, vars(torch)[dtype], torch.Size(shape))
            start += _aligned(tensor.nbytes)
            # An object that is made from a tensor, such as a generator, may want all its storage.
            tensor = tensor.clone() if tensor.nbytes <= 2 * _PAGE_BYTES else tensor
            return tensor.cpu() if is_on_cpu else tensor

        try:
            state: dict[Any, Any] = _Unpickler(header, self._known, take, is_stored=True).load()
        except Exception as error:
            raise ZerodError(f"the stored state does not suit {self._name}: {error}") from error
        return state

    def _unexpected(self, what: str) -> ZerodError:
        return ZerodError(
            f"the state of {self._name} is unlike that of its first steps, for which zerod has "
            f"made room: {what}; let the optimizer make all of its state in its first step"
        )


class _Unpickler(pickle.Unpickler):
    def __init__(
        self,
        header: bytes,
        known: set[tuple[str, str]],
        take: Any,
        learns: bool = False,
        is_stored: bool = False,
    ) -> None:
        super().__init__(io.BytesIO(header))
        self._known, self._take, self._learns, self._is_stored = known, take, learns, is_stored

    def find_class(self, module: str, name: str) -> Any:
        if self._learns:
            self._known.add((module, name))
        elif (module, name) not in self._known:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return super().find_class(module, name)

    def persistent_load(self, form: Any) -> Any:
        return self._take(*form) if self._is_stored else self._take()


def _pickle(state: dict[Any, Any]) -> tuple[bytes, list[torch.Tensor]]:
    tensors: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if type(value) not in (torch.Tensor, torch.nn.Parameter) and not isinstance(
                value, LazyTensor
            ):
                return None
            tensors.append(read(value))
            # PyTorch keeps counters in main memory. Any other tensor goes where the weights are.
            is_on_cpu = value.is_cpu and value.dim() == 0
            return str(value.dtype).removeprefix("torch."), tuple(value.shape), is_on_cpu

    Pickler(header := io.BytesIO(), protocol=4).dump(state)
    return header.getvalue(), tensors


def _view(packed: torch.Tensor, start: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return packed[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)


def _aligned(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
