"""The GPU bundle's `run`, with shell scripts in the place of Python and of the programs."""

import os
import re
import shutil

import pytest

from deployed import CHECKOUT
from gpu_step_cases import CASES
from processes import run
from trainers import against_target


@pytest.fixture
def run_bundle(tmp_path):
    """Takes what some of the programs do. The others succeed."""
    shutil.copy(CHECKOUT / "scripts/gpu-bundle-run", tmp_path / "run")
    (tmp_path / "bin").mkdir()

    def start(*parts, limit_s=570, **scripts):
        for name in ("python3", "cuda_kernels_test", "gpu_kernels_bench", "compute-sanitizer"):
            (program := tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{scripts.get(name, '')}\n")
            program.chmod(0o755)
        environ = {"PATH": os.environ["PATH"], "LIMIT_S": str(limit_s)}
        ended = run(tmp_path / "run", *parts, cwd=tmp_path, env=environ)
        return ended.returncode, ended.stdout.partition("== summary")[2]

    return start


def test_three_commands_run_every_case_of_the_benchmark(run_bundle):
    status, summary = run_bundle("first", "second", "third")
    assert status == 0
    assert {*CASES, "kernels", "tests"} <= set(re.findall(r"^(\S+) +\d+ s  ok", summary, re.M))


def test_the_summary_names_a_missed_target_and_a_failure(run_bundle):
    missed, met = (against_target(what, 2, at_most) for what, at_most in [("a", 1), ("b", 3)])
    benchmark = f'[ "$1" != benchmarks/gpu_step.py ] || printf "%s\\n" "{missed}" "{met}"'
    status, summary = run_bundle(python3=benchmark, cuda_kernels_test="exit 3")
    assert status == 1 and missed in summary and met not in summary
    assert re.search(r"kernels .* FAILED: exit status 3\n(.*\n)*tests .* ok", summary)


def test_a_part_for_which_no_time_is_left_fails(run_bundle):
    status, summary = run_bundle("kernels", limit_s=30)
    assert status == 1 and "NOT RUN" in summary
