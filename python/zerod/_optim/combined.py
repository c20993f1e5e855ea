"""Several optimizers that share one model."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.optim import Optimizer


class Combined(Optimizer):
    """Has the groups of all its members, and steps them together. It unpacks like their list."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = list(members)
        super().__setstate__({"defaults": dict(members[0].defaults), "state": {}})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.members[-1].add_param_group(param_group)

    def step(self, closure: Any = None) -> Any:
        return [member.step(closure) for member in self.members][-1]

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(self.members)

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, index: int) -> Optimizer:
        return self.members[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return Combined, (self.members,)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` calls it."""
        self.state, groups = state["state"], iter(state["param_groups"])
        for member in self.members:
            own = [next(groups) for _ in member.param_groups]
            member.__setstate__({"state": {}, "param_groups": own})


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.members if isinstance(optimizer, Combined) else [optimizer]


def parameters_of(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
