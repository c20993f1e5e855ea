"""The same programs and package where no GPU is to be had, or none is wanted."""

import os
import re

import pytest

import processes
import zerod
from harness import Oracle, check_engine, config_for, route, tiny, tokens, train_beside


@pytest.mark.parametrize("stage", [2, 3], ids="stage{}".format)
def test_gpt2_on_the_cpu_with_a_private_daemon(stage):
    model = tiny()
    reference = Oracle(model, device="cpu")
    config = config_for(stage=stage, zerod={"device": "cpu"})
    engine, *_ = zerod.initialize(model=model, config=config)
    try:
        train_beside(engine, reference, range(3), lambda *seed: tokens(*seed, device="cpu"))
        check_engine(engine, reference)
        assert route(engine) == ("cpu", "shm")
    finally:
        engine.close()


def test_zeroctl_reaches_a_daemon(start_daemon):
    daemon = start_daemon()
    assert [each["address"] for each in daemon.status()["daemons"]] == [daemon.address]


def test_the_gpu_flag_without_a_driver_or_a_device_is_a_clear_error():
    command = processes.BIN / "zerod", "--listen", "127.0.0.1:0", "--gpu", "0"
    result = processes.run(*command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, timeout=20)
    assert result.returncode in (1, 2) and not result.stdout
    assert "--gpu" in result.stderr
    assert re.search("driver|device|CUDA|GPU", result.stderr), result.stderr
