"""Plain loops, `.grad`, `optimizer.state` and other optimizers in a CUDA trainer."""

import copy

import pytest
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from harness import STEP_TIMEOUT_S, core
from other_optimizers import MAKERS
from programs import adamw, assert_alike, plain_config


def every_habit(run):
    first, second = run.model.first.weight, run.model.second.weight
    for _ in range(3):
        run.loss().backward()
        run.optimizer.zero_grad()
        run.loss().backward()
        clip_grad_value_(run.parameters, 0.02)
        run.loss().backward()
        run.see(clip_grad_norm_(run.parameters, 0.1), first.grad)
        second.grad[0] = 0.01
        run.optimizer.step()
        run.optimizer.zero_grad()
        for value in run.optimizer.state[first].values():
            if getattr(value, "shape", None) == first.shape:
                run.see(value.mul_(0.5))
    run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
    run.steps(1)


@pytest.mark.parametrize(
    "name, stage, settings",
    [
        core("AdamW", 2, {}),
        core("NAdam", 3, {}),
        ("AdamW", 1, {"cuda_ipc": False}),
        ("own", 2, {"transport": "grpc"}),
        ("limited", 0, {}),
    ],
)
def test_a_plain_loop_matches_pytorch(daemon, name, stage, settings):
    config = plain_config(stage, daemon.address, step_timeout_s=STEP_TIMEOUT_S, **settings)
    assert_alike(every_habit, config, MAKERS.get(name, adamw), tolerance=1e-4)
