"""Optimizers that run in the trainers, and several that share a model."""

import copy
import os
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn, optim

import other_optimizers
import zerod
from other_optimizers import COUPLED, MAKERS, Renamed, SignWithMemory
from processes import together
from programs import Run, Small, assert_alike, assert_close, in_pytorch, in_zerod, plain_config
from zerod._optim.rules import runs_in_trainers
from zerod._optim.state_codec import StateCodec

WIDE = partial(Small, width=64)  # 8-bit optimizers keep small tensors in fp32.
# These round to 8 or 16 bits, so that the last bit of a gradient may change a few results.
ROUNDING = {"Muon": 5e-3, "bitsandbytes": 2e-2, "torchao": 2e-2}


@pytest.fixture(autouse=True)
def _compiler_stance():
    with torch.compiler.set_stance("default"):
        yield


def training(run, steps=3):
    getattr(run.optimizer, "train", int)()
    for step in range(steps):
        run.optimizer.zero_grad()
        run.loss(branches=step != 1).backward()
        nn.utils.clip_grad_norm_(run.parameters, 0.1)
        run.optimizer.step()


def before_saving(directory, run):
    training(run)
    if run.engine is not None:
        run.engine.save_checkpoint(directory)


def after_loading(directory, run):
    if run.engine is not None:
        run.engine.load_checkpoint(directory)
        run.skip_batches(3)
    run.ranks = [0]
    training(run)


def test_every_dense_optimizer_of_pytorch_is_tried():
    classes = {name for name in optim.__all__ if isinstance(getattr(optim, name), type)}
    with_rules = {"Adagrad", "Adam", "AdamW", "RMSprop", "SGD"}
    assert classes - MAKERS.keys() == with_rules | {"Optimizer", "LBFGS", "SparseAdam"}


def test_each_matches_pytorch_and_resumes_on_fewer_trainers(clusters, launch, tmp_path):
    trainers = launch(2)
    for index, name in enumerate(MAKERS):
        options = {"make_optimizer": partial(other_optimizers.make, name), "make_model": WIDE}
        before, after = (partial(each, tmp_path / name) for each in (before_saving, after_loading))
        halfway = in_pytorch(before, ranks=2, **options)
        expected = in_pytorch(lambda run, b=before, a=after: (b(run), a(run)), ranks=2, **options)
        first = plain_config(2 + index % 2, clusters[2], team=("none", "world")[index // 2 % 2])
        try:
            for result in together(trainers, in_zerod, before, first, **options):
                assert_near(result, halfway, name)
            second = plain_config(3 - index % 2, clusters[3])
            assert_near(in_zerod(None, after, second, **options), expected, name)
        except Exception as error:
            error.add_note(f"The optimizer is {name}.")
            raise


def assert_near(result, expected, name):
    start, state = WIDE().state_dict(), expected[1]
    moved, error = (
        sum(float((each[key] - state[key]).square().sum()) for key in state) ** 0.5
        for each in (start, result[1])
    )
    assert error < moved * ROUNDING.get(name, 1e-4)


@pytest.mark.parametrize("name", MAKERS)
def test_only_optimizers_whose_tensors_are_independent_are_split(attach, name):
    model = WIDE()
    engine = attach(model, {}, optimizer=MAKERS[name](model))
    [own] = engine._connection.schema.own_optimizers
    assert own.may_split == (name not in COUPLED)


def late_coupling(model):
    return other_optimizers.Peculiar(model.parameters())


def stepping_with_arguments(run):
    def closure():
        run.optimizer.zero_grad()
        run.loss().backward()
        return 2.0

    for step in range(8):
        run.optimizer.clock.ticks += step == 3
        run.model.first.weight._rate = 1 + step
        result = run.optimizer.step(closure, boost=0.5)
        run.see(result if 0 in run.ranks else 7, run.optimizer.clock.ticks)


def test_a_class_keeps_its_objects_and_arguments_and_may_become_coupled(clusters, launch):
    for trainers in ((), launch(2)):
        assert_alike(stepping_with_arguments, plain_config(2, clusters[2]), late_coupling, trainers)


def test_a_subclass_has_a_daemons_rule_unless_it_steps_differently(clusters):
    class WithOwnGroups(optim.AdamW):
        def _init_group(self, *arguments):
            return super()._init_group(*arguments)

    assert not runs_in_trainers(Renamed(Small().parameters()))
    assert runs_in_trainers(WithOwnGroups(Small().parameters()))
    assert_alike(training, plain_config(2, clusters[2]), lambda model: Renamed(model.parameters()))


def evaluating(run):
    for _ in range(2):
        training(run)
        run.optimizer.eval()
        run.see(run.model.first.weight)
    run.optimizer.train()


def test_schedule_free_evaluates_at_its_average(clusters, launch):
    make = partial(other_optimizers.make, "schedule-free")
    assert_alike(evaluating, plain_config(3, clusters[2]), make)
    assert_alike(evaluating, plain_config(2, clusters[2]), make, launch(2))


def test_schedule_free_keeps_its_masters_through_an_evaluation(attach, tmp_path):
    model = Small()
    engine = attach(model, {"bf16": {"enabled": True}}, optimizer=MAKERS["schedule-free"](model))
    training(Run(model, engine.optimizer, [0], engine))
    masters, weights = engine.full_state_dict(), model.first.weight.clone()
    engine.optimizer.eval()
    assert not torch.equal(model.first.weight, weights)
    engine.save_checkpoint(tmp_path)
    engine.optimizer.train()
    assert_close(engine.full_state_dict(), masters, tolerance=0)


def stepping_each_alone(run):
    first, second = run.optimizer
    schedule = optim.lr_scheduler.ExponentialLR(first, 0.5)
    for _ in range(2):
        run.loss().backward()
        nn.utils.clip_grad_norm_(run.parameters, 0.1)
        first.step()
        run.see(run.model.first.weight, run.model.second.bias.grad)
        second.step()
        schedule.step()
        first.zero_grad()
        second.zero_grad()
    for each in (first, second):  # As a GAN does.
        each.zero_grad()
        run.loss().backward()
        each.step()


def two_optimizers(model):
    weights = [each for each in model.parameters() if each.dim() == 2]
    biases = [each for each in model.parameters() if each.dim() == 1]
    return [optim.NAdam(weights, lr=1e-2, eps=1e-4), optim.SGD(biases, lr=0.1, momentum=0.9)]


def test_several_optimizers_step_one_at_a_time(clusters, launch):
    config = plain_config(0, clusters[2], overlap_step=True)
    assert_alike(stepping_each_alone, config, two_optimizers)
    config = plain_config(3, clusters[2], team="world")
    assert_alike(stepping_each_alone, config, two_optimizers, launch(2))


def test_several_optimizers_share_a_state_dict(clusters):
    def rewinding(run):
        run.steps(1)
        saved = [copy.deepcopy(each.state_dict()) for each in run.optimizer]
        run.steps(1)
        for each, own in zip(run.optimizer, saved, strict=True):
            each.load_state_dict(own)
        if run.engine is not None:
            run.optimizer.load_state_dict(run.optimizer.state_dict())
        run.steps(1)

    assert_alike(rewinding, plain_config(2, clusters[2]), two_optimizers)


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.filter = nn.Embedding(9, 4), nn.Conv1d(4, 6, 2)
        self.image, self.hidden, self.lm_head = nn.Conv2d(1, 2, 2), nn.Linear(5, 7), nn.Linear(7, 9)

    def forward(self, tokens):
        hidden = self.filter(self.embed(tokens).T).T
        hidden = self.hidden(self.image(hidden[None]).flatten(0, 1)).tanh()
        return self.lm_head(hidden).square().mean() * 300


def test_deepspeeds_muon_clips_the_gradient_and_not_the_update(attach):
    model, alone = Tokens(), Tokens()
    params = {"muon_lr": 0.05, "adam_lr": 0.01, "weight_decay": 0.1, "ns_method": "standard"}
    engine = attach(model, {"optimizer": {"type": "Muon", "params": params}})
    matrices = [alone.filter.weight, alone.image.weight, alone.hidden.weight]
    others = [each for each in alone.parameters() if all(each is not m for m in matrices)]
    adam = optim.AdamW(others, 0.01, (0.9, 0.95), 1e-10, 0.1)
    momenta = [torch.zeros_like(each) for each in matrices]
    for step in range(3):
        tokens = torch.arange(5) + step
        engine.backward(engine(tokens))
        result = engine.step()
        alone.zero_grad()
        alone(tokens).backward()
        norm = nn.utils.clip_grad_norm_(alone.parameters(), 1.0)
        assert result.grad_norm == pytest.approx(float(norm), rel=1e-3) and norm > 1
        adam.step()
        for weight, momentum in zip(matrices, momenta, strict=True):
            momentum.lerp_(weight.grad, 0.05)
            direction = momentum.lerp(weight.grad, 0.05)
            direction = direction.flatten(1) if weight.dim() == 4 else direction
            # The iteration is a polynomial of the singular values.
            left, values, right = torch.linalg.svd(direction, full_matrices=False)
            values = values / (values.norm(dim=-1, keepdim=True) + 1e-7)
            for _ in range(5):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            update = left @ torch.diag_embed(values) @ right
            update *= max(1, update.shape[-2] / update.shape[-1]) ** 0.5
            weight.data.mul_(1 - 0.05 * 0.1).sub_(update.reshape(weight.shape), alpha=0.05)
    assert_close(dict(engine.full_state_dict()), dict(alone.state_dict()), tolerance=1e-4)
    assert engine._connection.schema.job_rules == [
        ("assign", []),
        ("adam", ["exp_avg", "exp_avg_sq"]),
    ]


def test_a_parameter_that_is_added_gets_state_too(clusters):
    def growing(run):
        run.steps(2)
        run.optimizer.zero_grad()
        run.model.frozen.requires_grad_(True)
        run.steps(2)

    assert_alike(growing, plain_config(3, clusters[2]), MAKERS["own"])


def _start(state, config):
    model = Small()
    engine, optimizer, *_ = zerod.initialize(
        model=model, optimizer=MAKERS["own"](model), config=config
    )
    state.run = Run(model, optimizer, [state.rank], engine)


def _step(state, dies=False):
    if dies:
        transfers = state.run.engine._connection.transfers
        push = transfers.push

        def push_and_die(*arguments, replaces=False, **options):
            push(*arguments, replaces=replaces, **options)
            if replaces:
                os._exit(1)

        transfers.push = push_and_die
    state.run.steps(1)
    state_dict = copy.deepcopy(state.run.optimizer.state_dict()["state"])
    return state.run.engine.global_steps, state.run.optimizer.calls, state_dict, state.run.result()


def test_a_trainer_that_dies_while_it_updates_changes_nothing(clusters, launch):
    survivor, victim = trainers = launch(2)
    together(
        trainers, _start, plain_config(2, clusters[2], job="dying", elastic=True, min_trainers=2)
    )
    before = together(trainers, _step)[0]
    victim.submit(_step, dies=True)
    assert_close(survivor.call(_step), before, tolerance=0)


class Slowing(optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["lr"] /= 2


def _step_and_crash(state, config):
    model = Small()
    engine, optimizer, *_ = zerod.initialize(
        model=model, optimizer=Slowing(model.parameters(), lr=1.0), config=config
    )
    rates = engine.get_lr()
    if state.rank > 0:
        Run(model, optimizer, [state.rank], engine).loss().backward()
    optimizer.step()
    engine._connection.close()
    return rates + engine.get_lr()


def test_an_optimizers_own_hyperparameters_outlast_a_step_that_rank_0_sat_out(clusters, launch):
    config = plain_config(2, clusters[2], job="slowing")
    assert together(launch(2), _step_and_crash, config) == [[1.0, 0.5]] * 2
    assert together(launch(2), _step_and_crash, config) == [[0.5, 0.25]] * 2


def test_an_optimizer_that_raises_changes_nothing(attach):
    class Moody(SignWithMemory):
        is_cross = False

        def step(self):
            super().step()
            if Moody.is_cross:
                raise MemoryError

    model = Small()
    run = Run(model, Moody(model.parameters()), [0])
    run.engine = attach(model, {}, optimizer=run.optimizer)
    Moody.is_cross = True
    with pytest.raises(MemoryError):
        run.steps(1)
    Moody.is_cross, run._batches = False, 0
    run.steps(2)
    assert_close(run.result(), in_pytorch(lambda run: run.steps(2), MAKERS["own"]))


class Wrapping(optim.Optimizer):
    def __init__(self, parameters):
        self.inner = optim.SGD(parameters)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()


class KeyedById(optim.SGD):
    def step(self):
        self.seen = {id(each): 1 for each in self.param_groups[0]["params"]}


class OnTheParameter(optim.SGD):
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.calls = getattr(each, "calls", 0) + 1


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (OnTheParameter, r"keep each parameter's values in self\.state"),
        (optim.LBFGS, "must work without a closure"),
        (optim.SparseAdam, "does not support dense gradients"),
        (Wrapping, "pass optimizers that it wraps"),
        (KeyedById, r"keep each parameter's values in self\.state"),
    ],
)
def test_what_cannot_run_is_refused_at_once(attach, kind, message):
    model = Small()
    with pytest.raises(zerod.ConfigError, match=message):
        attach(model, {}, optimizer=kind(model.parameters()))


def test_state_that_outgrows_its_room_is_an_error(attach):
    class Hoarding(optim.SGD):
        def step(self):
            for each in self.param_groups[0]["params"]:
                if each.grad is not None:
                    self.state[each].setdefault("all", []).append(each.grad.clone())

    model = WIDE()
    run = Run(model, Hoarding(model.parameters()), [0])
    run.engine = attach(model, {}, optimizer=run.optimizer)
    with pytest.raises(zerod.ZerodError, match="unlike that of its first steps"):
        run.steps(3)


def test_stored_state_cannot_name_a_class_that_the_optimizer_has_not_used():
    trusting, wary = StateCodec("A"), StateCodec("B")
    state = {"call": os.getpid}
    packed = trusting.pack(state, trusting.learn(state), torch.device("cpu"))
    with pytest.raises(zerod.ZerodError, match=r"it holds a posix\.getpid"):
        wary.unpack(packed)


def test_a_checkpoint_with_such_state_is_exported_and_read_without_it(
    attach, start_daemon, tmp_path
):
    daemon, model = start_daemon(), Small()
    config = plain_config(2, daemon.address, job="own")
    run = Run(model, MAKERS["Adadelta"](model), [0])
    run.engine = attach(model, config, optimizer=run.optimizer)
    run.steps(1)
    run.engine.save_checkpoint(tmp_path)
    masters = run.engine.full_state_dict()
    assert daemon.zeroctl("export", tmp_path, tmp_path / "out").returncode == 0
    assert load_file(tmp_path / "out" / "model.safetensors").keys() <= masters.keys()
    with zerod.connect(daemon.address, "own").snapshot() as snapshot:
        assert snapshot.state_dict().keys() == masters.keys()
    other = attach(Small(seed=1))
    with pytest.raises(zerod.CheckpointError, match="without optimizer states"):
        other.load_checkpoint(tmp_path)
    other.load_checkpoint(tmp_path, load_optimizer_states=False)
    assert_close(other.full_state_dict(), masters, tolerance=0)


def _edit_and_save(directory, run):
    training(run)
    run.model.second.weight.data.mul_(0.5)
    if run.engine is not None:
        run.engine.save_checkpoint(directory)


def test_a_save_with_a_trainers_edits_has_the_state_too(clusters, launch, tmp_path):
    config, make = plain_config(2, clusters[2]), partial(other_optimizers.make, "own")
    before, after = partial(_edit_and_save, tmp_path), partial(after_loading, tmp_path)
    together(launch(2), in_zerod, before, config, make)
    expected = in_pytorch(lambda run: (before(run), after(run)), make, ranks=2)
    assert_close(in_zerod(None, after, config, make), expected)


def _step_with_an_empty_batch_on_rank_0(state, config):
    def program(run):
        run.engine.backward(run.loss() * 100, weight=state.rank)
        assert run.engine.step().outcome == "applied"

    return in_zerod(state, program, config, MAKERS["NAdam"])


def test_a_trainer_without_a_gradient_leaves_the_update_to_the_others(clusters, launch):
    def on_rank_1(run):
        run.ranks = [1]
        (run.loss() * 100).backward()
        nn.utils.clip_grad_norm_(run.parameters, 1.0)
        run.optimizer.step()

    config = plain_config(2, clusters[2])
    for result in together(launch(2), _step_with_an_empty_batch_on_rank_0, config):
        assert_close(result, in_pytorch(on_rank_1, MAKERS["NAdam"]))
