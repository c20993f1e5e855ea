"""What the daemon makes of its host: cgroups, and file systems that lack something."""

import fcntl
import os
import re
import shutil

import pytest
import torch

import zerod
from checkpoint_files import read_slot
from heavy import MIB, NVME, Heavy
from oracle import assert_same, make_config, train
from processes import BIN, run

UNLIMITED = 9223372036854771712
JOB = "slurm/uid_1/job_2"
# For each host: /proc/self/cgroup; each mount's root, directory, type and options; and the files.
CGROUPS = {
    "version 1, nested": (
        f"4:memory:/{JOB}/step_0\n2:cpu,cpuacct:/{JOB}/step_0\n1:cpuset:/\n0::/\n",
        [("/", "memory", "cgroup", "rw,memory"), ("/", "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct")],
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            f"memory/{JOB}/memory.limit_in_bytes": 1000 * MIB,
            f"memory/{JOB}/step_0/memory.limit_in_bytes": UNLIMITED,
            "memory/slurm/uid_3/memory.limit_in_bytes": 10 * MIB,
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            f"cpu,cpuacct/{JOB}/cpu.cfs_quota_us": 50000,
            f"cpu,cpuacct/{JOB}/cpu.cfs_period_us": 100000,
        },
    ),
    "version 1, within a container": (
        "4:memory,cpu:/docker/abc/inner\n",
        [("/docker/abc", "both", "cgroup", "rw,memory,cpu")],
        {
            "both/memory.limit_in_bytes": 2000 * MIB,
            "both/inner/memory.limit_in_bytes": 1000 * MIB,
            "both/inner/cpu.cfs_quota_us": 100000,
            "both/inner/cpu.cfs_period_us": 100000,
        },
    ),
    "version 1, limited above the container": (
        "4:memory:/\n2:cpu:/\n",
        [("/", "memory", "cgroup", "rw,memory"), ("/", "cpu", "cgroup", "rw,cpu")],
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            "memory/memory.stat": f"rss 0\nhierarchical_memory_limit {1000 * MIB}",
            "cpu/cpu.cfs_quota_us": 100000,
            "cpu/cpu.cfs_period_us": 100000,
        },
    ),
    "version 2, with memory.high": (
        "0::/system.slice/zerod.service\n",
        [("/", "unified", "cgroup2", "rw")],
        {
            "unified/system.slice/memory.max": 2000 * MIB,
            "unified/system.slice/memory.high": 1000 * MIB,
            "unified/system.slice/cpu.max": "100000 100000",
            "unified/system.slice/zerod.service/memory.max": "max",
            "unified/system.slice/zerod.service/memory.high": "max",
            "unified/system.slice/zerod.service/cpu.max": "max 100000",
        },
    ),
}


@pytest.mark.parametrize("host", CGROUPS)
def test_the_defaults_follow_the_tightest_cgroup(start_daemon, tmp_path, capfd, host):
    if run("unshare", "--mount", "true").returncode != 0:
        pytest.skip("this user may not make mount namespaces")
    own, mounts, files = CGROUPS[host]
    for name, value in files.items():
        (file := tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{value}\n")
    (tmp_path / "cgroup").write_text(own)
    (tmp_path / "mountinfo").write_text(
        "".join(
            f"37 36 0:33 {root} {tmp_path}/fs/{directory} rw shared:9 - {kind} {kind} {options}\n"
            for root, directory, kind, options in mounts
        )
    )
    pose = 'for f in cgroup mountinfo; do mount --bind "$0/$f" /proc/$$/$f || exit; done; exec "$@"'
    start_daemon(prefix=["unshare", "--mount", "sh", "-c", pose, tmp_path]).stop()
    assert re.search(r"\b800(\.0)? MiB, 1 threads", capfd.readouterr().err)


def test_the_lock_of_a_state_directory_holds_under_the_rules_of_nfs(start_daemon, disk):
    flags = ["--state-dir", disk.path / "state"]
    start_daemon(*flags, env=disk.environ()).stop()
    start_daemon(*flags, env=disk.environ())  # This one finds the lock's file there.
    second = run(BIN / "zerod", "--listen", "127.0.0.1:0", *flags, env=disk.environ())
    assert second.returncode == 1 and "another daemon is using" in second.stderr


def test_a_state_directory_that_cannot_be_locked_is_refused(disk):
    flags = ["--listen", "127.0.0.1:0", "--state-dir", disk.path]
    result = run(BIN / "zerod", *flags, env=disk.environ(locks=False))
    assert result.returncode == 1
    assert "No locks available; the state directory needs a file system with" in result.stderr


def write_calls(pid):
    with open(f"/proc/{pid}/io") as file:
        return int(re.search(r"syscw: (\d+)", file.read())[1])


def test_without_fallocate_no_file_is_written_block_by_block(attach, start_daemon, disk, tmp_path):
    flags = ["--memory", "64MiB", "--nvme-dir", tmp_path / "nvme"]
    daemon = start_daemon(*flags, "--checkpoint-root", tmp_path, env=disk.environ(fallocate=False))
    engine = attach(
        Heavy(4), make_config(zero_optimization=NVME, zerod={"address": daemon.address})
    )
    (state,) = (file.stat() for file in (tmp_path / "nvme").iterdir())
    assert state.st_blocks * 512 < state.st_size
    train(engine, [1.0])
    before = write_calls(daemon.process.pid)
    engine.save_checkpoint(tmp_path, "t")
    blocks = sum(file.stat().st_size for file in (tmp_path / "t").iterdir()) // 4096
    assert write_calls(daemon.process.pid) - before < blocks / 4
    assert_same(read_slot(tmp_path / "t", "master"), engine.full_state_dict())


def test_space_that_sparse_state_files_will_take_is_not_free(attach, start_daemon, tmp_path):
    daemon = start_daemon("--memory", "64MiB", "--nvme-dir", tmp_path)
    config = make_config(zero_optimization=NVME, zerod={"address": daemon.address})
    with open(tmp_path / "zerod-of-another-daemon.state", "wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        os.truncate(file.fileno(), shutil.disk_usage(tmp_path).total)
        with pytest.raises(zerod.ConfigError, match=r"it needs .* which has 0 B\w* free"):
            attach(torch.nn.Linear(2, 2), config)
    assert attach(torch.nn.Linear(2, 2), config).global_steps == 0
