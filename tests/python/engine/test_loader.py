"""The loader that `initialize` makes of `training_data`."""

import signal
from itertools import chain

import pytest
import torch

import elastic
import remote
import zerod
from elastic import BATCH, MICRO, SAMPLES, Noisy, Tally, loader_config, tally_config
from oracle import Language, Oracle, assert_same, tokens
from processes import eventually, together


@pytest.fixture
def attach_with(clusters):
    engines = []

    def make(model, config, data=None, collate_fn=None, **settings):
        config = config | {"zerod": {"address": clusters[2], **settings}}
        engine, _, loader, _ = zerod.initialize(
            model=model, config=config, training_data=data or Noisy(), collate_fn=collate_fn
        )
        engines.append(engine)
        return engine, loader

    yield make
    for engine in engines:
        engine.close()


def indexes_of(engine, batches):
    seen = []
    for batch in batches:
        seen.append(batch[0].tolist())
        engine.backward(engine(batch))
        engine.step()
    return seen


def test_each_epoch_has_every_sample_once_in_a_new_order(attach_with):
    engine, loader = attach_with(Tally(), tally_config())
    epochs = [indexes_of(engine, loader) for _ in range(2)]
    assert (loader.epoch, engine.global_steps, engine.global_samples) == (2, 10, 2 * SAMPLES)
    for epoch in epochs:
        assert len(epoch) == len(loader) == 23 and len(epoch[-1]) == 1
        assert sorted(chain(*epoch)) == list(range(SAMPLES))
    assert epochs[0] != epochs[1]
    again = attach_with(Tally(), tally_config(), loader={"workers": 2})
    assert indexes_of(again[0], again[1].until(10)) == epochs[0] + epochs[1]
    assert indexes_of(*attach_with(Tally(), tally_config(), loader={"seed": 1})) != epochs[0]


def test_a_worker_loads_as_far_ahead_as_prefetch_says(attach_with, tmp_path):
    class Noted(Noisy):
        def __getitem__(self, index):
            (tmp_path / str(index)).touch()
            return super().__getitem__(index)

    settings = {"workers": 1, "prefetch": 7, "shuffle": False}
    _, loader = attach_with(Tally(), tally_config(), Noted(), loader=settings)
    batches = iter(loader)
    assert next(batches)[0].tolist() == list(range(MICRO))
    eventually(lambda: {int(path.name) for path in tmp_path.iterdir()} == set(range(8 * MICRO)))


def test_in_order_and_without_the_short_batch(attach_with):
    config = tally_config(dataloader_drop_last=True)
    seen = indexes_of(*attach_with(Tally(), config, loader={"shuffle": False}))
    assert list(chain(*seen)) == list(range(SAMPLES - SAMPLES % BATCH))


@pytest.mark.parametrize("stage, deterministic", [(1, False), (3, False), (1, True)])
def test_a_short_micro_batch_weighs_less_as_in_pytorch(attach_with, stage, deterministic):
    class Mean(Language):
        def forward(self, batch):
            return sum(Language.forward(self, each) for each in batch) / len(batch)

    data, config = [tokens(index) for index in range(13)], loader_config(stage)
    del config["scheduler"]
    settings = {"deterministic": deterministic, "loader": {"shuffle": False}}
    engine, loader = attach_with(Mean(recompute=True), config, data, list, **settings)
    for batch in loader:
        engine.backward(engine(batch))
        engine.step()
    oracle = Oracle(Language())
    oracle.step(data[:BATCH])
    oracle.step(data[BATCH:])
    assert oracle.error(engine.full_state_dict()) < 1e-4


def test_the_position_is_in_the_job_and_in_its_checkpoints(attach_with, tmp_path):
    engine, loader = attach_with(Tally(), tally_config(), job="position")
    indexes_of(engine, loader.until(6))
    engine.save_checkpoint(tmp_path)
    engine.close()
    engine, loader = attach_with(Tally(), tally_config(), job="position")
    rest = indexes_of(engine, loader)
    assert len(rest) == len(loader) - BATCH // MICRO
    engine.load_checkpoint(tmp_path)
    assert indexes_of(engine, loader) == rest


def test_misuse_names_its_remedy(attach_with):
    engine, loader = attach_with(Tally(), tally_config(), deterministic=True)
    with pytest.raises(zerod.ConfigError, match="must come from the loader"):
        engine.backward(engine([[0]]))
    with pytest.raises(zerod.ZerodError, match=r"call engine.step\(\) after each"):
        list(loader)
    assert len(indexes_of(engine, loader)) == len(loader)
    for config, data, settings, cause in [
        (tally_config(), iter([1]), {}, "needs a dataset with len"),
        ({"optimizer": {"type": "Adam"}}, None, {}, "needs train_batch_size"),
        (tally_config(dataloader_drop_last=True), [1], {}, "too few for one step"),
        (tally_config(), None, {"deterministic": True, "team": "world"}, "needs lone trainers"),
    ]:
        with pytest.raises(zerod.ConfigError, match=cause):
            attach_with(Tally(), config, data, **settings)
    with pytest.raises(zerod.ConfigError, match="pass training_data"):
        zerod.initialize(model=Tally(), config=tally_config(zerod={"deterministic": True}))


def test_a_joiner_with_other_batches_is_refused(attach_with):
    attach_with(Tally(), tally_config(), job="batches")
    with pytest.raises(zerod.ConfigError, match=r"in batches of 10 .* in batches of 4"):
        attach_with(Tally(), tally_config() | {"train_batch_size": 4}, job="batches", elastic=True)


def test_three_then_two_then_four_trainers_have_the_same_batches(launch, start_daemon, clusters):
    daemon, trainers = start_daemon(), launch(5, alone=True)
    settings = {"address": daemon.address, "job": "j", "elastic": True}
    together(trainers[:3], elastic.start, tally_config(), Tally, min_trainers=3, **settings)
    together(trainers[:3], elastic.train_until, 2)
    trainers[0].call(remote.close)
    assert together(trainers[1:3], elastic.train_until, 4)[0] == ["void", "applied", "applied"]
    for trainer in trainers[3:]:
        trainer.submit(elastic.start, tally_config(), Tally, **settings)
    eventually(lambda: len(daemon.job()["trainers"]) == 4)
    together(trainers[1:3], elastic.train_until, 5)
    for trainer in trainers[3:]:
        trainer.result()
    together(trainers[1:], elastic.train_until, 11)  # In step 10, the last is dealt nothing.
    expected = elastic.undisturbed(launch, clusters[1], tally_config(), 11, Tally)
    assert_same(trainers[4].call(remote.masters), expected)


def finish_backward_and_die(state):
    state.engine.backward(state.engine(next(iter(state.loader))))
    signal.raise_signal(signal.SIGKILL)


@pytest.mark.parametrize("team", ["none", "world"])
def test_every_sample_counts_once_though_a_trainer_dies_before_its_commit(
    launch, start_daemon, team
):
    daemon, survivors, doomed = start_daemon(), launch(2), launch(2)
    settings = {"address": daemon.address, "job": "j", "elastic": True, "team": team}
    everyone = [*survivors, *doomed]
    together(everyone, elastic.start, tally_config(), Tally, min_trainers=4, **settings)
    together(everyone, elastic.train_until, 1)
    for trainer in doomed:
        trainer.submit(finish_backward_and_die)
    assert together(survivors, elastic.train_until, 5)[0][0] == "void"
    uses = -survivors[0].call(remote.masters)["uses"].sort().values
    last = SAMPLES % BATCH
    assert torch.allclose(uses, torch.tensor([1 / last] * last + [1 / BATCH] * (SAMPLES - last)))


@pytest.mark.parametrize("is_in_step", [False, True])
def test_a_rollback_that_no_loop_replays_is_raised_and_spoils_no_position(
    attach_with, cluster, tmp_path, is_in_step
):
    settings = {"address": cluster.coordinator.address, "job": "j"}
    engine, loader = attach_with(Tally(), tally_config(), **settings)
    indexes_of(engine, loader.until(1))
    engine.save_checkpoint(tmp_path / "first")
    indexes_of(engine, loader.until(3))
    if is_in_step:
        next(iter(loader))
    cluster.kill("a")
    cluster.start("a")
    with pytest.raises(zerod.RolledBack, match="from step 3 to step 1"):
        engine.save_checkpoint(tmp_path / "last")
    engine.save_checkpoint(tmp_path / "last")
    engine.close()
    engine, _ = attach_with(Tally(), tally_config(), **settings)
    assert (engine.global_steps, engine.global_samples) == (1, BATCH)
    engine.load_checkpoint(tmp_path / "last")
    assert (engine.global_steps, engine.global_samples) == (1, BATCH)


def lower_the_rate_by_hand(state):
    for batch in state.loader.until(4):
        state.engine.backward(state.engine(batch))
        if state.engine.step():
            state.engine.optimizer.param_groups[0]["lr"] *= 0.9


def test_a_trainer_that_missed_a_change_by_sitting_out_is_told_why(launch, clusters):
    trainers, config = launch(2), tally_config() | {"train_batch_size": 22}
    together(trainers, elastic.start, config, Tally, address=clusters[1])
    for trainer in [trainer.submit(lower_the_rate_by_hand) for trainer in trainers]:
        error = trainer.outcome()
        assert "disagree" in str(error) and "dealt no micro-batch" in error.__notes__[0]
