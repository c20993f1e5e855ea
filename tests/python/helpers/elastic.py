"""A run on zerod's loader, and the ways in which the tests disturb it."""

import logging
import os

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import remote
import zerod
from oracle import DECAY, make_config
from processes import Daemon, eventually, free_ports

SAMPLES, BATCH, MICRO = 45, 10, 2  # An epoch ends with a step of 2, 2 and 1.


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return index, torch.full((16,), index / SAMPLES) + torch.randn(16) / 10


class Restless(nn.Module):
    """Has dropout, statistics, a tensor of several chunks, one that gets two gradients, and one
    that often gets none."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.wide = nn.Linear(16, 40_000)
        self.norm = nn.BatchNorm1d(8)
        self.twice = nn.Linear(8, 8)
        self.rare = nn.Parameter(torch.ones(8))

    def forward(self, batch):
        indexes, values = batch
        hidden = nn.functional.dropout(self.wide(values.to(self.rare.dtype)), 0.1)
        hidden = self.norm(hidden.unflatten(1, (8, -1))).square().mean(2) + self.norm.running_mean
        for _ in range(2):
            hidden = checkpoint(self.twice, hidden, use_reentrant=True).tanh()
        hidden = hidden * self.rare if indexes[0] % 3 == 0 else hidden
        return (hidden.float().sum(1) - indexes / SAMPLES).square().mean()


class Tally(nn.Module):
    """Under plain SGD, each use of a sample lowers its element by 1 / the step's samples."""

    def __init__(self):
        super().__init__()
        self.uses = nn.Parameter(torch.zeros(SAMPLES))

    def forward(self, batch):
        return self.uses[batch[0]].mean()


def loader_config(stage=2, **more):
    config = make_config(stage, scheduler=DECAY | {"params": {"gamma": 0.97}}, **more)
    del config["gradient_accumulation_steps"]
    if stage == 3:
        config["zero_optimization"] |= {"param_persistence_threshold": 100}
    return config | {"train_batch_size": BATCH, "train_micro_batch_size_per_gpu": MICRO}


def tally_config(**more):
    config = loader_config(optimizer=("SGD", {"lr": 1}), clip=0, **more)
    del config["scheduler"]
    return config


def start(state, config, model=Restless, **settings):
    state.log = remote.Recorder()
    logging.getLogger("zerod").addHandler(state.log)
    state.model, config = model(), config | {"zerod": settings}
    state.engine, _, state.loader, _ = zerod.initialize(
        model=state.model, training_data=Noisy(), config=config
    )


def train_until(state, step, trap=None):
    """`trap` is a step, and a signal that this process sends itself within that one's backward."""
    outcomes = []
    for batch in state.loader.until(step):
        loss = state.engine(batch)
        if trap is not None and state.engine.global_steps >= trap[0]:
            number, trap = trap[1], None
            spring_in_backward(state.model.wide.weight, number)
        state.engine.backward(loss)
        if (result := state.engine.step()) is not None:
            outcomes.append(result.outcome)
    return outcomes


def train_through(state, step, trap=None, **settings):
    """Joins, and then trains without a pause."""
    if settings:
        start(state, **settings)
    return train_until(state, step, trap)


def spring_in_backward(parameter, number):
    """This parameter's gradient comes last, so the others have been pushed by then."""

    def spring(_):
        hook.remove()
        os.kill(os.getpid(), number)

    hook = parameter.register_hook(spring)


def undisturbed(launch, address, config, steps, model=Restless, **settings):
    (trainer,) = launch(1)
    trainer.call(start, config, model, address=address, **settings)
    trainer.call(train_until, steps)
    masters = trainer.call(remote.masters)
    trainer.call(remote.close)
    return masters


class Cluster:
    """Daemons that have state directories and fixed addresses, so that they can be restarted."""

    def __init__(self, directory, *flags):
        self.directory, self.flags = directory, flags
        self.daemons, self._addresses = {}, {}

    @property
    def coordinator(self):
        return self.daemons["a"]

    def start(self, name, *more, env=None):
        """The coordinator is "a"."""
        if name not in self._addresses:
            self._addresses[name] = f"127.0.0.1:{free_ports(1)[0]}"
        flags = [
            "--state-dir",
            self.directory / name,
            "--nvme-dir",
            self.directory / f"{name}-nvme",
        ]
        flags += ["--checkpoint-root", self.directory, *self.flags, *more]
        flags += ["--join", self._addresses["a"]] if name != "a" else []
        self.daemons[name] = Daemon(*flags, listen=self._addresses[name], env=env)
        return self.daemons[name]

    def stop(self, name):
        assert self.daemons.pop(name).stop() == 0

    def kill(self, name):
        daemon = self.daemons.pop(name)
        daemon.process.kill()
        daemon.stop()

    def await_job(self, condition):
        return eventually(lambda: condition(job := self.coordinator.job()) and job)

    def close(self):
        for name in list(self.daemons):
            self.kill(name)
