"""What zerod takes of a GPU with its default budget."""

import argparse
import copy
import gc
import math
import os
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

import emulation
import remote
import remote_gpu
import zerod
from harness import BF16, DEVICE, GPU, IS_EMULATED, config_for, elements, gpu_bytes, tiny, tokens
from oracle import make_config, train
from zerod._cli.launcher import node_plan
from zerod._cli.launcher.arguments import add_arguments
from zerod._client.gpu_allowance import spare_memory

pytestmark = pytest.mark.usefixtures("gpu")
ROOM_BYTES = (512 << 20) if IS_EMULATED else (20 << 30)
TENSORS = 16
PARAMETERS = ROOM_BYTES // 48 // TENSORS * TENSORS
BLOCK_BYTES = ROOM_BYTES // 320
# With these activations, an optimizer in the process leaves a 50th of the room.
MOST_BYTES = ROOM_BYTES - 14 * PARAMETERS - ROOM_BYTES // 50
ADAMW = {"lr": 0.01, "weight_decay": 0.1}


@pytest.fixture
def trainer(launch, tmp_path):
    """A process for which the GPU has ROOM_BYTES free."""
    (made,) = launch(1)
    counted = emulation.count_memory(tmp_path / "memory", ROOM_BYTES) if IS_EMULATED else {}
    made.call(remote_gpu.take_the_gpu, counted)
    made.call(leave_room)
    return made


def leave_room(state):
    free_bytes = GPU.mem_get_info(DEVICE)[0]
    assert free_bytes >= ROOM_BYTES
    state.filler = torch.empty(free_bytes - ROOM_BYTES, dtype=torch.uint8, device=DEVICE)


class Hungry(nn.Module):
    """Its forward pass needs as many bytes of activations as it is told."""

    def __init__(self):
        super().__init__()
        values = (torch.full((PARAMETERS // TENSORS,), 1 + i / 8) for i in range(TENSORS))
        self.weights = nn.ParameterList(value.bfloat16() for value in values)

    def forward(self, activation_bytes):
        # In one piece, PyTorch's cache would cut an optimizer's state out of it, and keep the rest.
        sizes = [BLOCK_BYTES] * (activation_bytes // BLOCK_BYTES) + [activation_bytes % BLOCK_BYTES]
        blocks = [torch.empty(size, dtype=torch.uint8, device=DEVICE) for size in sizes]
        blocks.clear()
        return sum(weight.sum() * (i - 3.5) for i, weight in enumerate(self.weights))


def train_in_process(_, activations):
    """With fused AdamW and fp32 masters. Returns the first master of each tensor."""
    model = Hungry().to(DEVICE)
    masters = [parameter.detach().float() for parameter in model.parameters()]
    optimizer = torch.optim.AdamW(masters, fused=not IS_EMULATED, **ADAMW)
    for activation_bytes in activations:
        model(activation_bytes).backward()
        for parameter, master in zip(model.parameters(), masters, strict=True):
            master.grad, parameter.grad = parameter.grad.float(), None
        optimizer.step()
        optimizer.zero_grad()
        for parameter, master in zip(model.parameters(), masters, strict=True):
            parameter.data.copy_(master)
    return [master[0].item() for master in masters]


def forget_all(_):
    gc.collect()
    GPU.empty_cache()


def train_with_zerod(state, activations):
    """Also returns how much of the state was in main memory after each step."""
    forget_all(state)
    config = make_config(optimizer=("AdamW", ADAMW), clip=0, **BF16)
    remote_gpu.start(state, config, Hungry())
    overflows = []
    for activation_bytes in activations:
        assert train(state.engine, [activation_bytes]).outcome == "applied"
        overflows.append(state.engine._connection.trainer.admission.shards[0].overflow_bytes)
    return [master[0].item() for master in state.engine.full_state_dict().values()], overflows


@pytest.mark.alone
@pytest.mark.core
def test_a_model_that_just_fits_in_process_trains_and_its_overflow_is_reported(trainer):
    activations = [MOST_BYTES] * 4
    expected = trainer.call(train_in_process, activations)
    masters, overflows = trainer.call(train_with_zerod, activations)
    assert masters == pytest.approx(expected, rel=1e-5)
    assert overflows[-1] >= 6 * PARAMETERS
    report = f"{zerod._native.format_bytes(overflows[-1])} of the job's state does not fit"
    assert trainer.call(remote.log).count(report) == 1


@pytest.mark.alone
def test_the_state_takes_the_room_that_steps_leave_and_gives_way_as_they_grow(trainer):
    activations = [int(ROOM_BYTES * share) for share in (0.2, 0.2, 0.2, 0.5, 0.62, 0.68)]
    assert activations[-1] > ROOM_BYTES - 20 * PARAMETERS, "it would fit beside all the state"
    expected = trainer.call(train_in_process, activations)
    masters, overflows = trainer.call(train_with_zerod, activations)
    assert masters == pytest.approx(expected, rel=1e-5)
    assert overflows[0] > 0 and overflows[1:3] == [0, 0] and overflows[-1] > 0


def overflow_with_ratio(state, ratio):
    zero = {"stage": 2, "offload_optimizer": {"device": "cpu", "ratio": ratio}}
    config = make_config(optimizer=("AdamW", ADAMW), clip=0, zero_optimization=zero, **BF16)
    remote_gpu.start(state, config, Hungry())
    for _ in range(4):
        train(state.engine, [0])
    return state.engine._connection.trainer.admission.shards[0].overflow_bytes


@pytest.mark.alone
@pytest.mark.core
def test_a_ratio_says_how_much_is_offloaded(trainer):
    overflow_bytes = trainer.call(overflow_with_ratio, 0.4)
    assert 0.39 < overflow_bytes / (16 * PARAMETERS) < 0.5
    assert "does not fit" not in trainer.call(remote.log)


def hungry_engine(model=None, **settings):
    model = model or Hungry()
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    config = make_config(optimizer=None, clip=0, zerod=settings, **BF16)
    return zerod.initialize(model=model, optimizer=optimizer, config=config)[0]


def train_an_actor_and_a_critic(_, activation_bytes):
    """Returns their sizes on the GPU after each step."""
    engines, sizes = [hungry_engine(), hungry_engine()], []
    for _ in range(9):
        for engine in engines:
            engine.backward(engine(activation_bytes))
        assert [engine.step().outcome for engine in engines] == ["applied"] * 2
        sizes.append([gpu_bytes(engine) for engine in engines])
    return sizes


@pytest.mark.alone
@pytest.mark.parametrize("share", [0.25, 0.37])
def test_two_engines_share_the_room_that_is_left(trainer, share):
    sizes = trainer.call(train_an_actor_and_a_critic, int(ROOM_BYTES * share))
    totals = [sum(both) for both in sizes]
    assert totals[1] > totals[0] and totals == sorted(totals)


def train_and_offload(state):
    """Also returns the GPU's free memory before offloading, meanwhile, and afterwards."""
    forget_all(state)
    engine, free = hungry_engine(), []

    def reload_and_train():
        engine.reload_states()
        for _ in range(3):
            train(engine, [BLOCK_BYTES])

    for act in (reload_and_train, engine.offload_states, reload_and_train):
        act()
        forget_all(state)
        free.append(GPU.mem_get_info(DEVICE)[0])
    return [master[0].item() for master in engine.full_state_dict().values()], free


@pytest.mark.alone
def test_offload_states_frees_the_gpu_until_reload_states(trainer):
    expected = trainer.call(train_in_process, [BLOCK_BYTES] * 6)
    masters, (before, meanwhile, afterwards) = trainer.call(train_and_offload)
    assert masters == pytest.approx(expected, rel=1e-5)
    assert meanwhile - before >= 14 * PARAMETERS
    assert meanwhile - afterwards >= 14 * PARAMETERS


def train_the_head_and_then_all(_):
    model = Hungry().requires_grad_(False)
    model.weights[0].requires_grad_(True)
    engine = hungry_engine(model)
    for _ in range(3):
        train(engine, [BLOCK_BYTES])
    model.requires_grad_(True)
    return [train(engine, [MOST_BYTES]).outcome for _ in range(3)]


@pytest.mark.alone
def test_unfrozen_layers_leave_room_for_their_activations(trainer):
    assert trainer.call(train_the_head_and_then_all) == ["applied"] * 3


def train_a_named_job(state, address, activation_bytes):
    """Returns the last step, and how much of the state is in main memory."""
    forget_all(state)
    engine = hungry_engine(address=address, job="j")
    steps = [train(engine, [activation_bytes]).step for _ in range(3)]
    overflow_bytes = engine._connection.trainer.admission.shards[0].overflow_bytes
    engine.close()
    return steps[-1], overflow_bytes


@pytest.mark.alone
def test_a_later_launch_does_not_inherit_the_share_of_a_smaller_one(
    trainer, start_daemon, tmp_path
):
    counted = {"EMULATED_GPU_MEMORY": str(tmp_path / "memory")}
    address = start_daemon("--gpu", "0", env=os.environ | counted).address
    assert trainer.call(train_a_named_job, address, BLOCK_BYTES) == (3, 0)
    step, overflow_bytes = trainer.call(train_a_named_job, address, MOST_BYTES)
    assert step == 6 and overflow_bytes >= 6 * PARAMETERS


def start_a_reference_model(_):
    config = make_config(optimizer=None, zero_optimization={"stage": 3}, **BF16)
    engine, *_ = zerod.initialize(model=nn.Sequential(*map(linear, range(12))), config=config)
    return engine._connection.trainer.admission.shards[0].overflow_bytes


def linear(_):
    width = math.isqrt(PARAMETERS // 4)
    return nn.Linear(width, width)


@pytest.mark.alone
def test_a_model_that_never_steps_has_its_released_weights_on_the_gpu(trainer):
    assert trainer.call(start_a_reference_model) == 0


def test_a_cuda_graphs_pool_is_not_counted_as_room_for_eager_steps():
    """A double, since only a real GPU has pools. The sizes are in GiB."""
    memory = SimpleNamespace(
        mem_get_info=lambda _: (28, 80),
        memory_allocated=lambda _: 14,
        memory_reserved=lambda _: 26,
        empty_cache=lambda: None,
    )
    assert 0 < spare_memory(memory, DEVICE, 26, claimed_bytes=0, wants_more=True) <= 28 - 12 - 6


def adapted():
    model = tiny().requires_grad_(False)
    model.blocks[1].qkv.requires_grad_(True)
    return model


@pytest.mark.parametrize("stage", [2, 3], ids="stage{}".format)
def test_frozen_weights_are_on_the_gpu_once(attach, stage):
    engine = attach(adapted(), config_for(stage=stage))
    assert train(engine, [tokens(0)]).outcome == "applied"
    trainer, released = engine._connection.trainer, engine._weights.released.backings
    frozen = [t for t in engine._attached.tensors if not t.parameter.requires_grad]
    in_the_daemon = {t.id for t in frozen if any(chunk.gpu for chunk in trainer.chunks(t.id))}
    assert in_the_daemon == {t.id for t in frozen if t.id in released}
    assert bool(in_the_daemon) == (stage == 3)


@pytest.mark.core
def test_a_reference_model_shares_the_policys_daemon_and_takes_none_of_its_gpu(attach):
    before, model = set(psutil.Process().children()), tiny()
    reference = attach(copy.deepcopy(model), config_for(optimizer=None), address=None)
    policy = attach(model, config_for(), address=None)
    assert [child.name() for child in set(psutil.Process().children()) - before] == ["zerod"]
    for step in range(2):
        assert train(policy, [tokens(step)]).outcome == "applied"
    assert gpu_bytes(reference) == 0 and gpu_bytes(policy) >= 16 * elements(model)
    policy.close()
    assert reference(tokens(0)).isfinite()


def plan_a_launch(_, config_file):
    """Returns the daemon's flags, and whether this process has a CUDA context afterwards."""
    add_arguments(parser := argparse.ArgumentParser())
    if IS_EMULATED:
        torch.cuda.device_count = GPU.device_count
    flags = parser.parse_args(["--num_gpus=1", f"--config={config_file}", __file__])
    daemon_flags = node_plan.plan_node(flags, {}).daemon_flags
    has_one = emulation.count_contexts() if IS_EMULATED else torch._C._cuda_hasPrimaryContext(0)
    return daemon_flags, bool(has_one)


@pytest.mark.parametrize("device, flag", [("none", "--gpu=GPU-"), ("cpu", "--near-gpu=")])
def test_the_launcher_finds_its_gpus_without_a_context(launch, tmp_path, device, flag):
    file = tmp_path / "config.json"
    file.write_text(f'{{"zero_optimization": {{"offload_optimizer": {{"device": "{device}"}}}}}}')
    (daemon_flag,), has_context = launch(1, alone=True)[0].call(plan_a_launch, file)
    assert daemon_flag.startswith(flag) and not has_context
