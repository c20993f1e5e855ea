"""How daemons use etcd: its members, TLS, prefixes, and a coordinator that is cut off from it."""

from contextlib import closing

import pytest

import elastic
import remote
import zerod
from available import LEASE_S, ElectingCluster, Relay
from elastic import loader_config
from hosts import enter
from oracle import Language, assert_same, make_config, run_steps, tokens
from pki import Authority
from processes import BIN, eventually, free_ports, freeze, run, together

FLAGS = "--lease", f"{LEASE_S}s", "--threads", "1"


def refusal(*flags):
    result = run(BIN / "zerod", "--listen", "127.0.0.1:0", "--join-timeout", "500ms", *flags)
    assert result.returncode == 1
    return result.stderr


def test_training_outlasts_a_member_of_etcd(attach, start_etcd, start_daemon):
    peers = free_ports(3)
    members = [start_etcd(peers=(peer, peers)) for peer in peers]
    urls = ",".join(member.await_ready().url for member in members)
    daemon = start_daemon("--etcd", urls, "--lease", "5s")
    engines = attach(Language(), make_config(zerod={"address": daemon.address})), attach(Language())
    for engine in engines:
        run_steps(engine, range(2))
        members[0].kill()
        run_steps(engine, range(2, 4))
    assert_same(*(engine.full_state_dict() for engine in engines))


def test_tls_and_prefixes(attach, start_etcd, start_daemon, tmp_path):
    authority, other = Authority(tmp_path), Authority(tmp_path, "other")
    cert, key = authority.issue("etcd")
    etcd = start_etcd(
        *(f"--cert-file={cert}", f"--key-file={key}", f"--trusted-ca-file={authority.cert}"),
        "--client-cert-auth",
        scheme="https",
    ).await_ready()
    cert, key = authority.issue("daemon")
    own = "--etcd-cert", cert, "--etcd-key", key
    flags = "--etcd", etcd.url, "--etcd-ca", authority.cert, *own
    first, _, apart = (start_daemon(*flags, *more) for more in ([], [], ["--etcd-prefix", "/b"]))
    run_steps(attach(Language(), make_config(zerod={"address": first.address})), [0])
    assert (len(first.status()["daemons"]), first.job()["step"]) == (2, 1)
    assert (len(apart.status()["daemons"]), apart.status()["jobs"]) == (1, [])

    assert "verify failed" in refusal("--etcd", etcd.url, "--etcd-ca", other.cert, *own).lower()
    assert "give --etcd-ca" in refusal("--etcd", etcd.url.removeprefix("https://"))
    assert "every daemon of a cluster has --etcd" in refusal("--join", first.address)


def test_an_etcd_that_is_not_there_is_named(start_daemon):
    (port,) = free_ports(1)
    assert f"etcd at 127.0.0.1:{port}: Connection refused" in refusal("--etcd", f"127.0.0.1:{port}")
    assert "it is not etcd" in refusal("--etcd", start_daemon().address)


def begin_step(state):
    state.engine.backward(state.engine(tokens(1)))


def end_step(state):
    result = state.engine.step()
    return result.outcome, result.step, result.grad_norm


@pytest.fixture
def relayed(tmp_path, start_etcd):
    """Like `electing`, with a long lease, and the relay through which "a" reaches etcd."""
    etcd = start_etcd().await_ready()
    with closing(Relay(etcd.port)) as relay, closing(ElectingCluster(tmp_path, etcd, 60)) as made:
        made.start("a", etcd_url=f"http://{relay.address}")
        made.start(*"bc")
        yield made, relay


@pytest.mark.parametrize("restarts", [False, True], ids=["all stay", "a daemon restarts"])
def test_a_step_that_was_recorded_but_never_announced_is_applied_and_reported(
    launch, relayed, clusters, restarts
):
    """There is one copy, and none of it on the coordinator."""
    electing, to_etcd = relayed
    assert electing.zeroctl("drain", electing.relays["a"].address).returncode == 0
    trainer, plain = launch(2, alone=True)
    trainer.call(remote.start, address=electing.address, job="j")
    plain.call(remote.start, address=clusters[1])
    together([trainer, plain], begin_step)
    etcd = electing.etcd
    before = etcd.keys()["/zerod/jobs/j"]
    to_etcd.drops_answers = True
    trainer.submit(end_step)
    eventually(lambda: etcd.keys()["/zerod/jobs/j"] > before)
    electing.kill("a")
    if restarts:
        eventually(lambda: "no coordinator" in electing.daemons["b"].zeroctl("status").stderr)
        electing.stop("b")
    etcd.etcdctl("del", "/zerod/leader")  # As when its lease lapses.
    if restarts:
        electing.start("b")
    assert trainer.result() == plain.call(end_step)
    assert "rejoined" in trainer.call(remote.log)
    assert_same(*together([trainer, plain], remote.masters))


def test_a_coordinator_that_was_cut_off_decides_nothing(
    hosts, launch, start_etcd, start_daemon, clusters
):
    """The trainer on its side goes on sending it steps to decide."""
    etcd = start_etcd(host=hosts.address(0), prefix=hosts.prefix(0)).await_ready()
    flags = "--etcd", etcd.url, "--insecure", *FLAGS
    cut_off, near, _ = daemons = [
        start_daemon(*flags, listen=f"{hosts.address(host)}:0", prefix=hosts.prefix(host))
        for host in (1, 0, 0)
    ]
    stays, strands = trainers = launch(2, alone=True)
    for trainer, name in zip(trainers, hosts.names, strict=True):
        trainer.call(enter, name)
    settings = {"address": ",".join(daemon.address for daemon in daemons), "replicas": 2}
    settings |= {"job": "j", "min_trainers": 2, "elastic": True, "deterministic": True}
    together(trainers, elastic.start, loader_config(), **settings)
    together(trainers, elastic.train_until, 2)

    hosts.partition()
    strands.submit(elastic.train_until, 8)
    stays.call(elastic.train_until, 5)
    assert "Steps wait: etcd at" in cut_off.zeroctl("status").stdout
    hosts.partition(False)
    eventually(lambda: len(near.status()["daemons"]) == 3 and len(near.job()["trainers"]) == 2)
    assert near.job()["step"] == 5
    stays.call(elastic.train_until, 8)
    strands.result()

    (elected,) = (each for each in near.status()["daemons"] if each["is_coordinator"])
    assert elected["address"] != cut_off.address
    assert "gone back" not in "".join(together(trainers, remote.log))
    expected = elastic.undisturbed(launch, clusters[1], loader_config(), 8, deterministic=True)
    assert_same(strands.call(remote.masters), expected)


def test_daemons_that_stop_after_etcd_may_start_long_after_each_other(launch, electing, tmp_path):
    (trainer,) = launch(1)
    saves = {"dir": str(tmp_path / "saves"), "every_steps": 2}
    trainer.call(
        elastic.start, loader_config(), address=electing.address, replicas=2, checkpoint=saves
    )
    trainer.call(elastic.train_until, 3)
    electing.await_job(lambda job: job["last_checkpoint"])
    electing.etcd.kill()
    eventually(lambda: electing.status() is None)
    for name in "abc":
        electing.stop(name)
    electing.etcd.start()
    electing.start("a")
    trainer.submit(elastic.train_until, 4)
    electing.await_job(lambda job: job["waited_s"] > 4 * LEASE_S)
    electing.start(*"bc")
    trainer.result()
    assert "gone back" not in trainer.call(remote.log)


@pytest.mark.parametrize(
    ("is_killed", "lease"),
    [(True, "5s"), (False, "5s"), (False, "15s")],
    ids=["killed", "silent", "silent for longer than the default lease"],
)
def test_a_new_launch_waits_out_an_election(attach, start_etcd, start_daemon, is_killed, lease):
    etcd = start_etcd().await_ready()
    daemons = [start_daemon("--etcd", etcd.url, "--lease", lease) for _ in range(2)]
    freeze(daemons[0].process.pid)
    if is_killed:
        daemons[0].process.kill()
    address = ",".join(daemon.address for daemon in daemons)
    run_steps(attach(Language(), make_config(zerod={"address": address})), [0])
    assert daemons[1].job()["step"] == 1


def test_a_step_that_waits_for_a_full_etcd_times_out_and_says_so(attach, start_etcd, start_daemon):
    etcd = start_etcd("--quota-backend-bytes=100000").await_ready()
    daemon = start_daemon("--etcd", etcd.url)
    settings = {"address": daemon.address, "step_timeout_s": 2}
    engine = attach(Language(), make_config(zerod=settings))
    with pytest.raises(zerod.StepTimeout, match=r"for the records: etcd at .* space exceeded"):
        run_steps(engine, range(2000))
    assert "space exceeded" in daemon.status()["trouble"]


def test_a_drain_outlasts_the_coordinator(attach, electing):
    engine = attach(Language(), make_config(zerod={"address": electing.address, "job": "j"}))
    run_steps(engine, [0])
    engine.close()
    for name in "ab":
        assert electing.zeroctl("drain", electing.relays[name].address).returncode == 0
    electing.stop("a")
    status = eventually(lambda: (now := electing.status()) and len(now["daemons"]) == 2 and now)
    draining = [daemon["address"] for daemon in status["daemons"] if daemon["is_draining"]]
    assert draining == [electing.relays["b"].address]
    electing.stop("b")
    engine = attach(Language(), make_config(zerod={"address": electing.address, "job": "j"}))
    run_steps(engine, [1])
    assert engine.global_steps == 2
