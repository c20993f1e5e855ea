"""`optimizer.state` and the state dict, which stand for what the daemons hold."""

import copy
import io
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import optim

import zerod
from processes import together
from programs import (
    Run,
    Small,
    adamw,
    assert_alike,
    assert_close,
    in_pytorch,
    in_zerod,
    plain_config,
    sgd,
)


def make(kind, model, **options):
    return kind(model.parameters(), **{"lr": 1e-2} | options)


OPTIMIZERS = {
    "adamw": adamw,
    "amsgrad": partial(make, optim.Adam, amsgrad=True, eps=1e-4),
    "sgd": sgd,
    "adagrad": partial(make, optim.Adagrad, initial_accumulator_value=0.3, lr_decay=0.1),
    "rmsprop": partial(make, optim.RMSprop, momentum=0.5, centered=True, eps=1e-3),
    "nadam": partial(make, optim.NAdam, eps=1e-4),
}


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def reading_and_editing(run):
    state, first, second = run.optimizer.state, run.model.first.weight, run.model.second.weight
    run.see(len(state), first in state)
    run.steps(2)
    run.see(len(state), run.model.unused.bias in state, len(state[first]))
    key = max(each for each, value in state[first].items() if value.dim())
    held = state[first][key]
    run.see(*(state[first][each] for each in sorted(state[first])))
    run.steps(1)
    held[:2] *= 2  # It has followed the step.
    run.see(held)
    old = state[second][key]
    state[second][key] = torch.ones_like(second)
    run.steps(2)
    run.see(old, state[second][key], run.optimizer.state_dict()["state"][0][key])


def resetting(run):
    run.steps(2)
    run.optimizer.state.clear()
    run.steps(1)
    del run.optimizer.state[run.model.first.weight]
    run.steps(1)
    run.optimizer.state = defaultdict(dict)
    run.steps(2)


def editing_a_state_dict(run):
    run.steps(2)
    first = run.model.first.weight
    run.optimizer.state_dict()["state"][2]["exp_avg"] = torch.zeros_like(run.model.second.weight)
    held = run.optimizer.state_dict()["state"][0]
    held.update(exp_avg=held["exp_avg"] * 3, step=torch.tensor(7.0))
    run.see(type(held) is dict, run.optimizer.state[first]["exp_avg"])
    run.steps(2)
    held.clear()
    run.steps(1)
    run.optimizer.state.clear()
    held["exp_avg"] = None  # It is no part of the optimizer any more.
    run.steps(1)


def copying_a_state_dict_on_one_rank(run):
    run.steps(2)
    if 0 in run.ranks:
        for values in run.optimizer.state_dict()["state"].values():
            values.update({key: value.clone() for key, value in values.items()})
    run.steps(2)


@pytest.mark.parametrize("name", ["adamw", "nadam"])
def test_a_state_dicts_entries_are_the_state_as_in_pytorch(clusters, name):
    assert_alike(editing_a_state_dict, plain_config(2, clusters[2]), OPTIMIZERS[name])


@pytest.mark.parametrize("kind", [optim.Adamax, optim.NAdam, optim.ASGD, optim.AdamW])
def test_a_state_dict_of_an_old_pytorch_has_numbers_for_tensors(clusters, kind):
    def program(run):
        run.steps(2)
        saved = through_a_file(run.optimizer.state_dict())
        for values in saved["state"].values():
            values.update({key: value.item() for key, value in values.items() if not value.dim()})
            values["step"] = int(values["step"])
        run.optimizer.load_state_dict(saved)
        run.steps(2)

    assert_alike(program, plain_config(2, clusters[2]), partial(make, kind), tolerance=1e-4)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_is_read_and_edited_as_in_pytorch(clusters, name):
    def without_frozen(model):  # Adagrad has state for these too, which no step uses.
        trained = torch.nn.ParameterList(p for p in model.parameters() if p.requires_grad)
        return OPTIMIZERS[name](trained)

    assert_alike(reading_and_editing, plain_config(2, clusters[2]), without_frozen)


@pytest.mark.parametrize("name", ["adamw", "sgd", "nadam"])
def test_state_is_reset_as_in_pytorch(clusters, name):
    assert_alike(resetting, plain_config(3, clusters[2]), OPTIMIZERS[name])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_goes_from_pytorch_to_zerod_and_back(clusters, name):
    saved = {}

    def part(number, run):
        if saved:
            run.model.load_state_dict(saved["model"])
            run.optimizer.load_state_dict(saved["optimizer"])
        run.skip_batches(2 * number)
        run.steps(2)
        saved.update(
            through_a_file(
                {"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}
            )
        )

    in_pytorch(partial(part, 0), OPTIMIZERS[name])
    in_zerod(None, partial(part, 1), plain_config(2, clusters[2]), OPTIMIZERS[name])
    result = in_pytorch(partial(part, 2), OPTIMIZERS[name])
    assert_close(result, in_pytorch(lambda run: run.steps(6), OPTIMIZERS[name]))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_that_has_stepped_goes_on(attach, name):
    model = Small()
    run = Run(model, OPTIMIZERS[name](model), [0])
    run.steps(2)
    run.optimizer.zero_grad()
    run.engine = attach(model, {"zero_optimization": {"stage": 2}}, optimizer=run.optimizer)
    run.steps(2)
    assert_close(run.result(), in_pytorch(lambda run: run.steps(4), OPTIMIZERS[name]))


def test_loaded_state_is_not_rounded_to_the_weights_dtype(attach):
    model = Small()
    source = Run(model, adamw(model), [0])
    source.steps(1)
    saved, model = source.optimizer.state_dict(), Small()
    optimizer = attach(model, {"bf16": {"enabled": True}}, optimizer=adamw(model)).optimizer
    optimizer.load_state_dict(saved)
    assert_close(through_a_file(optimizer.state_dict()["state"]), saved["state"], tolerance=0)


def test_a_state_dict_stays_readable_once_the_engine_is_closed(attach):
    model = Small()
    engine = attach(model, {}, optimizer=adamw(model))
    Run(model, engine.optimizer, [0], engine).steps(1)
    held = engine.optimizer.state_dict()
    expected = copy.deepcopy(held)
    engine.close()
    assert_close(through_a_file(held["state"]), expected["state"], tolerance=0)
    with pytest.raises(zerod.ZerodError, match="state stayed with the job"):
        engine.optimizer.state_dict()


def test_state_that_does_not_fit_is_refused_and_changes_nothing(attach):
    model = Small()
    run = Run(model, adamw(model), [0])
    run.engine = attach(model, {}, optimizer=run.optimizer)
    run.steps(1)
    for key, value, message in [
        ("exp_avg", torch.ones(2), "must be a tensor of shape"),
        ("z", 1, "has exp_avg, exp_avg_sq, step, z"),
    ]:
        wrong = copy.deepcopy(run.optimizer.state_dict())
        wrong["state"][1][key], wrong["param_groups"][0]["lr"] = value, 5
        with pytest.raises(zerod.ZerodError, match=message):
            run.optimizer.load_state_dict(wrong)
    run.steps(1)
    assert_close(run.result(), in_pytorch(lambda run: run.steps(2)))


def test_edits_go_to_the_daemons_before_they_fill_the_trainer(clusters, monkeypatch):
    def halving(run):
        run.steps(1)
        for state in run.optimizer.state.values():
            state["exp_avg"] *= 0.5
            assert run.engine is None or len(run.engine._states._held) == 1
        run.steps(1)

    monkeypatch.setattr("zerod._updates.states._MOST_HELD_BYTES", 0)
    assert_alike(halving, plain_config(2, clusters[2]))


def test_an_edit_of_the_state_is_in_the_next_checkpoint(clusters, tmp_path):
    def saving(run):
        run.steps(2)
        run.optimizer.state.clear()
        if run.engine is not None:
            run.engine.save_checkpoint(tmp_path)
            run.optimizer.state[run.model.first.weight] = {}
            run.engine.load_checkpoint(tmp_path)
        run.steps(1)

    assert_alike(saving, plain_config(2, clusters[2]))


def plain_sgd(model, dampening=0.0):
    return optim.SGD(model.parameters(), lr=0.1, dampening=dampening)


def rising_momentum(run):
    run.steps(2)
    run.optimizer.zero_grad()
    run.loss().backward()
    torch.nn.utils.clip_grad_norm_(run.parameters, 0.05)
    run.optimizer.param_groups[0]["momentum"] = 0.5
    run.optimizer.step()
    run.steps(1)
    for momentum in (0, 0.9):
        run.optimizer.param_groups[0]["momentum"] = momentum
        run.steps(1)


def test_momentum_rises_from_zero(clusters, launch):
    for trainers in ((), launch(2)):
        for stage, dampening in ((0, 0.0), (3, 0.4)):
            config = plain_config(
                stage, clusters[2], **({"team": "world"} if trainers and stage else {})
            )
            assert_alike(rising_momentum, config, partial(plain_sgd, dampening=dampening), trainers)


def _until_momentum_has_risen(checkpoint, run):
    run.steps(1)
    run.optimizer.param_groups[0]["momentum"] = 0.9
    run.steps(2)
    if checkpoint is not None:
        run.engine.save_checkpoint(checkpoint)


def _going_on(checkpoint, run):
    if checkpoint is not None:
        run.engine.load_checkpoint(checkpoint)
    run.skip_batches(3)
    run.steps(2)


@pytest.mark.parametrize("by_checkpoint", [False, True])
def test_a_run_whose_momentum_has_risen_is_resumed(clusters, launch, tmp_path, by_checkpoint):
    config = plain_config(2, clusters[2], **({} if by_checkpoint else {"job": "risen"}))
    for part in (_until_momentum_has_risen, _going_on):
        program = partial(part, tmp_path if by_checkpoint else None)
        results = together(launch(2), in_zerod, program, config, plain_sgd)
    expected = in_pytorch(
        lambda run: (_until_momentum_has_risen(None, run), run.steps(2)), plain_sgd, ranks=2
    )
    assert_close(results, [expected] * 2)


def test_two_ranks_edit_and_load_state(clusters, launch):
    trainers = launch(2)
    for stage, team in ((2, "none"), (3, "world")):
        programs = reading_and_editing, resetting, editing_a_state_dict
        for program in (*programs, copying_a_state_dict_on_one_rank):
            assert_alike(program, plain_config(stage, clusters[2], team=team), adamw, trainers)


def growing_a_table(run):
    """Gaussian splatting moves the state to a larger parameter in this way."""
    run.steps(2)
    optimizer, layer = run.optimizer, run.model.first
    for module, name in ((layer, "weight"), (layer, "bias"), (run.model.second, "weight")):
        old, dimension = getattr(module, name), int(module is not layer)
        new = torch.nn.Parameter(torch.cat([old.detach()] * 2, dimension) / 2)
        state = optimizer.state.get(old)
        for key in ("exp_avg", "exp_avg_sq"):
            state[key] = torch.cat([state[key]] * 2, dimension)
        del optimizer.state[old]
        optimizer.state[new] = state
        group = optimizer.param_groups[0]
        group["params"] = [new if each is old else each for each in group["params"]]
        setattr(module, name, new)
    run.model.again.weight = layer.weight
    run.steps(2)


@pytest.mark.parametrize("name", ["adamw", "nadam"])
def test_state_moves_to_a_parameter_that_replaces_another(clusters, name):
    assert_alike(growing_a_table, plain_config(3, clusters[2]), OPTIMIZERS[name])


def putting_the_state_aside(run):
    run.steps(2)
    old, run.optimizer.state = run.optimizer.state, defaultdict(dict)
    run.steps(2)
    run.optimizer.state = old
    run.steps(2)


def loading_through_hooks(run):
    def without_the_first(_, state_dict):
        del state_dict["state"][0]

    def halving(optimizer):
        for own in optimizer.state.values():
            own["exp_avg"].mul_(0.5)

    run.steps(2)
    run.optimizer.register_load_state_dict_pre_hook(without_the_first)
    run.optimizer.register_load_state_dict_post_hook(halving, prepend=True)
    run.optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
    run.steps(2)


@pytest.mark.parametrize("program", [putting_the_state_aside, loading_through_hooks])
@pytest.mark.parametrize("name", ["adamw", "nadam"])
def test_a_whole_state_is_replaced_as_in_pytorch(clusters, program, name):
    assert_alike(program, plain_config(2, clusters[2]), OPTIMIZERS[name])


def test_adagrads_sums_may_be_set_before_initialize(clusters):
    def filled(model):
        optimizer = OPTIMIZERS["adagrad"](model)
        for own in optimizer.state.values():
            own["sum"].fill_(0.01)
        return optimizer

    assert_alike(lambda run: run.steps(2), plain_config(2, clusters[2]), filled)


def test_the_job_gets_the_state_of_a_parameter_that_is_frozen_at_first(attach, tmp_path):
    def until_frozen(run):
        run.steps(2)
        run.optimizer.zero_grad()
        run.model.second.requires_grad_(False)

    def whole(run):
        until_frozen(run)
        run.model.second.requires_grad_(True)
        run.steps(2)

    model, fresh = Small(), Small()
    until_frozen(run := Run(model, adamw(model), [0]))
    attach(model, {}, optimizer=run.optimizer).save_checkpoint(tmp_path)
    run = Run(fresh, adamw(fresh), [0])
    run.engine = attach(fresh, {}, optimizer=run.optimizer)
    run.engine.load_checkpoint(tmp_path)
    run.skip_batches(2)
    run.steps(2)
    assert_close(run.result(), in_pytorch(whole))


def two_adams(model):
    others = [each for each in model.parameters() if each is not model.second.weight]
    return [optim.Adam(each, 1e-2, eps=1e-4) for each in ([model.second.weight], others)]


@pytest.mark.parametrize("steps_between", [0, 1])
def test_a_parameter_that_has_left_its_optimizer_comes_back_only_afresh(clusters, steps_between):
    def program(run):
        first, second = run.optimizer
        run.steps(2)
        moved = second.param_groups[0]["params"].pop(0)
        run.see(run.model.second.weight in second.state, len(first.state))
        run.steps(steps_between)
        first.add_param_group({"params": [moved]})
        if run.engine is not None:
            run.optimizer.zero_grad()
            with pytest.raises(zerod.ZerodError, match=r"first\.weight has left its optimizer"):
                run.model(torch.ones(1, 12))
        first.state[moved] = {}
        run.steps(2)

    assert_alike(program, plain_config(2, clusters[2]), two_adams)


def test_clearing_one_optimizer_does_not_let_anothers_parameter_come_back(attach):
    model = Small()
    engine = attach(model, {}, optimizer=two_adams(model))
    run, (first, second) = Run(model, engine.optimizer, [0], engine), engine.optimizer
    run.steps(2)
    paused = second.param_groups[0]["params"].pop(0)
    run.steps(1)
    first.state.clear()
    second.add_param_group({"params": [paused]})
    with pytest.raises(zerod.ZerodError, match=r"first\.weight has left its optimizer"):
        run.steps(1)


@pytest.mark.parametrize("kind", [optim.RMSprop, optim.NAdam])
def test_a_parameter_moves_to_an_optimizer_of_another_rule(clusters, kind):
    def two_rules(model):
        first, second = two_adams(model)
        return [kind(first.param_groups[0]["params"], 1e-2, eps=1e-3), second]

    def program(run):
        first, second = run.optimizer
        run.steps(2)
        for source, target in ((second, first), (first, second)):
            moved = source.param_groups[0]["params"].pop(0)
            target.param_groups[0]["params"].append(moved)
            target.state[moved] = {}
            run.steps(2)

    assert_alike(program, plain_config(2, clusters[2]), two_rules)


def test_an_amsgrad_state_dict_is_refused_by_plain_adam_with_the_remedy(attach):
    source = Run(model := Small(), OPTIMIZERS["amsgrad"](model), [0])
    source.steps(1)
    optimizer = attach(model := Small(), {}, optimizer=make(optim.Adam, model)).optimizer
    with pytest.raises(zerod.ZerodError, match="the options, such as amsgrad, that made"):
        optimizer.load_state_dict(source.optimizer.state_dict())


def _replace_the_state(optimizer):
    optimizer.state = defaultdict(dict)


def _delete_each_state(optimizer):
    for parameter in list(optimizer.state):
        del optimizer.state[parameter]


@pytest.mark.parametrize("reset", [_replace_the_state, _delete_each_state])
def test_a_parameter_comes_back_after_all_state_was_reset(clusters, reset):
    def program(run):
        run.steps(2)
        paused = run.optimizer.param_groups[0]["params"].pop(0)
        run.steps(1)
        reset(run.optimizer)
        run.model.zero_grad()
        run.optimizer.add_param_group({"params": [paused]})
        run.steps(2)

    assert_alike(program, plain_config(2, clusters[2]))


def test_a_group_without_momentum_has_no_state(clusters):
    def mixed(model):
        first, *others = model.parameters()
        return optim.SGD([{"params": [first], "momentum": 0.9}, {"params": others}], 0.1)

    def program(run):
        run.steps(1)
        run.see(len(run.optimizer.state))

    assert_alike(program, plain_config(2, clusters[2]), mixed)


def test_closing_a_named_job_tells_of_edits_that_it_lacks(clusters, caplog):
    def program(run):
        run.steps(1)
        run.optimizer.state.clear()

    in_zerod(None, program, plain_config(2, clusters[2], job="cleared"))
    assert "edits of optimizer.state since the last step did not reach the job" in caplog.text


def test_a_state_dict_agrees_with_every_other_way_to_the_state_until_a_load(attach, tmp_path):
    model = torch.nn.Linear(4, 4)
    optimizer = optim.AdamW(model.parameters())
    engine = attach(model, {"zero_optimization": {"stage": 2}}, optimizer=optimizer)
    engine.backward(engine(torch.ones(4)).sum())
    engine.step()
    engine.save_checkpoint(tmp_path)
    entry, live = optimizer.state_dict()["state"][0], optimizer.state[model.weight]
    saved = live["exp_avg"].clone()
    entry["exp_avg"] = torch.full((4, 4), 1.0)
    assert zerod.utils.safe_get_full_optimizer_state(model.weight, "exp_avg").eq(1).all()
    entry["exp_avg"] = torch.full((4, 4), 2.0)
    zerod.utils.safe_set_full_optimizer_state(model.weight, torch.full((4, 4), 3.0), "exp_avg")
    assert live["exp_avg"].eq(3).all()
    live["exp_avg"] = torch.full((4, 4), 4.0)
    assert entry["exp_avg"].eq(4).all()
    engine.load_checkpoint(tmp_path)
    entry["exp_avg"] = torch.full((4, 4), 5.0)
    assert torch.equal(optimizer.state[model.weight]["exp_avg"], saved)
