"""Checks, once a step, that the ranks of a group have computed one function."""

import torch

from zerod._parallel.tensor_parallel.mesh import Mesh
from zerod.errors import ConfigError

# Kernels that add in a varying order leave far less. Other batches or seeds leave far more.
_LOSS_TOLERANCE = 1e-5
_TOLERANCE = 0.02
_SAMPLE = 64  # Elements.
_MOST_INPUTS = 4096  # The most elements of a tensor that its checksum covers.


class Agreement:
    """Sums up what is noted on the device, and waits for nothing until `check`."""

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self._mesh = mesh
        self._device = device
        self._inputs = self._zeros(1)
        self._loss = self._zeros(1)
        self._hidden = self._zeros(_SAMPLE)
        self._gradients: dict[str, torch.Tensor] = {}

    def note_input(self, tensor: torch.Tensor) -> None:
        """Adds integer inputs to a checksum. Other inputs may differ by rounding."""
        if not tensor.is_floating_point() and not tensor.is_complex():
            values = _spread(tensor, _MOST_INPUTS).to(self._device, torch.float64)
            self._inputs += values @ torch.arange(1, len(values) + 1).to(values)

    def note_hidden(self, tensor: torch.Tensor) -> None:
        """Samples the last split module's input. Its gathered output would hide any difference."""
        _add(self._hidden, tensor)

    def note_loss(self, loss: torch.Tensor) -> None:
        self._loss += loss.detach().to(self._loss).reshape(1).abs()

    def watch(self, name: str, parameter: torch.Tensor) -> None:
        """Samples a parameter's gradient, which must be the same on every rank."""
        sample = self._gradients[name] = self._zeros(_SAMPLE)
        parameter.register_hook(lambda gradient: _add(sample, gradient))

    def check_now(self, fingerprint: int) -> None:
        own = torch.tensor([float(fingerprint % 2**53)], dtype=torch.float64)
        if _differ(self._mesh.exchange(own), 0):
            raise self._disagreement("were given different batches")

    def check(self) -> None:
        """Raises ConfigError if the ranks differ in anything noted since the last check."""
        parts = [self._inputs, self._loss, self._hidden, *self._gradients.values()]
        rows = self._mesh.exchange(torch.cat(parts))
        for part in parts:
            part.zero_()
        inputs, losses, hidden, *gradients = rows.split([len(part) for part in parts], 1)
        if _differ(inputs, 1e-14):
            raise self._disagreement("were given different batches")
        if _differ(losses, _LOSS_TOLERANCE):
            raise self._disagreement(
                f"have different losses, {losses.min():g} and {losses.max():g}"
            )
        if _differ(hidden, _TOLERANCE):
            raise self._disagreement("have different hidden states")
        for name, samples in zip(self._gradients, gradients, strict=True):
            if _differ(samples, _TOLERANCE):
                raise ConfigError(
                    f"{name} has another gradient on each rank of a tensor-parallel group, so it "
                    "sees only that rank's features; the model's tp_plan must name its module as "
                    '"replicated_with_grad_allreduce"'
                )

    def _zeros(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.float64, device=self._device)

    def _disagreement(self, what: str) -> ConfigError:
        ranks = self._mesh.launch_ranks
        return ConfigError(
            f"ranks {ranks[0]} to {ranks[-1]} split one model, but {what}; "
            "deal data and seeds by engine.data_parallel_rank and engine.data_parallel_size"
        )


def _spread(tensor: torch.Tensor, count: int) -> torch.Tensor:
    """Returns at most `count` elements from all over. An odd stride visits many columns."""
    return tensor.detach().flatten()[:: (tensor.numel() // count) | 1][:count]


def _add(sample: torch.Tensor, tensor: torch.Tensor) -> None:
    values = _spread(tensor, len(sample))
    sample[: len(values)] += values


def _differ(rows: torch.Tensor, tolerance: float) -> bool:
    """Returns false if any value is NaN, since that step is skipped anyway."""
    return bool((rows - rows[0]).norm(dim=1).max() > tolerance * rows[0].norm())
