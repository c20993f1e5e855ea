"""The recipes of a model with a peft adapter: the adapter alone, and the model with it merged."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from peft import PeftModel
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from zerod._checkpoint.description.recipes import (
    CannotExport,
    Recipe,
    is_pretrained,
    json_file,
    model_files,
)
from zerod._model.tensors import JobTensor, embedding_ids, own_tensors, walk
from zerod._model.wrappers import unwrap
from zerod._native import Kind

# The others take the adapter's first values out of the base weights, or may.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_UNHANDLED_SETTINGS = ("target_parameters", "trainable_token_indices", "alora_invocation_tokens")
_UNMERGED_SETTINGS = ("use_dora", "lora_bias", "layer_replication")
# The layers that add the product of two matrices to the weight of such a base layer.
_MERGED_LAYERS: dict[type, tuple[type, ...]] = {
    lora.Linear: (nn.Linear, Conv1D),
    lora.Embedding: (nn.Embedding,),
    lora.layer.Conv1d: (nn.Conv1d,),
    lora.layer.Conv2d: (nn.Conv2d,),
    lora.layer.Conv3d: (nn.Conv3d,),
}


def recipe_makers(
    model: nn.Module, tensors: Sequence[JobTensor]
) -> dict[str, Callable[[], Recipe]]:
    """Returns a maker for each kind of export, or none if the model has no adapter."""
    has_layers = any(isinstance(module, BaseTunerLayer) for module in model.modules())
    if not has_layers and not isinstance(model, PeftModel):
        return {}
    makers: dict[str, Callable[[], Recipe]] = {
        "default": lambda: _AdaptedModel(model, tensors).adapter(),
        "merged": lambda: _AdaptedModel(model, tensors).merged(),
    }
    if not has_layers:  # As after merge_and_unload.
        makers["default"] = makers["merged"]
    elif not isinstance(model, PeftModel) and not is_pretrained(model):
        # Only the script can build such a model, and its load_state_dict takes every tensor.
        makers["default"] = lambda: {"files": {}}
    return makers


@dataclass(frozen=True)
class _Part:
    """A tensor that the model computes with, under one of its names."""

    tensor: torch.Tensor
    adapter_key: str
    merged_key: str | None  # It is None for a LoRA layer's own matrices.
    is_of_adapter: bool = False
    layer: Any = None  # The LoRA layer that adds to it.
    original: torch.Tensor | None = None  # The tensor of which this is a trained copy.


class _AdaptedModel:
    def __init__(self, model: Any, tensors: Sequence[JobTensor]) -> None:
        self._name, self._config = _active_adapter(model)
        self._base: Any = unwrap(model.get_base_model()) if isinstance(model, PeftModel) else model
        self._tensors = {id(tensor.whole): tensor for tensor in tensors}
        self._refuse_settings(_UNHANDLED_SETTINGS, "which an export does not handle")
        self._parts = list(self._parts_of(self._base, "base_model.model.", ""))
        used = {id(part.tensor) for part in self._parts}
        for identity, tensor in self._tensors.items():
            if tensor.kind is Kind.TRAINABLE and identity not in used:
                raise CannotExport(
                    f"{tensor.name} is trained, but the active adapter '{self._name}' lacks it"
                )

    def adapter(self) -> Recipe:
        """Exports the adapter, and whatever else differs from the base model, for peft to load."""
        if (init := self._config.init_lora_weights) not in _INITS_THAT_KEEP_THE_BASE:
            raise CannotExport(
                f"init_lora_weights={init!r} changes the base model, which the adapter needs; "
                "export both with --merge"
            )
        for part in self._parts:
            if part.layer is not None and self._is_rescaled(part.layer):
                raise CannotExport(
                    f"the adapter of {part.merged_key} has been rescaled, which its configuration "
                    "cannot say; export it with --merge"
                )
        resized = _resized_embeddings(self._base)
        tensors = [
            {"key": part.adapter_key, "source": self._source(part.tensor)}
            for part in self._parts
            if part.is_of_adapter
            or id(part.tensor) in resized
            or self._tensors[id(part.tensor)].kind is not Kind.FROZEN
        ]
        config = self._config.to_dict() | {"inference_mode": True}
        if not config["base_model_name_or_path"]:
            config["base_model_name_or_path"] = getattr(self._base, "name_or_path", None) or None
        if config["task_type"] is None:
            kind = type(self._base)
            config["auto_mapping"] = {
                "base_model_class": kind.__name__,
                "parent_library": kind.__module__,
            }
        return {"files": {"adapter_config.json": json_file(config)}, "tensors": tensors}

    def merged(self) -> Recipe:
        self._refuse_settings(_UNMERGED_SETTINGS, "which --merge does not handle")
        tensors, untied = [], []
        first_values: dict[int, Recipe] = {}
        for part in self._parts:
            if part.merged_key is None:
                continue
            values: Recipe = {"source": self._source(part.tensor)}
            if part.layer is not None:
                values["updates"] = [self._update(part)]
            tensors.append({"key": part.merged_key, **values})
            tie = id(part.tensor if part.original is None else part.original)
            if first_values.setdefault(tie, values) != values:
                untied.append(part.merged_key)
        if untied and not self._may_untie(untied):
            raise CannotExport(
                f"{untied[0]} is tied to a weight that the adapter changes in another way, so "
                "--merge cannot give both their values"
            )
        return {"files": model_files(self._base, bool(untied)), "tensors": tensors}

    def _is_rescaled(self, layer: Any) -> bool:
        rank = layer.r[self._name]
        divisor = math.sqrt(rank) if self._config.use_rslora else rank
        return not math.isclose(layer.scaling[self._name], layer.lora_alpha[self._name] / divisor)

    def _may_untie(self, keys: list[str]) -> bool:
        """An encoder-decoder model may scale its output by whether its head is tied."""
        if not is_pretrained(self._base) or self._base.config.is_encoder_decoder:
            return False
        embeddings = embedding_ids(self._base)
        return all(id(part.tensor) in embeddings for part in self._parts if part.merged_key in keys)

    def _update(self, part: _Part) -> Recipe:
        layer, base = part.layer, unwrap(part.layer.base_layer)
        if (
            not isinstance(base, _MERGED_LAYERS.get(type(layer), ()))
            or getattr(base, "groups", 1) != 1
            or getattr(base, "max_norm", None) is not None
        ):
            raise CannotExport(
                f"{part.merged_key} is in a {_class_name(layer)} around {base!r}, which --merge "
                "does not handle"
            )
        if layer.merged:
            raise CannotExport(f"the adapter had been merged into {part.merged_key} already")
        if isinstance(base, nn.Embedding):
            left, right = layer.lora_embedding_B[self._name], layer.lora_embedding_A[self._name]
        else:
            left, right = layer.lora_B[self._name].weight, layer.lora_A[self._name].weight
        return {
            "left": self._source(left),
            "right": self._source(right),
            "scale": float(layer.scaling[self._name]),
            "transposed": isinstance(base, nn.Embedding | Conv1D),
        }

    def _parts_of(
        self, module: nn.Module, adapter_path: str, merged_path: str, layer: Any = None
    ) -> Iterator[_Part]:
        module = unwrap(module)
        if isinstance(module, ModulesToSaveWrapper):
            yield from self._parts_of_copy(module, adapter_path, merged_path)
        elif isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield from self._parts_of_layer(module, adapter_path, merged_path)
        else:
            if layer is not None and not isinstance(getattr(module, "weight", None), nn.Parameter):
                raise CannotExport(f"{merged_path}weight is no plain parameter")
            for name, tensor in own_tensors(module):
                adder = layer if name == "weight" else None
                yield _Part(tensor, adapter_path + name, merged_path + name, layer=adder)
            for name, child in module._modules.items():
                if child is not None:
                    yield from self._parts_of(
                        child, f"{adapter_path}{name}.", f"{merged_path}{name}."
                    )

    def _parts_of_copy(self, wrapper: Any, adapter_path: str, merged_path: str) -> Iterator[_Part]:
        """For `modules_to_save`, peft trains a copy of a module in place of the original."""
        original = wrapper.original_module
        if self._name not in wrapper.modules_to_save:
            yield from self._parts_of(original, f"{adapter_path}original_module.", merged_path)
            return
        copy = wrapper.modules_to_save[self._name]
        if any(isinstance(module, BaseTunerLayer) for module in copy.modules()):
            raise CannotExport(f"{merged_path[:-1]} is in modules_to_save, and has LoRA layers too")
        originals = {name: tensor for name, _, _, tensor in walk(original)}
        for name, _, _, tensor in walk(copy):
            keys = adapter_path + name, merged_path + name
            yield _Part(tensor, *keys, is_of_adapter=True, original=originals.get(name))

    def _parts_of_layer(self, layer: Any, adapter_path: str, merged_path: str) -> Iterator[_Part]:
        if not isinstance(layer, lora.LoraLayer) or isinstance(
            layer, lora.layer.MultiheadAttention
        ):
            raise CannotExport(
                f"{merged_path[:-1]} is a {_class_name(layer)}, which an export does not handle"
            )
        variant = layer.lora_variant.get(self._name)
        if variant is not None and not (
            self._config.use_dora and type(variant).__name__.startswith("Dora")
        ):
            raise CannotExport(
                f"{merged_path[:-1]} is a {type(variant).__name__}, which an export does not handle"
            )
        for holder in layer.adapter_layer_names:
            if self._name not in (members := getattr(layer, holder)):
                continue
            member, key = members[self._name], adapter_path + holder
            if isinstance(member, torch.Tensor):
                yield _Part(member, key, None, is_of_adapter=True)
            elif holder == "lora_magnitude_vector":  # peft stores it without ".weight".
                yield _Part(member.weight, key, None, is_of_adapter=True)
            else:
                for name, _, _, tensor in walk(member):
                    yield _Part(tensor, f"{key}.{name}", None, is_of_adapter=True)
        adder = layer if self._name in layer.scaling else None
        yield from self._parts_of(
            layer.base_layer, f"{adapter_path}base_layer.", merged_path, adder
        )

    def _refuse_settings(self, settings: Sequence[str], why: str) -> None:
        for setting in settings:
            if getattr(self._config, setting, None):
                raise CannotExport(f"its adapter has {setting}, {why}")

    def _source(self, tensor: torch.Tensor) -> str:
        return self._tensors[id(tensor)].name


def _active_adapter(model: Any) -> tuple[str, Any]:
    """Returns the one active adapter's name and configuration."""
    if isinstance(model, PeftModel):
        names = model.active_adapters
    elif is_pretrained(model) and "peft_config" in vars(model):
        layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
        names = sorted({name for layer in layers for name in layer.active_adapters})
    else:
        raise CannotExport(f"its adapter is inside a {type(model).__name__}, which is no PeftModel")
    if len(names) != 1:
        raise CannotExport(f"the active adapters are {names}, and an export handles exactly one")
    config = model.peft_config[names[0]]
    if config.peft_type != "LORA":
        raise CannotExport(f"its adapter has a {type(config).__name__}, and only LoRA is handled")
    return names[0], config


def _resized_embeddings(base: Any) -> set[int]:
    """The ids of the embeddings' parameters, if the base model's files have another vocabulary."""
    if not is_pretrained(base) or not base.name_or_path:
        return set()
    stored = _stored_vocabulary(base.config.__class__, base.name_or_path)
    return set() if stored in (None, _vocabulary(base.config)) else embedding_ids(base)


@cache
def _stored_vocabulary(config_class: Any, name_or_path: str) -> int | None:
    try:
        return _vocabulary(config_class.from_pretrained(name_or_path, local_files_only=True))
    except (OSError, ValueError):
        return None


def _vocabulary(config: Any) -> int | None:
    return getattr(config.get_text_config(), "vocab_size", None)


def _class_name(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__name__}"
