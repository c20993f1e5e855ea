"""Which parts of the model a rank holds, and with which other ranks it communicates."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch

from zerod._client.push_bucket import Bucket, Contribution
from zerod._model.tensors import JobTensor

# The calls that all trainers make together.
Call = Literal[
    "step", "load_checkpoint", "load_state_dict", "GatheredParameters", "change_of_parameters"
]
# Returns a copy of the whole tensor, or None if the job can no longer be asked.
FetchWhole = Callable[[JobTensor], torch.Tensor | None]


class Layout:
    """The layout of a lone trainer, which holds every tensor whole and talks only to the daemons.

    Each kind of parallelism is a subclass that overrides what differs: `Team` and `TensorParallel`.
    A rank's *peers* are the ranks of its layout. They are admitted to the job, lost and readmitted
    together. Unless a method says otherwise, all peers must call it, in the same order.
    """

    is_alone = True
    # Whether gradients and weights travel by way of the peers that own their chunks.
    is_partitioned = False
    # Whether this rank reports the step's weight. Only one does of peers that share a batch.
    reports_weight = True
    description = ""  # It follows the number of trainers in the log.

    # The boxes that this rank holds.

    def assign_boxes(self, tensors: list[JobTensor]) -> None:
        """Notes in each tensor which box this rank holds, and whether it pushes the gradient."""

    def keep_boxes(self, tensors: list[JobTensor], fetch: FetchWhole) -> None:
        """Shrinks the parameters to their boxes. The job must have their values by now."""

    def gather_boxes(
        self, among: list[JobTensor], wanted: list[JobTensor]
    ) -> dict[int, torch.Tensor]:
        """Returns by id the whole tensors that any peer has `wanted`. All pass one `among`."""
        return {}

    def whole_of(self, value: torch.Tensor) -> torch.Tensor:
        """Returns the whole tensor of which `value` may be a box. One rank may call it alone."""
        return value

    # The chunks that this rank pushes and fetches for its peers.

    def partition(self, tensors: list[JobTensor]) -> None:
        """Gives every chunk an owner, after admission and any change of tensors or placement."""

    def renew_partition(self, tensors: list[JobTensor]) -> None:
        """Fetches this rank's chunks of released tensors, to serve its peers from them."""

    # A step.

    @property
    def is_in_pass(self) -> bool:
        """Whether this rank is in a forward or backward pass in which its peers answer it."""
        return False

    def begin_pass(self) -> None:
        """Begins a forward pass in which weights are gathered."""

    def end_pass(self, failed: bool = False) -> None:
        """Serves the peers until they have ended the pass too, unless it has `failed`."""

    @contextmanager
    def backward_pass(self, is_last: bool) -> Iterator[None]:
        """Surrounds a micro-batch's calls of `send_gradient`."""
        yield

    def send_gradient(
        self, tensor: JobTensor, values: torch.Tensor, contribution: Contribution, direct: Bucket
    ) -> None:
        """Sends a gradient towards the daemons. `direct` takes what needs no peer's help."""
        direct.add(tensor.target, values, contribution)

    def drop_gradients(self) -> None:
        """Forgets the open step's gradients that have not been pushed."""

    def note_loss(self, loss: torch.Tensor) -> None:
        """Records a micro-batch's loss for `confirm`."""

    def confirm(self) -> None:
        """Raises unless what the peers have computed for the open step can be relied on."""

    # The peers.

    @property
    def is_whole(self) -> bool:
        """Whether the peers can still communicate."""
        return True

    def any(self, is_true: bool) -> bool:
        """Returns whether `is_true` holds on any peer."""
        return is_true

    def barrier(self, call: Call) -> None:
        """Returns once no peer needs this rank any more before they all make the `call`."""

    def seat_of(self, index: int, count: int) -> tuple[int, int]:
        """Turns an index among `count` trainers into one among those that read different data."""
        return index, count

    def sync_random_state(self) -> None:
        """Gives peers that compute on one batch the same random numbers."""

    def close(self) -> None:
        """Ends the collectives. Peers that wait for this rank get an error."""
