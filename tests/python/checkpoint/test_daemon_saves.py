"""Saves that no trainer asks for: periodic ones, and zeroctl's."""

import pytest

import zerod
from checkpoint_files import manifest_of, names_in
from oracle import DECAY, Language, assert_same, make_config, run_steps
from processes import eventually


def test_periodic_saves_keep_the_newest_and_spare_the_users(tmp_path, caplog):
    periodic = {"checkpoint": {"dir": tmp_path, "every_steps": 2, "keep": 2}}
    config = make_config(scheduler=DECAY, train_batch_size=4, zerod=periodic)
    engine, *_ = zerod.initialize(model=Language(), config=config)
    run_steps(engine, range(3))
    engine.save_checkpoint(tmp_path, "mine")
    run_steps(engine, range(3, 8))
    masters, lr = engine.full_state_dict(), engine.get_lr()
    engine.close()
    assert names_in(tmp_path) == ["global_step6", "global_step8", "latest", "mine"]

    engine, *_ = zerod.initialize(model=Language(seed=1), config=config)
    engine.load_checkpoint(tmp_path, "mine", load_module_only=True)
    run_steps(engine, range(1))
    assert "has not resumed one" in caplog.text
    engine.load_checkpoint(tmp_path)
    assert (engine.global_steps, engine.global_samples, engine.get_lr()) == (8, 32, lr)
    assert_same(engine.full_state_dict(), masters)
    engine.close()


def test_periodic_saves_spare_what_was_asked_for_or_renamed(tmp_path):
    periodic = {"checkpoint": {"dir": tmp_path, "every_steps": 1, "keep": 1}}
    engine, *_ = zerod.initialize(model=Language(), config=make_config(zerod=periodic))
    run_steps(engine, range(1))
    eventually((tmp_path / "latest").exists)
    (tmp_path / "global_step1").rename(tmp_path / "milestone")
    run_steps(engine, range(1, 2))
    engine.save_checkpoint(tmp_path, client_state={"mine": True})
    asked_for = manifest_of(tmp_path / "global_step2")
    run_steps(engine, range(2, 4))
    engine.close()
    assert names_in(tmp_path) == ["global_step2", "global_step4", "latest", "milestone"]
    assert manifest_of(tmp_path / "global_step2") == asked_for


def test_periodic_saves_need_a_checkpoint_root(attach, tmp_path):
    config = make_config(zerod={"checkpoint": {"dir": str(tmp_path), "every_steps": 1}})
    with pytest.raises(zerod.ConfigError, match="not under a --checkpoint-root"):
        attach(Language(), config)


@pytest.mark.parametrize("writer", ["zeroctl", "daemon"])
def test_zeroctl_saves_a_job_that_has_no_trainers(attach, start_daemon, tmp_path, writer):
    daemon = start_daemon(*(["--checkpoint-root", tmp_path] if writer == "daemon" else []))
    config = make_config(scheduler=DECAY, zerod={"address": daemon.address, "job": "j"})
    engine = attach(Language(), config)
    run_steps(engine, range(2))
    masters = engine.full_state_dict()
    engine.close()
    assert daemon.zeroctl("checkpoint", "j", tmp_path).stdout == f"saved {tmp_path}/global_step2\n"
    assert f"last checkpoint: {tmp_path}/global_step2" in daemon.zeroctl("status").stdout
    again = daemon.zeroctl("checkpoint", "j", tmp_path)
    assert again.returncode == 1 and "--force" in again.stderr
    assert daemon.zeroctl("checkpoint", "j", tmp_path, "--force").returncode == 0
    assert "there is no job 'k'" in daemon.zeroctl("checkpoint", "k", tmp_path).stderr
    eventually(lambda: daemon.job()["snapshots"] == 0)
    resumed = attach(Language(seed=1), make_config(scheduler=DECAY))
    resumed.load_checkpoint(tmp_path)
    assert resumed.get_lr() == engine.get_lr()
    assert_same(resumed.full_state_dict(), masters)


def test_a_daemon_follows_no_link_out_of_its_root(attach, start_daemon, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    daemon = start_daemon("--checkpoint-root", tmp_path / "root")
    (tmp_path / "root" / "t").symlink_to(tmp_path / "elsewhere")
    engine = attach(Language(), make_config(zerod={"address": daemon.address}))
    with pytest.raises(zerod.CheckpointError, match="is a link"):
        engine.save_checkpoint(tmp_path / "root", "t")
    assert names_in(tmp_path / "elsewhere") == []
