"""Runs the programs of unedited/ under zerod and under DeepSpeed."""

import json
import os
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from llamas import VOCABULARY, distance, make_model
from processes import free_ports, run

PROGRAMS = Path(__file__).with_name("unedited")
STAND_IN = [sys.executable, "-m", "zerod", "run", "--"]
SETTINGS = {
    f"stage{stage}-{'bf16' if bf16 else 'fp32'}": {"stage": stage, "bf16": bf16}
    for stage in (2, 3)
    for bf16 in (False, True)
}


def torchrun(ranks=2):
    place = ["--master-addr", "127.0.0.1", "--master-port", str(free_ports(1)[0])]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *place]


def save_base(folder, **sizes):
    """Saves a small model, with a tokenizer whose words are numbers."""
    ends = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    names = [*ends.values(), *map(str, range(len(ends), VOCABULARY))]
    vocabulary = {name: i for i, name in enumerate(names)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **ends).save_pretrained(folder)
    make_model(initializer_range=0.2, **sizes).save_pretrained(folder)


def run_command(command, folder, status=0):
    """Returns what it has printed."""
    environ = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    environ |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HOME": str(folder / "cache")}
    if not torch.cuda.is_available():
        environ |= {"DS_ACCELERATOR": "cpu", "PYTHONPATH": str(PROGRAMS / "without_gpu")}
    done = run(*map(str, command), env=environ, cwd=folder, timeout=900)
    (folder / "output.txt").write_text(output := done.stdout + done.stderr)
    assert done.returncode == status, output[-8000:]
    return output


def run_program(launcher, program, cases, folder, **sizes):
    """Returns what rank 0 saw in each case."""
    save_base(folder / "base", **sizes)
    (folder / "cases.json").write_text(json.dumps(cases))
    run_command([*launcher, PROGRAMS / f"with_{program}.py", folder], folder)
    return {name: torch.load(folder / name / "seen.pt", weights_only=True) for name in cases}


def assert_same(seen, expected, tolerance):
    """`seen` may be of the last steps only. The weights' error is relative to their size."""
    for key in expected.keys() - {"weights", "logs"}:
        assert len(seen[key]) >= len(expected[key]) / 2, key
        last = expected[key][-len(seen[key]) :]
        assert seen[key] == pytest.approx(last, rel=tolerance, abs=tolerance / 10), key
    zeros = {name: torch.zeros_like(each) for name, each in expected["weights"].items()}
    assert distance(seen["weights"], expected["weights"], zeros) <= tolerance


def compare_with_deepspeed(program, cases, folder, launcher=torchrun):
    ours = run_program([*STAND_IN, *launcher()], program, cases, folder / "zerod")
    peer_cases = {name: case | {"resumes": False} for name, case in cases.items()}
    theirs = run_program(launcher(), program, peer_cases, folder / "deepspeed")
    for name, case in cases.items():
        print("Comparing", name)
        assert "zerod" in ours[name]["version"] and "zerod" not in theirs[name]["version"]
        whole, expected = ours[name]["whole"], theirs[name]["whole"]
        assert len(whole["loss"]) == len(expected["loss"])
        assert_same(whole, expected, 0.03 if case["bf16"] else 1e-4)
        assert_same(ours[name]["resumed"], whole, 4e-3 if case["bf16"] else 1e-6)
