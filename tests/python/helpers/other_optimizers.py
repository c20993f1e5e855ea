"""Optimizers that the daemons have no rule for. Each function makes one for a model."""

from collections import deque
from types import SimpleNamespace

import torch
from torch import optim


class SignWithMemory(optim.Optimizer):
    """A user's class, with a counter of its own, and state that is not only tensors."""

    def __init__(self, parameters, lr=1e-2):
        super().__init__(parameters, {"lr": lr})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    state = self.state[parameter]
                    state["recent"] = [*state.get("recent", [])[-1:], parameter.grad.clone()]
                    state["sum"] = state.get("sum", 0.0) + float(parameter.grad.abs().mean())
                    direction = (sum(state["recent"]) / state["sum"]).tanh()
                    parameter.sub_(direction, alpha=group["lr"] / self.calls)


class Limited(optim.SGD):
    """Its tensors depend on each other, but only when the gradient is large."""

    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.05)
        super().step()


class Peculiar(optim.Optimizer):
    """Has an object, a deque and a bound method, and limits its whole gradient from step 7 on."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.clock, self.rates = SimpleNamespace(ticks=0), deque([1.0], maxlen=2)
        self.update = self._descend

    def step(self, closure=None, boost=1.0):
        self.clock.ticks += 1
        self.rates.append(self.rates[0] * 0.9)
        with torch.enable_grad():
            loss = 1.0 if closure is None else closure()
        if self.clock.ticks > 6:
            torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        self.update(0.01 * boost * loss * self.rates[-1])
        return 7

    def _descend(self, rate):
        for each in self.param_groups[0]["params"]:
            if each.grad is not None:
                each.data.sub_(each.grad, alpha=rate * getattr(each, "_rate", 1))


class Renamed(optim.AdamW):
    def __init__(self, parameters):
        super().__init__(parameters, lr=1e-2, eps=1e-4)


def of_torch(name, **options):
    def make(model):
        return getattr(optim, name)(model.parameters(), **options)

    return make


def muon_and_adamw(model):
    matrices = [each for each in model.parameters() if each.dim() == 2]
    others = [each for each in model.parameters() if each.dim() != 2]
    # These gradients have a low rank. Five iterations would magnify their rounding to bf16 until
    # one last bit moved PyTorch's own result by 2%.
    muon = optim.Muon(matrices, lr=1e-2, ns_steps=2)
    return [muon, optim.AdamW(others, lr=1e-2, eps=1e-4)]


def _transformers(model):
    from transformers.optimization import Adafactor

    return Adafactor(model.parameters(), beta1=0.5)


def _bitsandbytes(model):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(model.parameters(), lr=1e-2, eps=1e-4, min_8bit_size=256)


def _torchao(model):
    from torchao.optim import AdamW8bit

    torch.compiler.set_stance("force_eager")  # Compiling its step takes a minute.
    return AdamW8bit(model.parameters(), lr=1e-2, eps=1e-4)


def _schedule_free(model):
    import schedulefree

    return schedulefree.AdamWScheduleFree(model.parameters(), lr=1e-2, eps=1e-4, warmup_steps=2)


def _prodigy(model):
    import prodigyopt

    return prodigyopt.Prodigy(model.parameters(), d0=1e-3, eps=1e-4)


MAKERS = {
    "Adadelta": of_torch("Adadelta"),
    "Adafactor": of_torch("Adafactor"),
    "Adamax": of_torch("Adamax", eps=1e-4),
    "ASGD": of_torch("ASGD", lr=0.1, t0=2),
    "NAdam": of_torch("NAdam", eps=1e-4),
    "RAdam": of_torch("RAdam", lr=0.1),
    "Rprop": of_torch("Rprop"),
    "Muon": muon_and_adamw,
    "transformers": _transformers,
    "bitsandbytes": _bitsandbytes,
    "torchao": _torchao,
    "schedule-free": _schedule_free,
    "Prodigy": _prodigy,
    "own": lambda model: SignWithMemory(model.parameters()),
    "limited": lambda model: Limited(model.parameters(), lr=1.0, momentum=0.5),
}
COUPLED = {"Prodigy", "limited"}


def make(name, model):
    return MAKERS[name](model)
