"""What a joiner may change of a job, also while the job's own trainers are away."""

import signal

import pytest

import elastic
import remote
import zerod
from elastic import loader_config
from processes import eventually, together


def attempt_once(state):
    for batch in state.loader:
        state.engine.backward(state.engine(batch))
        if (result := state.engine.step()) is not None:
            return result.outcome
    raise AssertionError("the epoch ended in mid-step")


def without_saves(cluster):
    return {"address": cluster.coordinator.address, "job": "j", "elastic": True}


def saving_in(directory, cluster):
    return without_saves(cluster) | {"checkpoint": {"dir": str(directory), "every_steps": 1}}


def await_lone_joiner(cluster):
    cluster.await_job(lambda job: [each["state"] for each in job["trainers"]] == ["joining"])


def start_doomed_joiner(launch, cluster, directory):
    """It dies in its first backward."""
    (joiner,) = launch(1)
    trap = 0, signal.SIGKILL
    joiner.submit(
        elastic.train_through, 9, trap, config=loader_config(), **saving_in(directory, cluster)
    )


def test_a_joiner_that_keeps_dying_neither_stops_the_job_nor_changes_its_saves(
    launch, cluster, tmp_path
):
    """It is restarted so fast that one is waiting at the end of every attempt."""

    def has_joiner():
        return "joining" in [each["state"] for each in cluster.coordinator.job()["trainers"]]

    (steady,) = launch(1)
    steady.call(elastic.start, loader_config(), **saving_in(tmp_path / "saves", cluster))
    outcomes = []
    for _ in range(5):
        if not has_joiner():
            start_doomed_joiner(launch, cluster, tmp_path / "stray")
            eventually(has_joiner)
        outcomes.append(steady.call(attempt_once))
    assert outcomes == ["applied", "void", "applied", "void", "applied"]
    assert "/saves/" in cluster.await_job(lambda job: job["last_checkpoint"])["last_checkpoint"]
    assert not (tmp_path / "stray").exists()


def test_a_joiner_that_comes_during_a_restart_and_dies_changes_no_saves(launch, cluster, tmp_path):
    cluster.start("b")
    (steady,) = launch(1)
    steady.call(elastic.start, loader_config(), **saving_in(tmp_path / "saves", cluster))
    steady.call(elastic.train_until, 1)
    first = cluster.await_job(lambda job: job["last_checkpoint"])["last_checkpoint"]
    cluster.stop("b")
    steady.submit(elastic.train_until, 2)
    await_lone_joiner(cluster)
    start_doomed_joiner(launch, cluster, tmp_path / "stray")
    cluster.await_job(lambda job: len(job["trainers"]) == 2)
    cluster.start("b")
    steady.result()
    last = cluster.await_job(lambda job: job["last_checkpoint"] != first)["last_checkpoint"]
    assert "/saves/" in last
    assert not (tmp_path / "stray").exists()


def join(joiner, member, step, cluster, **settings):
    """`member` takes that step alone, after which `joiner` is in."""
    joiner.submit(elastic.start, loader_config(), **settings)
    cluster.await_job(lambda job: len(job["trainers"]) == 2)
    member.call(elastic.train_until, step)
    joiner.result()


def await_save(cluster, step):
    job = cluster.await_job(lambda job: job["last_checkpoint"].endswith(f"global_step{step}"))
    return job["last_checkpoint"]


def restart(cluster, how, name):
    getattr(cluster, how)(name)
    cluster.start(name)


each_restart = pytest.mark.parametrize(
    "how, name", [("stop", "b"), ("stop", "a"), ("kill", "b"), ("kill", "a")]
)


@each_restart
def test_saves_go_on_when_a_trainer_without_any_returns(launch, cluster, tmp_path, how, name):
    cluster.start("b")
    first, second = launch(2, alone=True)
    first.call(elastic.start, loader_config(), **saving_in(tmp_path / "saves", cluster))
    join(second, first, 1, cluster, **without_saves(cluster))
    first.call(remote.close)
    await_save(cluster, 1)
    second.call(elastic.train_until, 2)
    await_save(cluster, 2)
    restart(cluster, how, name)
    second.call(elastic.train_until, 3)
    await_save(cluster, 3)


def test_a_trainer_that_returns_does_not_bring_back_saves_that_were_replaced(
    launch, cluster, tmp_path
):
    first, second = launch(2, alone=True)
    first.call(elastic.start, loader_config(), **saving_in(tmp_path / "old", cluster))
    join(second, first, 1, cluster, **saving_in(tmp_path / "new", cluster))
    await_save(cluster, 1)
    together([first, second], elastic.train_until, 2)
    await_save(cluster, 2)
    second.call(remote.close)
    restart(cluster, "stop", "a")
    first.call(elastic.train_until, 3)
    assert "/new/" in await_save(cluster, 3)


@pytest.mark.parametrize("survives", [False, True])
def test_a_joiner_that_returns_needs_a_step_to_change_the_saves(
    launch, cluster, tmp_path, survives
):
    first, second = launch(2, alone=True)
    first.call(elastic.start, loader_config(), **saving_in(tmp_path / "old", cluster))
    join(second, first, 1, cluster, **saving_in(tmp_path / "new", cluster))
    await_save(cluster, 1)
    restart(cluster, "stop", "a")
    first.submit(elastic.train_until, 2)
    cluster.await_job(lambda job: job["trainers"])
    second.submit(elastic.train_until, 2, None if survives else (0, signal.SIGKILL))
    first.result()
    assert ("/new/" if survives else "/old/") in await_save(cluster, 2)


@each_restart
def test_other_settings_are_refused_while_the_trainers_are_away(
    launch, cluster, tmp_path, how, name
):
    cluster.start("b")
    steady, joiner = launch(2, alone=True)
    settings = saving_in(tmp_path / "saves", cluster)
    steady.call(elastic.start, loader_config(), **settings)
    steady.call(elastic.train_until, 1)
    await_save(cluster, 1)
    steady.call(elastic.train_until, 2)  # Its answer waits for the record of that save.
    await_save(cluster, 2)
    restart(cluster, how, name)
    for other in ({"train_batch_size": 20}, {"optimizer": {"type": "AdamW", "params": {"lr": 1}}}):
        refusal = joiner.submit(elastic.start, loader_config() | other, **settings).outcome()
        assert isinstance(refusal, zerod.ZerodError)
        assert "is being trained with" in str(refusal) and "may yet return" in str(refusal)
    assert steady.call(elastic.train_until, 3)[-1] == "applied"


def test_a_joiner_with_another_model_takes_along_nobody_who_returns(launch, cluster):
    cluster.start("b")
    steady, joiner = launch(2, alone=True)
    steady.call(elastic.start, loader_config(), **without_saves(cluster))
    cluster.stop("b")
    steady.submit(elastic.train_until, 1)
    await_lone_joiner(cluster)
    joiner.submit(elastic.start, loader_config(), elastic.Tally, **without_saves(cluster))
    assert "differs from that of job 'j'" in str(joiner.outcome())
    cluster.start("b")
    assert steady.result()[-1] == "applied"


def test_a_launch_that_is_not_elastic_takes_over_with_its_own_settings(launch, cluster, tmp_path):
    old, new = launch(2, alone=True)
    old.call(elastic.start, loader_config(), **saving_in(tmp_path / "saves", cluster))
    old.call(elastic.train_until, 1)
    await_save(cluster, 1)
    restart(cluster, "stop", "a")
    settings = without_saves(cluster) | {"elastic": False}
    new.call(elastic.start, loader_config() | {"train_batch_size": 20}, **settings)
    new.call(elastic.train_until, 3)
    assert [path.name for path in (tmp_path / "saves").glob("global_step*")] == ["global_step1"]
    assert "taken over" in str(old.submit(elastic.train_until, 2).outcome())


def test_a_joiners_min_trainers_holds_up_nobody_who_returns(launch, cluster):
    cluster.start("b")
    steady, joiner = launch(2, alone=True)
    settings = without_saves(cluster) | {"step_timeout_s": 30}
    steady.call(elastic.start, loader_config(), **settings)
    cluster.stop("b")
    joiner.submit(elastic.train_through, 1, config=loader_config(), min_trainers=3, **settings)
    await_lone_joiner(cluster)
    steady.submit(elastic.train_until, 1)
    cluster.await_job(lambda job: len(job["trainers"]) == 2)
    cluster.start("b")
    assert steady.result()[-1] == joiner.result()[-1] == "applied"


def test_a_rollback_keeps_the_jobs_replicas_and_tier(launch, cluster, tmp_path):
    cluster.start("b")
    first, second = launch(2, alone=True)
    config = loader_config()
    config["zero_optimization"]["offload_optimizer"] = {"device": "nvme"}
    first.call(elastic.start, config, replicas=2, **saving_in(tmp_path / "saves", cluster))
    join(second, first, 1, cluster, **without_saves(cluster))
    first.call(remote.close)
    await_save(cluster, 1)
    second.call(elastic.train_until, 2)  # Its answer waits for the record of that save.
    await_save(cluster, 2)
    before = cluster.coordinator.job()["id"]
    for name in "ab":
        cluster.kill(name)
    for name in "ab":
        cluster.start(name)
    second.call(elastic.train_until, 3)
    job = cluster.coordinator.job()
    assert job["id"] != before
    assert (job["replicas"], [shard["tier"] for shard in job["shards"]]) == (2, ["nvme", "nvme"])


def test_a_rollback_avoids_a_daemon_that_cannot_write_the_saves(
    launch, cluster, start_daemon, tmp_path
):
    cluster.start("b")
    (trainer,) = launch(1)
    trainer.call(elastic.start, loader_config(), **saving_in(tmp_path / "saves", cluster))
    trainer.call(elastic.train_until, 1)
    await_save(cluster, 1)
    start_daemon("--join", cluster.coordinator.address)
    cluster.kill("b")
    trainer.call(elastic.train_until, 2)
    await_save(cluster, 2)
