"""Runs the optimizers that the daemons have no rule for.

Once the gradient is known, their tensors are dealt to the trainers. Each fetches masters, gradients
and state, steps a twin of the optimizer, and pushes the results in place of the sums. The job takes
them only if the step is applied, so a trainer that dies meanwhile changes nothing.
"""

import heapq
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from zerod._base.grouping import cut
from zerod._base.logs import log
from zerod._client.connection import Connection
from zerod._gradients.step_gradient import Norms, Use
from zerod._model.tensors import JobTensor, export
from zerod._optim.combined import members_of
from zerod._optim.schema import OwnOptimizer
from zerod._optim.state_codec import WORD
from zerod._optim.twin import Shared, StepCall, Work, adopt, assigned, present_values
from zerod._updates.stored_state import StoredState
from zerod._weights.edits import fingerprint_of_values
from zerod.errors import ConfigError, ZerodError

# A trainer holds the values of about this many elements at a time, unless it cannot split.
_BATCH_ELEMENTS = 1 << 24


class OwnUpdates:
    def __init__(self, connection: Connection, stored: StoredState) -> None:
        self._schema = connection.schema
        self._transfers = connection.transfers
        self._device = connection.device
        self._stored = stored
        self._changes: dict[OwnOptimizer, Shared] = {}  # What the open step has made of it.
        # What the job's shared state has had, besides values of groups.
        self._kept: dict[OwnOptimizer, Shared] = {}
        self._digests: dict[OwnOptimizer, int] = {}  # Of that, as the optimizer last had it.
        # The optimizers whose shared state the job has newer, and whether for their groups too.
        self._stale = dict.fromkeys(self._schema.own_optimizers, False)

    def has_any(self, call: StepCall) -> bool:
        return bool(self._stepped_by(call))

    def run(self, call: StepCall, norms: Norms, use: Use) -> None:
        """Updates this trainer's share of the tensors of the optimizers that the call steps."""
        self._changes = {}
        self.take_shared()
        unused = {*use.ignored, *use.kept}
        seat, seats = norms.seat
        loads = [(0, each) for each in range(seats)]
        for own in self._stepped_by(call):
            tensors = self._schema.tensors_of(own)
            due = [t for t in tensors if t.id in norms.of_tensor and t.id not in unused]
            factors = {t: use.factors.get(t.id, 1.0) / norms.weight for t in due}
            # A class may also change the parameters that have no gradient, as Lookahead does.
            dealt = due if own.rehearsal.is_known_to_split else tensors
            ignored = {t for t in dealt if t.id in use.ignored}
            use.ignored = sorted({*use.ignored} - {tensor.id for tensor in ignored})
            is_small = seats == 1 and sum(map(_elements, tensors)) <= _BATCH_ELEMENTS
            if not is_small and self._may_split(own, due, call):
                batches = cut(_share(dealt, loads, seat), _elements, _BATCH_ELEMENTS)
            else:
                batches = [tensors] if seat == 0 else []
            if seat == 0 and not batches:
                batches = [[]]
            changes = [self._update(own, batch, factors, ignored, call) for batch in batches]
            if seat == 0 and changes[0]:
                self._push_shared(own, changes[0])
        self._transfers.flush()

    @contextmanager
    def as_if_applied(self) -> Iterator[None]:
        """Gives the optimizers' groups what `run` has made of them, for the step's client state."""
        changes, self._changes = self._changes, {}
        with ExitStack() as stack:
            for own, shared in changes.items():
                stack.enter_context(assigned(own.twin.optimizer, shared))
            yield

    def expect(self, changed: Container[int] | None) -> None:
        """Notes what a step has `changed`. After a load or a rejoin it is None."""
        for own in self._schema.own_optimizers:
            if changed is None or self._schema.shared_state_of(own).id in changed:
                self._stale[own] = changed is not None

    def take_state_of_groups(self, stored: list[dict[str, Any]]) -> None:
        """Takes what a class itself keeps in its groups, and leaves the script's settings."""
        groups = self._schema.optimizer.param_groups
        by_id = {id(group): values for group, values in zip(groups, stored, strict=False)}
        for own in self._schema.own_optimizers:
            for group in own.twin.optimizer.param_groups:
                values = by_id.get(id(group), {})
                group.update(
                    {key: values[key] for key in own.rehearsal.keys_in_groups & values.keys()}
                )

    def take_shared(self) -> None:
        """Gives the optimizers what the job has newer of their shared state."""
        for own, with_groups in list(self._stale.items()):
            shared = self._stored.read_packed(self._schema.shared_state_of(own), self._device)
            optimizer = own.twin.optimizer
            kept = {key: each for key, each in shared.items() if isinstance(key[0], str)}
            for place, key in self._kept.get(own, {}).keys() - kept.keys():
                if place == "state":
                    optimizer.state.pop(key, None)
            self._kept[own] = kept
            adopt(optimizer, shared if with_groups else kept)
            self._digests[own] = self._digest(own)
            del self._stale[own]

    def edited(self) -> list[OwnOptimizer]:
        """Returns the optimizers whose shared state the script has changed since the last step."""
        return [own for own, digest in self._digests.items() if digest != self._digest(own)]

    def make_write(self) -> Callable[[], list[int]]:
        """Returns a call that runs a write round with those edits."""
        edited = self.edited()
        words = {self._schema.shared_state_of(own).id: self._pack(own, {}) for own in edited}
        self._digests |= {own: self._digest(own) for own in edited}
        return partial(self._transfers.write, list(words), lambda i: ("master", export(words[i])))

    def announce(self) -> None:
        for own in self._schema.own_optimizers:
            how = "the trainers" if own.may_split else "one trainer, since its tensors are coupled"
            log.info("the daemons have no rule for %s, so it runs in %s", own.twin.name, how)

    def _stepped_by(self, call: StepCall) -> list[OwnOptimizer]:
        stepped = members_of(call.optimizer)
        return [own for own in self._schema.own_optimizers if own.twin.optimizer in stepped]

    def _may_split(self, own: OwnOptimizer, due: list[JobTensor], call: StepCall) -> bool:
        """All trainers try the same values, which no push changes, and so get the same answer."""
        if not own.may_split or own.rehearsal.is_known_to_split:
            return own.may_split
        if len(sample := own.rehearsal.sample_of(due)) < 2:
            return False
        return own.rehearsal.splits_now(sample, partial(self._fetch, own, sample, {}), call)

    def _fetch(
        self, own: OwnOptimizer, batch: list[JobTensor], factors: dict[JobTensor, float]
    ) -> list[Work]:
        """The tensors that have `factors` get their gradients too."""
        packed = self._schema.states_of(batch)
        masters = {tensor: self._empty(tensor) for tensor in batch}
        gradients = {tensor: self._empty(tensor) for tensor in batch if tensor in factors}
        words = {s.id: torch.empty(s.words, dtype=WORD, device=self._device) for s in packed}
        arrays = {tensor.id: values for tensor, values in masters.items()} | words
        self._transfers.read([(index, export(each)) for index, each in arrays.items()], "master")
        self._transfers.read([(t.id, export(each)) for t, each in gradients.items()], "gradient")
        for tensor, gradient in gradients.items():
            gradient.mul_(factors[tensor])
        return [
            Work(t.value_as_found(), masters[t], gradients.get(t), own.codec.unpack(its))
            for t, its in zip(batch, words.values(), strict=True)
        ]

    def _update(
        self,
        own: OwnOptimizer,
        batch: list[JobTensor],
        factors: dict[JobTensor, float],
        ignored: Container[JobTensor],
        call: StepCall,
    ) -> Shared:
        """The `ignored` tensors have sums that the script has dropped, which results replace."""
        works = self._fetch(own, batch, factors)
        before = {id(w): fingerprint_of_values(w.master) for w in works if w.gradient is None}
        shared = own.twin.call("step", works, step=call)
        for stray in own.twin.stray_states:
            # State in the parameter's shape was made ahead of a gradient, and a zero is no count.
            has_shape = any(isinstance(x, torch.Tensor) and x.dim() for x in stray.values())
            if not has_shape and any(stray.values()):
                raise ConfigError(
                    f"{own.twin.name} keeps {', '.join(map(str, stray))} in the state of a "
                    "parameter that it does not update; leave frozen ones out of the optimizer"
                )
        results, states = [], []
        for tensor, state, work in zip(batch, self._schema.states_of(batch), works, strict=True):
            if (work.master.shape, work.master.dtype) != (tensor.shape, torch.float32):
                raise ZerodError(f"{own.twin.name} has changed the shape or dtype of {tensor.name}")
            is_due = tensor in factors or tensor in ignored
            if is_due or before[id(work)] != fingerprint_of_values(work.master):
                results.append((tensor.id, export(work.master)))
            states.append((state.id, export(own.codec.pack(work.state, state.words, self._device))))
        self._transfers.push(results, replaces=True)
        self._transfers.push(states)
        return shared

    def _push_shared(self, own: OwnOptimizer, changes: Shared) -> None:
        self._changes[own] = changes
        words = self._pack(own, changes)
        self._transfers.push([(self._schema.shared_state_of(own).id, export(words))])

    def _pack(self, own: OwnOptimizer, changes: Shared) -> torch.Tensor:
        """Keys of `optimizer.state` count even if no step has made them, as after a load."""
        optimizer = own.twin.optimizer
        keys = [
            *self._kept[own],
            *(("state", key) for key in getattr(optimizer.state, "shared", ())),
        ]
        words = self._schema.shared_state_of(own).words
        return own.codec.pack(present_values(optimizer, keys) | changes, words, self._device)

    def _digest(self, own: OwnOptimizer) -> int:
        return fingerprint_of_values(self._pack(own, {}))

    def _empty(self, tensor: JobTensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=torch.float32, device=self._device)


def _share(tensors: list[JobTensor], loads: list[tuple[int, int]], seat: int) -> list[JobTensor]:
    """Deals the largest first, each to the seat with the least. `loads` is a heap of the seats."""
    own = []
    for tensor in sorted(tensors, key=_elements, reverse=True):
        load, taker = loads[0]
        heapq.heapreplace(loads, (load + _elements(tensor), taker))
        if taker == seat:
            own.append(tensor)
    return own


def _elements(tensor: JobTensor) -> int:
    return tensor.shape.numel()
