"""The emulated device refuses what would go wrong on a GPU, even if only now and then."""

import pytest
import torch

from harness import DEVICE, IS_EMULATED

pytestmark = [
    pytest.mark.core,
    pytest.mark.skipif(not IS_EMULATED, reason="it checks the emulator"),
]


@pytest.fixture
def side():
    yield torch.Stream(DEVICE)
    torch.accelerator.synchronize()


@pytest.mark.parametrize("other", ["cpu", torch.device(DEVICE.type, 1)], ids=str)
def test_tensors_of_two_devices(other):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=DEVICE) + torch.ones(2, device=other)


@pytest.mark.parametrize("wait", ["none", "asked once", "stream", "host"])
def test_a_read_that_may_come_before_its_write(side, wait):
    values = torch.ones(2, device=DEVICE)
    written = torch.accelerator.current_stream().record_event()
    if wait == "stream":
        side.wait_event(written)
    for _ in range({"asked once": 1, "host": 2}.get(wait, 0)):
        written.query()
    with side:
        if wait in ("stream", "host"):
            assert values.sum().item() == 2
        else:
            with pytest.raises(RuntimeError, match=r"races with aten::fill_"):
                values.sum()
    side.synchronize()


@pytest.mark.parametrize("is_recorded", [False, True])
def test_memory_that_is_freed_under_another_stream(side, is_recorded):
    values = torch.empty(2, device=DEVICE)
    with side:
        values.zero_()
    if is_recorded:
        values.record_stream(side)
    del values
    if is_recorded:
        assert torch.ones(1, device=DEVICE).item() == 1
    else:
        with pytest.raises(RuntimeError, match="freed for reuse"):
            torch.ones(1, device=DEVICE)
