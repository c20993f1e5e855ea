"""The trainer's optimizer: a `torch.optim` object that holds the groups and never steps.

The daemons run the rule. The object exists so that schedulers and scripts can read and write
`param_groups`, whose values are sent with every step.
"""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from zerod._config import Component, Config
from zerod.errors import ConfigError

_log = logging.getLogger("zerod")

_DEEPSPEED_ADAMS = ("FusedAdam", "DeepSpeedCPUAdam")


def build_optimizer(
    config: Config,
    model: nn.Module,
    model_parameters: Iterable[Any] | None,
    optimizer: Optimizer | Callable[[list[Any]], Optimizer] | None,
) -> Optimizer:
    """Returns `optimizer`, what it makes of the parameters, or else the configuration's.

    `model_parameters` holds tensors or group dicts; None means all of the model's. Raises
    ConfigError unless the daemons can do exactly what the result would.
    """
    if optimizer is None:
        if config.optimizer is None:
            raise ConfigError(
                'there is no optimizer: add an "optimizer" section to the configuration, '
                "or pass optimizer= to initialize"
            )
        optimizer = _from_config(config.optimizer, _listed(model, model_parameters))
    else:
        if config.optimizer is not None:
            _log.warning('the "optimizer" section has no effect: an optimizer was passed in')
        if not isinstance(optimizer, Optimizer) and callable(optimizer):
            optimizer = optimizer(_listed(model, model_parameters))
    _check_rule(optimizer)
    check_parameters(optimizer, model)
    return optimizer


def rule_of(optimizer: Optimizer) -> tuple[str, list[str]]:
    """The rule's name and its state slots.

    Call it once the scheduler exists: some give SGD a momentum when they are constructed.
    """
    if not isinstance(optimizer, SGD):
        return "adam", ["exp_avg", "exp_avg_sq"]
    has_momentum = any(group["momentum"] != 0 for group in optimizer.param_groups)
    return "sgd", ["momentum_buffer"] if has_momentum else []


def hyperparameters(optimizer: Optimizer) -> list[dict[str, float | bool]]:
    """Each group's present values, keyed like the fields of `zerod::Adam` or `zerod::Sgd`."""
    if isinstance(optimizer, SGD):
        return [
            {
                "lr": _rate(group["lr"]),
                "momentum": float(group["momentum"]),
                "dampening": float(group["dampening"]),
                "weight_decay": float(group["weight_decay"]),
                "nesterov": bool(group["nesterov"]),
                "maximize": bool(group["maximize"]),
            }
            for group in optimizer.param_groups
        ]
    # DeepSpeed's classes keep the choice on the object, and PyTorch's in the class or the group.
    decoupled = getattr(optimizer, "adam_w_mode", isinstance(optimizer, AdamW))
    return [
        {
            "lr": _rate(group["lr"]),
            "beta1": float(group["betas"][0]),
            "beta2": float(group["betas"][1]),
            "eps": float(group["eps"]),
            "weight_decay": float(group["weight_decay"]),
            "decoupled_weight_decay": bool(group.get("decoupled_weight_decay", decoupled)),
            "bias_correction": bool(group.get("bias_correction", True)),
            "maximize": bool(group.get("maximize", False)),
        }
        for group in optimizer.param_groups
    ]


def _rate(lr: float | torch.Tensor) -> float:
    """A schedule that ends at 0 may round to just below it."""
    return 0.0 if -1e-12 < lr < 0 else float(lr)


def _listed(model: nn.Module, model_parameters: Iterable[Any] | None) -> list[Any]:
    if model_parameters is None:
        model_parameters = model.parameters()
    # A set's order, and so its meaning, would differ between trainers.
    if not isinstance(model_parameters, Iterable) or isinstance(
        model_parameters, torch.Tensor | dict | set
    ):
        raise ConfigError(
            "model_parameters must be a list or an iterator of parameters or of group dicts, "
            f"not a {type(model_parameters).__name__}"
        )
    parameters = list(model_parameters)
    if not parameters:
        raise ConfigError("there are no parameters to train; was model_parameters already read?")
    return parameters


def _from_config(spec: Component, parameters: list[Any]) -> Optimizer:
    try:
        if spec.type == "SGD":
            return SGD(parameters, **spec.params)
        return _deepspeed_style_adam(spec, parameters)
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"cannot build the optimizer {spec.type}: {error}") from error


def _deepspeed_style_adam(spec: Component, parameters: list[Any]) -> Optimizer:
    """In DeepSpeed "Adam" is AdamW unless told otherwise, and weight decay defaults to 0."""
    params = dict(spec.params)
    decoupled = params.pop("adam_w_mode", True) or spec.type == "AdamW"
    bias_correction = params.pop("bias_correction", True)
    if not params.pop("torch_adam", False):
        params.setdefault("weight_decay", 0.0)
    optimizer = (AdamW if decoupled else Adam)(parameters, **params)
    optimizer.defaults["bias_correction"] = bias_correction
    for group in optimizer.param_groups:
        group.setdefault("bias_correction", bias_correction)
    return optimizer


def _check_rule(optimizer: Optimizer) -> None:
    kind = type(optimizer)
    name = kind.__name__
    is_deepspeed_adam = name in _DEEPSPEED_ADAMS and kind.__module__.startswith("deepspeed.")
    # A subclass may step differently, and its code does not run on the daemons.
    if kind not in (Adam, AdamW, SGD) and not is_deepspeed_adam:
        raise ConfigError(
            f"zerod cannot run the optimizer {kind.__module__}.{name}; "
            "use torch.optim.Adam, AdamW or SGD itself"
        )
    for option in ("amsgrad", "differentiable"):
        if any(group.get(option) for group in optimizer.param_groups):
            raise ConfigError(f"zerod cannot run {name} with {option}=True")
    if any(optimizer.state.values()):
        raise ConfigError(
            f"this {name} already has state, which would not reach the daemons; "
            "pass one that has neither stepped nor loaded a state dict"
        )


def check_parameters(optimizer: Optimizer, model: nn.Module) -> None:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    seen: set[int] = set()
    for index, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if id(parameter) not in names:
                raise ConfigError(
                    f"optimizer group {index} holds a tensor of shape {tuple(parameter.shape)} "
                    "that is not a parameter of the model"
                )
            if id(parameter) in seen:
                raise ConfigError(
                    f"the parameter {names[id(parameter)]} is in the optimizer's groups twice"
                )
            seen.add(id(parameter))
