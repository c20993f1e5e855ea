"""What the tests ask trainer processes to do."""

import logging
import os
import time

import zerod
from oracle import Language, make_config, tokens, train


class Recorder(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def start(state, config=None, model=None, grouped=None, **settings):
    """Each rank starts from other weights, of which the job must take rank 0's.

    If `grouped` is false, it attaches without waiting for a process group of all ranks.
    """
    state.log = Recorder()
    logging.getLogger("zerod").addHandler(state.log)
    state.model = Language(seed=state.rank) if model is None else model
    config = {**(config or make_config()), "zerod": settings}
    state.engine, *_ = zerod.initialize(
        model=state.model, config=config, dist_init_required=grouped
    )
    return state.engine.resumed


def step(state, number):
    return train(state.engine, [tokens(number, state.rank)])


def step_on(state, batches, weights=None):
    return train(state.engine, batches, weights)


def backward(state, number):
    state.engine.backward(state.engine(tokens(number, state.rank)))


def finish_step(state):
    return state.engine.step()


def masters(state):
    return state.engine.full_state_dict()


def local_weights(state):
    return state.model.state_dict()


def log(state):
    return "\n".join(state.log.lines)


def close(state):
    state.engine.close()


def fork_a_child_that_holds_every_socket(_):
    if (child := os.fork()) == 0:
        time.sleep(120)
        os._exit(0)
    return child


def launch_info(state):
    return state.engine._connection._launch_info


def transports(state):
    return [shard.transport.name for shard in state.engine._connection.trainer.admission.shards]
