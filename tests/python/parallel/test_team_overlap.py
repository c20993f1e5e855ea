"""With overlap_step a team gathers its weights during the next forward, and nobody can tell."""

import copy
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import remote
import zerod
from models import Outsiders, Routed, calm_adamw
from oracle import Dot, Language, Oracle, assert_same
from processes import eventually, freeze, together
from teamwork import EXPERT, calls_of_steps, team_config
from traffic import fetched_bytes

ROUTE = range(6)
MODEL_BYTES = 6 * EXPERT * 4


def start(trainers, model=None, config=None, **settings):
    settings = {"team": "world", "overlap_step": True, **settings}
    together(trainers, remote.start, config or team_config(), model or Routed(), **settings)
    return trainers


def make_and_start(state, make_model, config, **settings):
    remote.start(state, config, make_model(), team="world", **settings)


def step(trainers, oracle=None):
    assert {r.outcome for r in together(trainers, remote.step_on, [ROUTE])} == {"applied"}
    if oracle is not None:
        oracle.step([ROUTE] * len(trainers))


def check(trainers, oracle):
    masters = trainers[0].call(remote.masters)
    assert oracle.error(masters) < 1e-4
    for weights in together(trainers, remote.local_weights):
        assert_same(weights, masters)


def awaited(state):
    return [type(parameter) is not nn.Parameter for parameter in state.model.parameters()]


@pytest.mark.parametrize(
    "make_model, config",
    [
        (Language, team_config(1, bf16={"enabled": True})),
        (partial(Language, recompute=True), team_config(2)),
        (Outsiders, team_config(2, bucket=500)),
    ],
)
def test_the_results_are_the_same_bit_for_bit(launch, clusters, make_model, config):
    outcomes = []
    for overlaps in (False, True):
        trainers, settings = launch(2), {"address": clusters[2], "overlap_step": overlaps}
        together(trainers, make_and_start, make_model, config, **settings)
        results = [together(trainers, remote.step, number) for number in range(4)]
        assert any(trainers[0].call(awaited)) == overlaps
        outcomes.append((results, trainers[1].call(remote.local_weights)))
        together(trainers, remote.close)
    assert outcomes[0][0] == outcomes[1][0]
    assert_same(outcomes[0][1], outcomes[1][1])


def watch_a_forward(state):
    """Which experts are awaited as the second ends and as forward ends, and the bytes fetched."""
    state.engine.backward(state.engine(ROUTE))
    before, seen = fetched_bytes(state.engine), []
    state.engine.step()
    with state.model.experts[1].register_forward_hook(lambda *_: seen.append(awaited(state)[::2])):
        state.engine([0, 1, 2])
    return seen[0], any(awaited(state)), fetched_bytes(state.engine) - before


def test_buckets_come_as_forward_needs_them_and_each_rank_fetches_only_its_share(launch):
    outcomes = together(start(launch(2)), watch_a_forward)
    assert [outcome[:2] for outcome in outcomes] == [([False] * 2 + [True] * 4, False)] * 2
    assert sum(outcome[2] for outcome in outcomes) == MODEL_BYTES


def test_a_step_takes_at_most_10_rounds(launch, clusters):
    trainers = start(launch(2), Routed(48), address=clusters[1])
    steps = together(trainers, calls_of_steps, [range(48)] * 3)[0]
    assert [rounds for rounds, _ in steps] == [6, 8, 8]


def step_while_the_daemon_is_frozen(state, pid):
    """It is frozen from the step's decision on."""
    team = state.engine._layout
    agree = team.named_by_any

    def freeze_and_agree(tensors):
        team.any(False)
        freeze(pid)
        return agree(tensors)

    team.named_by_any = freeze_and_agree
    result = remote.step_on(state, [ROUTE])
    team.named_by_any = agree
    assert all(awaited(state))
    return result.outcome


def test_step_returns_before_any_weight_has_come(launch, start_daemon):
    daemon, oracle = start_daemon(), Oracle(Routed(), calm_adamw)
    trainers = start(launch(2), address=daemon.address)
    assert (
        together(trainers, step_while_the_daemon_is_frozen, daemon.process.pid) == ["applied"] * 2
    )
    oracle.step([ROUTE] * 2)
    daemon.process.send_signal(signal.SIGCONT)
    step(trainers, oracle)
    check(trainers, oracle)


def evaluate(state):
    with torch.no_grad():
        return state.engine(ROUTE).item()


def forward_on_another_thread(state):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(state.engine, ROUTE).result().item()


def save_and_evaluate(state, directory):
    state.engine.save_checkpoint(directory)
    return evaluate(state)


def fail_in_forward_and_evaluate(state):
    with pytest.raises(IndexError):
        state.engine([0, 1, 99])
    return evaluate(state)


def test_one_rank_may_use_the_weights_while_the_others_do_nothing(launch, tmp_path):
    trainers, oracle = start(launch(3)), Oracle(Routed(), calm_adamw)
    for use, *arguments in [
        (evaluate,),
        (forward_on_another_thread,),
        (save_and_evaluate, tmp_path),
    ]:
        step(trainers, oracle)
        loss = trainers[0].call(use, *arguments)
        assert loss == pytest.approx(oracle.master(ROUTE).item(), rel=1e-5)
    step(trainers, oracle)
    check(trainers, oracle)


def test_the_last_rank_gets_its_weights_after_the_others_have_closed(launch):
    trainers, oracle = start(launch(2)), Oracle(Routed(), calm_adamw)
    step(trainers, oracle)
    for trainer in trainers:
        trainer.call(remote.close)
    for weights in together(trainers, remote.local_weights):
        assert oracle.error(weights) < 1e-4


def test_a_rank_whose_forward_fails_goes_on_alone_and_pays_its_part_later(launch):
    trainers, oracle = start(launch(2)), Oracle(Routed(), calm_adamw)
    step(trainers, oracle)
    trainers[0].submit(remote.step_on, [ROUTE])
    loss = trainers[1].call(fail_in_forward_and_evaluate)
    assert loss == pytest.approx(oracle.master(ROUTE).item(), rel=1e-5)
    assert trainers[1].call(remote.step_on, [ROUTE]) == trainers[0].result()
    oracle.step([ROUTE] * 2)
    check(trainers, oracle)


def add_one(state):
    with torch.no_grad():
        for parameter in state.model.parameters():
            parameter.add_(1)


def weights_after_a_forward(state):
    state.engine(ROUTE)
    return state.model.state_dict()


def test_an_edit_is_neither_gathered_nor_overwritten(launch):
    trainers = start(launch(2))
    step(trainers)
    masters = trainers[1].call(remote.masters)
    trainers[1].call(add_one)
    unedited, edited = together(trainers, weights_after_a_forward)
    assert_same(unedited, masters)
    assert_same(edited, {name: value + 1 for name, value in masters.items()})


def load_after_a_step(state, directory):
    remote.step_on(state, [ROUTE])
    state.engine.load_checkpoint(directory)


def test_edits_and_loads_on_all_ranks_take_effect(launch, tmp_path):
    trainers, oracle = start(launch(2)), Oracle(Routed(), calm_adamw)
    step(trainers, oracle)
    trainers[0].call(save_and_evaluate, tmp_path)
    together(trainers, load_after_a_step, tmp_path)
    step(trainers, oracle)
    together(trainers, add_one)
    with torch.no_grad():
        for parameter in oracle.master.parameters():
            parameter.add_(1)
    step(trainers, oracle)
    check(trainers, oracle)


class Talkative(Routed):
    def forward(self, route):
        for expert in self.experts if self.training else ():
            expert.weight.sum()
            dist.all_reduce(torch.ones(1))
        return super().forward(route)


def train_and_look_alone(state):
    for number in range(4):
        if state.rank == 0 and number % 2 == 1:
            state.model.experts[4].weight.norm()
        result = remote.step_on(state, [ROUTE])
    return result.step


def test_reading_alone_keeps_a_rank_in_step_with_the_scripts_own_collectives(launch):
    trainers = start(launch(2), Talkative(), step_timeout_s=20)
    assert together(trainers, train_and_look_alone) == [4, 4]


def compile_on_one_rank(state):
    if state.rank == 1:
        state.model.experts[0].compile(backend="eager")


def test_ranks_overlap_only_if_all_can(launch):
    trainers, oracle = start(launch(2)), Oracle(Routed(), calm_adamw)
    together(trainers, compile_on_one_rank)
    for _ in range(2):
        step(trainers, oracle)
        assert not any(trainers[0].call(awaited))
    check(trainers, oracle)


def step_and_count_bytes(state):
    before = fetched_bytes(state.engine)
    for _ in range(3):
        remote.step_on(state, [{"a": 1.0, "b": 1.0}])
    state.engine({"a": 1.0})
    return fetched_bytes(state.engine) - before


def test_the_models_own_parameters_are_gathered_too(launch):
    trainers = start(launch(2), Dot(a=torch.zeros(EXPERT), b=torch.zeros(EXPERT)))
    assert sum(together(trainers, step_and_count_bytes)) == 3 * 2 * EXPERT * 4


def step_through_a_loss(state, when, directory):
    """Returns the weights after the forward pass, and the step's outcome."""

    def await_the_loss(*_):
        (directory / str(state.rank)).touch()
        trainer = state.engine._connection.trainer
        eventually(trainer.is_cut_off)

    if when == "before forward":
        await_the_loss()
        loss = state.engine(ROUTE)
    else:
        with state.model.experts[0].register_forward_hook(await_the_loss):
            loss = state.engine(ROUTE)
    weights = copy.deepcopy(state.model.state_dict())
    state.engine.backward(loss)
    return weights, state.engine.step().outcome


@pytest.mark.parametrize("when", ["before forward", "during forward"])
def test_a_restart_while_the_weights_are_owed_loses_no_batch(launch, cluster, tmp_path, when):
    trainers = start(launch(2), address=cluster.coordinator.address)
    oracle = Oracle(Routed(), calm_adamw)
    step(trainers, oracle)
    for trainer in trainers:
        trainer.submit(step_through_a_loss, when, tmp_path)
    eventually(lambda: (tmp_path / "0").exists() and (tmp_path / "1").exists())
    cluster.stop("a")
    cluster.start("a")
    for weights, outcome in [trainer.result() for trainer in trainers]:
        assert outcome == "applied" and oracle.error(weights) < 1e-4
    oracle.step([ROUTE] * 2)
    for _ in range(2):
        step(trainers, oracle)
    check(trainers, oracle)


def test_a_rank_that_reads_alone_waits_for_a_restart_and_raises_after_a_loss(launch, cluster):
    trainers = start(launch(2), address=cluster.coordinator.address)
    oracle = Oracle(Routed(), calm_adamw)
    step(trainers, oracle)
    cluster.stop("a")
    trainers[0].submit(remote.local_weights)
    cluster.start("a")
    assert oracle.error(trainers[0].result()) < 1e-4
    step(trainers, oracle)
    check(trainers, oracle)
    step(trainers)
    cluster.kill("a")
    assert isinstance(trainers[0].submit(remote.local_weights).outcome(), zerod.Unavailable)


def send_garbage_and_leave_before_the_last_round(state):
    """That is what its peers may see of a rank that aborts a collective."""
    group = state.engine._layout._group
    all_gather, ask = group.all_gather, group.any

    def fail(_):
        raise MemoryError

    def send_garbage(shares):
        shares[group.rank].fill_(255)
        group.any = fail
        return all_gather(shares)

    group.all_gather = send_garbage
    with pytest.raises(MemoryError):
        for _ in range(2):
            remote.step_on(state, [ROUTE])
    group.any = ask


def fail_to_train(state):
    with pytest.raises(zerod.Unavailable):
        for _ in range(2):
            remote.step_on(state, [ROUTE])


@pytest.mark.parametrize("overlaps", [False, True])
def test_what_a_failed_gather_has_left_is_neither_read_nor_saved(launch, tmp_path, overlaps):
    trainers, oracle = start(launch(2), overlap_step=overlaps), Oracle(Routed(), calm_adamw)
    trainers[0].submit(fail_to_train)
    trainers[1].call(send_garbage_and_leave_before_the_last_round)
    trainers[0].result()
    oracle.step([ROUTE] * 2)
    assert oracle.error(trainers[0].call(remote.local_weights)) < 1e-4
    trainers[0].call(save_and_evaluate, tmp_path)
    check(trainers, oracle)
