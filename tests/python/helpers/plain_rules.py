"""Lion and LAMB in plain PyTorch, as their papers and the manual define them."""

import math

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr, betas=(0.9, 0.999), weight_decay=0):
        super().__init__(parameters, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in (p for p in group["params"] if p.grad is not None):
                average = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
                direction = (beta1 * average + (1 - beta1) * weight.grad).sign()
                weight -= group["lr"] * (direction + group["weight_decay"] * weight)
                average.lerp_(weight.grad, 1 - beta2)


class Lamb(torch.optim.Optimizer):
    def __init__(self, parameters, lr, eps=1e-8, weight_decay=0, min_coeff=0.01, max_coeff=10):
        bounds = min_coeff, max_coeff
        super().__init__(
            parameters, {"lr": lr, "eps": eps, "decay": weight_decay, "bounds": bounds}
        )

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None):
                state = self.state[weight]
                state["step"] = step = state.get("step", 0) + 1
                state["first"] = 0.9 * state.get("first", 0) + 0.1 * weight.grad
                state["second"] = 0.999 * state.get("second", 0) + 0.001 * weight.grad**2
                direction = state["first"] / (state["second"].sqrt() + group["eps"])
                direction += group["decay"] * weight
                norms = weight.double().norm(), direction.double().norm()
                trust = float((norms[0] / norms[1]).clamp(*group["bounds"])) if all(norms) else 1
                correction = math.sqrt(1 - 0.999**step) / (1 - 0.9**step)
                weight -= group["lr"] * correction * trust * direction


# The configuration's name and arguments, and the class that is to give the same.
RULES = {
    # With so short a memory, the largest exp_avg_sq soon differs from the present one.
    "AdamW": ({"betas": (0.9, 0.5), "weight_decay": 0.1, "amsgrad": True}, torch.optim.AdamW),
    "Lion": ({"lr": 1e-3, "betas": (0.9, 0.99), "weight_decay": 0.1}, Lion),
    "Adagrad": (
        {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.01},
        torch.optim.Adagrad,
    ),
    "RMSprop": (
        {"eps": 1e-4, "weight_decay": 0.1, "momentum": 0.5, "centered": True},
        torch.optim.RMSprop,
    ),
    "Lamb": ({"lr": 0.05, "eps": 1e-5, "weight_decay": 0.1, "max_coeff": 2}, Lamb),
}
