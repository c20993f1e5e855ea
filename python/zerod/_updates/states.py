"""The optimizer state of all parameters: the job's, with the script's edits until they are sent."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakTensorKeyDictionary

from zerod._model.lazy import LazyTensor, copy_of
from zerod._model.tensors import JobTensor
from zerod._native import Kind
from zerod._optim.combined import members_of, parameters_of
from zerod._optim.rehearsal import as_of_master
from zerod._updates.stored_state import StoredState, Values
from zerod.errors import ZerodError

_T = TypeVar("_T")
# Edited state goes back to the daemons once a trainer holds more than this.
_MOST_HELD_BYTES = 256 << 20


class RunReading(Protocol):
    """Makes a call that reads from the job, once the trainer has caught up with that."""

    def __call__(self, call: Callable[[], _T]) -> _T: ...


class States:
    # The engine sets these two. The second runs the write round that its argument makes.
    run_reading: RunReading
    run_writing: Callable[[Callable[[], Callable[[], list[int]]]], None]

    def __init__(self, stored: StoredState) -> None:
        self.is_closed = False
        self.replacements = 0  # How often a load or a rollback has replaced the job's state.
        self._stored = stored
        self._trained: dict[torch.Tensor, JobTensor] = {}
        # Whole states that are in this process. Those of untrained parameters stay here.
        self._held: dict[torch.Tensor, Values] = {}
        self._digests: dict[torch.Tensor, object] = {}  # Of those that may still be unchanged.
        self._held_bytes = 0
        self._owners: dict[torch.Tensor, Optimizer] = {}
        # The parameters whose state has left the job, each with the optimizer that would have it.
        self._lost = WeakTensorKeyDictionary()
        self._outlined: tuple[torch.Tensor, Values] | None = None

    def bind(self, tensors: list[JobTensor]) -> None:
        before = self._trained
        self._trained = {t.value_as_found(): t for t in tensors if t.kind is Kind.TRAINABLE}
        self._owners = {key: self._stored.optimizer_of(t) for key, t in self._trained.items()}
        self._held = {key: own for key, own in self._held.items() if own or key in before}
        self.note_change()

    def check_amendment(self, tensors: list[JobTensor]) -> None:
        """Raises if the job's next `tensors` would train on other state than in PyTorch."""
        trained = {t.value_as_found(): t for t in tensors if t.kind is Kind.TRAINABLE}
        for parameter, tensor in trained.items():
            owner = self._stored.optimizer_of(tensor)
            has_moved = self._owners.get(parameter, owner) is not owner
            if parameter in self._lost or (has_moved and parameter not in self._held):
                raise ZerodError(
                    f"{tensor.name} has left its optimizer, and zerod cannot keep its state apart "
                    "meanwhile; to keep that, freeze it within its group, and to start afresh, "
                    "set optimizer.state[parameter] = {}"
                )
        for parameter in self._trained.keys() - trained.keys() - self._held.keys():
            if self._stored.outline(self._trained[parameter]):
                self._lost[parameter] = self._owners[parameter]

    def forget_departed(self, optimizer: Optimizer) -> None:
        """Clears the state of the parameters that have left the optimizer's groups."""
        listed, members = set(parameters_of(optimizer)), members_of(optimizer)
        for parameter, owner in list(self._lost.items()):
            if owner in members:
                del self._lost[parameter]
        for parameter, owner in self._owners.items():
            if owner in members and parameter not in listed:
                self.assign(parameter, {})

    def owner_of(self, parameter: torch.Tensor) -> Optimizer | None:
        """Returns the optimizer for which the job holds the parameter's state, if it does."""
        return self._owners.get(parameter)

    def has_edits(self) -> bool:
        return any(map(self._is_edited, self._held))

    def note_change(self) -> None:
        """Call it whenever the job's state may have changed."""
        self._outlined = None

    def note_replacement(self) -> None:
        self.replacements += 1
        self.drop_edits()

    def drop_edits(self) -> None:
        self._held = {key: own for key, own in self._held.items() if key not in self._trained}
        self._digests, self._held_bytes = {}, 0
        self.note_change()

    def outline(self, parameter: torch.Tensor) -> Mapping[Any, Any]:
        """Returns the state, in which a tensor may have only its shape and dtype."""
        if parameter in self._held or (tensor := self._tensor(parameter)) is None:
            return self._held.get(parameter, {})
        if self._outlined is None or self._outlined[0] is not parameter:
            self._outlined = parameter, self.run_reading(lambda: self._stored.outline(tensor))
        return self._outlined[1]

    def read(self, parameter: torch.Tensor, key: Any) -> Any:
        """The caller must not change the value."""
        value = self.outline(parameter)[key]
        if parameter in self._held:
            return value
        return self.run_reading(lambda: self._stored.fill(self._trained[parameter], key, value))

    def hold(self, parameter: torch.Tensor, is_edit: bool = True) -> Values:
        """Returns the state itself, which the job gets back if it `is_edit` or is changed."""
        if parameter not in self._held:
            values = {key: self.read(parameter, key) for key in self.outline(parameter)}
            self.assign(parameter, values)
            if not is_edit and (tensor := self._tensor(parameter)) is not None:
                self._digests[parameter] = self._stored.digest(tensor, self._held[parameter])
        elif is_edit:
            self._digests.pop(parameter, None)
        return self._held[parameter]

    def assign(self, parameter: torch.Tensor, values: Mapping[Any, Any]) -> None:
        own = {k: copy_of(v) if isinstance(v, LazyTensor) else v for k, v in values.items()}
        if self._tensor(parameter) is not None and parameter not in self._held:
            if self._held_bytes > _MOST_HELD_BYTES:
                self.send()
            self._held_bytes += sum(v.nbytes for v in own.values() if type(v) is torch.Tensor)
        self._held[parameter] = own
        self._lost.pop(parameter, None)
        self._digests.pop(parameter, None)
        self.note_change()

    def set_slot(self, parameter: torch.Tensor, slot: str, values: torch.Tensor) -> None:
        """Unlike an assignment to the state, it works before the first step too."""
        state = self.hold(parameter)
        if not state and (tensor := self._tensor(parameter)) is not None:
            state |= self._stored.blank(tensor)
        state[slot] = values

    def clear_unused(self, parameters: list[torch.Tensor], slot: str) -> None:
        """Clears the state of those parameters whose slot has never been written."""
        for parameter in parameters:
            if slot in self.outline(parameter) and not self.read(parameter, slot).any():
                self.assign(parameter, {})

    def check(self, parameter: torch.Tensor, values: Mapping[Any, Any]) -> None:
        if (tensor := self._tensor(parameter)) is not None:
            self._stored.check(tensor, as_of_master(dict(values), torch.device("cpu")))

    def edited(self) -> list[JobTensor]:
        """Returns the tensors whose state the script has changed. Raises if one does not fit."""
        for parameter, values in self._held.items():
            self.check(parameter, values)
        return [self._trained[each] for each in self._held if self._is_edited(each)]

    def make_write(self, edited: list[JobTensor]) -> Callable[[], list[int]]:
        """Hands the edits over to a call that writes them."""
        parameters = [tensor.value_as_found() for tensor in edited]
        cpu = torch.device("cpu")
        edits = {self._trained[each]: as_of_master(self._held[each], cpu) for each in parameters}
        write = self._stored.make_write(edits)
        self.drop_edits()
        return write

    def send(self) -> None:
        """Sends the edits now. If there are any, it waits for the other trainers to send theirs."""
        if self.has_edits():
            self.run_writing(lambda: self.make_write(self.edited()))
        self.drop_edits()

    def _is_edited(self, parameter: torch.Tensor) -> bool:
        if (tensor := self._trained.get(parameter)) is None:
            return False
        digest = self._digests.get(parameter)
        return digest is None or digest != self._stored.digest(tensor, self._held[parameter])

    def _tensor(self, parameter: torch.Tensor) -> JobTensor | None:
        if self.is_closed:
            raise ZerodError(
                "the optimizer's state stayed with the job when its engine was closed; read it "
                "before that, or from a checkpoint"
            )
        return self._trained.get(parameter)
