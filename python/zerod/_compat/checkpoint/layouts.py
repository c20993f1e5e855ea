"""Where each tensor's values are in the files of ZeRO's stages, and of a universal checkpoint."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from zerod._compat.checkpoint.files import load, ranked_files
from zerod._optim.rules import RULES
from zerod.errors import CheckpointError

_Read = Callable[[], torch.Tensor]
_SLOTS = sorted({slot for rule in RULES.values() for slot in rule.slots})


@dataclass
class Stored:
    shape: list[int]
    dtype: torch.dtype
    arrays: dict[str, _Read]  # "master", and the slots.
    group: int | None = None  # None unless it was trained.
    update_count: int | None = None


@dataclass
class FileLayout:
    model_state: Mapping[str, Any]  # The first rank's model file.
    tensors: dict[str, Stored] = field(default_factory=dict)
    groups: Sequence[Mapping[str, Any]] = ()  # Their hyperparameters, if they were saved.
    loss_scaler: Any = None
    owners: dict[str, str] = field(default_factory=dict)  # A tied tensor's first name, by alias.


def read_layout(path: Path, needs_optimizer: bool) -> FileLayout:
    models = ranked_files(path, "model")
    if not models:
        raise CheckpointError("it lacks its model states")
    layout = FileLayout(load(models[0]))
    state = layout.model_state
    is_universal = (path / "zero").is_dir()
    if any(path.glob("layer_*")) or any(path.glob("*expert_*")):
        raise CheckpointError("it is of a pipeline or of experts, which are not supported")
    if state.get("mp_world_size", 1) > 1 and not is_universal:
        raise CheckpointError("it is model-parallel; convert it with DeepSpeed's ds_to_universal")
    if not state.get("param_shapes"):
        if state.get("optimizer") is not None and needs_optimizer:
            raise CheckpointError("it is of stage 0; load it without optimizer states")
    elif is_universal:
        _read_universal(path / "zero", layout)
    elif needs_optimizer or _is_of_stage3(models) or ranked_files(path, "optim"):
        _read_partitions(path, layout)
    _read_untrained(models, layout)
    return layout


def _read_partitions(path: Path, layout: FileLayout) -> None:
    if (path / "offloaded_tensors").exists():
        raise CheckpointError("its state is in NVMe swap files; save it without NVMe offload")
    ranks = [load(file)["optimizer_state_dict"] for file in ranked_files(path, "optim")]
    expected = ranks[0]["partition_count"] if ranks else layout.model_state["dp_world_size"]
    counts = set(expected) if isinstance(expected, list) else {expected}
    if counts != {len(ranks)}:
        raise CheckpointError(f"it has optimizer states of {len(ranks)} ranks, not {max(counts)}")
    is_stage3 = "fp32_flat_groups" in ranks[0]
    masters = "fp32_flat_groups" if is_stage3 else "single_partition_of_fp32_groups"
    bases = [
        rank["optimizer_state_dict" if is_stage3 else "base_optimizer_state"] for rank in ranks
    ]
    # An elastic checkpoint has a bare list of the groups' states.
    is_elastic = isinstance(bases[0], list)
    states = [dict(enumerate(base)) if is_elastic else base["state"] for base in bases]
    layout.groups = () if is_elastic else bases[0]["param_groups"]
    layout.loss_scaler = ranks[0].get("loss_scaler")
    group_of = {flat: i for i, group in enumerate(layout.groups) for flat in group["params"]}
    paddings = ranks[0].get("param_alignment_paddings")

    for flat, shapes in enumerate(layout.model_state["param_shapes"]):
        own = states[0].get(flat, {})
        group = group_of.get(flat, flat)
        count = own.get("step", ranks[0].get("base_optimizer_state_step"))
        if count is None and group < len(layout.groups):
            count = layout.groups[group].get("step")
        pieces = {"master": [rank[masters][flat] for rank in ranks]}
        pieces |= {
            slot: [state[flat][slot] for state in states]
            for slot in _SLOTS
            if own.get(slot) is not None
        }
        start = 0
        for index, (name, shape) in enumerate(shapes.items()):
            elements = math.prod(shape)
            cut = _cut_each if is_stage3 else _cut_joined
            arrays: dict[str, _Read] = {
                slot: partial(_join, cut(parts, start, elements, name), elements)
                for slot, parts in pieces.items()
            }
            layout.tensors[name] = Stored(
                list(shape), torch.float32, arrays, group, None if count is None else int(count)
            )
            start += -(-elements // len(ranks)) if is_stage3 else elements
            start += paddings[flat][index] if paddings else 0
        _check_used_up(pieces["master"], start * (len(ranks) if is_stage3 else 1), flat)


def _cut_joined(
    parts: list[torch.Tensor], start: int, elements: int, name: str
) -> list[torch.Tensor]:
    """Stages 1 and 2 join a group's tensors, and cut that between the ranks."""
    cuts = []
    for part in parts:
        cuts.append(part[max(start, 0) : max(start + elements, 0)])
        start -= part.numel()
    return _checked(cuts, elements, name)


def _cut_each(
    parts: list[torch.Tensor], start: int, elements: int, name: str
) -> list[torch.Tensor]:
    """Stage 3 cuts each tensor between the ranks, padded, and joins the pieces of a rank."""
    length = -(-elements // len(parts))
    return _checked([part[start : start + length] for part in parts], length * len(parts), name)


def _checked(cuts: list[torch.Tensor], elements: int, name: str) -> list[torch.Tensor]:
    if sum(cut.numel() for cut in cuts) != elements:
        raise CheckpointError(f"its partitions are too short for {name}")
    return cuts


def _check_used_up(parts: list[torch.Tensor], used: int, flat: int) -> None:
    """Refuses partitions that hold more than padding, since their layout is then unknown."""
    if sum(part.numel() for part in parts) - used >= 2 * len(parts):
        raise CheckpointError(f"the partitions of group {flat} hold more than its parameters")


def _join(cuts: list[torch.Tensor], elements: int) -> torch.Tensor:
    return torch.cat([cut.flatten() for cut in cuts])[:elements]


def _read_universal(path: Path, layout: FileLayout) -> None:
    common = load(path / "optimizer_state.pt")
    layout.groups, layout.loss_scaler = common["param_groups"], common.get("loss_scaler")
    group_of = {flat: i for i, group in enumerate(layout.groups) for flat in group["params"]}
    # Stage 3 writes no step for each tensor, but leaves the first rank's state.
    states = common.get("optimizer_state_dict", {}).get("state", {})
    for flat, shapes in enumerate(layout.model_state["param_shapes"]):
        for name, shape in shapes.items():
            stored = _read_folder(path, name, shape)
            stored.group = group_of.get(flat, flat)
            count = states.get(flat, {}).get("step", layout.groups[stored.group].get("step"))
            if (path / name / "step.pt").exists():
                count = load(path / name / "step.pt")
            stored.update_count = None if count is None else int(count)
            layout.tensors[name] = stored
    for name, shape in (layout.model_state.get("frozen_param_shapes") or {}).items():
        if (path / name / "fp32.pt").exists():
            layout.tensors[name] = _read_folder(path, name, shape)


def _read_folder(path: Path, name: str, shape: Sequence[int]) -> Stored:
    if "/" in name or name == "..":
        raise CheckpointError(f"{name!r} cannot be the name of a parameter")
    files = {slot: path / name / f"{slot}.pt" for slot in _SLOTS}
    arrays: dict[str, _Read] = {"master": partial(_read_array, path / name / "fp32.pt")}
    arrays |= {slot: partial(_read_array, file) for slot, file in files.items() if file.exists()}
    master = arrays["master"]()
    # The model file of a tensor-parallel run has the shape of one slice.
    is_flat = master.ndim == 1 and master.numel() == math.prod(shape)
    return Stored(list(shape if is_flat else master.shape), torch.float32, arrays)


def _read_array(file: Path) -> torch.Tensor:
    values = load(file)
    tensor: torch.Tensor = values["param"] if isinstance(values, dict) else values
    return tensor


def _read_untrained(models: list[Path], layout: FileLayout) -> None:
    state = layout.model_state
    is_stage3 = _is_of_stage3(models)
    layout.owners = dict(state.get("shared_params") or {})
    shapes = state.get("frozen_param_shapes") or {}
    frozen = [name for name in shapes if name not in layout.tensors]
    if frozen and is_stage3:
        if len(models) != state["dp_world_size"]:
            raise CheckpointError(
                f"it has model states of {len(models)} ranks, not {state['dp_world_size']}"
            )
        ranks = [load(file)["frozen_param_fragments"] for file in models]
        for name in frozen:
            elements = math.prod(shapes[name])
            cuts = _cut_each([rank[name].flatten() for rank in ranks], 0, elements, name)
            arrays: dict[str, _Read] = {"master": partial(_join, cuts, elements)}
            layout.tensors[name] = Stored(list(shapes[name]), cuts[0].dtype, arrays)
    places: dict[object, str] = {}  # Stage 0 shows ties only by their memory.
    for name, value in _tensors_in(state["module"]):
        # Stage 3 has placeholders for its parameters there.
        is_real = not is_stage3 or name in state["buffer_names"]
        if not is_real or name in layout.tensors or name in layout.owners:
            continue
        owner = places.setdefault((value.data_ptr(), value.shape, value.stride()), name)
        if owner != name and value.numel() > 0:
            layout.owners[name] = owner
        else:
            layout.tensors[name] = Stored(list(value.shape), value.dtype, {"master": value.detach})


def _is_of_stage3(models: list[Path]) -> bool:
    """Below stage 3 the model file has whole weights too, in the model's dtype."""
    return models[0].name.startswith("zero_pp_rank_")


def _tensors_in(module: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in module.items():
        if isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
            yield name, value
