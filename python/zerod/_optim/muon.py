"""DeepSpeed's Muon: orthogonalised momentum for matrices, and AdamW for all other tensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Optimizer

from zerod._optim.combined import Combined

_COEFFICIENTS = 3.4445, -4.775, 2.0315
_ITERATIONS = 5


class Muon(Optimizer):
    """A filter counts as a matrix of its outputs, and a 3-D tensor as a stack of matrices."""

    def __init__(self, params: Iterable[Any], lr: float, momentum: float, weight_decay: float):
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            lr, share = group["lr"], 1 - group["momentum"]
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(parameter)
                direction = state["momentum_buffer"].lerp_(gradient, share).lerp(gradient, share)
                update = _orthogonalise(direction.flatten(1) if direction.dim() > 3 else direction)
                scale = max(1, update.shape[-2] / update.shape[-1]) ** 0.5
                parameter.mul_(1 - lr * group["weight_decay"])
                parameter.add_(update.reshape(parameter.shape), alpha=-lr * scale)


def muon_with_adamw(model: nn.Module, parameters: list[Any], params: dict[str, Any]) -> Optimizer:
    """`parameters` holds tensors or groups, and `params` is the configuration's."""
    names = {id(parameter): name.lower() for name, parameter in model.named_parameters()}

    def is_matrix(parameter: torch.Tensor) -> bool:
        name = names.get(id(parameter), "")
        is_hidden = "embed" not in name and "lm_head" not in name
        return bool(getattr(parameter, "use_muon", parameter.dim() >= 2 and is_hidden))

    matrices, others = [], []
    for group in parameters if isinstance(parameters[0], dict) else [{"params": parameters}]:
        given = group["params"]
        given = [given] if isinstance(given, torch.Tensor) else list(given)
        if own := [parameter for parameter in given if is_matrix(parameter)]:
            matrices.append(group | {"params": own})
        if own := [parameter for parameter in given if not is_matrix(parameter)]:
            others.append(group | {"params": own})
    decay, members = params.get("weight_decay", 0.0), list[Optimizer]()
    if matrices:
        lr = params.get("muon_lr", params.get("lr", 0.02))
        members.append(Muon(matrices, lr, params.get("momentum", 0.95), decay))
    if others:
        lr = params.get("adam_lr", params.get("lr", 3e-4))
        betas, eps = params.get("betas", (0.9, 0.95)), params.get("eps", 1e-10)
        members.append(AdamW(others, lr, betas, eps, decay))
    return Combined(members)


def _orthogonalise(matrices: torch.Tensor) -> torch.Tensor:
    """Runs the Newton-Schulz iteration, which brings the singular values near to 1."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return _orthogonalise(matrices.mT).mT
    # Most CPUs multiply bfloat16 far more slowly than float32.
    values: torch.Tensor = matrices if matrices.is_cpu else matrices.bfloat16()
    values = values / (values.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = values @ values.mT
        values = linear * values + (cubic * gram + quintic * gram @ gram) @ values
    return values
