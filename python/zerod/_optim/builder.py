"""Builds the script's optimizer object, whose `param_groups` go with every step."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Adagrad, Adam, AdamW, Optimizer

from zerod._base.logs import log
from zerod._config import Component, Config
from zerod._config.optimizers import OPTIMIZERS
from zerod._optim.combined import Combined, members_of
from zerod._optim.deepspeed_optimizers import FusedLamb, FusedLion
from zerod._optim.muon import muon_with_adamw
from zerod._optim.rules import check_rule
from zerod.errors import ConfigError

# What a script may pass as `optimizer=`.
Given = Optimizer | Sequence[Optimizer] | Callable[[list[Any]], Any] | None
_NOT_IN_TORCH = {"Lion": FusedLion, "Lamb": FusedLamb}


def build_optimizer(
    config: Config,
    model: nn.Module,
    model_parameters: Iterable[Any] | None,
    optimizer: Given,
) -> Optimizer | None:
    """Returns `optimizer`, what it makes of the parameters, or else the configuration's, if any.

    `model_parameters` holds tensors or group dicts; None means all of the model's.
    """
    if optimizer is None:
        if config.optimizer is None:
            return None
        optimizer = optimizer_from_config(config.optimizer, model, _listed(model, model_parameters))
    elif config.optimizer is not None:
        log.warning('the "optimizer" section has no effect: an optimizer was passed in')
    made = optimizer
    if not isinstance(optimizer, Optimizer) and callable(optimizer):
        made = optimizer(_listed(model, model_parameters))
    given: list[Any] = list(made) if isinstance(made, list | tuple) and made else [made]
    for each in given:
        if not isinstance(each, Optimizer):
            raise ConfigError(
                "optimizer= must be a torch.optim.Optimizer, a list of them, or a function that "
                f"makes one from the parameters; got a {type(each).__name__}"
            )
    members = [member for each in given for member in members_of(each)]
    for member in members:
        check_rule(member)
    built = made if isinstance(made, Optimizer) else Combined(members)
    check_parameters(built, model)
    return built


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


def optimizer_from_config(spec: Component, model: nn.Module, parameters: list[Any]) -> Optimizer:
    try:
        if spec.type == "Muon":
            return muon_with_adamw(model, parameters, dict(spec.params))
        if spec.type == "Adagrad":
            return _stateless_adagrad(spec, parameters)
        if spec.type in ("Adam", "AdamW"):
            return _deepspeed_style_adam(spec, parameters)
        make: Callable[..., Optimizer] = (
            OPTIMIZERS[spec.type].torch_class or _NOT_IN_TORCH[spec.type]
        )
        return make(parameters, **spec.params)
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"cannot build the optimizer {spec.type}: {error}") from error


def _stateless_adagrad(spec: Component, parameters: list[Any]) -> Optimizer:
    """Avoids Adagrad's constructor, which would allocate state for every parameter."""
    optimizer = Adagrad([{"params": []}], **spec.params)
    optimizer.param_groups.clear()
    for group in parameters if isinstance(parameters[0], dict) else [{"params": parameters}]:
        Optimizer.add_param_group(optimizer, group)
    return optimizer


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


def check_parameters(
    optimizer: Optimizer, model: nn.Module, former: Mapping[int, str] | None = None
) -> None:
    """`former` names by `id` the parameters that the model once had, which may stay in a group."""
    names = {
        **(former or {}),
        **{id(parameter): name for name, parameter in model.named_parameters()},
    }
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
