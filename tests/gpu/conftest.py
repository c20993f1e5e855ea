"""Tests that need a CUDA GPU. Run them apart from tests/python, and best with `-n 6`.

Without a GPU they are skipped, unless ZEROD_REQUIRE_GPU is 1. `make test-emulated` runs them on
tests/emulator.
"""

import faulthandler
import fcntl
import os
import sys
from multiprocessing import forkserver
from pathlib import Path

import psutil
import pytest
import torch

import emulation
import processes
import remote
import remote_gpu
import zerod
from harness import (
    GPU,
    GPU_BUDGET,
    IS_EMULATED,
    NCCL_OVER_SOCKETS,
    STEP_TIMEOUT_S,
    compute_exactly,
    tiny,
)
from zerod._launch import private_daemon

TEST_TIMEOUT_S = 60
_TERMINAL = pytest.StashKey[int]()

for _name in list(os.environ):
    is_setting = _name.startswith(("ZEROD_", "MASTER_")) and not _name.endswith("_GPU")
    if is_setting or _name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[_name]
# PyTorch's store looks up the names of loopback addresses, which is slow without a network.
os.environ["RES_OPTIONS"] = "attempts:0"
# In the bundle, the programs are not beside the interpreter.
processes.BIN = Path(private_daemon.executable()).parent
processes.TIMEOUT_S = 2 * STEP_TIMEOUT_S
torch.set_num_threads(1)
compute_exactly()


def pytest_configure(config):
    config.stash[_TERMINAL] = os.dup(sys.__stderr__.fileno())


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "alone" in item.keywords)
    for item in items:
        item.add_marker(pytest.mark.timeout(TEST_TIMEOUT_S))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if "alone" in item.keywords else fcntl.LOCK_SH)
        _exit_after(item, TEST_TIMEOUT_S + 5)
        try:
            return (yield)
        finally:
            faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    _exit_after(item, STEP_TIMEOUT_S + 10)  # A failure has cancelled both timeouts.


def _exit_after(item, timeout_s):
    """With every thread's stack. pytest-timeout's signal cannot end a wait inside CUDA."""
    faulthandler.dump_traceback_later(timeout_s, exit=True, file=item.config.stash[_TERMINAL])


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        yield processes.isolate_state(patch, tmp_path_factory)


@pytest.fixture(scope="session")
def gpu():
    if not GPU.is_available():
        (pytest.fail if os.getenv("ZEROD_REQUIRE_GPU") == "1" else pytest.skip)("no CUDA GPU")
    forkserver.ensure_running()  # Its imports are slow, and go on in the background.


@pytest.fixture
def start_daemon():
    started = []

    def start(*flags, **options):
        started.append(_start_daemon(*flags, **options))
        return started[-1]

    yield start
    for daemon in reversed(started):
        daemon.stop()


def _start_daemon(*flags, **options):
    return processes.Daemon("--threads", "2", "--memory", "4GiB", *flags, **options)


@pytest.fixture(scope="session")
def shared_daemons():
    daemons = []
    yield daemons
    assert [daemon.stop() for daemon in daemons] in ([], [0])


@pytest.fixture
def daemon(gpu, shared_daemons, tmp_path_factory):
    """Has the GPU, and may write under `tmp_path`. It serves one test after another."""
    if not shared_daemons:
        root = tmp_path_factory.getbasetemp()
        shared_daemons.append(_start_daemon(*GPU_BUDGET, "--checkpoint-root", root))
    yield shared_daemons[0]
    if (status := shared_daemons[0].process.poll()) is not None:
        shared_daemons.clear()
        pytest.fail(f"the daemon ended with status {status}")


@pytest.fixture
def attach(gpu, daemon):
    """Makes an engine in this process, on `daemon` unless the settings give an address."""
    engines = []

    def make(model, config, **settings):
        settings = {"address": daemon.address, "step_timeout_s": STEP_TIMEOUT_S, **settings}
        engines.append(zerod.initialize(model=model, config=config | {"zerod": settings})[0])
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()


@pytest.fixture
def launch():
    launches = processes.Launches()
    yield launches.start
    launches.kill()


@pytest.fixture
def nccl_environ(tmp_path):
    """Gives the variables with which NCCL takes a process to be on the host of the given name."""

    def on_host(host):
        log = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(tmp_path / f"nccl-{host}.log")}
        return {**NCCL_OVER_SOCKETS, **log, "NCCL_HOSTID": host}

    yield on_host
    for log in sorted(tmp_path.glob("nccl-*.log")):  # Shown if the test has failed.
        print(log.name, *log.read_text(errors="replace").splitlines()[-25:], sep="\n")


@pytest.fixture
def start_team(launch, nccl_environ):
    """Of two ranks on one GPU. The job gets the weights of `model()`, which are rank 0's."""

    def start(daemon, config, model=tiny, **more):
        trainers = launch(2)
        for rank, trainer in enumerate(trainers):
            environ = nccl_environ(f"rank{rank}")
            settings = {"address": daemon.address, "transport": "shm", **more}
            trainer.submit(remote_gpu.start, config, model(seed=rank), environ, **settings)
        assert [trainer.result() for trainer in trainers] == [False, False]
        assert "(a team of 2)" in trainers[0].call(remote.log)
        return trainers

    return start


@pytest.fixture(scope="session")
def nccl_library(gpu):
    """The one that PyTorch has loaded."""
    if IS_EMULATED:
        return emulation.CUDA_AND_NCCL
    paths = (region.path for region in psutil.Process().memory_maps())
    return next(path for path in paths if Path(path).name.startswith("libnccl.so"))


@pytest.fixture
def start_nccl_daemon(start_daemon, nccl_library, nccl_environ):
    def start():
        environ = {**os.environ, **nccl_environ("daemon")}
        return start_daemon(*GPU_BUDGET, "--nccl-library", nccl_library, env=environ)

    return start
