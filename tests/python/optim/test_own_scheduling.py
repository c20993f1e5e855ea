"""Scripts that step, replace or restore the scheduler themselves, as Lightning does."""

import pytest
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

import zerod
from oracle import ADAMW, DECAY, Language, Oracle, make_config, run_steps, tokens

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
