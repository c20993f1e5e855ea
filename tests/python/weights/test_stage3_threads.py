"""Other threads may evaluate a stage-3 model while one trains it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import remote
from models import calm_adamw, stage3
from oracle import Language, Oracle, tokens
from processes import together

STEPS = 12


def evaluate(model):
    with torch.no_grad():
        return model(tokens(99)).item()


def test_threads_that_evaluate_at_once_get_pytorchs_result(attach):
    engine = attach(Language(), stage3())
    with ThreadPoolExecutor(3) as pool:
        losses = list(pool.map(evaluate, [engine] * 60))
    assert losses == pytest.approx([evaluate(Language())] * 60)


def train_beside_an_evaluation(state):
    done = threading.Event()

    def keep_evaluating():
        while not done.wait(0.001):
            evaluate(state.engine)

    with ThreadPoolExecutor(1) as pool:
        evaluation = pool.submit(keep_evaluating) if state.rank == 0 else pool.submit(int)
        try:
            return [remote.step(state, number).outcome for number in range(STEPS)]
        finally:
            done.set()
            evaluation.result()


@pytest.mark.parametrize(
    ("ranks", "settings"), [(1, {}), (1, {"overlap_step": True}), (2, {"team": "world"})]
)
def test_a_thread_that_evaluates_leaves_training_as_it_is(launch, clusters, ranks, settings):
    config = stage3(param_persistence_threshold=128)
    together(trainers := launch(ranks), remote.start, config, address=clusters[2], **settings)
    assert together(trainers, train_beside_an_evaluation) == [["applied"] * STEPS] * ranks
    oracle = Oracle(Language(), calm_adamw)
    for number in range(STEPS):
        oracle.step([tokens(number, rank) for rank in range(ranks)])
    assert oracle.error(trainers[0].call(remote.masters)) < 1e-4
