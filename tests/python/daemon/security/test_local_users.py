"""A daemon without tokens, and the other users of its host."""

import json
import os
import pwd
import re
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import remote
import sandbox
import zerod
from deployed import Processes, directory, needs_root
from metrics import Scrape
from oracle import Language, make_config, run_steps
from pki import Tokens, loopback_tls
from processes import BIN, READY, TIMEOUT_S, eventually, read_line, run

pytestmark = needs_root

ANN, BOB = 60001, 60002
REFUSAL = f"it serves only its own user (uid {ANN}) and root; start a daemon of your own"
DISTRUST = f"what listens there belongs to another user (uid {ANN}), so it was sent nothing"
TRUST_ANN = f"--daemon-user={ANN}"


class Host:
    """Runs zerod's programs as any user. All of them can write to `shared`."""

    def __init__(self, shared, processes):
        self.shared, self._processes = directory(shared, mode=0o1777), processes
        self.mounts = {str(shared): (shared, True), "/tmp": (shared, True)}
        self.mounts |= {f"/opt/{name}": (BIN / name, False) for name in ("zerod", "zeroctl")}

    def start_anns_daemon(self, *flags, listen="127.0.0.1:0", uid=ANN):
        """Returns its address."""
        command = [*self._as(uid), "/opt/zerod", "--listen", listen, "--threads=1", *flags]
        line = read_line(self._processes.start(command, stdout=subprocess.PIPE, bufsize=0).stdout)
        assert line.startswith(READY), line
        return line.removeprefix(READY).strip()

    def zeroctl(self, uid, address, *arguments):
        return run(*self._as(uid), "/opt/zeroctl", "--address", address, *arguments)

    def status(self, uid, address, *flags):
        result = self.zeroctl(uid, address, *flags, "status", "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def _as(self, uid):
        return [*sandbox.prefix(uid=uid, mounts=self.mounts), f"HOME={self.shared}"]


@pytest.fixture
def host():
    # The paths under tmp_path are too long for a socket.
    with tempfile.TemporaryDirectory() as top, Processes() as processes:
        yield Host(Path(top), processes)


@contextmanager
def acting_as(uid):
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


def tcp_socket_of(uid):
    """A TCP socket belongs to the user who made it."""
    with acting_as(uid):
        made = socket.socket()
    made.settimeout(TIMEOUT_S)
    return made


@pytest.mark.parametrize(
    "listen", ["127.0.0.1:0", "[::1]:0", "unix:{shared}/socket", "unix-abstract:{shared}"]
)
def test_only_its_own_user_and_root_are_served(host, listen):
    address = host.start_anns_daemon(listen=listen.format(shared=host.shared))
    for arguments in (["status"], ["delete", "run"], ["drain", address]):
        result = host.zeroctl(BOB, address, TRUST_ANN, *arguments)
        assert result.returncode == 1 and REFUSAL in result.stderr, result.stderr
    assert len(host.status(ANN, address)["daemons"]) == 1
    assert len(host.status(0, address, TRUST_ANN)["daemons"]) == 1


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0", "unix:{shared}/socket"])
def test_a_client_trusts_another_users_daemon_only_if_told_to(host, listen):
    address = host.start_anns_daemon("--insecure", listen=listen.format(shared=host.shared))
    for uid, flags in ((BOB, []), (0, []), (BOB, ["--daemon-user=60003"])):
        result = host.zeroctl(uid, address, *flags, "status")
        assert result.returncode == 1 and DISTRUST in result.stderr, result.stderr
    assert host.status(BOB, address, "--daemon-user=*")["daemons"]
    assert "no such user" in host.zeroctl(BOB, address, "--daemon-user=no one", "status").stderr


def test_every_spelling_of_loopback_is_checked(host):
    _, port = host.start_anns_daemon().split(":")
    for name in ("localhost", "0.0.0.0", "[::ffff:127.0.0.1]"):
        assert DISTRUST in host.zeroctl(0, f"{name}:{port}", "status").stderr
        assert host.status(ANN, f"{name}:{port}")["daemons"]


def test_every_user_trusts_roots_daemon(host, start_daemon):
    assert host.status(BOB, start_daemon("--insecure").address)["daemons"]


def test_the_daemons_user_may_be_given_by_name(host):
    address = host.start_anns_daemon(uid=pwd.getpwnam("nobody").pw_uid)
    for name, status in (("nobody", 0), ("root", 1)):
        command = BIN / "zeroctl", "--address", address, "--daemon-user", name, "status"
        assert run(*command).returncode == status


def test_trainers_readers_and_daemons_stay_away_from_another_users_daemon(host, attach):
    address = host.start_anns_daemon()
    with pytest.raises(zerod.ConfigError, match=re.escape(DISTRUST)):
        attach(Language(), make_config(zerod={"address": address}))
    with pytest.raises(zerod.ConfigError, match=re.escape(DISTRUST)):
        zerod.connect(address, "run").snapshot()
    assert DISTRUST in run(BIN / "zerod", "--listen=127.0.0.1:0", "--join", address).stderr
    assert not host.status(ANN, address)["jobs"]

    trusting = {"address": address, "daemon_user": str(ANN), "transport": "shm"}
    assert run_steps(attach(Language(), make_config(zerod=trusting)), [0])[0].outcome == "applied"


def test_a_trainer_stays_away_from_another_users_shm_socket(host, attach, start_daemon):
    address = start_daemon("--socket-dir", host.shared).address
    (shm,) = host.shared.glob("*.shm")
    shm.unlink()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as anns:
        anns.bind(str(shm))
        with acting_as(ANN):
            anns.listen()
        with pytest.raises(zerod.ZerodError, match=re.escape(DISTRUST)):
            attach(Language(), make_config(zerod={"address": address, "transport": "shm"}))
        with anns.accept()[0] as lane:
            assert lane.recv(1) == b""


def test_tls_does_not_let_another_user_in(host):
    flags, ca = loopback_tls(host.shared)
    os.chown(flags[-1], ANN, ANN)
    address = host.start_anns_daemon(*flags)
    assert REFUSAL in host.zeroctl(BOB, address, "--tls-ca", ca, "status").stderr
    assert host.status(ANN, address, "--tls-ca", ca)["daemons"]


def _first_packet(_, path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as lane:
        lane.settimeout(TIMEOUT_S)
        lane.connect(path)
        return lane.recv(65536), lane.recv(1)


def _read(_, address):
    zerod.connect(address, "run").snapshot()


def test_another_user_can_neither_train_nor_read_a_job_nor_open_a_lane(host, launch):
    address = host.start_anns_daemon("--socket-dir", host.shared)
    ann, bob = launch(2, alone=True)
    for trainer, uid, name in ((ann, ANN, "ann"), (bob, BOB, "bob")):
        environ = {"USER": name, "ZEROD_DAEMON_USER": str(ANN)}
        trainer.call(sandbox.confine, environ, host.mounts, uid=uid)
    ann.call(remote.start, address=address, job="run")
    assert ann.call(remote.transports) == ["shm"]

    for error in (
        bob.submit(remote.start, address=address, job="run").outcome(),
        bob.submit(_read, address).outcome(),
    ):
        assert isinstance(error, zerod.ConfigError) and REFUSAL in str(error), error
    (shm,) = host.shared.glob("*.shm")
    reply, end = bob.call(_first_packet, str(shm))
    assert REFUSAL.encode() in reply and end == b""
    assert ann.call(remote.step, 0).outcome == "applied"


def test_other_users_are_counted_and_cannot_use_up_the_connections(host):
    address = host.start_anns_daemon("--max-connections=8", "--metrics-listen=127.0.0.1:0")
    metrics = host.status(ANN, address)["daemons"][0]["metrics_address"]
    name, _, port = address.partition(":")
    with ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(tcp_socket_of(BOB)).connect((name, int(port)))
        eventually(lambda: Scrape(metrics).total("zerod_refused_total", reason="user") == 40)
        assert host.status(ANN, address)["daemons"]


def test_a_token_or_the_insecure_flag_lets_another_user_in(host):
    tokens = Tokens(host.shared)
    os.chown(tokens.file, ANN, ANN)
    os.chown(tokens.of["bob"], BOB, BOB)
    address = host.start_anns_daemon("--token-file", tokens.file)
    assert host.status(BOB, address, "--token-file", tokens.of["bob"])["daemons"]
    assert host.status(BOB, host.start_anns_daemon("--insecure"), TRUST_ANN)["daemons"]
