"""Stage 3 on several trainers, lone and in a team, that need not do the same."""

import random

import pytest
import torch

import remote
import zerod
from models import Causal, Routed, calm_adamw, stage3
from oracle import Language, Oracle, assert_same, tokens, train
from processes import Launches, together

BOTH_WAYS = pytest.mark.parametrize("team", ["none", "world"])


@pytest.fixture(scope="module")
def shared_pair():
    """Importing transformers takes longer than any of these tests."""
    launches = Launches()
    yield launches.start(2)
    launches.kill()


@pytest.fixture
def pair(shared_pair):
    yield shared_pair
    together(shared_pair, remote.close)


def start_causal(state, family, config, **settings):
    with zerod.zero.Init():
        model = Causal(family)
    remote.start(state, config, model, **settings)


@BOTH_WAYS
@pytest.mark.parametrize("tier", ["cpu", "nvme"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral"])
def test_models_from_transformers(pair, tmp_path, record_property, family, tier, team):
    offload = {"offload_param": {"device": "nvme", "nvme_path": str(tmp_path)}}
    config = stage3(**offload if tier == "nvme" else {})
    together(pair, start_causal, family, config, team=team)
    assert f"{tier} tier" in pair[0].call(remote.log)
    oracle = Oracle(Causal(family), calm_adamw)
    for step in range(4):
        results = together(pair, remote.step, step)
        norm = oracle.step([tokens(step, rank) for rank in range(2)])
        assert [result.grad_norm for result in results] == pytest.approx([norm] * 2, rel=1e-4)
    record_property("error", error := oracle.error(pair[1].call(remote.masters)))
    assert error < 1e-4


def generate(state):
    prompt = tokens(0)[None]
    return state.model.lm.generate(prompt, max_new_tokens=2 + 7 * state.rank)


@BOTH_WAYS
def test_generate_may_end_at_different_lengths(pair, team):
    together(pair, start_causal, "gpt2", stage3(), team=team)
    together(pair, remote.step, 0)
    short, long = (trainer.call(generate) for trainer in pair)
    assert torch.equal(short, long[:, :-7])
    assert [result.outcome for result in together(pair, remote.step, 1)] == ["applied"] * 2


@BOTH_WAYS
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_trainers_may_run_different_modules_different_numbers_of_times(pair, stage, team):
    config = stage3(reduce_bucket_size=5000, stage=stage)
    together(pair, remote.start, config, Routed(experts=7), team=team)
    oracle, choose = Oracle(Routed(experts=7), calm_adamw), random.Random(stage)
    for _ in range(8):
        batches, weights = [], []
        for trainer in pair:
            count = choose.randint(1, 3)
            routes = [choose.choices(range(6), k=choose.randint(1, 5)) for _ in range(count)]
            own = [choose.choice([0, 1, 40]) for _ in routes[1:]] + [2]
            choose.shuffle(own)
            trainer.submit(remote.step_on, routes, own)
            batches += [route for route, weight in zip(routes, own, strict=True) if weight]
            weights += [weight for weight in own if weight]
        assert [trainer.result().outcome for trainer in pair] == ["applied"] * 2
        oracle.step(batches, weights)
    masters = pair[0].call(remote.masters)
    assert oracle.error(masters) < 1e-4
    assert torch.equal(masters["experts.6.weight"], oracle.start["experts.6.weight"])


def modify(state, modifier_rank):
    changed = [state.model.frozen.weight, state.model.norm.bias, state.model.block[0].weight]
    with zerod.zero.GatheredParameters(changed, modifier_rank=modifier_rank):
        assert type(changed[0].data) is torch.Tensor
        for parameter in changed[: 3 - state.rank]:
            parameter.data += 1 + state.rank


@BOTH_WAYS
@pytest.mark.parametrize("stage", [2, 3])
def test_gathered_parameters_take_the_modifiers_values(pair, stage, team):
    config = stage3(param_persistence_threshold=128, stage=stage)
    together(pair, remote.start, config, team=team)
    oracle = Oracle(Language(), calm_adamw)
    together(pair, remote.step, 0)
    oracle.step([tokens(0, rank) for rank in range(2)])
    together(pair, modify, 1)
    oracle.master.frozen.weight.data += 2
    oracle.master.norm.bias.data += 2
    assert_same(*together(pair, remote.local_weights))
    assert [result.outcome for result in together(pair, remote.step, 1)] == ["applied"] * 2
    oracle.step([tokens(1, rank) for rank in range(2)])
    assert oracle.error(pair[0].call(remote.masters)) < 1e-5


def read_alone(state):
    with zerod.zero.GatheredParameters(state.model.parameters()):
        kept = state.model.frozen.weight.data
    with zerod.zero.GatheredParameters([], modifier_rank=0):
        pass
    with torch.no_grad():
        state.engine(tokens(0))
    return kept


@BOTH_WAYS
def test_one_trainer_may_read_and_evaluate_alone(pair, team):
    together(pair, remote.start, stage3(), team=team)
    assert torch.equal(pair[1].call(read_alone), Language().frozen.weight)
    assert [result.outcome for result in together(pair, remote.step, 0)] == ["applied"] * 2


def test_an_error_within_gathered_parameters_changes_nothing(attach):
    engine = attach(Language(), stage3(param_persistence_threshold=128))
    before = engine.full_state_dict()
    with pytest.raises(KeyError), zerod.zero.GatheredParameters(engine.parameters(), 0):
        for parameter in engine.parameters():
            parameter.data.zero_()
        raise KeyError
    assert_same(engine.full_state_dict(), before)
    with pytest.raises(zerod.ConfigError, match="modifier_rank is 1"):
        zerod.zero.GatheredParameters(engine.parameters(), 1).__enter__()


def test_gathered_parameters_follow_a_step_within_them(attach):
    engine, plain = (
        attach(Language(), stage3()),
        attach(Language(), stage3() | {"zero_optimization": {}}),
    )
    with zerod.zero.GatheredParameters(engine.parameters()):
        for each in (engine, plain):
            each.norm.weight.data.mul_(2)
            for step in range(2):
                train(each, [tokens(step)])
    assert_same(engine.module.state_dict(), plain.module.state_dict())


class Perceptron(Routed):
    def forward(self, hidden):
        return self.experts[1](self.experts[0](hidden).tanh())


def gradient_of_weights(model, call, inputs):
    def loss(weights):
        return torch.func.functional_call(model, weights, inputs).square().mean()

    return torch.func.grad(loss)(dict(model.named_parameters()))["experts.0.weight"]


TRANSFORMS = [
    lambda _, call, inputs: torch.func.jvp(call, (inputs,), (torch.ones_like(inputs),))[1],
    lambda _, call, inputs: torch.func.vjp(call, inputs)[1](inputs)[0],
    lambda _, call, inputs: torch.func.vmap(torch.func.grad(lambda x: call(x).sum()))(inputs),
    lambda _, call, inputs: torch.func.hessian(lambda x: call(x).sum())(inputs[0]),
    gradient_of_weights,
]


def step_through(state, index):
    """The transform comes first, so that it meets whatever the last step left to do."""
    engine = state.engine
    engine.backward(transformed_loss(state.model, engine, index, state.rank))
    return engine.step()


def transformed_loss(model, call, index, rank):
    inputs = torch.randn(3, 64, generator=torch.Generator().manual_seed(2 * index + rank))
    return TRANSFORMS[index](model, call, inputs).square().mean() + call(inputs).square().mean()


@pytest.mark.parametrize("stage", [2, 3])
def test_torch_func_works_in_a_team(pair, stage):
    together(pair, remote.start, stage3(stage=stage), Perceptron(), team="world", overlap_step=True)
    oracle = Oracle(Perceptron(), calm_adamw)
    for index in range(len(TRANSFORMS)):
        results = together(pair, step_through, index)
        for rank in range(2):
            (transformed_loss(oracle.master, oracle.master, index, rank) / 2).backward()
        assert [r.grad_norm for r in results] == pytest.approx([oracle.step([])] * 2, rel=1e-4)
    assert oracle.error(pair[0].call(remote.masters)) < 1e-4


def broadcast_state(state):
    for value in state.model.state_dict().values():
        torch.distributed.broadcast(value, 0)
    return state.engine._weights.has_unsent_edits()


def test_a_collective_that_changes_nothing_is_no_edit(pair):
    together(pair, remote.start, stage3(), team="world")
    assert together(pair, broadcast_state) == [False, False]
