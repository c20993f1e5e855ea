"""Which of the daemons' rules each group of an optimizer stands for, and with what values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.optim import Adagrad, AdamW, Optimizer

from zerod import _native
from zerod._config.optimizers import OPTIMIZERS, OPTIONS, OptimizerType
from zerod.errors import ConfigError

Values = dict[str, float | bool]


class Rule(NamedTuple):
    """A RuleDescription of zerod/optimizer.h."""

    defaults: Values
    slots: dict[str, str]  # Each has the hyperparameter that needs it, or "" if all values do.
    needs_tensor_norms: bool


RULES = {name: Rule(*rule) for name, rule in _native.describe_rules().items()}


def check_rule(optimizer: Optimizer) -> None:
    """Raises ConfigError unless the daemons can do exactly what it would."""
    kind, name = _type_of(type(optimizer)), type(optimizer).__name__
    for option in OPTIONS:
        for group in optimizer.param_groups:
            if group.get(option) and not kind.takes(option):
                raise ConfigError(f"zerod cannot run {name} with {option}={group[option]}")
    if getattr(optimizer, "eps_mode", 1) == 0:
        raise ConfigError(f"zerod cannot run {name} with eps_inside_sqrt=True")
    # Adagrad makes its state at once.
    is_eager = isinstance(optimizer, Adagrad)
    if any(state["step"] if is_eager and state else state for state in optimizer.state.values()):
        raise ConfigError(
            f"this {name} already has state, which would not reach the daemons; "
            "pass one that has neither stepped nor loaded a state dict"
        )


def group_values(optimizer: Optimizer) -> list[tuple[str, Values]]:
    """Returns the name of each group's rule, and its present hyperparameters."""
    kind = _type_of(type(optimizer))
    # DeepSpeed's classes keep the choice on the object, and PyTorch's in the class or the group.
    decoupled = getattr(optimizer, "adam_w_mode", isinstance(optimizer, AdamW))
    rules = [(kind.rule_for(group), group) for group in optimizer.param_groups]
    return [(rule, _values(RULES[rule], group, decoupled)) for rule, group in rules]


def hyperparameters(optimizer: Optimizer) -> list[Values]:
    return [values for _, values in group_values(optimizer)]


def rules_of(optimizer: Optimizer) -> list[tuple[str, list[str]]]:
    """Returns the name of each group's rule, and its slots: all that any group needs now.

    Call it once the scheduler exists: some give SGD a momentum when they are constructed.
    """
    groups = group_values(optimizer)
    needs = {""} | {name for _, values in groups for name, value in values.items() if value}
    return [
        (rule, [slot for slot, needed_by in RULES[rule].slots.items() if needed_by in needs])
        for rule, _ in groups
    ]


def _type_of(cls: type) -> OptimizerType:
    """A subclass has no type: it may step differently, and its code does not run on the daemons."""
    is_named = cls.__module__.startswith(("deepspeed.", "zerod."))
    for kind in OPTIMIZERS.values():
        if cls is kind.torch_class or (is_named and cls.__name__ in kind.deepspeed_classes.split()):
            return kind
    *others, last = (name for name, kind in OPTIMIZERS.items() if kind.torch_class)
    raise ConfigError(
        f"zerod cannot run the optimizer {cls.__module__}.{cls.__name__}; use "
        f"torch.optim.{', '.join(others)} or {last} itself, or a class from zerod.ops"
    )


def _values(rule: Rule, group: Mapping[str, Any], decoupled: bool) -> Values:
    given = {"decoupled_weight_decay": decoupled, **group, "lr": _rate(group["lr"])}
    if "betas" in group:
        given["beta1"], given["beta2"] = group["betas"][:2]
    if "min_coeff" in group:
        given["min_trust"], given["max_trust"] = group["min_coeff"], group["max_coeff"]
    return {name: type(value)(given.get(name, value)) for name, value in rule.defaults.items()}


def _rate(lr: float | torch.Tensor) -> float:
    """Clamps the rate, since a schedule that ends at 0 may round to just below it."""
    return 0.0 if -1e-12 < lr < 0 else float(lr)
