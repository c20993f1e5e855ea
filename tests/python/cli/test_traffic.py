"""The bytes on each transport, against `python -m zerod plan`."""

from collections import Counter

import pytest
import torch
from torch import nn

import remote
from hosts import move_to
from oracle import make_config
from planning import plan_of
from processes import together
from traffic import count_bytes

MILLIONS = 4
MODEL_BYTES = 4 * MILLIONS * 10**6
LAYERS = 64


class Deep(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(250, 250, bias=False) for _ in range(LAYERS)))

    def forward(self, x):
        return super().forward(torch.full((250,), x, requires_grad=True)).sum()


def config_of(stage, team, accumulation=2, **zero):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, **zero}
    return make_config(stage, accumulation, zero_optimization=zero, zerod={"team": team})


def step(state):
    """Returns its bytes."""
    before = count_bytes(state.engine)
    assert remote.step_on(state, [1.0, 2.0]).outcome == "applied"
    return count_bytes(state.engine) - before


STREAMING = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 125000}


@pytest.mark.parametrize(
    "config, transport",
    [
        (config_of(1, "world"), "shm"),
        (config_of(2, "world"), "grpc"),
        (config_of(3, "world", **STREAMING), "shm"),
        (config_of(3, "world", **STREAMING, offload_param={"device": "cpu"}), "shm"),
        (config_of(3, "none"), "shm"),
        (config_of(3, "none", **STREAMING), "grpc"),
        (config_of(3, "none", **STREAMING | {"stage3_max_reuse_distance": 4e6}), "shm"),
        (
            config_of(3, "none", stage3_max_live_parameters=2e6, stage3_prefetch_bucket_size=0),
            "shm",
        ),
    ],
)
def test_plan_foretells_the_bytes_of_a_step(launch, clusters, tmp_path, config, transport):
    plan = plan_of(tmp_path, config, MILLIONS, "--trainers", 3, "--daemons", 2)
    trainers, team = launch(3), config["zerod"]["team"]
    together(
        trainers, remote.start, config, Deep(), address=clusters[2], transport=transport, team=team
    )
    for _ in range(3):
        counts = together(trainers, step)
    for own in counts:
        assert own["pushed"] == pytest.approx(plan["trainer_push_bytes"], rel=0.1)
        assert own["fetched"] == pytest.approx(plan["trainer_fetch_bytes"], rel=0.1)
    total = sum(counts, Counter())
    assert total[transport] == total["pushed"] + total["fetched"]
    if team == "world" and "offload_param" not in config["zero_optimization"]:
        assert total["pushed"] == total["fetched"] == MODEL_BYTES


@pytest.mark.parametrize("stage", [2, 3])
def test_with_a_daemon_on_each_host_only_the_team_crosses(
    hosts, launch, start_daemon, tmp_path, stage
):
    flags = ["--insecure", "--log-level", "error"]
    first = start_daemon(*flags, listen=f"{hosts.address(0)}:0", prefix=hosts.prefix(0))
    start_daemon(
        *flags, "--join", first.address, listen=f"{hosts.address(1)}:0", prefix=hosts.prefix(1)
    )
    trainers, config = launch(4), config_of(stage, "world", **STREAMING)
    together(trainers, move_to, hosts.names, hosts.address(0))
    together(trainers, remote.start, config, Deep(), address=first.address, team="world")
    before = {link: hosts.crossed_bytes(link) for link in ("daemons", "team")}
    total = sum((own for _ in range(3) for own in together(trainers, step)), Counter())
    assert (total["grpc"], total["shm"]) == (0, 3 * 2 * MODEL_BYTES)
    # Control messages alone: less than the smallest tensor.
    assert hosts.crossed_bytes("daemons") - before["daemons"] < MODEL_BYTES / LAYERS
    plan = plan_of(tmp_path, config, MILLIONS, "--trainers", 4, "--daemons", 2)
    assert 0 < hosts.crossed_bytes("team") - before["team"] < 3 * 4 * plan["trainer_team_bytes"]
