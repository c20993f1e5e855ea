"""What a named job hands on to the next trainer."""

import os
import signal
import time

import pytest
import torch
from torch.optim import lr_scheduler

import remote
import zerod
from oracle import Dot, make_config, train

BATCH = [{"w": torch.ones(1)}]


@pytest.fixture
def resume(attach, request):
    """Closes the last engine, and attaches another to the test's own job."""
    engines = []

    def make(lr=1.0, **arguments):
        if engines:
            engines[-1].close()
        config = make_config(optimizer=("SGD", {"lr": lr}), zerod={"job": request.node.name})
        engines.append(attach(Dot(w=torch.zeros(1)), config, **arguments))
        return engines[-1]

    return make


def test_a_reaction_to_a_plateau_after_the_last_step(resume):
    def plateau(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

    engine = resume(lr_scheduler=plateau)
    for _ in range(2):
        train(engine, BATCH)
        engine.lr_scheduler.step(5.0)
    assert resume(lr_scheduler=plateau).get_lr() == [0.1]


def test_new_settings_hold_and_say_so(resume, caplog):
    def decay(steps):
        return lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)

    engine = resume(lr_scheduler=decay(2))
    for _ in range(2):
        train(engine, BATCH)
    assert "are not those that the job had" not in caplog.text
    assert resume(lr=4.0, lr_scheduler=decay(8)).get_lr() == [3.0]
    assert "are not those that the job had" in caplog.text


def test_a_scheduler_that_has_run_out_does_not_lock_the_job(resume):
    def cycle(steps):
        return lambda optimizer: lr_scheduler.OneCycleLR(
            optimizer, 1.0, total_steps=steps, cycle_momentum=False
        )

    engine = resume(lr_scheduler=cycle(5))
    with pytest.raises(ValueError, match="Tried to step"):
        for _ in range(9):
            train(engine, BATCH)
    weight = engine.full_state_dict()["w"]
    with pytest.raises(zerod.ZerodError, match="the scheduler cannot advance"):
        train(resume(lr_scheduler=cycle(5)), BATCH)
    for scheduler in (cycle(5), None, cycle(50)):
        engine = resume(lr_scheduler=scheduler)
        assert engine.full_state_dict()["w"] == weight
    assert train(engine, BATCH).outcome == "applied"


class Counter:
    count = 1


class KeepsItsCountInAnObject:
    def __init__(self, optimizer):
        self.optimizer, self.counter = optimizer, Counter()

    def step(self):
        self.counter.count += 1
        self.optimizer.param_groups[0]["lr"] = 1 / self.counter.count

    def state_dict(self):
        return {"counter": self.counter}

    def load_state_dict(self, state):
        self.counter = state["counter"]


def test_a_scheduler_whose_state_cannot_be_stored(resume):
    rates = [train(resume(lr_scheduler=KeepsItsCountInAnObject), BATCH).lr for _ in range(4)]
    assert rates == [1, 1 / 2, 1 / 3, 1 / 4]


def plateau_with(payload):
    def make(optimizer):
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        scheduler.payload = payload
        return scheduler

    return make


@pytest.mark.parametrize("payload", [Counter(), "x" * (1 << 20)], ids=["object", "large"])
def test_no_step_follows_a_replay_that_misses_the_runs_rate(resume, payload):
    engine = resume(lr_scheduler=plateau_with(payload))
    for _ in range(2):
        train(engine, BATCH)
        engine.lr_scheduler.step(5.0)
    saved = engine.lr_scheduler.state_dict()
    for _ in range(2):
        engine = resume(lr_scheduler=plateau_with(payload))
        with pytest.raises(zerod.ZerodError, match=r"the rate 1 where the run had 0\.1"):
            train(engine, BATCH)
    engine = resume(lr_scheduler=plateau_with(payload))
    scheduler = engine.lr_scheduler
    scheduler.load_state_dict(saved)
    engine.lr_scheduler = scheduler
    assert train(engine, BATCH).lr == 0.1


def test_what_can_be_stored_of_a_scheduler_is_restored(resume):
    engine = resume(lr_scheduler=plateau_with(Counter()))
    train(engine, BATCH)
    engine.lr_scheduler.step(5.0)
    engine = resume(lr_scheduler=plateau_with(Counter()))
    engine.lr_scheduler.step(5.0)
    assert train(engine, BATCH).lr == 0.1


def test_a_scheduler_that_cannot_be_stored_goes_on_from_where_it_is(resume, attach, tmp_path):
    engine = resume(lr_scheduler=KeepsItsCountInAnObject)
    behind = attach(
        Dot(w=torch.zeros(1)),
        make_config(optimizer=("SGD", {"lr": 1.0})),
        lr_scheduler=KeepsItsCountInAnObject,
    )
    for each in (engine, engine, behind):
        train(each, BATCH)
    engine.save_checkpoint(tmp_path)
    behind.load_checkpoint(tmp_path)
    assert [train(behind, BATCH).lr for _ in range(2)] == [1 / 3, 1 / 4]


def test_no_step_follows_a_scheduler_that_refuses_its_state(resume, tmp_path):
    class Refusing(lr_scheduler.ConstantLR):
        def load_state_dict(self, state):
            if state["last_epoch"]:
                raise KeyError("renamed")

    engine = resume(lr_scheduler=Refusing)
    train(engine, BATCH)
    engine.save_checkpoint(tmp_path)
    engine.load_checkpoint(tmp_path)
    with pytest.raises(zerod.ZerodError, match=r"refuses its saved state .*renamed"):
        train(engine, BATCH)
    engine.load_checkpoint(tmp_path, load_lr_scheduler_states=False)
    assert train(engine, BATCH).outcome == "applied"


def start_with_decay(state, **settings):
    scheduler = {"type": "ExponentialLR", "params": {"gamma": 0.5}}
    config = make_config(optimizer=("SGD", {"lr": 1.0}), scheduler=scheduler)
    return remote.start(state, config, Dot(w=torch.zeros(1)), **settings)


def test_a_restart_waits_out_a_dead_trainer_whose_child_lives(launch, start_daemon):
    daemon = start_daemon("--lease", "4s")
    first, second = launch(2, alone=True)
    first.call(start_with_decay, address=daemon.address, job="restarted")
    first.call(remote.step_on, BATCH)
    child = first.call(remote.fork_a_child_that_holds_every_socket)
    try:
        first.signal(signal.SIGKILL)
        time.sleep(2)  # Less than Python takes to start and import PyTorch.
        assert second.call(start_with_decay, address=daemon.address, job="restarted")
        assert second.call(remote.step_on, BATCH).lr == 0.5
    finally:
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize(
    "other, cause",
    [
        ({"clip": 2}, "gradient_clipping 1 .* gradient_clipping 2"),
        ({"scheduler": {"type": "ConstantLR"}}, "no scheduler.* ConstantLR"),
        ({"optimizer": ("Adam", {"adam_w_mode": False})}, "and AdamW with no .* and no scheduler"),
        ({"optimizer": ("AdamW", {"lr": 0.7})}, "with optimizer and scheduler settings"),
    ],
)
def test_an_elastic_trainer_with_other_settings_is_refused_alone(attach, other, cause):
    settings = {"clip": 1, "zerod": {"job": "strict", "elastic": True}}
    engine = attach(Dot(w=torch.zeros(1)), make_config(**settings))
    with pytest.raises(zerod.ConfigError, match=cause):
        attach(Dot(w=torch.zeros(1)), make_config(**settings | other))
    assert train(engine, BATCH).outcome == "applied"


def test_what_is_dropped_at_the_end_is_reported(resume, caplog):
    engine = resume()
    engine.backward(engine(BATCH[0]))
    engine.module.w.data.add_(1)
    engine.close()
    assert "drops 1 micro-batches" in caplog.text
    assert "did not reach the job" in caplog.text


def test_an_optimizer_that_is_used_for_a_second_job(attach, caplog):
    model = Dot(w=torch.zeros(1))
    optimizer = torch.optim.Adam(model.parameters())
    for expected in (False, True):
        attach(model, make_config(optimizer=None), optimizer=optimizer).close()
        assert ("starts afresh" in caplog.text) == expected
