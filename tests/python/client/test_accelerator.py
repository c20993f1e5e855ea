"""The trainer's side of a GPU, on a stand-in: side streams, pinned slots and background pushes."""

import os
import signal
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import late_accelerator
import remote
import zerod
from metrics import METRICS, Scrape, metrics_address
from models import calm_adamw, stage3
from oracle import (
    Dot,
    Language,
    Oracle,
    Replayed,
    assert_same,
    make_config,
    run_steps,
    tokens,
    train,
)
from processes import eventually, together
from zerod._base.device import Accelerator, choose_device
from zerod._config import load_config

_BUCKET = 1 << 22  # Elements.


@pytest.fixture
def accelerator(monkeypatch):
    made = late_accelerator.LateAccelerator()
    monkeypatch.setattr(*late_accelerator.FACTORY, lambda _: made)
    return made


@pytest.mark.parametrize("stage, transport", [(1, "shm"), (2, "shm"), (2, "grpc"), (3, "shm")])
def test_training_matches_that_in_main_memory(attach, request, stage, transport):
    def run():
        config = make_config(stage, 2, bf16={"enabled": True}, zerod={"transport": transport})
        engine = attach(Language(recompute=True), config)
        norms = [result.grad_norm for result in run_steps(engine, range(2))]
        engine.module.norm.weight.data.mul_(0.5)
        engine.module.offset.add_(1)
        norms += [result.grad_norm for result in run_steps(engine, range(2, 4))]
        return norms, engine.full_state_dict(), engine

    norms, masters, _ = run()
    accelerator = request.getfixturevalue("accelerator")
    its_norms, its_masters, engine = run()
    assert its_norms == norms
    assert_same(its_masters, masters)
    assert accelerator.copies > 0 and len(accelerator.pinned) == 4
    engine.close()
    assert not accelerator.pinned


@pytest.mark.parametrize("stage", [2, 3])
def test_a_team_matches_pytorch(launch, clusters, stage):
    trainers, oracle = launch(2), Oracle(Language(), calm_adamw)
    together(trainers, late_accelerator.install)
    config = stage3(1, param_persistence_threshold=128, reduce_bucket_size=20000, stage=stage)
    together(trainers, remote.start, config, address=clusters[2], team="world")
    for step in range(3):
        together(trainers, remote.step, step)
        oracle.step([tokens(step, 0), tokens(step, 1)])
    assert oracle.error(trainers[1].call(remote.masters)) < 1e-4


def _buckets(count):
    model = Dot(**{f"w{i}": torch.zeros(_BUCKET) for i in range(count)})
    return model, {name: torch.ones(_BUCKET) for name, _ in model.named_parameters()}


def _descend(**sections):
    return make_config(optimizer=("SGD", {"lr": 1}), clip=0, **sections)


def test_backward_does_not_wait_for_the_device_and_pushes_need_no_step(
    start_daemon, attach, accelerator
):
    daemon, (model, inputs) = start_daemon(*METRICS), _buckets(2)
    engine = attach(model, _descend(zerod={"address": daemon.address}))

    def sent_bytes():
        scrape = Scrape(metrics_address(daemon))
        return scrape.total("zerod_transfer_bytes_total", direction="received")

    before = sent_bytes()
    accelerator.is_computed.clear()
    engine.backward(engine(inputs))
    assert sent_bytes() == before
    accelerator.is_computed.set()
    eventually(lambda: sent_bytes() == before + 2 * 4 * _BUCKET)
    engine.step()
    assert all(bool((weights == -1).all()) for weights in model.parameters())


def test_backward_waits_once_too_many_gradients_are_kept_and_heeds_ctrl_c(attach, accelerator):
    model, inputs = _buckets(1)
    engine = attach(model, _descend())
    engine.set_gradient_accumulation_boundary(False)
    accelerator.is_computed.clear()
    for _ in range(17):  # 256 MiB, and the one that passes it.
        engine.backward(engine(inputs))
    marks = len(accelerator.marks)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        engine.backward(engine(inputs))
    assert len(accelerator.marks) == marks
    accelerator.is_computed.set()
    engine.set_gradient_accumulation_boundary(True)
    assert engine.step().outcome == "void"
    assert train(engine, [inputs]).outcome == "applied"
    assert bool((model.w0 == -1).all())


@pytest.mark.parametrize("stage", [1, 2])
def test_a_gradient_is_not_read_from_memory_that_the_next_forward_reuses(
    attach, accelerator, stage
):
    engine = attach(
        Replayed(w=torch.zeros(3)), _descend() | {"zero_optimization": {"stage": stage}}
    )
    accelerator.is_computed.clear()  # So nothing leaves before the step.
    for value, is_last in [(1.0, False), (3.0, True)]:
        engine.set_gradient_accumulation_boundary(is_last)
        engine.backward(engine({"w": torch.full((3,), value)}), weight=1)
        if not is_last:
            engine.step()
    engine({"w": torch.zeros(3)})
    accelerator.is_computed.set()
    assert engine.step().outcome == "applied"
    assert engine.module.w.tolist() == [-2, -2, -2]


def test_nor_is_one_that_is_kept_to_the_end_of_a_deterministic_micro_batch(attach):
    config = _descend() | {"train_batch_size": 1, "zerod": {"deterministic": True}}
    engine = attach(Replayed(w=torch.zeros(3)), config, training_data=[torch.ones(3)] * 2)
    outcomes = []
    for (batch,) in engine.training_dataloader:
        for factor in (1, 3):
            engine.backward(engine({"w": factor * batch}))
        outcomes.append(engine.step().outcome)
    assert outcomes == ["void", "applied", "applied"]
    assert engine.module.w.tolist() == [-8, -8, -8]


def test_each_gradient_is_awaited_on_the_stream_that_made_it(attach, accelerator):
    model = Dot(early=torch.zeros(2), late=torch.zeros(2))
    engine, first = attach(model, _descend()), accelerator.stream
    model.early.register_hook(lambda _: accelerator.switch_stream())
    accelerator.marks.clear()
    engine.backward(engine({"early": torch.ones(2), "late": torch.ones(2)}))
    assert accelerator.marks == [first, accelerator.stream] and accelerator.stream is not first


def test_an_error_of_the_device_ends_the_training(attach, accelerator):
    engine = attach(Language())
    accelerator.failure = RuntimeError("an illegal memory access was encountered\nand advice")
    with pytest.raises(zerod.ZerodError, match=r"device failed: an illegal .* encountered$"):
        train(engine, [tokens(0)])


def test_a_device_that_never_finishes_is_a_time_out_and_holds_up_no_close(attach, accelerator):
    engine = attach(Language(), make_config(zerod={"step_timeout_s": 1}))
    accelerator.is_computed.clear()
    with pytest.raises(zerod.StepTimeout, match="the GPU did not finish its work within 1s"):
        train(engine, [tokens(0)])
    engine.close()
    assert len(accelerator.pinned) == 4  # CUDA would wait for the device before it unpins.


def test_close_gives_up_on_a_device_that_nothing_has_waited_for(attach, accelerator):
    engine = attach(Language(), make_config(zerod={"step_timeout_s": 1}))
    accelerator.is_computed.clear()
    engine.close()
    assert len(accelerator.pinned) == 4


def test_ctrl_c_ends_the_wait_of_close_and_frees_nothing(attach, accelerator):
    engine = attach(Language())
    asked = threading.Event()

    def never():
        if not asked.is_set():
            asked.set()
            os.kill(os.getpid(), signal.SIGINT)
        return False

    accelerator.mark = lambda: never
    with pytest.raises(KeyboardInterrupt):
        engine.close()
    assert len(accelerator.pinned) == 4


def test_close_gives_up_an_unpin_that_another_stream_blocks(attach, accelerator):
    engine = attach(Language(), make_config(zerod={"step_timeout_s": 1}))
    accelerator.is_idle.clear()
    engine.close()
    assert len(accelerator.pinned) == 4
    accelerator.is_idle.set()
    eventually(lambda: not accelerator.pinned)


@pytest.mark.parametrize("is_broken", [False, True])
def test_an_unpin_makes_no_context_on_the_first_gpu(monkeypatch, is_broken):
    calls = []

    def set_device_index(index):
        calls.append(("device", index))
        if is_broken:
            raise RuntimeError("device-side assert triggered")

    runtime = SimpleNamespace(cudaHostRegister=print, cudaHostUnregister=calls.append)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.accelerator, "set_device_index", set_device_index)
    accelerator = Accelerator.__new__(Accelerator)
    accelerator.device = torch.device("cuda", 3)
    accelerator.pinning(4096, 1)[1]()
    assert calls == [("device", 3)] + [4096] * (not is_broken)


def test_an_error_of_a_signal_handler_is_not_the_devices(attach, accelerator):
    def interrupted():
        del accelerator.mark
        raise RuntimeError("preempted")

    engine = attach(Dot(w=torch.zeros(2)), _descend())
    accelerator.mark = interrupted
    with pytest.raises(RuntimeError, match=r"^preempted$"):
        train(engine, [{"w": torch.ones(2)}])
    assert engine.step().outcome == "void"
    assert train(engine, [{"w": torch.ones(2)}]).outcome == "applied"


@pytest.mark.parametrize("takes_a_step", [False, True])
def test_a_broken_device_is_named_and_close_raises_nothing(attach, accelerator, takes_a_step):
    def fail():
        raise RuntimeError("device-side assert triggered")

    engine = attach(Language())
    accelerator.mark = fail
    if takes_a_step:
        with pytest.raises(zerod.ZerodError, match="device failed: device-side assert"):
            train(engine, [tokens(0)])
    engine.close()
    assert not accelerator.pinned


@pytest.mark.parametrize(
    "zero, own, has_gpu, tier, team",
    [
        ({}, {}, True, "gpu", "world"),
        ({}, {}, False, "cpu", "none"),
        ({}, {"device": "cpu"}, True, "cpu", "none"),
        ({}, {"team": "none"}, True, "gpu", "none"),
        ({"offload_optimizer": {"device": "cpu"}}, {}, True, "cpu", "world"),
        ({"cpu_offload": True}, {}, True, "cpu", "world"),
        ({"offload_optimizer": {"device": "nvme"}}, {"address": "a:1"}, True, "nvme", "world"),
    ],
)
def test_the_tier_and_the_team_follow_the_device(zero, own, has_gpu, tier, team):
    source = {"zero_optimization": zero, "zerod": {"gpu_memory": "2GiB", **own}}
    config = load_config(source, world_size=2, environ={}, has_gpu=lambda: has_gpu)
    assert (config.tier, config.team, config.gpu_memory_bytes) == (tier, team, 2 << 30)
    assert ("zerod.gpu_memory" in config.no_effect) == (tier != "gpu")


@pytest.mark.parametrize(
    "own, message",
    [
        ({"transport": "nccl"}, "this trainer is not on a GPU"),
        ({"gpu_memory": "lots"}, 'zerod.gpu_memory is "lots": expected a size'),
        ({"gpu_memory": -1}, "expected a size"),
    ],
)
def test_bad_gpu_settings_are_refused(own, message):
    with pytest.raises(zerod.ConfigError, match=message):
        load_config({"zerod": own}, world_size=1, environ={})


def test_a_model_in_main_memory_goes_to_the_local_ranks_gpu(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    assert choose_device(nn.Linear(1, 1), True, 3) == torch.device("cuda", 3)
    assert choose_device(nn.Linear(1, 1), False, 3) == torch.device("cpu")
