import os
import signal

import pytest
import torch

import disk_faults
import zerod
from available import LEASE_S, ElectingCluster, Etcd
from elastic import Cluster
from hosts import Hosts, can_make_hosts
from oracle import make_config
from processes import Daemon, Launches, hide_deepspeed, isolate_state, release_ports

_OF_LAUNCHERS = ("ZEROD_", "MASTER_", "SLURM_", "OMPI_", "PMI_", "MV2_")
for _name in list(os.environ):
    if _name.startswith(_OF_LAUNCHERS) or _name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[_name]
os.environ["ZEROD_DEVICE"] = "cpu"
torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
hide_deepspeed()


@pytest.fixture(autouse=True)
def _ports():
    yield
    release_ports()


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield isolate_state(patch, tmp_path_factory)


@pytest.fixture
def start_daemon():
    started = []

    def start(*flags, **options):
        started.append(Daemon(*flags, **options))
        return started[-1]

    yield start
    for daemon in reversed(started):
        daemon.stop()


@pytest.fixture
def cluster(tmp_path):
    """With only its coordinator started."""
    made = Cluster(tmp_path, "--lease", "3s", "--threads", "1")
    made.start("a")
    yield made
    made.close()


@pytest.fixture
def start_etcd(tmp_path):
    started = []

    def start(*flags, **options):
        started.append(Etcd(tmp_path, *flags, **options))
        return started[-1]

    yield start
    for etcd in started:
        etcd.kill()


@pytest.fixture
def electing(tmp_path, start_etcd):
    """With "a", "b" and "c" started, and so "a" elected."""
    made = ElectingCluster(tmp_path, start_etcd().await_ready(), LEASE_S)
    try:
        made.start(*"abc")
        yield made
    finally:
        made.close()


@pytest.fixture(scope="session")
def clusters():
    """The address of a cluster of one, two or three daemons. All must outlive every test."""
    daemons, addresses = [], {}
    for size in (1, 2, 3):
        daemons.append(first := Daemon("--log-level", "error"))
        daemons += [
            Daemon("--join", first.address, "--log-level", "error") for _ in range(size - 1)
        ]
        addresses[size] = daemons[-1].address
    yield addresses
    assert [daemon.stop() for daemon in reversed(daemons)] == [0] * len(daemons)


@pytest.fixture(scope="session")
def fault_library(tmp_path_factory):
    return disk_faults.build(tmp_path_factory.mktemp("faults"))


@pytest.fixture
def disk(fault_library, tmp_path):
    faulty = disk_faults.FaultyDisk(fault_library, tmp_path)
    yield faulty
    faulty.mend()


@pytest.fixture
def hosts():
    if not can_make_hosts():
        pytest.skip("this user may not make network namespaces")
    made = Hosts()
    try:
        made.connect()
        yield made
    finally:
        made.remove()


@pytest.fixture
def launch():
    launches = Launches()
    yield launches.start
    launches.kill()


@pytest.fixture
def attach(clusters):
    """Makes an engine in this process, on two daemons."""
    engines = []

    def make(model, config=None, **arguments):
        config = dict(config or make_config())
        config["zerod"] = {"address": clusters[2], **config.get("zerod", {})}
        engines.append(zerod.initialize(model=model, config=config, **arguments)[0])
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


@pytest.fixture
def fresh_hf_state(clusters, monkeypatch):
    """Gives zerod.hf two daemons, and afterwards clears the state that accelerate keeps."""
    from accelerate import state  # Most tests are spared this import.

    monkeypatch.setenv("ZEROD_ADDRESS", clusters[2])
    yield
    for engine in zerod._engine.engine.open_engines():
        engine.close()
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()
