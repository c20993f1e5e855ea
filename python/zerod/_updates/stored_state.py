"""Translates between a parameter's entry in `optimizer.state` and what the job holds for it."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from zerod._client.connection import Connection
from zerod._client.transfers import Slots
from zerod._model.tensors import JobTensor, export
from zerod._native import fingerprint
from zerod._optim.combined import members_of
from zerod._optim.rules import RULES, hyperparameters
from zerod._optim.schema import StateTensor
from zerod._optim.state_codec import WORD
from zerod.errors import ZerodError

Values = dict[Any, Any]


class StoredState:
    """A daemon's rule has PyTorch's keys: its slots, and "step" for the tensor's update count."""

    def __init__(self, connection: Connection) -> None:
        self._schema = connection.schema
        self._membership = connection.membership
        self._transfers = connection.transfers

    def outline(self, tensor: JobTensor) -> Values:
        """Returns the state. Slots are on the meta device, so that they need no fetch."""
        if (packed := self._schema.state_of(tensor)) is not None:
            return self.read_packed(packed, tensor.device)
        rule, slots = self._schema.job_rules[tensor.group]
        count = self._membership.trainer.update_count(tensor.id)
        if count == 0 and rule != "adagrad":
            return {}
        form = torch.empty(tensor.shape, dtype=torch.float32, device="meta")
        # Only another group may have a momentum. PyTorch makes a buffer once this one has.
        if (
            rule == "sgd"
            and slots
            and not self._schema.optimizer.param_groups[tensor.group]["momentum"]
        ):
            return {slot: form for slot in slots if self.fill(tensor, slot, form).any()}
        step = torch.tensor(count, dtype=torch.float32, device="cpu")
        return ({} if rule == "sgd" else {"step": step}) | dict.fromkeys(slots, form)

    def optimizer_of(self, tensor: JobTensor) -> Optimizer:
        members = members_of(self._schema.optimizer)
        return [each for each in members for _ in each.param_groups][tensor.group]

    def blank(self, tensor: JobTensor) -> Values:
        """Returns the slots as they are before the tensor's first update."""
        slots = self._schema.job_rules[tensor.group][1]
        zeros = {slot: torch.zeros(tensor.shape, device=tensor.device) for slot in slots}
        return zeros | {"step": torch.tensor(0.0)} if len(slots) > 1 else {}

    def fill(self, tensor: JobTensor, key: Any, outlined: Any) -> Any:
        """Returns the value for which `outline` has `outlined`."""
        if not (isinstance(outlined, torch.Tensor) and outlined.is_meta):
            return outlined
        values = torch.empty_like(outlined, device=tensor.device)
        self._transfers.read([(tensor.id, export(values))], key)
        start = self._start(tensor, self._membership.trainer.update_count(tensor.id))
        return values.add_(start) if start else values

    def read_packed(self, packed: StateTensor, device: torch.device) -> Values:
        words = torch.empty(packed.words, dtype=WORD, device=device)
        self._transfers.read([(packed.id, export(words))], "master")
        return packed.owner.codec.unpack(words)

    def digest(self, tensor: JobTensor, values: Values) -> object:
        """It tells whether the values have been changed in place."""
        return [fingerprint(array) for _, array in self._arrays(tensor, values)], values.get("step")

    def check(self, tensor: JobTensor, values: Mapping[Any, Any]) -> None:
        """Raises unless the job can hold these values, and has it gain any slot that they need."""
        if (packed := self._schema.state_of(tensor)) is not None:
            packed.owner.codec.pack(dict(values), packed.words, tensor.device)
            return
        rule, _ = self._schema.job_rules[tensor.group]
        slots = RULES[rule].slots
        given = {key for key, value in values.items() if value is not None}
        needed = {slot for slot, needed_by in slots.items() if not needed_by}
        if given - {"step", *slots} or (given and needed - given):
            raise ZerodError(
                f"the optimizer state of {tensor.name} has {_listed(given)}, but that of {rule} "
                f"has {_listed({'step', *slots})}; give the optimizer the class and the options, "
                "such as amsgrad, that made this state, or start afresh with "
                "optimizer.state[parameter] = {}"
            )
        for slot in given - {"step"}:
            if (shape := getattr(values[slot], "shape", None)) != tensor.shape:
                raise ZerodError(
                    f"the {slot} of {tensor.name} must be a tensor of shape {list(tensor.shape)}, "
                    f"not {type(values[slot]).__name__ if shape is None else list(shape)}"
                )
        self._schema.want_slots(given - {"step"})

    def make_write(self, edits: Mapping[JobTensor, Values]) -> Callable[[], list[int]]:
        """Returns a call that runs a write round with these states, which have passed `check`."""
        by_id = {(self._schema.state_of(tensor) or tensor).id: tensor for tensor in edits}
        counts = {i: self._count(t, edits[t]) for i, t in by_id.items() if i == t.id}

        def produce(index: int) -> Slots:
            return self._arrays(by_id[index], edits[by_id[index]])

        return partial(self._transfers.write_state, list(by_id), produce, counts)

    def _arrays(self, tensor: JobTensor, values: Values) -> Slots:
        if (packed := self._schema.state_of(tensor)) is not None:
            words = packed.owner.codec.pack(values, packed.words, torch.device("cpu"))
            return [("master", export(words))]
        arrays, start = [], self._start(tensor, self._count(tensor, values))
        for slot in self._schema.job_rules[tensor.group][1]:
            if (value := values.get(slot)) is None:
                value = torch.full(tensor.shape, start, device="cpu")
            value = value.detach().to("cpu", torch.float32)
            arrays.append((slot, export(value - start if start else value)))
        return arrays

    def _count(self, tensor: JobTensor, values: Values) -> int:
        if "step" in values:
            return int(values["step"])
        has_any = any(value is not None for value in values.values())
        return max(1, self._membership.trainer.update_count(tensor.id)) if has_any else 0

    def _start(self, tensor: JobTensor, count: int) -> float:
        """The daemons add Adagrad's initial value in a tensor's first update."""
        values = {} if count else hyperparameters(self._schema.optimizer)[tensor.group]
        return float(values.get("initial_accumulator_value", 0.0))


def _listed(keys: Iterable[Any]) -> str:
    return ", ".join(sorted(map(str, keys))) or "nothing"
