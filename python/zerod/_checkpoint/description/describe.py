"""Chooses the recipes that a model has."""

import json
import sys
from collections.abc import Callable, Sequence

from torch import nn

from zerod._checkpoint.description.recipes import CannotExport, Recipe, is_pretrained, model_files
from zerod._model.tensors import JobTensor
from zerod._model.wrappers import unwrap
from zerod._native import MAX_DESCRIPTION_BYTES

_VERSION = 1


def describe(model: nn.Module, tensors: Sequence[JobTensor]) -> bytes:
    """Returns nothing for a plain module. It reads no weights, and never fails a job."""
    model = unwrap(model)
    makers: dict[str, Callable[[], Recipe]] = {}
    if is_pretrained(model):
        makers["default"] = lambda: {"files": model_files(model)}
    if "peft" in sys.modules:
        try:
            from zerod._checkpoint.description import lora
        except (ImportError, AttributeError):
            return b""  # This peft is too old. Without a description, no adapter is exported.
        makers |= lora.recipe_makers(model, tensors)
    if not makers:
        return b""
    recipes = {name: _make(maker) for name, maker in makers.items()}
    return json.dumps({"version": _VERSION, **recipes}, separators=(",", ":")).encode()


def _make(maker: Callable[[], Recipe]) -> Recipe:
    try:
        recipe = maker()
        size_bytes = len(json.dumps(recipe))
    except CannotExport as error:
        return {"refusal": str(error)}
    except Exception as error:  # Whoever exports is told, and training goes on.
        return {"refusal": f"describing its model failed with {error!r}"}
    if size_bytes > MAX_DESCRIPTION_BYTES // 2 - 1024:
        return {"refusal": "its model has too many tensors, or too large a configuration"}
    return recipe
