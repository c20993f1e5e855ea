"""A model's parameters and persistent buffers, as the tensors of a job."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim import Optimizer

from zerod._model import sparse
from zerod._model.lazy import LazyTensor, read
from zerod._native import Kind, check_tensor_names
from zerod.errors import ConfigError, ZerodError

# Tells the C++ client which part of which tensor some values are. See _native.pyi.
Target = int | tuple[int, int, int] | tuple[int, list[int], list[int]]
_ORDINARY = torch.Tensor, nn.Parameter
_DTYPES = (each for each in vars(torch).values() if isinstance(each, torch.dtype))
_FLOAT8 = {dtype for dtype in _DTYPES if dtype.itemsize == 1 and dtype.is_floating_point}


@dataclass(frozen=True)
class Slice:
    """A tensor-parallel rank's part of a tensor."""

    dimension: int
    start: int
    length: int

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.narrow(self.dimension, self.start, self.length)

    def shape_in(self, whole: torch.Size) -> torch.Size:
        return torch.Size((*whole[: self.dimension], self.length, *whole[self.dimension + 1 :]))


class Member(NamedTuple):
    """What one of a model's names stands for: a dense tensor, or a component of a sparse buffer."""

    name: str
    owner: nn.Module
    attribute: str
    whole: torch.Tensor
    component: str
    value: torch.Tensor

    @property
    def is_parameter(self) -> bool:
        return self.attribute in self.owner._parameters


@dataclass(eq=False)
class JobTensor:
    id: int
    names: list[str]  # A tied tensor has several.
    kind: Kind
    dtype: torch.dtype
    device: torch.device
    shape: torch.Size
    group: int
    owner: nn.Module
    attribute: str
    parameter: nn.Parameter | None  # None for a buffer, which its owner may replace.
    co_owners: list[nn.Module] = field(default_factory=list)  # A tied tensor's other modules.
    slice: Slice | None = None  # The box that this rank holds, if it is not all of it.
    is_pushed: bool = True  # Otherwise another rank sends the same gradient.
    component: str = ""  # Which of a sparse buffer's dense tensors it is.
    is_shared: bool = False  # It has elements in common with another tensor.
    is_outdated: bool = False  # It was released, and has been given values of another shape since.

    @property
    def own_shape(self) -> torch.Size:
        return self.shape if self.slice is None else self.slice.shape_in(self.shape)

    @property
    def target(self) -> Target:
        if self.slice is None:
            return self.id
        offset = [0] * len(self.shape)
        offset[self.slice.dimension] = self.slice.start
        return self.id, offset, list(self.own_shape)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def identity(self) -> object:
        """A key that stays the same when the tensor is renamed."""
        if self.parameter is None:
            return id(self.owner), self.attribute, self.component
        return id(self.parameter)

    @property
    def must_stay(self) -> bool:
        """Whether even stage 3 must keep it, as cuDNN holds an RNN's weights in one block."""
        return self.is_shared or (self.device.type != "cpu" and isinstance(self.owner, nn.RNNBase))

    @property
    def whole(self) -> torch.Tensor | None:
        """The parameter or the buffer, unless that has been removed."""
        return self.owner._buffers.get(self.attribute) if self.parameter is None else self.parameter

    @property
    def has_form(self) -> bool:
        """Whether the model's tensor is still what the job knows it as.

        Otherwise this trainer neither sends nor fetches it, until the job has been amended.
        """
        return self.value_in_form() is not None

    @property
    def can_become_lazy(self) -> bool:
        """It is false for a subclass, such as a quantized weight, whose behaviour must stay."""
        return type(self.parameter) in (nn.Parameter, LazyTensor)

    def spec(self) -> tuple[str, list[str], Kind, str, list[int], int]:
        dtype = str(self.dtype).removeprefix("torch.")
        return self.name, self.names[1:], self.kind, dtype, list(self.shape), self.group

    def value_as_found(self) -> torch.Tensor:
        """The model's tensor, which may have yet to be cast and moved."""
        if (tensor := self._find()) is None:
            raise ZerodError(f"{self.name} has been removed from the model")
        return tensor

    def value(self) -> torch.Tensor:
        """The model's tensor, which must still be what the job knows it as."""
        tensor = self.value_as_found()
        if not self._fits(tensor):
            raise ZerodError(
                f"{self.name} is now {tensor.dtype} {list(tensor.shape)} on {tensor.device}, but "
                f"the job has it as {self.dtype} {list(self.own_shape)} on {self.device}; cast and "
                "move a trained tensor before zerod.initialize, and resize it between steps"
            )
        return tensor

    def value_in_form(self) -> torch.Tensor | None:
        """The model's tensor, if it `has_form`."""
        value = self._find()
        return value if value is not None and self._fits(value) and not self.is_outdated else None

    def _find(self) -> torch.Tensor | None:
        if self.parameter is not None:
            return self.parameter
        if (whole := self.whole) is None:
            return None
        if self.component:
            return sparse.component_of(whole, self.component)
        return whole if whole.layout is torch.strided else None

    def _fits(self, value: torch.Tensor) -> bool:
        shape = self.shape if self.slice is None else self.own_shape
        return value.dtype is self.dtype and value.shape == shape and value.device == self.device


def in_form(tensors: Iterable[JobTensor]) -> list[tuple[JobTensor, torch.Tensor]]:
    """Returns those that have their form, each with its value."""
    return [(each, value) for each in tensors if (value := each.value_in_form()) is not None]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its memory holds just its values, in order. PyTorch negates and conjugates lazily."""
    lazy = tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()
    return tensor.is_contiguous() and not lazy and not isinstance(tensor, LazyTensor)


def export(tensor: torch.Tensor) -> object:
    """Returns a DLPack capsule for one call of the C++ client. It copies unless `is_plain`."""
    plain = tensor if type(tensor) in _ORDINARY else read(tensor).detach()
    if not is_plain(plain):
        plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=plain.device).copy_(
            plain.detach()
        )
    if _is_float8(plain):  # Not every PyTorch can export those.
        plain = plain.detach().view(torch.uint8)
    return torch.to_dlpack(plain)  # type: ignore[attr-defined]


def _is_float8(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _FLOAT8


def dense_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def copy_into(target: torch.Tensor, values: torch.Tensor) -> None:
    if 0 not in target.stride():
        target.detach().copy_(values)
    elif not (target == (values := values.to(target.device))).all():
        target.data = values  # An expanded tensor has no room for them.


def cast_and_move(model: nn.Module, tensors: Iterable[JobTensor], device: torch.device) -> None:
    """Casts the tensors and puts them on `device`, along with the buffers that no job has."""
    for tensor in tensors:
        value = tensor.value_as_found()
        if (value.dtype, value.device) != (tensor.dtype, device) and not tensor.component:
            value.data = value.data.to(device, tensor.dtype)
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.device != device and buffer.layout is torch.strided:
                buffer.data = buffer.data.to(device)
            elif buffer.device != device:
                setattr(module, name, buffer.to(device))
        if isinstance(module, nn.RNNBase) and device.type != "cpu":
            module.flatten_parameters()


def list_tensors(
    model: nn.Module,
    optimizer: Optimizer,
    dtype: torch.dtype | None,
    device: torch.device,
    before: Sequence[JobTensor] = (),
) -> list[JobTensor]:
    """Lists the tensors in module order, which is near that of forward, as cast to `dtype`.

    A tensor that was trained `before` keeps its optimizer state while it is frozen, as in PyTorch.
    One that was there before, and is not trained, keeps the dtype that the script has given it.
    """
    trained_as = {t.identity: t.dtype for t in before if t.kind is Kind.TRAINABLE}
    known = {key for tensor in before for key in (tensor.identity, *tensor.names)}
    groups = {
        id(parameter): index
        for index, group in enumerate(optimizer.param_groups)
        for parameter in group["params"]
    }
    stepped = set() if before else _with_state(optimizer)
    dtypes = dtypes_under(model, dtype)
    listed = list(members(model))
    check_tensor_names(len(listed), sum(len(member.name.encode()) for member in listed))
    found: dict[tuple[int, str], JobTensor] = {}
    for member in listed:
        name, owner, attribute, whole, component, value = member
        if (tied := found.get((key := id(whole), component))) is not None:
            tied.names.append(name)
            tied.co_owners.append(owner)
            continue
        _check_supported(name, value, device)
        parameter = value if member.is_parameter else None
        trained = key in groups and (value.requires_grad or key in trained_as or key in stepped)
        is_cast = not component and (trained or known.isdisjoint((key, name)))
        found[key, component] = JobTensor(
            id=len(found),
            names=[name],
            kind=Kind.TRAINABLE if trained else Kind.BUFFER if parameter is None else Kind.FROZEN,
            dtype=trained_as.get(key, dtypes.get(key, value.dtype)) if is_cast else value.dtype,
            device=device,
            shape=value.shape,
            group=groups[key] if trained else 0,
            owner=owner,
            attribute=attribute,
            parameter=parameter,  # type: ignore[arg-type]
            component=component,
        )
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            raise _is_meta(name)
    tensors = list(found.values())
    if groups and not before and not any(tensor.kind is Kind.TRAINABLE for tensor in tensors):
        raise ConfigError("there is nothing to train: no optimizer parameter has requires_grad")
    return tensors


def _with_state(optimizer: Optimizer) -> set[int]:
    """Returns the `id`s of the parameters that the optimizer has stepped before it came here."""
    states = (each.state for each in getattr(optimizer, "members", [optimizer]))
    return {
        id(parameter)
        for state in states
        for parameter, own in (state.items() if isinstance(state, dict) else ())
        if isinstance(own, dict) and own.get("step", 1) and any(map(torch.is_tensor, own.values()))
    }


def dtypes_under(model: nn.Module, dtype: torch.dtype | None) -> dict[int, torch.dtype]:
    """What casting the model to `dtype` makes of each tensor that it affects, by the tensor's `id`.

    Parameters get `dtype`, and most buffers keep their own. What the model lists for fp32 is fp32,
    and float8 stays as it is.
    """
    if dtype is None:
        return {}
    patterns = _patterns_kept_in_fp32(model, dtype)
    dtypes = {}
    for name, owner, attribute, value in walk(model):
        # bitsandbytes may pack its 4-bit values into a tensor of a floating-point dtype.
        if not value.is_floating_point() or _is_float8(value) or hasattr(value, "quant_state"):
            continue
        if any(name.startswith(path) and p.search(name[len(path) :]) for path, p in patterns):
            dtypes[id(value)] = torch.float32
        # The normalisation kernels need their running statistics in the weights' dtype.
        elif attribute in owner._parameters or (isinstance(owner, _NormBase) and owner.affine):
            dtypes.setdefault(id(value), dtype)
    return dtypes


def _patterns_kept_in_fp32(
    model: nn.Module, dtype: torch.dtype
) -> list[tuple[str, re.Pattern[str]]]:
    """The lists that transformers defines, each with the path of the module that has it."""
    lists = ["_keep_in_fp32_modules_strict"] + ["_keep_in_fp32_modules"] * (dtype == torch.float16)
    return [
        (f"{path}." if path else "", re.compile(glob.replace("*", ".*")))
        for path, module in model.named_modules(remove_duplicate=False)
        for attribute in lists
        # A wrapper's __getattr__ would answer with the list of the model within it.
        for glob in vars(module).get(attribute, getattr(type(module), attribute, None)) or ()
    ]


def walk(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, value in own_tensors(module):
            yield f"{path}.{attribute}" if path else attribute, module, attribute, value


def members(model: nn.Module) -> Iterator[Member]:
    for name, owner, attribute, whole in walk(model):
        if attribute in owner._parameters or whole.layout not in sparse.COMPONENTS:
            yield Member(name, owner, attribute, whole, "", whole)
            continue
        for component, get in sparse.COMPONENTS[whole.layout].items():
            yield Member(f"{name}.{component}", owner, attribute, whole, component, get(whole))


def own_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the module's parameters and persistent buffers, without those of its children."""
    for attribute, value in (*module._parameters.items(), *module._buffers.items()):
        if value is not None and attribute not in module._non_persistent_buffers_set:
            yield attribute, value


def embedding_ids(model: Any) -> set[int]:
    """Returns the `id`s of the parameters of a transformers model's input embeddings and head."""
    ids: set[int] = set()
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        # A model that has none lacks the method, raises from it, or returns None.
        with suppress(AttributeError, NotImplementedError):
            ids.update(map(id, getattr(model, getter)().parameters()))
    return ids


def _is_meta(name: str) -> ConfigError:
    return ConfigError(
        f"{name} is on the meta device, so it has no values; build the model within "
        "zerod.zero.Init() instead"
    )


def _check_supported(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if nn.parameter.is_lazy(tensor):
        raise ConfigError(f"{name} is not initialized yet; run one forward pass first")
    if tensor.is_meta:
        raise _is_meta(name)
    if hasattr(tensor, "ds_tensor"):
        raise ConfigError(
            f"DeepSpeed has partitioned {name}, by its own zero.Init or for an HfDeepSpeedConfig; "
            "start the script with python -m zerod run, so that zerod stands in for it"
        )
    if not tensor.is_cpu and tensor.device != device:
        raise ConfigError(f"{name} is on {tensor.device}, but the trainer is on {device}")
    dispatches = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if (
        tensor.layout != torch.strided
        or tensor.is_quantized
        or (dispatches and not isinstance(tensor, LazyTensor))
    ):
        raise ConfigError(f"{name} is not a plain dense tensor, so zerod cannot hold it")
