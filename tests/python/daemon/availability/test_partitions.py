"""Two hosts that cannot reach each other for longer than a lease."""

import elastic
import remote
import zerod
from elastic import loader_config
from hosts import enter
from oracle import assert_same
from processes import eventually, together

FLAGS = "--insecure", "--lease", "2s"


def start_trainers(launch, hosts, **settings):
    trainers = launch(2, alone=True)
    for trainer, name in zip(trainers, hosts.names, strict=True):
        trainer.call(enter, name)
    settings |= {"job": "j", "min_trainers": 2, "deterministic": True}
    together(trainers, elastic.start, loader_config(), **settings)
    together(trainers, elastic.train_until, 2)
    return trainers


def test_the_coordinators_side_goes_on_and_the_other_returns(
    hosts, launch, start_daemon, clusters, tmp_path
):
    flags = [*FLAGS, "--checkpoint-root", tmp_path]
    first = start_daemon(
        *flags,
        "--state-dir",
        tmp_path / "a",
        listen=f"{hosts.address(0)}:0",
        prefix=hosts.prefix(0),
    )
    start_daemon(
        *flags, "--join", first.address, listen=f"{hosts.address(1)}:0", prefix=hosts.prefix(1)
    )
    saves = {"dir": str(tmp_path / "saves"), "every_steps": 2}
    near, far = trainers = start_trainers(launch, hosts, address=first.address, checkpoint=saves)
    together(trainers, elastic.train_until, 3)
    eventually(lambda: first.job()["last_checkpoint"])

    hosts.partition()
    far.submit(elastic.train_until, 8)
    near.call(elastic.train_until, 5)
    assert "gone back from step 3 to step 2" in near.call(remote.log)
    hosts.partition(False)
    eventually(lambda: len(first.job()["trainers"]) == len(first.status()["daemons"]) == 2)
    near.call(elastic.train_until, 8)
    far.result()

    assert len(first.job()["shards"]) == 2
    expected = elastic.undisturbed(launch, clusters[1], loader_config(), 8, deterministic=True)
    assert_same(far.call(remote.masters), expected)


def test_without_a_way_back_both_sides_get_a_clear_error(hosts, launch, start_daemon):
    first = start_daemon(*FLAGS, listen=f"{hosts.address(0)}:0", prefix=hosts.prefix(0))
    second = start_daemon(
        *FLAGS, "--join", first.address, listen=f"{hosts.address(1)}:0", prefix=hosts.prefix(1)
    )
    trainers = start_trainers(launch, hosts, address=first.address)
    hosts.partition()
    for trainer in trainers:
        trainer.submit(elastic.train_until, 3)
    for trainer, lost in zip(trainers, (second, first), strict=True):
        error = trainer.outcome()
        assert isinstance(error, zerod.Unavailable) and lost.address in str(error), repr(error)
