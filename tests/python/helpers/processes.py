"""Real daemons and trainer processes for the tests."""

import json
import multiprocessing
import os
import pickle
import secrets
import select
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import torch
from torch.distributed import TCPStore

BIN = Path(sys.executable).parent
TIMEOUT_S = 60
READY = "zerod ready at "
_RESERVED = ExitStack()

# Trainers are forked from a process that has done the slow imports, and nothing else.
_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = ["torch", "torch._dynamo", "torch.distributed.tensor", "zerod", "pytest", "psutil"]
_CONTEXT.set_forkserver_preload(_PRELOADED)


def preload(*modules):
    """It counts until the first trainer is started."""
    _PRELOADED.extend(modules)


def hide_deepspeed():
    """Only the script that is compared with it may use it."""
    sys.modules["deepspeed"] = None


def run(*command, **options):
    options = {"capture_output": True, "text": True, "timeout": 2 * TIMEOUT_S, **options}
    return subprocess.run(command, check=False, **options)


def eventually(condition):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def free_ports(count):
    """A server may listen on them. Until `release_ports`, the kernel picks them for no other."""
    sockets = [_RESERVED.enter_context(socket.socket()) for _ in range(count)]
    for each in sockets:
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        each.bind(("127.0.0.1", 0))
    return [each.getsockname()[1] for each in sockets]


def release_ports():
    _RESERVED.close()


def isolate_state(monkeypatch, tmp_path_factory):
    """Returns a new place for the default state directories of the daemons that a test starts."""
    home = tmp_path_factory.getbasetemp() / "state-homes" / secrets.token_hex(8)
    monkeypatch.setenv("XDG_STATE_HOME", str(home))
    return home


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def freeze(pid):
    """Threads run on after SIGSTOP is sent, on a busy machine for long enough to answer a call."""

    def is_frozen(thread):
        try:
            return psutil.Process(thread.id).status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:
            return True

    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: all(map(is_frozen, psutil.Process(pid).threads())))


def read_line(pipe):
    """`pipe` must be unbuffered."""
    assert select.select([pipe], [], [], TIMEOUT_S)[0], "no output"
    return pipe.readline().decode()


class Daemon:
    def __init__(self, *flags, listen="127.0.0.1:0", env=None, prefix=()):
        command = [*prefix, BIN / "zerod", "--listen", listen, *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, env=env)
        self._prefix = prefix
        line = read_line(self.process.stdout)
        assert line.startswith(READY), line
        self.address = line.removeprefix(READY).strip()

    def zeroctl(self, *arguments):
        return run(*self._prefix, BIN / "zeroctl", "--address", self.address, *arguments)

    def start_zeroctl(self, *arguments):
        command = [BIN / "zeroctl", "--address", self.address, *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def status(self):
        result = self.zeroctl("status", "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def job(self):
        """The status of the only job, or an empty one."""
        jobs = self.status()["jobs"]
        assert len(jobs) <= 1
        return jobs[0] if jobs else {"trainers": [], "waiting_for": []}

    def stop(self):
        self.process.send_signal(signal.SIGCONT)
        self.process.terminate()
        try:
            self.process.communicate(timeout=TIMEOUT_S)
        finally:
            self.process.kill()
        return self.process.returncode


class Trainer:
    """A process that runs `function(state, *arguments)` on request. `state` lasts between calls."""

    def __init__(self, environ):
        self._pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs, environ))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def submit(self, function, *arguments, **options):
        self._pipe.send_bytes(pickle.dumps((function, arguments, options)))
        return self

    def has_outcome(self):
        """Whether `outcome` would end at once. It raises EOFError if the process has died."""
        return self._pipe.poll()

    def outcome(self, timeout_s=None):
        """What the call returned, or the exception that it raised."""
        assert self._pipe.poll(timeout_s or TIMEOUT_S), "the trainer hangs"
        return pickle.loads(self._pipe.recv_bytes())

    def result(self, timeout_s=None):
        if isinstance(outcome := self.outcome(timeout_s), BaseException):
            raise AssertionError("the trainer failed") from outcome
        return outcome

    def call(self, function, *arguments, **options):
        return self.submit(function, *arguments, **options).result()

    def signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join(TIMEOUT_S)
        self._pipe.close()


class Launches:
    def __init__(self):
        self._trainers, self._stores = [], []

    def start(self, count, alone=False):
        """Starts trainer processes as torchrun would, or as a user would by hand if `alone`."""
        store = TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=TIMEOUT_S))
        self._stores.append(store)
        shared = {
            "WORLD_SIZE": str(count),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        trainers = [
            Trainer({} if alone else {**shared, "RANK": str(i), "LOCAL_RANK": str(i)})
            for i in range(count)
        ]
        self._trainers += trainers
        return trainers

    def kill(self):
        for trainer in self._trainers:
            trainer.kill()


def together(trainers, function, *arguments, **options):
    for trainer in trainers:
        trainer.submit(function, *arguments, **options)
    return [trainer.result() for trainer in trainers]


def _serve(pipe, environ):
    torch.set_num_threads(1)
    # As in a script. A loader's worker from a fork server would outlive a trainer that is killed.
    multiprocessing.set_start_method("fork", force=True)
    hide_deepspeed()
    for name in list(os.environ):  # Of the test in which the fork server started.
        if name.startswith(("ZEROD_ADDRESS", "ZEROD_JOB", "ZEROD_TLS", "ZEROD_TOKEN")):
            del os.environ[name]
    os.environ.update(environ)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    state = SimpleNamespace(rank=int(environ.get("RANK", 0)))
    while True:
        try:
            function, arguments, options = pickle.loads(pipe.recv_bytes())
        except EOFError:
            return
        try:
            outcome = function(state, *arguments, **options)
        except BaseException as error:
            error.add_note(traceback.format_exc())
            outcome = error
        pipe.send_bytes(pickle.dumps(outcome))
        del outcome  # A state dict that is held would keep its weights from arriving late.
