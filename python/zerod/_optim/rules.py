"""Which of the daemons' rules each group of an optimizer stands for, and with what values."""

from collections.abc import Container, Mapping
from functools import cache
from inspect import isfunction, unwrap
from typing import Any, NamedTuple

from torch.optim import AdamW, Optimizer

from zerod import _native
from zerod._config.optimizers import OPTIMIZERS, OPTIONS, OptimizerType
from zerod._optim.combined import members_of
from zerod.errors import ConfigError

Values = dict[str, float | bool]


class Rule(NamedTuple):
    """A RuleDescription of zerod/optimizer.h."""

    defaults: Values
    slots: dict[str, str]  # Each has the hyperparameter that needs it, or "" if all values do.
    needs_tensor_norms: bool


RULES = {name: Rule(*rule) for name, rule in _native.describe_rules().items()}


def check_rule(optimizer: Optimizer) -> None:
    """Raises ConfigError for a setting that neither the daemons nor the trainers can honour."""
    kind, name = _type_of(optimizer), type(optimizer).__name__
    if (step := vars(optimizer).get("step")) and not hasattr(step, "_wrapped_by_lr_sched"):
        raise ConfigError(
            f"the step method of this {name} was replaced; replace it after zerod.initialize, or "
            "use a subclass or a step hook"
        )
    for option in OPTIONS if kind else ("differentiable",):
        for group in optimizer.param_groups:
            if group.get(option) and not (kind and kind.takes(option)):
                raise ConfigError(f"zerod cannot run {name} with {option}={group[option]}")
    if kind and getattr(optimizer, "eps_mode", 1) == 0:
        raise ConfigError(f"zerod cannot run {name} with eps_inside_sqrt=True")


def runs_in_trainers(optimizer: Optimizer) -> bool:
    return _type_of(optimizer) is None


def group_values(optimizer: Optimizer) -> list[tuple[str, Values]]:
    """Returns the name of each group's rule, and its present hyperparameters."""
    found = []
    for member in members_of(optimizer):
        kind = _type_of(member)
        # DeepSpeed's classes keep the choice on the object, and PyTorch's in the class or group.
        decoupled = getattr(member, "adam_w_mode", isinstance(member, AdamW))
        for group in member.param_groups:
            if kind is None:
                found.append(("assign", {"lr": rate_of(group)}))
            else:
                rule = kind.rule_for(group)
                found.append((rule, _values(RULES[rule], group, decoupled)))
    return found


def hyperparameters(optimizer: Optimizer) -> list[Values]:
    return [values for _, values in group_values(optimizer)]


def rules_of(optimizer: Optimizer, wanted: Container[str] = ()) -> list[tuple[str, list[str]]]:
    """Returns each group's rule, and its slots: the `wanted` ones, and all that any group needs.

    Call it once the scheduler exists: some give SGD a momentum when they are constructed.
    """
    groups = group_values(optimizer)
    needs = {""} | {name for _, values in groups for name, value in values.items() if value}
    return [
        (rule, [slot for slot, by in RULES[rule].slots.items() if by in needs or slot in wanted])
        for rule, _ in groups
    ]


def rate_of(group: Mapping[str, Any]) -> float:
    """Clamps the rate, since a schedule that ends at 0 may round to just below it."""
    lr = group.get("lr") or 0.0
    return 0.0 if -1e-12 < lr < 0 else float(lr)


def _type_of(optimizer: object) -> OptimizerType | None:
    cls: type = type(optimizer)
    return _type_of_class(cls)


@cache
def _type_of_class(cls: type) -> OptimizerType | None:
    """A subclass has the type of its base, unless it has replaced code with which that steps."""
    for base in cls.__mro__:
        is_named = base.__module__.startswith(("deepspeed.", "zerod.", "apex."))
        for kind in OPTIMIZERS.values():
            names = kind.deepspeed_classes.split() if is_named else ()
            if base is kind.torch_class or base.__name__ in names:
                return kind if _steps_alike(cls, base) else None
    return None


def _steps_alike(cls: type, base: type) -> bool:
    names = (n for n in dir(base) if n == "step" or (n.startswith("_") and not n.endswith("__")))
    pairs = ((getattr(cls, name), getattr(base, name)) for name in names)
    return all(unwrap(own) == unwrap(its) for own, its in pairs if isfunction(its))


def _values(rule: Rule, group: Mapping[str, Any], decoupled: bool) -> Values:
    given = {"decoupled_weight_decay": decoupled, **group, "lr": rate_of(group)}
    if "betas" in group:
        given["beta1"], given["beta2"] = group["betas"][:2]
    if "min_coeff" in group:
        given["min_trust"], given["max_trust"] = group["min_coeff"], group["max_coeff"]
    return {name: type(value)(given.get(name, value)) for name, value in rule.defaults.items()}
