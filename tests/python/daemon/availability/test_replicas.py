"""Copies of chunks, with a coordinator that is not elected."""

import pytest

import disk_faults
import elastic
import remote
import zerod
from elastic import loader_config
from heavy import NVME, Heavy
from metrics import Scrape
from models import adapt
from oracle import Language, assert_same, make_config, run_steps, train
from processes import eventually, together


def start(launch, cluster, config, **settings):
    (trainer,) = launch(1)
    settings |= {"address": cluster.coordinator.address, "deterministic": True, "replicas": 2}
    trainer.call(elastic.start, config, **settings)
    trainer.call(elastic.train_until, 2)
    return trainer


def assert_undisturbed(launch, trainer, address, config, steps):
    assert "gone back" not in trainer.call(remote.log)
    expected = elastic.undisturbed(launch, address, config, steps, deterministic=True)
    assert_same(trainer.call(remote.masters), expected)


def test_more_copies_than_daemons_are_refused(attach):
    with pytest.raises(zerod.ConfigError, match=r"zerod\.replicas is 3, but only 2 daemons"):
        attach(Language(), make_config(zerod={"replicas": 3}))


def test_status_metrics_and_the_budget_count_every_copy(attach, start_daemon):
    first = start_daemon("--metrics-listen", "127.0.0.1:0")
    second = start_daemon("--join", first.address)
    shards = {}
    for replicas in (1, 2):
        settings = {"address": first.address, "replicas": replicas}
        engine = attach(Language(), make_config(zerod=settings))
        shards[replicas] = first.job()["shards"]
        if replicas == 1:
            engine.close()
    chunks, size = ([sum(s[key] for s in shards[n]) for n in (1, 2)] for key in ("chunks", "bytes"))
    assert chunks[1] == 2 * chunks[0] == 2 * sum(shard["backup_chunks"] for shard in shards[2])
    assert size[1] > 1.9 * size[0]
    assert "copies: 2 of 2\n" in first.zeroctl("status").stdout

    second.stop()
    eventually(lambda: first.job()["failovers"])
    samples = Scrape(first.status()["daemons"][0]["metrics_address"]).samples
    found = {sample.name: sample.value for sample in samples}
    names = "replicas", "copies", "failovers_total", "checksum_mismatches_total"
    assert [found[f"zerod_job_{name}"] for name in names] == [2, 1, 1, 0]


@pytest.mark.parametrize("optimizer", ["AdamW", "Lamb"])
def test_backups_follow_new_tensors_saves_and_loads(attach, cluster, tmp_path, optimizer):
    for name in "bc":
        cluster.start(name)
    engines = []
    for settings in ({"address": cluster.coordinator.address, "replicas": 3}, {}):
        config = make_config(optimizer=(optimizer, {"lr": 0.01}), zerod=settings)
        engines.append(engine := attach(Language(), config))
        run_steps(engine, range(2))
        adapt(engine.module, engine.optimizer)
        run_steps(engine, range(2, 4))
        engine.save_checkpoint(tmp_path / str(len(engines)))
        run_steps(engine, [9])
        engine.load_checkpoint(tmp_path / str(len(engines)))
        run_steps(engine, [4])
    for name in "bc":
        cluster.kill(name)
    cluster.await_job(lambda job: job["failovers"] == 2)
    assert_same(*(engine.full_state_dict() for engine in engines))


def test_a_failed_disk_costs_no_step_and_gets_no_new_copies(launch, cluster, clusters, disk):
    cluster.start("b")
    cluster.directory.joinpath("c-nvme").symlink_to(disk.path)
    cluster.start("c", env=disk.environ(io_uring=False))
    trainer = start(launch, cluster, loader_config() | {"zero_optimization": NVME})
    disk.arm(disk_faults.ERROR, disk_faults.READS | disk_faults.WRITES)
    trainer.call(elastic.train_until, 5)
    job = cluster.await_job(lambda job: job["copies"] == 2)
    assert (job["failovers"], len(job["shards"])) == (1, 2)
    cluster.kill("b")
    trainer.call(elastic.train_until, 6)
    assert_undisturbed(launch, trainer, clusters[1], loader_config(), 6)


def test_copies_that_differ_stop_the_job_until_a_load(attach, start_daemon, tmp_path):
    first = start_daemon("--memory", "80MiB", "--nvme-dir", tmp_path / "a")
    second = start_daemon(
        "--memory", "80MiB", "--nvme-dir", tmp_path / "b", "--join", first.address
    )
    settings = {"address": first.address, "replicas": 2}
    engine = attach(Heavy(6), make_config(zero_optimization=NVME, zerod=settings))
    train(engine, [1.0])
    engine.save_checkpoint(tmp_path / "saves")
    # A save leaves any chunks in the tier's buffers, and a step only the last ones.
    train(engine, [3.0])
    for file in (tmp_path / "b").iterdir():
        with file.open("r+b") as damaged:
            damaged.write(bytes(file.stat().st_size))
    for _ in range(2):
        naming = rf"the copies of chunk \d+ of 'weights.\d' differ: .* {second.address}"
        with pytest.raises(zerod.ZerodError, match=naming):
            train(engine, [2.0])
    with pytest.raises(zerod.ZerodError, match="differ"):
        engine.save_checkpoint(tmp_path / "saves", tag="damaged")
    second.stop()  # The copy that is left might be the wrong one.
    eventually(lambda: first.job()["failovers"])
    with pytest.raises(zerod.ZerodError, match="differ"):
        for _ in range(2):
            train(engine, [2.0])
    assert (first.job()["step"], first.job()["checksum_mismatches"]) == (2, 1)

    engine.load_checkpoint(tmp_path / "saves")
    train(engine, [2.0])
    healthy = attach(Heavy(6))
    for batch in (1.0, 2.0):
        train(healthy, [batch])
    assert_same(engine.full_state_dict(), healthy.full_state_dict())


def test_a_drain_keeps_every_copy_throughout(launch, cluster, clusters):
    cluster.start("b")
    trainer = start(launch, cluster, loader_config())
    drain = cluster.coordinator.start_zeroctl("drain", cluster.daemons["b"].address)
    drain.stdout.readline()
    trainer.call(elastic.train_until, 3)
    assert drain.wait(60) == 1

    cluster.start("c")
    drain = cluster.coordinator.start_zeroctl("drain", cluster.daemons["b"].address)
    step = 3
    while drain.poll() is None:
        trainer.call(elastic.train_until, step := step + 1)
        assert cluster.coordinator.job()["copies"] == 2 and step < 100
    assert drain.returncode == 0
    cluster.kill("b")
    cluster.kill("c")
    trainer.call(elastic.train_until, step + 1)
    assert cluster.coordinator.job()["failovers"] == 1
    assert_undisturbed(launch, trainer, clusters[1], loader_config(), step + 1)


def test_a_killed_coordinator_with_a_state_directory_costs_no_step(launch, cluster, clusters):
    cluster.start("b")
    trainer = start(launch, cluster, loader_config())
    trainer.submit(elastic.train_until, 6)
    cluster.kill("a")
    cluster.start("a")
    trainer.result()
    assert_undisturbed(launch, trainer, clusters[1], loader_config(), 6)


def test_a_team_goes_on_after_a_kill(launch, cluster, clusters):
    cluster.start("b")
    masters = []
    for settings in (
        {"address": cluster.coordinator.address, "replicas": 2},
        {"address": clusters[1]},
    ):
        team = launch(2)
        together(
            team, elastic.start, elastic.tally_config(), elastic.Tally, team="world", **settings
        )
        together(team, elastic.train_until, 2)
        if "b" in cluster.daemons:
            cluster.kill("b")
        together(team, elastic.train_until, 4)
        masters.append(team[1].call(remote.masters))
        together(team, remote.close)
    assert_same(*masters)
