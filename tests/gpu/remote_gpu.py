"""What the tests ask trainer processes to do on the GPU. Tensors come back on the CPU."""

import faulthandler
import itertools
import os
import signal

import torch

import harness
import remote
import teamwork
from oracle import train


def take_the_gpu(_, environ=None):
    """Every rank takes the first, unless `environ` has a LOCAL_RANK."""
    faulthandler.enable()
    os.environ.update({"LOCAL_RANK": "0"} if "LOCAL_RANK" in os.environ else {}, **environ or {})
    harness.compute_exactly()


def start(state, config, model, environ=None, **settings):
    take_the_gpu(state, environ)
    return remote.start(state, config, model, step_timeout_s=harness.STEP_TIMEOUT_S, **settings)


def step(state, number, batch=harness.tokens):
    batches = [batch(number, state.rank, micro, device=state.engine.device) for micro in range(2)]
    return train(state.engine, batches)


def batches_of(number, trainers=1, batch=harness.tokens):
    """What that many trainers make that `step` of."""
    return [batch(number, rank, micro) for rank in range(trainers) for micro in range(2)]


def step_forever(state, batch):
    for number in itertools.count(state.engine.global_steps):
        step(state, number, batch)


def steps_taken(state):
    return state.engine.global_steps


def local_weights(state):
    return harness.on_cpu(state.model.state_dict())


def route(state):
    return harness.route(state.engine)


def gpus_of_chunks(state):
    trainer, tensors = state.engine._connection.trainer, state.engine._attached.tensors
    return {chunk.gpu for tensor in tensors for chunk in trainer.chunks(tensor.id)}


def close_and_use_the_gpu(state):
    state.engine.close()
    torch.accelerator.synchronize()
    return torch.ones(3, device=harness.DEVICE).sum().item()


def step_on_two_streams(state, number):
    if number == 0:
        harness.split_over_streams(state.model)
    return step(state, number)


def step_on_branches(state, number):
    if number == 0:
        harness.branch_over_streams(state.model)
    return step(state, number, harness.gradients)


def replay_a_step(state, batches):
    """The GPU runs behind the host, so a copy that is out of stream order comes too late."""
    with state.model.register_forward_pre_hook(harness.delay):
        return teamwork.replay_a_step(state, batches)


def die_before_the_steps_last_reduce(state):
    """The others have agreed on it by then, so they are left waiting on the GPU."""
    team = state.engine._layout
    reduce = team._group.reduce_scatter

    def reduce_or_die(*arguments):
        if state.engine.is_gradient_accumulation_boundary():
            os.kill(os.getpid(), signal.SIGKILL)
        return reduce(*arguments)

    team._group.reduce_scatter = reduce_or_die
