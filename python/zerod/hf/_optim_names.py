"""The names of `TrainingArguments.optim` whose math is that of a daemon's rule.

They differ from PyTorch's classes only in their kernels, or in where they keep their state.
"""

from typing import Any

from torch.optim import AdamW, RMSprop

from zerod._optim.deepspeed_optimizers import FusedLion

_ADAMW = "adamw_apex_fused", "adamw_torch_npu_fused", "adamw_torch_xla", "paged_adamw_32bit"


def class_with_a_rule(args: Any) -> tuple[type, dict[str, Any]] | None:
    """Returns a class and its arguments in place of Trainer's own choice, if there is one."""
    name, betas = getattr(args.optim, "value", args.optim), (args.adam_beta1, args.adam_beta2)
    if name in _ADAMW:
        return AdamW, {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
    if name in ("lion_32bit", "paged_lion_32bit"):
        return FusedLion, {"lr": args.learning_rate, "betas": betas}
    if name in ("rmsprop_bnb", "rmsprop_bnb_32bit") and not args.optim_args:
        return RMSprop, {"lr": args.learning_rate}
    return None
