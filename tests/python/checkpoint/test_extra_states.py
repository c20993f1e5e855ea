"""Modules' extra states reach whoever goes on with a job."""

import pytest
import torch

import remote
import zerod
from oracle import Dot, make_config, train
from processes import eventually

SIZE = 600_000  # Enough chunks for two daemons.
BATCH = [{"a": torch.ones(SIZE)}]


class Ramp(Dot):
    """The gradient of its nth call is n."""

    def __init__(self, payload=None):
        super().__init__(a=torch.zeros(SIZE))
        self.calls, self.payload = 0, payload

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * self.calls

    def get_extra_state(self):
        return {"calls": torch.tensor(self.calls), "payload": self.payload}

    def set_extra_state(self, state):
        self.calls = int(state["calls"])


def config(**settings):
    return make_config(optimizer=("SGD", {"lr": 1, "maximize": True}), clip=0, zerod=settings)


def steps(engine, count):
    for _ in range(count):
        train(engine, BATCH)


def assert_is_after(engine, count):
    model = Ramp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, maximize=True)
    for _ in range(count):
        optimizer.zero_grad()
        model(BATCH[0]).backward()
        optimizer.step()
    assert torch.equal(engine.a, model.a)


def test_they_reach_periodic_checkpoints_and_rollbacks(attach, start_daemon, tmp_path):
    first = start_daemon("--checkpoint-root", tmp_path)
    second = start_daemon("--checkpoint-root", tmp_path, "--join", first.address)
    eventually(lambda: len(first.status()["daemons"]) == 2)
    periodic = {"dir": tmp_path, "every_steps": 3}
    engine = attach(Ramp(), config(address=first.address, job="j", checkpoint=periodic))
    steps(engine, 4)
    eventually(lambda: first.job()["last_checkpoint"])
    second.process.kill()
    second.process.wait()
    with pytest.raises(zerod.RolledBack):
        steps(engine, 1)
    resumed = attach(Ramp(), config())
    resumed.load_checkpoint(tmp_path)
    for each in (engine, resumed):
        steps(each, 2)
        assert_is_after(each, 5)
        each.close()


def test_they_reach_zeroctls_checkpoints_and_the_next_launch(attach, start_daemon, tmp_path):
    daemon = start_daemon()
    engine = attach(Ramp(), config(address=daemon.address, job="j"))
    steps(engine, 2)
    assert daemon.zeroctl("checkpoint", "j", tmp_path).returncode == 0
    engine.close()
    loaded = attach(Ramp(), config())
    loaded.load_checkpoint(tmp_path)
    for each in (loaded, attach(Ramp(), config(address=daemon.address, job="j"))):
        steps(each, 1)
        assert_is_after(each, 3)


def calls(state):
    return state.model.calls


def test_they_reach_a_joiner(attach, launch, start_daemon):
    daemon = start_daemon()
    settings = {"address": daemon.address, "job": "j", "elastic": True}
    engine = attach(Ramp(), config(**settings))
    steps(engine, 1)
    (joiner,) = launch(1, alone=True)
    engine.backward(engine(BATCH[0]))
    joiner.submit(remote.start, config(), Ramp(), **settings)
    eventually(lambda: len(daemon.job()["trainers"]) == 2)
    engine.step()
    assert joiner.result() and joiner.call(calls) == 2


@pytest.mark.parametrize(
    "payload, cause",
    [(object(), "only pickle"), ("x" * (1 << 20), "the limit is 768")],
    ids=["object", "large"],
)
def test_an_elastic_job_refuses_those_that_it_cannot_hold(attach, payload, cause):
    engine = attach(Ramp(payload), config(elastic=True))
    with pytest.raises(zerod.ConfigError, match=cause):
        steps(engine, 1)


def test_a_job_that_lacks_them_trains_on_only_after_a_load(attach, start_daemon, tmp_path):
    settings, large = config(address=start_daemon().address, job="j"), "x" * (1 << 20)
    engine = attach(Ramp(large), settings)
    steps(engine, 2)
    engine.save_checkpoint(tmp_path, "whole")
    engine.close()
    engine = attach(Ramp(large), settings)
    with pytest.raises(zerod.ZerodError, match="does not have the extra state"):
        steps(engine, 1)
    engine.save_checkpoint(tmp_path, "without")
    with pytest.raises(zerod.ZerodError, match="lacks the extra state"):
        engine.load_checkpoint(tmp_path, "without")
    engine.load_checkpoint(tmp_path, "whole")
    steps(engine, 1)
    assert_is_after(engine, 3)
