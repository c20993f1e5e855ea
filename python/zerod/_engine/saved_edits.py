"""What a trainer adds to a save, so that the checkpoint has the model as that trainer does.

The job stays as it is, so a save needs no other trainer, and an edit may be undone after it.
"""

import torch

from zerod._base.tagged_json import bytes_of
from zerod._model import lazy
from zerod._model.tensors import JobTensor, export
from zerod._native import MAX_CHANGED_BUFFERS_BYTES, Kind, Save
from zerod._optim.schema import Schema, Spec
from zerod._weights.masters import master_dtype
from zerod._weights.weights import Weights, refuse_slices
from zerod.errors import CheckpointError


class SavedEdits:
    """A few edited buffers go through the coordinator. Anything else the trainer writes itself."""

    def __init__(
        self,
        weights: Weights,
        schema: Schema,
        of_job: list[JobTensor],
        edited: list[JobTensor],
        changed: tuple[list[JobTensor], list[int]] | None,
        without_frozen: bool,
    ) -> None:
        """If the model has other tensors than the job, `changed` has those, and their sources."""
        refuse_slices(edited, CheckpointError)
        self.edited = edited
        self._weights = weights
        self._of_job = of_job
        self.tensors, self._sources = changed or (of_job, [tensor.id for tensor in of_job])
        # These three are arguments of `start_save`.
        self.buffers: list[tuple[int, bytes]] = []
        self.specs: list[Spec] = []
        self.origins: list[tuple[int, bool]] = []

        is_small = sum(tensor.value().nbytes for tensor in edited) <= MAX_CHANGED_BUFFERS_BYTES
        if changed is None and is_small and all(t.kind is Kind.BUFFER for t in edited):
            self.buffers = [(tensor.id, bytes_of(tensor.value())) for tensor in edited]
            return
        ids = {tensor.id for tensor in edited}
        for tensor, source in zip(self.tensors, self._sources, strict=True):
            name, aliases, kind, _, shape, _ = tensor.spec()
            # A load gives a tensor that was frozen no optimizer state, as suits a new one.
            saved_as = Kind.FROZEN if kind is Kind.TRAINABLE else kind
            dtype = str(master_dtype(tensor)).removeprefix("torch.")
            self.specs.append((name, aliases, saved_as, dtype, shape, 0))
            is_left_out = without_frozen and source >= 0 and of_job[source].kind is Kind.FROZEN
            is_own = source < 0 or source in ids or (is_left_out and kind is Kind.TRAINABLE)
            self.origins.append((source, is_own))
        states = schema.list_states(self.tensors)
        for state, source in zip(states, schema.sources_of(states, self._sources), strict=True):
            if source >= 0:
                self.specs.append(state.spec())
                self.origins.append((source, False))

    def write_into(self, save: Save, directory: str) -> None:
        """Writes the values that the save wants from this trainer, one tensor at a time."""
        for index in save.wanted_edits():
            values = export(self._master_of(self.tensors[index], self._sources[index]))
            try:
                save.put_edit(values)
            except CheckpointError as error:
                raise CheckpointError(
                    f"cannot save to {directory}, where this trainer must write what it has "
                    f"edited since the last step: {error}"
                ) from None

    def _master_of(self, tensor: JobTensor, source: int) -> torch.Tensor:
        if source >= 0 and (tensor.slice or self._of_job[source].kind is Kind.TRAINABLE):
            return self._weights.read(self._of_job[source])
        dtype = master_dtype(tensor) if source < 0 else tensor.dtype
        return lazy.read(tensor.value_as_found()).detach().to("cpu", dtype)
