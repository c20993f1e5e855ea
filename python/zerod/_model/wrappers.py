"""The modules that torch.compile and activation checkpointing put around a module."""

from collections.abc import Iterable

from torch import nn

from zerod._native import without_wrappers


def unwrap(module: nn.Module) -> nn.Module:
    for name, child in module._modules.items():
        if child is not None and not without_wrappers(name):
            return unwrap(child)
    return module


def state_dict_key(name: str) -> str:
    """A tensor's key in `state_dict()`, where activation checkpointing hides its wrapper."""
    return name.replace("_checkpoint_wrapped_module.", "")


def match_names(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Maps each of our names to theirs that is the same, or else the same but for wrappers."""
    exact = dict.fromkeys(theirs)
    plain = {without_wrappers(name): name for name in exact}
    found = {name: name if name in exact else plain.get(without_wrappers(name)) for name in ours}
    return {name: match for name, match in found.items() if match is not None}
