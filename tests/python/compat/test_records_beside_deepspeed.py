"""Accumulation, and what the monitors record of it, under the installed DeepSpeed and zerod."""

import csv
import os
import sys
from types import SimpleNamespace

import pytest
import torch

import zerod
from oracle import Language, make_config, tokens
from processes import Launches
from zerod._compat.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

# How many micro-batches each step has.
COUNTS = 2, 2, 1, 3, 4
CASES = [(stage, is_managed) for stage in (2, 3) for is_managed in (True, False)]
RECORDED = "Train/Samples/train_loss", "Train/Samples/lr"


def _mock_the_services():
    """Returns the calls that each gets."""
    calls = {"wandb": [], "comet": []}

    def log_metric(name, value, step):
        calls["comet"].append((name, step, value))

    def start(**options):
        calls["comet"].append(options)
        methods = {"log_metric": log_metric, "__internal_api__log_metric__": log_metric}
        return SimpleNamespace(set_name=calls["comet"].append, **methods)

    def log(data, step, commit=None):
        calls["wandb"].extend((name, step, value) for name, value in data.items())

    sys.modules["comet_ml"] = SimpleNamespace(start=start, __version__="3.59.1")
    sys.modules["wandb"] = SimpleNamespace(init=lambda **o: calls["wandb"].append(o), log=log)
    return calls


def _train(package, stage, is_managed, out):
    config = make_config(
        stage,
        accumulation=2,
        optimizer=("SGD", {"lr": 0.1}),
        clip=0,
        train_micro_batch_size_per_gpu=3,
        managed_gradient_accumulation=is_managed,
        scheduler={"type": "WarmupLR", "params": {"warmup_max_lr": 0.1, "warmup_num_steps": 9}},
        zero_allow_untested_optimizer=1,
        csv_monitor={"enabled": True, "output_path": str(out), "job_name": "run"},
        wandb={"enabled": True, "group": "g", "team": "t"},
        comet={"enabled": True, "project": "p", "experiment_name": "e", "samples_log_interval": 9},
    )
    calls, model, counts = _mock_the_services(), Language(), []
    del model.unused
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine = package.initialize(model=model, model_parameters=trained, config=config)[0]
    for step, count in enumerate(COUNTS):
        if is_managed:
            engine.set_train_batch_size(3 * count)
            engine.micro_steps = 0  # DeepSpeed takes it modulo the new count.
        for number in range(count):
            engine.backward(engine(tokens(step, number)))
            if is_managed or number + 1 == count:
                engine.step()
        counts.append((engine.global_steps, engine.global_samples))
    engine.save_checkpoint(out)
    engine.destroy()
    return SimpleNamespace(calls=calls, counts=counts, out=out)


def _run_cases(_, name, out):
    package = zerod
    if name == "deepspeed":
        os.environ["DS_ACCELERATOR"] = "cpu"
        del sys.modules["deepspeed"]
        import deepspeed as package

        # It would first compile a faster all-reduce, for a minute.
        package.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return {case: _train(package, *case, out / str(number)) for number, case in enumerate(CASES)}


def _read_with_deepspeed(_, out):
    from deepspeed.utils import zero_to_fp32

    return zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(out)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    launches, names = Launches(), ("zerod", "deepspeed")
    try:
        trainers = [
            launches.start(1)[0].submit(_run_cases, name, tmp_path_factory.mktemp(name))
            for name in names
        ]
        ours, theirs = (trainer.result(timeout_s=240) for trainer in trainers)
        for run in theirs.values():
            run.weights = trainers[1].call(_read_with_deepspeed, run.out)
    finally:
        launches.kill()
    return {case: (ours[case], theirs[case]) for case in CASES}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_steps_of_changing_size_are_deepspeeds(runs, case):
    ours, theirs = runs[case]
    assert ours.counts == theirs.counts == [(1, 6), (2, 12), (3, 15), (4, 24), (5, 36)]
    weights = get_fp32_state_dict_from_zero_checkpoint(ours.out)
    torch.testing.assert_close(weights, dict(theirs.weights))
    assert (weights["norm.bias"].abs() > 1e-3).any()


@pytest.mark.parametrize("case", CASES[::2], ids=str)
def test_zero_to_fp32_reads_deepspeeds_checkpoint_as_deepspeed_does(runs, case):
    theirs = runs[case][1]
    weights = get_fp32_state_dict_from_zero_checkpoint(theirs.out)
    torch.testing.assert_close(weights, dict(theirs.weights), rtol=0, atol=0)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_csv_files_are_deepspeeds(runs, case):
    ours, theirs = (run.out / "run" for run in runs[case])
    assert sorted(os.listdir(theirs)) == sorted(f"{n.replace('/', '_')}.csv" for n in RECORDED)
    for name in os.listdir(theirs):
        got, expected = (list(csv.reader((d / name).read_text().split())) for d in (ours, theirs))
        assert got[0] == expected[0] and len(expected) == 1 + len(COUNTS)
        assert [(x, float(y)) for x, y in got[1:]] == [
            (x, pytest.approx(float(y), rel=1e-5)) for x, y in expected[1:]
        ]


@pytest.mark.parametrize("service", ["wandb", "comet"])
@pytest.mark.parametrize("case", CASES[:2], ids=str)
def test_a_service_gets_deepspeeds_calls_and_the_norm(runs, case, service):
    ours, theirs = (run.calls[service] for run in runs[case])
    events = [call for call in ours if isinstance(call, tuple)]
    assert {event[0] for event in events} == {*RECORDED, "Train/Samples/grad_norm"}
    assert [call for call in ours if call not in events or call[0] in RECORDED] == [
        (*call[:2], pytest.approx(call[2], rel=1e-5)) if isinstance(call, tuple) else call
        for call in theirs
    ]
