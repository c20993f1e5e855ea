"""`python -m zerod run`. Where Python is beside the point, the commands are shell scripts."""

import fcntl
import json
import os
import signal
import sys
import termios
import time
from itertools import filterfalse

import pytest

from oracle import Language, make_config
from processes import BIN, Trainer, eventually, free_ports, freeze, has_ended, run
from zerod.__main__ import main

STANDING_IN = "zerod: standing in for DeepSpeed\n"
UNUSED = "no trainer on this host has attached"

PROBE = """
import importlib.metadata, importlib.util, json, sys
spec, version = importlib.util.find_spec("deepspeed"), importlib.metadata.version("deepspeed")
print(json.dumps([spec.origin, version, "torch" in sys.modules]))
"""
TRAINING = """
import importlib.metadata, deepspeed, torch
assert deepspeed.__version__ == importlib.metadata.version("deepspeed")
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
config = {"optimizer": {"type": "SGD", "params": {"lr": 0.5}}, "gradient_clipping": 0}
engine = deepspeed.initialize(model=model, config=config)[0]
engine.backward(engine(torch.ones(1)).sum())
engine.step()
print(type(engine).__module__.partition(".")[0], model.weight.item())
"""


class Command:
    """Forked like the other tests' trainers, which spares it the imports."""

    def __init__(self, words, environment, directory, terminal):
        self._process = Trainer(environment)
        self._files = [directory / f"{self._process.pid}.{name}" for name in ("out", "err")]
        for file in self._files:
            file.touch()
        self._process.submit(_main, words, directory, self._files, terminal)
        self.pid = self._process.pid
        self.signal, self.kill = self._process.signal, self._process.kill

    def first_line(self):
        return eventually(lambda: self._files[0].read_text().rpartition("\n")[0])

    def finish(self, status=0):
        """Returns its output and its errors."""
        outcome = self._process.outcome()
        output, errors = (file.read_text() for file in self._files)
        assert outcome == status, errors
        return output, errors


def _main(_, words, directory, files, terminal):
    os.setsid()  # Away from any terminal that pytest has.
    if terminal is not None:
        fcntl.ioctl(os.open(terminal, os.O_RDWR), termios.TIOCSCTTY)
    os.chdir(directory)
    for descriptor, file in enumerate(files, start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    for number in (signal.SIGHUP, signal.SIGQUIT):  # A background job inherits them as ignored.
        signal.signal(number, signal.SIG_DFL)
    sys.argv = ["zerod", "run", *map(str, words)]
    return main()


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*words, terminal=None, **variables):
        usual = {"PATH": f"{BIN}:{os.defpath}", "PYTHONPATH": "", "TMPDIR": str(tmp_path)}
        usual |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "ZEROD_DEVICE": "cpu"}
        started.append(Command(words, usual | variables, tmp_path, terminal))
        return started[-1]

    yield start
    for command in started:
        command.kill()


@pytest.mark.parametrize("is_installed", [True, False])
def test_a_grandchild_finds_the_module_and_its_metadata_without_importing_torch(
    start, tmp_path, is_installed
):
    (tmp_path / "probe.py").write_text(PROBE)
    # Without its site directories, Python has no DeepSpeed.
    python = "python" if is_installed else "python -S -c 'import sitecustomize, probe'"
    output, errors = start("--", "sh", "-c", f"{python} probe.py; exit $?").finish()
    assert json.loads(output) == ["zerod", "0.20.4+zerod", False]
    assert errors.startswith(STANDING_IN) and errors.count(UNUSED) == 1


def test_a_python_that_lacks_zerod_says_so(start):
    _, errors = start("--", "python", "-S", "-c", "import sitecustomize, deepspeed").finish(1)
    assert "ImportError: zerod is to stand in for DeepSpeed, but" in errors


def test_the_deepspeed_program_trains_an_unedited_script_on_zerod(start, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    flags = "--num_gpus", 1, "--master_port", *free_ports(1)
    output, errors = start("--", "deepspeed", *flags, "train.py").finish()
    assert output == "zerod -0.5\n"
    assert errors.count(STANDING_IN) == 1 and UNUSED not in errors


def test_an_installed_deepspeeds_program_is_zerods_launcher_too(start):
    output, _ = start("--", BIN / "deepspeed", "--help").finish()
    assert output.startswith("usage: deepspeed") and "--max-restarts" in output


def test_the_users_path_and_sitecustomize_still_count(start, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("print('theirs')")
    (site / "probe.py").write_text(PROBE)
    output, _ = start("--", "python", "-m", "probe", PYTHONPATH=str(site)).finish()
    assert output.startswith('theirs\n["zerod",')


@pytest.mark.parametrize("separator", [("--",), ()])
def test_the_arguments_arrive_as_they_are(start, separator):
    output, _ = start(*separator, "printf", "%s|", "--help", "--", "a b", "").finish()
    assert output == "--help|--|a b||"


@pytest.mark.parametrize("script, status", [("exit 7", 7), ("kill -KILL $$", 137)])
def test_the_status_is_the_commands(start, script, status):
    assert UNUSED in start("--", "sh", "-c", script).finish(status)[1]


def test_a_command_that_cannot_run_gets_one_line(start):
    assert start("--", "train.py").finish(127)[1] == (
        "zerod: error: train.py is not a program that can be run; write python train.py\n"
    )
    assert "name a command" in start("--").finish(2)[1]


def _trapping(name):
    return "--", "sh", "-c", f"trap 'exit 9' {name}; echo ready; while :; do sleep 0.02; done"


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
def test_a_signal_is_passed_on(start, name):
    command = start(*_trapping(name))
    assert command.first_line() == "ready"
    command.signal(signal.Signals[f"SIG{name}"])
    command.finish(9)


def test_it_goes_on_after_it_was_stopped_for_a_while(start):
    command = start(*_trapping("USR1"))
    assert command.first_line() == "ready"
    time.sleep(0.3)  # By then it waits for a signal.
    freeze(command.pid)
    time.sleep(1.5)
    command.signal(signal.SIGCONT)
    time.sleep(0.3)
    command.signal(signal.SIGUSR1)
    command.finish(9)


def test_the_keyboards_interrupt_arrives_once(start):
    counting = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print("ready", flush=True)
signal.sigwait([signal.SIGINT])
print(signal.sigtimedwait([signal.SIGINT], 0.5))
"""
    keyboard, terminal = os.openpty()
    try:
        command = start("--", "python", "-c", counting, terminal=os.ttyname(terminal))
        command.first_line()
        os.write(keyboard, b"\x03")
        assert command.finish()[0] == "ready\nNone\n"
    finally:
        os.close(terminal)
        os.close(keyboard)


def test_an_interrupt_that_is_not_from_its_terminal_is_passed_on(start):
    keyboard, terminal = os.openpty()
    try:
        command = start(*_trapping("INT"), terminal=os.ttyname(terminal))
        command.first_line()
        command.signal(signal.SIGINT)
        command.finish(9)
    finally:
        os.close(terminal)
        os.close(keyboard)


def test_it_dies_of_an_interrupt_that_its_command_has_died_of():
    command = "import os, signal; signal.signal(2, signal.SIG_DFL); os.kill(os.getpid(), 2)"
    result = run(sys.executable, "-m", "zerod", "run", "--", sys.executable, "-c", command)
    assert result.returncode == -signal.SIGINT


@pytest.mark.parametrize(
    "launcher, kill",
    [
        ((), os.kill),
        ((), os.killpg),
        (("torchrun", "--master-addr=127.0.0.1", "--master-port=0", "--no-python"), os.kill),
    ],
)
def test_nothing_outlives_a_kill(start, tmp_path, launcher, kill):
    """torchrun starts each rank in a session of its own, which outlives a kill of torchrun."""
    orphan = "setsid sleep 600 >/dev/null & echo $!"
    (tmp_path / "rank.sh").write_text(f"echo $$ $PPID $({orphan}); exec sleep 600")
    command = start("--", *launcher, "sh", "rank.sh")
    pids = list(map(int, command.first_line().split()))
    assert len(pids) == 3 and not any(map(has_ended, pids))
    kill(command.pid, signal.SIGKILL)
    try:
        assert eventually(lambda: all(map(has_ended, pids)))
    finally:
        for pid in filterfalse(has_ended, pids):
            os.kill(pid, signal.SIGKILL)


def test_a_command_that_is_killed_leaves_no_process_behind(start):
    output, _ = start("--", "sh", "-c", "setsid sleep 60 & echo $!; kill -KILL $$").finish(137)
    assert has_ended(int(output))


def test_a_private_daemon_outlives_a_kill_to_finish_its_saves(start, tmp_path):
    waiting = """
import os, psutil, time
print(os.getppid(), psutil.Process().children()[0].pid, flush=True)
time.sleep(600)
"""
    (tmp_path / "train.py").write_text(TRAINING.rpartition("print")[0] + waiting)
    command = start("--", "python", "train.py")
    keeper, daemon = map(int, command.first_line().split())
    freeze(daemon)  # As if a save held it up.
    try:
        command.kill()
        assert eventually(lambda: has_ended(keeper)) and not has_ended(daemon)
    finally:
        os.kill(daemon, signal.SIGCONT)
    assert eventually(lambda: has_ended(daemon))


def test_the_launchers_job_is_deleted_after_a_kill(start, start_daemon, attach):
    daemon = start_daemon()
    flags = "--address", daemon.address, "--num_gpus", 1, "--master_port", *free_ports(1)
    idle = "--no_python", "--no_local_rank", "sh", "-c", "echo $ZEROD_JOB; exec sleep 600"
    command = start("--", "deepspeed", *flags, *idle)
    settings = {"address": daemon.address, "job": command.first_line()}
    attach(Language(), make_config(zerod=settings)).close()
    assert daemon.job()["name"] == settings["job"]
    command.kill()
    assert eventually(lambda: daemon.status()["jobs"] == [])


def test_a_command_that_ends_may_leave_a_process_behind(start):
    pid = int(start("--", "sh", "-c", "sleep 60 & echo $!").finish()[0])
    assert not has_ended(pid)
    os.kill(pid, signal.SIGKILL)
