import json
import random

import pytest

from zerod._config import LossScaleConfig
from zerod._optim.loss_scaler import LossScaler
from zerod.errors import NonFiniteGradient


def scales(scaler, steps):
    """The scale after each step: "." is clean and "x" overflows."""
    result = []
    for step in steps:
        scaler.update(step == "x", "head.weight")
        result.append(scaler.scale)
    return result


@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [
        ({}, ".......", [16, 16, 32, 32, 64, 64, 128]),
        ({}, "xxx", [16, 8, 4]),
        ({}, "x.x.x", [16, 16, 8, 8, 4]),
        ({}, "x...xx", [16, 16, 16, 32, 32, 16]),
        ({"consecutive_hysteresis": True}, "x.x.xx", [16, 16, 16, 16, 16, 8]),
        ({"hysteresis": 1, "minimum": 3}, "xxx", [8, 4, 3]),
    ],
)
def test_the_dynamic_scale(settings, steps, expected):
    scaler = LossScaler(LossScaleConfig(dynamic=True, initial=16, window=2, **settings))
    assert scales(scaler, steps) == expected


def test_overflow_at_the_minimum_warns_and_then_raises(caplog):
    scaler = LossScaler(LossScaleConfig(dynamic=True, initial=2))
    assert scales(scaler, "xx") == [2, 1]
    with pytest.raises(NonFiniteGradient, match=r"head\.weight"):
        scales(scaler, "x")
    assert scaler.state_dict()["skipped_in_a_row"] == 3
    assert [(r.levelname, "head.weight" in r.message) for r in caplog.records] == [
        ("WARNING", True)
    ] * 3


def test_a_static_scale_raises_on_the_twentieth_skip_in_a_row():
    config = LossScaleConfig(initial=128, window=2)
    scaler = LossScaler(config)
    assert set(scales(scaler, "x" * 19 + "....." + "x" * 19)) == {128}
    resumed = LossScaler(config)
    resumed.load_state_dict(scaler.state_dict())
    with pytest.raises(NonFiniteGradient, match=r"head\.weight.*20 steps"):
        scales(resumed, "x")


def test_resuming_at_every_step_changes_nothing():
    config = LossScaleConfig(dynamic=True, initial=2**40, window=3, hysteresis=3)
    steps = random.Random(0).choices("..x", k=100)
    state = LossScaler(config).state_dict()
    resumed = []
    for step in steps:
        scaler = LossScaler(config)
        scaler.load_state_dict(json.loads(json.dumps(state)))
        resumed += scales(scaler, step)
        state = scaler.state_dict()
    assert resumed == scales(LossScaler(config), steps)
    assert len(set(resumed)) > 3
