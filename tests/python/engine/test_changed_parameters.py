"""Freezing, unfreezing and adding parameters between steps."""

import signal

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import remote
import zerod
from heavy import MIB, Heavy, resident_bytes
from models import adapt, calm_adamw, stage3
from oracle import Language, Oracle, assert_same, tokens, train
from processes import eventually, freeze, together


def unfreeze(model, _, seed=0):
    model.frozen.requires_grad_(True)


def freeze_block(model, _, seed=0):
    model.block[2].requires_grad_(False)


def thaw(model, _, seed=0):
    model.block[2].requires_grad_(True)


def change(state, how):
    how(state.model, state.engine.optimizer, seed=state.rank)


def at_stage(stage, **more):
    return stage3(param_persistence_threshold=128, stage=stage, **more)


def change_oracle(oracle, how):
    how(oracle.master, oracle.optimizer)
    oracle.start = {key: value.clone() for key, value in oracle.master.state_dict().items()}


@pytest.mark.parametrize(
    "stage, team, tier",
    [(1, "none", "cpu"), (2, "world", "nvme"), (3, "none", "nvme"), (3, "world", "cpu")],
)
def test_changes_match_pytorch(launch, start_daemon, tmp_path, stage, team, tier):
    first = start_daemon("--nvme-dir", tmp_path / "a")
    start_daemon("--join", first.address, "--nvme-dir", tmp_path / "b")
    trainers, oracle = launch(2), Oracle(Language(), calm_adamw)
    config = at_stage(stage, offload_optimizer={"device": tier})
    together(trainers, remote.start, config, address=first.address, team=team)
    for step, how in enumerate([thaw, freeze_block, unfreeze, adapt, thaw, thaw]):
        together(trainers, change, how)
        change_oracle(oracle, how)
        assert [result.outcome for result in together(trainers, remote.step, step)] == [
            "applied"
        ] * 2
        oracle.step([tokens(step, rank) for rank in range(2)])
        masters = trainers[0].call(remote.masters)
        assert oracle.error(masters) < 1e-3
    assert_same(trainers[1].call(remote.local_weights), masters)
    assert first.job()["parameters"] == sum(p.numel() for p in oracle.master.parameters())


def test_an_unfrozen_16_bit_tensor_starts_from_its_weights(attach):
    config = at_stage(3) | {"bf16": {"enabled": True}}
    late, early = attach(Language(), config), Language()
    early.frozen.requires_grad_(True).bfloat16().float()
    early = attach(early, config)
    early.frozen.requires_grad_(False)
    for engine in (late, early):
        train(engine, [tokens(0)])
        engine.frozen.requires_grad_(True)
        train(engine, [tokens(1)])
    assert_same(late.full_state_dict(), early.full_state_dict())


def test_the_changed_job_is_what_the_changed_script_would_create(attach, start_daemon, tmp_path):
    def changed():
        model = Language(seed=3)
        optimizer = calm_adamw(model)
        unfreeze(model, optimizer)
        adapt(model, optimizer)
        return model, optimizer

    config = at_stage(3) | {"zerod": {"address": start_daemon().address, "job": "named"}}
    del config["optimizer"]
    model = Language()
    first = attach(model, config, optimizer=calm_adamw(model))
    train(first, [tokens(0)])
    saving = first.save_checkpoint(tmp_path, "before", wait=False)
    with zerod.connect(config["zerod"]["address"], "named").snapshot() as view:
        unfreeze(model, first.optimizer)
        adapt(model, first.optimizer)
        first.optimizer.param_groups[1]["lr"] = 0.004
        first.save_checkpoint(tmp_path)
        with pytest.raises(zerod.ZerodError, match="have changed"):
            view.state_dict()
    saving.wait()
    first.close()

    model, optimizer = changed()
    resumed = attach(model, config, optimizer=optimizer)
    model, optimizer = changed()
    loaded = attach(model, config | {"zerod": {}}, optimizer=optimizer)
    loaded.load_checkpoint(tmp_path)
    for engine in (resumed, loaded):
        assert engine.get_lr() == [0.01, 0.004]
        assert train(engine, [tokens(1)]).step == 2
    assert_same(resumed.full_state_dict(), loaded.full_state_dict())


def start_after(state, changes, gamma=0.9, **settings):
    state.model = Language(seed=state.rank + len(changes))
    optimizer = calm_adamw(state.model)
    for how in changes:
        how(state.model, optimizer, seed=7)
    config = at_stage(2) | {"zerod": settings}
    del config["optimizer"]
    state.engine, *_ = zerod.initialize(
        model=state.model,
        config=config,
        optimizer=optimizer,
        lr_scheduler=ExponentialLR(optimizer, gamma),
    )


def test_a_trainer_joins_a_changed_job_if_it_has_made_the_change(launch, start_daemon):
    daemon, oracle = start_daemon("--lease", "4s"), Oracle(Language(), calm_adamw)
    schedule = ExponentialLR(oracle.optimizer, 0.9)
    early, late = trainers = launch(2, alone=True)
    settings = {"address": daemon.address, "job": "shared", "elastic": True}
    early.call(start_after, [], **settings)
    early.call(change, adapt)
    change_oracle(oracle, adapt)
    early.call(remote.step, 0)

    refusal = late.submit(start_after, [], **settings).outcome()
    assert isinstance(refusal, zerod.ConfigError) and "block.0" in str(refusal)
    late.submit(start_after, [adapt], gamma=0.1, **settings)
    eventually(lambda: len(daemon.job()["trainers"]) == 2)
    assert early.call(remote.step, 1).trainers == 1
    late.result()
    assert together(trainers, remote.step, 2)[1].trainers == 2
    for step in range(3):
        oracle.step([tokens(step, 0)])
        schedule.step()
    assert oracle.error(late.call(remote.local_weights)) < 1e-3

    # The one that started with fewer groups may come back.
    freeze(early.pid)
    assert late.call(remote.step, 3).outcome == "void"
    early.signal(signal.SIGCONT)
    early.submit(remote.step, 3)
    eventually(lambda: len(daemon.job()["trainers"]) == 2)
    late.call(remote.step, 3)
    assert early.result().outcome == "void"
    assert together(trainers, remote.step, 4)[0].trainers == 2

    # The next takes the job's schedule too, from a state that knows of no added group.
    late.call(remote.close)
    late.submit(start_after, [adapt], gamma=0.2, **settings)
    eventually(lambda: len(daemon.job()["trainers"]) == 2)
    early.call(remote.step, 5)
    late.result()
    assert together(trainers, remote.step, 6)[1].lr == pytest.approx(0.01 * 0.9**6)


def step_in_vain(state):
    state.engine._connection.transfers.abandon("the test says so")
    return state.engine.step()


@pytest.mark.parametrize("steps", [0, 1])
def test_a_joiner_that_cannot_get_a_changed_jobs_schedule_is_refused_alone(
    launch, start_daemon, steps
):
    daemon = start_daemon()
    early, late = launch(2, alone=True)
    settings = {"address": daemon.address, "job": "shared", "elastic": True}
    early.call(start_after, [], **settings)
    for step in range(steps):
        early.call(remote.step, step)
    early.call(change, adapt)
    early.call(remote.backward, 1)
    late.submit(start_after, [adapt], **settings)
    eventually(lambda: len(daemon.job()["trainers"]) == 2)
    assert early.call(step_in_vain).outcome == "void"
    refusal = late.outcome()
    assert isinstance(refusal, zerod.ConfigError) and "finished no step" in str(refusal)
    assert early.call(remote.step, 1).outcome == "applied"


def test_a_change_that_does_not_fit_is_refused_and_loses_nothing(attach, start_daemon):
    model = Language()
    model.large = nn.Linear(2000, 2000).requires_grad_(False)
    config = at_stage(2) | {"zerod": {"address": start_daemon("--memory", "64MiB").address}}
    oracle, engine = Oracle(model, calm_adamw), attach(model, config)
    model.large.requires_grad_(True)
    with pytest.raises(zerod.ConfigError, match=r"needs 45\.8 MiB more on daemon .* free"):
        engine(tokens(0))
    model.large.requires_grad_(False)
    train(engine, [tokens(0)])
    oracle.step([tokens(0)])
    assert oracle.error(engine.full_state_dict()) < 1e-4


def test_the_budget_holds_while_the_state_moves(attach, start_daemon):
    daemon, model = start_daemon("--memory", "360MiB"), Heavy(20)
    model.weights[0].requires_grad_(False)
    engine = attach(model, at_stage(2) | {"zerod": {"address": daemon.address}})
    train(engine, [1.0])
    model.weights[0].requires_grad_(True)
    train(engine, [1.0])
    assert daemon.job()["parameters"] == 20 * 10**6
    assert resident_bytes(daemon.process.pid) < (360 + 100) * MIB


@pytest.mark.parametrize("team, message", [("none", "did not"), ("world", "the same call")])
def test_a_change_by_one_trainer_alone_is_refused(launch, clusters, team, message):
    trainers = launch(2)
    together(trainers, remote.start, at_stage(2), address=clusters[1], team=team)
    trainers[0].call(change, unfreeze)
    for trainer in trainers:
        trainer.submit(remote.step, 0)
    error = trainers[0].outcome()
    assert isinstance(error, zerod.ConfigError) and message in str(error)


def test_a_change_within_a_step_is_refused_until_it_is_undone(attach):
    engine = attach(Language(), at_stage(2) | {"gradient_accumulation_steps": 2})
    engine.backward(engine(tokens(0)))
    engine.step()
    engine.frozen.requires_grad_(True)
    with pytest.raises(zerod.ZerodError, match=r"frozen\.\w+ was unfrozen within a step"):
        engine.backward(engine(tokens(1)))
    engine.frozen.requires_grad_(False)
    engine.backward(engine(tokens(1)))
    assert engine.step().outcome == "applied"


def test_a_change_that_never_reached_the_job_does_not_lock_it(attach, start_daemon):
    config = at_stage(2) | {"zerod": {"address": start_daemon().address, "job": "named"}}
    engine = attach(Language(), config)
    train(engine, [tokens(0)])
    adapt(engine.module, engine.optimizer)
    engine.close()
    assert train(attach(Language(), config), [tokens(1)]).step == 2


def test_added_buffers_and_new_names_reach_checkpoints(attach, tmp_path, caplog):
    def changed(model, value):
        model.register_buffer("late", torch.full((2,), value))
        model.norm = nn.Sequential(model.norm)
        return model

    engine = attach(Language(), at_stage(3))
    changed(engine.module, 3.0)
    train(engine, [tokens(0)])
    engine.save_checkpoint(tmp_path)
    model = changed(Language(), 0.0)
    model.block.requires_grad_(False)
    other = attach(model, at_stage(2))
    other.load_checkpoint(tmp_path)
    assert_same(other.full_state_dict(), engine.full_state_dict())
    assert "the optimizer state of 'block.0.weight'" in caplog.text
