"""Ctrl-C in each kind of wait, and forks."""

import itertools
import os
import random
import signal
import socket
import sys
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import remote
import zerod
from oracle import Dot, Language, Oracle, assert_same, tokens, train
from processes import eventually, freeze, together
from zerod._weights.order import Order


def interrupted_soon(state, function, *arguments, **options):
    """For waits that nothing outside can observe. They last far longer than the timer."""
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    return function(state, *arguments, **options)


def test_while_connecting(launch):
    (trainer,) = launch(1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        trainer.submit(remote.start, address=f"127.0.0.1:{silent.getsockname()[1]}")
        silent.settimeout(60)
        with silent.accept()[0]:
            trainer.signal(signal.SIGINT)
            assert isinstance(trainer.outcome(), KeyboardInterrupt)


def test_while_waiting_for_rank_0(launch):
    _, trainer = launch(2)
    assert isinstance(trainer.submit(interrupted_soon, remote.start).outcome(), KeyboardInterrupt)


def test_while_gathering(launch, start_daemon):
    daemon, (trainer, _) = start_daemon(), launch(2)
    trainer.submit(remote.start, grouped=False, address=daemon.address)
    eventually(lambda: daemon.job()["trainers"])
    trainer.signal(signal.SIGINT)
    assert isinstance(trainer.outcome(), KeyboardInterrupt)
    eventually(lambda: not daemon.status()["jobs"])


def test_in_a_step_which_the_next_call_then_finishes(launch, start_daemon):
    daemon, trainers, oracle = start_daemon(), launch(2), Oracle(Language())
    together(trainers, remote.start, address=daemon.address)
    trainers[0].submit(remote.step, 0)
    eventually(lambda: daemon.job()["waiting_for"])
    trainers[0].signal(signal.SIGINT)
    assert isinstance(trainers[0].outcome(), KeyboardInterrupt)
    trainers[1].call(remote.step, 0)
    assert [result.step for result in together(trainers, remote.step, 1)] == [2, 2]
    for step in range(2):
        oracle.step([tokens(step, 0), tokens(step, 1)])
    assert oracle.error(trainers[0].call(remote.masters)) < 1e-4


@pytest.mark.parametrize("transport", ["shm", "grpc"])
@pytest.mark.parametrize("wait", ["push", "fetch"])
def test_while_a_daemon_stalls(launch, start_daemon, wait, transport):
    daemon, (trainer,) = start_daemon("--lease", "60s"), launch(1)
    model, batch = Dot(w=torch.ones(2**22)), {"w": torch.ones(2**22)}
    trainer.call(remote.start, model=model, address=daemon.address, transport=transport)
    freeze(daemon.process.pid)
    call = (remote.step_on, [batch]) if wait == "push" else (remote.masters,)
    assert isinstance(trainer.submit(interrupted_soon, *call).outcome(), KeyboardInterrupt)
    daemon.process.send_signal(signal.SIGCONT)
    assert_same(trainer.call(remote.masters), model.state_dict())
    outcomes = [trainer.call(remote.step_on, [batch]).outcome for _ in range(2)]
    assert outcomes == ["void" if wait == "push" else "applied", "applied"]


def train_with_edits_under_a_hail_of_interrupts(state):
    """Returns whether, after each interrupt, the model's weights could still be had."""
    random_delays, agreed = random.Random(0), []
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(150):
        try:
            signal.setitimer(signal.ITIMER_REAL, random_delays.uniform(0.0005, 0.01))
            for _ in range(1000):  # Python drops an interrupt that lands in a finalizer.
                state.model.b.data.add_(1)
                train(state.engine, [{"a": torch.ones(3)}])
        except KeyboardInterrupt:
            state.engine.zero_grad()
            masters = state.engine.full_state_dict()
            agreed.append(
                all(torch.equal(masters[k], v) for k, v in state.model.state_dict().items())
            )
    return agreed


def test_at_any_moment_of_a_step_that_writes_weights(launch, clusters):
    (trainer,) = launch(1)
    trainer.call(remote.start, model=Dot(a=torch.ones(3), b=torch.ones(3)), address=clusters[2])
    agreed = trainer.call(train_with_edits_under_a_hail_of_interrupts)
    assert len(agreed) > 100
    assert all(agreed)


def test_the_prefetch_order_recovers_from_one_at_any_line():
    def interrupt_at(lines):
        def trace(_frame, event, _argument):
            if event == "line" and next(lines, None) is None:
                raise KeyboardInterrupt
            return trace

        return trace

    def one_pass(order):
        for unit in range(3):
            order.note_use(unit, 1, in_backward=False)
        order.note_step()

    for line in itertools.count():
        one_pass(order := Order())
        sys.settrace(interrupt_at(iter(range(line))))
        try:
            one_pass(order)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        one_pass(order)
        one_pass(order)
        order.note_use(0, 1, in_backward=False)
        assert order.upcoming(64) == [1, 2]
    assert line > 40


def test_a_launch_that_is_stopped_for_longer_than_its_lease_goes_on(launch, start_daemon):
    daemon, trainers = start_daemon("--lease", "3s"), launch(2)
    together(trainers, remote.start, address=daemon.address)
    trainers[0].submit(remote.step, 0)
    eventually(lambda: daemon.job()["waiting_for"])
    for trainer in trainers:
        freeze(trainer.pid)
    threading.Event().wait(5)
    for trainer in trainers:
        trainer.signal(signal.SIGCONT)
    assert trainers[1].call(remote.step, 0).outcome == "applied"


def train_from_forked_workers(state):
    data = [tokens(step) for step in range(2)]
    for _ in range(5):
        loader = DataLoader(data, batch_size=None, num_workers=2, multiprocessing_context="fork")
        for batch in loader:
            train(state.engine, [batch])


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_forked_loader_workers(launch, transport):
    (trainer,), oracle = launch(1), Oracle(Language())
    trainer.call(remote.start, transport=transport)
    trainer.call(train_from_forked_workers)
    for step in range(10):
        oracle.step([tokens(step % 2)])
    assert oracle.error(trainer.call(remote.masters)) < 1e-4
    trainer.call(remote.close)


def use_and_close_in_a_child(state):
    if (child := os.fork()) == 0:
        try:
            state.engine.step()
        except zerod.ZerodError as error:
            state.engine.close()
            del state.engine
            os._exit(0 if "forked child" in str(error) else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_a_forked_child_cannot_use_or_harm_the_engine(launch, clusters):
    (trainer,) = launch(1)
    trainer.call(remote.start, address=clusters[1])
    assert trainer.call(use_and_close_in_a_child) == 0
    assert trainer.call(remote.step, 0).outcome == "applied"
