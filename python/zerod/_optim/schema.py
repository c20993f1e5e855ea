"""What a job must hold for its optimizer: each group's rule, and the state of trainers' optimizers.

An optimizer that the daemons have no rule for runs in the trainers. Its groups have the rule
"assign". The job gets a tensor for each of their parameters' packed state, and one for what the
optimizer shares among them. These tensors follow the model's.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from zerod._model.tensors import JobTensor
from zerod._native import Kind
from zerod._optim.combined import members_of, parameters_of
from zerod._optim.rehearsal import Rehearsal
from zerod._optim.rules import RULES, group_values, rules_of, runs_in_trainers
from zerod._optim.state_codec import WORD, StateCodec
from zerod._optim.twin import Twin

Spec = tuple[str, list[str], Kind, str, list[int], int]


class OwnOptimizer:
    """An optimizer that runs in the trainers."""

    def __init__(self, optimizer: Optimizer, tensors: list[JobTensor], device: torch.device):
        self.twin = Twin(optimizer, device)
        self.codec = StateCodec(self.twin.name)
        self.rehearsal = Rehearsal(self.twin, self.codec, device)
        self.may_split = self.rehearsal.may_split(self.trained_among(tensors))

    def trained_among(self, tensors: Iterable[JobTensor]) -> list[JobTensor]:
        own = set(map(id, parameters_of(self.twin.optimizer)))
        return [t for t in tensors if t.kind is Kind.TRAINABLE and id(t.parameter) in own]


@dataclass(frozen=True)
class StateTensor:
    id: int
    name: str
    words: int
    owner: OwnOptimizer
    tensor: JobTensor | None  # None for the state that the owner shares among its parameters.

    def spec(self) -> Spec:
        return self.name, [], Kind.STATE, str(WORD).removeprefix("torch."), [self.words], 0


class Schema:
    def __init__(self, optimizer: Optimizer, tensors: list[JobTensor], device: torch.device):
        self.optimizer = optimizer
        self.own_optimizers = [
            OwnOptimizer(member, tensors, device)
            for member in members_of(optimizer)
            if runs_in_trainers(member)
        ]
        self._wanted_slots: set[str] = set()
        self.adopt(self.rules(), self.list_states(tensors))

    def rules(self) -> list[tuple[str, list[str]]]:
        """Returns what the job should have now. It never loses a slot."""
        return rules_of(self.optimizer, self._wanted_slots)

    def want_slots(self, slots: Iterable[str]) -> None:
        self._wanted_slots.update(slots)

    def take_slots(self, slots: Iterable[str]) -> None:
        """A job may have gained slots since it began, as SGD's does when its momentum rises."""
        self.want_slots(slots)
        self.adopt(self.rules(), self.states)

    def optional_slots(self) -> set[str]:
        """Returns the slots that the job lacks, and that other hyperparameters would need."""
        return {slot for rule, _ in self.job_rules for slot in RULES[rule].slots} - self._job_slots

    def lacks_slots(self) -> bool:
        return self._may_grow and any(
            slot in self._wanted_slots or values.get(needed_by)
            for rule, values in group_values(self.optimizer)
            for slot, needed_by in RULES[rule].slots.items()
            if slot not in self._job_slots
        )

    def list_states(self, tensors: list[JobTensor]) -> list[StateTensor]:
        states: list[StateTensor] = []
        for number, own in enumerate(self.own_optimizers):
            name, rehearsal = own.twin.name, own.rehearsal
            sizes = [
                (f"{t.name}:{name}", rehearsal.words_for(t), t) for t in own.trained_among(tensors)
            ]
            for each in (*sizes, (f"{number}:{name}", rehearsal.shared_words, None)):
                states.append(
                    StateTensor(len(tensors) + len(states), each[0], each[1], own, each[2])
                )
        return states

    def sources_of(self, states: list[StateTensor], sources: Sequence[int]) -> list[int]:
        """Returns the ids that `states` have in the job, given those of the model's tensors."""
        found = []
        for state in states:
            key = state.owner if state.tensor is None else sources[state.tensor.id]
            old = self._states.get(key)
            found.append(old.id if old is not None and old.words == state.words else -1)
        return found

    def adopt(self, rules: list[tuple[str, list[str]]], states: list[StateTensor]) -> None:
        """Notes what the job has been given."""
        self.job_rules, self.states = rules, states
        self._states = {s.owner if s.tensor is None else s.tensor.id: s for s in states}
        self._job_slots = {slot for _, slots in rules for slot in slots}
        self._may_grow = bool(self.optional_slots())
        self.want_slots(self._job_slots)

    def state_of(self, tensor: JobTensor) -> StateTensor | None:
        """Returns None if the daemons update the tensor."""
        return self._states.get(tensor.id)

    def states_of(self, tensors: Iterable[JobTensor]) -> list[StateTensor]:
        """The trainers must update all these tensors."""
        return [self._states[tensor.id] for tensor in tensors]

    def tensors_of(self, owner: OwnOptimizer) -> list[JobTensor]:
        return [state.tensor for state in self.states if state.owner is owner and state.tensor]

    def shared_state_of(self, owner: OwnOptimizer) -> StateTensor:
        return self._states[owner]

    def describe(self) -> str:
        """Trainers must agree on this."""
        return "".join(
            f", {own.twin.name} {'split among them' if own.may_split else 'whole in one trainer'}"
            for own in self.own_optimizers
        )


def specs_of(tensors: list[JobTensor], states: list[StateTensor]) -> list[Spec]:
    return [tensor.spec() for tensor in tensors] + [state.spec() for state in states]
