"""Tensors that have a shape and no memory. Each operator gets their values from their `Backing`.

This happens below autograd, so what backward saves is lazy too, and no use of a weight can pass
unnoticed: in whatever module, recomputation or script.
"""

import copy
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, Self

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.utils._pytree import tree_leaves, tree_map_only

from zerod._model.backing import Backing, Edit, Geometry, Resident, select
from zerod.errors import ZerodError

_aten = torch.ops.aten
_NEED_ONLY_THE_SHAPE = {
    getattr(_aten, name)
    for name in ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")
} | {_aten.new_empty, _aten.new_empty_strided, _aten.new_zeros, _aten.new_ones, _aten.new_full}
_GATHER = "use it within `with zerod.zero.GatheredParameters(parameter):`"


@dataclass(eq=False)
class Cell:
    """What a parameter and its views share."""

    backing: Backing
    shape: torch.Size
    # By id, since tensors compare by value.
    views: weakref.WeakValueDictionary[int, torch.Tensor] = field(
        default_factory=weakref.WeakValueDictionary
    )
    # The last copy that went into a state dict, and that dict's id.
    saved: tuple[int, weakref.ref[torch.Tensor]] | None = field(default=None, repr=False)


class LazyTensor(torch.Tensor):
    _cell: Cell
    _geometry: Geometry
    _owns_cell = False  # Otherwise it is a view, even if it was made a parameter.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def make(cls, cell: Cell, form: torch.Tensor, requires_grad: bool = False) -> Self:
        """Makes a lazy tensor with the dtype, sizes, strides and offset of `form`."""
        shape, strides, offset = form.shape, form.stride(), int(form.storage_offset())
        with torch.inference_mode(False):
            tensor: Self = torch.Tensor._make_wrapper_subclass(
                cls,
                shape,
                strides,
                offset,
                dtype=form.dtype,
                device=cell.backing.device,
                requires_grad=requires_grad,
            )
        torch._C._set_throw_on_mutable_data_ptr(tensor)
        is_whole = shape == cell.shape and offset == 0 and form.is_contiguous()
        tensor._cell = cell
        tensor._geometry = None if is_whole else (tuple(shape), strides, offset)
        return tensor

    @classmethod
    def make_parameter(cls, cell: Cell, form: torch.Tensor, requires_grad: bool) -> Self:
        parameter = cls.make(cell, form, requires_grad)
        vars(parameter).update(_owns_cell=True, _is_param=True)  # For isinstance(nn.Parameter).
        return parameter

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(operator, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        if self._cell.backing.exposed is not None:
            return self._exposed().detach()
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """As with any tensor, its earlier views keep the old values."""
        cell, backing = self._cell, self._cell.backing
        if (
            isinstance(values, LazyTensor)
            and values._cell is cell
            and values._geometry == self._geometry
        ):
            return
        if (
            isinstance(values, LazyTensor)
            and id(values) in values._cell.views
            and backing.fork(self.dtype)
            and values._cell.backing.fork(values.dtype)
        ):
            # Neither has a job yet, so they are tied.
            self._cell, self._geometry, self._owns_cell = values._cell, values._geometry, False
            _DATA.__set__(self, LazyTensor.make(values._cell, values))
            return
        same_form = (values.shape, values.dtype, values.device) == (
            self.shape,
            self.dtype,
            self.device,
        )
        if self._owns_cell and backing.exposed is not None and same_form:
            if (
                isinstance(values, LazyTensor)
                or values.storage_offset()
                or not values.is_contiguous()
            ):
                values = copy_of(values)
            backing.exposed = values.detach()
            return
        other = (
            _fork(values, values.dtype)
            if isinstance(values, LazyTensor) and _fork(self, self.dtype)
            else None
        )
        if (other := other or backing.replacement(values := copy_of(values))) is not None:
            return _replace_cell(self, other, values.shape, values.dtype)
        if not same_form or not self._owns_cell:
            raise ZerodError(
                f"{backing.name} can only be given values of its own shape, dtype and device now"
            )
        if cell.views:
            cell.backing, self._cell = (
                Resident(backing.name, backing.copy()),
                Cell(backing, cell.shape),
            )
        backing.keep(values)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not isinstance(args[0], torch.Tensor):
            return super().set_(*args, **kwargs)
        self.data = args[0]
        return self

    def __format__(self, specification: str) -> str:
        return format(read(self), specification)

    def data_ptr(self) -> int:
        return self._exposed().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._exposed().untyped_storage()

    def __dlpack__(self, **options: Any) -> Any:
        return self._exposed().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        if self._cell.backing.exposed is not None:
            return self._exposed().numpy(force=force)
        array = copy_of(self).numpy(force=force)
        array.flags.writeable = False  # Writing would change nothing.
        return array

    def tolist(self) -> Any:
        return read(self).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        with suppress(ZerodError):
            return repr(self._plain_copy())
        return f"<{self._cell.backing.name}: {self.dtype} {list(self.shape)}, not in this process>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self._owns_cell or (backing := _fork(self, self.dtype)) is None:
            return self._plain_copy()
        twin = LazyTensor.make_parameter(Cell(backing, self.shape), self, self.requires_grad)
        vars(twin).update(copy.deepcopy(_own_attributes(self), memo))
        return twin

    def _plain_copy(self) -> torch.Tensor:
        values = copy_of(self)
        return (
            nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        )

    def _exposed(self) -> torch.Tensor:
        backing = self._cell.backing
        if backing.exposed is None:
            raise ZerodError(f"{backing.name} has no memory of its own in this process; {_GATHER}")
        return select(backing.exposed, self._geometry)


_DATA: Any = torch._C.TensorBase.data


def cell_of(tensor: torch.Tensor) -> Cell | None:
    return tensor._cell if isinstance(tensor, LazyTensor) else None


def backing_of(tensor: torch.Tensor | None) -> Backing | None:
    return tensor._cell.backing if isinstance(tensor, LazyTensor) else None


def read(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the values in a tensor that has memory. The caller must not change them."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    backing = tensor._cell.backing
    return select(backing.read() if backing.exposed is None else backing.exposed, tensor._geometry)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    backing = backing_of(tensor)
    if backing is not None and backing.exposed is None and vars(tensor)["_geometry"] is None:
        return backing.copy()
    return read(tensor).detach().clone(memory_format=torch.contiguous_format)


def make_lazy(
    parameter: nn.Parameter | LazyTensor, backing: Backing, shape: torch.Size, dtype: torch.dtype
) -> None:
    """Gives the parameter this backing. Raises RuntimeError if a view or a graph holds it."""
    form = torch.empty(shape, dtype=dtype, device="meta")
    if not isinstance(parameter, LazyTensor):
        _swap(
            parameter,
            LazyTensor.make_parameter(Cell(backing, shape), form, parameter.requires_grad),
        )
    elif parameter._owns_cell and (parameter.shape, parameter.dtype, parameter.device) == (
        shape,
        dtype,
        backing.device,
    ):
        parameter._cell.backing = backing
    else:
        _replace_cell(parameter, backing, shape, dtype)


def _replace_cell(
    tensor: LazyTensor, backing: Backing, shape: torch.Size, dtype: torch.dtype
) -> None:
    """Gives the tensor a new cell. Its views keep the old one."""
    tensor._cell.views.pop(id(tensor), None)
    tensor._cell, tensor._geometry, tensor._owns_cell = Cell(backing, shape), None, True
    form = torch.empty(shape, dtype=dtype, device="meta")
    _DATA.__set__(tensor, LazyTensor.make(tensor._cell, form))


def make_plain(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """Gives a parameter this memory. If it cannot be swapped it stays lazy in form alone."""
    plain = nn.Parameter(values, parameter.requires_grad)
    if isinstance(parameter, LazyTensor):
        make_lazy(
            parameter, Resident(parameter._cell.backing.name, values), values.shape, values.dtype
        )
        with suppress(RuntimeError):
            _swap(parameter, plain)
    else:
        _swap(parameter, plain)


def guard_state_dict(module: nn.Module) -> None:
    """Makes `state_dict()` give copies of the module's own lazy parameters, in main memory."""
    if _fill_state_dict not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_fill_state_dict)


def unguard_state_dict(module: nn.Module) -> None:
    if not any(isinstance(parameter, LazyTensor) for parameter in module._parameters.values()):
        for key, hook in list(module._state_dict_hooks.items()):
            if hook is _fill_state_dict:
                del module._state_dict_hooks[key]


def _fill_state_dict(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for name in module._parameters:
        value = state.get(prefix + name)
        if not isinstance(value, LazyTensor) or isinstance(value, nn.Parameter):  # keep_vars
            continue
        cell = value._cell
        tied = cell.saved[1]() if cell.saved and cell.saved[0] == id(state) else None
        if tied is None or not any(tied is other for other in state.values()):
            tied = copy_of(value).cpu()
        state[prefix + name] = tied
        cell.saved = id(state), weakref.ref(tied)


def _swap(parameter: torch.Tensor, other: torch.Tensor) -> None:
    """Swaps their contents. The parameter keeps its identity, attributes and hooks."""
    vars(other).update(_own_attributes(parameter))
    before, after = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    torch.utils.swap_tensors(parameter, other)
    if before is not None:
        parameter._backward_hooks = before
    if after is not None:
        parameter._post_accumulate_grad_hooks = after


def _own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    ours = "_cell", "_geometry", "_owns_cell", "_is_param"
    return {key: value for key, value in vars(tensor).items() if key not in ours}


def _fork(tensor: LazyTensor, dtype: torch.dtype) -> Backing | None:
    backing = tensor._cell.backing
    return backing.fork(dtype) if tensor._geometry is None and backing.exposed is None else None


def _dispatch(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if isinstance(first, LazyTensor):
        result = _without_values(operator, first, args[1:], kwargs)
        if result is not NotImplemented:
            return result
    written = {id(tensor): tensor for tensor in _written(operator, args, kwargs)}
    if written and torch.Tag.inplace_view in operator.tags:
        name = next(iter(written.values()))._cell.backing.name
        raise ZerodError(f"{operator} cannot reshape {name} in place; use the operator that copies")
    if list(written) == [id(first)] and isinstance(first, LazyTensor):
        others = tree_leaves((args[1:], kwargs))
        if first._cell.backing.exposed is None and not any(
            isinstance(x, LazyTensor) for x in others
        ):
            first._cell.backing.edit(Edit(operator, first._geometry, args[1:], kwargs))
            return first

    def unwrap(tensor: LazyTensor) -> torch.Tensor:
        backing = tensor._cell.backing
        if id(tensor) in written and backing.exposed is None:
            return select(backing.writable(), tensor._geometry)
        return read(tensor)

    args, kwargs = tree_map_only(LazyTensor, unwrap, (args, kwargs))
    return operator(*args, **kwargs)


def _without_values(
    operator: Any, tensor: LazyTensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    if operator.overloadpacket in _NEED_ONLY_THE_SHAPE:
        untouched = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        return operator(untouched, *args, **kwargs)
    if operator is _aten._to_copy.default:
        dtype, device = kwargs.get("dtype") or tensor.dtype, kwargs.get("device") or tensor.device
        is_cast = dtype != tensor.dtype and device == tensor.device and not torch.is_grad_enabled()
        if is_cast and (other := _fork(tensor, dtype)) is not None:
            form = torch.empty(tensor.shape, dtype=dtype, device="meta")
            return LazyTensor.make(Cell(other, tensor.shape), form)
    if not operator.is_view:
        return NotImplemented
    if operator._can_decompose():  # Such as reshape, which may copy. Only under inference_mode.
        return operator.decompose(tensor, *args, **kwargs)
    form = torch.empty(tensor._cell.shape, dtype=tensor.dtype, device="meta")
    views = operator(select(form, tensor._geometry), *args, **kwargs)
    if any(v.dtype != tensor.dtype or v.is_conj() or v.is_neg() for v in tree_leaves(views)):
        return operator(tensor._exposed(), *args, **kwargs)
    return tree_map_only(torch.Tensor, partial(_view, tensor._cell), views)


def _view(cell: Cell, form: torch.Tensor) -> LazyTensor:
    view = LazyTensor.make(cell, form)
    cell.views[id(view)] = view
    return view


def _written(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[LazyTensor]:
    values = [
        args[position] if position < len(args) else kwargs.get(name)
        for position, name in _outputs(operator)
    ]
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, LazyTensor)] if values else []


@cache
def _outputs(operator: Any) -> list[tuple[int, str]]:
    """The positions and names of the arguments that it changes. Collectives do not say."""
    return [
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if (argument.alias_info and argument.alias_info.is_write) or operator.namespace == "c10d"
    ]


def _check_shallow_copy(target: torch.Tensor, source: torch.Tensor) -> Any:
    """`target.data = source` asks this, and would leave a plain tensor pointing at no memory."""
    if isinstance(source, LazyTensor) and not isinstance(target, LazyTensor):
        raise ZerodError(
            f"{source._cell.backing.name} has no memory to share; assign a clone() of it"
        )
    return _aten._has_compatible_shallow_copy_type.default.decompose(target, source)


_library = torch.library.Library("aten", "IMPL")
_library.impl("_has_compatible_shallow_copy_type", _check_shallow_copy, "PythonTLSSnapshot")
