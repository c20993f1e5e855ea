"""How examples/demo.py starts its daemons."""

import json
import os
import runpy

from deployed import CHECKOUT, output
from processes import BIN


def test_daemons_that_cannot_use_the_gpu_start_without_it(monkeypatch, capfd):
    monkeypatch.setenv("PATH", str(BIN), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with runpy.run_path(CHECKOUT / "examples/demo.py")["two_daemons"](gpus=1) as addresses:
        status = json.loads(output(BIN / "zeroctl", "--address", addresses[0], "status", "--json"))
    assert {daemon["address"] for daemon in status["daemons"]} == set(addresses)
    printed = capfd.readouterr()
    assert "--gpu" in printed.err and "the state stays in main memory" in printed.out
