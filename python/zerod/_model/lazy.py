"""Tensors that have a shape and no memory. Each operator gets their values from their `Backing`.

This happens below autograd, so what backward saves is lazy too, and no use of a weight can pass
unnoticed: in whatever module, recomputation or script.
"""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from operator import attrgetter
from typing import Any, Self

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

from zerod._base.allocation import CAN_FORBID_ACCESS, forbid_access
from zerod._model.backing import Backing, Edit, Geometry, Resident, backing_for, select
from zerod._model.loans import Entry, Loan, lend_to_call, unseen
from zerod._model.tracing import ForCompiler, Traced, accept_higher_order_operators, is_compiling
from zerod.errors import ZerodError

form_of = attrgetter("shape", "dtype", "device")

_aten = torch.ops.aten
_NEED_ONLY_THE_SHAPE = {
    getattr(_aten, name)
    for name in ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like")
} | {_aten.new_empty, _aten.new_empty_strided, _aten.new_zeros, _aten.new_ones, _aten.new_full}
_TRANSPOSITIONS = {_aten.t.default, _aten.transpose.int}
_NO_MEMORY_FOR_CPP = (
    "zerod holds this weight, so C++ cannot read its memory; register the function as an operator "
    "with torch.library, or give it weight.clone()"
)


@dataclass(eq=False)
class Cell:
    """What a parameter and its views share."""

    backing: Backing
    shape: torch.Size
    dtype: torch.dtype
    # By id, since tensors compare by value.
    views: weakref.WeakValueDictionary[int, torch.Tensor] = field(
        default_factory=weakref.WeakValueDictionary
    )
    is_tied: bool = False  # It has been given to another parameter, through `.data`.
    # The last view that went into a state dict, and that dict's id.
    saved: "tuple[int, weakref.ref[LazyTensor]] | None" = field(default=None, repr=False)

    def form(self, geometry: Geometry | None = None) -> torch.Tensor:
        return select(torch.empty(self.shape, dtype=self.dtype, device="meta"), geometry)


class LazyTensor(torch.Tensor):
    _cell: Cell
    _geometry: Geometry | None
    _owns_cell = False  # Otherwise it is a view, even if it was made a parameter.
    _entry: Entry | None = None  # It is set for a tensor of a state dict, and for its views.

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def make(cls, cell: Cell, form: torch.Tensor | Geometry, requires_grad: bool = False) -> Self:
        """Makes a lazy tensor with the dtype, sizes, strides and offset of `form`."""
        geometry = form if isinstance(form, Geometry) else Geometry.of(form)
        sizes, strides, offset, dtype = geometry
        device = cell.backing.device
        with torch._C._InferenceMode(False):
            tensor: Self = torch.Tensor._make_wrapper_subclass(
                cls, sizes, strides, offset, dtype=dtype, device=device, requires_grad=requires_grad
            )
        torch._C._set_throw_on_mutable_data_ptr(tensor)
        tensor._cell, tensor._geometry = cell, geometry
        if not isinstance(cell.backing, Traced):
            if CAN_FORBID_ACCESS:
                forbid_access(tensor, _NO_MEMORY_FOR_CPP)
            if (sizes, dtype, offset) == (cell.shape, cell.dtype, 0) and tensor.is_contiguous():
                tensor._geometry = None
        return tensor

    @classmethod
    def make_owner(cls, cell: Cell) -> Self:
        tensor = cls.make(cell, cell.form())
        tensor._owns_cell = True
        return tensor

    @classmethod
    def make_parameter(cls, cell: Cell, requires_grad: bool) -> Self:
        parameter = cls.make(cell, cell.form(), requires_grad)
        vars(parameter).update(_owns_cell=True, _is_param=True)  # For isinstance(nn.Parameter).
        return parameter

    @classmethod
    @_disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(operator, args, kwargs or {})

    @ForCompiler
    def __tensor_flatten__(self) -> tuple[list[str], object]:
        whole = tuple(self._cell.shape), self._cell.dtype, self.device
        return ["_handle"], (*whole, int(self.storage_offset()), self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        inner: dict[str, torch.Tensor], facts: Any, sizes: Any, strides: Any
    ) -> "LazyTensor":
        handle, (shape, dtype, device, *rest) = inner["_handle"], facts
        is_real = type(handle) is torch.Tensor and not handle.is_meta
        backing = backing_for(handle) if is_real else Traced(handle, shape, dtype, device)
        accept_higher_order_operators(LazyTensor, _alias)
        cell = Cell(backing, torch.Size(shape), dtype)
        return LazyTensor.make(cell, Geometry(tuple(sizes), tuple(strides), *rest))

    def _stable_hash_for_caching(self) -> str:
        return repr((self.__tensor_flatten__(), self.shape, self.stride(), self.requires_grad))

    @property
    def _handle(self) -> torch.Tensor:
        return self._cell.backing.graph_input

    @property
    @_disable_dynamo
    def data(self) -> torch.Tensor:
        if self._cell.backing.exposed is not None:
            return _alias(self)
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    @_disable_dynamo
    def data(self, values: torch.Tensor) -> None:
        _assign(self, values)

    @_disable_dynamo
    def set_(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not isinstance(args[0], torch.Tensor):
            return super().set_(*args, **kwargs)
        self.data = args[0]
        return self

    @_disable_dynamo
    def __format__(self, specification: str) -> str:
        return format(read(self), specification)

    @_disable_dynamo
    def data_ptr(self) -> int:
        return _addressed(self).data_ptr()

    const_data_ptr = data_ptr

    @_disable_dynamo
    def untyped_storage(self) -> torch.UntypedStorage:
        if isinstance(self._cell.backing, Traced) or is_compiling():
            return super().untyped_storage()  # The compiler only asks which tensors share one.
        values = _addressed(self)
        storage = values.untyped_storage()
        start_bytes = (values.storage_offset() - self.storage_offset()) * self.itemsize
        return storage[start_bytes:] if start_bytes else storage

    @_disable_dynamo
    def __dlpack__(self, **options: Any) -> Any:
        return _alias(self).__dlpack__(**options)

    @_disable_dynamo
    def numpy(self, *, force: bool = False) -> Any:
        return (_alias(self) if self.is_cpu else read(self)).numpy(force=force)

    @_disable_dynamo
    def tolist(self) -> Any:
        return read(self).tolist()

    @_disable_dynamo
    def __repr__(self) -> str:  # type: ignore[override]
        if not isinstance(self._cell.backing, Traced):
            with suppress(ZerodError):
                return repr(self._plain_copy())
        return f"<{self._cell.backing.name}: {self.dtype} {list(self.shape)}, not in this process>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self._owns_cell or (backing := _fork(self, self.dtype)) is None:
            return self._plain_copy()
        twin = LazyTensor.make_parameter(Cell(backing, self.shape, self.dtype), self.requires_grad)
        vars(twin).update(copy.deepcopy(own_attributes(self), memo))
        return twin

    def _plain_copy(self) -> torch.Tensor:
        """A state dict's copy is in main memory, since a GPU may have no room for the model."""
        if isinstance(self, nn.Parameter):
            return nn.Parameter(copy_of(self), self.requires_grad)
        return copy_of(self) if self._entry is None else copy_of(self).cpu()


_DATA: Any = torch._C.TensorBase.data


def cell_of(tensor: torch.Tensor) -> Cell | None:
    return tensor._cell if isinstance(tensor, LazyTensor) else None


def backing_of(tensor: torch.Tensor | None) -> Backing | None:
    return tensor._cell.backing if isinstance(tensor, LazyTensor) else None


def read(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the values in a tensor that has memory. The caller must not change them."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    return select(tensor._cell.backing.current(), tensor._geometry)


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    backing = backing_of(tensor)
    if backing is not None and backing.exposed is None and vars(tensor)["_geometry"] is None:
        return backing.copy()
    return read(tensor).detach().clone(memory_format=torch.contiguous_format)


def hand_over(parameter: torch.Tensor) -> torch.Tensor | None:
    """Returns the parameter's memory, if it has any, just before it gets another backing."""
    if not isinstance(parameter, LazyTensor):
        return parameter.data
    return parameter._cell.backing.hand_over() if parameter._owns_cell else None


def is_in_state_dict(parameter: torch.Tensor) -> bool:
    """Whether the script still has a state dict's tensor for this lazy parameter."""
    views = parameter._cell.views.values() if isinstance(parameter, LazyTensor) else ()
    return any(isinstance(view, LazyTensor) and view._entry is not None for view in views)


def make_lazy(
    parameter: nn.Parameter | LazyTensor, backing: Backing, shape: torch.Size, dtype: torch.dtype
) -> None:
    """Gives the parameter this backing. Raises RuntimeError if a view or a graph holds it."""
    if not isinstance(parameter, LazyTensor):
        cell = Cell(backing, shape, dtype)
        _swap(parameter, LazyTensor.make_parameter(cell, parameter.requires_grad))
    elif parameter._owns_cell and form_of(parameter) == (shape, dtype, backing.device):
        parameter._cell.backing = backing
    else:
        _move(parameter, Cell(backing, shape, dtype))


def _move(tensor: LazyTensor, cell: Cell, geometry: Geometry | None = None) -> None:
    """Puts the tensor in another cell. Its views keep the old one."""
    tensor._cell.views.pop(id(tensor), None)
    tensor._cell, tensor._geometry, tensor._owns_cell = cell, geometry, geometry is None
    _DATA.__set__(tensor, LazyTensor.make(cell, cell.form(geometry)))


def _assign(tensor: LazyTensor, values: torch.Tensor) -> None:
    """Does `tensor.data = values`: they share memory, and earlier views keep the old values."""
    cell, backing = tensor._cell, tensor._cell.backing
    if isinstance(values, LazyTensor):
        if values._cell is cell and values._geometry == tensor._geometry:
            return
        if not backing.belongs_to_job and not values._cell.backing.belongs_to_job:
            values._cell.is_tied = True
            return _move(tensor, values._cell, values._geometry)
    given = _alias(values) if isinstance(values, LazyTensor) else values.detach()
    if backing.exposed is not None and tensor._owns_cell and _is_same(given, backing.exposed):
        return
    with torch.inference_mode(False):
        memory = given.resolve_conj().resolve_neg().contiguous()
    if (other := backing.replacement(memory)) is not None:
        _move(tensor, Cell(other, memory.shape, memory.dtype))
    elif not tensor._owns_cell or form_of(memory) != form_of(tensor):
        raise ZerodError(
            f"{backing.name} can only be given values of its own shape, dtype and device now"
        )
    else:
        if cell.views or cell.is_tied:
            before = backing.copy() if backing.exposed is None else backing.exposed
            cell.backing = Resident(backing.name, before)
            tensor._cell = Cell(backing, cell.shape, cell.dtype)
        backing.share(memory, is_edit=True)
    copied_from = None if memory is given else StorageWeakRef(given.untyped_storage())
    tensor._cell.backing.copied_from = copied_from


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return form_of(first) == form_of(second) and first.is_set_to(second)


def _alias(tensor: LazyTensor) -> torch.Tensor:
    """Returns a plain tensor in the parameter's memory, which stays for as long as that is held."""
    if isinstance(tensor._cell.backing, Traced):
        return read(tensor)
    loan = Loan(tensor._cell.backing, for_operator=tensor._entry is None)
    assert loan.backing.exposed is not None
    with unseen():
        return select(loan.backing.exposed, tensor._geometry).detach()


def _addressed(tensor: LazyTensor) -> torch.Tensor:
    """Returns a plain tensor in memory that stays for as long as the caller may use its address."""
    backing = tensor._cell.backing
    with unseen():
        if not lend_to_call(backing) and tensor._entry is not None:
            return select(tensor._entry.memory(backing), tensor._geometry)
        if backing.exposed is None:
            raise ZerodError(
                f"{backing.name} has an address only during a forward or backward call; elsewhere "
                "use it within `with zerod.zero.GatheredParameters(parameter):`"
            )
        return select(backing.exposed, tensor._geometry)


@contextmanager
def showing(parameter: torch.Tensor, values: torch.Tensor) -> Iterator[None]:
    """Gives a parameter, lazy or not, these values of any shape for the length of the block."""
    if isinstance(parameter, LazyTensor):
        cell = parameter._cell
        undo: Callable[[], None] = partial(_move, parameter, cell)
        _move(parameter, Cell(Resident(cell.backing.name, values), values.shape, values.dtype))
    else:
        undo = partial(setattr, parameter, "data", parameter.data)
        parameter.data = values
    try:
        yield
    finally:
        undo()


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


def give_ties_memory(tensors: Iterable[torch.Tensor]) -> None:
    """Puts lazy parameters that share values with another of the `tensors` in one plain memory."""
    by_cell = defaultdict(list)
    for tensor in tensors:
        if isinstance(tensor, LazyTensor):
            by_cell[tensor._cell].append(tensor)
    for cell, tied in by_cell.items():
        if len(tied) == 1:
            continue
        cell.backing = Resident(cell.backing.name, memory := cell.backing.take())
        for tensor in tied:
            if isinstance(tensor, nn.Parameter):
                make_plain(tensor, select(memory, tensor._geometry))


def guard_state_dict(module: nn.Module) -> None:
    """Makes `state_dict()` give views of the module's own lazy parameters that can be saved."""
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
            value._entry, cell.saved = Entry(), (id(state), weakref.ref(value))
        elif tied._geometry == value._geometry:
            state[prefix + name] = tied  # So it is copied and pickled once.
        else:
            value._entry = tied._entry


def _swap(parameter: torch.Tensor, other: torch.Tensor) -> None:
    """Swaps their contents. The parameter keeps its identity, attributes and hooks."""
    vars(other).update(own_attributes(parameter))
    before, after = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    torch.utils.swap_tensors(parameter, other)
    if before is not None:
        parameter._backward_hooks = before
    if after is not None:
        parameter._post_accumulate_grad_hooks = after


def own_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    ours = "_cell", "_geometry", "_owns_cell", "_entry", "_is_param"
    return {key: value for key, value in vars(tensor).items() if key not in ours}


def _fork(tensor: LazyTensor, dtype: torch.dtype) -> Backing | None:
    backing = tensor._cell.backing
    return backing.fork(dtype) if tensor._geometry is None and backing.exposed is None else None


def _dispatch(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if isinstance(first, LazyTensor) and _may_need_no_values(operator):
        result = _without_values(operator, first, args[1:], kwargs)
        if result is not NotImplemented:
            return result
    if operator is _aten.detach_.default:  # In inference mode, autograd does not take it first.
        return first
    if _only_reads(operator):
        return operator(*_read_all(args), **{key: _read_all(x) for key, x in kwargs.items()})
    if operator.namespace == "c10d":  # A collective does not say what it changes, nor when.
        args, kwargs = tree_map_only(LazyTensor, _alias, (args, kwargs))
        return operator(*args, **kwargs)
    written = {id(tensor): tensor for tensor in _written(operator, args, kwargs)}
    if written and torch.Tag.inplace_view in operator.tags:
        name = next(iter(written.values()))._cell.backing.name
        raise ZerodError(f"{operator} cannot reshape {name} in place; use the operator that copies")
    if list(written) == [id(first)] and isinstance(first, LazyTensor):
        if operator is _aten.copy_.default and first._cell.backing.is_loading:
            args = first, copy_of(args[1]).cpu() if backing_of(args[1]) else args[1], *args[2:]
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


def _read_all(argument: Any) -> Any:
    """It is several times as fast as `tree_map_only`, and nearly every operator needs it."""
    if isinstance(argument, LazyTensor):
        return read(argument)
    return list(map(_read_all, argument)) if isinstance(argument, (list, tuple)) else argument


def _without_values(
    operator: Any, tensor: LazyTensor, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    cell = tensor._cell
    is_traced = isinstance(cell.backing, Traced)
    if operator in _TRANSPOSITIONS and not is_traced:
        return _view(tensor, _transposed(operator, cell.shape, cell.dtype, tensor._geometry, *args))
    if operator.overloadpacket in _NEED_ONLY_THE_SHAPE:
        untouched = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        return operator(untouched, *args, **kwargs)
    if operator is _aten._to_copy.default:
        dtype, device = kwargs.get("dtype") or tensor.dtype, kwargs.get("device") or tensor.device
        is_cast = dtype != tensor.dtype and device == tensor.device and not torch.is_grad_enabled()
        if is_cast and (other := _fork(tensor, dtype)) is not None:
            cast = Cell(other, tensor.shape, dtype)
            return LazyTensor.make(cast, cast.form())
    if not operator.is_view:
        return NotImplemented
    if operator._can_decompose():  # Such as reshape, which may copy. Only under inference_mode.
        return operator.decompose(tensor, *args, **kwargs)
    # The compiler drops a fetch of which only the sizes are used, and those may be symbols.
    base = read(tensor) if is_traced else cell.form(tensor._geometry)
    forms = operator(base, *args, **kwargs)
    if any(form.is_conj() or form.is_neg() for form in tree_leaves(forms)):
        return operator(_alias(tensor), *args, **kwargs)
    return tree_map_only(torch.Tensor, partial(_view, tensor), forms)


@lru_cache(maxsize=1024)
def _transposed(
    operator: Any, shape: torch.Size, dtype: torch.dtype, geometry: Geometry | None, *args: int
) -> Geometry:
    """Every linear layer asks this in every pass."""
    whole = torch.empty(shape, dtype=dtype, device="meta")
    return Geometry.of(operator(select(whole, geometry), *args))


def _view(base: LazyTensor, form: torch.Tensor | Geometry) -> LazyTensor:
    view = base.make(base._cell, form)
    view._entry = base._entry
    if isinstance(base._cell.backing, Traced):
        torch._functionalize_unsafe_set(view, base)  # The compiler knows views by their storage.
    else:
        base._cell.views[id(view)] = view
    return view


def _written(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[LazyTensor]:
    values = [
        args[position] if position < len(args) else kwargs.get(name)
        for position, name in _outputs(operator)
    ]
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, LazyTensor)] if values else []


@cache
def _may_need_no_values(operator: Any) -> bool:
    is_cast = operator is _aten._to_copy.default
    return operator.is_view or is_cast or operator.overloadpacket in _NEED_ONLY_THE_SHAPE


@cache
def _only_reads(operator: Any) -> bool:
    return operator.namespace != "c10d" and not _outputs(operator)


@cache
def _outputs(operator: Any) -> list[tuple[int, str]]:
    """The positions and names of the arguments that it changes."""
    return [
        (position, argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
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
