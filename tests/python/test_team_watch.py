"""The watch over a team's collectives on GPUs, on doubles of a stream and of PyTorch's backend."""

import threading
from types import SimpleNamespace

import pytest
import torch

import zerod
from zerod._team.nccl import Nccl


class Gpu:
    """The backend, its work, the accelerator, its stream and its events."""

    device = torch.device("cpu")

    def __init__(self):
        self.is_idle, self.connects = threading.Event(), threading.Event()
        self.is_idle.set()
        self.connects.set()
        self.aborts, self.error = 0, "SUCCESS"

    def broadcast(self, *_):
        self.connects.wait()
        return self

    def abort(self):
        self.aborts += 1
        self.is_idle.set()

    def get_error(self):
        return SimpleNamespace(name=self.error)

    def query(self):
        return self.is_idle.is_set()

    is_completed = query
    make_current = wait = wait_event = current_stream = record_event = lambda self, *_: self


@pytest.mark.parametrize("is_awaited", [False, True])
@pytest.mark.parametrize("cause", ["a teammate was lost", "NCCL lost a connection"])
def test_a_collective_that_cannot_end_is_aborted_and_never_confirmed(is_awaited, cause):
    gpu, verdicts = Gpu(), [None]
    nccl = Nccl(gpu, gpu, lambda _: verdicts[-1])
    gpu.is_idle.clear()
    work = nccl.note(gpu)
    if is_awaited:
        nccl.wait(work)
    if "teammate" in cause:
        verdicts.append(zerod.Unavailable(cause))
    else:
        gpu.error = "COMM_ERROR"
    assert gpu.is_idle.wait(60)  # As a trainer does in loss.item().
    with pytest.raises(zerod.Unavailable, match=cause):
        nccl.confirm()
    assert nccl.close() and gpu.aborts == 1


def test_one_that_is_merely_queued_is_left_to_end():
    gpu = Gpu()
    nccl = Nccl(gpu, gpu, lambda _: None)
    gpu.is_idle.clear()
    nccl.wait(nccl.note(gpu))
    threading.Timer(0.6, gpu.is_idle.set).start()
    nccl.confirm()
    assert gpu.is_idle.is_set() and gpu.aborts == 0
    assert not nccl.close()


def test_connecting_has_a_deadline():
    gpu = Gpu()
    gpu.connects.clear()
    with pytest.raises(zerod.StepTimeout):
        Nccl(gpu, gpu, lambda waited_s: zerod.StepTimeout("late") if waited_s > 0.1 else None)
    gpu.connects.set()
