"""The optimizers that the daemons can run: their names, their arguments and their classes.

zerod/optimizer.h describes the rules themselves.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import optim

# The values of "optimizer.params" that are honoured, besides "betas".
NUMBERS = """lr eps weight_decay momentum dampening lr_decay initial_accumulator_value min_coeff
    max_coeff alpha muon_lr adam_lr"""
FLAGS = "adam_w_mode torch_adam bias_correction nesterov maximize amsgrad centered"
# These change the math, so an optimizer that does not list one as its argument must have it off.
OPTIONS = ("amsgrad", "differentiable", "eps_inside_sqrt", "max_grad_norm")


@dataclass(frozen=True)
class OptimizerType:
    rule: str
    arguments: str  # It also takes lr and weight_decay.
    torch_class: type[optim.Optimizer] | None = None
    # The names of DeepSpeed's classes, and of ours in their place.
    deepspeed_classes: str = ""

    def takes(self, argument: str) -> bool:
        return argument in ("lr", "weight_decay", *self.arguments.split())

    def rule_for(self, group: Mapping[str, Any]) -> str:
        return "amsgrad" if self.takes("amsgrad") and group.get("amsgrad") else self.rule


_ADAM = "betas eps adam_w_mode torch_adam bias_correction maximize amsgrad"
# The keys are the values of "optimizer.type".
OPTIMIZERS = {
    "Adam": OptimizerType("adam", _ADAM, optim.Adam, "FusedAdam DeepSpeedCPUAdam"),
    "AdamW": OptimizerType("adam", _ADAM, optim.AdamW),
    "SGD": OptimizerType("sgd", "momentum dampening nesterov maximize", optim.SGD),
    "Lion": OptimizerType("lion", "betas", None, "FusedLion DeepSpeedCPULion"),
    "Adagrad": OptimizerType(
        "adagrad",
        "eps lr_decay initial_accumulator_value maximize",
        optim.Adagrad,
        "DeepSpeedCPUAdagrad",
    ),
    "RMSprop": OptimizerType("rmsprop", "alpha eps momentum centered maximize", optim.RMSprop),
    "Lamb": OptimizerType(
        "lamb", "betas eps bias_correction min_coeff max_coeff", None, "FusedLamb"
    ),
    # Its matrices are updated in the trainers, and its other tensors by AdamW.
    "Muon": OptimizerType("assign", "muon_lr adam_lr momentum betas eps"),
}
