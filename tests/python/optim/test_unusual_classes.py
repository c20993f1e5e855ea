"""Users' optimizers that couple some of their tensors, or keep values in unusual places."""

import itertools
import random
from functools import partial
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn, optim

import zerod
from other_optimizers import MAKERS
from programs import Run, Small, assert_alike, assert_close, in_pytorch, in_zerod, plain_config
from zerod._optim.combined import parameters_of


def with_gradients(optimizer):
    return [each for each in parameters_of(optimizer) if each.grad is not None]


class LimitsLargeTensors(optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_([p for p in with_gradients(self) if p.numel() > 200], 0.01)
        super().step()


class LimitsMatricesLater(optim.SGD):
    calls = 0

    def step(self):
        self.calls += 1
        if self.calls > 5:
            nn.utils.clip_grad_norm_([p for p in with_gradients(self) if p.dim() == 2], 0.01)
        super().step()


class LimitsGroups(optim.SGD):
    def step(self):
        for group in self.param_groups:
            nn.utils.clip_grad_norm_(group["params"], group.get("max_norm", torch.inf))
        super().step()


class CountsInFirstState(optim.SGD):
    def step(self):
        state = self.state[parameters_of(self)[0]]
        state["calls"] = state.get("calls", 0) + 1
        for each in with_gradients(self):
            each.data.sub_(each.grad, alpha=0.3 / state["calls"])


class Lookahead(optim.SGD):
    """Every fifth step pulls back even the parameters that have no gradient."""

    calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for each in with_gradients(self):
            self.state[each].setdefault("slow", each.clone())
        super().step()
        for each, state in self.state.items() if self.calls % 5 == 0 else ():
            each.copy_(state["slow"].lerp_(each, 0.5))


class TakesRates(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.array, self.count, self.random = numpy.zeros(1), itertools.count(1), random.Random(0)
        self.control = SimpleNamespace(factor=1.0, calls=0)

    def step(self):
        self.array += 1
        self.control.calls += 1
        rate = self.random.random() / next(self.count) / float(self.array[0])
        self.param_groups[0]["lr"] = rate * self.control.factor
        super().step()


def make(kind, model):
    if kind is not LimitsGroups:
        return kind(model.parameters())
    *alone, first, second = sorted(parameters_of(optim.SGD(model.parameters())), key=torch.numel)
    groups = [{"params": [each]} for each in alone]
    return kind([*groups, {"params": [first, second], "max_norm": 0.01}])


def faster(run):
    for group in run.optimizer.param_groups:
        group["lr"] = 0.3


def eight_steps(run):
    faster(run)
    run.steps(8)


def without_a_branch_at_the_fifth(drops, run):
    faster(run)
    run.steps(4)
    run.optimizer.zero_grad()
    run.loss(branches=drops).backward()
    run.model.branch.zero_grad()
    run.optimizer.step()
    run.steps(1)


def changing_its_control(run):
    control = run.optimizer.control
    run.steps(2)
    control.factor = 0.1
    run.steps(2)
    run.see(control.calls)


def test_each_matches_pytorch_on_two_ranks(clusters, launch):
    coupled = LimitsLargeTensors, LimitsMatricesLater, LimitsGroups, CountsInFirstState
    cases = [(kind, eight_steps) for kind in coupled] + [(TakesRates, changing_its_control)]
    cases += [(Lookahead, partial(without_a_branch_at_the_fifth, drops)) for drops in (False, True)]
    trainers = launch(2)
    for kind, program in cases:
        assert_alike(program, plain_config(2, clusters[2]), partial(make, kind), trainers)


class CountsInItsClass(optim.SGD):
    calls = 0

    def step(self):
        CountsInItsClass.calls += 1


class HoldsAGenerator(optim.SGD):
    def __init__(self, parameters):
        super().__init__(parameters)
        self.rates = (1 / step for step in itertools.count(1))

    def step(self):
        next(self.rates)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (CountsInItsClass, r"it changes CountsInItsClass\.calls"),
        (HoldsAGenerator, "it holds a generator"),
        (CountsInFirstState, "leave frozen ones out"),
    ],
)
def test_values_that_would_be_lost_are_refused(clusters, kind, message):
    def frozen_first(model):
        model.first.requires_grad_(False)
        return kind(model.parameters())

    with pytest.raises(zerod.ConfigError, match=message):
        in_zerod(None, eight_steps, plain_config(2, clusters[2]), frozen_first)
    assert CountsInItsClass.calls == 0


def test_blank_state_of_a_frozen_parameter_is_no_obstacle(clusters):
    class Eager(optim.SGD):
        def step(self):
            for each in parameters_of(self):
                self.state[each].setdefault("step", 0)
            super().step()

    assert_alike(eight_steps, plain_config(2, clusters[2]), partial(make, Eager))


def _load_and_save(folder, run):
    run.steps(1)
    run.optimizer.load_state_dict(run.optimizer.state_dict())
    if run.engine is not None:
        run.engine.save_checkpoint(folder)
    run.steps(1)


def test_a_class_with_a_load_of_its_own_can_be_saved_after_that(clusters, launch, tmp_path):
    program, config = partial(_load_and_save, tmp_path), plain_config(2, clusters[2])
    assert_alike(program, config, MAKERS["bitsandbytes"], launch(2), tolerance=2e-3)


def test_a_checkpoint_has_an_attribute_that_was_edited(clusters, tmp_path):
    def program(run):
        run.steps(3)
        run.optimizer.calls = 0
        if run.engine is not None:
            run.engine.save_checkpoint(tmp_path)
            run.engine.load_checkpoint(tmp_path)
        run.steps(2)

    assert_alike(program, plain_config(2, clusters[2]), MAKERS["own"])


def _restart_at_the_average(run):
    for each in with_gradients(run.optimizer):
        run.optimizer.state[each]["z"].copy_(each.data)


@pytest.mark.parametrize(
    "edit",
    [
        _restart_at_the_average,
        lambda run: run.optimizer.state.clear(),
        lambda run: run.optimizer.param_groups[0].update(betas=(0.6, 0.99)),
    ],
    ids=["state", "clear", "betas"],
)
def test_schedule_free_takes_what_has_changed_during_an_evaluation(clusters, edit):
    def program(run):
        run.optimizer.train()
        run.steps(4)
        run.optimizer.eval()
        edit(run)
        run.optimizer.train()
        run.steps(2)

    assert_alike(program, plain_config(2, clusters[2]), MAKERS["schedule-free"])


@pytest.mark.parametrize("source", ["job", "job and save", "periodic save", "another schedule"])
def test_schedule_free_resumes_after_a_run_that_has_ended_in_an_evaluation(
    tmp_path, clusters, source
):
    def start(has_scheduler):
        model = Small()
        optimizer = MAKERS["schedule-free"](model)
        constant = optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1) if has_scheduler else None
        engine, *_ = zerod.initialize(
            model=model, optimizer=optimizer, lr_scheduler=constant, config=config
        )
        return Run(model, optimizer, [0], engine)

    def steps(count, run):
        run.optimizer.train()
        run.steps(count)

    config = plain_config(2, None, checkpoint={"dir": str(tmp_path), "every_steps": 4})
    if source.startswith("job"):
        config = plain_config(2, clusters[2], job=source.replace(" ", "-"))
    steps(4, run := start(has_scheduler=True))
    run.optimizer.eval()
    if source == "job and save":
        run.engine.save_checkpoint(tmp_path)
    run.engine.close()
    run = start(has_scheduler=source != "another schedule")
    if not source.startswith("job"):
        run.engine.load_checkpoint(tmp_path)
    run.skip_batches(4)
    steps(2, run)
    assert_close(run.result(), in_pytorch(partial(steps, 6), MAKERS["schedule-free"]))
    run.engine.close()
