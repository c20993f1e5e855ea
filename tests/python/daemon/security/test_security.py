"""TLS, tokens and ownership, as a user and an operator meet them."""

import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import remote
import zerod
from hosts import move_to
from oracle import Language, Oracle, assert_same, make_config, run_steps, tokens
from pki import Authority, Tokens
from processes import BIN, Daemon, eventually, has_ended, run, together


@pytest.fixture
def keys(tmp_path):
    (directory := tmp_path / "keys").mkdir()
    authority, known = Authority(directory), Tokens(directory)
    (cert, key), client = authority.issue("daemon"), authority.issue("client", "DNS:client")
    tls = {"tls_ca": authority.cert, "tls_cert": client[0], "tls_key": client[1]}
    return SimpleNamespace(
        directory=directory,
        authority=authority,
        tokens=known,
        tls=tls,
        flags=[
            "--token-file",
            known.file,
            "--tls-cert",
            cert,
            "--tls-key",
            key,
            "--tls-ca",
            authority.cert,
        ],
        of=lambda name: {k: str(v) for k, v in (tls | {"token_file": known.of[name]}).items()},
    )


def zeroctl(address, credentials, *arguments):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in credentials.items()]
    return run(BIN / "zeroctl", "--address", address, *flags, *arguments)


def jobs_for(address, credentials):
    result = zeroctl(address, credentials, "status", "--json")
    assert result.returncode == 0, result.stderr
    return {job["name"]: job for job in json.loads(result.stdout)["jobs"]}


def engine_on(attach, address, credentials, **settings):
    return attach(Language(), make_config(zerod={"address": address, **credentials, **settings}))


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_a_locked_cluster_trains_moves_saves_and_is_read(
    attach, start_daemon, keys, tmp_path, capfd, transport
):
    first = start_daemon(*keys.flags)
    second = start_daemon(*keys.flags, "--join", first.address)
    engine = engine_on(attach, second.address, keys.of("ann"), job="run", transport=transport)
    run_steps(engine, [0])
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in keys.of("ops").items()]
    command = [BIN / "zeroctl", "--address", first.address, *flags, "drain", first.address]
    with subprocess.Popen(command) as drain:
        eventually(lambda: run_steps(engine, [engine.global_steps]) and drain.poll() is not None)
    assert drain.returncode == 0
    oracle = Oracle(Language())
    for step in range(engine.global_steps):
        oracle.step([tokens(step, 0), tokens(step, 1)])
    assert oracle.error(engine.full_state_dict()) < 1e-3
    engine.save_checkpoint(tmp_path / "saved")
    with zerod.connect(
        first.address, "run", transport=transport, **keys.of("ann")
    ).snapshot() as view:
        view.load_into(model := Language(seed=1))
    assert_same(model.state_dict(), engine.full_state_dict())
    assert zeroctl(first.address, keys.of("eve"), "status").returncode == 1
    output = "".join(capfd.readouterr())
    assert "refused an unknown token from " in output
    assert not [value for value in keys.tokens.values.values() if value in output]


def test_each_wrong_credential_is_refused_with_its_cause(start_daemon, keys):
    address, good = start_daemon(*keys.flags).address, keys.of("ann")
    stranger = Authority(keys.directory, "other")
    cert, key = stranger.issue("client")
    for changes, expected in [
        ({"token_file": None}, "needs a token"),
        ({"token_file": keys.tokens.of["eve"]}, "does not know this token"),
        ({"tls_ca": None, "tls_cert": None, "tls_key": None}, "if it uses TLS, give its CA"),
        ({"tls_ca": stranger.cert}, "certificate of another CA"),
        ({"tls_cert": None, "tls_key": None}, "client certificate"),
        ({"tls_cert": cert, "tls_key": key}, "client certificate"),
        ({"tls_name": "elsewhere"}, "for another name"),
        ({"tls_key": key}, "key is not that of the certificate"),
        ({"tls_ca": None}, "TLS needs a CA"),
        ({"tls_ca": good["token_file"]}, "not a certificate in PEM"),
        ({"token_file": "/missing"}, "cannot read /missing"),
    ]:
        given = {name: value for name, value in (good | changes).items() if value}
        result = zeroctl(address, given, "status")
        assert result.returncode == 1 and expected in result.stderr, (changes, result.stderr)
    assert jobs_for(address, good) == {}
    assert "may not use TLS" in zeroctl(start_daemon().address, good, "status").stderr


def test_without_a_ca_clients_need_no_certificate_and_daemons_trust_their_own_file(
    attach, start_daemon, keys
):
    cert, key = keys.authority.issue("named", "DNS:zerod.test")
    cert.write_text(cert.read_text() + keys.authority.cert.read_text())
    flags = (
        "--token-file",
        keys.tokens.file,
        "--tls-cert",
        cert,
        "--tls-key",
        key,
        "--tls-name",
        "zerod.test",
    )
    second = start_daemon(*flags, "--join", start_daemon(*flags).address)
    own = {
        "token_file": keys.of("ann")["token_file"],
        "tls_ca": str(keys.authority.cert),
        "tls_name": "zerod.test",
    }
    engine = engine_on(attach, second.address, own, transport="grpc")
    assert run_steps(engine, [0])[0].outcome == "applied"


def test_a_job_is_its_creators_and_admins(attach, cluster, keys):
    cluster.stop("a")
    address = cluster.start("a", *keys.flags).address
    engine = engine_on(attach, address, keys.of("ann"), job="run")
    run_steps(engine, [0])
    engine.close()
    for _ in range(2):  # The owner outlasts a restart.
        assert jobs_for(address, keys.of("bob")) == {}
        assert [jobs_for(address, keys.of(name))["run"]["owner"] for name in ("ann", "ops")] == [
            "ann"
        ] * 2
        with pytest.raises(zerod.ConfigError, match="job 'run' belongs to another token"):
            engine_on(attach, address, keys.of("bob"), job="run")
        with pytest.raises(zerod.ConfigError, match="belongs to another token"):
            zerod.connect(address, "run", **keys.of("bob")).snapshot()
        for arguments in (["delete", "run"], ["checkpoint", "run", cluster.directory / "stolen"]):
            assert "another token" in zeroctl(address, keys.of("bob"), *arguments).stderr
        cluster.stop("a")
        cluster.start("a", *keys.flags)
    assert "only an admin's token" in zeroctl(address, keys.of("ann"), "drain", address).stderr
    assert engine_on(attach, address, keys.of("ops"), job="run").global_steps == 1
    assert zeroctl(address, keys.of("ann"), "delete", "--force", "run").returncode == 0


def test_only_an_admins_daemon_with_tokens_joins(start_daemon, keys):
    locked, unlocked = start_daemon("--token-file", keys.tokens.file), start_daemon()
    for daemon, flags, expected in [
        (locked, [], "needs a token"),
        (locked, ["--token-file", keys.tokens.of["ann"]], "only an admin's token may join"),
        (unlocked, ["--token-file", keys.tokens.file], "it has no --token-file"),
        (start_daemon(*keys.flags[2:]), keys.flags, "the coordinator none"),
    ]:
        result = run(BIN / "zerod", "--listen", "127.0.0.1:0", "--join", daemon.address, *flags)
        assert result.returncode == 1 and expected in result.stderr, result.stderr


def test_daemons_write_a_users_checkpoints_only_in_that_users_folder(
    attach, start_daemon, keys, tmp_path
):
    address = start_daemon(*keys.flags, "--checkpoint-root", tmp_path / "root").address

    def saving_in(path):
        periodic = {"dir": str(tmp_path / "root" / path), "every_steps": 1}
        return engine_on(attach, address, keys.of("ann"), checkpoint=periodic)

    for path in ("bob", "ann/../bob", "annex"):
        with pytest.raises(zerod.ConfigError, match="the folder 'ann' of a --checkpoint-root"):
            saving_in(path)
    run_steps(engine := saving_in("ann/run"), [0])
    engine.close()
    assert (tmp_path / "root/ann/run/latest").exists()


def await_log(capfd, text):
    """readouterr would lose a line that comes while it empties the file."""
    eventually(lambda: text.encode() in os.pread(2, 1 << 20, 0))
    capfd.readouterr()


def test_sighup_adds_and_revokes_tokens_and_a_bad_file_changes_nothing(start_daemon, keys, capfd):
    daemon = start_daemon(*keys.flags)

    def admits(name):
        return zeroctl(daemon.address, keys.of(name), "status").returncode == 0

    keys.tokens.list("root", "eve")
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: admits("eve"))
    assert not admits("ann")
    for names in (["ann"], ["ops", "ann"]):
        keys.tokens.list(*names)
        daemon.process.send_signal(signal.SIGHUP)
        await_log(capfd, "the tokens stay as they were")
        assert admits("eve") and not admits("ann")


@pytest.mark.parametrize("transport", ["shm", "grpc"])
def test_sighup_ends_the_connections_of_removed_and_demoted_tokens_and_no_others(
    attach, start_daemon, keys, capfd, transport
):
    keys.tokens.list("ops", "ann", "bob", "eve", admins=["ops", "eve"])
    daemon = start_daemon(*keys.flags)
    ann, bob = (
        engine_on(attach, daemon.address, keys.of(name), job=name, transport=transport)
        for name in ("ann", "bob")
    )
    run_steps(ann, [0]), run_steps(bob, [0])
    reader = zerod.connect(daemon.address, "bob", transport=transport, **keys.of("eve"))
    with reader.snapshot() as view:
        view.load_into(Language())
        keys.tokens.list("ops", "bob", "eve")
        daemon.process.send_signal(signal.SIGHUP)
        await_log(capfd, "reloaded the tokens")
        with pytest.raises(zerod.ZerodError):
            view.load_into(Language())
    with pytest.raises(zerod.ZerodError, match="does not know this token"):
        run_steps(ann, [1])
    assert run_steps(bob, [1])[0].outcome == "applied"
    jobs = jobs_for(daemon.address, keys.of("ops"))
    assert (jobs["ann"]["step"], jobs["ann"]["trainers"], jobs["bob"]["step"]) == (1, [], 2)


@pytest.mark.parametrize("flag", ["--token-file", "--tls-key"])
def test_a_secret_that_every_user_can_read_is_refused(start_daemon, keys, capfd, flag):
    with tempfile.TemporaryDirectory(dir="/tmp") as top:
        flags, secret = list(keys.flags), Path(top, "secret")
        secret.write_bytes(flags[flags.index(flag) + 1].read_bytes())
        flags[flags.index(flag) + 1] = secret
        secret.chmod(0o644)
        daemon = start_daemon(*flags)  # Its directory is closed to others.

        os.chmod(top, 0o711)
        refusal = f"{secret} holds a secret, but is open to every user"
        daemon.process.send_signal(signal.SIGHUP)
        await_log(capfd, f"stay as they were: {refusal}")
        client = BIN / "zeroctl", "--address", daemon.address, *flags, "status"
        for result in (run(BIN / "zerod", "--listen", "127.0.0.1:0", *flags), run(*client)):
            assert result.returncode == 1 and refusal in result.stderr, result.stderr
        secret.chmod(0o440)  # As systemd and the Kubernetes manifests leave it.
        assert run(*client).returncode == 0


def test_sighup_does_not_end_a_daemon_without_tokens(start_daemon, capfd):
    daemon = start_daemon()
    daemon.process.send_signal(signal.SIGHUP)
    await_log(capfd, "it has no --token-file")
    assert daemon.stop() == 0


@pytest.mark.parametrize(
    "text, expected",
    [
        ("", "is empty"),
        ("# nothing\n", "has no token"),
        ("hunter2\n", "line 1: a token is 16 to 512"),
        ("hunter2-hunter2-hunter2\nhunter2-hunter2-hunter2 bob\n", "line 2 repeats"),
        ("hunter2-hunter2-hunter2 ../bob\n", "a name is up to 64"),
        ("hunter2-hunter2-hunter2 bob root\n", "expected TOKEN, TOKEN NAME"),
        ("hunter2-hunter2-hunter2 admin\n", "or TOKEN NAME admin"),
        # Each of these is what deleting the first line leaves.
        ("hunter2-hunter2-hunter2 ann\n", "but the line does not say so"),
        ("hunter2-hunter2-hunter2 ann\nhunter2-hunter2-hunter3 ops admin\n", "does not say so"),
        ("hunter2-hunter2-hunter2\nhunter2-hunter2-hunter3\n", "does not say so"),
    ],
)
def test_a_bad_token_file_is_refused_without_being_quoted(tmp_path, text, expected):
    (tmp_path / "tokens").write_text(text)
    result = run(BIN / "zerod", "--listen", "127.0.0.1:0", "--token-file", tmp_path / "tokens")
    assert result.returncode == 1 and expected in result.stderr and "hunter2" not in result.stderr


def test_a_token_file_may_have_comments_a_bom_and_crlf(start_daemon, tmp_path):
    (tmp_path / "tokens").write_bytes(
        b"\xef\xbb\xbf# ours\r\n\r\n0123456789abcdef\troot # first\r\n"
    )
    (tmp_path / "own").write_text("0123456789abcdef")
    address = start_daemon("--token-file", tmp_path / "tokens").address
    assert jobs_for(address, {"token_file": tmp_path / "own"}) == {}


def test_beyond_loopback_it_needs_both_tokens_and_tls(hosts, keys):
    listen = f"{hosts.address(0)}:7460"
    for flags, expected in [
        (keys.flags[:2], "needs --tls-cert"),
        (keys.flags[2:], "needs --token-file;"),
    ]:
        result = run(*hosts.prefix(0), BIN / "zerod", "--listen", listen, *flags)
        assert result.returncode == 1 and expected in result.stderr
    assert Daemon(*keys.flags, listen=listen, prefix=hosts.prefix(0)).stop() == 0


def test_etcd_beyond_loopback_needs_tls(hosts, keys):
    member = f"{hosts.address(0)}:2379"
    command = *hosts.prefix(0), BIN / "zerod", "--listen=127.0.0.1:0", "--join-timeout=1s", "--etcd"
    for url in (member, f"http://127.0.0.1:2379,http://{member}"):
        result = run(*command, url)
        assert result.returncode == 1 and f"etcd at {member} is beyond loopback" in result.stderr
    for flags in ([member, "--insecure"], [member, "--etcd-ca", keys.authority.cert]):
        assert f"etcd at {member}: Connection refused" in run(*command, *flags).stderr


def test_an_impostor_at_the_shm_socket_gets_no_token_and_no_trust(
    attach, start_daemon, keys, tmp_path, caplog
):
    (sockets := tmp_path / "sockets").mkdir()
    address = start_daemon(*keys.flags, "--socket-dir", sockets).address
    (path,) = sockets.iterdir()
    assert path.stat().st_mode & 0o777 == 0o666
    path.unlink()
    heard = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as impostor:
        impostor.bind(str(path))
        impostor.listen()
        impostor.settimeout(60)

        def agree():
            for _ in range(3):  # One lane is refused, and two do without.
                with impostor.accept()[0] as lane:
                    heard.append(lane.recv(65536))
                    lane.send(bytes(4))  # A reply without an error.

        (thread := threading.Thread(target=agree)).start()
        with pytest.raises(zerod.ZerodError, match="does not know the token"):
            engine_on(attach, address, keys.of("ann"), transport="shm")
        engine = engine_on(attach, address, keys.of("ann"))
        thread.join()
    assert run_steps(engine, [0])[0].outcome == "applied"
    assert "no shm with daemon" in caplog.text
    assert keys.tokens.values["ann"].encode() not in heard[0]


def _children(trainer):
    return [child for child in psutil.Process(trainer.pid).children() if child.name() == "zerod"]


def test_a_private_daemon_serves_only_its_launch(launch):
    (trainer,) = launch(1)
    trainer.call(remote.start)
    launch_info = trainer.call(remote.launch_info)
    assert "needs a token" in zeroctl(launch_info.private_address, {}, "status").stderr
    assert jobs_for(launch_info.private_address, {"token_file": launch_info.token_file})
    with open(launch_info.token_file) as file:
        token = file.read()
    (daemon,) = _children(trainer)
    assert token not in str(
        [launch_info, daemon.cmdline(), daemon.environ(), trainer.call(remote.log)]
    )


def _move(state, names, address):
    move_to(state, names, address)
    os.environ |= {"LOCAL_WORLD_SIZE": "2", "GROUP_RANK": str(state.rank // 2)}


def _keep_the_engine(state):
    state.kept = state.engine


def _close_the_kept_engine(state):
    state.kept.close()


def test_private_daemons_span_hosts_with_generated_credentials(launch, hosts):
    trainers = launch(4)
    together(trainers, _move, hosts.names, hosts.address(0))
    together(trainers, remote.start)
    daemons = [_children(trainer) for trainer in trainers]
    assert list(map(len, daemons)) == [1, 0, 1, 0]
    for step in range(2):
        together(trainers, remote.step, step)
    oracle = Oracle(Language())
    for step in range(2):
        oracle.step([tokens(step, rank) for rank in range(4)])
    assert oracle.error(trainers[3].call(remote.masters)) < 1e-4
    assert sorted(trainers[3].call(remote.transports)) == ["grpc", "shm"]
    address = trainers[0].call(remote.launch_info).private_address
    result = run(*hosts.prefix(1), BIN / "zeroctl", "--address", address, "status")
    assert result.returncode == 1 and "if it uses TLS" in result.stderr
    command = trainers[0].call(remote.log).partition("to watch this launch: ")[2].splitlines()[0]
    command = re.sub(r"--address \S+:", "--address 127.0.0.1:", command)
    result = run(*hosts.prefix(0), "sh", "-c", command, env={"PATH": f"{BIN}:{os.environ['PATH']}"})
    assert "slowest: rank" in result.stdout, result.stderr
    together(trainers, _keep_the_engine)
    together(trainers, remote.start)
    assert [_children(trainer) for trainer in trainers] == daemons
    assert sorted(trainers[3].call(remote.transports)) == ["grpc", "shm"]
    together(trainers, remote.close)
    together(trainers, _close_the_kept_engine)
    eventually(lambda: has_ended(daemons[0][0].pid) and has_ended(daemons[2][0].pid))


def test_the_limit_on_jobs(attach, start_daemon):
    address = start_daemon("--max-jobs", "2").address
    engines = [engine_on(attach, address, {}) for _ in range(2)]
    with pytest.raises(zerod.ConfigError, match="has 2 jobs, which is its --max-jobs"):
        engine_on(attach, address, {})
    engines[0].close()
    assert run_steps(engine_on(attach, address, {}), [0])[0].outcome == "applied"


@pytest.mark.parametrize("is_unix", [False, True], ids=["tcp", "unix"])
def test_beyond_the_limit_on_connections_newcomers_are_closed_and_training_goes_on(
    attach, start_daemon, tmp_path, is_unix
):
    listen = f"unix:{tmp_path}/socket" if is_unix else "127.0.0.1:0"
    daemon = start_daemon(
        "--max-connections", "8", listen=listen, prefix=["prlimit", "--nofile=96"]
    )
    engine = engine_on(attach, daemon.address, {}, transport="grpc")
    host, _, port = daemon.address.partition(":")
    idle = [socket.socket(socket.AF_UNIX if is_unix else socket.AF_INET) for _ in range(120)]
    for each in idle:
        each.connect(port if is_unix else (host, int(port)))
        each.settimeout(60)
    try:
        assert idle[-1].recv(1) == b""
        assert daemon.zeroctl("status").returncode == 1
        assert run_steps(engine, [0])[0].outcome == "applied"
    finally:
        for each in idle:
            each.close()
    eventually(lambda: daemon.zeroctl("status").returncode == 0)


@pytest.mark.parametrize(
    "name", ["a\nb", "\x1b[2J", "a\x9b2J", "a\u202egpj.", "a\u2028b"], ids=ascii
)
def test_a_name_that_would_steer_a_terminal_is_refused_and_shown_escaped(clusters, name):
    result = run(BIN / "zeroctl", "--address", clusters[1], "delete", name)
    assert (
        "has control characters" in result.stderr and result.stderr.removesuffix("\n").isprintable()
    )
