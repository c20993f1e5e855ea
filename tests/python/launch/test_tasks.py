"""Launches by Slurm, by MPI, and by a torchrun that restarts its trainers."""

import fcntl
import os
import signal
import socket
import sys
import termios
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import remote
import zerod
from oracle import Language, Oracle, tokens
from processes import TIMEOUT_S, eventually, free_ports, together
from zerod._launch.tasks import export_task

BATCH_SCRIPT = {
    "SLURM_JOB_ID": "77",
    "SLURM_JOB_NODELIST": "gpu[07-08]",
    "SLURM_NTASKS": "2",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
}


def srun(rank, count=2, **more):
    step = {"PROCID": rank, "LOCALID": rank, "STEP_ID": 0, "STEP_NUM_TASKS": count}
    step |= {"STEP_NODELIST": "gpu07", "STEP_TASKS_PER_NODE": count, **more}
    return BATCH_SCRIPT | {f"SLURM_{name}": str(value) for name, value in step.items()}


def open_mpi(rank, local_count=2, prefix="OMPI"):
    values = {"RANK": rank, "SIZE": 2, "LOCAL_RANK": rank % local_count, "LOCAL_SIZE": local_count}
    return {f"{prefix}_COMM_WORLD_{name}": str(value) for name, value in values.items()}


def mvapich(rank):
    return open_mpi(rank, prefix="MV2")


def mpich(rank):
    own = str(rank)
    return {"PMI_RANK": own, "PMI_SIZE": "2", "MPI_LOCALRANKID": own, "MPI_LOCALNRANKS": "2"}


def exported(environ, *arguments):
    """What is added to `environ`, which must keep the values that it has."""
    export_task(after := dict(environ), *arguments)
    assert environ.items() <= after.items()
    return {name: value for name, value in after.items() if name not in environ}


def become(state, rank, environ):
    state.rank = rank
    os.environ.update(environ, GLOO_SOCKET_IFNAME="lo")


def place(state):
    ranks = torch.tensor([state.engine.global_rank + 1])
    dist.all_reduce(ranks)
    return state.engine.global_rank, state.engine.world_size, os.environ["LOCAL_RANK"], int(ranks)


def assert_train_together(trainers, **settings):
    together(trainers, remote.start, **settings)
    assert together(trainers, place) == [(0, 2, "0", 3), (1, 2, "1", 3)]
    oracle = Oracle(Language())
    for step in range(2):
        together(trainers, remote.step, step)
        oracle.step([tokens(step, 0), tokens(step, 1)])
    assert oracle.error(trainers[1].call(remote.masters)) < 1e-4


@pytest.mark.parametrize("variables", [srun, open_mpi, mvapich, mpich])
def test_tasks_train_one_model(launch, variables):
    trainers, (port,) = launch(2, alone=True), free_ports(1)
    for rank, trainer in enumerate(trainers):
        trainer.call(become, rank, variables(rank) | {"MASTER_PORT": str(port)})
    assert_train_together(trainers)


def _place_in_hugging_face(_, kind, directory):
    if kind == "Accelerator":
        made = zerod.hf.Accelerator(cpu=True)
        return made.process_index, made.num_processes
    made = zerod.hf.TrainingArguments(output_dir=directory, use_cpu=True)
    return made.process_index, made.world_size


@pytest.mark.parametrize("kind", ["Accelerator", "TrainingArguments"])
def test_hugging_face_sees_the_tasks_as_ranks(launch, tmp_path, kind):
    trainers, (port,) = launch(2, alone=True), free_ports(1)
    for rank, trainer in enumerate(trainers):
        trainer.call(become, rank, srun(rank) | {"MASTER_PORT": str(port)})
    assert together(trainers, _place_in_hugging_face, kind, str(tmp_path)) == [(0, 2), (1, 2)]


def _start_group(_, port):
    zerod.init_distributed("gloo", distributed_port=port)
    return dist.get_rank(), dist.get_world_size(), os.environ["MASTER_PORT"]


def test_init_distributed_joins_the_tasks_on_the_port_that_it_is_given(launch):
    trainers, (port,) = launch(2, alone=True), free_ports(1)
    for rank, trainer in enumerate(trainers):
        trainer.call(become, rank, srun(rank))
    assert together(trainers, _start_group, port) == [(0, 2, str(port)), (1, 2, str(port))]


@pytest.mark.parametrize(
    "environ",
    [
        BATCH_SCRIPT,
        srun(0, count=1),
        srun(0, STEP_ID=0xFFFFFFFA),
        srun(1) | {"WORLD_SIZE": "1"},
        srun(1) | {"RANK": "5", "WORLD_SIZE": "8"},
        open_mpi(1) | {"RANK": "0", "WORLD_SIZE": "2"},
        srun(1) | {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"},
    ],
    ids=["sbatch", "one", "salloc", "sweep", "torchrun", "by hand", "mpirun -n 1"],
)
def test_these_are_left_as_they_are(environ):
    assert exported(environ) == {}


def _size_under_pty(_, rank, has_terminal, is_task_itself):
    if os.fork() == 0:  # Only a process that leads no group can begin a session.
        size = 0
        try:
            os.setsid()
            if has_terminal:
                fcntl.ioctl(os.openpty()[1], termios.TIOCSCTTY, 0)
            pid = os.getpid() if is_task_itself else os.getppid()
            size = int(exported(srun(rank, PTY_PORT=4000, TASK_PID=pid)).get("WORLD_SIZE", 1))
        finally:
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
            os._exit(size)
    return os.waitstatus_to_exitcode(os.wait()[1])


def test_only_the_shell_of_srun_pty_is_alone(launch):
    """Whatever that shell starts inherits SLURM_PTY_PORT, the tasks of a further srun too."""
    (process,) = launch(1, alone=True)
    assert process.call(_size_under_pty, 0, has_terminal=True, is_task_itself=False) == 1
    assert process.call(_size_under_pty, 0, has_terminal=True, is_task_itself=True) == 2
    assert process.call(_size_under_pty, 0, has_terminal=False, is_task_itself=False) == 2
    assert process.call(_size_under_pty, 1, has_terminal=False, is_task_itself=False) == 2


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("gpu[07-09,12]", "gpu07"),
        ("login,gpu[1-3]", "login"),
        ("rack[2,4]-n[01-02].ib,other[1-2]", "rack2-n01.ib"),
    ],
)
def test_a_step_on_several_nodes(nodes, first):
    more = {"STEP_NODELIST": nodes, "STEP_TASKS_PER_NODE": "4(x2),3,1", "NODEID": 2, "LOCALID": 1}
    pmi2 = {"PMI_RANK": "9", "PMI_SIZE": "12"}
    for environ in (srun(9, 12, **more), srun(9, 12, **more) | pmi2):
        assert exported(environ, 1234) == {
            "RANK": "9",
            "WORLD_SIZE": "12",
            "LOCAL_RANK": "1",
            "LOCAL_WORLD_SIZE": "3",
            "MASTER_ADDR": first,
            "MASTER_PORT": "1234",
        }


def test_tasks_agree_on_a_port_that_other_runs_do_not_use():
    runs = [
        [srun(rank, **more) for rank in range(2)] for more in ({}, {"STEP_ID": 1}, {"JOB_ID": 78})
    ]
    runs += [[open_mpi(rank) | {"PMIX_NAMESPACE": name} for rank in range(2)] for name in "ab"]
    ports = [{exported(environ)["MASTER_PORT"] for environ in run} for run in runs]
    assert all(len(of_run) == 1 for of_run in ports) and len(set.union(*ports)) == len(runs)


def _port_under_mpich(_):
    first, second = socket.socketpair()
    with first, second:
        return exported(mpich(0) | {"PMI_FD": str(first.fileno())})["MASTER_PORT"]


def test_mpichs_runs_are_told_apart_by_the_process_that_made_their_sockets(launch):
    ports = [[each.call(_port_under_mpich) for _ in range(2)] for each in launch(3, alone=True)]
    assert all(first == second for first, second in ports)
    assert len({first for first, _ in ports}) > 1


def test_mpi_on_several_hosts(monkeypatch):
    task = open_mpi(1, local_count=1)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(zerod.ConfigError, match="set MASTER_ADDR to its host, or install mpi4py"):
        exported(task)
    assert exported(task | {"MASTER_ADDR": "given"})["LOCAL_RANK"] == "0"
    # The step is that of mpirun's helpers.
    in_allocation = exported(srun(0, count=3, STEP_NODELIST="gpu08") | task)
    assert (in_allocation["RANK"], in_allocation["MASTER_ADDR"]) == ("1", "gpu07")

    world = SimpleNamespace(Get_size=lambda: 2, bcast=lambda _, root: f"host-of-{root}")
    mpi4py = SimpleNamespace(MPI=SimpleNamespace(COMM_WORLD=world))
    monkeypatch.setitem(sys.modules, "mpi4py", mpi4py)
    assert exported(task)["MASTER_ADDR"] == "host-of-0"


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (srun(1) | {"RANK": "0"}, "RANK is 0, but this is task 1 of 2"),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, "OMPI_COMM_WORLD_RANK is not set"),
        (srun(1, STEP_NODELIST="", STEP_TASKS_PER_NODE=""), "set MASTER_ADDR"),
    ],
)
def test_tasks_that_cannot_find_their_place_do_not_train_alone(environ, message):
    with pytest.raises(zerod.ConfigError, match=message):
        exported(environ)


@pytest.mark.parametrize("restarts", [(1, 0), (0, 0)], ids=["counts differ", "counts are kept"])
def test_a_restart_in_the_store_of_earlier_trainers(launch, restarts):
    """A node counts only its own trainers' failures, and no restart that a new node causes."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=timedelta(seconds=TIMEOUT_S))

    def start(counts):
        trainers = launch(2, alone=True)
        for rank, trainer in enumerate(trainers):
            values = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_PORT": store.port}
            values |= {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_USE_AGENT_STORE": True}
            values |= {"TORCHELASTIC_RESTART_COUNT": counts[rank]}
            trainer.call(become, rank, {name: str(value) for name, value in values.items()})
        return trainers

    together(finished := start((0, 0)), remote.start)
    for trainer in finished:
        trainer.kill()
    # Of the next start only rank 0 comes, and leaves a message that nobody takes.
    keys, (lonely, _) = store.num_keys(), start((0, 0))
    lonely.submit(remote.start, grouped=False)
    eventually(lambda: store.num_keys() > keys + 1)
    lonely.kill()
    assert_train_together(start(restarts), step_timeout_s=20)
