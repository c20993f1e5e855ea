import re

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

from deployed import CHECKOUT
from zerod._config import load_config
from zerod._optim.builder import build_optimizer
from zerod._optim.rules import hyperparameters, rules_of
from zerod.errors import ConfigError
from zerod.ops.lamb import FusedLamb

ADAM_DEFAULTS = {
    "lr": 1e-3,
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "decoupled_weight_decay": True,
    "bias_correction": True,
    "maximize": False,
}


@pytest.fixture
def model():
    return nn.Linear(3, 2)


def build(model, kind=None, params=None, *, parameters=None, optimizer=None):
    source = {"optimizer": {"type": kind, "params": params}} if kind else {}
    config = load_config(source, world_size=1, environ={})
    return build_optimizer(config, model, parameters, optimizer)


@pytest.mark.parametrize(
    ("kind", "params", "differences"),
    [
        ("Adam", {}, {}),
        ("AdamW", {}, {}),
        ("Adam", {"adam_w_mode": False}, {"decoupled_weight_decay": False}),
        ("AdamW", {"adam_w_mode": False}, {}),
        ("Adam", {"torch_adam": True}, {"weight_decay": 0.01}),
        ("Adam", {"torch_adam": True, "adam_w_mode": False}, {"decoupled_weight_decay": False}),
        ("Adam", {"bias_correction": False}, {"bias_correction": False}),
        ("Adam", {"betas": [0, 0.5], "lr": 1}, {"beta1": 0, "beta2": 0.5, "lr": 1}),
    ],
)
def test_adam_from_json_has_deepspeeds_meaning(model, kind, params, differences):
    optimizer = build(model, kind, params)
    assert hyperparameters(optimizer) == [ADAM_DEFAULTS | differences]
    assert rules_of(optimizer) == [("adam", ["exp_avg", "exp_avg_sq"])]


def test_sgd_has_a_slot_only_with_momentum(model):
    assert rules_of(build(model, "SGD")) == [("sgd", [])]
    groups = iter([{"params": [model.weight]}, {"params": [model.bias], "momentum": 0.5}])
    optimizer = build(model, "SGD", {"lr": 0.1, "dampening": 0.2}, parameters=groups)
    assert rules_of(optimizer) == [("sgd", ["momentum_buffer"])] * 2
    shared = {"lr": 0.1, "dampening": 0.2, "weight_decay": 0, "nesterov": False, "maximize": False}
    assert hyperparameters(optimizer) == [shared | {"momentum": 0}, shared | {"momentum": 0.5}]


@pytest.mark.parametrize("struct", ["Adam", "Sgd", "Lion", "Adagrad", "Lamb", "RmsProp"])
def test_hyperparameters_are_the_fields_of_the_cpp_struct(model, struct):
    header = (CHECKOUT / "common/include/zerod/optimizer.h").read_text()
    body = header.split(f"struct {struct} {{")[1].split("};")[0]
    fields = {name: kind for kind, name in re.findall(r"(double|bool) (\w+) =", body)}
    [values] = hyperparameters(build(model, struct))
    spelling = {float: "double", bool: "bool"}
    assert {name: spelling[type(value)] for name, value in values.items()} == fields


def test_a_passed_optimizer_wins_and_stays_live(model, caplog):
    mine = Adam(model.parameters(), lr=torch.tensor(0.5), weight_decay=0.1)
    assert build(model, "SGD", optimizer=mine) is mine
    assert '"optimizer" section has no effect' in caplog.text
    mine.param_groups[0]["lr"].fill_(0.25)
    changes = {"lr": 0.25, "weight_decay": 0.1, "decoupled_weight_decay": False}
    assert hyperparameters(mine) == [ADAM_DEFAULTS | changes]


def test_a_callable_gets_the_parameters(model):
    optimizer = build(model, parameters=iter([model.bias]), optimizer=AdamW)
    assert optimizer.param_groups[0]["params"] == [model.bias]
    assert hyperparameters(optimizer) == [ADAM_DEFAULTS | {"weight_decay": 0.01}]


@pytest.mark.parametrize("name", ["FusedAdam", "DeepSpeedCPUAdam"])
def test_deepspeeds_classes_are_known_by_name(model, name):
    def lookalike(module):
        kind = type(name, (torch.optim.Optimizer,), {"__module__": module, "adam_w_mode": 0})
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
        return kind(model.parameters(), defaults | {"bias_correction": False})

    optimizer = build(model, optimizer=lookalike("deepspeed.ops.adam"))
    changes = {"decoupled_weight_decay": False, "bias_correction": False}
    assert hyperparameters(optimizer) == [ADAM_DEFAULTS | changes]
    assert rules_of(build(model, optimizer=lookalike("mine"))) == [("assign", [])]


def with_another_step(parameters):
    optimizer = Adam(parameters)
    optimizer.step = print
    return optimizer


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (lambda parameters: FusedLamb(parameters, eps_inside_sqrt=True), "eps_inside_sqrt"),
        (lambda parameters: FusedLamb(parameters, max_grad_norm=1), "max_grad_norm=1"),
        ("AdamW", "must be a torch.optim.Optimizer, .* got a str"),
        (lambda parameters: FusedLamb(parameters, amsgrad=True), "amsgrad"),
        (lambda parameters: SGD(parameters, differentiable=True), "differentiable"),
        (with_another_step, "step method of this Adam was replaced"),
        (lambda parameters: SGD(parameters * 2), "weight is in the optimizer's groups twice"),
        (lambda _: SGD([nn.Parameter(torch.ones(7))]), r"\(7,\) that is not a parameter"),
    ],
)
def test_optimizers_that_cannot_run(model, optimizer, expected):
    with pytest.raises(ConfigError, match=expected):
        build(model, optimizer=optimizer)


def test_bad_parameters_and_arguments(model):
    for parameters, expected in [
        (iter([]), "no parameters"),
        (model.weight, "not a Parameter"),
        ([{"params": [model.bias]}, {"params": [model.bias]}], "more than one parameter group"),
    ]:
        with pytest.raises(ConfigError, match=expected):
            build(model, "Adam", parameters=parameters)
    with pytest.raises(ConfigError, match="Nesterov"):
        build(model, "SGD", {"nesterov": True})
