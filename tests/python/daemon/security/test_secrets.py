"""No token or key is readable on a connection without TLS, or in a launch's store."""

import os
import queue
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import grpc
import psutil
import pytest

import remote
import zerod
from available import Relay
from oracle import Language, make_config, run_steps
from pki import Tokens
from processes import BIN, TIMEOUT_S, eventually, free_ports, run, together
from zerod._cli.launcher.node_plan import Place
from zerod._cli.launcher.nodes import Nodes
from zerod._launch.envelope import Recipient, encrypt_for
from zerod._launch.ranks import accepts


def recording(port):
    return closing(Relay(port, records=True))


@contextmanager
def impostor(replies):
    """Yields the address of a server that answers every call so, and what it has been sent."""
    heard = []

    def answer(requests, context):
        heard.append(repr(context.invocation_metadata()).encode())
        yield from replies
        with suppress(grpc.RpcError):
            heard.extend(requests)

    class Everything(grpc.GenericRpcHandler):
        def service(self, _):
            return grpc.stream_stream_rpc_method_handler(answer)

    with ThreadPoolExecutor(2) as pool:
        server = grpc.server(pool, handlers=[Everything()])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"127.0.0.1:{port}", heard
        finally:
            server.stop(None).wait(TIMEOUT_S)


@pytest.fixture
def tokens(tmp_path):
    return Tokens(tmp_path)


def status(address, token_file, **options):
    command = BIN / "zeroctl", "--address", address, "--token-file", token_file, "status"
    return run(*command, **options)


def port_of(server):
    return int(server.address.rpartition(":")[2])


@pytest.mark.parametrize("listen", ["localhost:0", "[::1]:0", "unix:{tmp_path}/socket"])
def test_a_token_works_without_tls(start_daemon, tokens, tmp_path, listen):
    daemon = start_daemon("--token-file", tokens.file, listen=listen.format(tmp_path=tmp_path))
    address = daemon.address.replace(str(tmp_path), ".")
    assert status(address, tokens.of["ann"], cwd=tmp_path).returncode == 0
    assert "does not know this token" in status(address, tokens.of["eve"], cwd=tmp_path).stderr


def test_no_token_crosses_a_connection_of_a_trainer_or_a_daemon(attach, start_daemon, tokens):
    (port,) = free_ports(1)
    with recording(port) as relay:
        flags, address = ("--token-file", tokens.file, "--insecure"), relay.address
        start_daemon(*flags, "--advertise", address, listen=f"127.0.0.1:{port}")
        start_daemon(*flags, "--join", address)
        settings = {"address": address, "token_file": str(tokens.of["ann"]), "transport": "grpc"}
        engine = attach(Language(), make_config(zerod=settings))
        assert run_steps(engine, [0])[0].outcome == "applied"
        engine.close()
    traffic = relay.traffic()
    assert b"zerod-nonce" in traffic and b"authorization" not in traffic
    assert not [value for value in tokens.values.values() if value.encode() in traffic]


@pytest.mark.parametrize(
    "replies",
    [[b"\x0a\x01c", b""], [b"\x0a\x01c", b"\x1a\x20" + bytes(32)], [b"\xff"]],
    ids=["no-proof", "wrong-proof", "garbage"],
)
def test_an_impostor_gets_neither_the_token_nor_a_request(tokens, replies):
    with impostor(replies) as (address, heard):
        result = status(address, tokens.of["ann"])
    assert result.returncode == 1 and "does not know the token" in result.stderr
    assert 1 <= len(heard) <= 2  # The metadata, and the client's proof.
    assert tokens.values["ann"].encode() not in b"".join(heard)


def test_a_proof_is_of_no_use_to_what_listens_at_another_address(start_daemon, tokens):
    daemon = start_daemon("--token-file", tokens.file)
    with recording(port_of(daemon)) as relay:
        result = status(relay.address, tokens.of["ann"])
    assert result.returncode == 1 and f"connect to {daemon.address}, or use TLS" in result.stderr


def test_a_bearer_token_is_refused_without_tls(start_daemon, tokens):
    address = start_daemon("--token-file", tokens.file).address
    bearer = [("authorization", f"Bearer {tokens.values['ann']}")]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        get_status = channel.unary_unary("/zerod.v1.Admin/GetStatus")
        with pytest.raises(grpc.RpcError, match="only over TLS"):
            get_status(b"", TIMEOUT_S, bearer)


def test_a_caller_that_never_answers_its_challenge_does_not_keep_the_daemon_from_stopping(
    start_daemon, tokens
):
    daemon, requests = start_daemon("--token-file", tokens.file), queue.SimpleQueue()
    with grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:
        locate = channel.stream_stream("/zerod.v1.Admin/Locate")
        replies = locate(iter(requests.get, None), TIMEOUT_S, [("zerod-nonce", "nonce")])
        try:
            assert next(replies)
            daemon.process.terminate()
            assert daemon.process.wait(TIMEOUT_S) == 0
        finally:
            requests.put(None)


def test_an_envelope_opens_only_for_its_recipient_and_only_unchanged():
    recipient, secret = Recipient(), "two\nlines é"
    envelope = encrypt_for(recipient.certificate, secret)
    assert recipient.decrypt(envelope) == secret
    described = run("openssl", "cms", "-cmsout", "-print", "-inform", "PEM", input=envelope).stdout
    assert "aes-256-gcm" in described and "dhSinglePass-stdDH-sha256kdf" in described

    at = envelope.index("\n-----END") - 8  # In the tag that authenticates the content.
    at -= envelope[at] == "\n"
    changed = envelope[:at] + "AB"[envelope[at] == "A"] + envelope[at + 1 :]
    for opener, text in [(Recipient(), envelope), (recipient, changed), (recipient, secret)]:
        with pytest.raises(zerod.Unavailable, match="for another key, or has been changed"):
            opener.decrypt(text)
    with pytest.raises(zerod.Unavailable, match=r"no certificate.*something else writes"):
        encrypt_for("not a certificate", secret)


def _broadcast_secret(_, rank, port):
    place = Place(rank=rank, count=3, host="127.0.0.1", master_host="127.0.0.1", master_port=port)
    nodes = Nodes(place)
    text = nodes.broadcast_secret(f"the secret of node {rank}")
    nodes.leave()
    return text


def test_launchers_encrypt_their_secrets(launch):
    (port,) = free_ports(1)
    first, *others = launchers = launch(3, alone=True)
    first.submit(_broadcast_secret, 0, port)
    eventually(lambda: accepts("127.0.0.1", port))
    with recording(port) as relay:
        for rank, launcher in enumerate(others, start=1):
            launcher.submit(_broadcast_secret, rank, port_of(relay))
        assert {launcher.result() for launcher in launchers} == {"the secret of node 0"}
    traffic = relay.traffic()
    assert traffic.count(b"BEGIN CMS") == 2 and b"the secret" not in traffic


def _store_port(_):
    return int(os.environ["MASTER_PORT"])


def _be_a_host(state, port):
    os.environ.update(MASTER_PORT=str(port), LOCAL_WORLD_SIZE="1", GROUP_RANK=str(state.rank))


def _secrets_of_the_daemon(_):
    (daemon,) = (child for child in psutil.Process().children() if child.name() == "zerod")
    paths = dict(flag.split("=", 1) for flag in daemon.cmdline() if "/proc/self/" in flag)
    return [
        Path(paths[flag].replace("self", str(daemon.pid))).read_text()
        for flag in ("--token-file", "--tls-key")
    ]


def test_the_ranks_of_several_hosts_encrypt_their_secrets(launch):
    trainers = launch(2)
    with recording(trainers[0].call(_store_port)) as relay:
        together(trainers, _be_a_host, port_of(relay))
        together(trainers, remote.start)
        assert together(trainers, remote.step, 0)[1].outcome == "applied"
        (token, key), same = together(trainers, _secrets_of_the_daemon)
        together(trainers, remote.close)
    traffic = relay.traffic()
    assert [token, key] == same and b"BEGIN CMS" in traffic
    assert token.encode() not in traffic and key.splitlines()[1].encode() not in traffic
