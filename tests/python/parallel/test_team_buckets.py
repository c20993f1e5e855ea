"""A team reduces its gradients in buckets whose order needs no agreement, whatever ranks do."""

import pytest
import torch

import remote
import teamwork
from models import Routed, calm_adamw
from oracle import Oracle, assert_same
from processes import together
from teamwork import EXPERT, Erratic, Replayed, calls_of_steps, team_config
from zerod._parallel.team.buckets import BucketOrder


def run_pass(orders, routes):
    """Returns the buckets that the first rank sent while its gradients came, and the most that
    waited. Every tensor has one element."""
    sent, most_waiting = [], 0
    for order, route in zip(orders, routes, strict=True):
        order.open()
        waiting = set()
        for tensor in route:
            order.note_arrival(tensor)
            waiting.add(tensor)
            while bucket := order.take_due(waiting, len(waiting)):
                waiting -= set(bucket)
                sent += [bucket] if order is orders[0] else []
            most_waiting = max(most_waiting, len(waiting) * order.is_owed)
    has_deviated = any(order.has_deviated for order in orders)
    reports = [order.report() for order in orders] if has_deviated else []
    for order in orders:
        order.learn(reports)
    return sent, most_waiting


def orders_of(ranks, tensors=12):
    return [BucketOrder(list(range(tensors)), [1] * tensors, 2) for _ in range(ranks)]


def test_the_order_starts_as_the_reverse_of_the_models_and_follows_the_gradients():
    orders = orders_of(1, tensors=4)
    assert run_pass(orders, [[2, 3, 0, 1]])[0] == [[3, 2], [1, 0]]
    orders = orders_of(1)
    assert run_pass(orders, [range(12)])[1] == 6
    assert run_pass(orders, [range(12)]) == ([[i, i + 1] for i in range(0, 12, 2)], 1)


def test_a_tensor_is_expected_if_any_rank_had_its_gradient_in_two_passes_running():
    orders = orders_of(2, tensors=4)
    run_pass(orders, [[3, 1], [3, 2]])
    assert run_pass(orders, [[3, 2, 1, 0], []])[0] == [[3, 1], [2]]
    assert run_pass(orders, [[3, 2, 1, 0], []])[0] == [[3, 2], [1]]
    assert run_pass(orders, [[3, 2, 1, 0], []])[0] == [[3, 2], [1, 0]]


def test_no_zeros_are_sent_for_a_trunk_behind_heads_that_take_turns():
    orders, trunk = orders_of(1, tensors=20), [3, 2, 1, 0]
    routes = [[*range(4, 12), *trunk], [*range(12, 20), *trunk]]
    for route in routes:
        run_pass(orders, [route])
    assert [run_pass(orders, [route])[0] for route in routes] == [[], []]


@pytest.mark.parametrize("stage", [1, 2])
def test_the_rounds_of_a_step_do_not_grow_with_its_buckets(launch, clusters, stage):
    trainers, oracle = launch(2), Oracle(Routed(48), calm_adamw)
    settings = {"address": clusters[2], "team": "world"}
    together(trainers, remote.start, team_config(stage), Routed(48), **settings)
    routes = [range(48)] * 2 + [range(47, -1, -1)] * 2
    steps = together(trainers, calls_of_steps, routes)[0]
    rounds = [count for count, _ in steps]
    assert rounds[:2] == [6, 6] and rounds[2] > 10 and rounds[3] == 6
    for _, calls in (*steps[:2], steps[3]):  # On Gloo, one for each bucket and each of its owners.
        assert calls.keys() == {"reduce", "broadcast"}
        assert all(48 <= count <= 2 * 48 for count in calls.values())
    for route in routes:
        oracle.step([route] * 2)
    assert oracle.error(trainers[1].call(remote.masters)) < 1e-4


@pytest.mark.parametrize(
    "seed, stage, overlaps",
    [(0, 1, False), (1, 2, False), (2, 2, True), (3, 0, True), (4, 3, False), (5, 2, False)],
)
def test_unused_late_and_repeated_gradients_match_pytorch(launch, clusters, seed, stage, overlaps):
    trainers, oracle = launch(3), Oracle(Erratic(12), calm_adamw)
    settings = {"address": clusters[2], "team": "world", "overlap_step": overlaps}
    together(trainers, remote.start, team_config(stage), Erratic(12), **settings)
    for by_rank in teamwork.erratic_steps(seed, ranks=3, experts=12, steps=16):
        results = together(trainers, teamwork.step_on_own, by_rank)
        norm = oracle.step([route for routes in by_rank for route in routes])
        assert [result.grad_norm for result in results] == pytest.approx([norm] * 3, rel=1e-4)
    masters = trainers[0].call(remote.masters)
    assert oracle.error(masters) < 1e-4
    for weights in together(trainers, remote.local_weights):
        assert_same(weights, masters)


def fail_half_way_and_try_again(state):
    def fail(_):
        raise MemoryError

    with state.model.experts[3].weight.register_hook(fail), pytest.raises(MemoryError):
        state.engine.backward(state.engine(range(6)))
    return remote.step_on(state, [range(6)])


def test_a_rank_whose_backward_fails_still_sends_the_buckets_that_it_owes(launch):
    trainers, oracle = launch(2), Oracle(Routed(), calm_adamw)
    together(trainers, remote.start, team_config(), Routed(), team="world")
    trainers[0].submit(remote.step_on, [range(6)])
    trainers[1].submit(fail_half_way_and_try_again)
    assert [trainer.result().outcome for trainer in trainers] == ["void"] * 2
    for _ in range(2):
        together(trainers, remote.step_on, [range(6)])
        oracle.step([range(6)] * 2)
    assert oracle.error(trainers[0].call(remote.masters)) < 1e-4


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_gradients_memory_may_be_reused_once_backward_has_returned(launch, stage):
    trainers = launch(2)
    config = team_config(stage, 2 * EXPERT, ("SGD", {"lr": 1}), clip=0)
    together(trainers, remote.start, config, Replayed(), team="world")
    for batches in teamwork.REPLAYS:
        assert together(trainers, teamwork.replay_a_step, batches) == ["applied"] * 2
    assert_same(trainers[0].call(remote.masters), teamwork.replayed_weights())


class Mixed(Routed):
    """Its tensors have several dtypes and odd lengths, and one of them is not contiguous."""

    def __init__(self, seed):
        super().__init__(2, 5)
        torch.manual_seed(seed)
        for dtype in (torch.bool, torch.float64, torch.int16, torch.complex64, torch.uint8):
            self.register_buffer(str(dtype)[6:] + "s", (torch.rand(3) * 9).to(dtype))
        self.register_buffer("transposed", torch.rand(3, 5).T)
        self.register_buffer("empty", torch.rand(0))


def test_one_bucket_carries_tensors_of_any_dtype(launch):
    trainers = launch(2)
    for rank, trainer in enumerate(trainers):
        trainer.submit(remote.start, team_config(), Mixed(rank), team="world")
    assert [trainer.result() for trainer in trainers] == [False] * 2
    assert_same(trainers[1].call(remote.local_weights), Mixed(0).state_dict())
