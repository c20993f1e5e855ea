"""Keeps a team's collectives in one order, whatever each rank's model does.

In a round, all ranks exchange a short message: which weights they want, which gradients they have,
and where they are. All then gather and reduce what anyone named. A rank that has got to the end
of a pass, or to the step, goes on serving until the others are there too. So ranks may run
different modules and different numbers of micro-batches.

Below stage 3, one round at a backward's first gradient agrees on all the buckets that it is
expected to fill. Each rank reduces those before it joins another round.
"""

import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch

from zerod._base.allocation import Allocator
from zerod._base.grouping import cut
from zerod._client.connection import Connection
from zerod._client.push_bucket import Bucket, Contribution
from zerod._config import Config
from zerod._launch.ranks import TeamInfo
from zerod._model.tensors import JobTensor
from zerod._native import Kind, Shard, Transport
from zerod._parallel.layout import Call, Layout
from zerod._parallel.team.buckets import BucketOrder
from zerod._parallel.team.collectives import Collectives
from zerod._parallel.team.gather import Gather, Gathered, Values
from zerod._parallel.team.ownership import assign_owners
from zerod._parallel.team.refresh import Refresh
from zerod._parallel.team.rounds import Round, SyncPoint, named_by_any
from zerod._parallel.team.scatter import Scatter
from zerod.errors import ConfigError, Unavailable, ZerodError


@dataclass(frozen=True)
class Arrival:
    """One unit's weights while the team gathers them."""

    buckets: list[Gathered]
    finish: Callable[[list[Gathered]], None]
    leave: Callable[[list[Gathered]], None]

    def wait(self) -> None:
        self.finish(self.buckets)

    def drop(self) -> None:
        self.leave(self.buckets)


class Team(Layout):
    """The layout of ranks that each push and fetch only the chunks of their own partition.

    Once a collective has failed or was interrupted, the team is broken and cannot train.
    """

    is_alone = False
    is_partitioned = True

    def __init__(self, team_info: TeamInfo, config: Config, connection: Connection) -> None:
        self.description = f" (a team of {len(team_info.launch_ranks)})"
        self._config = config
        self._membership = connection.membership
        self._transfers = transfers = connection.transfers
        self._team_loss = connection.team_loss
        self._device = connection.device
        self._group = Collectives(
            team_info,
            connection.trainer,
            self._device,
            transfers.accelerator,
            config.step_timeout_s,
        )
        transfers.follow_collectives = self._group.follow_all
        self._keeps_partition = config.stage3 is None or not config.stage3.offloads
        self._failure: str | None = None
        self._passes = 0
        self._has_gradients = False  # In this pass.
        self._unwanted: list[Gathered] = []

    def partition(self, tensors: list[JobTensor]) -> None:
        self._membership.resume()
        trainer = self._membership.trainer
        shards = trainer.admission.shards
        # A place is a daemon's main memory, or one of its GPUs.
        places = [(i, gpu) for i, shard in enumerate(shards) for gpu in range(len(shard.gpus) + 1)]
        number = {place: index for index, place in enumerate(places)}
        nearness = bytes(self._nearness(shards[i], gpu) for i, gpu in places)
        places_of = [trainer.chunks(tensor.id) for tensor in tensors]
        chunks = [[(c.elements, number[c.shard, c.gpu]) for c in own] for own in places_of]
        with self._guarded():
            pieces = assign_owners(chunks, self._group.exchange(nearness))
            self._group.confirm()  # So that nothing is left for the watcher to poll.
        own = (
            chunk.shard
            for tensor in tensors
            for piece in pieces[tensor.id]
            if piece.owner == self._group.rank
            for chunk in places_of[tensor.id][piece.target[1] : sum(piece.target[1:])]
        )
        self._transfers.note_partition(set(own))
        self._elements = [tensor.shape.numel() for tensor in tensors]
        self._size_of = self._elements.__getitem__
        trained = [tensor.id for tensor in tensors if tensor.kind is Kind.TRAINABLE]
        self._teamwork = self._config.teamwork.sized_for(sum(self._elements[i] for i in trained))
        self._order = BucketOrder(trained, self._elements, self._teamwork.reduce_bucket)
        dtype = self._teamwork.reduce_dtype
        # One bucket is filled while another is on its way.
        memory = Allocator(2 * self._teamwork.reduce_bucket * dtype.itemsize), self._device
        self._scatter = Scatter(self._group, pieces, self._transfers, dtype, *memory)
        self._gather = Gather(
            self._group, tensors, pieces, self._membership, self._transfers, *memory
        )

    @property
    def is_whole(self) -> bool:
        return self._failure is None

    @property
    def is_in_pass(self) -> bool:
        return self._passes > 0

    def begin_pass(self) -> None:
        self._check_whole()
        self._passes += 1
        self._has_gradients = False

    def end_pass(self, failed: bool = False) -> None:
        """Afterwards no gradient is left in memory that autograd could reuse."""
        self._passes -= 1
        if self._passes > 0:
            return
        if failed:
            return self._scatter.drop_waiting()
        with self._guarded():
            while min(self._agree(SyncPoint.end_of_pass)[0]) < SyncPoint.end_of_pass:
                pass
            self._scatter.finish()

    @contextmanager
    def backward_pass(self, is_last: bool) -> Iterator[None]:
        self.begin_pass()
        self._scatter.holds_back = self._keeps_partition and not is_last
        try:
            yield
        except BaseException:
            self.end_pass(failed=True)
            raise
        self.end_pass()

    def barrier(self, call: Call) -> None:
        """Returns when all ranks have come to this call, and no collective is under way."""
        with self._guarded():
            points = [SyncPoint.at_work]
            while min(points) <= SyncPoint.end_of_pass:
                points = self._agree(SyncPoint[call])[0]
            self._scatter.finish()
            self._finish_unwanted()
            if set(points) == {SyncPoint.step}:
                self._scatter.push_sums()
        for rank, point in enumerate(points):
            if point != points[0]:
                first, other = (each.name.replace("_of_", " of ") for each in (points[0], point))
                raise ConfigError(
                    f"all of a team must make the same call, but {self._group.name(0)} is at "
                    f"{first} and {self._group.name(rank)} at {other}"
                )

    def send_gradient(
        self, tensor: JobTensor, values: torch.Tensor, contribution: Contribution, direct: Bucket
    ) -> None:
        _, weight, scale, _ = contribution
        with self._guarded():
            self._scatter.add(tensor.id, values, weight / scale)
            # At stage 3 the rounds for weights come in between, so no order can be kept.
            if self.is_in_pass and self._config.stage3 is None:
                if not self._has_gradients:
                    self._has_gradients = True
                    self._agree(SyncPoint.first_gradient)
                self._order.note_arrival(tensor.id)
            scatter, order = self._scatter, self._order
            while bucket := order.take_due(scatter.waiting, scatter.waiting_elements):
                scatter.start(bucket, is_agreed=False)
            is_full = scatter.waiting_elements >= self._teamwork.reduce_bucket
            if is_full and scatter.waiting and not order.is_owed:
                self._agree(SyncPoint.at_work, names_ready=True)

    def drop_gradients(self) -> None:
        self._scatter.reset()

    def gather(self, units: list[dict[int, torch.Tensor]]) -> list[Arrival]:
        """Starts to fill each unit's tensors, which are by id. Call it only within a pass."""
        wanted = {tensor: values for unit in units for tensor, values in unit.items()}
        with self._guarded():
            buckets = self._agree(SyncPoint.at_work, wanted)[1]
        needed = ([bucket for bucket in buckets if bucket.copies.keys() & unit] for unit in units)
        return [Arrival(own, self._finish, self._unwanted.extend) for own in needed]

    def start_refresh(self, targets: Values, is_late: bool) -> Refresh:
        """Starts to gather `targets`, which all ranks name alike, outside any pass."""
        buckets = cut(targets, self._size_of, self._teamwork.gather_bucket)
        values: list[Values] = [{i: targets[i] for i in bucket} for bucket in buckets]
        return Refresh(
            values,
            is_late,
            self._gather,
            self._group,
            self._membership,
            self._transfers,
            self._guarded,
        )

    def renew_partition(self, tensors: list[JobTensor]) -> None:
        if self._keeps_partition and self.is_whole:
            self._gather.renew_partition(tensors)

    def any(self, is_true: bool) -> bool:
        """All ranks call it, outside any pass."""
        with self._guarded():
            return self._group.any(is_true)

    def named_by_any(self, tensors: Iterable[int]) -> list[int]:
        """All ranks call it, outside any pass."""
        with self._guarded():
            return named_by_any(self._group, len(self._elements), tensors)

    def confirm(self) -> None:
        """Returns once what the collectives have left on the GPU can be relied on."""
        with self._guarded():
            self._group.confirm()

    def close(self) -> None:
        if self.is_whole:
            with suppress(ZerodError):  # The others may need what is still queued here.
                self.confirm()
        self._failure = self._failure or "the engine was closed"
        self._group.close(self._failure)

    def _agree(
        self, point: SyncPoint, wanted: Values | None = None, names_ready: bool = False
    ) -> tuple[list[SyncPoint], list[Gathered]]:
        """Runs a round. Returns where each rank is, and the buckets with what was `wanted`."""
        wanted, order, scatter = wanted or {}, self._order, self._scatter
        while order.is_owed:
            scatter.start(order.take(), is_agreed=False)
        has_ended = point >= SyncPoint.end_of_pass
        named = wanted, scatter.waiting if names_ready or has_ended else (), scatter.sent
        has_deviated = has_ended and order.has_deviated
        agreed = Round.exchange(self._group, len(self._elements), point, has_deviated, *named)

        self._finish_unwanted()
        buckets: list[Gathered] = []
        for tensors in cut(agreed.wanted, self._size_of, self._teamwork.gather_bucket):
            bucket = self._gather.start(tensors, wanted)
            (buckets if bucket.copies else self._unwanted).append(bucket)
        if order.is_open:
            scatter.resolve(set(agreed.sent))
        for tensors in cut(reversed(agreed.ready), self._size_of, self._teamwork.reduce_bucket):
            scatter.start(tensors, is_agreed=True)
        if SyncPoint.first_gradient in agreed.points:
            order.open()
        elif order.is_open and min(agreed.points) >= SyncPoint.end_of_pass:
            order.learn(self._group.exchange(order.report()) if agreed.has_deviated else [])
        return agreed.points, buckets

    def _nearness(self, shard: Shard, gpu: int) -> int:
        accelerator = self._transfers.accelerator
        if gpu and accelerator is not None and shard.gpus[gpu - 1] == accelerator.uuid:
            return 3
        return 2 if shard.transport is Transport.shm else int(shard.host == socket.gethostname())

    def _finish(self, buckets: Iterable[Gathered]) -> None:
        with self._guarded():
            for bucket in buckets:
                bucket.finish(self._group, self._transfers.adopt)

    def _finish_unwanted(self) -> None:
        unwanted = self._unwanted.copy()
        self._unwanted.clear()  # In place, since each `Arrival` may add to it.
        self._finish(unwanted)

    def _check_whole(self) -> None:
        if self._failure is not None:
            self._team_loss.raise_loss()
            raise Unavailable(f"the team cannot train any more: {self._failure}")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        self._check_whole()
        with self._team_loss.naming():
            try:
                with torch.no_grad(), torch._C._DisableFuncTorch():
                    yield
            except BaseException as error:
                if self._failure is None:
                    self._failure = str(error) or f"it was interrupted by {type(error).__name__}"
                    if self._membership.usable:
                        self._transfers.abandon("its team broke up")
                    self.close()
                raise
