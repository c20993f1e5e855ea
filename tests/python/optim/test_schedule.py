import json
import math
from collections import Counter, defaultdict, deque
from functools import partial

import numpy as np
import pytest
import torch
from torch.optim import SGD, AdamW
from torch.optim import lr_scheduler as lrs

from zerod._base.tagged_json import decode, encode
from zerod._config import load_config
from zerod._optim.rules import hyperparameters
from zerod._optim.schedule import Schedule, build_scheduler, classes_of
from zerod.errors import ConfigError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STEPS = 20


class Countdown:
    """A factor with state of its own, beside an attribute that is code."""

    def __init__(self):
        self.calls = 0
        self.shape = math.sqrt

    def __call__(self, _):
        self.calls += 1
        return 1 / self.shape(self.calls)


class Wrapper(lrs.LRScheduler):
    """Keeps another scheduler among its attributes, as warm-up wrappers do."""

    def __init__(self, optimizer):
        self.inner = lrs.CosineAnnealingLR(optimizer, 30)
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch > 0:
            self.inner.step()
        return self.inner.get_last_lr()


SCHEDULERS = {
    "LambdaLR": partial(lrs.LambdaLR, lr_lambda=lambda step: min(1, step / 15)),
    "LambdaLR object": lambda o: lrs.LambdaLR(o, [Countdown(), Countdown()]),
    "LambdaLR numpy": partial(lrs.LambdaLR, lr_lambda=lambda step: np.cos(step / 30)),
    "MultiplicativeLR": partial(lrs.MultiplicativeLR, lr_lambda=lambda step: 0.9),
    "StepLR": partial(lrs.StepLR, step_size=3),
    "MultiStepLR": partial(lrs.MultiStepLR, milestones=[4, 13, 13]),
    "ConstantLR": partial(lrs.ConstantLR, total_iters=14),
    "LinearLR": partial(lrs.LinearLR, total_iters=14),
    "ExponentialLR": partial(lrs.ExponentialLR, gamma=0.9),
    "PolynomialLR": partial(lrs.PolynomialLR, total_iters=17, power=2),
    "CosineAnnealingLR": partial(lrs.CosineAnnealingLR, T_max=14),
    "CosineAnnealingWarmRestarts": partial(lrs.CosineAnnealingWarmRestarts, T_0=2, T_mult=2),
    "CyclicLR": partial(lrs.CyclicLR, base_lr=0.01, max_lr=1, step_size_up=3, mode="exp_range"),
    "CyclicLR function": partial(lrs.CyclicLR, base_lr=0.01, max_lr=1, scale_fn=lambda x: 1 / x),
    "OneCycleLR": partial(lrs.OneCycleLR, max_lr=1, total_steps=STEPS + 1),
    "ReduceLROnPlateau": partial(lrs.ReduceLROnPlateau, patience=3),
    "SequentialLR": lambda o: lrs.SequentialLR(
        o, [lrs.LambdaLR(o, lambda step: step / 13), lrs.MultiStepLR(o, [3])], [13]
    ),
    "ChainedScheduler": lambda o: lrs.ChainedScheduler(
        [lrs.LinearLR(o, total_iters=14), lrs.ExponentialLR(o, 0.9)]
    ),
}


def make_optimizer(kind=AdamW, rate=float):
    return kind([{"params": [torch.nn.Parameter(torch.ones(1))], "lr": rate(lr)} for lr in (1, 2)])


def through_json(value):
    return json.loads(json.dumps(value, allow_nan=False))


def trace(optimizer, scheduler, advance, steps):
    values = []
    for _ in range(steps):
        values.append(hyperparameters(optimizer))
        advance()
        if isinstance(scheduler, lrs.ReduceLROnPlateau):
            scheduler.step(1.0)
    return values


def config_with(scheduler=None):
    return load_config({"scheduler": scheduler}, world_size=1, environ={})


def test_every_pytorch_scheduler_is_covered():
    assert set(lrs.__all__) - {"LRScheduler"} <= set(SCHEDULERS)


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize(
    "new_optimizer",
    [
        make_optimizer,
        partial(make_optimizer, SGD),
        partial(make_optimizer, rate=partial(torch.tensor, dtype=torch.float32)),
    ],
    ids=["adam", "sgd", "tensor_lr"],
)
def test_resuming_halfway_gives_pytorchs_rate_at_every_step(name, new_optimizer):
    optimizer = new_optimizer()
    scheduler = SCHEDULERS[name](optimizer)

    def pytorch_step():
        optimizer.step()
        if name != "ReduceLROnPlateau":
            scheduler.step()

    expected = trace(optimizer, scheduler, pytorch_step, STEPS)
    assert expected[STEPS // 2] != expected[-1]

    actual, state = [], None
    for _ in range(2):
        optimizer = new_optimizer()
        scheduler = SCHEDULERS[name](optimizer)
        schedule = Schedule(optimizer, scheduler)
        schedule.load_state_dict(through_json(state or schedule.state_dict()))
        actual += trace(optimizer, scheduler, schedule.advance, STEPS // 2)
        state = schedule.state_dict()
    assert actual == expected


def test_a_scheduler_inside_another_is_resumed():
    old, new = make_optimizer(), make_optimizer()
    first, second = Schedule(old, Wrapper(old)), Schedule(new, Wrapper(new))
    trace(old, None, first.advance, 5)
    second.load_state_dict(through_json(first.state_dict()))
    assert trace(new, None, second.advance, 5) == trace(old, None, first.advance, 5)


def test_rates_set_by_hand_are_resumed():
    old, new = make_optimizer(), make_optimizer()
    parameters = new.param_groups[1]["params"]
    old.param_groups[1]["lr"] = 0.125
    Schedule(new, None).load_state_dict(through_json(Schedule(old, None).state_dict()))
    assert hyperparameters(new) == hyperparameters(old)
    assert new.param_groups[1]["params"] is parameters


def test_state_of_another_shape_is_refused():
    optimizer = make_optimizer()
    state = Schedule(optimizer, lrs.StepLR(optimizer, 1)).state_dict()
    with pytest.raises(ConfigError, match=r"StepLR.*LinearLR"):
        Schedule(optimizer, lrs.LinearLR(optimizer)).load_state_dict(state)
    with pytest.raises(ConfigError, match="2 optimizer groups"):
        Schedule(SGD([torch.nn.Parameter(torch.ones(1))]), None).load_state_dict(state)


@pytest.mark.parametrize(
    "value",
    [
        (1, [2.5, (None, True)]),
        {1: "a", (2, 3): {"$": "float"}},
        Counter([3, 3, 4]),
        {7},
        deque([1, 2], maxlen=2),
        [math.inf, -math.inf, math.nan],
        [np.float32(0.1), np.float64(0.1), np.int64(3), np.arange(3.0)],
        [torch.tensor(0.1), torch.tensor([[math.inf]], dtype=torch.bfloat16)],
    ],
    ids=repr,
)
def test_values_keep_their_types(value):
    assert repr(decode(through_json(encode(value)))) == repr(value)


def test_code_comes_from_the_fresh_value():
    saved = {"f": min, "counts": defaultdict(int, {1: 2})}
    loaded = decode(through_json(encode(saved)), {"f": max, "counts": defaultdict(int, {5: 5})})
    assert loaded == {"f": max, "counts": {1: 2}}
    assert loaded["counts"][9] == 0


def test_where_the_scheduler_comes_from(caplog):
    optimizer = make_optimizer()
    config = config_with({"type": "StepLR", "params": {"step_size": 7}})
    assert build_scheduler(config_with(), optimizer, None) is None
    assert build_scheduler(config, optimizer, None).step_size == 7
    assert not caplog.records
    mine = lrs.LinearLR(optimizer)
    assert build_scheduler(config, optimizer, mine) is mine
    assert '"scheduler" section has no effect' in caplog.text
    assert type(build_scheduler(config, optimizer, lrs.ConstantLR)) is lrs.ConstantLR
    assert build_scheduler(config, optimizer, SCHEDULERS["StepLR"]).step_size == 3


@pytest.mark.parametrize(
    ("section", "passed", "expected"),
    [
        (None, lrs.LinearLR(make_optimizer()), "another optimizer"),
        (None, lambda optimizer: None, "got a NoneType"),
        (None, "cosine", "got a str"),
        ({"type": "StepLR"}, None, "step_size"),
        ({"type": "StepLR", "params": {"step_size": 1, "gama": 1}}, None, "gama"),
        ({"type": "StepLR", "params": {"step_size": "auto"}}, None, 'step_size is "auto"'),
    ],
)
def test_bad_schedulers(section, passed, expected):
    with pytest.raises(ConfigError, match=expected):
        build_scheduler(config_with(section), make_optimizer(), passed)


def test_a_chain_is_named_with_all_its_parts():
    optimizer = SGD([torch.zeros(1, requires_grad=True)], lr=1)
    chain = lrs.ChainedScheduler([lrs.ExponentialLR(optimizer, 0.9) for _ in range(2)])
    assert classes_of(chain) == "ChainedScheduler(ExponentialLR, ExponentialLR)"
