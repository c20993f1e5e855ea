"""DeepSpeed's interface, beyond what the script beside it uses."""

import argparse
import logging
import mmap
import os
import re

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import remote
import zerod
from models import released, stage3
from oracle import ADAMW, Dot, Language, Oracle, assert_same, make_config, run_steps, tokens, train
from processes import together
from zerod.runtime.lr_schedules import OneCycle, WarmupLR
from zerod.runtime.zero.partition_parameters import ZeroParamStatus

DESCEND = {"optimizer": ("SGD", {"lr": 1}), "clip": 0}


def test_the_configuration_comes_from_the_arguments(tmp_path):
    (path := tmp_path / "ds.json").write_text("{train_batch_size: 6}")
    parser = zerod.add_config_arguments(argparse.ArgumentParser())
    arguments = parser.parse_args(["--deepspeed", "--deepspeed_config", str(path)])
    engine = zerod.initialize(arguments, Language())[0]
    assert arguments.deepspeed and engine.get_batch_info() == (6, 6, 1)
    assert engine.config == {"train_batch_size": 6}
    engine.destroy()
    with pytest.raises(zerod.ConfigError, match="mpu="):
        zerod.initialize(model=Language(), mpu=object(), config_params={})


def _sum_of_ranks(state, address, **arguments):
    config = make_config(zerod={"address": address})
    state.engine = zerod.initialize(model=Language(), config=config, **arguments)[0]
    if not zerod.comm.is_initialized():
        return None
    zerod.comm.all_reduce(total := torch.tensor(zerod.comm.get_rank() + 1))
    return int(total)


def test_initialize_starts_the_process_group_under_a_launcher(launch, clusters):
    assert together(launch(2), _sum_of_ranks, clusters[1]) == [3, 3]
    assert together(launch(2), _sum_of_ranks, clusters[1], dist_init_required=False) == [None] * 2
    assert together(launch(1, alone=True), _sum_of_ranks, clusters[1]) == [None]


def _alone(_):
    zerod.init_distributed()
    zerod.init_distributed()
    dist.barrier()
    return dist.get_rank(), dist.get_world_size(), os.environ["LOCAL_RANK"]


def test_init_distributed_needs_no_launcher(launch):
    assert launch(1, alone=True)[0].call(_alone) == (0, 1, "0")


def test_the_accelerator_of_a_cpu():
    accelerator = zerod.get_accelerator()
    assert accelerator.is_available() and accelerator.device_count() == 1
    assert torch.device(accelerator.current_device_name()) == torch.device(
        accelerator.device_name(0)
    )
    before = accelerator.memory_allocated()
    # In a mapping of its own, since malloc may hand out freed memory that is still resident.
    values = torch.frombuffer(mmap.mmap(-1, 1 << 26), dtype=torch.float32).fill_(1)
    assert accelerator.memory_allocated() >= before + values.nbytes * 0.9
    assert accelerator.total_memory() > accelerator.max_memory_allocated() >= values.nbytes


def test_stage_3_parameters_say_whether_they_are_here(attach):
    with zerod.zero.Init():
        model = Language()
    assert model.embedding.weight.ds_status is ZeroParamStatus.NOT_AVAILABLE
    attach(model, stage3(param_persistence_threshold=200))
    large, small = model.embedding.weight, model.norm.bias
    assert (large.ds_shape, large.ds_numel, small.ds_numel) == (large.shape, large.numel(), 128)
    assert len({parameter.ds_id for parameter in model.parameters()}) == len([*model.parameters()])
    assert (large.ds_status.name, small.ds_status.name) == ("NOT_AVAILABLE", "AVAILABLE")
    with zerod.zero.GatheredParameters(large), zerod.zero.GatheredParameters([], modifier_rank=0):
        assert large.ds_status is ZeroParamStatus.AVAILABLE
    assert not hasattr(attach(Language()).module.norm.bias, "ds_id")


def test_masters_and_slots_can_be_read(attach):
    model = Dot(w=torch.full([3], 1 + 2**-12), frozen=torch.ones(2))
    model.frozen.requires_grad_(False)
    engine = attach(model, make_config(clip=0, bf16={"enabled": True}))
    assert zerod.utils.safe_get_full_fp32_param(model.w).tolist() == [1 + 2**-12] * 3
    train(engine, [{"w": torch.full([3], 2.0)}])
    average = zerod.utils.safe_get_full_optimizer_state(model.w, "exp_avg")
    assert average.tolist() == pytest.approx([0.2] * 3)
    assert zerod.utils.safe_get_full_optimizer_state(model.frozen, "exp_avg") is None
    assert zerod.utils.safe_get_full_fp32_param(torch.ones(1)) is None
    with pytest.raises(ValueError, match="no module"):
        zerod.utils.set_z3_leaf_modules(model, ["Linear"])


def _sum_two(state):
    for value in (1.0, 2.0):
        loss = state.engine({"w": torch.tensor([value * (state.rank + 1)])})
        assert state.engine.backward(loss, scale_wrt_gas=False) == loss
        state.engine.step()
    return state.model.w.item()


@pytest.mark.parametrize("stage", [1, 2])
def test_without_scaling_micro_batches_are_summed_and_trainers_averaged(launch, clusters, stage):
    trainers, model = launch(2), Dot(w=torch.zeros(1))
    together(trainers, remote.start, make_config(stage, 2, **DESCEND), model, address=clusters[1])
    assert together(trainers, _sum_two) == [-4.5, -4.5]


@pytest.mark.parametrize("stage", [1, 2])
def test_any_number_of_backwards_is_divided_by_the_accumulation_count(attach, stage):
    model = Dot(w=torch.zeros(1))
    engine = attach(model, make_config(stage, 2, **DESCEND))
    steps = [([[1, 2], [5]], -4), ([[1], [2], [6]], -8.5), ([[1, 2]], -10), ([[4]], -12)]
    for micro_batches, expected in steps:
        for number, values in enumerate(micro_batches, 1):
            engine.set_gradient_accumulation_boundary(number == len(micro_batches))
            for value in values:
                engine.backward(engine({"w": torch.tensor([float(value)])}))
            engine.step()
        assert model.w.item() == pytest.approx(expected)


def test_a_model_that_deepspeed_has_partitioned_is_refused(attach):
    model = Dot(w=torch.zeros(0))
    model.w.ds_tensor = torch.zeros(3)
    with pytest.raises(zerod.ConfigError, match="HfDeepSpeedConfig"):
        attach(model)


def test_stage_3_parameters_can_be_saved_and_used_between_clipping_and_the_step(attach, tmp_path):
    engine = attach(model := Language(), stage3())
    torch.save(dict(model.named_parameters()), tmp_path / "weights")
    assert_same(torch.load(tmp_path / "weights"), dict(Language().named_parameters()))
    engine.backward(loss := engine(tokens(0)))
    engine.clip_grad_norm_(1)
    assert engine(tokens(0)) == loss
    assert engine.step().outcome == "applied"


def test_clipping_by_a_call(attach, caplog):
    model = Dot(w=torch.zeros(2))
    engine, gradient = (
        attach(model, make_config(accumulation=2, **DESCEND)),
        torch.tensor([3.0, 4.0]),
    )
    for is_last in (False, True):
        engine.backward(engine({"w": gradient}))
        if not is_last:
            with pytest.raises(zerod.ConfigError, match="only at an accumulation boundary"):
                engine.clip_grad_norm_(1)
            engine.step()
    assert engine.clip_grad_norm_(0.5) == 5
    assert engine.clip_grad_norm_(float("inf")) == pytest.approx(0.5)
    assert model.w.grad.tolist() == pytest.approx([0.3, 0.4])
    engine.optimizer.param_groups[0]["lr"] = 2
    assert engine.step().grad_norm == 5
    assert model.w.tolist() == pytest.approx([-0.6, -0.8])
    train(engine, [{"w": gradient}])
    assert model.w.tolist() == pytest.approx([-6.6, -8.8])

    limited = attach(Dot(w=torch.zeros(2)), make_config(optimizer=("SGD", {"lr": 1}), clip=1))
    limited.backward(limited({"w": gradient}))
    limited.clip_grad_norm_(3)
    limited.step()
    assert limited.module.w.norm().item() == pytest.approx(1)
    assert "a max_norm of 3 has no effect" in caplog.text


@pytest.mark.parametrize(("asked", "limit"), [(3, 3), (0.5, 0.5), (float("inf"), 1), (None, 1)])
def test_a_scripts_limit_replaces_the_default(attach, asked, limit):
    plain, gradient = torch.zeros(2, requires_grad=True), torch.tensor([3.0, 4.0])
    plain.grad = gradient.clone()
    torch.nn.utils.clip_grad_norm_([plain], limit)
    config = {"optimizer": {"type": "SGD", "params": {"lr": 1}}}
    engine = attach(Dot(w=torch.zeros(2)), config)
    engine.backward(engine({"w": gradient}))
    if asked is not None:
        engine.clip_grad_norm_(asked)
    engine.step()
    torch.testing.assert_close(engine.module.w.detach(), -plain.grad)


def _measure(state):
    remote.backward(state, 0)
    return state.engine.clip_grad_norm_(1)


def test_a_trainer_lost_before_the_norm_makes_a_void_step(launch, clusters):
    trainers = launch(2)
    together(trainers, remote.start, address=clusters[1], elastic=True)
    trainers[1].kill()
    assert trainers[0].call(_measure) == 0
    assert trainers[0].call(remote.finish_step).outcome == "void"
    assert trainers[0].call(_measure) > 0
    assert trainers[0].call(remote.finish_step).outcome == "applied"


@pytest.mark.parametrize("stage", [0, 3])
def test_an_engine_without_an_optimizer_computes_and_keeps_no_state(attach, tmp_path, stage):
    config = {"zero_optimization": stage3()["zero_optimization"] | {"stage": stage}}
    engine = attach(Language(), config)
    assert engine.optimizer is None and bool(released(engine).backings) == (stage == 3)
    with torch.no_grad():
        assert engine(tokens(0)) == Language()(tokens(0))
    engine(tokens(0)).backward()
    assert all(parameter.grad is None for parameter in engine.parameters())
    trained = attach(Language(seed=1))
    sizes = [
        sum(shard.memory_bytes for shard in each._connection.trainer.admission.shards)
        for each in (engine, trained)
    ]
    assert sizes[0] < sizes[1] - 10 * sum(p.numel() for p in Language().parameters())
    for call in (engine.step, lambda: engine.backward(torch.ones(1))):
        with pytest.raises(zerod.ConfigError, match="there is no optimizer"):
            call()
    run_steps(trained, [0])
    trained.save_checkpoint(tmp_path)
    engine.load_checkpoint(tmp_path)
    assert_same(engine.full_state_dict(), trained.full_state_dict())


def test_an_engine_that_trains_takes_the_model_over_from_one_that_does_not(attach):
    model, config = Language(), stage3(max_live_parameters=1000)
    first = attach(model, {"zero_optimization": config["zero_optimization"]})
    second = attach(model, config | {"optimizer": {"type": "AdamW", "params": ADAMW}})
    with pytest.raises(zerod.ZerodError, match="closed"):
        first.full_state_dict()
    run_steps(second, [0])
    oracle = Oracle(Language())
    oracle.step([tokens(0, 0), tokens(0, 1)])
    assert oracle.error(second.full_state_dict()) < 1e-4


def _train_two_beside_a_teacher(state, environ):
    os.environ.update(environ)
    teacher = zerod.initialize(model=Language(9), config={"zero_optimization": {"stage": 3}})[0]
    configs = make_config(2), make_config(3, zerod={"team": "world"})
    engines = [zerod.initialize(model=Language(i), config=c)[0] for i, c in enumerate(configs)]
    for step in range(2):
        losses = [engine(tokens(step, state.rank)) for engine in engines]
        with torch.no_grad():
            assert teacher.eval()(tokens(step)) == Language(9)(tokens(step))
        for engine, loss in zip(engines, losses, strict=True):
            engine.backward(loss)
        for engine in reversed(engines):
            engine.step()
    state.engines = [teacher, *engines]
    return [(engine._membership.job, engine.full_state_dict()) for engine in engines]


@pytest.mark.parametrize("is_named", [False, True], ids=["private", "named"])
def test_several_engines_in_one_process(launch, start_daemon, is_named):
    environ = {"ZEROD_ADDRESS": start_daemon().address, "ZEROD_JOB": "run"} if is_named else {}
    results = together(launch(2), _train_two_beside_a_teacher, environ)[1]
    assert ([job for job, _ in results] == ["run", "run-2"]) == is_named
    for seed, (_, masters) in enumerate(results):
        oracle = Oracle(Language(seed))
        for step in range(2):
            oracle.step([tokens(step, 0), tokens(step, 1)])
        assert oracle.error(masters) < 1e-4


def test_a_scripts_next_model_does_not_resume_the_launchers_job(start_daemon, monkeypatch):
    monkeypatch.setenv("ZEROD_ADDRESS", start_daemon().address)
    monkeypatch.setenv("ZEROD_JOB", "search")
    for seed, job in enumerate(["search", "search-2"]):
        engine = zerod.initialize(model=Language(seed), config=make_config())[0]
        try:
            assert (engine._membership.job, engine.resumed) == (job, False)
            run_steps(engine, [0])
        finally:
            engine.close()


def test_progress_and_times_are_logged_and_written_for_tensorboard(attach, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    board = {"enabled": True, "output_path": str(tmp_path), "job_name": "run"}
    reports = {"steps_per_print": 2, "wall_clock_breakdown": True, "tensorboard": board}
    schedule = {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}
    config = make_config(accumulation=2, train_batch_size=6, scheduler=schedule, **reports)
    engine, losses, norms = attach(Language(), config), [], []
    for step in range(4):
        with torch.no_grad():
            losses.append(float(engine(tokens(step, 0)) + engine(tokens(step, 1))) / 2)
        norms.append(run_steps(engine, [step])[0].grad_norm)

    assert re.findall(r"step=(\d+), skipped=0, loss=([\d.]+)", caplog.text) == [
        (str(step), f"{losses[step - 1]:.4g}") for step in (2, 4)
    ]
    assert caplog.text.count("samples/s=") == 1
    times = re.findall(r"step \d: forward (.*) ms, backward (.*) ms, step (.*) ms", caplog.text)
    assert len(times) == 4 and all(float(time) > 0 for row in times for time in row)
    events = EventAccumulator(str(tmp_path / "run")).Reload()

    def series(name):
        return {event.step: event.value for event in events.Scalars(f"Train/Samples/{name}")}

    assert series("train_loss") == pytest.approx(dict(zip(range(0, 24, 6), losses, strict=True)))
    assert series("grad_norm") == pytest.approx(dict(zip(range(6, 30, 6), norms, strict=True)))
    assert series("lr") == pytest.approx({6 * step: 0.01 / 2**step for step in range(1, 5)})
    assert len(series("elapsed_time_ms_backward")) == 4


def test_a_directory_that_tensorboard_cannot_use_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    board = {"enabled": True, "output_path": str(tmp_path / "file")}
    with pytest.raises(zerod.ConfigError, match="tensorboard cannot write to"):
        zerod.initialize(model=Language(), config=make_config(tensorboard=board))


@pytest.mark.parametrize(
    "kind, params, expected",
    [
        ("WarmupLR", {"warmup_num_steps": 0}, "warmup_num_steps is 0"),
        ("WarmupLR", {"warmup_type": "cosine"}, 'expected "log" or "linear"'),
        ("WarmupLR", {"warmup_max_lr": [1, 2]}, "has 2 values, for 1 parameter groups"),
        ("WarmupLR", {"warmup_step": 1}, "warmup_step"),
        ("WarmupDecayLR", {}, "total_num_steps"),
        ("OneCycle", {"cycle_min_lr": -1, "cycle_max_lr": 1}, "cycle_min_lr is -1"),
    ],
)
def test_bad_schedules_are_refused(kind, params, expected):
    config = make_config(scheduler={"type": kind, "params": params})
    with pytest.raises(zerod.ConfigError, match=expected):
        zerod.initialize(model=Language(), config=config)


@pytest.mark.parametrize(
    "make", [lambda o: WarmupLR(o, warmup_num_steps=5.0), lambda o: OneCycle(o, 0.01, 0.1, 0, 3)]
)
def test_a_schedule_goes_on_after_a_checkpoint(attach, tmp_path, make):
    first, second = (attach(Language(), lr_scheduler=make) for _ in range(2))
    run_steps(first, range(3))
    first.save_checkpoint(tmp_path)
    second.load_checkpoint(tmp_path)
    assert run_steps(second, range(3, 6)) == run_steps(first, range(3, 6))
    assert_same(second.full_state_dict(), first.full_state_dict())
