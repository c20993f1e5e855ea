"""zerod and zeroctl, as an operator uses them."""

import json
import socket
import subprocess

import pytest

import remote
import zerod
from oracle import Language, make_config, tokens, train
from processes import BIN, eventually, free_ports, read_line, run, together


def test_status_shows_daemons_shards_trainers_and_who_is_awaited(launch, start_daemon):
    first = start_daemon("--memory", "1GiB")
    second = start_daemon("--join", first.address, "--memory", "512MiB", "--threads", "3")
    trainers = launch(2)
    for trainer, transport in zip(trainers, ["shm", "grpc"], strict=True):
        trainer.submit(remote.start, address=first.address, job="shown", transport=transport)
    assert [trainer.result() for trainer in trainers] == [False, False]
    together(trainers, remote.step, 0)
    trainers[0].submit(remote.step, 1)
    eventually(lambda: first.job()["waiting_for"])

    status = second.status()
    daemons, (job,) = status["daemons"], status["jobs"]
    assert [(d["address"], d["is_coordinator"], d["memory_budget_bytes"]) for d in daemons] == [
        (first.address, True, 2**30),
        (second.address, False, 2**29),
    ]
    trained = sum(p.numel() for p in Language().parameters() if p.requires_grad)
    assert (job["name"], job["step"], job["parameters"]) == ("shown", 1, trained)
    assert [shard["daemon_id"] for shard in job["shards"]] == [daemon["id"] for daemon in daemons]
    assert sum(shard["bytes"] for shard in job["shards"]) > 16 * trained
    for daemon, shard in zip(daemons, job["shards"], strict=True):
        assert daemon["memory_used_bytes"] == shard["bytes"] + (2 * 4.125 + 2 * 8) * 2**20
    assert [(t["pid"], t["state"], t["transports"]) for t in job["trainers"]] == [
        (trainers[0].pid, "sealed", ["shm", "shm"]),
        (trainers[1].pid, "computing", ["grpc", "grpc"]),
    ]

    table = first.zeroctl("status").stdout
    for phrase in ["Job shown: step 1", "of 512.0 MiB", "for trainer 2 (rank 1", second.address]:
        assert phrase in table


def test_watch_follows_the_cluster(start_daemon, attach):
    daemon = start_daemon()
    command = [BIN / "zeroctl", "status", "--watch", "--json", "--address", daemon.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as watch:
        try:
            assert json.loads(read_line(watch.stdout))["jobs"] == []
            attach(Language(), make_config(zerod={"address": daemon.address}))
            eventually(lambda: json.loads(read_line(watch.stdout))["jobs"])
        finally:
            watch.terminate()


def test_delete(start_daemon, attach):
    daemon = start_daemon()
    config = make_config(zerod={"address": daemon.address, "job": "doomed"})
    engine = attach(Language(), config)
    refused = daemon.zeroctl("delete", "doomed")
    assert (refused.returncode, "--force" in refused.stderr) == (1, True)
    train(engine, [tokens(0)])

    assert daemon.zeroctl("delete", "doomed", "--force").returncode == 0
    with pytest.raises(zerod.ZerodError, match="job 'doomed' was deleted"):
        train(engine, [tokens(1)])
    fresh = attach(Language(), config)
    assert not fresh.resumed
    fresh.close()
    assert daemon.job()["phase"] == "idle"
    assert daemon.zeroctl("delete", "doomed").returncode == 0
    eventually(lambda: daemon.status()["daemons"][0]["memory_used_bytes"] == 0)
    assert "there is no job 'doomed'" in daemon.zeroctl("delete", "doomed").stderr


def test_zeroctl_names_a_daemon_that_it_cannot_reach(tmp_path):
    result = run(BIN / "zeroctl", "--address", f"unix:{tmp_path}/none", "status")
    assert result.returncode == 1
    assert result.stderr.startswith(f"zeroctl: cannot reach a zerod daemon at unix:{tmp_path}/none")


@pytest.mark.parametrize("kind", ["tcp", "unix"])
def test_an_address_in_use(start_daemon, tmp_path, kind):
    first = start_daemon(listen="127.0.0.1:0" if kind == "tcp" else f"unix:{tmp_path}/socket")
    result = run(BIN / "zerod", "--listen", first.address)
    assert result.returncode == 1
    assert f"cannot listen on {first.address}" in result.stderr
    assert "in use" in result.stderr
    assert len(first.status()["daemons"]) == 1


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (
            ["--listen", "0.0.0.0:0"],
            1,
            "--token-file, --tls-cert and --tls-key; or, on a network that you trust, --insecure",
        ),
        (["--listen", "7460"], 2, "'7460' is not an address"),
        (["--memory", "lots"], 2, "'lots' is not a size"),
        (["--etcd", "http://a:1", "--join", "b:1"], 2, "excludes"),
        (["--etcd", "https://a:1"], 2, "https needs --etcd-ca"),
        (["--etcd", "https://a:1,http://b:1"], 2, "mixes http and https"),
        (["--etcd", "http://a"], 2, "'a' is not an address"),
        (["--threads", "0"], 2, "--threads"),
        (["--lease", "10"], 2, "like 30s"),
        (["--socket-dir", "/no/such/directory"], 2, "/no/such/directory"),
        (["--listen", "unix:/no/such/directory/socket"], 1, "No such file or directory"),
    ],
)
def test_bad_flags(flags, status, message):
    result = run(BIN / "zerod", *flags)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr


def test_a_file_is_not_replaced_by_the_socket(tmp_path):
    (tmp_path / "notes").write_text("precious")
    assert "is not a socket" in run(BIN / "zerod", "--listen", f"unix:{tmp_path}/notes").stderr
    assert (tmp_path / "notes").read_text() == "precious"


def test_a_daemon_that_joins_its_own_address_is_the_coordinator(start_daemon, tmp_path):
    (port,) = free_ports(1)
    for address in (f"127.0.0.1:{port}", f"unix:{tmp_path}/socket"):
        first = start_daemon("--join", address, "--no-state-dir", listen=address)
        daemons = start_daemon("--join", address).status()["daemons"]
        assert [each["address"] for each in daemons if each["is_coordinator"]] == [first.address]


def test_a_daemon_on_a_wildcard_that_joins_its_hosts_name_is_the_coordinator(start_daemon, hosts):
    flags = "--join", f"{socket.gethostname()}:7460", "--insecure", "--no-state-dir"
    start_daemon(*flags, listen="0.0.0.0:7460", prefix=hosts.prefix(0))
    result = run(*hosts.prefix(0), BIN / "zeroctl", "status", "--json")
    assert [each["is_coordinator"] for each in json.loads(result.stdout)["daemons"]] == [True]


def test_joining_a_cluster_that_is_not_there():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{port.getsockname()[1]}"
        result = run(BIN / "zerod", "--listen=127.0.0.1:0", "--join", address, "--join-timeout=1s")
    assert result.returncode == 1
    assert f"cannot join: cannot reach a zerod daemon at {address}" in result.stderr


def test_a_daemon_joins_a_restarted_coordinator(start_daemon, attach, tmp_path):
    listen = f"unix:{tmp_path}/socket"
    coordinator = start_daemon(listen=listen)
    shard = start_daemon("--join", listen)
    attach(Language(), make_config(zerod={"address": listen}))
    coordinator.process.kill()
    coordinator.process.wait()
    coordinator = start_daemon(listen=listen)
    eventually(lambda: [d["memory_used_bytes"] for d in coordinator.status()["daemons"]] == [0, 0])
    engine = attach(Language(), make_config(zerod={"address": shard.address}))
    assert train(engine, [tokens(0)]).outcome == "applied"


def test_socket_files_go_with_the_daemon_and_auto_falls_back_to_grpc(
    start_daemon, attach, tmp_path
):
    daemon = start_daemon("--socket-dir", tmp_path, listen=f"unix:{tmp_path}/control")
    settings = {"address": daemon.address}

    def transport():
        engine = attach(Language(), make_config(zerod=settings))
        (used,) = eventually(lambda: daemon.job()["trainers"][0]["transports"])
        engine.close()
        return used

    assert transport() == "shm"
    (shm_socket,) = tmp_path.glob("*.shm")
    hidden = shm_socket.rename(tmp_path / "hidden")
    assert transport() == "grpc"
    with pytest.raises(zerod.ConfigError, match="the shm transport cannot reach"):
        attach(Language(), make_config(zerod={**settings, "transport": "shm"}))
    hidden.rename(shm_socket)
    assert daemon.stop() == 0
    assert not list(tmp_path.iterdir())
