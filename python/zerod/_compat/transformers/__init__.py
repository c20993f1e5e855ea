"""What zerod adds to transformers, both as DeepSpeed's stand-in and in `zerod.hf`.

This file imports nothing of transformers, since `adapt` is called while that is being imported.
"""

from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any


def adapt(module: ModuleType) -> None:
    """Changes only what transformers does when DeepSpeed is asked for."""
    if module.__name__ == "transformers.trainer":
        module.Trainer.train = _resuming(module.Trainer.train)
        return
    model = module.PreTrainedModel
    for name in ("from_pretrained", "_from_config"):
        setattr(model, name, classmethod(_deferring(module, vars(model)[name].__func__)))


def _deferring(modeling: ModuleType, make_model: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(make_model)
    def deferring(cls: type, *args: Any, **kwargs: Any) -> Any:
        if not modeling.is_deepspeed_zero3_enabled():
            return make_model(cls, *args, **kwargs)
        pretrained = import_module(f"{__name__}.pretrained")
        is_loaded = make_model.__name__ == "from_pretrained"
        at_stage3 = pretrained.load_at_stage3 if is_loaded else pretrained.build_at_stage3
        return at_stage3(partial(make_model, cls), *args, **kwargs)

    return deferring


def _resuming(train: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(train)
    def resuming(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_deepspeed_enabled:
            return train(self, *args, **kwargs)
        config = self.accelerator.state.deepspeed_plugin.deepspeed_config
        with (
            import_module(f"{__name__}.optim_names").choosing_rule(self, config),
            import_module(f"{__name__}.resumption").resuming(self, config),
        ):
            return train(self, *args, **kwargs)

    return resuming
