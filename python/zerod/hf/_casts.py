"""The casts that the Hugging Face classes make themselves, outside an engine."""

import inspect
import re
from collections.abc import Collection, MutableMapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from zerod._model.tensors import dtypes_under, walk

# The names that transformers gives to further inputs of a model.
_USUAL_INPUTS = re.compile(
    "pixel_values|input_values|input_features|inputs_embeds|encoder_hidden_states|attention_mask"
)
# PyTorch's layers that need their inputs in the dtype of their weights.
_LAYERS = (
    nn.Bilinear,
    nn.GroupNorm,
    nn.LayerNorm,
    nn.Linear,
    nn.MultiheadAttention,
    nn.PReLU,
    nn.RMSNorm,
    nn.RNNBase,
    nn.RNNCellBase,
    nn.modules.batchnorm._NormBase,
    nn.modules.conv._ConvNd,
)


class EnginelessCasts:
    """Casts models as an engine would, so that a reference model computes as the trained one does.

    Any of them may yet be given an optimizer, whose masters should start from the weights as they
    were. So those weights are kept in main memory until `forget` is called.
    """

    def __init__(self) -> None:
        self._originals: dict[torch.Tensor, torch.Tensor] = {}

    @torch.no_grad()
    def cast(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        dtypes = dtypes_under(model, dtype)
        for *_, value in walk(model):
            if (wanted := dtypes.get(id(value), value.dtype)) != value.dtype:
                if value.requires_grad:
                    self._originals[value] = value.data.cpu()
                value.data = value.data.to(wanted)

    @torch.no_grad()
    def undo(self, model: nn.Module) -> None:
        """Gives back the original of each parameter that has not been changed since."""
        for parameter in model.parameters():
            original = self._originals.pop(parameter, None)
            if original is not None and torch.equal(original.to(parameter.dtype), parameter.cpu()):
                parameter.data = original

    def forget(self) -> None:
        self._originals.clear()


def cast_inputs(
    batch: MutableMapping[str, Any], model: Any, dtype: torch.dtype, labels: Collection[str]
) -> None:
    """Casts the values that are known to be a model's inputs.

    No name tells whether any other argument of `forward` is an input or a target of the loss. So
    it keeps its precision until it reaches a layer.
    """
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    names = list(inspect.signature(base.forward).parameters)
    for name in batch.keys() & names:
        if name in labels or "label" in name:
            continue
        if name == names[0] or _USUAL_INPUTS.search(name):
            batch[name] = _cast(batch[name], dtype)
        elif any(map(_is_float, tree_leaves(batch[name]))):
            _let_layers_cast(model)


def _let_layers_cast(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, _LAYERS) and _cast_for_layer not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_cast_for_layer, with_kwargs=True)


def _cast_for_layer(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    weight = next(layer.parameters(), None)
    if weight is None or weight.dtype not in (torch.bfloat16, torch.float16):
        return None
    return _cast((args, kwargs), weight.dtype)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map(lambda value: value.to(dtype) if _is_float(value) else value, values)


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
