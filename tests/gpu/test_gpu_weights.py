"""Weights and buffers on the GPU that are edited, loaded, added, deferred, saved or read."""

import tempfile

import pytest
import torch
from torch import nn

import zerod
from harness import (
    BF16,
    DEVICE,
    Oracle,
    assert_same,
    check_engine,
    config_for,
    elements,
    gpu_bytes,
    on_cpu,
    route,
    tiny,
    tokens,
    train_beside,
    usual_route,
)
from oracle import train
from planning import plan_of

TIERS = pytest.mark.parametrize("tier", ["gpu", "cpu"])
TIERS_AND_STAGES = pytest.mark.parametrize("tier, stage", [("gpu", 2), ("gpu", 3), ("cpu", 2)])
EDITS = [
    lambda model: model.embedding.weight.data[-1, -1].add_(0.5),
    lambda model: model.blocks[0].qkv.weight.data.mul_(0.5),
    lambda model: setattr(model.norm.bias, "data", torch.full_like(model.norm.bias, 0.1)),
    lambda model: model.positions.weight.data.copy_(model.positions.weight.data.flip(0)),
]


@TIERS_AND_STAGES
def test_edits_through_data_reach_the_job(attach, tier, stage):
    model = tiny()
    reference, engine = Oracle(model), attach(model, config_for(tier, stage))
    for step, edit in enumerate(EDITS):
        edit(model)
        edit(reference.master)
        train_beside(engine, reference, [step])
        check_engine(engine, reference)


class Convolutional(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        first, second = nn.Conv2d(3, 16, 3, bias=False), nn.Conv2d(16, 8, 3)
        super().__init__(first, nn.BatchNorm2d(16), nn.Tanh(), second)
        self.register_buffer("mask", torch.tensor([True, False, True]))

    def forward(self, images):
        return super().forward(images).square().mean()


def images(*seed):
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    return (torch.randn(4, 3, 10, 10, generator=generator) + 1).to(DEVICE)


@TIERS
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_batch_norm_buffers_and_memory_formats(attach, tier, layout):
    model = Convolutional().to(DEVICE, memory_format=layout)
    reference, engine = Oracle(model), attach(model, config_for(tier))
    train_beside(engine, reference, range(3), images)
    check_engine(engine, reference)
    assert engine.full_state_dict()["1.num_batches_tracked"] == 6
    assert model[3].weight.is_contiguous(memory_format=layout)


@TIERS_AND_STAGES
def test_load_state_dict_from_either_device_keeps_the_optimizers_state(attach, tier, stage):
    model = tiny()
    reference, engine = Oracle(model), attach(model, config_for(tier, stage))
    for step, device in enumerate(["cpu", DEVICE]):
        train_beside(engine, reference, [step])
        state = tiny(seed=1 + step).to(device).state_dict()
        engine.load_state_dict(state)
        reference.master.load_state_dict(state)
        assert_same(engine.full_state_dict(), on_cpu(state))
    reference.start = state
    train_beside(engine, reference, [2, 3])
    check_engine(engine, reference)


def test_fp32_weights_from_main_memory_reach_the_masters_of_a_bf16_model(attach):
    engine, state = attach(tiny(), config_for(**BF16)), tiny(seed=1).state_dict()
    engine.load_state_dict(state)
    assert_same(engine.full_state_dict(), state)


def unfreeze(model, _):
    model.blocks[0].requires_grad_(True)


def add_a_layer(model, optimizer):
    torch.manual_seed(1)
    model.blocks.append(added := nn.Linear(256, 256).to(DEVICE))
    optimizer.add_param_group({"params": list(added.parameters()), "lr": 0.003})


@TIERS_AND_STAGES
def test_unfreezing_and_adding_parameters(attach, tier, stage):
    model = tiny()
    model.blocks[0].requires_grad_(False)
    reference, engine = Oracle(model), attach(model, config_for(tier, stage))
    train_beside(engine, reference, [0])
    for step, change in enumerate([unfreeze, add_a_layer], start=1):
        change(model, engine.optimizer)
        change(reference.master, reference.optimizer)
        reference.start = {k: v.clone() for k, v in reference.master.state_dict().items()}
        train_beside(engine, reference, [step])
        check_engine(engine, reference, 1e-3)
    assert route(engine) == usual_route(tier)


@TIERS
def test_zero_init_gathering_and_closing_at_stage_3(attach, tier):
    reference = Oracle(tiny())
    with zerod.zero.Init():
        model = tiny()
    engine = attach(model, config_for(tier, 3))
    train_beside(engine, reference, [0])
    weight = model.blocks[1].qkv.weight
    with zerod.zero.GatheredParameters(weight, modifier_rank=0):
        assert type(weight.data) is torch.Tensor and weight.data.device == DEVICE
        assert torch.equal(weight.data.cpu(), engine.full_state_dict()["blocks.1.qkv.weight"])
        weight.data.mul_(0.5)
    reference.master.blocks[1].qkv.weight.data.mul_(0.5)
    train_beside(engine, reference, [1, 2])
    check_engine(engine, reference)

    masters = engine.full_state_dict()
    engine.close()
    assert {(type(p), p.device) for p in model.parameters()} == {(nn.Parameter, DEVICE)}
    assert_same(on_cpu(model.state_dict()), masters)
    assert model(tokens(0)).isfinite()


@pytest.mark.parametrize("writer", ["daemon", "trainer"])
def test_checkpoints_cross_between_the_gpu_and_cpu_tiers(attach, tmp_path, writer):
    reference = Oracle(tiny())
    with tempfile.TemporaryDirectory() as outside_the_root:
        directory = tmp_path if writer == "daemon" else outside_the_root
        for step, (tier, stage) in enumerate([("gpu", 2), ("cpu", 3), ("gpu", 3)]):
            engine = attach(tiny(seed=step), config_for(tier, stage))
            engine.load_checkpoint(directory)
            assert engine.global_steps == step
            train_beside(engine, reference, [step])
            check_engine(engine, reference)
            assert route(engine) == usual_route(tier)
            engine.save_checkpoint(directory)
            engine.close()


def test_a_save_in_the_background_holds_its_own_step(attach, tmp_path):
    engine = attach(tiny(), config_for(**BF16))
    train(engine, [tokens(0)])
    saved = engine.full_state_dict()
    pending = engine.save_checkpoint(tmp_path, wait=False)
    for step in (1, 2):
        train(engine, [tokens(step)])
    pending.wait()

    for tier in ("cpu", "gpu"):
        resumed = attach(tiny(seed=1), config_for(tier, **BF16))
        resumed.load_checkpoint(tmp_path)
        assert_same(resumed.full_state_dict(), saved)
    assert [train(resumed, [tokens(step)]).step for step in (1, 2)] == [2, 3]
    assert_same(resumed.full_state_dict(), engine.full_state_dict())


def test_a_snapshot_outlasts_a_step_and_loads_into_a_cuda_model(attach, daemon):
    engine = attach(tiny(), config_for(), job="watched")
    train(engine, [tokens(0)])
    expected, other = engine.full_state_dict(), tiny(seed=1).to(DEVICE)
    with zerod.connect(daemon.address, "watched").snapshot() as view:
        train(engine, [tokens(1)])
        view.load_into(other)
        assert view.step == 1
    assert {parameter.device for parameter in other.parameters()} == {DEVICE}
    assert_same(on_cpu(other.state_dict()), expected)
    engine.close()
    daemon.zeroctl("delete", "watched")


def test_the_budget_that_the_plan_names_holds_all_state(attach, start_daemon, tmp_path, gpu):
    model, config = tiny(), config_for()
    plan = plan_of(tmp_path, config, elements(model) / 1e6, "--gpu")
    budget = str(plan["daemon_least_gpu_budget_bytes"])
    engine = attach(
        model, config, address=start_daemon("--gpu", "0", "--gpu-memory", budget).address
    )
    trainer = engine._connection.trainer
    assert {chunk.gpu for t in engine._attached.tensors for chunk in trainer.chunks(t.id)} == {1}
    assert 0 <= gpu_bytes(engine) - plan["daemon_gpu_bytes"] < 9 << 20
