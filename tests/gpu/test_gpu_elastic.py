"""State on a GPU through moves, restarts and rollbacks, and trainers there that come and go."""

import os
import signal

import pytest

import elastic
import remote
import remote_gpu
from elastic import loader_config
from harness import DEVICE, GPU_BUDGET, Oracle, assert_same, config_for, core, tiny, usual_route
from processes import eventually, together

pytestmark = pytest.mark.usefixtures("gpu")


class Restless(elastic.Restless):
    def forward(self, batch):
        return super().forward([each.to(DEVICE) for each in batch])


@pytest.fixture
def cluster(tmp_path):
    made = elastic.Cluster(tmp_path, "--threads", "2", "--memory", "2GiB", *GPU_BUDGET)
    try:
        made.start("a")
        made.start("b")
        yield made
    finally:
        made.close()


@pytest.mark.parametrize("stage", [core(2), 3], ids="stage{}".format)
def test_a_deterministic_run_through_faults_is_bit_identical(launch, cluster, tmp_path, stage):
    config, steps = loader_config(stage), 9
    first, killed = trainers = launch(2, alone=True)
    together(trainers, remote_gpu.take_the_gpu)
    settings = {"model": Restless, "address": cluster.coordinator.address, "deterministic": True}
    first.call(elastic.start, config, **settings)
    first.call(elastic.train_until, steps)
    expected = first.call(remote.masters)
    first.call(remote.close)
    cluster.await_job(lambda job: "name" not in job)

    saves = {"dir": str(tmp_path / "saves"), "every_steps": 6}
    settings |= {"job": "j", "elastic": True, "checkpoint": saves, "min_trainers": 2}
    together(trainers, elastic.start, config, **settings)
    killed.submit(elastic.train_until, 2, (1, signal.SIGKILL))
    assert "void" in first.call(elastic.train_until, 2)

    first.call(elastic.train_until, 4)
    assert [shard["gpu_bytes"] > 0 for shard in cluster.coordinator.job()["shards"]] == [True] * 2
    for step, name in [(5, "b"), (7, "a")]:
        cluster.stop(name)
        cluster.start(name)
        first.call(elastic.train_until, step)
    assert "gone back" not in first.call(remote.log)

    cluster.await_job(lambda job: job["last_checkpoint"].endswith("global_step6"))
    cluster.kill("b")
    first.call(elastic.train_until, steps)
    assert "gone back from step 7 to step 6" in first.call(remote.log)
    assert first.call(remote_gpu.route) == usual_route("gpu")
    assert_same(first.call(remote.masters), expected)


@pytest.mark.parametrize("stage", [2, 3], ids="stage{}".format)
def test_a_team_follows_a_restart_a_drain_and_a_join(start_team, cluster, stage):
    trainers, reference = start_team(cluster.coordinator, config_for("gpu", stage)), Oracle(tiny())

    def step(number):
        assert [r.outcome for r in together(trainers, remote_gpu.step, number)] == ["applied"] * 2
        reference.step(remote_gpu.batches_of(number, 2))

    other = cluster.daemons["b"].address
    step(0)
    assert len(cluster.coordinator.job()["shards"]) == 2
    cluster.stop("b")
    cluster.start("b")
    step(1)
    with cluster.coordinator.start_zeroctl("drain", other) as drain:
        assert drain.stdout.readline().startswith("waiting for")
        step(1)
        assert drain.wait(20) == 0
    step(2)
    assert trainers[0].call(remote_gpu.gpus_of_chunks) == {1}
    assert together(trainers, remote_gpu.route) == [usual_route("gpu")] * 2
    cluster.start("c")
    step(3)
    step(4)
    assert [shard["gpu_bytes"] > 0 for shard in cluster.coordinator.job()["shards"]] == [True] * 2
    reference.check(trainers[1].call(remote.masters))


@pytest.mark.core
def test_an_idle_job_stays_within_nccls_reach_through_a_restart(
    launch, tmp_path, nccl_environ, nccl_library
):
    cluster = elastic.Cluster(
        tmp_path, "--memory", "2GiB", "--nccl-library", nccl_library, *GPU_BUDGET
    )
    (trainer,) = launch(1)

    def start(name, host):
        return cluster.start(name, env={**os.environ, **nccl_environ(host)})

    def take_step(number):
        settings = {"address": cluster.coordinator.address, "job": "j", "transport": "nccl"}
        trainer.call(remote_gpu.start, config_for(), tiny(), nccl_environ("trainer"), **settings)
        assert trainer.call(remote_gpu.step, number).step == number + 1
        assert len(cluster.coordinator.job()["shards"]) == 1
        trainer.call(remote.close)

    try:
        start("a", "daemon")
        take_step(0)
        start("b", "trainer")  # On the trainer's own GPU.
        cluster.stop("a")
        start("a", "daemon")
        eventually(lambda: len(cluster.coordinator.status()["daemons"]) == 2)
        take_step(1)
    finally:
        cluster.close()
