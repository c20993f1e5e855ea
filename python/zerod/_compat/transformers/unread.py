"""Tensors that are still in their files, and what is to be done to them once they are read.

transformers casts, stacks, splits and transposes a file's tensors as it loads them. On an
`UnreadTensor` such an operator only works out the result's shape, and is run later.
"""

from functools import partial
from typing import Any, Self

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from zerod._model.deferred import Recipe
from zerod.errors import CheckpointError


class UnreadTensor(torch.Tensor):
    _recipe: Recipe

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def make(cls, form: torch.Tensor, recipe: Recipe) -> Self:
        """`recipe` returns a new tensor each time, with the dtype, sizes and strides of `form`."""
        tensor: Self = torch.Tensor._make_wrapper_subclass(
            cls, form.shape, form.stride(), dtype=form.dtype, device=torch.device("cpu")
        )
        tensor._recipe = recipe
        return tensor

    def read(self) -> torch.Tensor:
        """Returns contiguous values that have their memory to themselves."""
        values = self._recipe()
        if values.is_contiguous() and values.untyped_storage().nbytes() == values.nbytes:
            return values
        return values.clone(memory_format=torch.contiguous_format)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        run = partial(_run, operator, args, kwargs)
        if operator._schema.is_mutable:
            if any(isinstance(each, cls) for each in tree_leaves((args[0], kwargs.get("out")))):
                raise CheckpointError(
                    f"transformers applies {operator} to a weight in place as it loads, which "
                    "zerod cannot put off; use the model class's own from_pretrained"
                )
            return run()
        if (result := _result_without_values(operator, args, kwargs)) is None:
            return run()
        forms, structure = tree_flatten(result)
        tensors = [cls.make(form, partial(_output, run, index)) for index, form in enumerate(forms)]
        return tree_unflatten(tensors, structure)


def _run(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(UnreadTensor, lambda tensor: tensor._recipe(), (args, kwargs))
    return operator(*args, **kwargs)


def _output(run: Recipe, index: int) -> torch.Tensor:
    output: torch.Tensor = tree_leaves(run())[index]
    return output


def _result_without_values(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns meta tensors, or None if the operator has to run now."""
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return None
    if (device := kwargs.get("device")) is not None:
        if device.type != "cpu":
            return None
        kwargs = kwargs | {"device": torch.device("meta")}
    args, kwargs = tree_map_only(torch.Tensor, _form_of, (args, kwargs))
    try:
        result = operator(*args, **kwargs)
    except RuntimeError:  # The result depends on the values.
        return None
    return result if all(isinstance(each, torch.Tensor) for each in tree_leaves(result)) else None


def _form_of(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
