"""benchmarks/gpu_step.py: its rehearsal on the CPU, and the rules by which it judges a run."""

import math
import os
import re
import sys
from dataclasses import replace

import pytest
import torch

import process_tree
from deployed import CHECKOUT
from gpu_step_cases import CASES, CLIP, Result, problems, ratios
from llama import SHAPES, Llama
from process_tree import Failure
from processes import has_ended, run

LOSSES = [10.0, 9.0, 8.0, 7.0]


def rehearse(*arguments):
    return run(sys.executable, CHECKOUT / "benchmarks/gpu_step.py", "--rehearse", *arguments)


def test_zerod_pytorch_and_deepspeed_agree_in_a_rehearsal():
    """The cases with offload are left out, since DeepSpeed would compile for a minute."""
    ended = rehearse("--cases", "stage3", "lora")
    assert ended.returncode == 0, ended.stdout + ended.stderr
    compared = re.findall(r"(\S+): zerod's step over (\w+)'s: \d", ended.stdout)
    assert compared == [("stage3", "pytorch"), ("stage3", "zero3"), ("lora", "pytorch")]
    assert ended.stdout.count("differ by at most") == 3


def test_a_system_that_fails_is_a_row_and_the_next_one_runs():
    ended = rehearse("--cases", "gpu-tier", "--zerod", '{"transport": "pigeon"}')
    assert ended.returncode == 1
    assert re.search(r"^  pytorch +\d", ended.stdout, re.MULTILINE), ended.stdout
    assert re.search(r"FAILED gpu-tier: zerod: .*ConfigError.*pigeon", ended.stdout)
    assert "zerod's step over pytorch's: not measured" in ended.stdout


def test_a_process_that_outlasts_its_limit_is_ended_with_its_descendants():
    script = "setsid sleep 100 & echo $!; wait"
    failure = process_tree.run(["sh", "-c", script], os.environ, limit_s=2)
    assert failure.reason == "stopped after 2 s"
    assert has_ended(int(failure.output))


def test_a_killed_process_is_taken_to_have_run_out_of_memory():
    assert "out of memory" in process_tree.run(["sh", "-c", "kill -9 $$"], os.environ, 60).reason


@pytest.mark.parametrize("shape, published", [("1B", 1_235_814_400), ("3B", 3_212_749_824)])
def test_the_models_have_as_many_parameters_as_llamas(shape, published):
    with torch.device("meta"):
        model = Llama(SHAPES[shape])
    assert sum(parameter.numel() for parameter in model.parameters()) == published


def result(step_s=1.0, **changes):
    sizes = dict.fromkeys(["host_bytes", "gpu_bytes", "tensor_bytes"], 1)
    sound = Result("GPU", 8192, LOSSES, [2 * CLIP], [[step_s, 0, 0]], 1.0, **sizes, tier="gpu")
    return replace(sound, **changes)


@pytest.mark.parametrize(
    "ours, problem",
    [
        (result(losses=[10.0, 9.1, 8.1, 6.9]), None),
        (result(losses=[10.0, 10.0, 9.0, 8.0]), "differ by 33.3%"),
        (result(losses=[10.0, math.nan, 8.0, 7.0]), "differ by inf%"),
        (result(norms=[2 * CLIP, CLIP / 2]), "not every timed step was clipped"),
        (result(tier="cpu"), "on the cpu tier"),
        (Failure("stopped after 90 s"), "zerod: stopped after 90 s"),
    ],
    ids=["rounding", "a step late", "not a number", "unclipped", "tier", "failure"],
)
def test_what_makes_a_run_unfit_to_compare(ours, problem):
    found = problems(CASES["gpu-tier"], {"zerod": ours, "pytorch": result()}, on_gpu=True)
    assert [problem in each for each in found] == ([True] if problem else [])


def test_losses_that_agree_but_do_not_fall_prove_nothing():
    outcomes = dict.fromkeys(["zerod", "pytorch"], result(losses=[10.0] * 4))
    assert "fell by only" in problems(CASES["gpu-tier"], outcomes, on_gpu=True)[0]


@pytest.mark.parametrize(
    "case, verdict", [("offload", "1.0: met"), ("offload-clipped", "0.7: missed")]
)
def test_each_ratio_is_held_against_its_target(case, verdict):
    outcomes = {"zerod": result(0.8), "zero2": result(2.0), "reflow": result(1.0)}
    assert ratios(CASES[case], outcomes, has_targets=True) == [
        "zerod's step over zero2's: 0.400 (target at most 0.5: met)",
        f"zerod's step over reflow's: 0.800 (target at most {verdict})",
    ]
