"""A script for DeepSpeed. The tests also run it with the first import changed, and nothing else.

It trains each case of a JSON file, and rank 0 writes what it saw.
"""

import argparse
import json
import sys
from collections import defaultdict, deque
from fractions import Fraction
from pathlib import Path

import deepspeed
import torch
from torch import nn
from torch.nn import functional

VOCABULARY, STEPS, SAVED_STEP = 53, 8, 4


class Model(nn.Module):
    """Has tied and frozen parameters, a buffer, and sizes that two ranks do not divide."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, 15)
        self.block = nn.Sequential(nn.Linear(15, 7), nn.Tanh(), nn.Linear(7, 15))
        self.frozen = nn.Linear(15, 15).requires_grad_(False)
        self.head = nn.Linear(15, VOCABULARY)
        self.head.weight = self.embedding.weight
        self.register_buffer("offset", torch.randn(15))

    def forward(self, tokens, factor=1.0):
        hidden = self.embedding(tokens[:, :-1])
        hidden = self.frozen(hidden + self.block(hidden) + self.offset.to(hidden.dtype))
        logits = self.head(hidden).float().flatten(0, 1)
        return functional.cross_entropy(logits, tokens[:, 1:].flatten()) * factor


def groups_of(model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    biases = [parameter for parameter in trained if parameter.ndim == 1]
    matrices = [parameter for parameter in trained if parameter.ndim > 1]
    return [{"params": matrices}, {"params": biases, "weight_decay": 0.0}]


def batch_of(step, rank, micro):
    generator = torch.Generator().manual_seed(100 * step + 10 * rank + micro)
    return torch.randint(VOCABULARY, (2, 9), generator=generator)


def weights_of(model):
    status = deepspeed.runtime.zero.partition_parameters.ZeroParamStatus
    weights = {}
    for name, parameter in model.named_parameters():
        away = hasattr(parameter, "ds_id") and parameter.ds_status == status.NOT_AVAILABLE
        master = parameter.requires_grad and deepspeed.utils.safe_get_full_fp32_param(parameter)
        if isinstance(master, torch.Tensor):
            weights[name] = master.clone()
            continue
        with deepspeed.zero.GatheredParameters([parameter] if away else [], enabled=away):
            weights[name] = parameter.data.float().clone()
    return weights


def train(case, out):
    model = Model()
    deepspeed.utils.set_z3_leaf_modules(model, [nn.Sequential])
    engine, optimizer, _, _ = deepspeed.initialize(
        model=model, model_parameters=groups_of(model), config=case["config"]
    )
    seen = {"lr": [], "beta1": [], "norm": [], "loss": [], "scale": [], "applied": []}
    seen["facts"] = [
        engine.train_batch_size(),
        engine.train_micro_batch_size_per_gpu(),
        engine.gradient_accumulation_steps(),
        engine.fp16_enabled(),
        engine.bfloat16_enabled(),
        engine.zero_optimization_stage(),
        engine.global_rank,
        engine.local_rank,
        engine.device.type,
        engine.offset.shape,
        [(p.ds_shape, p.ds_numel) for p in engine.module.parameters() if hasattr(p, "ds_id")],
    ]
    share = 0.4 if case.get("twice") else 1.0
    scheduler, last = engine.lr_scheduler, engine.gradient_accumulation_steps() - 1
    if case.get("as_lightning"):
        engine.lr_scheduler = None
    for step in range(case.get("steps", STEPS)):
        seen["lr"].append([group["lr"] for group in optimizer.param_groups])
        seen["beta1"].append(optimizer.param_groups[0].get("betas", [0])[0])
        for micro in range(engine.gradient_accumulation_steps()):
            tokens = batch_of(step, deepspeed.comm.get_rank(), micro).to(engine.device)
            if case.get("as_lightning"):
                engine.set_gradient_accumulation_boundary(micro == last)
            loss = engine(tokens, 1e9 if step in case.get("overflows", []) else share)
            seen["loss"].append(engine.backward(loss).item())
            if case.get("twice"):
                engine.backward(engine(tokens.flip(1), share))
            if case.get("as_lightning") and micro < last:
                continue
            is_boundary = engine.is_gradient_accumulation_boundary()
            engine.step()
            assert is_boundary == (engine.global_steps == step + 1)
        if case.get("as_lightning"):
            scheduler.step()
        seen["applied"].append(engine.was_step_applied())
        seen["norm"].append(float(engine.get_global_grad_norm() or 0))
        seen["scale"].append(optimizer.loss_scale if engine.fp16_enabled() else 1)
        if step + 1 == SAVED_STEP and "save" in case:
            client_state = {"epoch": 3, "args": argparse.Namespace(seed=1)}
            if case.get("pickles"):
                client_state |= {"share": Fraction(1, 3), "out": Path("run")}
                client_state["history"] = defaultdict(list, loss=deque([1.0, 2.0]))
            engine.save_checkpoint(out, client_state=client_state, **case["save"])
    seen["weights"] = weights_of(model)
    seen["counts"] = [engine.global_steps, engine.skipped_steps, engine.global_samples]
    engine.destroy()
    return seen


def follow(case):
    """A schedule alone, on two groups."""
    groups = [{"params": [nn.Parameter(torch.ones(1))], "lr": lr} for lr in (0.5, 0.25)]
    optimizer = torch.optim.Adam(groups)
    schedule = getattr(deepspeed.runtime.lr_schedules, case["type"])(optimizer, **case["params"])
    values = []
    for _ in range(40):
        values += [value for group in groups for value in (group["lr"], *group["betas"])]
        schedule.step()
    return values, schedule.state_dict()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", type=Path)
    parser.add_argument("out", type=Path)
    arguments = deepspeed.add_config_arguments(parser).parse_args()
    deepspeed.init_distributed()
    accelerator = deepspeed.get_accelerator()
    accelerator.set_device(deepspeed.comm.get_local_rank())
    accelerator.manual_seed_all(0)
    seen = {"launch": [accelerator.device_name(), deepspeed.comm.get_world_size()]}
    for name, case in json.loads(arguments.cases.read_text()).items():
        print(name, file=sys.stderr)
        seen[name] = train(case, arguments.out / name) if "config" in case else follow(case)
    if torch.distributed.get_rank() == 0:
        torch.save(seen, arguments.out / "seen.pt")
    torch.distributed.barrier()


if __name__ == "__main__":
    main()
