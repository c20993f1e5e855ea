"""What the programs of this folder share. They are written for DeepSpeed, and never import zerod.

Each is started as `PROGRAM FOLDER`, runs the cases of FOLDER/cases.json one after another, and
leaves what rank 0 saw in the case's own folder.
"""

import json
import os
import sys
from pathlib import Path

import deepspeed
import torch
from torch import nn

FOLDER = Path(sys.argv[-1])
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STEPS, SAVED_STEP = 6, 3


def run_cases(run):
    """`run(case, folder, resumes)` returns what it saw. A resumed run starts from a saved step."""
    for name, case in json.loads((FOLDER / "cases.json").read_text()).items():
        seen = {"version": deepspeed.__version__, "whole": run(case, FOLDER / name, False)}
        if case.get("resumes", True):
            seen["resumed"] = run(case, FOLDER / name, True)
        if RANK == 0:
            (FOLDER / name).mkdir(exist_ok=True)
            torch.save(seen, FOLDER / name / "seen.pt")
    if "zerod" not in deepspeed.__version__:
        # A rank of DeepSpeed itself can abort while Python shuts down right after a collective.
        # Only its results are compared, so it skips the shutdown. zerod must still exit cleanly.
        sys.stdout.flush()
        os._exit(0)


def zero_section(stage):
    return {
        "stage": stage,
        "reduce_bucket_size": 5000,
        "allgather_bucket_size": 5000,
        "stage3_param_persistence_threshold": 40,
        "stage3_gather_16bit_weights_on_model_save": True,
    }


def make_perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 4))


def make_rows():
    """Each rank takes four of them in a step, so an epoch has three steps."""
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(12 * RANKS, 8, generator=generator)
    return torch.utils.data.TensorDataset(inputs, inputs[:, :4] * inputs[:, 4:])


def whole_weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {
            name: each.detach().float().cpu().clone() for name, each in model.named_parameters()
        }


def reset_accelerate():
    from accelerate import state
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()
    unset_hf_deepspeed_config()
