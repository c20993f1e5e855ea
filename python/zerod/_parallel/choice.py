"""Chooses an engine's layout.

It takes two calls. The job must be told the boxes when the trainer attaches, and it is only then
that the ranks learn whether they can form a team.
"""

import torch
from torch import nn

from zerod._client.connection import Connection
from zerod._config import Config
from zerod._launch.ranks import Launch
from zerod._parallel.layout import Layout
from zerod._parallel.team import Team
from zerod._parallel.tensor_parallel import TensorParallel, refuse_if_split


def plan_layout(model: nn.Module, config: Config, launch: Launch, device: torch.device) -> Layout:
    """Refuses a model that cannot be split as configured. It changes nothing in the model."""
    refuse_if_split(model)
    if config.tensor_parallel == 1:
        return Layout()
    return TensorParallel(model, config, launch, device)


def connect_layout(planned: Layout, config: Config, connection: Connection) -> Layout:
    """Returns the layout to train with, which the caller must close."""
    if planned.is_alone and connection.team_info is not None:
        return Team(connection.team_info, config, connection)
    return planned
