"""Turns the tasks that Slurm's `srun` or MPI's `mpirun` started into the ranks of a launch."""

import os
import re
import socket
import struct
import zlib
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass

from zerod.errors import ConfigError

DEFAULT_PORT = 29500
# Below the ports that the kernel hands out, and apart from PyTorch's default.
_PORTS = range(20000, 29000)
# Slurm numbers a batch script and the shell of `salloc` as steps from here on.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
# Each MPI's names for the rank, the size, the rank on the host, and the size on the host.
_MPI_VARIABLES = (
    [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    [f"MV2_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
)
_MPI_LAUNCH_VARIABLES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "MPIRUN_ID")


@dataclass(frozen=True)
class Task:
    """This process's place among those that were started with it."""

    rank: int
    count: int
    local_rank: int | None
    local_count: int | None
    launch_id: str  # It is the same in all tasks of a launch. It may be empty.
    first_host: str  # Rank 0's, if Slurm names it.
    is_of_mpi: bool


def export_task(
    environ: MutableMapping[str, str], port: int = DEFAULT_PORT, group_size: int | None = None
) -> None:
    """Adds the variables that torchrun would have set, if this process is one of several tasks.

    Variables that are set already stay. Unless `port` is the default, it becomes MASTER_PORT.
    `group_size` is that of the default process group, if the script has started it.
    """
    if environ.get("RANK") and environ.get("WORLD_SIZE"):
        return
    task = find_task(environ)
    if task is None or task.count == 1:
        return
    if (group_size or integer(environ, "WORLD_SIZE", task.count)) != task.count:
        return
    if integer(environ, "RANK", task.rank) != task.rank:
        raise ConfigError(
            f"RANK is {environ['RANK']}, but this is task {task.rank} of {task.count}: unset RANK, "
            "or set WORLD_SIZE too"
        )
    if port == DEFAULT_PORT and task.launch_id:  # Several launches may share a host.
        port = _PORTS[zlib.crc32(task.launch_id.encode()) % len(_PORTS)]
    found: dict[str, object] = {
        "RANK": task.rank,
        "WORLD_SIZE": task.count,
        "LOCAL_RANK": task.local_rank,
        "LOCAL_WORLD_SIZE": task.local_count,
    }
    if group_size is None:
        found["MASTER_ADDR"] = environ.get("MASTER_ADDR") or _master_host(task)
        found["MASTER_PORT"] = port
    for name, value in found.items():
        if value is not None and not environ.get(name):
            environ[name] = str(value)


def find_task(environ: Mapping[str, str]) -> Task | None:
    """MPI comes first, since `mpirun` in an allocation starts its own helpers with `srun`."""
    of_slurm = _slurm_task(environ)
    for rank, count, local_rank, local_count in _MPI_VARIABLES:
        if not environ.get(count):
            continue
        place = integer(environ, rank, 0), integer(environ, count, 1)
        if of_slurm and (of_slurm.rank, of_slurm.count) == place and not environ.get(local_count):
            break  # These are the variables of `srun --mpi=pmi2`.
        if place[1] > 1 and not environ.get(rank):
            raise ConfigError(f"{count} is {place[1]}, but {rank} is not set")
        local = [
            integer(environ, n, 0) if environ.get(n) else None for n in (local_rank, local_count)
        ]
        launch_id = _mpi_launch_id(environ, is_on_one_host=local[1] == place[1])
        host = _first_host(environ.get("SLURM_JOB_NODELIST", ""))
        return Task(*place, local[0], local[1], launch_id, host, is_of_mpi=True)
    return of_slurm


def integer(environ: Mapping[str, str], name: str, default: int) -> int:
    try:
        return int(environ.get(name) or default)
    except ValueError:
        raise ConfigError(f'{name} is "{environ[name]}": expected a whole number') from None


def _slurm_task(environ: Mapping[str, str]) -> Task | None:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, so only the step's variables count."""
    step = integer(environ, "SLURM_STEP_ID", 0)
    is_shell = step >= _FIRST_SPECIAL_STEP or _is_in_pty_shell(environ)
    if is_shell or not (environ.get("SLURM_STEP_NUM_TASKS") and environ.get("SLURM_PROCID")):
        return None
    count = integer(environ, "SLURM_STEP_NUM_TASKS", 1)
    # "4(x2),3" stands for 4, 4, 3.
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    on_nodes = [int(tasks) for tasks, nodes in counts for _ in range(int(nodes or 1))]
    node = integer(environ, "SLURM_NODEID", 0)
    return Task(
        rank=integer(environ, "SLURM_PROCID", 0),
        count=count,
        local_rank=integer(environ, "SLURM_LOCALID", 0),
        local_count=on_nodes[node] if node < len(on_nodes) else None,
        launch_id=f"{job}.{step}" if (job := environ.get("SLURM_JOB_ID")) else "",
        first_host=_first_host(environ.get("SLURM_STEP_NODELIST", "")),
        is_of_mpi=False,
    )


def _is_in_pty_shell(environ: Mapping[str, str]) -> bool:
    """Whether the shell of `srun --pty`, which is task 0 of its step, has started this process.

    A further `srun` from that shell, or from that of `salloc`, hands SLURM_PTY_PORT on to its own
    tasks. But those have no terminal.
    """
    is_task_itself = integer(environ, "SLURM_TASK_PID", 0) == os.getpid()
    if "SLURM_PTY_PORT" not in environ or integer(environ, "SLURM_PROCID", 0) or is_task_itself:
        return False
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _first_host(nodes: str) -> str:
    """Returns the first host of a list such as "rack[1-2]-gpu[03,07-09],login"."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).partition(",")[0]


def _mpi_launch_id(environ: Mapping[str, str], is_on_one_host: bool) -> str:
    for name in _MPI_LAUNCH_VARIABLES:
        if environ.get(name):
            return environ[name]
    if not is_on_one_host:
        return ""
    # MPICH has no such name, but one process has made the PMI sockets of all tasks on a host.
    try:
        with socket.fromfd(int(environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as pmi:
            peer = pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3i"))
    except (KeyError, OSError, ValueError):
        return ""
    return f"pid {struct.unpack('3i', peer)[0]}"


def _master_host(task: Task) -> str:
    if task.local_count == task.count:
        return "127.0.0.1"
    if task.is_of_mpi and (host := _ask_mpi(task)):
        return host
    if task.first_host:
        return task.first_host
    raise ConfigError(
        f"this is task {task.rank} of {task.count}, but nothing says where task 0 runs: set "
        f"MASTER_ADDR to its host{', or install mpi4py' * task.is_of_mpi}; or set WORLD_SIZE=1 "
        "for tasks that each train alone"
    )


def _ask_mpi(task: Task) -> str:
    """Returns rank 0's host, if mpi4py is installed. All tasks call it."""
    try:
        from mpi4py import MPI
    except ImportError:
        return ""
    world = MPI.COMM_WORLD
    if world.Get_size() != task.count:  # It was built for another MPI.
        return ""
    return str(world.bcast(socket.gethostname(), root=0))
