"""What a script can get wrong. Each case gets an error that says what to do."""

import argparse
import copy
import json

import pytest
import torch
from torch import nn

import zerod
from oracle import Dot, Language, Oracle, make_config, tokens, train


def shares_memory():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = nn.Parameter(model[0].weight.data.view(torch.float16)[:, :3])
    return model


def with_sparse_parameter():
    model = nn.Linear(2, 2)
    model.extra = nn.Parameter(torch.eye(2).to_sparse())
    return model


def with_buffer(value):
    model = nn.Linear(2, 2)
    model.register_buffer("extra", value)
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (shares_memory, "0.weight and 1.weight are different tensors in the same memory"),
        (lambda: nn.Linear(2, 2).double(), "'weight': it is float64"),
        (lambda: nn.Linear(2, 2, device="meta"), "weight is on the meta device"),
        (lambda: nn.LazyLinear(2), "weight is not initialized yet"),
        (lambda: nn.Linear(2, 2).requires_grad_(False), "nothing to train"),
        (with_sparse_parameter, "extra is not a plain dense tensor"),
        (lambda: with_buffer(torch.zeros(2, dtype=torch.uint16)), "'extra' is uint16"),
        (lambda: "gpt2", "model= must be a torch.nn.Module"),
    ],
)
def test_models_that_cannot_be_trained(attach, model, message):
    with pytest.raises(zerod.ConfigError, match=message):
        attach(model())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"address": "nowhere"}, "'nowhere' is not an address"),
        ({"min_trainers": 2}, "set zerod.job"),
        ({"job": "a\nb"}, "control characters"),
        ({"transport": "carrier pigeon"}, "zerod.transport"),
    ],
)
def test_wrong_settings(attach, settings, message):
    with pytest.raises(zerod.ConfigError, match=message):
        attach(nn.Linear(2, 2), make_config(zerod=settings))


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"WORLD_SIZE": "two"}, 'WORLD_SIZE is "two"'),
        ({"WORLD_SIZE": "2"}, "RANK is not set"),
        ({"WORLD_SIZE": "2", "RANK": "2"}, "RANK is 2, but WORLD_SIZE is 2"),
        ({"WORLD_SIZE": "2", "RANK": "1"}, "cannot find each other"),
    ],
)
def test_wrong_launches(monkeypatch, environ, message):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(zerod.ConfigError, match=message):
        zerod.initialize(model=nn.Linear(2, 2), config=make_config())


def test_the_configuration_may_come_from_the_arguments(tmp_path, clusters):
    path = tmp_path / "ds_config.json"
    path.write_text(json.dumps(make_config(zerod={"address": clusters[1]})))
    arguments = argparse.Namespace(deepspeed_config=str(path))
    engine, optimizer, loader, scheduler = zerod.initialize(arguments, Language())
    assert (optimizer, loader, scheduler) == (engine.optimizer, None, None)
    assert train(engine, [tokens(0)]).outcome == "applied"
    assert engine.norm is engine.module.norm
    engine.close()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (
            lambda engine: engine.optimizer.add_param_group({"params": [torch.ones(1)]}),
            "not a parameter of the model",
        ),
        (copy.deepcopy, "cannot be copied"),
        (lambda engine: engine.backward(torch.ones(2)), "a tensor of one element"),
        (lambda engine: engine.close(), "the engine is closed"),
    ],
)
def test_misuse_of_an_engine(attach, misuse, message):
    engine = attach(Language())
    with pytest.raises(zerod.ZerodError, match=message):
        misuse(engine)
        engine.step()


def test_a_bad_learning_rate_is_refused_and_the_step_can_be_repeated(attach):
    engine = attach(Dot(w=torch.zeros(1)), make_config(1, optimizer=("SGD", {"lr": 1}), clip=0))
    engine.backward(engine({"w": torch.ones(1)}))
    engine.optimizer.param_groups[0]["lr"] = float("nan")
    with pytest.raises(zerod.ConfigError, match="parameter group 0: lr is nan"):
        engine.step()
    engine.optimizer.param_groups[0]["lr"] = 2
    assert engine.step().outcome == "applied"
    assert engine.module.w.item() == -2


@pytest.mark.parametrize("stage", [1, 2])
def test_a_backward_that_fails_half_way_is_never_applied(attach, caplog, stage):
    def fail(_):
        raise MemoryError

    model = Language()
    oracle, engine = Oracle(model), attach(model, make_config(stage, accumulation=2))
    with model.embedding.weight.register_hook(fail), pytest.raises(MemoryError):
        engine.backward(engine(tokens(9)))
    assert train(engine, [tokens(8)]).outcome == "void"
    assert "backward stopped half way with MemoryError" in caplog.text
    assert train(engine, [tokens(0)]).step == 1
    oracle.step([tokens(0)])
    assert oracle.error(engine.full_state_dict()) < 1e-4


def test_a_closed_engine_gives_back_a_plain_model(attach):
    model = Language()
    engine = attach(model)
    train(engine, [tokens(0)])
    engine.close()
    engine(tokens(1)).backward()
    assert model.norm.weight.grad is not None
    before = model.norm.weight.clone()
    torch.optim.SGD(model.parameters()).step()
    assert not torch.equal(model.norm.weight, before)
