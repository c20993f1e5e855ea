"""What the flags, the environment and the script's configuration ask of this node."""

import argparse
import ipaddress
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from zerod import _native
from zerod._base.logs import log
from zerod._config.checking import Settings
from zerod._config.config import credential_files
from zerod._config.credentials import VARIABLES, CredentialFiles
from zerod._config.reading import read
from zerod._launch.private_daemon import gpu_flags
from zerod._launch.ranks import route_to
from zerod.errors import ConfigError, ZerodError

_DEFAULT_PORT = 29500
_DAEMON_FLAGS = ("memory", "gpu_memory", "nvme_dir", "checkpoint_root")


@dataclass(frozen=True)
class Place:
    """This node's place among the others. Both hosts are IP addresses."""

    rank: int
    count: int
    master_host: str
    master_port: int  # 0 for a free one.
    host: str


@dataclass(frozen=True)
class NodePlan:
    place: Place
    trainers: int
    max_restarts: int
    program: list[str]
    script_arguments: list[str]
    passes_local_rank: bool
    environment: dict[str, str]  # What the trainers get beyond the launcher's own.
    overrides: dict[str, str]  # The address and the job that the user has asked for, by variable.
    has_read_config: bool
    address: str | None  # The user's own daemons, if there are any.
    credential_files: CredentialFiles  # The credentials for those daemons.
    job: str | None
    daemon_flags: list[str]


def plan_node(flags: argparse.Namespace, environ: Mapping[str, str]) -> NodePlan:
    script = flags.script[flags.script[:1] == ["--"] :]
    program = _program(flags, script)
    settings = _settings(file := flags.config or _config_among(script[1:]))
    if device := environ.get("ZEROD_DEVICE"):
        settings.override("zerod.device", device, "ZEROD_DEVICE")
    asked = {
        "ZEROD_ADDRESS": flags.address or environ.get("ZEROD_ADDRESS"),
        "ZEROD_JOB": flags.job or environ.get("ZEROD_JOB"),
    }
    address = asked["ZEROD_ADDRESS"] or settings["zerod.address"]
    place = _place(flags)
    gpus = 0 if settings["zerod.device"] == "cpu" else torch.cuda.device_count()
    trainers = flags.num_gpus or gpus or 1
    if 0 < gpus < trainers:
        log.warning("%d trainers will share %d GPUs", trainers, gpus)
    if address:
        _refuse_daemon_flags(flags, address)
    for variable, path in VARIABLES.items():
        if value := environ.get(variable):
            settings.override(path, value, variable)
    return NodePlan(
        place=place,
        trainers=trainers,
        max_restarts=flags.max_restarts,
        program=program,
        script_arguments=script[1:],
        passes_local_rank=not flags.no_local_rank,
        environment=_environment(place, trainers, gpus, environ),
        overrides={name: value for name, value in asked.items() if value},
        has_read_config=bool(file),
        address=address,
        credential_files=credential_files(settings),
        job=asked["ZEROD_JOB"] or settings["zerod.job"],
        daemon_flags=[] if address else _daemon_flags(flags, settings, min(gpus, trainers)),
    )


def _program(flags: argparse.Namespace, script: list[str]) -> list[str]:
    if not script:
        raise ConfigError("name a script: python -m zerod launch [FLAG ...] SCRIPT [ARGUMENT ...]")
    name = script[0]
    if flags.module and flags.no_python:
        raise ConfigError("--module and --no_python are both given; keep one")
    if flags.module:
        return [sys.executable, "-u", "-m", name]
    if flags.no_python and not shutil.which(name):
        raise ConfigError(f"{name} is not a program that can be run")
    if not flags.no_python and not os.path.exists(name):
        raise ConfigError(f"the script {name} does not exist")
    return [name] if flags.no_python else [sys.executable, "-u", name]


def _config_among(arguments: list[str]) -> str | None:
    """--deepspeed is a switch in DeepSpeed's scripts, and names the file in Hugging Face's."""
    found = None
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=False):
        flag, equals, value = argument.partition("=")
        path = value if equals else following
        if flag in ("--deepspeed_config", "--deepspeed-config", "--deepscale_config") or (
            flag == "--deepspeed" and path.endswith("json") and os.path.isfile(path)
        ):
            found = path
    return found


def _settings(path: str | None) -> Settings:
    """Checks only the sections that concern a daemon. A script may yet complete the others."""
    document = read(path) if path else {}
    return Settings({name: document.get(name) for name in ("zerod", "zero_optimization")})


def _place(flags: argparse.Namespace) -> Place:
    count, rank = flags.num_nodes or 1, flags.node_rank or 0
    if count > 1 and (flags.node_rank is None or not flags.master_addr):
        raise ConfigError(
            f"--num_nodes is {count}: nothing is started on other hosts, so run the launcher on "
            "each, with its own --node_rank, and node 0's address as --master_addr"
        )
    if rank >= count:
        raise ConfigError(f"--node_rank is {rank}, but --num_nodes is {count}")
    name = flags.master_addr or "127.0.0.1"
    port = flags.master_port or (_DEFAULT_PORT if count > 1 else 0)
    try:
        host, master_host = route_to(name, port or _DEFAULT_PORT)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--master_addr is {name}: {error}") from None
    if count > 1 and _is_loopback(master_host) and name not in ("localhost", master_host):
        raise ConfigError(
            f"--master_addr is {name}, which is {master_host} here; give an IP address of node 0 "
            "that the other nodes reach"
        )
    return Place(rank, count, master_host, port, host)


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def _environment(
    place: Place, trainers: int, gpus: int, environ: Mapping[str, str]
) -> dict[str, str]:
    added = {"LOCAL_SIZE": trainers, "CROSS_RANK": place.rank, "CROSS_SIZE": place.count}
    if trainers > 1 and "OMP_NUM_THREADS" not in environ:
        added["OMP_NUM_THREADS"] = max(1, len(os.sched_getaffinity(0)) // trainers)
    variables = {name: str(value) for name, value in added.items()}
    if trainers < gpus:
        name = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in environ else "CUDA_VISIBLE_DEVICES"
        visible = environ[name].split(",") if name in environ else list(map(str, range(gpus)))
        variables[name] = ",".join(visible[:trainers])
    return variables


def _refuse_daemon_flags(flags: argparse.Namespace, address: str) -> None:
    for name in _DAEMON_FLAGS:
        if getattr(flags, name):
            raise ConfigError(
                f"--{name.replace('_', '-')} is for the launcher's own daemon, but it starts "
                f"none, as it was given the address {address}"
            )


def _daemon_flags(flags: argparse.Namespace, settings: Settings, gpus: int) -> list[str]:
    def zero(key: str) -> Any:
        return settings[f"zero_optimization.{key}"]

    sections = ["offload_optimizer"] + ["offload_param"] * (zero("stage") == 3)
    on_disk = [section for section in sections if zero(f"{section}.device") == "nvme"]
    paths = [path for section in on_disk if (path := zero(f"{section}.nvme_path"))]
    nvme_dirs = flags.nvme_dir or paths[:1]
    if on_disk and not nvme_dirs:
        raise ConfigError(
            f'zero_optimization.{on_disk[0]}.device is "nvme", but it has no nvme_path; name a '
            "directory there, or with --nvme-dir"
        )
    offloads = on_disk or zero("offload_optimizer.device") != "none" or zero("cpu_offload")
    found = _identify(gpus)
    holds_state = bool(found) and not offloads
    if flags.gpu_memory and not holds_state:
        log.info("--gpu-memory has no effect: no state will be on a GPU")
    values = {
        "memory": [flags.memory],
        "nvme-dir": nvme_dirs,
        "checkpoint-root": [*flags.checkpoint_root, settings["zerod.checkpoint.dir"]],
        "gpu-memory": [holds_state and (flags.gpu_memory or settings["zerod.gpu_memory"])],
    }
    chosen = [f"--{name}={value}" for name, some in values.items() for value in some if value]
    return chosen + gpu_flags(found, holds_state)


def _identify(gpus: int) -> dict[str, str]:
    """Returns the first GPUs' PCI addresses, by UUID, without making a CUDA context.

    It is empty where the gpu tier cannot work; the trainers then tell why.
    """
    try:
        return {} if torch.version.hip or gpus == 0 else dict(_native.cuda_gpus()[:gpus])
    except ZerodError:
        return {}
