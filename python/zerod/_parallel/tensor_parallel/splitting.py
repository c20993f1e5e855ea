"""Leaves each rank its slice of the planned parameters, and runs their modules on DTensors.

A parameter stays the plain `nn.Parameter` that the optimizer and the script hold, with the shape of
the slice. Only within its module's forward does a DTensor of it take its place, so gradients arrive
as plain slices too.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from zerod._config import Config
from zerod._launch.ranks import Launch
from zerod._model import lazy
from zerod._model.tensors import JobTensor, Slice, export
from zerod._native import fingerprint
from zerod._parallel.layout import FetchWhole, Layout
from zerod._parallel.tensor_parallel.agreement import Agreement
from zerod._parallel.tensor_parallel.mesh import Mesh
from zerod._parallel.tensor_parallel.tp_plan import Style, make_plan
from zerod.errors import ConfigError, ZerodError


def refuse_if_split(model: nn.Module) -> None:
    for module in model.modules():
        if any(isinstance(hook, _Hook) for hook in module._forward_pre_hooks.values()):
            raise ConfigError("an earlier engine has split this model; build it anew")


class _Hook:
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __call__(self, *args: Any) -> Any:
        return self._call(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        raise ZerodError("a model that is split cannot be copied or pickled; use its state_dict()")


class TensorParallel(Layout):
    """The layout of consecutive ranks that split one copy of the model, and contribute as one."""

    is_alone = False

    def __init__(
        self, model: nn.Module, config: Config, launch: Launch, device: torch.device
    ) -> None:
        plan = make_plan(model, config.tensor_parallel)
        self._mesh = Mesh(launch, config.tensor_parallel, device, config.step_timeout_s)
        self._agreement = Agreement(self._mesh, device)
        self.reports_weight = self._mesh.rank == 0
        self.description = f" (tensor-parallel groups of {config.tensor_parallel})"
        self._model = model
        self._plan = plan
        given_all = {m for m, s in plan.styles if s.kind is nn.Linear and not s.takes_part}
        self._last = next((m for m in reversed(list(model.modules())) if m in given_all), None)
        self._shapes = {id(p): p.shape for p in model.parameters() if id(p) in plan.dimensions}
        self._sliced: dict[int, JobTensor] = {}  # By the parameter's `id`, once it is split.
        self._fetch: FetchWhole = lambda _: None
        self._has_compared_inputs = False
        self._saved: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()

    def assign_boxes(self, tensors: list[JobTensor]) -> None:
        rank, size = self._mesh.rank, self._mesh.size
        for tensor in tensors:
            key = id(tensor.parameter)
            if (dimension := self._plan.dimensions.get(key)) is None:
                tensor.is_pushed = key in self._plan.partial or tensor.id % size == rank
                continue
            tensor.shape = self._shapes[key]
            most = -(-tensor.shape[dimension] // size)  # As DTensor cuts.
            length = min(most, tensor.shape[dimension] - rank * most)
            tensor.slice = Slice(dimension, rank * most, length)

    def keep_boxes(self, tensors: list[JobTensor], fetch: FetchWhole) -> None:
        is_first, self._fetch = not self._sliced, fetch
        self._sliced = {id(t.parameter): t for t in tensors if t.slice is not None}
        if not is_first:
            return
        for tensor in self._sliced.values():
            assert tensor.parameter is not None
            # This takes no memory until it is written to, which at stage 3 it never is.
            values = torch.empty(tensor.own_shape, dtype=tensor.dtype, device="cpu")
            if lazy.backing_of(tensor.parameter) is None:
                tensor.parameter.data = values
            else:
                lazy.make_plain(tensor.parameter, values)
        for module, style in self._plan.styles:
            module.register_forward_pre_hook(_Hook(partial(self._enter, style)))
            module.register_forward_hook(
                _Hook(partial(self._leave, style)), prepend=True, always_call=True
            )
            module.register_state_dict_post_hook(_Hook(self._fill_state_dict))
            module.register_load_state_dict_pre_hook(_Hook(self._slice_state_dict))
        self._model.register_forward_pre_hook(_Hook(self._compare_inputs), with_kwargs=True)
        for name, parameter in self._plan.unverified.items():
            if parameter.requires_grad:
                self._agreement.watch(name, parameter)
        self._mesh.sync_random_state()

    def whole_of(self, value: torch.Tensor) -> torch.Tensor:
        if (tensor := self._sliced.get(id(value))) is None:
            return value
        if (whole := self._fetch(tensor)) is None:
            raise ZerodError(
                f"{tensor.name} is split, and its engine is closed; before close(), call "
                "engine.save_checkpoint() or state_dict()"
            )
        return whole

    def gather_boxes(
        self, among: list[JobTensor], wanted: list[JobTensor]
    ) -> dict[int, torch.Tensor]:
        if not self._mesh.any(bool(wanted)):
            return {}
        ids = {tensor.id for tensor in wanted}
        marks = self._mesh.exchange(torch.tensor([t.id in ids for t in among], dtype=torch.uint8))
        return {
            tensor.id: self._spread(lazy.read(tensor.value()).detach(), tensor).full_tensor().cpu()
            for tensor, is_wanted in zip(among, marks.any(0), strict=True)
            if is_wanted
        }

    def note_loss(self, loss: torch.Tensor) -> None:
        self._agreement.note_loss(loss)

    def confirm(self) -> None:
        self._agreement.check()

    def any(self, is_true: bool) -> bool:
        return self._mesh.any(is_true)

    def seat_of(self, index: int, count: int) -> tuple[int, int]:
        return (index - self._mesh.rank) // self._mesh.size, math.ceil(count / self._mesh.size)

    def sync_random_state(self) -> None:
        self._mesh.sync_random_state()

    def _spread(self, values: torch.Tensor, tensor: JobTensor | None = None) -> Any:
        """Wraps `values` in a DTensor, as a slice of `tensor` or else as replicated."""
        from torch.distributed.tensor import DTensor, Replicate, Shard

        if tensor is None or tensor.slice is None:
            return DTensor.from_local(values, self._mesh.device_mesh, [Replicate()])
        stride = torch.empty(tensor.shape, device="meta").stride()
        placements = [Shard(tensor.slice.dimension)]
        return DTensor.from_local(
            values, self._mesh.device_mesh, placements, shape=tensor.shape, stride=stride
        )

    def _enter(self, style: Style, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        from torch.distributed.tensor import DTensor, Shard

        for name, parameter in module.named_parameters(recurse=False):
            vars(module)[name] = self._spread(parameter, self._sliced.get(id(parameter)))
        if style.takes_part:
            part = DTensor.from_local(args[0], self._mesh.device_mesh, [Shard(args[0].ndim - 1)])
            return part, *args[1:]
        if module is self._last and _is_training(module):
            self._agreement.note_hidden(args[0])
        given = self._spread(args[0])
        if style.dimensions["weight"] == 1:
            given = given.redistribute(placements=[Shard(given.ndim - 1)])
        return given, *args[1:]

    def _leave(self, style: Style, module: nn.Module, _: object, output: Any) -> Any:
        from torch.distributed.tensor import Replicate, Shard

        for name in module._parameters:
            vars(module).pop(name, None)
        if output is None:  # Forward has raised.
            return None
        placement = Shard(output.ndim - 1) if style.gives_part else Replicate()
        return output.redistribute(placements=[placement]).to_local()

    def _compare_inputs(self, model: nn.Module, *inputs: Any) -> None:
        if not _is_training(model):
            return
        tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
        if not self._has_compared_inputs:  # At once, since other shapes would crash a collective.
            self._agreement.check_now(sum(fingerprint(export(t.cpu())) for t in tensors))
            self._has_compared_inputs = True
        for tensor in tensors:
            self._agreement.note_input(tensor)

    def _fill_state_dict(
        self, module: nn.Module, state: dict[str, Any], prefix: str, _: object
    ) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            tensor = self._sliced.get(id(parameter))
            if tensor is None or state[prefix + name] is parameter:  # keep_vars
                continue
            # Tied names get one tensor, by which save_pretrained knows them.
            tied = self._saved.get(id(parameter))
            if tied is None or not any(tied is other for other in state.values()):
                tied = self._saved[id(parameter)] = self.whole_of(parameter)
            state[prefix + name] = tied

    def _slice_state_dict(
        self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object
    ) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            tensor, given = self._sliced.get(id(parameter)), state.get(prefix + name)
            if tensor and tensor.slice and getattr(given, "shape", None) == tensor.shape:
                state[prefix + name] = tensor.slice.of(state[prefix + name])


def _is_training(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled()
