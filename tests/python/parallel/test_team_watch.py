"""The watch over a team's collectives on GPUs, on doubles of a stream and of PyTorch's backend."""

import threading
from types import SimpleNamespace

import pytest
import torch

import zerod
from zerod._parallel.team.nccl import Nccl


class Gpu:
    """The backend, its work, the accelerator, its stream and its events."""

    device = torch.device("cpu")

    def __init__(self):
        self.is_idle, self.connects = threading.Event(), threading.Event()
        self.is_idle.set()
        self.connects.set()
        self.aborts, self.queries, self.error = 0, 0, "SUCCESS"

    def broadcast(self, *_):
        self.connects.wait()
        return self

    def abort(self):
        self.aborts += 1
        self.is_idle.set()

    def get_error(self):
        return SimpleNamespace(name=self.error)

    def query(self):
        self.queries += 1
        return self.is_idle.is_set()

    is_completed = query
    make_current = wait = wait_event = current_stream = record_event = lambda self, *_: self


@pytest.mark.parametrize("is_awaited", [False, True])
@pytest.mark.parametrize("cause", ["a teammate was lost", "NCCL lost a connection"])
def test_a_collective_that_cannot_end_is_aborted_and_never_confirmed(is_awaited, cause):
    gpu, verdicts = Gpu(), [None]
    nccl = Nccl(gpu, gpu, lambda _: verdicts[-1])
    gpu.is_idle.clear()
    work = nccl.start(gpu.broadcast)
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
    nccl.wait(nccl.start(gpu.broadcast))
    threading.Timer(0.6, gpu.is_idle.set).start()
    nccl.confirm()
    assert gpu.is_idle.is_set() and gpu.aborts == 0
    assert not nccl.close()


def test_a_wait_on_the_host_ends_with_the_collective_or_with_its_failure():
    gpu, verdicts = Gpu(), [None]
    nccl = Nccl(gpu, gpu, lambda _: verdicts[-1])
    gpu.is_idle.clear()
    threading.Timer(0.1, gpu.is_idle.set).start()
    nccl.wait(nccl.start(gpu.broadcast), on_host=True)
    assert gpu.is_idle.is_set()
    gpu.is_idle.clear()
    work = nccl.start(gpu.broadcast)
    verdicts.append(zerod.Unavailable("a teammate was lost"))
    with pytest.raises(zerod.Unavailable):
        nccl.wait(work, on_host=True)
    assert nccl.close()


@pytest.mark.parametrize("is_awaited", [False, True])
def test_what_is_known_to_have_ended_is_not_polled_again(monkeypatch, is_awaited):
    monkeypatch.setattr("zerod._parallel.team.nccl._WATCH_S", 0.001)
    gpu, looks = Gpu(), threading.Semaphore(0)
    nccl = Nccl(gpu, gpu, lambda _: None)
    work = nccl.start(gpu.broadcast)
    if is_awaited:
        nccl.wait(work)
    nccl.confirm()
    queries, sleep = gpu.queries, nccl._closing.wait
    nccl._closing.wait = lambda timeout_s: (looks.release(), sleep(timeout_s))[1]
    assert all(looks.acquire(timeout=60) for _ in range(5))
    assert not nccl.close()
    assert gpu.queries == queries


@pytest.mark.parametrize("is_out_of_memory", [False, True])
def test_a_collective_that_the_backend_refuses_ends_the_team(is_out_of_memory):
    def refuse():
        kind = torch.OutOfMemoryError if is_out_of_memory else RuntimeError
        raise kind("NCCL communicator was aborted after a previous error")

    gpu = Gpu()
    nccl = Nccl(gpu, gpu, lambda _: None)
    with pytest.raises(torch.OutOfMemoryError if is_out_of_memory else zerod.Unavailable):
        nccl.start(refuse)
    assert nccl.close() != is_out_of_memory and gpu.aborts == 1


def test_an_error_while_connecting_is_raised_at_once():
    gpu = Gpu()
    gpu.broadcast = None
    with pytest.raises(TypeError):
        Nccl(gpu, gpu, lambda waited_s: zerod.StepTimeout("late") if waited_s > 30 else None)


def test_connecting_has_a_deadline():
    gpu = Gpu()
    gpu.connects.clear()
    with pytest.raises(zerod.StepTimeout):
        Nccl(gpu, gpu, lambda waited_s: zerod.StepTimeout("late") if waited_s > 0.1 else None)
    gpu.connects.set()
