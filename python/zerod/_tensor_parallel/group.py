"""The ranks that split one copy of the model, and what they must agree on."""

import math
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from zerod._launch import MAX_TIMEOUT_S, Launch
from zerod.errors import ConfigError, Unavailable

# Kernels that add in a varying order leave far less. Other batches leave far more.
_LOSS_TOLERANCE = 1e-5
_GRADIENT_TOLERANCE = 0.1  # Of 16-bit values, too.
_SAMPLED_ELEMENTS = 64


class Group:
    """Every rank of the launch makes its own at the same time. All its ranks make each call."""

    def __init__(self, launch: Launch, size: int, device: torch.device, timeout_s: float) -> None:
        if not dist.is_initialized():
            raise ConfigError(
                "tensor parallelism needs torch.distributed: use a launcher, and leave out "
                "dist_init_required=False"
            )
        self.rank = launch.rank % size
        self.size = size
        self._first = launch.rank - self.rank
        self._device = device
        self._losses: list[torch.Tensor] = []
        self._samples: dict[str, torch.Tensor] = {}  # Of this step's watched gradients.
        if device.type != "cpu":
            torch.accelerator.set_device_index(device.index)
        timeout = timedelta(seconds=min(timeout_s, MAX_TIMEOUT_S))
        self._group, _ = dist.new_subgroups(size, timeout=timeout)
        self.mesh = DeviceMesh.from_group(self._group, device.type)

    def seat_of(self, index: int, count: int) -> tuple[int, int]:
        """The group's among the groups, from this rank's among all trainers."""
        return (index - self.rank) // self.size, math.ceil(count / self.size)

    def any(self, is_true: bool) -> bool:
        return bool(self.exchange(torch.tensor([float(is_true)], dtype=torch.float64)).any())

    def exchange(self, own: torch.Tensor) -> torch.Tensor:
        """Every rank's, stacked in main memory."""
        own = own.to(self._device)
        rows = [torch.empty_like(own) for _ in range(self.size)]
        try:
            dist.all_gather(rows, own, self._group)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            raise Unavailable(f"the tensor-parallel group has ended: {reason}") from None
        return torch.stack(rows).cpu()

    def share_random_state(self) -> None:
        """Dropout must do the same on every rank to what they all compute."""
        torch.set_rng_state(self.exchange(torch.get_rng_state())[0].clone())
        if self._device.type != "cpu":
            module = torch.get_device_module(self._device)
            state = self.exchange(module.get_rng_state(self._device))[0].clone()
            module.set_rng_state(state, self._device)

    def compare_inputs(self, fingerprint: int) -> None:
        own = torch.tensor([float(fingerprint % 2**53)], dtype=torch.float64)
        if len(set(self.exchange(own).flatten().tolist())) > 1:
            raise self._disagreement("were given different batches")

    def note_loss(self, loss: torch.Tensor) -> None:
        self._losses.append(loss.detach().to(self._device, torch.float64).reshape(1).abs())

    def watch(self, name: str, parameter: torch.Tensor) -> None:
        """Its gradient is to be the same on every rank."""
        sample = torch.zeros(_SAMPLED_ELEMENTS, dtype=torch.float64, device=self._device)
        self._samples[name] = sample

        def add(gradient: torch.Tensor) -> None:
            first = gradient.detach().flatten()[:_SAMPLED_ELEMENTS]
            sample[: len(first)] += first

        parameter.register_hook(add)

    def compare_step(self) -> None:
        """Losses and watched gradients are equal if the ranks have computed one function."""
        loss = sum(self._losses, torch.zeros(1, dtype=torch.float64, device=self._device))
        rows = self.exchange(torch.cat([loss, *self._samples.values()]))
        self._losses = []
        for sample in self._samples.values():
            sample.zero_()
        losses = rows[:, 0]
        if losses.max() - losses.min() > _LOSS_TOLERANCE * losses.max():
            raise self._disagreement(
                f"have different losses, {losses.min():g} and {losses.max():g}"
            )
        for name, samples in zip(
            self._samples, rows[:, 1:].split(_SAMPLED_ELEMENTS, 1), strict=False
        ):
            if (samples - samples[0]).norm() > _GRADIENT_TOLERANCE * samples[0].norm():
                raise ConfigError(
                    f"{name} has another gradient on each rank of a tensor-parallel group, so it "
                    "sees only that rank's features; the model's tp_plan must name its module as "
                    '"replicated_with_grad_allreduce"'
                )

    def _disagreement(self, what: str) -> ConfigError:
        return ConfigError(
            f"ranks {self._first} to {self._first + self.size - 1} split one model, but {what}; "
            "deal data and seeds by engine.data_parallel_rank and engine.data_parallel_size"
        )
