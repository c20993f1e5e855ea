"""DeepSpeed's marks on modules whose children may run in another order on each rank.

Stage 3 does not read them, since ranks may always run different submodules.
"""

from collections.abc import Callable, Sequence

from torch import nn

__all__ = [
    "get_z3_leaf_modules",
    "set_z3_leaf_module",
    "set_z3_leaf_modules",
    "set_z3_leaf_modules_by_name",
    "set_z3_leaf_modules_by_suffix",
    "unset_z3_leaf_modules",
    "z3_leaf_module",
]

_MARK = "_z3_leaf"


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(model).get(_MARK))


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    vars(model)[_MARK] = flag


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return list(filter(z3_leaf_module, model.modules()))


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark_classes(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark_classes(model, leaf_module_classes, False, raise_if_not_found)


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: list[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    """Returns the modules, and the names that none has."""
    return _mark_names(model, module_names, str.__eq__, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module,
    module_name_suffixes: list[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    return _mark_names(model, module_name_suffixes, str.endswith, flag, raise_if_not_found)


def _mark_classes(
    model: nn.Module, classes: Sequence[type | str], flag: bool, must_find: bool
) -> list[nn.Module]:
    def is_of(module: nn.Module, wanted: type | str) -> bool:
        if not isinstance(wanted, str):
            return isinstance(module, wanted)
        kinds = type(module).__mro__
        return any(wanted in (k.__name__, f"{k.__module__}.{k.__qualname__}") for k in kinds)

    if not all(isinstance(each, type | str) for each in classes):
        raise ValueError(f"expected classes or their names, not {classes}")
    found = [module for module in model.modules() if any(is_of(module, each) for each in classes)]
    if must_find and not found:
        raise ValueError(f"the model has no module of {classes}")
    for module in found:
        set_z3_leaf_module(module, flag)
    return found


def _mark_names(
    model: nn.Module,
    patterns: list[str],
    matches: Callable[[str, str], bool],
    flag: bool,
    must_find: bool,
) -> tuple[list[nn.Module], list[str]]:
    named = dict(model.named_modules())
    by_pattern = {each: [named[name] for name in named if matches(name, each)] for each in patterns}
    missing = [pattern for pattern, modules in by_pattern.items() if not modules]
    if must_find and missing:
        raise ValueError(f"the model has no module that is named {missing}")
    found = list(dict.fromkeys(module for modules in by_pattern.values() for module in modules))
    for module in found:
        set_z3_leaf_module(module, flag)
    return found, missing
