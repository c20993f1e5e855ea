"""The script that the trainers run, and the same training in plain PyTorch."""

import faulthandler
import logging
import os
import signal
import time
from contextlib import suppress

import torch
from torch import nn

import zerod
from nemesis.history import Step, report
from oracle import Oracle, make_config

SAMPLES, BATCH, MICRO = 176, 16, 4
SAVE_EVERY_STEPS = 10
# The large epsilon keeps rounding errors from growing over thousands of steps.
_ADAMW = {"lr": 1e-3, "eps": 1e-3, "weight_decay": 0.1}
_GAMMA = 0.998


class Regressor(nn.Module):
    """Has a tensor of two chunks, and a buffer that remembers every step."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.wide = nn.Linear(12, 512), nn.Linear(512, 560)
        self.last = nn.Linear(560, 4)
        self.register_buffer("seen", torch.zeros(16))

    def forward(self, batch):
        self.seen += batch.mean(0) / 1000
        inputs, targets = batch.to(self.last.bias.dtype).split([12, 4], dim=1)
        outputs = self.last(self.wide(self.first(inputs).tanh()).tanh())
        return (outputs - targets).float().square().mean()

    def edit(self):
        self.wide.weight.data.clamp_(-0.04, 0.04)


def _samples():
    return torch.randn(SAMPLES, 16, generator=torch.Generator().manual_seed(1))


def _config(workload, settings):
    scheduler = {"type": "ExponentialLR", "params": {"gamma": _GAMMA}}
    config = make_config(workload.stage, optimizer=("AdamW", _ADAMW), scheduler=scheduler)
    del config["gradient_accumulation_steps"]
    config |= {"train_batch_size": BATCH, "train_micro_batch_size_per_gpu": MICRO}
    if workload.stage == 3:
        config["zero_optimization"]["param_persistence_threshold"] = 1000
    if workload.is_bf16_on_nvme:
        config["zero_optimization"]["offload_optimizer"] = {"device": "nvme"}
        config["bf16"] = {"enabled": True}
    # A team cannot be deterministic, but the sum of two ranks is the same in either order.
    members = {"team": "world"} if workload.is_team else {"elastic": True, "deterministic": True}
    config["zerod"] = {
        "job": "nemesis",
        "transport": workload.transport,
        "overlap_step": workload.overlaps,
        "loader": {"shuffle": False, "workers": workload.loader_workers},
        **members,
        **settings,
    }
    return config


def train(_, directory, name, workload, settings, last_step=None):
    """Returns the weights of `last_step`. Without one it goes on for ever, at an easy pace."""
    os.chdir(directory)
    with open(f"{name}.log", "a") as log:
        os.dup2(log.fileno(), 2)
    handler = logging.StreamHandler(open(2, "w", closefd=False))  # noqa: SIM115
    logging.basicConfig(level="INFO", format="%(asctime)s %(message)s", handlers=[handler])
    faulthandler.register(signal.SIGUSR1, file=2)
    model = Regressor()
    engine, _, loader, _ = zerod.initialize(
        model=model, training_data=_samples(), config=_config(workload, settings)
    )
    for batch in loader.until(last_step or 2**62):
        if workload.edits_weights:
            model.edit()
        engine.backward(engine(batch))
        if last_step is None:
            time.sleep(0.03)  # Within the step, so that most faults meet an open one.
        called_s = time.monotonic()
        result = engine.step()
        if result is None or result.outcome == "void":
            continue
        report(directory, Step(name, result.step, result.grad_norm, called_s, time.monotonic()))
        if workload.saves_by_itself and result.step % 4 == 0:
            with suppress(zerod.CheckpointError):  # A fault may fail a save.
                engine.save_checkpoint(directory / "own-saves", "newest", wait=False)
    weights = engine.full_state_dict()
    engine.close()
    return weights


def distance_from_pytorch(workload, steps, weights):
    """As `Oracle.error` measures it. PyTorch has no rule for buffers, so they are left out."""
    oracle = Oracle(
        Regressor(),
        lambda model: torch.optim.AdamW(model.parameters(), **_ADAMW),
        dtype=torch.bfloat16 if workload.is_bf16_on_nvme else None,
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(oracle.optimizer, _GAMMA)
    batches = _samples().split(BATCH)
    for step in range(steps):
        if workload.edits_weights:
            oracle.master.edit()
        oracle.step(batches[step % len(batches)].split(MICRO))
        scheduler.step()
    return oracle.error(weights | {"seen": oracle.master.seen.zero_()})
