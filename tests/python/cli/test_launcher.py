"""`python -m zerod launch`. Where training is beside the point, the trainers are shell scripts."""

import json
import os
import secrets
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.distributed.elastic.multiprocessing.api import PContext

import remote
import zerod
from deployed import HELPERS
from launcher_script import CRASH_STEP, STEPS
from oracle import Language, Oracle, make_config, tokens
from processes import BIN, Trainer, eventually, free_ports, has_ended
from zerod.__main__ import _parser, main
from zerod._cli.launcher import agent, job_cleanup, node_plan
from zerod._config import load_config
from zerod._config.launcher_defaults import as_defaults
from zerod._launch.private_daemon import zeroctl_command
from zerod.errors import ConfigError

SCRIPT = HELPERS / "launcher_script.py"
OWN_SCRIPT = HELPERS / "own_settings_script.py"
SHELL = ("--no_python", "--no_local_rank", "sh", "-c")
IDLE = (*SHELL, "echo started; exec sleep 600")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "ZEROD_DEVICE": "cpu"}
    if sys.dont_write_bytecode:  # Each trainer would compile PyTorch.
        environment["PYTHONDONTWRITEBYTECODE"] = ""
        environment["PYTHONPYCACHEPREFIX"] = str(tmp_path_factory.mktemp("bytecode"))
    return environment


class Launcher:
    """Forked like the other tests' trainers, which spares it the imports."""

    def __init__(self, arguments, environment, directory, prepare):
        self._process = Trainer(environment)
        if prepare is not None:
            self._process.call(prepare)
        self._files = [directory / f"{self._process.pid}.{name}" for name in ("out", "err")]
        for file in self._files:
            file.touch()
        self._process.submit(_main, arguments, directory, self._files)
        self.signal, self.kill = self._process.signal, self._process.kill

    def finish(self, status):
        """Returns its output and its errors."""
        outcome = self._process.outcome()
        output, errors = (file.read_text() for file in self._files)
        assert isinstance(outcome, SystemExit) and outcome.code == status, (outcome, errors)
        return output, errors

    def children(self):
        return {child.name(): child for child in psutil.Process(self._process.pid).children()}

    def children_once_started(self):
        eventually(lambda: self._files[0].read_text() == "started\n")
        return self.children()


def _main(_, arguments, directory, files):
    os.chdir(directory)
    for descriptor, file in enumerate(files, start=1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND), descriptor)
    sys.argv = ["zerod", "launch", *map(str, arguments)]
    sys.exit(main())


@pytest.fixture
def start(environment, tmp_path):
    started = []

    def start(*arguments, prepare=None):
        variables = {**environment, "TMPDIR": str(tmp_path)}
        started.append(Launcher(arguments, variables, tmp_path, prepare))
        return started[-1]

    yield start
    for launcher in started:
        launcher.kill()


def two_nodes():
    shared = ("--num_nodes", 2, "--master_addr", "127.0.0.1", "--master_port", *free_ports(1))
    return [(*shared, "--node_rank", rank) for rank in range(2)]


def write_config(tmp_path, config):
    (path := tmp_path / "ds_config.json").write_text(json.dumps(config))
    return str(path)


def planned(*arguments, **environ):
    return node_plan.plan_node(_parser().parse_args(["launch", *map(str, arguments)]), environ)


def test_a_crashed_run_goes_on_from_its_last_step(start, tmp_path):
    config = make_config()
    config["zero_optimization"]["offload_optimizer"] = {"device": "nvme", "nvme_path": "."}
    config["zerod"] = {"checkpoint": {"dir": "saves", "every_steps": STEPS}}
    script = (SCRIPT, "--deepspeed_config", write_config(tmp_path, config), "--out", "out.pt")
    flags = ("--num_gpus", 2, "--max-restarts", 1, "--master_port", *free_ports(1))
    _, errors = start(*flags, *script).finish(0)

    assert "restart 1 of 1" in errors and "nvme tier" in errors
    first_step, state = torch.load(tmp_path / "out.pt")
    assert first_step == CRASH_STEP
    oracle = Oracle(Language())
    for step in range(STEPS):
        oracle.step([tokens(step, 0), tokens(step, 1)])
    assert oracle.error(state) < 1e-3
    assert (tmp_path / "saves" / "latest").exists()


def test_the_status_is_that_of_the_trainer_that_failed(start, tmp_path):
    script = 'test $RANK = 0 && exec sleep 600; echo "$@" $MASTER_PORT; exit 7'
    flags = ("--num_gpus=2", "--max_restarts=1", "--master_port", port := free_ports(1)[0])
    (program := tmp_path / "train").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o700)
    output, errors = start(*flags, "--no_python", program, "--", "-q", "$$", "").finish(7)
    assert output.splitlines() == [f"--local_rank=1 -- -q $$  {port}"] * 2
    assert "rank 1 exited with status 7; no restarts are left" in errors


def test_a_signal_reaches_trainers_that_still_have_their_daemon(start):
    goodbye = f"{BIN}/zeroctl status --json; exit"
    launcher = start("--max-restarts=1", *SHELL, f"trap '{goodbye}' INT; echo started; sleep 600")
    children = launcher.children_once_started()
    eventually(children["sh"].children)
    launcher.signal(signal.SIGINT)
    output, errors = launcher.finish(130)
    assert len(json.loads(output.removeprefix("started"))["daemons"]) == 1
    assert errors.endswith("stopped by SIGINT\n") and "Traceback" not in errors
    assert all(has_ended(child.pid) for child in children.values())


def test_a_second_signal_kills_trainers_that_ignore_the_first(start, tmp_path):
    launcher = start(*SHELL, "trap 'touch warned' TERM; echo started; while :; do sleep 1; done")
    trainer = launcher.children_once_started()["sh"]
    launcher.signal(signal.SIGTERM)
    eventually((tmp_path / "warned").exists)
    launcher.signal(signal.SIGTERM)
    trainer.wait(timeout=15)
    launcher.finish(143)


def _shorten_pytorchs_grace_period(_):
    close = PContext.close
    PContext.close = lambda context, death_sig=None, timeout=30: close(context, death_sig, 0.1)


def test_trainers_may_save_for_longer_than_pytorchs_agent_would_wait(start, tmp_path):
    script = "trap 'sleep 2; touch saved; exit' TERM; echo started; while :; do sleep 1; done"
    launcher = start(*SHELL, script, prepare=_shorten_pytorchs_grace_period)
    launcher.children_once_started()
    launcher.signal(signal.SIGTERM)
    launcher.finish(143)
    assert (tmp_path / "saved").exists()


def _shorten_the_time_to_save(_):
    agent._TIME_TO_SAVE_S = 0.1


def test_trainers_that_ignore_a_signal_are_killed_in_the_end(start):
    script = "trap '' TERM; echo started; while :; do sleep 1; done"
    launcher = start(*SHELL, script, prepare=_shorten_the_time_to_save)
    trainer = launcher.children_once_started()["sh"]
    launcher.signal(signal.SIGTERM)
    assert "so they are killed" in launcher.finish(143)[1] and has_ended(trainer.pid)


def test_nothing_outlives_a_killed_launcher(start):
    launcher = start(*IDLE)
    children = launcher.children_once_started()
    assert len(children) == 2 and "zerod" in children
    launcher.kill()
    eventually(lambda: all(has_ended(child.pid) for child in children.values()))


def test_a_lost_daemon_ends_the_run(start):
    launcher = start("--max-restarts=3", *IDLE)
    launcher.children_once_started()["zerod"].kill()
    assert "the daemon ended with status -9" in launcher.finish(1)[1]


def test_nodes_share_a_job_and_restart_together(start):
    # Node 0's trainer succeeds both times.
    script = (
        f"echo $TORCHELASTIC_RESTART_COUNT $ZEROD_JOB $MASTER_PORT; {BIN}/zeroctl status --json "
        "| grep -o '\"pid\"' | wc -l; test $RANK$TORCHELASTIC_RESTART_COUNT != 10 || "
        "{ sleep 0.5; exit 1; }"
    )
    launchers = [start(*node, "--max-restarts=1", *SHELL, script) for node in two_nodes()]
    first, second = (launcher.finish(0)[0].split() for launcher in launchers)
    assert first == second
    assert first[::4] == ["0", "1"] and first[3::4] == ["2", "2"]


def test_stopping_one_node_stops_all(start):
    launchers = [start(*node, *IDLE) for node in two_nodes()]
    children = [child for one in launchers for child in one.children_once_started().values()]
    launchers[1].signal(signal.SIGTERM)
    assert "node 1 gave up: stopped by SIGTERM" in launchers[0].finish(1)[1]
    launchers[1].finish(143)
    assert all(has_ended(child.pid) for child in children)


def test_on_given_daemons_a_job_without_a_name_is_deleted(start, start_daemon, tmp_path):
    daemon = start_daemon()
    config = make_config(zerod={"address": daemon.address})
    launcher = start(SCRIPT, "--deepspeed_config", write_config(tmp_path, config))
    assert eventually(lambda: daemon.job().get("name")).startswith("launch-")
    assert "zerod" not in launcher.children()
    assert "rank 0 was killed by SIGKILL" in launcher.finish(137)[1]
    assert daemon.status()["jobs"] == []


@pytest.mark.parametrize("flags", [(), ("--job", "asked-for")])
def test_a_script_keeps_its_own_daemon_and_job(start, start_daemon, tmp_path, flags):
    (tokens_file := tmp_path / "tokens").write_text(secrets.token_hex(16) + "\n")
    tokens_file.chmod(0o600)
    daemon = start_daemon("--token-file", tokens_file)
    own = {"address": daemon.address, "job": "own", "token_file": str(tokens_file)}
    start(*flags, OWN_SCRIPT, json.dumps(own)).finish(0)
    job = flags[1] if flags else "own"
    with zerod.connect(daemon.address, job, token_file=tokens_file).snapshot() as snapshot:
        assert snapshot.step == 1


LAUNCHERS = {"ZEROD_ADDRESS": "a:1", "ZEROD_JOB": "made-up", "ZEROD_TOKEN_FILE": "/launchers"}


@pytest.mark.parametrize(
    ("own", "set_by_script", "expected"),
    [
        ({}, {}, ("a:1", "made-up", "/launchers")),
        ({"address": "a:1"}, {}, ("a:1", "made-up", "/launchers")),
        ({"job": "own"}, {}, ("a:1", "own", "/launchers")),
        ({"address": "b:1"}, {}, ("b:1", None, "/users")),
        ({"job": "own"}, {"ZEROD_ADDRESS": "b:1"}, ("b:1", "own", "/users")),
        ({"job": "own"}, {"ZEROD_JOB": "set"}, ("a:1", "set", "/launchers")),
    ],
)
def test_the_launchers_choices_are_defaults(own, set_by_script, expected):
    environ = as_defaults(LAUNCHERS, {"ZEROD_TOKEN_FILE": "/users"}) | set_by_script
    config = load_config({"zerod": own}, world_size=1, environ=environ)
    assert (config.address, config.job, config.credential_files.token_file) == expected


def test_the_jobs_of_further_engines_are_deleted_too(start_daemon, attach):
    daemon = start_daemon()
    for job in ["run", "run-2", "run-other"]:
        attach(Language(), make_config(zerod={"address": daemon.address, "job": job})).close()
    assert job_cleanup.delete_jobs(zeroctl_command(daemon.address), "run", force=True) == ""
    assert [job["name"] for job in daemon.status()["jobs"]] == ["run-other"]


@pytest.mark.parametrize("flags", [(), ("--job", "asked-for")])
def test_after_kill_9_only_a_job_without_a_name_is_deleted(start, start_daemon, attach, flags):
    daemon = start_daemon()
    launcher = start("--address", daemon.address, *flags, *IDLE)
    children = launcher.children_once_started()
    settings = {"address": daemon.address, "job": children["sleep"].environ()["ZEROD_JOB"]}
    attach(Language(), make_config(zerod=settings)).close()
    assert daemon.job()["name"] == settings["job"]
    launcher.signal(signal.SIGKILL)
    eventually(lambda: all(has_ended(child.pid) for child in children.values()))
    assert [job["name"] for job in daemon.status()["jobs"]] == list(flags[1:])


def test_a_job_that_still_has_a_trainer_outlasts_the_sweep(start_daemon, attach):
    daemon = start_daemon()
    engine = attach(Language(), make_config(zerod={"address": daemon.address, "job": "run"}))
    why = job_cleanup.delete_jobs(
        zeroctl_command(daemon.address), "run", force=False, timeout_s=0.1
    )
    assert "still has a save or a trainer" in why
    torch.testing.assert_close(engine.full_state_dict(), Language().state_dict())


def test_a_job_that_is_taken_up_outlasts_the_sweep(start_daemon, attach, launch, monkeypatch):
    daemon, (last,) = start_daemon(), launch(1)
    settings = {"address": daemon.address, "job": "run"}
    last.call(remote.start, **settings)

    def take_it_up(_):
        last.call(remote.close)
        attach(Language(), make_config(zerod=settings))

    monkeypatch.setattr(job_cleanup, "time", SimpleNamespace(monotonic=lambda: 0, sleep=take_it_up))
    why = job_cleanup.delete_jobs(zeroctl_command(daemon.address), "run", force=False)
    assert why == "another launch has taken it up" and daemon.job()["name"] == "run"


def test_all_gpus_are_used_and_given_to_the_daemon(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    gpus = [(f"GPU-{index}", f"pci-{index}") for index in range(3)]
    monkeypatch.setattr(node_plan._native, "cuda_gpus", lambda: gpus)
    monkeypatch.setattr(torch.version, "hip", None)
    assert planned(SCRIPT).trainers == 3
    assert planned(SCRIPT, ZEROD_DEVICE="cpu").trainers == 1

    path = write_config(tmp_path, {"train_batch_size": "auto", "zerod": {"gpu_memory": "1GiB"}})
    two = planned("--num_gpus=2", SCRIPT, "--deepspeed", path, CUDA_VISIBLE_DEVICES="5,3,1")
    assert two.daemon_flags == [f"--gpu-memory={2**30}", "--gpu=GPU-0,GPU-1"]
    assert two.environment["CUDA_VISIBLE_DEVICES"] == "5,3"

    write_config(tmp_path, {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}})
    flags = planned(SCRIPT, f"--deepspeed_config={path}").daemon_flags
    assert flags == ["--near-gpu=pci-0,pci-1,pci-2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["missing.py"], "does not exist"),
        (["--module", "--no_python", "train"], "keep one"),
        (["--num_nodes=2", SCRIPT], "run the launcher on each"),
        (["--node_rank=1", SCRIPT], "--num_nodes is 1"),
        (["--address=unix:unused", "--nvme-dir=.", SCRIPT], "--nvme-dir is for the launcher's own"),
        ([SCRIPT, "--deepspeed_config", "missing.json"], "cannot read the configuration"),
    ],
)
def test_a_wrong_launch_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        planned(*arguments)


@pytest.mark.parametrize("flag", ["--include=localhost:0", "--hostfile", "--bind_cores_to_rank"])
def test_deepspeeds_other_flags_are_refused(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        planned(flag, SCRIPT)
    assert f"DeepSpeed's {flag.partition('=')[0]} is not supported: " in capsys.readouterr().err
