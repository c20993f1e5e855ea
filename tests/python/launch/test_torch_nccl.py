"""PyTorch's own NCCL groups, which must not reach for a GPU or a peer before they are used."""

import os
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import zerod
from processes import free_ports
from zerod._compat.initialize import _start_process_group
from zerod._launch.ranks import Launch
from zerod._launch.torch_nccl import make_backend, start_default_group
from zerod._parallel.tensor_parallel.mesh import Mesh

pytestmark = pytest.mark.skipif(
    not dist.is_nccl_available() or torch.__version__ < "2.15",
    reason="this PyTorch cannot make such a group without a GPU",
)
GPU = torch.device("cuda", 3)


def make_a_teams_backend(state):
    """Kept until the process is killed: without a driver, its destructor aborts."""
    state.backend = make_backend(GPU, dist.HashStore(), 1, 2, timedelta(seconds=5))
    return state.backend.bound_device_id, "TORCH_NCCL_ASYNC_ERROR_HANDLING" in os.environ


@pytest.mark.skipif(torch.__version__ < "2.16", reason="its backend for teams needs a GPU")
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


def split_four_ranks(state):
    torch.accelerator.device_count = torch.cuda.device_count = lambda: 4
    torch.accelerator.is_available = torch.cuda.is_initialized = lambda: True
    torch.accelerator.set_device_index = lambda _: None
    os.environ["LOCAL_RANK"] = "2"
    start_default_group("nccl", GPU, store=dist.HashStore(), rank=3, world_size=4)
    state.group = Mesh(Launch.discover(os.environ), 2, GPU, 5)
    options = dist.group.WORLD._get_backend(GPU).options
    lazily = dict.fromkeys("ab", options)
    state.mesh = init_device_mesh(
        "cuda", (2, 2), mesh_dim_names=("a", "b"), backend_override=lazily
    )
    return state.group.device_mesh.get_group()._get_backend(GPU).bound_device_id, state.mesh.shape


def test_groups_can_be_made_from_one_that_has_not_connected(launch):
    (trainer,) = launch(1)
    assert trainer.call(split_four_ranks) == (GPU, (2, 2))
