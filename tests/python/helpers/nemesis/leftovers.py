"""Finds what a job or a cluster has left behind. Each function yields descriptions."""

import os
from contextlib import suppress
from pathlib import Path

import psutil


def in_daemons(servers):
    """Once the only job is deleted, the daemons hold nothing."""
    status = servers.status()
    if status is None:
        yield "no coordinator answers"
        return
    yield from (f"the job {job['name']}" for job in status["jobs"])
    for daemon in status["daemons"]:
        if used := daemon["memory_used_bytes"]:
            yield f"{used} bytes of memory in the daemon at {daemon['address']}"
    for name in sorted(servers.daemons & set(servers.running)):
        for held in sorted(_unlinked_files(servers.running[name].pid)):
            yield f"{'shared memory' if 'memfd:' in held else 'the file'} {held} in daemon {name}"


def _unlinked_files(pid):
    """Those that a process has mapped or open. All of zerod's shared memory is of this kind."""
    process = Path(f"/proc/{pid}")
    names = {line.split(maxsplit=5)[-1] for line in (process / "maps").read_text().splitlines()}
    for descriptor in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            names.add(os.readlink(descriptor))
    # A build that is installed during the run unlinks the program itself.
    program = os.readlink(process / "exe")
    return {name for name in names if name.endswith(" (deleted)") and name != program}


def on_daemons_disks(directory):
    for path in sorted(directory.glob("?/*/**/*")):
        if path.is_file() and path.name not in ("daemon", "lock"):
            yield f"the file {path.relative_to(directory)}"


def among_checkpoints(directory, keep):
    """Interrupted saves are cleared away, and old checkpoints are pruned."""
    names = sorted(path.name for path in directory.glob("*") if path.name != "latest")
    if len(names) > keep:
        yield f"{', '.join(names)} in {directory.name}, which should keep {keep}"


def in_etcd(etcd):
    """Once the daemons have stopped too, only the cluster's identity and its history are left."""
    for key in sorted(set(etcd.keys()) - {"/zerod/cluster", "/zerod/sequence"}):
        if not key.startswith("/zerod/history/"):
            yield f"the etcd key {key}"


def processes(directory):
    """Daemons and trainers work in the episode's directory, and so do even their orphans."""
    for process in psutil.process_iter(["cwd", "name"]):
        if process.info["cwd"] == str(directory):
            yield f"the process {process.pid} ({process.info['name']})"
