"""Keeps a team's collectives in one order, whatever each rank's model does.

Before each batch of them, all ranks exchange a short message: which weights they want, which
gradients they have, and where they stand. All then gather and reduce what anyone named. A rank that
has got to the end of a pass, or to the step, goes on serving until the others are there too. So
ranks may run different modules and different numbers of micro-batches, and a tensor for which
nobody has a gradient is never sent.
"""

import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import torch

from zerod._config import Config
from zerod._connection import Connection
from zerod._launch import TeamRoster
from zerod._memory import allocate
from zerod._native import Shard, Transport
from zerod._team.gather import Broadcast, Gather
from zerod._team.group import Group
from zerod._team.ownership import deal
from zerod._team.scatter import Scatter
from zerod._tensors import JobTensor
from zerod.errors import ConfigError, Unavailable, ZerodError


class _Stand(IntEnum):
    at_work = 0
    end_of_pass = 1
    # The calls that all make together.
    step = 2
    load_checkpoint = 3
    load_state_dict = 4
    GatheredParameters = 5
    change_of_parameters = 6


Call = Literal[
    "step", "load_checkpoint", "load_state_dict", "GatheredParameters", "change_of_parameters"
]


@dataclass(frozen=True)
class Arrival:
    team: "Team"
    broadcasts: list[Broadcast]

    def wait(self) -> None:
        self.team._finish(self.broadcasts)

    def drop(self) -> None:
        self.team._unwanted += self.broadcasts


class Team:
    """Once a collective has failed or was interrupted, the team is broken and cannot train."""

    def __init__(self, roster: TeamRoster, config: Config, connection: Connection) -> None:
        self.size = len(roster.launch_ranks)
        self._config = config
        self._connection = connection
        self._device = connection.device
        self._group = Group(roster, connection, config.step_timeout_s)
        connection.transfers.follow_collectives = self._group.follow_all
        self._keeps_shares = config.stage3 is None or not config.stage3.offloads
        self._failure: str | None = None
        self._passes = 0
        self._unwanted: list[Broadcast] = []

    def bind(self, tensors: list[JobTensor]) -> None:
        """All call it once they are admitted, and after each change of tensors or placement."""
        trainer = self._connection.trainer
        shards = trainer.admission.shards
        # A place is a daemon's main memory, or one of its GPUs.
        places = [(i, gpu) for i, shard in enumerate(shards) for gpu in range(len(shard.gpus) + 1)]
        number = {place: index for index, place in enumerate(places)}
        nearness = bytes(self._nearness(shards[i], gpu) for i, gpu in places)
        places_of = [trainer.chunks(tensor.id) for tensor in tensors]
        chunks = [[(c.elements, number[c.shard, c.gpu]) for c in own] for own in places_of]
        with self._guarded():
            pieces = deal(chunks, self._group.exchange(nearness))
        own = (
            chunk.shard
            for tensor in tensors
            for piece in pieces[tensor.id]
            if piece.owner == self._group.rank
            for chunk in places_of[tensor.id][piece.target[1] : sum(piece.target[1:])]
        )
        self._connection.transfers.note_share(set(own))
        dtype = self._config.teamwork.reduce_dtype
        self._tensors = tensors
        self._scatter = Scatter(self._group, pieces, self._connection, dtype, self._device)
        self._gather = Gather(self._group, pieces, self._connection, self._device)

    @property
    def is_whole(self) -> bool:
        return self._failure is None

    @property
    def is_together(self) -> bool:
        """Whether this rank is in a pass, so that the others will answer."""
        return self._passes > 0

    def begin_pass(self, is_last_backward: bool | None = None) -> None:
        self._check_whole()
        if is_last_backward is not None:
            self._scatter.holds_back = self._keeps_shares and not is_last_backward
        self._passes += 1

    def end_pass(self, failed: bool = False) -> None:
        self._passes -= 1
        if self._passes > 0:
            return
        if failed:
            return self._scatter.drop_bucket()
        with self._guarded():
            while _Stand.at_work in self._agree(_Stand.end_of_pass)[0]:
                pass
            self._scatter.finish()

    def meet(self, call: Call) -> None:
        """Returns when all ranks have come to this call, and no collective is under way."""
        with self._guarded():
            stands = [_Stand.at_work]
            while min(stands) <= _Stand.end_of_pass:
                stands = self._agree(_Stand[call])[0]
            self._scatter.finish()
            self._finish_unwanted()
            if set(stands) == {_Stand.step}:
                self._scatter.push_sums()
        for rank, stand in enumerate(stands):
            if stand != stands[0]:
                first, other = (each.name.replace("_of_", " of ") for each in (stands[0], stand))
                raise ConfigError(
                    f"all of a team must make the same call, but {self._group.name(0)} is at "
                    f"{first} and {self._group.name(rank)} at {other}"
                )

    def add_gradient(self, tensor: int, gradient: torch.Tensor, factor: float) -> None:
        with self._guarded():
            self._scatter.add(tensor, gradient, factor)
            if self._scatter.bucket_elements >= self._config.teamwork.reduce_bucket:
                self._agree(_Stand.at_work, sends_bucket=True)

    def drop_gradients(self) -> None:
        self._scatter.reset()

    def gather(self, units: list[dict[int, torch.Tensor]]) -> list[Arrival]:
        """Starts to fill these, which are by tensor id. Only within a pass."""
        wanted = {tensor: values for unit in units for tensor, values in unit.items()}
        with self._guarded():
            broadcasts = self._agree(_Stand.at_work, wanted)[1]
        return [Arrival(self, [b for b in broadcasts if b.tensors & unit.keys()]) for unit in units]

    def gather_now(self, targets: dict[int, torch.Tensor]) -> None:
        """All ranks name the same. Each bucket travels while the next is being fetched."""
        with self._guarded():
            travelling: list[Broadcast] = []
            for bucket in _buckets(targets, self._config.teamwork.gather_bucket):
                started = self._gather.start(bucket, are_new=False)
                self._finish(travelling)
                travelling = started
            self._finish(travelling)

    def renew_share(self, tensors: list[JobTensor]) -> None:
        if self._keeps_shares and self.is_whole:
            self._gather.renew_share(tensors)

    def any(self, is_true: bool) -> bool:
        """All ranks call it, outside any pass."""
        with self._guarded():
            return b"1" in self._group.exchange(b"1" if is_true else b"0")

    def confirm(self, for_all: bool = False) -> None:
        """Returns once what the collectives have left on the GPU can be relied on."""
        with self._guarded():
            self._group.confirm(for_all)

    def close(self) -> None:
        if self.is_whole:
            with suppress(ZerodError):  # The others may need what is still queued here.
                self.confirm()
        self._failure = self._failure or "the engine was closed"
        self._group.close(self._failure)

    def _agree(
        self,
        stand: _Stand,
        wanted: dict[int, torch.Tensor] | None = None,
        sends_bucket: bool = False,
    ) -> tuple[list[_Stand], list[Broadcast]]:
        """Returns where each rank stands, and the broadcasts that bring what this one wanted."""
        wanted, count = wanted or {}, len(self._tensors)
        offered = self._scatter.bucket if sends_bucket or stand != _Stand.at_work else []
        bits = sum(1 << tensor for tensor in wanted) | sum(
            1 << count + tensor for tensor in offered
        )
        messages = self._group.exchange(bytes([stand]) + bits.to_bytes(count // 4 + 1, "little"))
        for message in messages:
            bits |= int.from_bytes(message[1:], "little")
        named = _set_bits(bits)

        self._finish_unwanted()
        targets = {
            index: wanted[index] if index in wanted else self._empty(index)
            for index in named
            if index < count
        }
        broadcasts = self._gather.start(targets)
        self._unwanted += [each for each in broadcasts if not each.tensors & wanted.keys()]
        if gradients := [index - count for index in reversed(named) if index >= count]:
            self._scatter.start(gradients)
        return [_Stand(message[0]) for message in messages], broadcasts

    def _nearness(self, shard: Shard, gpu: int) -> int:
        accelerator = self._connection.accelerator
        if gpu and accelerator is not None and shard.gpus[gpu - 1] == accelerator.uuid:
            return 3
        return 2 if shard.transport is Transport.shm else int(shard.host == socket.gethostname())

    def _empty(self, index: int) -> torch.Tensor:
        tensor = self._tensors[index]
        return allocate(tensor.shape, tensor.dtype, self._device)

    def _finish(self, broadcasts: Iterable[Broadcast]) -> None:
        with self._guarded():
            for broadcast in broadcasts:
                broadcast.finish(self._group, self._connection.adopt)

    def _finish_unwanted(self) -> None:
        unwanted, self._unwanted = self._unwanted, []
        self._finish(unwanted)

    def _check_whole(self) -> None:
        if self._failure is not None:
            raise Unavailable(f"the team cannot train any more: {self._failure}")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        self._check_whole()
        try:
            with torch.no_grad():
                yield
        except BaseException as error:
            if self._failure is None:
                self._failure = str(error) or f"it was interrupted by {type(error).__name__}"
                if self._connection.usable:
                    self._connection.trainer.abandon("its team broke up")
                self.close()
            raise


def _set_bits(bits: int) -> list[int]:
    indexes = []
    while bits:
        indexes.append((bits & -bits).bit_length() - 1)
        bits &= bits - 1
    return indexes


def _buckets(targets: dict[int, torch.Tensor], limit: int) -> Iterator[dict[int, torch.Tensor]]:
    bucket, elements = {}, 0
    for tensor, values in targets.items():
        bucket[tensor] = values
        if (elements := elements + values.numel()) >= limit:
            yield bucket
            bucket, elements = {}, 0
    yield bucket
