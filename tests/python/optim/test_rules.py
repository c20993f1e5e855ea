"""The rules besides Adam and SGD, against plain PyTorch."""

import pytest
import torch

import remote
import zerod
from heavy import NVME
from oracle import Dot, Language, Oracle, assert_same, make_config, run_steps, tokens, train
from plain_rules import RULES
from processes import together
from zerod.ops.adagrad import DeepSpeedCPUAdagrad
from zerod.ops.adam import DeepSpeedCPUAdam, FusedAdam
from zerod.ops.lamb import FusedLamb
from zerod.ops.lion import DeepSpeedCPULion, FusedLion
from zerod.utils import safe_get_full_optimizer_state


def oracle_for(name, model):
    arguments, kind = RULES[name]
    return Oracle(model, lambda own: kind(own.parameters(), **arguments))


def dot():
    """One has several chunks, and one a norm of zero."""
    torch.manual_seed(0)
    return Dot(large=torch.randn(600_001), small=torch.randn(3) * 100, zero=torch.zeros(40))


def gradients(step):
    generator = torch.Generator().manual_seed(step)
    sizes = {"large": 600_001, "zero": 40} | ({"small": 3} if step != 1 else {})
    return {name: torch.randn(size, generator=generator) / 4096 for name, size in sizes.items()}


@pytest.mark.parametrize("name", RULES)
def test_every_tier_and_cluster_size_gives_the_same_as_pytorch(
    attach, clusters, start_daemon, tmp_path, name
):
    disk = start_daemon("--memory", "56MiB", "--nvme-dir", tmp_path)
    places = [{"zerod": {"address": clusters[size]}} for size in (1, 3)]
    places.append({"zerod": {"address": disk.address}, "zero_optimization": NVME})
    results = []
    for place in places:
        engine = attach(dot(), make_config(optimizer=(name, RULES[name][0]), **place))
        for step in range(4):
            train(engine, [gradients(step)])
        results.append(engine.full_state_dict())
        assert_same(results[0], results[-1])
    oracle = oracle_for(name, dot())
    for step in range(4):
        oracle.step([gradients(step)])
    for key, expected in oracle.master.state_dict().items():
        moved = (expected - oracle.start[key]).norm()
        assert (results[0][key] - expected).norm() < 1e-4 * moved + 2e-7 * expected.norm(), key


@pytest.mark.parametrize("name", ["Adagrad", "AdamW", "Lamb", "RMSprop"])
def test_two_trainers_at_stage_3_resume_from_a_checkpoint(launch, attach, clusters, tmp_path, name):
    config = make_config(optimizer=(name, RULES[name][0]))
    engine = attach(Language(), config)
    run_steps(engine, range(2))
    engine.save_checkpoint(tmp_path)
    trainers = launch(2)
    together(
        trainers, remote.start, config | {"zero_optimization": {"stage": 3}}, address=clusters[3]
    )
    together(trainers, _load, tmp_path)
    together(trainers, remote.step, 2)
    oracle = oracle_for(name, Language())
    for step in range(3):
        oracle.step([tokens(step, 0), tokens(step, 1)])
    assert oracle.error(trainers[0].call(remote.masters)) < 1e-4


def _load(state, path):
    state.engine.load_checkpoint(path)


@pytest.mark.parametrize(
    "make, name, arguments",
    [
        (FusedAdam, "AdamW", {}),
        (DeepSpeedCPUAdam, "Adam", {}),
        (lambda p, **more: FusedAdam(p, adam_w_mode=False, **more), "Adam", {"adam_w_mode": False}),
        (
            lambda p, **more: DeepSpeedCPUAdam(p, adamw_mode=False, **more),
            "Adam",
            {"adam_w_mode": False},
        ),
        (FusedLion, "lion", {}),
        (DeepSpeedCPULion, "Lion", {}),
        (FusedLamb, "LAMB", {}),
        (DeepSpeedCPUAdagrad, "Adagrad", {}),
        (torch.optim.Adagrad, "Adagrad", {}),
        (torch.optim.RMSprop, "rmsprop", {}),
    ],
)
def test_a_class_trains_as_its_name_in_the_configuration_does(attach, make, name, arguments):
    model = Language()
    optimizer = make(model.parameters(), weight_decay=0.1)
    passed = attach(model, make_config(optimizer=None), optimizer=optimizer)
    named = attach(Language(), make_config(optimizer=(name, arguments | {"weight_decay": 0.1})))
    for engine in (passed, named):
        run_steps(engine, range(2))
    assert_same(passed.full_state_dict(), named.full_state_dict())
    assert not passed._connection.schema.own_optimizers


def test_rmsprop_uses_in_each_group_only_the_slots_that_it_asks_for(attach):
    def rmsprop(model):
        groups = [
            {"params": [model.large], "centered": True},
            {"params": [model.small], "momentum": 0.5, "maximize": True},
            {"params": [model.zero], "alpha": 0.5},
        ]
        return torch.optim.RMSprop(groups)

    model = dot()
    engine = attach(model, make_config(optimizer=None), optimizer=rmsprop(model))
    oracle = Oracle(dot(), rmsprop)
    for step in range(4):
        train(engine, [gradients(step)])
        oracle.step([gradients(step)])
    assert oracle.error(engine.full_state_dict()) < 1e-4
    mean = oracle.optimizer.state[oracle.master.large]["grad_avg"]
    stored = safe_get_full_optimizer_state(model.large, "grad_avg")
    assert (stored - mean).norm() < 1e-5 * mean.norm()
    assert not safe_get_full_optimizer_state(model.large, "momentum_buffer").any()


def test_amsgrad_is_chosen_by_group_and_a_new_group_may_choose_it(attach):
    def adam(model):
        return torch.optim.Adam([model.large], lr=0.1, betas=(0.9, 0.5))

    model = dot()
    optimizer = adam(model)
    engine = attach(model, make_config(optimizer=None, clip=0), optimizer=optimizer)
    oracle = Oracle(dot(), adam, clip=0)
    for step in range(5):
        if step == 1:
            optimizer.add_param_group({"params": [model.zero], "amsgrad": True})
            oracle.optimizer.add_param_group({"params": [oracle.master.zero], "amsgrad": True})
        batch = {name: values / (step + 1) for name, values in gradients(step).items()}
        train(engine, [batch])
        oracle.step([batch])
        oracle.master.zero_grad()  # Some tensors are not in the optimizer.
    assert oracle.error(engine.full_state_dict()) < 1e-4
    expected = oracle.optimizer.state[oracle.master.zero]
    assert not torch.equal(expected["max_exp_avg_sq"], expected["exp_avg_sq"])
    largest = safe_get_full_optimizer_state(model.zero, "max_exp_avg_sq")
    torch.testing.assert_close(largest, expected["max_exp_avg_sq"], rtol=1e-4, atol=0)
    with pytest.raises(zerod.ConfigError, match="'large' has no slot 'max_exp_avg_sq'"):
        safe_get_full_optimizer_state(model.large, "max_exp_avg_sq")


def test_amsgrad_takes_only_the_weights_of_an_adam_checkpoint(attach, tmp_path):
    adam = attach(Language(), make_config(optimizer=("AdamW", {})))
    run_steps(adam, range(2))
    adam.save_checkpoint(tmp_path)
    model = Language()
    engine = attach(model, make_config(optimizer=("AdamW", {"amsgrad": True})))
    with pytest.raises(zerod.CheckpointError, match=r"is adam .* but the job's is amsgrad"):
        engine.load_checkpoint(tmp_path)
    engine.load_checkpoint(tmp_path, load_optimizer_states=False)
    assert_same(engine.full_state_dict(), adam.full_state_dict())
    run_steps(engine, [2])
    assert safe_get_full_optimizer_state(next(model.parameters()), "max_exp_avg_sq").any()


def test_those_classes_do_not_step_by_themselves():
    with pytest.raises(zerod.ZerodError, match=r"pass it to zerod\.initialize"):
        FusedLion(Language().parameters()).step()


def test_bounds_in_the_wrong_order_are_refused(attach):
    engine = attach(Language(), make_config(optimizer=("Lamb", {"min_coeff": 2, "max_coeff": 1})))
    with pytest.raises(zerod.ConfigError, match="bounds are 2 and 1"):
        run_steps(engine, [0])
