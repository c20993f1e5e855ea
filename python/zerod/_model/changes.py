"""Finds out how a script has changed which tensors its model has, or which of them it trains."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, is_, methodcaller

import torch
from torch import nn
from torch.optim import Optimizer

from zerod._model import sparse
from zerod._model.lazy import form_of
from zerod._model.tensors import JobTensor, Member, members
from zerod._native import Kind

_TABLES = attrgetter("_modules", "_parameters", "_buffers")
_NOT_PERSISTENT = attrgetter("_non_persistent_buffers_set")
_IS_OUTDATED = attrgetter("is_outdated")
_VALUES = methodcaller("values")


@dataclass(frozen=True)
class Changes:
    """How the model and the optimizer differ from the job. Edits of values are not among them."""

    # It describes a change with which no gradient may be computed until the job has it. Without
    # one, a step can leave the changed tensors out, since the job does not train them.
    urgent: str | None
    new_names: set[str]
    # Parameters seem to be replaced only for the time of a call, as by torch.func.functional_call.
    is_temporary: bool
    digest: int  # Trainers that have made the same changes have the same one. It is never 0.


class _Structure:
    """Remembers which objects a model is made of, and compares them without a Python loop."""

    def __init__(self, model: nn.Module, tensors: list[JobTensor]) -> None:
        self._modules = list(model.modules())
        self._tensors = tensors
        self._values = [tensor.value_as_found() for tensor in tensors]
        self._objects, self._facts = self._look()

    def holds(self) -> bool:
        objects, facts = self._look()
        return facts == self._facts and all(map(is_, objects, self._objects))

    def _look(self) -> tuple[list[object], list[object]]:
        tables = list(chain.from_iterable(map(_TABLES, self._modules)))
        facts: list[object] = [
            list(map(len, tables)),
            list(chain.from_iterable(tables)),
            list(chain.from_iterable(map(_NOT_PERSISTENT, self._modules))),
            list(map(form_of, self._values)),
            any(map(_IS_OUTDATED, self._tensors)),
        ]
        return list(chain.from_iterable(map(_VALUES, tables))), facts


class ChangeWatch:
    """Compares the model and the optimizer with one list of the job's tensors."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, tensors: Sequence[JobTensor]
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._by_name = {name: tensor for tensor in tensors for name in tensor.names}
        self._by_parameter = {id(t.parameter): t for t in tensors if t.parameter is not None}
        self._groups = self._present_groups()
        self._unchanged: _Structure | None = None  # It spares most calls of `find` the walk.
        listed = {key for group in self._groups for key in group}
        # The frozen tensors that would train if they were unfrozen.
        self._listed_frozen = [
            tensor
            for key, tensor in self._by_parameter.items()
            if tensor.kind is Kind.FROZEN and key in listed
        ]

    def has_the_jobs_groups(self) -> bool:
        return self._present_groups() == self._groups

    def find(self, adopts: bool = False) -> Changes | None:
        """Raises for a trained tensor that has another dtype or device.

        If it `adopts`, a frozen parameter that is replaced by one of the same form is only edited.
        """
        is_as_before = self._unchanged is not None and self._unchanged.holds()
        if is_as_before and self._find_urgent([], self._by_name.keys()) is None:
            return None
        self._unchanged = None
        names, differing = set(), []
        for member in members(self._model):
            names.add(member.name)
            tensor = self._by_name.get(member.name)
            is_same = tensor is not None and member.whole is tensor.whole and tensor.has_form
            if not (is_same or (adopts and tensor is not None and self._adopt(tensor, member))):
                differing.append(member)
        urgent = self._find_urgent(differing, names)
        if not (urgent or differing) and len(names) == len(self._by_name):
            is_scripted = any(isinstance(m, torch.jit.ScriptModule) for m in self._model.modules())
            if not is_scripted and not any(each.component for each in self._by_name.values()):
                self._unchanged = _Structure(self._model, list(self._by_name.values()))
            return None
        forms = [(each.name, each.value.dtype, tuple(each.value.shape)) for each in differing]
        text = repr((forms, sorted(self._by_name.keys() - names)))
        digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) | 1
        return Changes(urgent, names - self._by_name.keys(), self._is_temporary(differing), digest)

    def _find_urgent(self, differing: list[Member], names: Set[str]) -> str | None:
        for member in differing:
            tensor = self._by_parameter.get(id(member.whole))
            if tensor is None:
                if member.is_parameter and member.whole.requires_grad:
                    how = "replaced" if member.name in self._by_name else "added"
                    return f"{member.name} was {how}"
            elif tensor.kind is Kind.TRAINABLE and not tensor.has_form:
                if member.value.shape == tensor.own_shape and not tensor.is_outdated:
                    tensor.value()  # It raises, since the dtype or the device must differ.
                return f"{member.name} was resized"
        if not self.has_the_jobs_groups():
            return "the optimizer's parameters or groups changed"
        present = {id(member.whole) for member in differing}
        for tensor in self._listed_frozen:
            assert tensor.parameter is not None
            is_in_model = id(tensor.parameter) in present or not names.isdisjoint(tensor.names)
            if tensor.parameter.requires_grad and is_in_model:
                return f"{tensor.name} was unfrozen"
        return None

    def _is_temporary(self, differing: list[Member]) -> bool:
        known = self._by_parameter.keys() | {
            key for group in self._present_groups() for key in group
        }
        return any(
            member.is_parameter
            and member.name in self._by_name
            and id(member.whole) not in known
            and (member.whole.requires_grad or not isinstance(member.whole, nn.Parameter))
            for member in differing
        )

    def _adopt(self, tensor: JobTensor, member: Member) -> bool:
        """A forward pass may make a table anew each time, which is not worth an amendment."""
        old, new = tensor.parameter, member.whole
        is_alike = (
            tensor.kind is Kind.FROZEN
            and type(old) is type(new) is nn.Parameter
            and (tensor.names, tensor.owner, tensor.slice) == ([member.name], member.owner, None)
            and (new.dtype, new.shape, new.device) == (tensor.dtype, tensor.shape, tensor.device)
        )
        if not is_alike or new.requires_grad or id(new) in self._by_parameter:
            return False
        if tensor in self._listed_frozen or any(old is p for p in self._model.parameters()):
            return False
        assert isinstance(new, nn.Parameter)
        self._by_parameter[id(new)] = self._by_parameter.pop(id(old))
        tensor.parameter = new
        return True

    def _present_groups(self) -> list[list[int]]:
        return [list(map(id, group["params"])) for group in self._optimizer.param_groups]


def find_sources(before: Sequence[JobTensor], now: Sequence[JobTensor]) -> list[int]:
    """Returns for each tensor the id under which the job has its values, or -1."""
    ids = {(t.identity, t.dtype, t.shape): t.id for t in before if t.has_form}
    return [ids.get((tensor.identity, tensor.dtype, tensor.shape), -1) for tensor in now]


def reshape_for_load(
    tensors: Sequence[JobTensor], shapes: Mapping[str, Sequence[int]]
) -> Callable[[], None] | None:
    """Gives the named tensors a checkpoint's shapes, where `load_state_dict` would take those.

    Returns what undoes it. If some module refuses, it returns None, and the model is as it was.
    """
    wanted: dict[tuple[nn.Module, str], dict[str, Sequence[int]]] = defaultdict(dict)
    for tensor in tensors:
        if tensor.name in shapes:
            wanted[tensor.owner, tensor.attribute][tensor.component] = shapes[tensor.name]
    originals: list[tuple[nn.Module, str, torch.Tensor]] = []

    def undo() -> None:
        for original in originals:
            _load_one(*original)

    for (owner, attribute), own in wanted.items():
        value = getattr(owner, attribute).detach()
        zeros = value.new_zeros(own[""]) if "" in own else sparse.zeros_with(value, own)
        original = value.clone()
        if zeros is None or not _load_one(owner, attribute, zeros):
            undo()
            return None
        originals.append((owner, attribute, original))
    return undo


def _load_one(module: nn.Module, attribute: str, value: torch.Tensor) -> bool:
    state = module.state_dict(keep_vars=True)  # It has the versions that modules' loaders look at.
    state.clear()
    state[attribute] = value
    try:
        module.load_state_dict(state, strict=False)
    except RuntimeError:
        return False
    return bool(getattr(module, attribute).shape == value.shape)
