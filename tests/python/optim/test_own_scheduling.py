"""Scripts that step, replace or restore the scheduler themselves, as Lightning does."""

import warnings
from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import (
    CosineAnnealingWarmRestarts,
    ExponentialLR,
    LambdaLR,
    ReduceLROnPlateau,
)

import zerod
from oracle import ADAMW, DECAY, Language, Oracle, make_config, run_steps, tokens
from programs import Run, Small, adamw, plain_config

GAMMA = DECAY["params"]["gamma"]


def scheduled_oracle(steps):
    oracle = Oracle(Language())
    scheduler = ExponentialLR(oracle.optimizer, GAMMA)
    for step in range(steps):
        oracle.step([tokens(step, 0), tokens(step, 1)])
        scheduler.step()
    return oracle


def step_with(engine, scheduler, steps):
    for step in steps:
        run_steps(engine, [step])
        scheduler.step()


def test_a_detached_scheduler_is_stepped_and_restored_by_the_script(attach, tmp_path):
    def start(seed):
        engine = attach(Language(seed), make_config(scheduler=DECAY))
        scheduler, engine.lr_scheduler = engine.lr_scheduler, None
        return engine, scheduler

    engine, scheduler = start(seed=0)
    step_with(engine, scheduler, range(2))
    engine.save_checkpoint(tmp_path)
    resumed, restored = start(seed=1)
    resumed.load_checkpoint(tmp_path, load_lr_scheduler_states=False)
    restored.load_state_dict(scheduler.state_dict())
    step_with(resumed, restored, range(2, 4))
    assert scheduled_oracle(4).error(resumed.full_state_dict()) < 1e-4


def test_a_job_whose_scheduler_was_detached_resumes_with_its_rates(attach):
    config = make_config(scheduler=DECAY, zerod={"job": "detached"})
    engine = attach(Language(), config)
    scheduler, engine.lr_scheduler = engine.lr_scheduler, None
    step_with(engine, scheduler, range(2))
    engine.close()
    resumed = attach(Language(seed=1), config)
    scheduler, resumed.lr_scheduler = resumed.lr_scheduler, None
    step_with(resumed, scheduler, range(2, 4))
    assert scheduled_oracle(4).error(resumed.full_state_dict()) < 1e-4


@pytest.mark.parametrize("source", ["job", "checkpoint"])
def test_a_scheduler_that_is_assigned_later_is_stepped_and_resumed(attach, tmp_path, source):
    def start(seed):
        settings = {"job": "assigned"} if source == "job" else {}
        engine = attach(Language(seed), make_config(zerod=settings))
        engine.lr_scheduler = LambdaLR(engine.optimizer, lambda step: GAMMA**step)
        return engine

    engine = start(seed=0)
    run_steps(engine, range(2))
    engine.save_checkpoint(tmp_path)
    engine.close()
    resumed = start(seed=1)
    if source == "checkpoint":
        resumed.load_checkpoint(tmp_path)
    run_steps(resumed, range(2, 4))
    assert scheduled_oracle(4).error(resumed.full_state_dict()) < 1e-4


def test_the_scheduler_of_another_optimizer_is_refused(attach):
    engine = attach(Language())
    with pytest.raises(zerod.ConfigError, match="belongs to another optimizer"):
        engine.lr_scheduler = ExponentialLR(Oracle(Language()).optimizer, GAMMA)
    assert engine.lr_scheduler is None


def test_a_periodic_checkpoint_gives_the_next_steps_rate_without_its_scheduler(attach, tmp_path):
    periodic = {"address": None, "checkpoint": {"dir": str(tmp_path), "every_steps": 2}}
    engine = attach(Language(), make_config(scheduler=DECAY, zerod=periodic))
    run_steps(engine, range(2))
    engine.close()
    resumed = attach(Language(seed=1), make_config(scheduler=DECAY))
    resumed.load_checkpoint(tmp_path, load_lr_scheduler_states=False)
    assert resumed.get_lr() == [pytest.approx(ADAMW["lr"] * GAMMA**2)]
    assert resumed.lr_scheduler.last_epoch == 0


def _after_an_evaluation(run, scheduler, step):
    if step % 2 == 0:
        with torch.no_grad():
            run.loss()
        scheduler.step()


def _after_another_pass(run, scheduler, _):
    """A GAN's loop runs the discriminator again before it steps the schedulers."""
    run.loss().backward()
    scheduler.step()


def _with_a_cut_after_an_evaluation(run, scheduler, step):
    scheduler.step()
    with torch.no_grad():
        run.loss()
    run.optimizer.param_groups[0]["lr"] /= step


_HALVING = partial(ExponentialLR, gamma=0.5)
# Each has a scheduler, and what a plain loop does with it after a step.
PLAIN_SCHEDULES = {
    "by epochs": (_HALVING, _after_an_evaluation),
    "late": (_HALVING, _after_another_pass),
    "with cuts": (_HALVING, _with_a_cut_after_an_evaluation),
    "irregular": (_HALVING, lambda _, scheduler, step: step in (1, 4) and scheduler.step()),
    "by a metric": (
        partial(ReduceLROnPlateau, patience=0),
        lambda _, scheduler, step: scheduler.step(step),
    ),
    "by fractions": (
        partial(CosineAnnealingWarmRestarts, T_0=2),
        lambda _, scheduler, step: scheduler.step(step / 3),
    ),
}


def _start_plain(name, config):
    model = Small()
    engine, optimizer, _, scheduler = zerod.initialize(
        model=model, optimizer=adamw(model), lr_scheduler=PLAIN_SCHEDULES[name][0], config=config
    )
    return Run(model, optimizer, [0], engine), scheduler


def _where(run, scheduler):
    return run.engine.global_steps, run.engine.get_lr(), scheduler.last_epoch


@pytest.mark.parametrize("name", PLAIN_SCHEDULES)
def test_a_plain_loops_periodic_saves_have_its_scheduler_where_it_was(tmp_path, name):
    config = plain_config(2, None, checkpoint={"dir": str(tmp_path), "every_steps": 1, "keep": 9})
    run, scheduler = _start_plain(name, config)
    expected = []
    for step in range(1, 5):
        run.steps(1)
        PLAIN_SCHEDULES[name][1](run, scheduler, step)
        expected.append(_where(run, scheduler))
    run.engine.close()
    run, scheduler = _start_plain(name, plain_config(2, None))
    for where in expected:
        run.engine.load_checkpoint(tmp_path, f"global_step{where[0]}")
        assert _where(run, scheduler) == where
    run.engine.close()


@pytest.mark.parametrize("name", PLAIN_SCHEDULES)
def test_a_plain_loop_that_crashes_in_any_step_has_its_scheduler_where_it_was(clusters, name):
    config, expected = plain_config(2, clusters[2], job=name.replace(" ", "-")), None
    for step in range(1, 6):
        run, scheduler = _start_plain(name, config)
        assert expected in (None, _where(run, scheduler))
        run.steps(1)
        PLAIN_SCHEDULES[name][1](run, scheduler, step)
        expected = _where(run, scheduler)
        run.loss()
        run.engine._connection.close()  # As if it had crashed.


def test_a_scheduler_that_is_stepped_before_the_optimizer_is_not_saved_ahead(tmp_path):
    config = plain_config(2, None, checkpoint={"dir": str(tmp_path), "every_steps": 2})
    run, scheduler = _start_plain("irregular", config)
    for _ in range(3):
        run.optimizer.zero_grad()
        run.loss().backward()
        with warnings.catch_warnings(action="ignore"):
            scheduler.step()
        run.optimizer.step()
    run.engine.load_checkpoint(tmp_path)
    assert _where(run, scheduler) == (2, [0.01 / 4], 2)
    run.engine.close()


def _play(calls, run, scheduler, rates):
    """Makes the calls, which are named by letters. "w" changes the decay as a script may."""
    group = run.optimizer.param_groups[0]
    for call in calls:
        if call == "s":
            with warnings.catch_warnings(action="ignore"):
                scheduler.step()
        elif call == "w":
            group["weight_decay"] = run.engine.global_steps / 10
        elif call == "b":
            run.optimizer.zero_grad()
            run.loss().backward()
        else:
            run.optimizer.step()
            rates.append((group["lr"], group["weight_decay"]))


@pytest.mark.parametrize("crashes", [True, False])
@pytest.mark.parametrize(
    ("once", "each_step"), [("", "sbo"), ("", "bso"), ("s", "bos"), ("sss", "bwos")]
)
def test_a_scheduler_that_is_stepped_first_is_not_resumed_ahead(clusters, once, each_step, crashes):
    """A script that calls it only `once` before its first step must not be resumed behind."""
    run, scheduler = _start_plain("irregular", plain_config(2, clusters[2]))
    _play(once + each_step * 6, run, scheduler, expected := [])
    run.engine.close()
    config, rates = plain_config(2, clusters[2], job=f"first-{once}-{each_step}-{crashes}"), []
    until_step = each_step.partition("o")[0]
    for calls in (once + each_step * 2, each_step + until_step, "", until_step, each_step * 3):
        run, scheduler = _start_plain("irregular", config)
        _play(calls, run, scheduler, rates)
        (run.engine._connection if crashes else run.engine).close()
    assert rates == expected


def test_a_script_that_has_stepped_its_scheduler_once_at_first_is_resumed_at_once(clusters):
    config = plain_config(2, clusters[2], job="once-at-first")
    run, scheduler = _start_plain("irregular", config)
    _play("s" + "bos" * 2, run, scheduler, [])
    expected = _where(run, scheduler)
    run.engine.close()
    run, scheduler = _start_plain("irregular", config)
    assert _where(run, scheduler) == expected
    run.engine.close()


def test_the_engines_own_call_is_never_taken_back(attach):
    for step in range(4):
        engine = attach(Language(), make_config(scheduler=DECAY, zerod={"job": "one-at-a-time"}))
        assert engine.lr_scheduler.last_epoch == step
        run_steps(engine, [step])
        engine.close()
