"""Several trainers, NCCL, and peers that die. Nearly all share one GPU.

NCCL puts two ranks on one GPU only if they seem to be on different hosts, and then uses sockets.
"""

import pytest
import torch

import remote
import remote_gpu
import teamwork
import zerod
from harness import (
    DEVICE,
    GPU,
    GPU_BUDGET,
    IS_EMULATED,
    Oracle,
    assert_same,
    check_engine,
    config_for,
    core,
    dot,
    gradients,
    tiny,
    tokens,
    train_beside,
    usual_route,
)
from models import Routed
from oracle import Dot
from processes import eventually, together
from teamwork import EXPERT, Erratic, Replayed, team_config

pytestmark = pytest.mark.usefixtures("gpu")
GIB = 2**30


def assert_train_like_pytorch(trainers, take_step=remote_gpu.step, model=tiny, batch=tokens):
    """They have started from `model()`."""
    reference, count = Oracle(model()), len(trainers)
    for step in range(3):
        results = together(trainers, take_step, step)
        norm = reference.step(remote_gpu.batches_of(step, count, batch))
        assert [(r.outcome, r.trainers) for r in results] == [("applied", count)] * count
        assert [r.grad_norm for r in results] == pytest.approx([norm] * count, rel=1e-4), step
    masters = trainers[-1].call(remote.masters)
    reference.check(masters)
    for weights in together(trainers, remote_gpu.local_weights):
        assert_same(weights, masters)


@pytest.mark.parametrize("tier, stage", [core("gpu", 2), ("cpu", 2), ("gpu", 3)])
def test_the_nccl_transport(launch, start_nccl_daemon, nccl_environ, tier, stage):
    daemon, (trainer,) = start_nccl_daemon(), launch(1)
    settings = {"address": daemon.address, "transport": "nccl"}
    config = config_for(tier, stage)
    trainer.call(remote_gpu.start, config, tiny(), nccl_environ("trainer"), **settings)
    assert_train_like_pytorch([trainer])
    assert trainer.call(remote_gpu.route) == (tier, "nccl")
    assert [each["transports"] for each in daemon.job()["trainers"]] == [["nccl"]]
    assert trainer.call(remote_gpu.close_and_use_the_gpu) == 3
    assert daemon.stop() == 0


def test_nccl_on_a_shared_gpu_is_refused(attach, start_daemon, nccl_library):
    address = start_daemon(*GPU_BUDGET, "--nccl-library", nccl_library).address
    with pytest.raises(zerod.ZerodError, match="same GPU"):
        attach(dot(), config_for(), address=address, transport="nccl")


def test_two_lone_trainers(launch, daemon):
    trainers = launch(2)
    together(trainers, remote_gpu.start, config_for(), tiny(), address=daemon.address, team="none")
    assert_train_like_pytorch(trainers)
    assert together(trainers, remote_gpu.route) == [usual_route("gpu")] * 2


@pytest.mark.parametrize("tier, stage", [("gpu", 2), core("gpu", 3), ("cpu", 2)])
def test_a_team_of_two(start_team, daemon, tier, stage):
    trainers = start_team(daemon, config_for(tier, stage))
    assert_train_like_pytorch(trainers, remote_gpu.step_on_two_streams)
    assert together(trainers, remote_gpu.route) == [usual_route(tier)] * 2
    assert together(trainers, remote_gpu.close_and_use_the_gpu) == [3, 3]


@pytest.mark.parametrize("stage", [1, 2, 3], ids="stage{}".format)
def test_a_team_whose_model_branches_over_streams(start_team, daemon, stage):
    trainers = start_team(daemon, config_for("gpu", stage), dot)
    assert_train_like_pytorch(trainers, remote_gpu.step_on_branches, dot, gradients)


@pytest.mark.parametrize("tier", [core("gpu"), "cpu"])
def test_a_team_that_overlaps_its_step(start_team, daemon, tier):
    trainers = start_team(daemon, config_for(tier), overlap_step=True)
    assert_train_like_pytorch(trainers, remote_gpu.step_on_two_streams)
    assert together(trainers, remote_gpu.close_and_use_the_gpu) == [3, 3]


@pytest.mark.parametrize("overlaps, rounds", [core(False, [6, 6, 6]), (True, [6, 8, 8])])
def test_a_team_makes_one_call_for_each_bucket(start_team, daemon, overlaps, rounds):
    trainers = start_team(daemon, team_config(), lambda seed: Routed(48), overlap_step=overlaps)
    steps = together(trainers, teamwork.calls_of_steps, [range(48)] * 3)[0]
    assert [count for count, _ in steps] == rounds
    assert [calls for _, calls in steps[1:]] == [{"reduce_scatter": 48, "allgather": 48}] * 2


@pytest.mark.parametrize("stage, overlaps", [(1, False), (2, False), (2, True), (3, False)])
def test_a_team_with_unused_late_and_repeated_gradients(start_team, daemon, stage, overlaps):
    trainers = start_team(
        daemon, team_config(stage), lambda seed: Erratic(8), overlap_step=overlaps
    )
    reference = Oracle(Erratic(8))
    for by_rank in teamwork.erratic_steps(stage + overlaps, ranks=2, experts=8, steps=8):
        results = together(trainers, teamwork.step_on_own, by_rank)
        norm = reference.step([route for routes in by_rank for route in routes])
        assert [result.grad_norm for result in results] == pytest.approx([norm] * 2, rel=1e-4)
    reference.check(trainers[1].call(remote_gpu.local_weights))


@pytest.mark.parametrize("stage", [1, 2], ids="stage{}".format)
def test_a_team_copies_its_gradients_before_their_memory_is_reused(start_team, daemon, stage):
    config = team_config(stage, 2 * EXPERT, ("SGD", {"lr": 1}), clip=0)
    trainers = start_team(daemon, config, lambda seed: Replayed())
    for batches in teamwork.REPLAYS:
        assert together(trainers, remote_gpu.replay_a_step, batches) == ["applied"] * 2
    assert_same(trainers[0].call(remote.masters), teamwork.replayed_weights())


@pytest.mark.parametrize("stage", [2, 3], ids="stage{}".format)
def test_a_team_on_two_gpus_with_a_private_daemon(launch, stage):
    if GPU.device_count() < 2:
        pytest.skip("there is one GPU")
    trainers = launch(2)
    for rank, trainer in enumerate(trainers):
        config, environ = config_for("gpu", stage), {"LOCAL_RANK": str(rank)}
        trainer.submit(remote_gpu.start, config, tiny(seed=rank), environ, gpu_memory="1GiB")
    assert [trainer.result() for trainer in trainers] == [False, False]
    assert_train_like_pytorch(trainers)
    assert together(trainers, remote_gpu.route) == [usual_route("gpu")] * 2
    assert trainers[1].call(remote_gpu.gpus_of_chunks) == {1, 2}


def test_a_teammate_that_dies_within_a_collective_is_an_error(start_team, daemon):
    config = config_for()
    config["zero_optimization"]["reduce_bucket_size"] = 10**9
    survivor, victim = trainers = start_team(daemon, config)
    together(trainers, remote_gpu.step, 0)
    victim.call(remote_gpu.die_before_the_steps_last_reduce)
    for trainer in trainers:
        trainer.submit(remote_gpu.step, 1)
    error = survivor.outcome()
    assert isinstance(error, zerod.TrainerLost) and "rank 1" in str(error), repr(error)
    assert survivor.call(remote_gpu.close_and_use_the_gpu) == 3


def keep_training(trainer, daemon, environ, **settings):
    """Returns while it trains a model whose steps are mostly transfers."""
    trainer.call(remote_gpu.start, config_for(), dot(), environ, **settings)
    trainer.call(remote_gpu.step, 0, gradients)
    trainer.submit(remote_gpu.step_forever, gradients)
    eventually(lambda: daemon.job()["step"] >= 3)


@pytest.mark.parametrize("transport", ["nccl", "shm"])
def test_a_named_job_outlives_a_trainer_that_is_killed_in_mid_run(
    launch, start_nccl_daemon, nccl_environ, transport
):
    daemon, (first, second) = start_nccl_daemon(), launch(2, alone=True)
    settings = {"address": daemon.address, "job": "long", "transport": transport}
    keep_training(first, daemon, nccl_environ("first"), **settings)
    first.kill()
    eventually(lambda: not daemon.job()["trainers"])

    environ = nccl_environ("second")
    assert second.call(remote_gpu.start, config_for(), dot(seed=1), environ, **settings)
    taken = second.call(remote_gpu.steps_taken)
    assert second.call(remote_gpu.step, taken, gradients).step == taken + 1 > 3
    reference = Oracle(dot())
    for step in range(taken + 1):
        reference.step(remote_gpu.batches_of(step, batch=gradients))
    reference.check(second.call(remote_gpu.local_weights))
    expected = ("gpu", "nccl") if transport == "nccl" else usual_route("gpu")
    assert second.call(remote_gpu.route) == expected


@pytest.mark.parametrize("transport", ["nccl", "shm"])
def test_a_killed_daemon_is_named_and_the_gpu_stays_usable(
    launch, start_nccl_daemon, nccl_environ, transport
):
    daemon, (trainer,) = start_nccl_daemon(), launch(1)
    settings = {"address": daemon.address, "transport": transport}
    keep_training(trainer, daemon, nccl_environ("trainer"), **settings)
    daemon.process.kill()
    error = trainer.outcome()
    assert isinstance(error, zerod.Unavailable) and daemon.address in str(error), repr(error)
    assert trainer.call(remote_gpu.close_and_use_the_gpu) == 3


@pytest.mark.alone
@pytest.mark.skipif(IS_EMULATED, reason="the emulated GPU has no size in this process")
def test_running_out_of_device_memory_names_the_flag(attach, start_daemon):
    address = start_daemon("--gpu", "0", "--gpu-memory", "10GiB").address
    large = Dot(w=torch.zeros(2**29, device=DEVICE))  # With 8 GiB of state.
    torch.cuda.empty_cache()
    spare_bytes = max(0, torch.cuda.mem_get_info(DEVICE)[0] - 3 * GIB)
    ballast = torch.empty(spare_bytes, dtype=torch.uint8, device=DEVICE)
    try:
        with pytest.raises(zerod.ZerodError, match="--gpu-memory"):
            attach(large, config_for(), address=address)
    finally:
        del ballast
        torch.cuda.empty_cache()

    model = dot()
    reference, engine = Oracle(model), attach(model, config_for(), address=address)
    train_beside(engine, reference, range(2), gradients)
    check_engine(engine, reference)
