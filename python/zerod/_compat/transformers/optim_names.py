"""The names of `TrainingArguments.optim` whose math is that of a daemon's rule.

They differ from PyTorch's classes only in their kernels, or in where and how exactly they keep
their state.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim import AdamW, RMSprop

from zerod._base.replacing import replacing
from zerod._config.reading import read
from zerod._optim.deepspeed_optimizers import FusedLion

_ADAMW = "adamw_apex_fused", "adamw_torch_npu_fused", "adamw_torch_xla", "paged_adamw_32bit"
_ADAMW_8BIT = "adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "adamw_torch_8bit"


@contextmanager
def choosing_rule(trainer: Any, config: dict[str, Any]) -> Iterator[None]:
    """Surrounds `train()` of the stock Trainer, whose DeepSpeed configuration this is."""
    own = config.get("zerod")
    if asks_for_int8(trainer.args, read(config)):
        config["zerod"] = {**(own or {}), "state": "int8"}
    chosen = trainer.optimizer_cls_and_kwargs or class_with_a_rule(trainer.args)
    try:
        with replacing(trainer, optimizer_cls_and_kwargs=chosen):
            yield
    finally:
        config.pop("zerod", None)
        if own is not None:
            config["zerod"] = own


def asks_for_int8(args: Any, config: Mapping[str, Any]) -> bool:
    """An optimizer or a `zerod.state` in the configuration overrides the name."""
    is_overridden = config.get("optimizer") or (config.get("zerod") or {}).get("state")
    return _name(args) in _ADAMW_8BIT and not is_overridden


def class_with_a_rule(args: Any) -> tuple[type, dict[str, Any]] | None:
    """Returns a class and its arguments in place of Trainer's own choice, if there is one."""
    name, betas = _name(args), (args.adam_beta1, args.adam_beta2)
    if name in _ADAMW + _ADAMW_8BIT:
        return AdamW, {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon}
    if name in ("lion_32bit", "paged_lion_32bit"):
        return FusedLion, {"lr": args.learning_rate, "betas": betas}
    if name in ("rmsprop_bnb", "rmsprop_bnb_32bit") and not args.optim_args:
        return RMSprop, {"lr": args.learning_rate}
    return None


def _name(args: Any) -> str:
    return str(getattr(args.optim, "value", args.optim))
