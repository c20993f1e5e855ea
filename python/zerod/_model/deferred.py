"""Parameters that have no job yet. They are held as the way to make their values again.

That is a file's tensor, or the operators that initialised them, with the random generator's state.
What cannot be repeated so goes to a temporary file.
"""

import os
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from zerod._base.allocation import return_freed
from zerod._model.backing import Backing, Edit, Resident, count_users
from zerod.errors import ZerodError

# Smaller tensors are simply kept: parameters, and an edit's arguments.
MIN_ELEMENTS = 1 << 12
_RECENT = 4
_RECENT_BYTES = 256 << 20
_FREED_BYTES = 16 << 20
_MAX_EDITS = 32
_OVERWRITE = {getattr(torch.ops.aten, name) for name in ("normal_", "uniform_", "fill_", "zero_")}

Recipe = Callable[[], torch.Tensor]


class DeferredStore:
    """Keeps the last few parameters' values in memory, and spills others to a temporary file."""

    def __init__(self) -> None:
        self._recent: dict[Deferred, int] = {}  # Their sizes in bytes, the latest last.
        self._shared: list[Deferred] = []  # A script holds their memory. They are evicted later.
        self._descriptor: int | None = None
        self._size_bytes = 0
        self._freed_bytes = 0

    def note_use(self, backing: "Deferred", size_bytes: int) -> None:
        self._recent.pop(backing, None)
        self._recent[backing] = size_bytes
        # The latest two stay, since an operator may be about to change them.
        while len(self._recent) > 2 and (
            len(self._recent) > _RECENT or sum(self._recent.values()) > _RECENT_BYTES
        ):
            self._evict(next(iter(self._recent)))

    def clear(self) -> None:
        for backing in list(self._recent):
            self._evict(backing)
        self._trim()

    def spill(self, values: torch.Tensor) -> Recipe:
        data = values.reshape(-1).view(torch.uint8)
        if not data.any():  # Most likely from torch.empty.
            return partial(torch.zeros, values.shape, dtype=values.dtype, device="cpu")
        offset = self._size_bytes
        try:
            if self._descriptor is None:
                with tempfile.TemporaryFile(prefix="zerod-") as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor)
            self._move(os.pwritev, data, offset)
        except OSError as error:
            raise ZerodError(
                f"cannot keep initial weights in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a disk that has room"
            ) from error
        self._size_bytes += data.numel()
        return partial(self._read, offset, values.shape, values.dtype)

    def _evict(self, backing: "Deferred") -> None:
        if not backing.evict():
            self._shared.append(backing)
        self._freed_bytes += self._recent.pop(backing)
        if self._freed_bytes >= _FREED_BYTES:
            self._trim()

    def _trim(self) -> None:
        self._shared = [h for h in self._shared if h not in self._recent and not h.evict()]
        self._freed_bytes = 0
        return_freed()

    def _read(self, offset: int, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
        values = torch.empty(shape, dtype=dtype, device="cpu")
        self._move(os.preadv, values.view(-1).view(torch.uint8), offset)
        return values

    def _move(self, call: Callable[..., int], data: torch.Tensor, offset: int) -> None:
        array, done = data.numpy(), 0
        while done < len(array):
            if (count := call(self._descriptor, [array[done:]], offset + done)) == 0:
                raise ZerodError("the temporary file of the initial weights was cut short")
            done += count


class Deferred(Backing):
    def __init__(self, name: str, store: DeferredStore, recipe: Recipe | None = None) -> None:
        """If there is no `recipe`, call `keep` next."""
        super().__init__(name)
        self._store = store
        self._recipe = recipe  # None while only `_values` has them.
        self._edits = 0
        self._values: torch.Tensor | None = None

    def read(self) -> torch.Tensor:
        if (values := self._values) is None:
            self._values = values = self.copy()
        self._store.note_use(self, values.nbytes)
        return values

    def copy(self) -> torch.Tensor:
        with torch.inference_mode(False), torch.no_grad():
            if self._values is not None:
                return self._values.clone()
            assert self._recipe is not None
            return self._recipe()

    def keep(self, values: torch.Tensor) -> None:
        self._recipe, self._values = None, values
        self._store.note_use(self, values.nbytes)

    def edit(self, edit: Edit) -> None:
        arguments = tree_leaves((edit.args, edit.kwargs))
        is_small = all(x.numel() < MIN_ELEMENTS for x in arguments if isinstance(x, torch.Tensor))
        recipe, edits = self._recipe, self._edits + 1
        values = self.read()
        if edit.geometry is None and edit.operator.overloadpacket in _OVERWRITE:
            recipe = partial(torch.empty, values.shape, dtype=values.dtype, device="cpu")
            edits = 1
        if recipe is not None and is_small and edits <= _MAX_EDITS and not self._is_shared():
            args, kwargs = tree_map_only(torch.Tensor, torch.clone, (edit.args, edit.kwargs))
            generator = None
            if torch.Tag.nondeterministic_seeded in edit.operator.tags:
                generator = kwargs.get("generator") or torch.default_generator
            randomness = None if generator is None else (generator, generator.get_state())
            again = Edit(edit.operator, edit.geometry, args, kwargs)
            recipe = partial(_replay, recipe, again, randomness)
        else:
            recipe = None
        self._recipe = None
        edit.apply(values)
        self._recipe, self._edits = recipe, edits

    def fork(self, dtype: torch.dtype) -> "Deferred":
        self._ensure_recipe()
        recipe = self._recipe
        assert recipe is not None
        if self._is_shared():
            self._recipe = None
        return Deferred(self.name, self._store, lambda: recipe().to(dtype))

    def replacement(self, values: torch.Tensor) -> Backing:
        if not values.is_cpu:
            return Resident(self.name, values)
        other = Deferred(self.name, self._store)
        other.keep(values)
        return other

    def hand_over(self) -> torch.Tensor | None:
        exposed = super().hand_over()
        return self._values if exposed is None and self._is_shared() else exposed

    def evict(self) -> bool:
        """Frees the values. Returns false, and keeps them, if a script still holds their memory."""
        if self._is_shared():
            return False
        self._ensure_recipe()
        self._values = None
        return True

    def _is_shared(self) -> bool:
        return self._values is not None and count_users(self._values) > 0

    def _ensure_recipe(self) -> None:
        if self._recipe is None:
            assert self._values is not None
            self._recipe, self._edits = self._store.spill(self._values), 0


def _replay(
    recipe: Recipe, edit: Edit, randomness: tuple[torch.Generator, torch.Tensor] | None
) -> torch.Tensor:
    values = recipe()
    with ExitStack() as undo:
        if randomness is not None:
            generator, state = randomness
            undo.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
        edit.apply(values)
    return values
