"""Whatever happens to trainers and daemons, a deterministic run ends on the same bits."""

import signal

import pytest

import elastic
import remote
import zerod
from elastic import loader_config
from oracle import assert_same
from processes import eventually, together

NVME = {"stage": 3, "param_persistence_threshold": 100, "offload_optimizer": {"device": "nvme"}}


@pytest.mark.parametrize(
    "config, transport",
    [
        (loader_config(), "shm"),
        (loader_config() | {"zero_optimization": NVME, "bf16": {"enabled": True}}, "grpc"),
    ],
    ids=["stage2", "stage3-nvme-bf16"],
)
def test_a_run_through_every_fault_is_bit_identical(launch, cluster, tmp_path, config, transport):
    steps = 24
    plain = {"address": cluster.coordinator.address, "deterministic": True}
    expected = elastic.undisturbed(launch, config=config, steps=steps, **plain)
    first, killed, frozen, late = launch(4, alone=True)
    saves = {"dir": str(tmp_path / "saves"), "every_steps": 5}
    settings = plain | {"job": "j", "elastic": True, "checkpoint": saves, "transport": transport}
    together([first, killed, frozen], elastic.start, config, min_trainers=3, **settings)

    killed.submit(elastic.train_until, 4, (2, signal.SIGKILL))
    assert "void" in together([first, frozen], elastic.train_until, 4)[0]

    frozen.submit(elastic.train_until, 8, (5, signal.SIGSTOP))
    assert "void" in first.call(elastic.train_until, 7)
    frozen.signal(signal.SIGCONT)
    late.submit(elastic.train_through, 8, config=config, loader={"workers": 1}, **settings)
    cluster.await_job(lambda job: len(job["trainers"]) == 3)
    first.call(elastic.train_until, 8)
    assert frozen.result()[-1] == "void" and late.result() == []
    assert "lease lapsed" in frozen.call(remote.log)

    def train_until(step, disturbance):
        """The trainers are at work, or waiting for the job, as it strikes."""
        for trainer in (first, frozen):
            trainer.submit(elastic.train_until, step)
        disturbance()
        late.submit(elastic.train_until, step)
        for trainer in (first, frozen, late):
            trainer.result()

    train_until(10, lambda: [cluster.start(name) for name in "bc"])
    assert len(cluster.coordinator.job()["shards"]) == 3
    train_until(12, lambda: (cluster.stop("b"), cluster.start("b")))
    train_until(14, lambda: (cluster.stop("a"), cluster.start("a")))
    assert "gone back" not in first.call(remote.log)

    drain = cluster.coordinator.start_zeroctl("drain", cluster.daemons["c"].address)
    train_until(17, lambda: assert_waits(drain))
    assert drain.wait(60) == 0
    cluster.kill("c")

    cluster.await_job(lambda job: job["last_checkpoint"].endswith("global_step15"))
    train_until(21, lambda: cluster.kill("b"))
    assert "gone back from step 17 to step 15" in first.call(remote.log)
    cluster.await_job(lambda job: job["last_checkpoint"].endswith("global_step20"))
    train_until(steps, lambda: (cluster.kill("a"), cluster.start("a")))
    assert "gone back from step 21 to step 20" in first.call(remote.log)

    for masters in together([first, frozen, late], remote.masters):
        assert_same(masters, expected)


def assert_waits(drain):
    assert drain.stdout.readline().startswith("waiting for 'j'")


def test_status_names_the_trainer_whose_turn_it_is_and_the_deadline_ends_the_wait(launch, cluster):
    stalled, waiter = trainers = launch(2)
    settings = {"address": cluster.coordinator.address, "deterministic": True, "step_timeout_s": 4}
    together(trainers, elastic.start, loader_config(), **settings)
    waiter.submit(elastic.train_until, 1)
    (awaited,) = eventually(lambda: cluster.coordinator.job()["waiting_for"])
    assert f"pid {stalled.pid}" in awaited
    error = waiter.outcome()
    assert isinstance(error, zerod.StepTimeout) and awaited in str(error), repr(error)


def fail_in_backward_once(state):
    def fail(_):
        hook.remove()
        raise MemoryError

    hook = state.model.wide.weight.register_hook(fail)
    with pytest.raises(MemoryError):
        elastic.train_until(state, 3)
    return elastic.train_until(state, 3)


def test_a_backward_that_fails_holds_up_no_turn(launch, clusters):
    settings = {"address": clusters[2], "deterministic": True}
    trainers = launch(2)
    together(trainers, elastic.start, loader_config(), **settings)
    together(trainers, elastic.train_until, 1)
    trainers[0].submit(fail_in_backward_once)
    assert trainers[1].call(elastic.train_until, 3) == ["void", "applied", "applied"]
    expected = elastic.undisturbed(launch, config=loader_config(), steps=3, **settings)
    assert_same(trainers[1].call(remote.masters), expected)


def test_a_trainer_that_wakes_rejoins_although_all_its_peers_were_replaced(launch, cluster):
    first, frozen, late = launch(3, alone=True)
    settings = {"address": cluster.coordinator.address, "job": "j", "elastic": True}
    together([first, frozen], elastic.start, loader_config(), min_trainers=2, **settings)
    frozen.submit(elastic.train_until, 3, (1, signal.SIGSTOP))
    first.call(elastic.train_until, 2)
    first.kill()
    cluster.await_job(lambda job: not job["trainers"])
    late.call(elastic.train_through, 3, config=loader_config(), **settings)
    frozen.signal(signal.SIGCONT)
    cluster.await_job(lambda job: len(job["trainers"]) == 2)
    late.call(elastic.train_until, 4)
    assert frozen.result()[-1] == "void"
    assert_same(frozen.call(remote.masters), late.call(remote.masters))
