"""The nvme tier, on io_uring and on the threads that serve where that is blocked."""

import os
import shutil
import tempfile

import pytest

import disk_faults
import remote
import zerod
from checkpoint_files import names_in
from heavy import NVME, Heavy
from oracle import Language, Oracle, assert_same, make_config, tokens, train
from processes import eventually, together
from zerod import _native


@pytest.fixture(params=["io_uring", "pread"])
def nvme_daemon(request, start_daemon, disk, capfd):
    def start(memory="56MiB"):
        disks = [disk.path / "a", disk.path / "b"]
        environ = disk.environ(io_uring=request.param == "io_uring")
        daemon = start_daemon("--memory", memory, "--nvme-dir", *disks, env=environ)
        log = capfd.readouterr().err
        if request.param == "io_uring" and "io_uring is not available" in log:
            pytest.skip("this machine has no io_uring")
        assert f"the nvme tier uses {request.param}" in log
        return daemon

    return start


def on_nvme(daemon, **more):
    return make_config(zero_optimization=NVME, zerod={"address": daemon.address}, **more)


@pytest.mark.parametrize(
    "memory, settings",
    [
        ("56MiB", {}),
        ("56MiB", {"bf16": {"enabled": True}}),
        ("100MiB", {"optimizer": ("SGD", {"lr": 0.1, "momentum": 0.9})}),
    ],
    ids=["fp32", "bf16", "sgd, partly cached"],
)
def test_results_are_those_of_the_cpu_tier(attach, nvme_daemon, disk, memory, settings):
    engines = [
        attach(Heavy(12), config)
        for config in (make_config(**settings), on_nvme(nvme_daemon(memory), **settings))
    ]
    for batches in ([1.0], [0.5, -2.0], [float("nan")], [3.0]):
        assert train(engines[0], batches) == train(engines[1], batches)
    assert_same(*(engine.full_state_dict() for engine in engines))
    assert_same(*(engine.module.state_dict() for engine in engines))
    first, second = (file.stat() for file in disk.path.rglob("*.state"))
    assert first.st_size == pytest.approx(second.st_size, rel=0.05)
    assert first.st_blocks * 512 >= first.st_size > 12e6 * 6
    engines[1].close()
    eventually(lambda: not list(disk.path.rglob("*.state")))


def test_several_trainers_match_pytorch(nvme_daemon, launch):
    oracle, trainers = Oracle(Language()), launch(2)
    config = make_config(zero_optimization=NVME)
    together(trainers, remote.start, config, address=nvme_daemon("66MiB").address)
    for step in range(3):
        together(trainers, remote.step, step)
        oracle.step([tokens(step, rank) for rank in range(2)])
    assert oracle.error(trainers[1].call(remote.masters)) < 1e-5


def test_a_state_file_that_is_cut_ends_the_job_clearly(attach, nvme_daemon, disk):
    daemon = nvme_daemon()
    engine = attach(Heavy(12), on_nvme(daemon))
    train(engine, [1.0])
    with pytest.raises(zerod.ZerodError, match=rf"cannot read {disk.path}/./zerod-.*\.state"):
        for _ in range(3):
            for file in disk.path.rglob("*.state"):
                os.truncate(file, 0)
            engine.full_state_dict()
    assert train(attach(Heavy(1), on_nvme(daemon)), [1.0]).outcome == "applied"


def threaded_daemon(start_daemon, disk):
    flags = ["--memory", "56MiB", "--nvme-dir", disk.path, "--log-level", "error"]
    return start_daemon(*flags, env=disk.environ(io_uring=False))


def test_short_reads_and_writes_are_completed(attach, start_daemon, disk):
    engines = attach(Heavy(6)), attach(Heavy(6), on_nvme(threaded_daemon(start_daemon, disk)))
    disk.arm(disk_faults.SHORT, disk_faults.READS | disk_faults.WRITES)
    for batch in (1.0, 2.0):
        assert train(engines[0], [batch]) == train(engines[1], [batch])
    assert_same(*(engine.full_state_dict() for engine in engines))
    assert disk.struck() > 100


@pytest.mark.parametrize("kinds", [disk_faults.READS, disk_faults.WRITES], ids=["read", "write"])
@pytest.mark.parametrize("after", [0, 30, 90])
def test_an_io_error_ends_the_job_and_no_step_is_wrong(attach, start_daemon, disk, kinds, after):
    daemon = threaded_daemon(start_daemon, disk)
    healthy, engine = attach(Heavy(6)), attach(Heavy(6), on_nvme(daemon))
    disk.arm(disk_faults.ERROR, kinds, after)
    with pytest.raises(zerod.ZerodError, match=rf"{disk.path}/zerod-.*: Input/output error"):
        for step in range(10):
            assert train(engine, [step + 1.0]) == train(healthy, [step + 1.0])
            assert_same(engine.module.state_dict(), healthy.module.state_dict())
    eventually(lambda: not daemon.status()["jobs"] and not names_in(disk.path))


def test_a_private_daemon_takes_nvme_path(tmp_path, caplog):
    offload = {"device": "nvme", "nvme_path": str(tmp_path / "new")}
    zero = {"stage": 2, "offload_optimizer": offload, "offload_param": offload}
    model = Language()
    oracle = Oracle(model)
    engine, *_ = zerod.initialize(model=model, config=make_config(zero_optimization=zero))
    train(engine, [tokens(0)])
    oracle.step([tokens(0)])
    assert oracle.error(engine.full_state_dict()) < 1e-5
    assert "nvme tier, 4.7 MiB of disk" in caplog.text and len(names_in(tmp_path / "new")) == 1
    engine.close()
    assert names_in(tmp_path / "new") == []


def test_only_a_dead_daemons_files_are_swept(attach, start_daemon, tmp_path):
    (tmp_path / "mine.state").touch()
    daemons = [start_daemon("--nvme-dir", tmp_path) for _ in range(2)]
    engines = [attach(Language(), on_nvme(daemon)) for daemon in daemons]
    daemons[0].process.kill()
    daemons[0].process.wait(60)
    assert len(names_in(tmp_path)) == 3
    start_daemon("--nvme-dir", tmp_path)
    assert len(names_in(tmp_path)) == 2 and "mine.state" in names_in(tmp_path)
    assert train(engines[1], [tokens(0)]).outcome == "applied"


def test_files_in_memory_count_against_the_budget(attach, start_daemon):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        daemon = start_daemon("--memory", "56MiB", "--nvme-dir", directory)
        with pytest.raises(zerod.ZerodError, match=f"{directory} is in memory.*--memory"):
            attach(Heavy(12), on_nvme(daemon))
        assert not os.listdir(directory)
        engine = attach(Language(), on_nvme(daemon))
        assert train(engine, [tokens(0, 0)]).outcome == "applied"
        engine.close()
        eventually(lambda: not daemon.status()["daemons"][0].get("memory_used_bytes"))


def test_a_cluster_without_disks_refuses_the_tier(attach):
    with pytest.raises(zerod.ConfigError, match="no daemon was started with --nvme-dir"):
        attach(Language(), make_config(zero_optimization=NVME))


def test_a_job_too_large_for_the_disk_is_refused_with_the_numbers(start_daemon, tmp_path):
    daemon = start_daemon("--nvme-dir", tmp_path, "--memory", "64GiB")
    elements = shutil.disk_usage(tmp_path).total // 8
    with pytest.raises(
        zerod.ConfigError, match=rf"needs .* in {tmp_path}, which has .* free.*add a disk"
    ):
        _native.Trainer(  # No trainer could hold this model.
            tensors=[("w", [], _native.Kind.TRAINABLE, "float32", [elements], 0)],
            rules=[("adam", ["exp_avg", "exp_avg_sq"])],
            address=daemon.address,
            job="j",
            ephemeral=True,
            launch="",
            elastic=False,
            rank=0,
            min_trainers=1,
            step_timeout_s=60,
            transport=_native.Transport.auto,
            settings="",
            group_settings="",
            tier=_native.Tier.nvme,
            periodic_save=None,
            team="",
            team_size=0,
        )
    eventually(lambda: not names_in(tmp_path))
