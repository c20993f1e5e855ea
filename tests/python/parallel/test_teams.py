"""Trainers that reduce-scatter and all-gather among themselves, and fail as one."""

import gc
import os
import signal
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

import remote
import zerod
from models import Routed, calm_adamw, released, stage3
from oracle import Dot, Language, Oracle, assert_same, make_config, tokens
from processes import eventually, together
from teamwork import at_stage
from traffic import count_bytes
from zerod._parallel.team.ownership import assign_owners


def two_micro_batches(state, step):
    for micro in range(2):
        state.engine.backward(state.engine(tokens(step, state.rank, micro)), weight=1 + state.rank)
        result = state.engine.step()
    return result


def set_host(state):

    os.environ["GROUP_RANK"] = str([0, 0, 1, 1, 2][state.rank])


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize(
    "team, count, daemons, transport",
    [("world", 2, 1, "shm"), ("world", 3, 2, "grpc"), ("host", 5, 3, "shm")],
)
def test_teams_match_pytorch(
    launch, clusters, record_property, stage, team, count, daemons, transport
):
    trainers = launch(count)
    together(trainers, set_host)
    settings = {"address": clusters[daemons], "transport": transport, "team": team}
    together(trainers, remote.start, at_stage(stage, 2), Language(recompute=True), **settings)
    assert f"(a team of {2 if team == 'host' else count})" in trainers[0].call(remote.log)
    oracle = Oracle(Language(), calm_adamw)
    for step in range(3):
        results = together(trainers, two_micro_batches, step)
        shares = [(rank, micro) for rank in range(count) for micro in range(2)]
        norm = oracle.step([tokens(step, *s) for s in shares], [1 + rank for rank, _ in shares])
        assert [result.grad_norm for result in results] == pytest.approx([norm] * count, rel=1e-4)
    masters = trainers[-1].call(remote.masters)
    record_property("error", oracle.error(masters))
    assert oracle.error(masters) < 1e-4
    assert torch.equal(masters["unused.weight"], oracle.start["unused.weight"])
    for weights in together(trainers, remote.local_weights):
        assert_same(weights, masters)


@pytest.mark.parametrize("wire, expected", [(None, 256.75), ("bf16", 256)])
def test_small_bf16_gradients_survive_unless_the_sum_is_to_be_bf16(launch, wire, expected):
    trainers = launch(2)
    config = make_config(optimizer=("SGD", {"lr": 2}), clip=0, bf16={"enabled": True})
    config["communication_data_type"] = wire
    together(trainers, remote.start, config, Dot(w=torch.zeros(1)), team="world")
    for trainer, gradient in zip(trainers, (256, 0.75), strict=True):
        trainer.submit(remote.step_on, [{"w": torch.tensor([gradient])}])
    assert [trainer.result().outcome for trainer in trainers] == ["applied"] * 2
    assert trainers[0].call(remote.masters)["w"].item() == -expected


def test_an_overflow_on_one_rank_skips_the_step_for_all(launch):
    trainers = launch(2)
    config = make_config(fp16={"enabled": True, "initial_scale_power": 4})
    together(trainers, remote.start, config, Dot(w=torch.zeros(3)), team="world")
    for last, outcome in [(1e4, "skipped"), (1.0, "applied")]:
        for trainer, value in zip(trainers, (1.0, last), strict=True):
            trainer.submit(remote.step_on, [{"w": torch.full((3,), value)}], [60000])
        assert [trainer.result().outcome for trainer in trainers] == [outcome] * 2


def fail_in_backward(state):
    def fail(_):
        raise MemoryError

    with state.model.block[0].weight.register_hook(fail), pytest.raises(MemoryError):
        remote.backward(state, 9)
    return state.engine.step()


@pytest.mark.parametrize("stage", [2, 3])
def test_a_backward_that_fails_on_one_rank_voids_only_that_step(launch, stage):
    trainers, oracle = launch(2), Oracle(Language(), calm_adamw)
    together(trainers, remote.start, at_stage(stage), team="world")
    trainers[0].submit(remote.step, 9)
    trainers[1].submit(fail_in_backward)
    assert [trainer.result().outcome for trainer in trainers] == ["void"] * 2
    together(trainers, remote.step, 0)
    oracle.step([tokens(0, rank) for rank in range(2)])
    assert oracle.error(trainers[0].call(remote.masters)) < 1e-4


def save(state, directory):
    return state.engine.save_checkpoint(directory)


def load(state, directory):
    return state.engine.load_checkpoint(directory)


@pytest.mark.parametrize("stage", [2, 3])
def test_saving_loading_and_different_calls(launch, tmp_path, stage):
    trainers = launch(2)
    together(trainers, remote.start, at_stage(stage), team="world")
    together(trainers, remote.step, 0)
    trainers[1].call(save, tmp_path)
    together(trainers, remote.step, 1)
    expected = trainers[0].call(remote.masters)
    trainers[0].submit(load, tmp_path)
    trainers[1].submit(remote.finish_step)
    for trainer in trainers:
        assert "rank 0 is at load_checkpoint and rank 1 at step" in str(trainer.outcome())
    together(trainers, load, tmp_path)
    together(trainers, remote.step, 1)
    assert_same(trainers[1].call(remote.local_weights), expected)


@pytest.mark.parametrize("how", ["killed", "closed"])
def test_a_team_ends_as_one_and_the_others_go_on(launch, start_daemon, how):
    daemon, trainers = start_daemon(), launch(3)
    together(trainers, set_host)
    together(trainers, remote.start, at_stage(2), address=daemon.address, team="host", elastic=True)
    together(trainers, remote.backward, 9)
    trainers[0].submit(remote.finish_step)
    trainers[1].kill() if how == "killed" else trainers[1].call(remote.close)
    assert isinstance(trainers[0].outcome(), zerod.Unavailable)
    assert isinstance(trainers[0].submit(remote.step, 0).outcome(), zerod.Unavailable)
    trainers[0].call(remote.close)
    assert trainers[2].call(remote.finish_step).outcome == "void"
    assert trainers[2].call(remote.step, 0).trainers == 1
    oracle = Oracle(Language(), calm_adamw)
    oracle.step([tokens(0, 2)])
    assert oracle.error(trainers[2].call(remote.masters)) < 1e-4


def test_a_rank_that_stalls_is_named(launch):
    trainers = launch(3)
    together(trainers, remote.start, at_stage(3), team="world", step_timeout_s=4)
    for trainer in trainers[::2]:
        trainer.submit(remote.step, 0)
    errors = [trainer.outcome() for trainer in trainers[::2]]
    assert any(isinstance(error, zerod.StepTimeout) for error in errors)
    assert all("for rank 1 of the team" in str(error) for error in errors)


def announce_and_step(state, path):
    path.touch()
    remote.step(state, 1)


def test_after_ctrl_c_in_a_collective_the_last_step_can_be_saved(launch, tmp_path):
    trainers = launch(2)
    together(trainers, remote.start, at_stage(3), team="world")
    together(trainers, remote.step, 0)
    expected = trainers[0].call(remote.masters)
    trainers[0].submit(announce_and_step, tmp_path / "begun")
    eventually((tmp_path / "begun").exists)
    trainers[0].signal(signal.SIGINT)
    assert isinstance(trainers[0].outcome(), KeyboardInterrupt)
    assert trainers[0].call(save, tmp_path)
    assert_same(trainers[0].call(remote.local_weights), expected)
    together(trainers, remote.close)


class Interrupted:
    """Python raises a signal's exception as soon as a call into C++ has returned."""

    def __init__(self, backend):
        self._backend = backend

    def allgather(self, *arguments):
        self._backend.allgather(*arguments)
        raise KeyboardInterrupt


def interrupt_a_round_as_it_starts(state):
    group = state.engine._layout._group
    group._messages = Interrupted(group._messages)
    with suppress(KeyboardInterrupt):
        remote.step(state, 0)
    gc.collect()  # A backend's destructor waits for its collectives.
    return state.engine._layout.is_whole


def test_ctrl_c_just_as_a_collective_starts_does_not_wait_for_the_others(launch):
    trainers = launch(2)
    together(trainers, remote.start, at_stage(2), team="world")
    assert not trainers[0].call(interrupt_a_round_as_it_starts)
    assert isinstance(trainers[1].submit(remote.step, 0).outcome(), zerod.Unavailable)


def test_ranks_with_different_settings_are_refused(launch):
    trainers = launch(2)
    for trainer, stage in zip(trainers, (2, 3), strict=True):
        trainer.submit(remote.start, at_stage(stage), team="world")
    for trainer in trainers:
        assert "rank 0 has team world at stage 2" in str(trainer.outcome())


def test_chunks_are_dealt_evenly_to_the_ranks_nearest_their_daemon():
    chunks = [[(100, (tensor + i // 3) % 3) for i in range(tensor % 40)] for tensor in range(200)]
    nearness = [[2, 0, 0], [2, 0, 0], [0, 1, 0], [0, 1, 0]]
    load = [0] * 4
    for places, pieces in zip(chunks, assign_owners(chunks, nearness), strict=True):
        owners = [piece.owner for piece in pieces for _ in range(piece.chunks)]
        assert all(piece.start == 100 * piece.first_chunk for piece in pieces)
        for (elements, shard), owner in zip(places, owners, strict=True):
            assert shard == 2 or nearness[owner][shard] > 0
            load[owner] += elements
    assert max(load) < 1.05 * min(load)


class Talkative(Routed):
    def forward(self, route):
        hidden = self.start
        for index in route:
            hidden = self.experts[index](hidden)
            if self.training:
                dist.all_reduce(torch.ones(1))
        return hidden.sum()


def train_and_look_alone(state):
    dist.init_process_group("gloo")
    config = stage3(max_reuse_distance=10**9, prefetch_bucket_size=10**4)
    remote.start(state, config, Talkative(), team="world")
    for step in range(6):
        if state.rank == 0 and step % 2 == 1:
            state.model.experts[4].weight.norm()
            state.model.eval()([5, 0, 3])
            state.model.train()
        result = remote.step_on(state, [range(6)])
    return result.step


def test_reading_alone_keeps_a_rank_in_step_with_the_scripts_own_collectives(launch):
    assert together(launch(2), train_and_look_alone) == [6, 6]


def test_a_rank_without_data_only_steps(launch):
    trainers, oracle = launch(2), Oracle(Language(), calm_adamw)
    together(trainers, remote.start, at_stage(3), team="world")
    trainers[0].submit(remote.finish_step)
    trainers[1].submit(remote.step, 0)
    assert [trainer.result().outcome for trainer in trainers] == ["applied"] * 2
    oracle.step([tokens(0, 1)])
    assert oracle.error(trainers[0].call(remote.masters)) < 1e-4


def watch_a_step(state):
    """The live units as expert 2 ends its forward, and the bytes pushed before backward ends."""
    for _ in range(2):
        remote.step_on(state, [range(6)])
    cache, seen = released(state.engine).cache, []

    def pushed():
        return count_bytes(state.engine)["pushed"]

    before, experts = pushed(), state.model.experts
    experts[2].register_forward_hook(
        lambda *_: seen.append([u.id for u in cache.units if u.values])
    )
    experts[0].weight.register_hook(lambda _: seen.append(pushed() - before))
    remote.step_on(state, [range(6)])
    return seen


def test_gathers_run_ahead_of_forward_and_reductions_during_backward(launch):
    trainers = launch(2)
    config = stage3(prefetch_bucket_size=4096, reduce_bucket_size=4096)
    together(trainers, remote.start, config, Routed(), team="world")
    (live, pushed), (others_live, others_pushed) = together(trainers, watch_a_step)
    assert live == others_live == [2, 3]
    assert pushed + others_pushed >= 3 * 4096 * 4
