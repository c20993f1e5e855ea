"""Which modules and parameters a Hugging Face model's `tp_plan` splits, or why it cannot."""

import re
from dataclasses import dataclass, field

from torch import nn

from zerod.errors import ConfigError


@dataclass(frozen=True)
class Style:
    kind: type[nn.Module]
    dimensions: dict[str, int]  # By the name of each parameter that is split.
    # Whether a rank's input, and its output, are its part of the last dimension, or all of it.
    takes_part: bool = False
    gives_part: bool = False


_BY_OUTPUT, _BY_INPUT = {"weight": 0, "bias": 0}, {"weight": 1}
_STYLES = {
    "colwise": Style(nn.Linear, _BY_OUTPUT, gives_part=True),
    "colwise_gather_output": Style(nn.Linear, _BY_OUTPUT),
    "rowwise": Style(nn.Linear, _BY_INPUT, takes_part=True),
    "rowwise_split_input": Style(nn.Linear, _BY_INPUT),
    "embedding_rowwise": Style(nn.Embedding, {"weight": 0}),
}
_OLD_NAMES = {"colwise_rep": "colwise_gather_output", "rowwise_rep": "rowwise_split_input"}
# The module is whole on each rank, but sees only that rank's heads.
_PARTIAL = "replicated_with_grad_allreduce"
_HEAD_NORM = re.compile(r"\.(q|k|v|query|key|value)_(layer)?norm\.\w+$")


@dataclass
class TpPlan:
    """What to split, and how. The keys are the `id`s of parameters."""

    styles: list[tuple[nn.Module, Style]] = field(default_factory=list)
    dimensions: dict[int, int] = field(default_factory=dict)
    partial: set[int] = field(default_factory=set)  # Their gradient is the sum of the ranks'.
    # By name: whole parameters beside a split module, which might see only its features.
    unverified: dict[str, nn.Parameter] = field(default_factory=dict)


def make_plan(model: nn.Module, size: int) -> TpPlan:
    try:
        return _make_plan(model, size)
    except ValueError as error:
        raise ConfigError(
            f"tensor_parallel.autotp_size is {size}, but {type(model).__name__} cannot be split: "
            f"{error}"
        ) from None


def _make_plan(model: nn.Module, size: int) -> TpPlan:
    modules = dict(model.named_modules())
    named = _read_plan(model)
    plan, styles = TpPlan(), {}
    for name, word in named.items():
        if word == _PARTIAL and name in modules:
            plan.partial.update(map(id, modules[name].parameters()))
        elif word not in _STYLES or name not in modules:
            raise ValueError(f'its tp_plan has {name} as "{word}", which zerod does not support')
        else:
            styles[name] = _STYLES[word]
    for name, style in styles.items():
        _add(plan, name, modules[name], style)
        _check_divides(name, modules[name], modules[name.rpartition(".")[0]], style, size)
    for name, module in modules.items():
        tied = [p for p in module.parameters(recurse=False) if id(p) in plan.dimensions]
        if tied and name not in styles:
            is_table = isinstance(module, nn.Embedding)
            _add(
                plan,
                name,
                module,
                _STYLES["embedding_rowwise" if is_table else "colwise_gather_output"],
            )
    # Without one, a rank would pass on only its part of the features.
    if any(s.gives_part for s in styles.values()) != any(s.takes_part for s in styles.values()):
        raise ValueError('its tp_plan needs both "colwise" and "rowwise" modules, or neither')
    for parent in dict.fromkeys(n.rpartition(".")[0] for n, s in styles.items() if s.gives_part):
        _add_neighbours(plan, parent, modules[parent], styles)
    return plan


def _add_neighbours(plan: TpPlan, prefix: str, parent: nn.Module, styles: dict[str, Style]) -> None:
    """Adds the norms of each head and an activation's own parameters, which plans may omit."""
    for name, parameter in parent.named_parameters(prefix):
        if name.rpartition(".")[0] in styles or id(parameter) in plan.partial:
            continue
        head = getattr(parent, "head_dim", None)
        if head is not None and _HEAD_NORM.search(name):
            if parameter.shape != (head,):
                raise ValueError(f"{name} spans all attention heads, but its tp_plan splits those")
            plan.partial.add(id(parameter))
        elif ".act_fn." in name and parameter.numel() == 1:
            plan.partial.add(id(parameter))
        else:
            plan.unverified[name] = parameter


def _read_plan(model: nn.Module) -> dict[str, str]:
    """The style of each module or parameter that has one, by its name in `model`."""
    for prefix, root in model.named_modules():
        patterns = vars(root).get("tp_plan") or (
            getattr(root, "tp_plan", None) if hasattr(type(root), "tp_plan") else None
        )
        if not patterns:
            continue
        names = [name for name, _ in (*root.named_modules(), *root.named_parameters())]
        found = {
            f"{prefix}.{name}".removeprefix("."): _OLD_NAMES.get(word, word)
            for pattern, word in patterns.items()
            for name in filter(
                re.compile(re.escape(pattern).replace(r"\*", r"\d+")).fullmatch, names
            )
        }
        if found:
            return found
    raise ValueError("it has no tp_plan that names its modules")


def _add(plan: TpPlan, name: str, module: nn.Module, style: Style) -> None:
    own = {key for key, _ in module.named_parameters()}
    if not isinstance(module, style.kind) or not own <= {"weight", "bias"}:
        kind = f"{type(module).__module__}.{type(module).__name__}"
        raise ValueError(f"{name} is a {kind}, not a plain {style.kind.__name__}")
    if isinstance(module, nn.Embedding) and (
        module.max_norm or module.sparse or module.scale_grad_by_freq
    ):
        raise ValueError(f"{name} has max_norm, sparse or scale_grad_by_freq")
    for key in own & style.dimensions.keys():
        dimension = style.dimensions[key]
        if plan.dimensions.setdefault(id(getattr(module, key)), dimension) != dimension:
            raise ValueError(f"{name}.{key} is tied to a tensor that is split the other way")
    plan.styles.append((module, style))


def _check_divides(
    name: str, module: nn.Module, parent: nn.Module, style: Style, size: int
) -> None:
    features = module.get_parameter("weight").shape[style.dimensions["weight"]]
    if not (style.gives_part or style.takes_part):
        if -(-features // size) * (size - 1) >= features:
            raise ValueError(f"{name} has {features} features, too few for {size} ranks")
        return
    head = getattr(parent, "head_dim", None)
    if isinstance(head, int) and features % head == 0 and features // head % size != 0:
        raise ValueError(
            f"{name} has {features // head} attention heads, which {size} does not divide"
        )
    if features % size != 0:
        raise ValueError(f"{name} has {features} features, which {size} does not divide")
