"""Which of the daemons' rules an optimizer stands for, and with what values."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer

from zerod.errors import ConfigError

Values = dict[str, float | bool]

# A subclass may step differently, and its code does not run on the daemons.
_TORCH_RULES: dict[type, str] = {Adam: "adam", AdamW: "adam", SGD: "sgd", Adagrad: "adagrad"}
# For DeepSpeed's own classes, and ours of the same names.
_NAMED_RULES = {
    "FusedAdam": "adam",
    "DeepSpeedCPUAdam": "adam",
    "FusedLion": "lion",
    "DeepSpeedCPULion": "lion",
    "DeepSpeedCPUAdagrad": "adagrad",
    "FusedLamb": "lamb",
}
SLOTS = {
    "adam": ["exp_avg", "exp_avg_sq"],
    "sgd": ["momentum_buffer"],
    "lion": ["exp_avg"],
    "adagrad": ["sum"],
    "lamb": ["exp_avg", "exp_avg_sq"],
}


def check_rule(optimizer: Optimizer) -> None:
    """Raises ConfigError unless the daemons can do exactly what it would."""
    rule, name = _name_of(optimizer), type(optimizer).__name__
    for option in ("amsgrad", "differentiable", "eps_inside_sqrt", "max_grad_norm"):
        for group in optimizer.param_groups:
            if group.get(option):
                raise ConfigError(f"zerod cannot run {name} with {option}={group[option]}")
    if getattr(optimizer, "eps_mode", 1) == 0:
        raise ConfigError(f"zerod cannot run {name} with eps_inside_sqrt=True")
    # Adagrad makes its state at once.
    if any(s["step"] if rule == "adagrad" and s else s for s in optimizer.state.values()):
        raise ConfigError(
            f"this {name} already has state, which would not reach the daemons; "
            "pass one that has neither stepped nor loaded a state dict"
        )


def rule_of(optimizer: Optimizer) -> tuple[str, list[str]]:
    """The rule's name and its state slots.

    Call it once the scheduler exists: some give SGD a momentum when they are constructed.
    """
    rule = _name_of(optimizer)
    if rule == "sgd" and all(group["momentum"] == 0 for group in optimizer.param_groups):
        return rule, []
    return rule, SLOTS[rule]


def hyperparameters(optimizer: Optimizer) -> list[Values]:
    """Each group's present values, keyed like the fields of the rule in zerod/optimizer.h."""
    rule = _name_of(optimizer)
    # DeepSpeed's classes keep the choice on the object, and PyTorch's in the class or the group.
    decoupled = getattr(optimizer, "adam_w_mode", isinstance(optimizer, AdamW))
    return [_values(rule, group, decoupled) for group in optimizer.param_groups]


def _name_of(optimizer: Optimizer) -> str:
    kind = type(optimizer)
    is_named = kind.__module__.startswith(("deepspeed.", "zerod."))
    if rule := _NAMED_RULES.get(kind.__name__) if is_named else _TORCH_RULES.get(kind):
        return rule
    raise ConfigError(
        f"zerod cannot run the optimizer {kind.__module__}.{kind.__name__}; use torch.optim.Adam, "
        "AdamW, SGD or Adagrad itself, or a class from zerod.ops"
    )


def _values(rule: str, group: Mapping[str, Any], decoupled: bool) -> Values:
    def numbers(*names: str) -> Values:
        return {name: float(group.get(name, 0)) for name in names}

    def flags(**defaults: bool) -> Values:
        return {name: bool(group.get(name, default)) for name, default in defaults.items()}

    values: Values = {"lr": _rate(group["lr"])}
    if rule == "sgd":
        values |= numbers("momentum", "dampening", "weight_decay")
        return values | flags(nesterov=False, maximize=False)
    if rule == "adagrad":
        values |= numbers("lr_decay", "eps", "weight_decay", "initial_accumulator_value")
        return values | flags(maximize=False)
    values |= {"beta1": float(group["betas"][0]), "beta2": float(group["betas"][1])}
    if rule == "lion":
        return values | numbers("weight_decay")
    values |= numbers("eps", "weight_decay")
    if rule == "lamb":
        values |= {"min_trust": float(group["min_coeff"]), "max_trust": float(group["max_coeff"])}
        return values | flags(bias_correction=True)
    return values | flags(decoupled_weight_decay=decoupled, bias_correction=True, maximize=False)


def _rate(lr: float | torch.Tensor) -> float:
    """Clamps the rate, since a schedule that ends at 0 may round to just below it."""
    return 0.0 if -1e-12 < lr < 0 else float(lr)
