"""The host runs far ahead of a stream that is not the default one, so a missing wait shows."""

import pytest
import torch

from harness import (
    DEVICE,
    Oracle,
    assert_same,
    branch_over_streams,
    check_engine,
    config_for,
    delay,
    dot,
    gradients,
    on_cpu,
    split_over_streams,
    tiny,
    tokens,
    train_beside,
)
from oracle import train
from zerod._base.device import Accelerator

ROUTES = pytest.mark.parametrize(
    "tier, stage, settings",
    [
        ("gpu", 2, {}),
        ("gpu", 3, {}),
        ("gpu", 2, {"cuda_ipc": False}),
        ("cpu", 2, {}),
        ("cpu", 2, {"overlap_step": True}),
        ("cpu", 3, {"transport": "grpc"}),
    ],
    ids=["ipc", "ipc-stage3", "gpu-pinned", "cpu-pinned", "overlap", "grpc-stage3"],
)


def delay_its_backward(_module, _inputs, output):
    output.register_hook(delay)


@pytest.fixture
def side_stream(gpu):
    with torch.Stream(DEVICE) as stream:
        yield stream
    stream.synchronize()


@ROUTES
def test_gradients_and_weights_wait_for_slow_kernels(attach, side_stream, tier, stage, settings):
    model = tiny()
    reference = Oracle(model)
    for module in (model.embedding, *model.blocks, model.head):
        module.register_forward_pre_hook(delay)
        module.register_forward_hook(delay_its_backward)
    engine = attach(model, config_for(tier, stage), **settings)
    # Made first, since a copy to the GPU waits for the stream.
    steps = [[tokens(step, 0), tokens(step, 1)] for step in range(4)]
    norms = [train(engine, batches).grad_norm for batches in steps]
    assert norms == pytest.approx([reference.step(batches) for batches in steps], rel=1e-4)
    check_engine(engine, reference)


@ROUTES
def test_a_step_falls_between_the_reads_before_and_after_it(
    attach, side_stream, tier, stage, settings
):
    model = tiny()
    engine = attach(model, config_for(tier, stage), **settings)

    def read():
        return {name: value.detach().clone() for name, value in model.named_parameters()}

    for step in range(3):
        old = engine.full_state_dict()
        engine.backward(engine(tokens(step)))
        delay()
        before = read()
        engine.step()
        after, new = read(), engine.full_state_dict()
        assert_same(on_cpu(before), {name: old[name] for name in before})
        assert_same(on_cpu(after), {name: new[name] for name in after})


@pytest.mark.parametrize("tier", ["gpu", "cpu"])
def test_an_edit_that_is_still_queued_reaches_the_job(attach, side_stream, tier):
    model = tiny()
    reference, engine = Oracle(model), attach(model, config_for(tier))
    for step in range(3):
        batch = tokens(step)
        reference.master(batch).backward()
        engine.backward(engine(batch))
        delay()
        for each in (model, reference.master):
            each.norm.bias.data[step] += 1
        assert engine.step().outcome == "applied"
        reference.step([])
    check_engine(engine, reference)


@pytest.mark.core
def test_an_adopted_tensor_is_read_after_its_write_and_before_its_reuse(gpu):
    # A kernel's first launch loads it, which may wait for the streams.
    values = torch.full((1024,), 0.0, device=DEVICE)
    accelerator = Accelerator(values.device)
    writer, bystander, reader = (torch.Stream(DEVICE) for _ in range(3))
    with writer:
        accelerator.adopt(())
        values = torch.full_like(values, 0.0)
        delay()
        delay()
        values.fill_(1.0)
    with bystander:
        accelerator.adopt(())
    with reader:
        accelerator.adopt([values])
        early = values.clone()
        delay()
        late = values.clone()
    del values
    with writer:
        torch.full_like(early, 2.0)
    torch.accelerator.synchronize()
    assert early.tolist() == late.tolist() == [1.0] * 1024


@pytest.mark.parametrize("stage, overlap", [(1, False), (2, False), (2, True), (3, False)])
@pytest.mark.parametrize("tier", ["gpu", "cpu"])
def test_a_model_may_use_several_streams(attach, gpu, tier, stage, overlap):
    model = tiny()
    reference = Oracle(model)
    split_over_streams(model)
    engine = attach(model, config_for(tier, stage), overlap_step=overlap)
    train_beside(engine, reference, range(3))
    check_engine(engine, reference)


@pytest.mark.parametrize("stage", [1, 2, 3], ids="stage{}".format)
def test_a_model_may_branch_over_streams(attach, gpu, stage):
    model = dot()
    reference = Oracle(model)
    branch_over_streams(model)
    engine = attach(model, config_for("gpu", stage))
    train_beside(engine, reference, range(3), gradients)
    check_engine(engine, reference)
