"""What zerod changes in Lightning, as DeepSpeed's stand-in."""

from typing import Any

from torch.optim import Optimizer

from zerod._updates.state_view import StateView


def adapt(utilities: Any) -> None:
    """After each run, Lightning moves the optimizer's state to the CPU, to free the GPU.

    State that the daemons have would thereby be copied whole to every rank, and back.
    """
    move = utilities._optimizer_to_device

    def move_unless_in_daemons(optimizer: Optimizer, device: Any) -> None:
        if not isinstance(optimizer.state, StateView):
            move(optimizer, device)

    utilities._optimizer_to_device = move_unless_in_daemons
