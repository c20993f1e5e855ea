"""PyTorch's own NCCL groups, which must not reach for a GPU or a peer before they are used."""

import os
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import zerod
from processes import free_ports
from zerod._initialize import _start_process_group
from zerod._launch import Launch
from zerod._torch_nccl import make_backend

pytestmark = pytest.mark.skipif(
    not dist.is_nccl_available() or torch.__version__ < "2.16",
    reason="this PyTorch cannot make such a group without a GPU",
)
GPU = torch.device("cuda", 3)


def make_a_teams_backend(state):
    """Kept until the process is killed: without a driver, its destructor aborts."""
    state.backend = make_backend(GPU, dist.HashStore(), 1, 2, timedelta(seconds=5))
    return state.backend.bound_device_id, "TORCH_NCCL_ASYNC_ERROR_HANDLING" in os.environ


def test_a_teams_backend_is_on_the_trainers_gpu_and_waits_for_nobody(launch):
    (trainer,) = launch(1)
    assert trainer.call(make_a_teams_backend) == (GPU, False)


def start_the_default_group(_, how, port):
    torch.accelerator.device_count = torch.cuda.device_count = lambda: 4
    os.environ["LOCAL_RANK"] = "2"
    if how == "initialize":
        weight = SimpleNamespace(device=GPU, is_cpu=False, is_meta=False)
        model = SimpleNamespace(parameters=lambda: [weight], buffers=list)
        config = SimpleNamespace(min_trainers=None, on_gpu=True, step_timeout_s=5)
        _start_process_group(Launch.discover(os.environ), config, model)
    elif how == "init_method":
        zerod.init_distributed("nccl", init_method=f"tcp://127.0.0.1:{port}", rank=0, world_size=1)
    else:
        zerod.init_distributed(how)
    return dist.group.WORLD._get_backend(GPU).bound_device_id.index


@pytest.mark.parametrize("how", ["initialize", "nccl", "cpu:gloo,cuda:nccl", "init_method"])
def test_the_default_group_connects_only_when_it_is_used(launch, how):
    (trainer,) = launch(1)
    (port,) = free_ports(1)
    assert trainer.call(start_the_default_group, how, port) == (3 if how == "initialize" else 2)
