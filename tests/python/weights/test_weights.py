"""Buffers, and weights that are read, loaded or edited after initialize."""

import copy
import mmap
import warnings

import pytest
import torch
from torch import nn

import remote
import zerod
from oracle import Dot, Language, Oracle, assert_same, make_config, tokens, train
from processes import together


class Normed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(3), nn.Linear(3, 1))
        self.register_buffer("last_mean", torch.zeros(3))
        self.register_buffer("mask", torch.tensor([True, False]))
        self.register_buffer("wide", torch.ones(1).expand(4))
        self.register_buffer("scratch", torch.zeros(1), persistent=False)

    def forward(self, inputs):
        self.last_mean = inputs.mean(0)
        self.scratch = inputs.flatten()
        return super().forward(inputs).square().mean()


def test_buffers_come_from_the_first_trainer(launch, clusters):
    torch.manual_seed(0)
    model, trainers = Normed(), launch(2)
    together(trainers, remote.start, model=model, address=clusters[2])
    for step in range(3):
        batches = [torch.randn(5, 3) + rank for rank in range(2)]
        trainers[1].submit(remote.step_on, [batches[1]])
        assert trainers[0].call(remote.step_on, [batches[0]]).step == step + 1
        trainers[1].result()
        model(batches[0])
    expected = {name: value for name, value in model.named_buffers() if name != "scratch"}
    for state in [*together(trainers, remote.local_weights), trainers[1].call(remote.masters)]:
        assert_same({name: state[name] for name in expected}, expected)


def test_full_state_dict_is_a_copy_with_every_name(attach):
    model = Language()
    engine = attach(model, make_config(bf16={"enabled": True}))
    state = engine.full_state_dict()
    expected = Language()
    expected.frozen.bfloat16()
    assert_same(state, expected.state_dict())
    assert state["head.weight"].dtype == torch.float32
    train(engine, [tokens(0)])
    assert_same(state, expected.state_dict())


EDITS = {
    "no_grad": lambda model: torch.no_grad()(lambda: model.norm.weight.mul_(0.5))(),
    "data": lambda model: model.embedding.weight.data[-1].add_(1),
    "new_data": lambda model: setattr(model.norm.bias, "data", torch.ones(128)),
    "unused": lambda model: model.unused.bias.data.zero_(),
    "frozen": lambda model: model.frozen.weight.data.neg_(),
    "buffer": lambda model: model.offset.add_(1),
    "module_load": lambda model: model.load_state_dict(Language(seed=9).state_dict()),
}


def edit(state, name):
    EDITS[name](state.model)


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_reaches_the_masters(launch, clusters, name):
    trainers, oracle = launch(2), Oracle(Language())
    together(trainers, remote.start, address=clusters[2])
    for step in range(3):
        if step == 1:
            together(trainers, edit, name)
            oracle.start = copy.deepcopy(oracle.master.state_dict())
            EDITS[name](oracle.master)
            assert oracle.error(trainers[1].call(remote.masters)) < 1e-3
            oracle.start = copy.deepcopy(oracle.master.state_dict())
        assert {result.outcome for result in together(trainers, remote.step, step)} == {"applied"}
        oracle.step([tokens(step, 0), tokens(step, 1)])
    together(trainers[:1], remote.close)
    assert oracle.error(trainers[1].call(remote.masters)) < 1e-4


def test_an_edit_by_one_trainer_reaches_all_and_voids_that_step(launch, clusters):
    trainers = launch(2)
    together(trainers, remote.start, address=clusters[2])
    trainers[1].call(edit, "no_grad")
    assert [result.outcome for result in together(trainers, remote.step, 0)] == ["void"] * 2
    assert "'norm.weight' was changed by some trainers, but not by" in trainers[0].call(remote.log)
    expected = Language()
    EDITS["no_grad"](expected)
    for weights in together(trainers, remote.local_weights):
        assert_same(weights, expected.state_dict())
    assert [result.step for result in together(trainers, remote.step, 0)] == [1, 1]


def add_own_rank(state):
    state.model.frozen.bias.data.add_(1 + state.rank)


def test_edits_that_differ_are_overruled_with_a_warning(launch, clusters):
    trainers = launch(2)
    together(trainers, remote.start, address=clusters[1])
    together(trainers, add_own_rank)
    together(trainers, remote.step, 0)
    logs = together(trainers, remote.log)
    assert ["changed frozen.bias in different ways" in log for log in logs] == [False, True]
    expected = Language().frozen.bias + 1
    assert torch.equal(trainers[1].call(remote.local_weights)["frozen.bias"], expected)


def edit_on_rank_0_and_train(state):
    for step in range(30):
        if state.rank == 0:
            add_own_rank(state)
        remote.step(state, step)


def test_a_run_whose_every_step_is_void_ends_with_an_error(launch, clusters):
    trainers = launch(2)
    together(trainers, remote.start, address=clusters[1])
    for trainer in [trainer.submit(edit_on_rank_0_and_train) for trainer in trainers]:
        assert "20 steps in a row were void: 'frozen.bias'" in str(trainer.outcome())


def start_with_read_only_weights(state, path):
    model = Language()
    with open(path, "rb") as file, warnings.catch_warnings(action="ignore"):
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        model.frozen.bias.data = torch.frombuffer(memory, dtype=torch.float32)
    remote.start(state, model=model)


def test_a_frozen_tensor_in_a_read_only_file_is_not_written(launch, tmp_path):
    (tmp_path / "bias").write_bytes(bytes(range(64)) * 8)
    (trainer,) = launch(1)
    trainer.call(start_with_read_only_weights, tmp_path / "bias")
    assert trainer.call(remote.step, 0).outcome == "applied"


def test_editing_one_bf16_value_keeps_the_precision_of_the_others(attach):
    start = torch.tensor([1 / 3, 1 / 7])
    engine = attach(Dot(w=start.clone(), v=torch.ones(1)), make_config(bf16={"enabled": True}))
    engine.module.w.data[0] = 2
    expected = torch.tensor([2, 1 / 7])
    assert torch.equal(engine.full_state_dict()["w"], expected)
    train(engine, [{"v": torch.ones(1)}])
    assert torch.equal(engine.full_state_dict()["w"], expected)


def load(state, seed):
    state.engine.load_state_dict(Language(seed).state_dict())


def test_load_state_dict_sets_the_masters_at_full_precision(launch, clusters):
    settings = {"address": clusters[2], "job": "loaded"}
    config = make_config(bf16={"enabled": True})
    trainers = launch(2)
    together(trainers, remote.start, config, **settings)
    together(trainers, remote.step, 0)
    together(trainers, load, 5)
    together(trainers, remote.close)

    (later,) = launch(1)
    assert later.call(remote.start, config, **settings)
    expected = Language(5)
    expected.frozen.bfloat16()
    assert_same(later.call(remote.masters), expected.state_dict())


def test_load_state_dict_keeps_optimizer_state_and_takes_partial_or_prefixed_keys(attach):
    model = Language()
    oracle, engine = Oracle(model), attach(model)
    part = {"norm.weight": torch.full((128,), 0.5)}
    for step, state in enumerate([part, {"module.norm.weight": part["norm.weight"]}]):
        train(engine, [tokens(step)])
        oracle.step([tokens(step)])
        assert "norm.bias" in engine.load_state_dict(state, strict=False).missing_keys
        oracle.master.load_state_dict(part, strict=False)
    engine.load_state_dict(copy.deepcopy(engine.state_dict()))
    train(engine, [tokens(2)])
    oracle.step([tokens(2)])
    assert oracle.error(engine.full_state_dict()) < 1e-4


def test_a_state_dict_that_does_not_fit_changes_nothing(attach):
    engine = attach(Language())
    state = Language(seed=3).state_dict() | {"norm.bias": torch.ones(5)}
    with pytest.raises(RuntimeError, match=r"size mismatch for norm\.bias"):
        engine.load_state_dict(state)
    assert_same(engine.module.state_dict(), Language().state_dict())
    assert_same(engine.full_state_dict(), Language().state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model.unused, "bias", nn.Parameter(torch.ones(8))), "was replaced"),
        (lambda model: setattr(model, "unused", nn.Linear(8, 8)), "unused.weight was replaced"),
        (lambda model: setattr(model, "extra", nn.Linear(8, 8)), "extra.weight was added"),
        (lambda model: model.unused.double(), "unused.weight is now torch.float64"),
    ],
)
def test_a_change_that_cannot_reach_the_masters_is_an_error(attach, change, message):
    engine = attach(Language())
    change(engine.module)
    with pytest.raises(zerod.ZerodError, match=message):
        train(engine, [tokens(0)])


def test_a_graph_from_before_a_step_is_refused(attach):
    engine = attach(Language())
    old = engine(tokens(0))
    train(engine, [tokens(1)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        engine.backward(old)
