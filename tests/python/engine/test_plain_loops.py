"""Loops that were written for DistributedDataParallel, and what they do to `.grad`."""

import contextlib
import copy
import gc
import random
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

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
from zerod import utils


def no_sync(run):
    return run.engine.no_sync() if run.engine else contextlib.nullcontext()


def the_usual_loop(run):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.8)
    for _ in range(3):
        with no_sync(run):
            run.loss().backward()
        run.losses().backward(torch.arange(4.0))
        run.see(clip_grad_norm_(run.parameters, 0.5))
        run.optimizer.step()
        with warnings.catch_warnings(action="error"):
            scheduler.step()
        run.see(
            run.model.first.weight.grad.norm(),
            run.model.unused.bias.grad is None or run.engine is not None,
        )
        run.model.zero_grad()


def clipping_in_parts(run):
    for limit in (0.02, 0.01):
        run.loss().backward()
        clip_grad_value_(run.parameters, limit)
        run.see(clip_grad_norm_(run.model.first.parameters(), 0.05))
        run.see(clip_grad_norm_(run.parameters, 0.008, norm_type="inf"))
        run.optimizer.step()
        run.optimizer.zero_grad()


def a_grad_scaler(run):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10, growth_interval=2)
    for step in range(5):
        scaler.scale(run.loss() * (torch.inf if step == 1 else 1)).backward()
        if step != 3:
            scaler.unscale_(run.optimizer)
            clip_grad_norm_(run.parameters, 0.1)
        scaler.step(run.optimizer)
        scaler.update()
        run.optimizer.zero_grad()
        run.see(scaler.get_scale())


def dropped_batches(run):
    for set_to_none in (True, False):
        (run.loss() * 100).backward()
        run.optimizer.zero_grad(set_to_none)
        run.loss(branches=False).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
    run.loss().backward()
    run.model.second.weight.grad = None
    run.optimizer.step()


def edited_gradients(run):
    model = run.model
    for _ in range(2):
        run.loss().backward()
        run.see(model.first.weight.grad, model.second.bias.grad.sum().item())
        model.first.weight.grad[:3] = 0
        model.second.weight.grad.add_(model.second.weight.detach(), alpha=0.1)
        model.second.bias.grad = torch.ones_like(model.second.bias)
        model.branch.weight.grad.data.mul_(3)
        run.loss().backward()
        run.see(model.first.weight.grad, model.branch.weight.grad.norm())
        run.optimizer.step()
        run.optimizer.zero_grad()


def gradients_in_other_libraries(run):
    weight, bias = run.model.first.weight, run.model.first.bias
    for _ in range(2):
        run.loss().backward()
        run.see(float(weight.grad.numpy().sum()))
        (array := bias.grad.numpy())[:5] = 0.1
        run.see(clip_grad_norm_(run.parameters, 0.1), float(array[0]))
        run.model.second.bias.grad.data = torch.ones(12)
        if len(run.ranks) == 1 and dist.is_initialized():  # The mean of equal values.
            dist.all_reduce(weight.grad)
            weight.grad /= dist.get_world_size()
        run.optimizer.step()
        run.optimizer.zero_grad()
        for value in run.optimizer.state[bias].values():
            value.numpy()[...] *= 2


def assigned_gradients(run):
    trained = [*run.model.first.parameters(), *run.model.second.parameters()]
    for scale in (1.0, -2.0):
        for parameter in trained:
            parameter.grad = parameter.detach().sin() * scale
        run.optimizer.step()


def a_closure_and_hooks(run):
    def halve(*_):
        run.model.first.weight.grad /= 2

    def closure():
        run.optimizer.zero_grad()
        (loss := run.loss()).backward()
        return loss

    run.optimizer.register_step_post_hook(lambda *_: run.see(run.model.second.bias))
    run.see(run.optimizer.step(closure).requires_grad)
    run.optimizer.register_step_pre_hook(halve)
    run.steps(2)


def sharpness_aware_steps(run):
    for _ in range(2):
        run.loss().backward()
        moved = [run.model.first.weight, run.model.second.bias]
        with torch.no_grad():
            moves = [parameter.grad * 0.5 for parameter in moved]
            torch._foreach_add_(moved, moves)
        run.optimizer.zero_grad()
        run.loss().backward()
        with torch.no_grad():
            torch._foreach_sub_(moved, moves)
        run.optimizer.step()
        run.optimizer.zero_grad()


def recomputation_and_a_penalty(run):
    for _ in range(2):
        start = torch.ones(1, requires_grad=True)
        run.skip_batches(1)

        def forward(factor, number=run._batches):
            run._batches = number
            return run.loss() * factor

        checkpoint(forward, start, use_reentrant=True).sum().backward()
        inputs = torch.ones(2, 12, requires_grad=True)
        [slope] = torch.autograd.grad(run.model(inputs).sum(), inputs, create_graph=True)
        slope.square().sum().backward()
        run.optimizer.step()
        run.optimizer.zero_grad()


def guarded_assignments(run):
    """No batch reaches the unused layer, and one gradient is not finite."""
    for step in range(3):
        (run.loss() * (torch.nan if step == 1 else 1)).backward()
        run.see(bool(clip_grad_norm_(run.parameters, 0.1).isnan()))
        if step != 1:
            for parameter in run.parameters:
                if parameter.grad is not None:
                    parameter.grad = parameter.grad + 0.1 * parameter.detach()
            run.optimizer.step()
        run.optimizer.zero_grad()


def gradients_that_are_put_back(run):
    run.loss().backward()
    kept = {each: each.grad for each in run.parameters if each.grad is not None}
    run.optimizer.zero_grad()
    run.loss().backward()
    for parameter, gradient in kept.items():
        parameter.grad = gradient
    run.optimizer.step()


def zeroing_after_a_change_of_tensors(run):
    for step in range(3):
        run.model.register_buffer("history", torch.ones(step + 1))
        run.loss(branches=step < 2).backward()
        run.optimizer.step()
        run.optimizer.zero_grad(set_to_none=False)


def unfreezing_after_a_dropped_batch(run):
    for layer, set_to_none in ((run.model.frozen.weight, True), (run.model.frozen.bias, False)):
        run.loss().backward()
        run.optimizer.zero_grad(set_to_none)
        layer.requires_grad_(True)
        run.loss(branches=False).backward()
        torch.compile(run.optimizer.step, backend="eager")()
        run.optimizer.zero_grad()


PROGRAMS = [
    guarded_assignments,
    gradients_that_are_put_back,
    unfreezing_after_a_dropped_batch,
    zeroing_after_a_change_of_tensors,
    the_usual_loop,
    clipping_in_parts,
    a_grad_scaler,
    dropped_batches,
    edited_gradients,
    gradients_in_other_libraries,
    assigned_gradients,
    a_closure_and_hooks,
    sharpness_aware_steps,
    recomputation_and_a_penalty,
]


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_does_what_it_does_in_pytorch(clusters, program, stage):
    assert_alike(program, plain_config(stage, clusters[2]), (adamw, sgd)[stage % 2])


@pytest.mark.parametrize("team", ["none", "world"])
def test_programs_do_on_two_ranks_what_they_do_in_pytorch(clusters, launch, team):
    trainers = launch(2)
    for index, program in enumerate(PROGRAMS * 2):
        config = plain_config((index + index // len(PROGRAMS)) % 4, clusters[2], team=team)
        assert_alike(program, config, (adamw, sgd)[index % 2], trainers)


# Random programs. Each operation takes a run, a parameter and a generator.


def _backward(run, _, generator):
    with no_sync(run) if generator.random() < 0.3 else contextlib.nullcontext():
        run.loss(branches=generator.random() < 0.7).backward()


def _edit_gradient(run, parameter, generator):
    edit = generator.choice(
        [
            lambda grad: grad.mul_(-1.5),
            lambda grad: grad.zero_(),
            lambda grad: grad.clamp_(-0.01, 0.02),
            lambda grad: grad[0].add_(0.1),
            lambda grad: run.see(grad.norm()),
            lambda grad: run.see(grad),
            lambda grad: setattr(parameter, "grad", grad.roll(1)),
            lambda grad: setattr(parameter, "grad", None),
        ]
    )
    if parameter.grad is not None:
        edit(parameter.grad)


def _edit_state(run, parameter, generator):
    state, choice = run.optimizer.state, generator.randrange(5)
    if choice == 0:
        state.clear()
    elif choice == 1:
        state.pop(parameter, None)
    elif choice == 2:
        run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
        state = run.optimizer.state
    for key in sorted(state.get(parameter, {}).keys() - {"step"}):
        run.see(state[parameter][key]) if choice == 3 else state[parameter][key].mul_(0.5)


def _edit_weight(_, parameter, __):
    parameter.data.mul_(0.9)


def _set_rate(run, _, generator):
    run.optimizer.param_groups[0]["lr"] = generator.choice([0.003, 0.01])


_OPERATIONS = [
    _backward,
    _edit_gradient,
    _edit_gradient,
    _edit_gradient,
    _edit_state,
    _edit_weight,
    _set_rate,
    lambda run, *_: run.see(clip_grad_norm_(run.parameters, 0.2)),
    lambda run, *_: run.model.first.weight.grad is None or clip_grad_value_(run.parameters, 0.03),
    lambda run, _, generator: run.optimizer.zero_grad(generator.random() < 0.5),
]


def _freeze_or_unfreeze(run, _):
    layer = run.model.branch
    layer.requires_grad_(not layer.weight.requires_grad)


def _unfreeze_the_frozen(run, _):
    run.model.frozen.requires_grad_(True)


def _replace_a_layer(run, _):
    run.model.branch = copy.deepcopy(run.model.branch)
    run.model.branch.zero_grad()
    run.optimizer.add_param_group({"params": run.model.branch.parameters()})


def _resize_a_buffer(run, _):
    length = len(getattr(run.model, "history", ())) + 1
    run.model.register_buffer("history", torch.arange(length, dtype=torch.float32))


def _save_and_load(run, folder):
    run.optimizer.zero_grad()
    if run.engine is not None:
        run.engine.save_checkpoint(folder, "t")
        run.model.second.bias.data.fill_(7)
        run.engine.load_checkpoint(folder, "t")


def _save_an_edit_and_undo_it(run, folder):
    run.model.second.weight.data.neg_()
    if run.engine is not None:
        run.engine.save_checkpoint(folder, "t")
    run.model.second.weight.data.neg_()


_BETWEEN_STEPS = [
    _freeze_or_unfreeze,
    _unfreeze_the_frozen,
    _replace_a_layer,
    _resize_a_buffer,
    _save_and_load,
    _save_an_edit_and_undo_it,
    lambda run, _: run.model.first.weight.data.clamp_(-0.2, 0.2),
    lambda run, _: run.model.frozen.bias.data.lerp_(run.model.second.bias.data, 0.1),
]


def a_random_program(seed, folder, run):
    generator, changes = random.Random(seed), random.Random(-seed - 1)
    # With other trainers, a parameter that no batch has reached has a gradient of zeros.
    reached = [*run.model.first.parameters(), *run.model.second.parameters()]
    for _ in range(4):
        operations = [_backward, *generator.choices(_OPERATIONS, k=generator.randrange(7))]
        generator.shuffle(operations)
        for operation in operations:
            operation(run, generator.choice(reached), generator)
        run.optimizer.step()
        run.see(run.model.branch.bias, *reached)
        run.optimizer.zero_grad(generator.random() < 0.7)
        for change in changes.sample(_BETWEEN_STEPS, k=changes.randrange(3)):
            change(run, folder)
    run.steps(1)


def adadelta(model):
    return torch.optim.Adadelta(model.parameters(), lr=1.0, weight_decay=0.1)


def _try_seeds(seeds, address, folder, trainers=()):
    for seed in seeds:
        team = {"team": ("none", "world")[seed // 12 % 2]} if trainers else {}
        config, make = plain_config(seed % 4, address, **team), (adamw, sgd, adadelta)[seed % 3]
        try:
            program = partial(a_random_program, seed, folder / str(seed))
            assert_alike(program, config, make, trainers, tolerance=1e-4)
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise


def test_random_programs_match_pytorch(clusters, tmp_path):
    _try_seeds(range(60), clusters[2], tmp_path)


def test_random_programs_match_pytorch_on_two_ranks(clusters, launch, tmp_path):
    _try_seeds(range(100, 124), clusters[2], tmp_path, launch(2))


@pytest.fixture
def start(clusters):
    """Makes a run in this process."""
    engines = []

    def make(make_optimizer=adamw, stage=2, **config):
        model = Small()
        config = plain_config(stage, clusters[2], **config.pop("zerod", {})) | config
        engine, optimizer, *_ = zerod.initialize(
            model=model, optimizer=make_optimizer(model), config=config
        )
        engines.append(engine)
        return Run(model, optimizer, [0], engine)

    yield make
    for engine in engines:
        engine.close()


def test_clipping_and_unscaling_move_no_gradient(start, monkeypatch):
    run = start()
    transfers = run.engine._connection.transfers
    monkeypatch.setattr(transfers, "read", None)
    a_grad_scaler(run)
    run.loss().backward()
    monkeypatch.setattr(transfers, "push", None)
    clip_grad_value_(run.parameters, 0.01)
    assert all(each.grad.norm() > 0 for each in run.model.first.parameters())
    run.optimizer.step()
    assert run.engine.global_steps == 5


def test_one_backward_trains_several_engines(start):
    def train(first, second):
        for _ in range(2):
            (first.loss() * second.loss()).backward()
            clip_grad_norm_(first.parameters + second.parameters, 0.01)
            for run in (first, second):
                run.optimizer.step()
                run.optimizer.zero_grad()
        return first.result(), second.result()

    alone = [Run(model, sgd(model), [0]) for model in (Small(), Small())]
    assert_close(train(start(sgd), start(sgd, stage=3)), train(*alone))


def test_an_engines_backward_gives_another_engine_no_gradient(start):
    first, second = start(), start()
    first.engine.backward(first.loss() + second.loss())
    assert second.model.first.weight.grad is None
    with pytest.raises(zerod.ZerodError, match="came from another engine's backward"):
        second.engine.step()


@pytest.mark.parametrize("is_plain_backward", [False, True])
def test_the_engines_step_keeps_deepspeeds_meaning(start, is_plain_backward):
    def accumulated(run):
        for _ in range(2):
            for _ in range(3):
                (run.loss() * 50 / 3).backward()
            assert clip_grad_norm_(run.parameters, 1.0) > 1
            run.optimizer.step()
            run.optimizer.zero_grad()

    run, calls = start(sgd, gradient_accumulation_steps=3), []
    run.optimizer.register_step_post_hook(lambda *_: calls.append(run.engine.global_steps))
    for _ in range(6):
        run.optimizer.zero_grad()
        loss = run.loss() * 50
        loss.backward() if is_plain_backward else run.engine.backward(loss)
        run.engine.step()
    assert calls == [1, 2]
    assert_close(run.result(), in_pytorch(accumulated, sgd))


def test_a_script_that_clips_replaces_the_default_limit_but_not_a_configured_one(start):
    def clipped(limit, run):
        (run.loss() * 100).backward()
        assert clip_grad_norm_(run.parameters, limit) > 5
        run.optimizer.step() if run.engine is None else run.engine.step()

    for config, limit in (({}, 5.0), ({"gradient_clipping": 2.0}, 2.0)):
        clipped(5.0, run := start(sgd, **config))
        assert_close(run.result(), in_pytorch(partial(clipped, limit), sgd))


def test_a_micro_batch_that_is_in_the_sum_cannot_be_dropped(start):
    run = start(gradient_accumulation_steps=3)
    run.engine.backward(run.loss())
    run.engine.step()
    run.engine.backward(run.loss())
    run.optimizer.zero_grad()
    with pytest.raises(zerod.ZerodError, match="cannot drop this micro-batch"):
        run.engine.step()


def test_a_gradient_that_a_step_has_used_up_is_not_taken_for_zeros(start):
    run = start()
    run.steps(1)
    with pytest.raises(zerod.ZerodError, match="used up by a step"):
        run.model.first.weight.grad.sum()
    run.loss().backward()
    with pytest.raises(zerod.ZerodError, match=r"call zero_grad\(\) between two steps"):
        run.optimizer.step()
    run.steps(1)
    assert run.engine.global_steps == 2


def test_a_backward_that_fails_costs_only_its_own_batch(start):
    def failing(run):
        def fail(_):
            raise MemoryError

        inputs = torch.ones(2, 12, requires_grad=True)
        inputs.register_hook(fail)
        with contextlib.suppress(MemoryError):
            run.model(inputs).sum().backward()
        run.steps(2)

    failing(run := start())
    assert_close(run.result(), in_pytorch(failing))


def test_under_fp16_a_plain_backward_needs_the_engines_scale(start):
    run, twin = (
        start(sgd, fp16={"enabled": True, "initial_scale_power": 8}, gradient_clipping=0)
        for _ in range(2)
    )
    with pytest.raises(zerod.ZerodError, match=r"engine\.scale\(loss\)"):
        run.loss().backward()
    run.engine.scale(run.loss()).backward()
    run.optimizer.step()
    twin.skip_batches(1)
    twin.engine.backward(twin.loss())
    twin.engine.step()
    assert_close(run.result(), twin.result(), tolerance=0)


@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_clipping_does_not_hide_an_overflow_from_the_loss_scale(start, clip):
    run = start(sgd, fp16={"enabled": True, "initial_scale_power": 24, "hysteresis": 1})
    before = run.result()
    for _ in range(2):
        run.engine.scale(run.loss() * 100).backward()
        clip(run.parameters, 1.0)
        run.optimizer.step()
        run.optimizer.zero_grad()
    assert (run.engine.skipped_steps, run.optimizer.loss_scale) == (2, 2**22)
    assert_close(run.result(), before, tolerance=0)


def test_a_hook_sees_the_total_of_the_passes_with_its_edits(clusters):
    def program(run):
        weight = run.model.second.weight
        weight.register_post_accumulate_grad_hook(lambda each: run.see(each.grad.mul_(0.9)))
        run.loss().backward()
        weight.grad.mul_(0.5)
        run.loss().backward()
        run.optimizer.step()

    assert_alike(program, plain_config(2, clusters[2]))


def test_backward_passes_that_cannot_work_are_refused(start):
    run = start()
    with (
        pytest.raises(zerod.ZerodError, match=r"torch\.autograd\.grad"),
        warnings.catch_warnings(action="ignore"),
    ):
        run.loss().backward(create_graph=True)
    run.model.first.bias.grad = torch.zeros(48)[:24]
    with pytest.raises(zerod.ZerodError, match="is a view of another tensor"):
        run.loss().backward()


def _train_on_the_loader(state, config, reads_alone):
    """The last step has one micro-batch, so the second rank sits it out."""
    model, data = Small(), torch.randn(20, 12, generator=torch.Generator().manual_seed(0))
    engine, optimizer, loader, _ = zerod.initialize(
        model=model, optimizer=adamw(model), training_data=data, config=config
    )
    for batch in loader:
        optimizer.zero_grad()
        (loss := engine(batch).mean()).backward()
        if reads_alone and engine.global_steps < 2:
            assert state.rank == 1 or model.first.weight.grad.norm() > 0
            dist.all_reduce(loss.detach())
        optimizer.step()
    result = engine.global_steps, dict(engine.full_state_dict())
    engine.close()
    return result


@pytest.mark.parametrize("reads_alone", [False, True])
def test_a_plain_loop_takes_batches_from_zerods_loader(clusters, launch, reads_alone):
    settings = {"deterministic": not reads_alone, "step_timeout_s": 30}
    config = plain_config(2, clusters[2], loader={"shuffle": False}, **settings)
    config |= {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 4}
    model, data = Small(), torch.randn(20, 12, generator=torch.Generator().manual_seed(0))
    optimizer = adamw(model)
    for batch in data.split(8):
        optimizer.zero_grad()
        model(batch).mean().backward()
        optimizer.step()
    for result in together(launch(2), _train_on_the_loader, config, reads_alone):
        assert_close(result, (3, dict(model.state_dict())))


def test_deepspeeds_accessors_read_and_set_at_full_precision(start):
    run = start(
        partial(lambda model: torch.optim.SGD(model.parameters(), 1.0, 0.5)),
        3,
        bf16={"enabled": True},
    )
    weight, fine = run.model.second.weight, torch.full((12, 24), 1 + 2.0**-12)
    assert utils.safe_get_full_grad(weight) is None
    utils.safe_set_full_fp32_param(weight, fine)
    utils.safe_set_full_optimizer_state(weight, fine * 4, "momentum_buffer")
    run.loss().backward()
    assert torch.equal(utils.safe_get_full_grad(weight).bfloat16(), weight.grad.clone())
    utils.safe_set_full_grad(weight, fine * 8)
    run.optimizer.step()
    assert torch.equal(utils.safe_get_full_optimizer_state(weight, "momentum_buffer"), fine * 10)
    assert torch.equal(utils.safe_get_full_fp32_param(weight), fine * -9)


def _rank_0_logs_norms(run):
    for passes in (1, 2):
        for _ in range(passes):
            (loss := run.loss()).backward()
            if 0 in run.ranks:
                assert run.model.first.weight.grad.norm() > run.model.first.weight.grad.max()
            if run.engine is not None:
                dist.all_reduce(loss.detach())
        run.optimizer.step()
        run.optimizer.zero_grad()


def _rank_0_clips(state, config):
    def program(run):
        run.loss().backward()
        if state.rank == 0:
            clip_grad_norm_(run.parameters, 1e-3)
        with pytest.raises(zerod.ConfigError, match="used the gradient differently"):
            run.optimizer.step()

    return in_zerod(state, program, config)[1]


def _rank_1_runs_more_passes(state, config):
    def passes(run):
        for _ in range(1 + state.rank):
            run.loss().backward()
        run.optimizer.step()

    def program(run):
        with pytest.raises(zerod.ConfigError, match=r"rank 1.* has gone on with another backward"):
            passes(run)

    return in_zerod(state, program, config)[1]


def _rank_1_accumulates_more(run):
    """PyTorch alone has both ranks' losses, so it takes rank 1's extra one by itself."""
    if 1 in run.ranks:
        with no_sync(run):  # As in DDP, it counts where the forward pass is.
            loss = run.model(torch.ones(2, 12)).mean()
        (loss / len(run.ranks)).backward()
    run.loss().backward()
    run.see(clip_grad_norm_(run.parameters, 0.1))
    run.optimizer.step()


def _rank_0_is_interrupted(state, config):
    def two_passes(run):
        run.optimizer.zero_grad()
        for _ in range(2):
            run.loss().backward()
        run.optimizer.step()

    def program(run):
        run.loss().backward()
        if state.rank == 0:
            with contextlib.suppress(KeyboardInterrupt), run.engine._follower.resumable():
                raise KeyboardInterrupt
        else:
            run.optimizer.step()
        two_passes(run)
        run.see(run.engine.global_steps)

    return in_zerod(state, program, config)[0]


def test_ranks_still_meet_after_one_was_interrupted(clusters, launch):
    assert together(launch(2), _rank_0_is_interrupted, plain_config(2, clusters[2])) == [[1], [1]]


@pytest.mark.parametrize("team", ["none", "world"])
def test_ranks_meet_at_each_backward_as_in_ddp(clusters, launch, team):
    trainers = launch(2)
    for stage in (1, 2, 3):
        config = plain_config(stage, clusters[2], team=team, step_timeout_s=30)
        assert_alike(_rank_0_logs_norms, config, trainers=trainers)
        assert_alike(_rank_1_accumulates_more, config, trainers=trainers)
        for refused in (_rank_0_clips, _rank_1_runs_more_passes):
            for weights in together(trainers, refused, config):
                assert_close(weights, dict(Small().state_dict()), tolerance=0)


def test_a_restarted_plain_loop_has_its_scheduler_where_it_was(clusters):
    for job, every in (("each-step", 1), ("mid-epoch", 4), ("epochs-end", 3)):
        config, rates = plain_config(2, clusters[2], job=job), []
        for _ in range(2):
            model = Small()
            engine, optimizer, _, scheduler = zerod.initialize(
                model=model,
                optimizer=adamw(model),
                lr_scheduler=partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
                config=config,
            )
            rates.append(engine.get_lr()[0])
            for step in range(1, 7):
                Run(model, optimizer, [0], engine).steps(1)
                if step % every == 0:
                    scheduler.step()
            rates.append(engine.get_lr()[0])
            engine._connection.close()  # As if it had crashed.
        assert rates[2] == rates[1] == 1e-2 * 0.5 ** (6 // every)


def test_an_optimizer_whose_engine_has_ended_does_not_step(clusters):
    model, config = nn.Linear(2, 2), plain_config(2, clusters[2])
    engine, optimizer, *_ = zerod.initialize(model=model, optimizer=adamw(model), config=config)
    engine.close()
    with pytest.raises(zerod.ZerodError, match="the engine is closed"):
        optimizer.step()
    del engine
    gc.collect()
    with pytest.raises(zerod.ZerodError, match="keep the engine"):
        optimizer.step()
