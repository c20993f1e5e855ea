"""Where a daemon saves its jobs as it stops, how long it tries, and how long the files last."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import zerod
from deployed import needs_root
from disk_faults import ERROR, HOLD, READS, REMOVALS, SLOW, WRITES
from oracle import Dot, Language, Oracle, assert_same, make_config, tokens, train
from processes import BIN, TIMEOUT_S, eventually, free_ports, run

from test_restarts import assert_steps


def job(daemon, name="j"):
    return make_config(zerod={"address": daemon.address, **({"job": name} if name else {})})


def fixed_address():
    return f"127.0.0.1:{free_ports(1)[0]}"


def keep(attach, daemon, name="j"):
    """Leaves a job at step 2, and returns its oracle."""
    engine, oracle = attach(Language(), job(daemon, name)), Oracle(Language())
    assert_steps(engine, oracle, range(2))
    engine.close()
    return oracle


def assert_goes_on(attach, daemon, oracle, name="j"):
    engine = attach(Language(seed=1), job(daemon, name))
    assert engine.resumed and engine.global_steps == 2
    assert_steps(engine, oracle, range(2, 4))
    engine.close()


def await_phase(daemon, phase):
    eventually(lambda: daemon.job().get("phase") == phase)


def test_with_default_flags_a_named_job_outlasts_a_stop(attach, start_daemon, state_home):
    first, second = fixed_address(), fixed_address()
    daemons = [start_daemon(listen=first), start_daemon("--join", first, listen=second)]
    oracle = keep(attach, daemons[0])
    assert [daemon.stop() for daemon in daemons] == [0, 0]
    host = state_home / "zerod" / socket.gethostname()
    assert {file.parent for file in state_home.rglob("*.shard")} == {host / first, host / second}
    assert host.stat().st_mode & 0o077 == 0

    refusal = run(BIN / "zerod", "--listen", second)
    assert refusal.returncode == 1 and "another cluster" in refusal.stderr
    assert f"Its saved jobs are in {host / second}; to start without them" in refusal.stderr
    assert f"{host / first} holds jobs that a daemon with another --listen" in refusal.stderr

    coordinator = start_daemon(listen=first)
    start_daemon("--join", first, listen=second)
    assert_goes_on(attach, coordinator, oracle)


def test_some_daemons_leave_nothing_behind(attach, start_daemon, state_home):
    for daemon in (start_daemon(), start_daemon("--no-state-dir", listen=fixed_address())):
        keep(attach, daemon)
        assert daemon.stop() == 0
    assert start_daemon("--private", listen=fixed_address()).stop() == 0
    assert not state_home.exists()


@pytest.mark.parametrize(
    "variables, below",
    [({"HOME": "{}"}, ".local/state"), ({"HOME": "{}/home", "STATE_DIRECTORY": "{}:/other"}, "")],
)
def test_the_default_directory_follows_the_environment(start_daemon, tmp_path, variables, below):
    (tmp_path / "home").mkdir()
    environ = {name: value.format(tmp_path) for name, value in variables.items()}
    address = start_daemon(listen=fixed_address(), env=environ).address
    assert (tmp_path / below / "zerod" / socket.gethostname() / address / "daemon").exists()


def test_without_a_place_for_it_only_named_jobs_are_refused(attach, start_daemon, state_home):
    state_home.parent.mkdir(exist_ok=True)
    state_home.write_text("not a directory")
    daemon = start_daemon(listen=fixed_address())
    with pytest.raises(zerod.ZerodError, match=r"nowhere to save a named job.*--state-dir"):
        attach(Language(), job(daemon))
    assert_steps(attach(Language(), job(daemon, None)), Oracle(Language()), range(1))


def test_default_directories_go_once_they_are_empty_and_long_unused(
    attach, start_daemon, state_home
):
    empty, recent, full, running = (start_daemon(listen=fixed_address()) for _ in range(4))
    keep(attach, full)
    assert [daemon.stop() for daemon in (empty, recent, full)] == [0] * 3
    host = state_home / "zerod" / socket.gethostname()
    for daemon in (empty, full, running):
        os.utime(host / daemon.address, (0, 0))
    left = recent, full, running, start_daemon(listen=fixed_address())
    assert {path.name for path in host.iterdir()} == {daemon.address for daemon in left}


@pytest.mark.parametrize("stopped, killed", [("a", "a"), ("b", "b"), ("ab", "ab"), ("ab", "ba")])
def test_a_crash_right_after_a_restart_loses_nothing(attach, cluster, stopped, killed):
    cluster.start("b")
    oracle = keep(attach, cluster.coordinator)
    for end, names in [(cluster.stop, stopped), (cluster.kill, killed)] * 2:
        for name in names:
            end(name)
        for name in sorted(names):
            cluster.start(name)
        await_phase(cluster.coordinator, "idle")
        reader = attach(Language(seed=1), job(cluster.coordinator))
        assert oracle.error(reader.full_state_dict()) < 1e-4
        reader.close()
    assert_goes_on(attach, cluster.coordinator, oracle)
    assert not list(cluster.directory.glob("*/*.shard"))


def test_with_etcd_a_crash_right_after_a_restart_loses_nothing(attach, electing):
    oracle = keep(attach, electing)
    for name in "abc":
        electing.stop(name)
    for killed in ("b", "abc", ""):
        electing.start(*(name for name in "abc" if name not in electing.daemons))
        electing.await_job(lambda status: status["phase"] == "idle")
        for name in killed:
            electing.kill(name)
        if killed == "b":
            electing.await_job(lambda status: status["phase"] == "suspended")
    assert_goes_on(attach, electing, oracle)


def test_a_trainer_in_its_first_step_after_a_restart_outlasts_a_crash(attach, cluster):
    cluster.start("b")
    oracle = keep(attach, cluster.coordinator)
    cluster.stop("b")
    cluster.start("b")
    engine = attach(Language(), job(cluster.coordinator))
    engine.backward(engine(tokens(9)))
    cluster.kill("b")
    cluster.start("b")
    assert engine.step().outcome == "void"
    assert_steps(engine, oracle, range(2, 4))


def test_a_crash_that_leaves_the_file_takes_back_no_step(attach, start_daemon, disk):
    listen = fixed_address()

    def start():
        return start_daemon("--state-dir", disk.path, listen=listen, env=disk.environ())

    def crash_in_the_removal():
        eventually(disk.struck)
        daemon.status()  # Whatever has been decided is sent by now.
        daemon.process.kill()
        daemon.stop()
        disk.mend()
        start()

    daemon = start()
    oracle = keep(attach, daemon)
    assert daemon.stop() == 0
    daemon = start()
    engine = attach(Language(), job(daemon))
    disk.arm(HOLD, REMOVALS)
    with ThreadPoolExecutor() as pool:
        crash = pool.submit(crash_in_the_removal)
        assert train(engine, [tokens(9)]).outcome == "void"
        crash.result()
    assert_steps(engine, oracle, range(2, 4))


def test_a_file_that_the_job_has_moved_past_is_refused(attach, cluster):
    cluster.start("b")
    oracle = keep(attach, cluster.coordinator)
    cluster.stop("b")
    (file,) = (cluster.directory / "b").glob("*.shard")
    stale = file.read_bytes()
    cluster.start("b")
    assert_goes_on(attach, cluster.coordinator, oracle)
    cluster.stop("b")
    file.write_bytes(stale)
    cluster.start("b")
    eventually(lambda: not cluster.coordinator.status()["jobs"] and not file.exists())


def test_a_save_that_gets_further_is_not_given_up(attach, start_daemon, disk, tmp_path):
    """It takes at least twice the timeout, and is signalled again meanwhile."""
    flags, listen = ("--state-dir", disk.path, "--shutdown-timeout", "3s"), fixed_address()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(TIMEOUT_S)
        environ = disk.environ() | {"NOTIFY_SOCKET": systemd.getsockname()}
        daemon = start_daemon(*flags, listen=listen, env=environ)
        engine = attach(nn.Linear(2560, 2560), job(daemon))
        engine.close()
        disk.arm(SLOW, WRITES)
        daemon.process.terminate()
        while b"STOPPING" not in systemd.recv(4096):
            pass
        for number in (signal.SIGTERM, signal.SIGINT):
            assert systemd.recv(4096) == b"EXTEND_TIMEOUT_USEC=13000000"
            daemon.process.send_signal(number)
        assert daemon.process.wait(TIMEOUT_S) == 0
    again = attach(nn.Linear(2560, 2560), job(start_daemon(*flags, listen=listen)))
    assert again.weight.equal(engine.weight)


@pytest.mark.parametrize(
    "file, message", [("shard", "got no further for 2s"), ("record", "did not suspend 1 of its")]
)
def test_a_save_that_hangs_is_given_up(attach, cluster, start_daemon, disk, capfd, file, message):
    flags = ["--state-dir", disk.path, "--shutdown-timeout", "2s"]
    flags += ["--join", cluster.coordinator.address] * (file == "shard")
    daemon = start_daemon(*flags, env=disk.environ())
    keep(attach, daemon)
    disk.arm(HOLD, WRITES)
    assert daemon.stop() == 1
    assert message in capfd.readouterr().err


@pytest.mark.parametrize("fault", ["header", "values", "truncated", "unreadable", "read once"])
def test_one_bad_file_does_not_stop_the_other_jobs(attach, start_daemon, disk, fault):
    listen = fixed_address()

    def start():
        return start_daemon("--state-dir", disk.path, listen=listen, env=disk.environ())

    daemon = start()
    oracles = {name: keep(attach, daemon, name) for name in ("good-job", "bad-job")}
    assert daemon.stop() == 0
    (file,) = (each for each in disk.path.glob("*.shard") if b"bad-job" in each.read_bytes())
    whole = file.read_bytes()
    if fault == "unreadable":
        file.unlink()
        file.mkdir()
    elif fault == "read once":
        disk.arm(ERROR, READS, after=5)
    else:
        file.write_bytes(
            {
                "header": whole.replace(b"exp_avg", b"exp_agv"),
                "values": whole[:-100] + bytes([whole[-100] ^ 1]) + whole[-99:],
                "truncated": whole[:-100],
            }[fault]
        )
    daemon = start()
    assert_goes_on(attach, daemon, oracles["good-job"], "good-job")
    phases = {each["name"]: each["phase"] for each in daemon.status()["jobs"]}
    if fault == "unreadable":
        assert phases["bad-job"] == "suspended" and daemon.stop() == 0
        file.rmdir()
        file.write_bytes(whole)
        daemon = start()
    elif fault == "read once":
        assert disk.struck()
    else:
        assert "bad-job" not in phases and not file.exists()
        assert (disk.path / "damaged-shard").exists()
        return
    assert_goes_on(attach, daemon, oracles["bad-job"], "bad-job")


@pytest.fixture
def start_cramped(start_daemon, tmp_path):
    """Its state directory has 8 MiB, on a mount that ends with it."""
    script = 'mount -t tmpfs -o size=8m none "$0" && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", script, tmp_path]
    return lambda *flags: start_daemon("--state-dir", tmp_path, *flags, prefix=prefix)


def taking(mebibytes, **more):
    """With its master and Adam's two slots."""
    return Dot(w=torch.zeros((mebibytes << 20) // 12), **more)


@needs_root
def test_a_named_job_that_could_not_be_saved_is_refused(attach, start_cramped, tmp_path):
    daemon = start_cramped()
    with pytest.raises(zerod.ZerodError, match=rf"takes 9\.1 MiB, .* {tmp_path} has room for 8"):
        attach(taking(9), job(daemon))
    attach(taking(9), job(daemon, None)).close()
    attach(taking(5), job(daemon, "first")).close()
    with pytest.raises(zerod.ZerodError, match=r"its other named jobs 5\.1 MiB.*delete a job"):
        attach(taking(4), job(daemon, "second"))
    assert daemon.zeroctl("delete", "first").returncode == 0
    eventually(lambda: daemon.status()["daemons"][0]["memory_used_bytes"] == 0)
    attach(taking(4), job(daemon, "third")).close()
    assert daemon.stop() == 0


@needs_root
def test_a_named_job_cannot_grow_beyond_the_state_directory(attach, start_cramped):
    model = taking(3, frozen=torch.zeros(1 << 19))
    model.frozen.requires_grad_(False)
    engine = attach(model, job(start_cramped()))
    model.frozen.requires_grad_(True)
    with pytest.raises(zerod.ZerodError, match="saving the job when the daemon stops takes 9"):
        train(engine, [{name: torch.ones_like(p) for name, p in model.named_parameters()}])


@needs_root
def test_a_named_job_does_not_move_to_where_it_could_not_be_saved(attach, cluster, start_cramped):
    engine = attach(taking(24), job(cluster.coordinator))
    before = engine.full_state_dict()
    engine.close()
    start_cramped("--join", cluster.coordinator.address)
    refusal = cluster.coordinator.zeroctl("drain", cluster.coordinator.address)
    assert refusal.returncode == 1 and "saving the job when the daemon stops" in refusal.stderr
    assert_same(attach(taking(24), job(cluster.coordinator)).full_state_dict(), before)
