"""Presents one of DeepSpeed's checkpoints to the client's loader, a tensor at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch

from zerod._base.tagged_json import encode, needs_fresh
from zerod._checkpoint import user_state
from zerod._checkpoint.storage import Storage
from zerod._compat.checkpoint.layouts import FileLayout, Stored, read_layout
from zerod._compat.checkpoint.stand_ins import StandIn
from zerod._config.optimizers import NUMBERS
from zerod._engine.progress import Progress
from zerod._model.tensors import JobTensor, export
from zerod._model.wrappers import match_names
from zerod._native import Kind
from zerod._optim.rules import RULES, rules_of
from zerod.errors import CheckpointError, StorageTimeout

# What else a model file has is the script's `client_state`.
_DEEPSPEEDS_OWN = """module buffer_names optimizer param_shapes frozen_param_shapes shared_params
    frozen_param_fragments lr_scheduler data_sampler random_ltd sparse_tensor_module_names
    csr_tensor_module_names skipped_steps global_steps global_samples dp_world_size mp_world_size
    ds_config ds_version universal_checkpoint_info checkpoint_parallel_dimensions"""
# The hyperparameters that a schedule or a script may change.
_HYPERPARAMETERS = f"""{NUMBERS} initial_lr betas nesterov bias_correction max_lr min_lr
    base_momentum max_momentum"""


@dataclass
class _Contents:
    """What `Foreign.open` of _native.pyi must return."""

    path: str
    rule: tuple[str, list[str]]
    step: int
    skipped_steps: int
    tensors: list[tuple[str, list[str], Kind, str, list[int], int]] = field(default_factory=list)
    update_counts: list[int] = field(default_factory=list)
    has_values: list[bool] = field(default_factory=list)
    client_state: bytes = b""
    user_state: bytes = b""
    warnings: list[str] = field(default_factory=list)


@dataclass
class Unreachable:
    """Stands for whatever storage that hangs may hold, so that the load fails for all trainers."""

    error: StorageTimeout

    def open(self) -> NoReturn:
        raise self.error

    def read(self, tensor: int, slot: str, /) -> NoReturn:
        raise self.error


class Importer:
    def __init__(
        self,
        path: Path,
        storage: Storage,
        tensors: list[JobTensor],
        progress: Progress,
        optimizer_state: bool,
        schedule: bool,
    ) -> None:
        self._path = path.absolute()
        self._storage = storage
        self._tensors = tensors
        self._progress = progress
        self._optimizer_state = optimizer_state
        self._takes_schedule = schedule
        self._stored: list[Stored] = []
        self._sources: dict[str, str] = {}  # The stored name of each of the rule's slots.

    def open(self) -> _Contents:
        with self._blaming_the_files():
            layout = self._storage.call(read_layout, self._path, self._optimizer_state)
            state = layout.model_state
            rule = rules_of(self._progress.optimizer)[0]
            steps, skipped = int(state["global_steps"]), int(state["skipped_steps"])
            contents = _Contents(str(self._path), rule, steps, skipped)
            if self._optimizer_state and steps > skipped:
                self._match_slots(layout, rule)
                self._check_slots(layout, rule[0])
            self._list_tensors(layout, contents)
            takes_groups = self._takes_schedule or self._optimizer_state
            schedule = self._schedule(layout, contents.warnings) if takes_groups else None
            contents.client_state = self._progress.state_of_other(
                schedule, _loss_scaler(layout), int(state.get("global_samples", 0))
            )
            contents.user_state = self._storage.call(_script_state, state, contents.warnings)
            return contents

    def read(self, tensor: int, slot: str, /) -> object:
        with self._blaming_the_files():
            stored = self._stored[tensor]
            if (read := stored.arrays.get(self._sources.get(slot, slot))) is None:
                return export(torch.zeros(stored.shape, device="cpu"))  # It never had a gradient.
            return export(self._storage.call(lambda: _paged_in(read().to(stored.dtype))))

    def _match_slots(self, layout: FileLayout, rule: tuple[str, list[str]]) -> None:
        name, slots = rule
        found = sorted({s for t in layout.tensors.values() for s in t.arrays} - {"master"})
        # DeepSpeed's own Adagrad has Adam's name for its sum, and its own Lion an idle second slot.
        self._sources = {"sum": "exp_avg_sq"} if found == ["exp_avg_sq"] else {}
        has_eps = any("eps" in group for group in layout.groups)
        if found == ["exp_avg", "exp_avg_sq"] and not has_eps and (layout.groups or name == "lion"):
            found = ["exp_avg"]
        if found != sorted(self._sources.get(slot, slot) for slot in slots):
            raise CheckpointError(
                f"its optimizer state is ({', '.join(found)}), but that of {name} is "
                f"({', '.join(slots)}); load it without optimizer states"
            )

    def _check_slots(self, layout: FileLayout, rule: str) -> None:
        trained = {
            name: t.arrays.keys() for name, t in layout.tensors.items() if t.group is not None
        }
        # Groups may differ in whether they use a slot such as the momentum.
        optional = {slot for slot, needed_by in RULES[rule].slots.items() if needed_by}
        slots = set().union(*trained.values()) - optional
        for name, own in trained.items():
            if missing := sorted(slots - own):
                raise CheckpointError(f"{name} lacks its {missing[0]}")

    def _list_tensors(self, layout: FileLayout, contents: _Contents) -> None:
        aliases: dict[str, list[str]] = {}
        for alias, owner in layout.owners.items():
            aliases.setdefault(owner, []).append(alias)
        self._stored = list(layout.tensors.values())
        for name, stored in layout.tensors.items():
            kind = Kind.FROZEN if stored.group is None else Kind.TRAINABLE
            dtype = str(stored.dtype).removeprefix("torch.")
            contents.tensors.append((name, aliases.get(name, []), kind, dtype, stored.shape, 0))
            count = stored.update_count
            contents.update_counts.append(
                contents.step - contents.skipped_steps if count is None else count
            )
            contents.has_values.append(True)
        # Otherwise it may have been saved without frozen parameters.
        if layout.model_state.get("frozen_param_shapes") is not None:
            return
        stored_as = self._stored_names(layout)
        for tensor in self._tensors:
            if tensor.kind is Kind.FROZEN and stored_as.keys().isdisjoint(tensor.names):
                contents.tensors.append(tensor.spec())
                contents.update_counts.append(0)
                contents.has_values.append(False)

    def _stored_names(self, layout: FileLayout) -> dict[str, str]:
        return match_names((name for t in self._tensors for name in t.names), layout.tensors)

    def _schedule(
        self, layout: FileLayout, warnings: list[str]
    ) -> tuple[list[dict[str, Any]], Any] | None:
        """Returns the groups and the scheduler's state, or None if they must be replayed."""
        scheduler, saved = self._progress.scheduler, layout.model_state.get("lr_scheduler")
        if scheduler is not None and not self._takes_schedule:
            saved = scheduler.state_dict()
        groups = self._progress.optimizer.param_groups
        if not layout.groups:
            return None
        stored_as = self._stored_names(layout)
        pairs = {
            (tensor.group, stored.group)
            for tensor in self._tensors
            for stored in (
                layout.tensors[stored_as[name]] for name in tensor.names if name in stored_as
            )
            if tensor.kind is Kind.TRAINABLE and stored.group is not None
        }
        theirs = dict(pairs)
        misfit = None
        if len(pairs) > min(len(theirs), len(set(theirs.values()))) or (
            scheduler is not None and len(theirs) < len(groups)
        ):
            misfit = "parameter groups are"
        elif scheduler is not None and not (
            isinstance(saved, Mapping) and saved.keys() == scheduler.state_dict().keys()
        ):
            misfit = "scheduler is"
        if misfit is not None:
            warnings.append(
                f"the checkpoint's {misfit} not the script's; the script's schedule holds, as if "
                "it had from the first step"
            )
            return None
        values: list[dict[str, Any]] = [{} for _ in groups]
        for ours, index in theirs.items():
            group = layout.groups[index]
            values[ours] = {key: group[key] for key in _HYPERPARAMETERS.split() if key in group}
        if changes := _changes(groups, values, scheduler):
            warnings.append(
                f"the checkpoint's settings replace the script's: {', '.join(changes)}; "
                "to keep the script's, set them after the load"
            )
        return values, None if scheduler is None else saved

    @contextmanager
    def _blaming_the_files(self) -> Iterator[None]:
        start = f"cannot load DeepSpeed's checkpoint {self._path}"
        try:
            yield
        except StorageTimeout:
            raise
        except CheckpointError as error:
            raise CheckpointError(f"{start}: {error}") from None
        except Exception as error:
            what = f"{type(error).__name__}: {error}"
            raise CheckpointError(
                f"{start}: it is damaged, or of an unknown layout ({what})"
            ) from None


def _paged_in(values: torch.Tensor) -> torch.Tensor:
    """The use of a mapped file's values would wait for the storage. Only they cannot be resized."""
    return values if values.untyped_storage().resizable() else values.clone()


def _changes(
    groups: list[dict[str, Any]], values: list[dict[str, Any]], scheduler: object
) -> list[str]:
    """Lists the settings that the checkpoint changes, except those that the scheduler sets."""
    scheduled = set() if scheduler is None else {"lr"}
    if getattr(scheduler, "cycle_momentum", False):
        scheduled |= {"betas", "momentum"}
    changes = {
        f"{key} {value} for {group[key]}"
        for group, saved in zip(groups, values, strict=True)
        for key, value in saved.items()
        if key in group.keys() - scheduled and _numbers(value) != _numbers(group[key])
    }
    return sorted(changes)


def _numbers(value: Any) -> list[float]:
    return [float(each) for each in (value if isinstance(value, tuple | list) else [value])]


def _loss_scaler(layout: FileLayout) -> dict[str, Any]:
    state = layout.loss_scaler.state if isinstance(layout.loss_scaler, StandIn) else {}
    if "cur_iter" not in state:
        return {"dynamic": False}
    return {
        "dynamic": True,
        "scale": float(state["cur_scale"]),
        "hysteresis": int(state["cur_hysteresis"]),
        "clean_in_a_row": int(state["cur_iter"] - state["last_overflow_iter"] - 1),
        "skipped_in_a_row": 0,
    }


def _script_state(state: Mapping[str, Any], warnings: list[str]) -> bytes:
    client_state = {}
    for key in state.keys() - _DEEPSPEEDS_OWN.split():
        if needs_fresh(encode(state[key]), key) is None:
            client_state[key] = state[key]
        else:
            warnings.append(f"client_state[{key!r}] is left out: only pickle could rebuild it")
    extra = {
        name.removesuffix("_extra_state").removesuffix("."): value
        for name, value in state["module"].items()
        if name.endswith("_extra_state")
    }
    return user_state.pack(client_state, extra)
