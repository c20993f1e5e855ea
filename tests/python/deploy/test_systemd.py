"""The Debian package and its unit. No systemd runs: systemd_unit.py plays its part."""

import json
import os
import re
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

import remote
import sandbox
import zerod
from deployed import CHECKOUT, DEPLOY, Processes, directory, documented, needs_root, output
from heavy import NVME
from oracle import assert_same, make_config
from processes import BIN, TIMEOUT_S, eventually, run
from systemd_unit import DROP_INS, UNIT, Unit, allowed_calls, dpkg, install

ANN, BOB = 60001, 60002
CHECKPOINTS = "/var/lib/zerod-checkpoints"
EXAMPLES = DEPLOY / "systemd" / "examples"


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """From $BUILD_DIR, or else from the build that pip installed last."""
    installs = CHECKOUT.glob("build/*/install_manifest_python.txt")
    build = Path(os.environ.get("BUILD_DIR") or max(installs, key=os.path.getmtime).parent)
    out = tmp_path_factory.mktemp("package")
    output("cpack", "--config", build / "CPackConfig.cmake", "-B", out)
    (made,) = out.glob("zerod_*.deb")
    return made


@pytest.fixture
def make_unit(package, hosts):
    # The paths under tmp_path are too long for a socket.
    with tempfile.TemporaryDirectory() as top, Processes() as processes:
        yield lambda host: Unit(package, Path(top, str(host)), hosts.names[host], processes)


def shell(unit, commands):
    """Runs commands of the manual on the unit's host."""
    with unit.path("/etc/passwd").open("a") as users, unit.path("/etc/group").open("a") as groups:
        for name, uid in {"ann": ANN, "bob": BOB}.items():
            users.write(f"{name}:x:{uid}:{uid}::/home/{name}:/bin/sh\n")
            groups.write(f"{name}:x:{uid}:\n")
            directory(unit.path(f"/home/{name}"), uid, 0o700)
    paths = "/etc/passwd", "/etc/group", "/etc/zerod", "/home", CHECKPOINTS
    mounts = {path: (unit.path(path), True) for path in paths} | {"/etc/ssl": ("/etc/ssl", False)}
    commands = re.sub(r"^systemctl .*", "", commands, flags=re.M)
    output(*sandbox.prefix(uid=0, mounts=mounts), "bash", "-ec", commands)


def zeroctl(unit, *arguments, token="/etc/zerod/tokens"):
    command = "ip", "netns", "exec", unit.network, BIN / "zeroctl", "--token-file", unit.path(token)
    return run(*command, *arguments)


def start_trainer(launch, unit, uid, name, paths=(), **environ):
    (trainer,) = launch(1, alone=True)
    home = f"/home/{name}"
    mounts = {path: (unit.path(path), True) for path in (home, CHECKPOINTS, "/run/zerod", *paths)}
    mounts["/tmp"] = directory(unit.path("/tmp"), mode=0o1777), True
    environ |= {"ZEROD_TOKEN_FILE": f"{home}/.zerod-token", "HOME": home, "USER": name}
    trainer.call(sandbox.confine, environ, mounts, uid=uid, network=unit.network)
    return trainer


def save(state, path):
    state.engine.save_checkpoint(path)


def load(state, path):
    return state.engine.load_checkpoint(path)[0]


def call(_, function, *arguments):
    return function(*arguments)


def test_the_package_has_the_programs_the_unit_and_their_dependencies(package, tmp_path):
    rows = [line.split() for line in output("dpkg-deb", "--contents", package).splitlines()]
    assert {row[1] for row in rows} == {"root/root"}
    assert {row[0] for row in rows if row[0][0] == "d"} == {"drwxr-xr-x"}
    assert {row[-1]: row[0] for row in rows if row[0][0] != "d"} == {
        "./usr/bin/zerod": "-rwxr-xr-x",
        "./usr/bin/zeroctl": "-rwxr-xr-x",
        "./etc/zerod/zerod.env": "-rw-r--r--",
        f"./{UNIT}": "-rw-r--r--",
        "./usr/lib/sysusers.d/zerod.conf": "-rw-r--r--",
        "./usr/lib/tmpfiles.d/zerod.conf": "-rw-r--r--",
        "./usr/share/doc/zerod/examples/gpu.conf": "-rw-r--r--",
        "./usr/share/doc/zerod/examples/storage.conf": "-rw-r--r--",
        "./usr/share/doc/zerod/systemd.md": "-rw-r--r--",
    }
    assert output("dpkg-deb", "--field", package, "Version").strip() == zerod.__version__
    depends = output("dpkg-deb", "--field", package, "Depends").strip()
    assert "libgrpc++" in depends and "liburing" in depends and "cuda" not in depends
    output("dpkg-checkbuilddeps", "-d", depends, os.devnull, cwd=tmp_path)


@pytest.mark.parametrize("drop_ins", [[], ["gpu.conf", "storage.conf"]], ids=["plain", "drop-ins"])
def test_systemd_accepts_the_unit_and_finds_it_little_exposed(package, tmp_path, drop_ins):
    output("dpkg-deb", "--extract", package, tmp_path)
    units = (tmp_path / UNIT).parent
    for target in Path("/lib/systemd/system").glob("*.target"):
        shutil.copy(target, units)
    (tmp_path / "bin").mkdir()
    shutil.copy("/bin/kill", tmp_path / "bin")
    (tmp_path / DROP_INS).mkdir(parents=True)
    for name in drop_ins:
        shutil.copy(EXAMPLES / name, tmp_path / DROP_INS)
    analyze = "systemd-analyze", f"--root={tmp_path}"
    verified = run(*analyze, "verify", "--man=no", "zerod.service")
    assert (verified.returncode, verified.stderr) == (0, "")
    report = output(*analyze, "security", "--offline=true", "--threshold=20", "zerod.service")
    assert ("has no access to hardware devices" in report) == (not drop_ins)


@needs_root
def test_an_upgrade_keeps_settings_and_tokens_and_a_purge_keeps_the_users_work(package, tmp_path):
    unit = Unit(package, tmp_path, None, None)
    tokens, settings = unit.path("/etc/zerod/tokens"), unit.path("/etc/zerod/zerod.env")
    found = tokens.stat()
    assert (found.st_uid, found.st_gid, stat.S_IMODE(found.st_mode)) == (0, unit.uid, 0o640)
    assert re.fullmatch("[0-9a-f]{64} root\n", token := tokens.read_text())
    unit.configure(ZEROD_FLAGS="--threads 3")
    install(package, tmp_path)
    dpkg(tmp_path, "--remove", "zerod")
    assert tokens.read_text() == token and "--threads 3" in settings.read_text()
    dpkg(tmp_path, "--purge", "zerod")
    assert not unit.path("/etc/zerod").exists() and unit.path(CHECKPOINTS).exists()


@needs_root
def test_other_users_train_over_shm_and_keep_their_checkpoints_to_themselves(make_unit, launch):
    unit = make_unit(0)
    unit.start()
    unit.await_notification("READY")
    steps = documented("systemd.md", "setfacl")
    shell(unit, steps + steps.replace("ann", "bob"))
    unit.reload()
    eventually(lambda: zeroctl(unit, "status", token="/home/bob/.zerod-token").returncode == 0)

    ann = start_trainer(launch, unit, ANN, "ann")
    ann.call(remote.start, address="127.0.0.1:7460", job="run")
    assert ann.call(remote.transports) == ["shm"]
    ann.call(remote.step, 0)
    weights, shared = ann.call(remote.masters), f"{CHECKPOINTS}/ann/run"
    ann.call(call, os.mkdir, shared)  # As scripts do before they save.
    for place, writer in {"/home/ann/run": ANN, shared: unit.uid}.items():
        ann.call(save, place)
        ann.call(remote.step, 1)
        path = ann.call(load, place)
        assert_same(ann.call(remote.masters), weights)
        assert {file.stat().st_uid for file in unit.path(str(path)).iterdir()} == {writer}
        ann.call(call, os.mknod, f"{path}/notes")

    bob = start_trainer(launch, unit, BOB, "bob", ["/etc/zerod", "/var/lib/zerod"])
    for private in (f"{shared}/latest", "/etc/zerod/tokens", "/var/lib/zerod/daemon"):
        assert isinstance(
            bob.submit(call, Path.read_bytes, Path(private)).outcome(), PermissionError
        )
    assert zeroctl(unit, "delete", "--force", "run", token="/home/bob/.zerod-token").returncode == 1


@needs_root
def test_a_cluster_tells_systemd_the_truth_saves_as_it_stops_and_fits_the_filters(
    make_unit, hosts, launch, tmp_path
):
    first, second = units = make_unit(0), make_unit(1)
    shell(first, documented("systemd.md", "openssl req") + documented("systemd.md", "setfacl"))
    for name in ("tokens", "tls.crt", "tls.key"):
        shutil.copy(first.path(f"/etc/zerod/{name}"), second.path("/etc/zerod"))
    output("systemd-tmpfiles", f"--root={second.root}", "--create", "zerod.conf")
    second.path(CHECKPOINTS).rmdir()
    second.path(CHECKPOINTS).symlink_to(first.path(CHECKPOINTS))  # Shared storage.
    coordinator = f"{hosts.address(0)}:7460"
    for host, unit in enumerate(units):
        lines = documented("systemd.md", "ZEROD_FLAGS=").replace("node1", hosts.address(0))
        lines = lines.replace("--join ", "--join-timeout 60s --join ")  # It starts under strace.
        with unit.path("/etc/zerod/zerod.env").open("a") as file:
            file.write(lines.replace("node2", hosts.address(host)))
        shutil.copy(EXAMPLES / "storage.conf", directory(unit.path(DROP_INS)))
        for path in unit.settings["RequiresMountsFor"][-1].split():
            directory(unit.path(path), unit.uid)

    def start(unit, trace):
        unit.trace = tmp_path / trace
        unit.start([shutil.which("strace"), "-Dfq", "-o", unit.trace], watchdog_us=300_000)

    start(second, "first-life")
    second.await_notification("EXTEND_TIMEOUT_USEC")
    assert {key for each in second.notifications for key in each} == {"EXTEND_TIMEOUT_USEC"}
    start(first, "coordinator")
    first.await_notification("READY")
    assert second.await_notification("READY")["STATUS"].endswith(f"joined {coordinator}")
    tls = "--address", coordinator, "--tls-ca", first.path("/etc/zerod/tls.crt"), "--tls-name=zerod"
    assert len(json.loads(zeroctl(first, *tls, "status", "--json").stdout)["daemons"]) == 2
    second.await_notification("WATCHDOG", count=3)

    shutil.copy(first.path("/etc/zerod/tls.crt"), first.path("/home/ann"))
    secure = {"ZEROD_TLS_CA": "/home/ann/tls.crt", "ZEROD_TLS_NAME": "zerod"}
    ann = start_trainer(launch, first, ANN, "ann", **secure)
    ann.call(remote.start, make_config(zero_optimization=NVME), address=coordinator, job="run")
    ann.call(remote.step, 0)
    weights = ann.call(remote.masters)
    ann.call(remote.close)

    def stop(unit):
        unit.process.terminate()
        assert int(unit.await_notification("STOPPING")["EXTEND_TIMEOUT_USEC"]) > 300 * 10**6
        assert unit.process.wait(TIMEOUT_S) == 0
        eventually(
            lambda: re.search(rf"\n{unit.process.pid} +\+\+\+ exited", unit.trace.read_text())
        )

    stop(second)
    start(second, "second-life")
    second.await_notification("READY")
    assert ann.call(
        remote.start, make_config(zero_optimization=NVME), address=coordinator, job="run"
    )
    assert_same(ann.call(remote.masters), weights)
    ann.call(save, f"{CHECKPOINTS}/ann/run")
    ann.call(remote.close)
    assert zeroctl(first, *tls, "drain", f"{hosts.address(1)}:7460").returncode == 0
    first.reload()
    stop(second)
    stop(first)

    trace = "".join(
        path.read_text().split('execve("/opt/zerod/zerod"')[1] for path in tmp_path.glob("*")
    )
    calls = set(re.findall(r"^\d+ +(\w+)\(", trace, re.M))
    assert {"memfd_create", "io_uring_setup", "accept4", "fsync"} <= calls
    allowed = allowed_calls(first.settings["SystemCallFilter"])
    assert calls - allowed == allowed & {"mount", "ptrace", "setuid", "sched_setaffinity"} == set()
    families = set(re.findall(r" socket\((\w+)", trace))
    assert {"AF_UNIX"} < families <= set(first.settings["RestrictAddressFamilies"][0].split())
    assert "PROT_WRITE|PROT_EXEC" not in trace and not re.search(r"mprotect\(.*PROT_EXEC", trace)
