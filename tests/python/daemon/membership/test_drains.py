"""A drain ends even if a job that is attached takes no steps."""

import pytest
import torch

import remote
import zerod
from oracle import Language, make_config, tokens
from processes import TIMEOUT_S, together


def start_reference(state, stage, **settings):
    zero = {"stage": stage} | ({"param_persistence_threshold": 0} if stage == 3 else {})
    config = {"zero_optimization": zero, "zerod": settings}
    state.engine, *_ = zerod.initialize(model=Language(), config=config)


def loss(state):
    return state.engine(tokens(0, 0)).item()


def load(state, seed):
    state.engine.load_state_dict(Language(seed=seed).state_dict())


def drain(cluster, name):
    address = cluster.daemons[name].address
    with cluster.coordinator.start_zeroctl("drain", address) as process:
        try:
            assert process.wait(TIMEOUT_S) == 0
        finally:
            process.kill()
    cluster.kill(name)


@pytest.mark.parametrize(
    ("stage", "ranks", "settings"),
    [(0, 1, {}), (3, 1, {}), (3, 2, {}), (3, 2, {"replicas": 2})],
)
def test_a_reference_model_moves_between_its_fetches(launch, cluster, stage, ranks, settings):
    for name in "bcd":
        cluster.start(name)
    trainers = launch(ranks)
    together(trainers, start_reference, stage, address=cluster.coordinator.address, **settings)
    expected = pytest.approx([Language()(tokens(0, 0)).item()] * ranks)
    assert together(trainers, loss) == expected
    assert len(cluster.coordinator.job()["shards"]) > 1
    drain(cluster, "b")
    drain(cluster, "c")
    assert len(cluster.coordinator.job()["trainers"]) == ranks, "they keep the job alive"
    assert together(trainers, loss) == expected
    if "replicas" not in settings:
        drain(cluster, "d")
    *early, late = trainers
    for trainer in early:  # Its write must wait for the rank that has yet to follow the move.
        trainer.submit(load, 7)
        cluster.await_job(lambda job: any(t["state"] == "offering" for t in job["trainers"]))
    late.call(load, 7)
    for trainer in early:
        trainer.result()
    for masters in together(trainers, remote.masters):
        torch.testing.assert_close(masters, Language(seed=7).state_dict())
    together(trainers, remote.close)
    assert cluster.coordinator.status()["jobs"] == []


def test_a_drain_gives_up_on_a_trainer_that_takes_no_step(attach, cluster):
    address = cluster.start("b").address
    attach(Language(), make_config(zerod={"address": address, "job": "j", "step_timeout_s": 3}))
    result = cluster.coordinator.zeroctl("drain", address)
    assert result.returncode == 1
    assert "job 'j' moves only between two steps, but trainer 1 " in result.stderr
    assert not any(daemon["is_draining"] for daemon in cluster.coordinator.status()["daemons"])
