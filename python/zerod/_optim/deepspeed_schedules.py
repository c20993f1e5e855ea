"""DeepSpeed's learning-rate schedules, with its arguments, its values and its state.

Each counts `last_batch_iteration` from -1, which is what the first update uses.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer

# One value for all groups, or one for each.
_PerGroup = float | Sequence[float]


class _Schedule(ABC):
    """A subclass must set its own fields before it calls this constructor, which sets the rate."""

    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        self.optimizer = optimizer
        self.last_batch_iteration = last_batch_iteration
        if last_batch_iteration == -1:
            self._set("lr", self.get_lr())

    @abstractmethod
    def get_lr(self) -> list[float]: ...

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self, last_batch_iteration: int | None = None) -> None:
        given = last_batch_iteration
        self.last_batch_iteration = self.last_batch_iteration + 1 if given is None else given
        self._set("lr", self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.last_batch_iteration = int(state_dict["last_batch_iteration"])

    def _set(self, key: str, values: Sequence[Any]) -> None:
        # A group that was added later keeps its own.
        for group, value in zip(self.optimizer.param_groups, values, strict=False):
            group[key] = value


class _Warming(_Schedule):
    """Goes from each group's low rate to its high one by `_level`."""

    def __init__(
        self,
        optimizer: Optimizer,
        rates: tuple[list[float], list[float]],
        warmup_num_steps: int,
        warmup_type: str,
        last_batch_iteration: int,
    ) -> None:
        if warmup_type not in ("log", "linear"):
            raise ValueError(f'warmup_type is {warmup_type!r}: expected "log" or "linear"')
        self.min_lrs, self.max_lrs = rates
        self.warmup_num_steps = max(2, _count("warmup_num_steps", warmup_num_steps, 1))
        self.warmup_type = warmup_type
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        done, steps = self.last_batch_iteration, self.warmup_num_steps
        if done < 0:
            level = 0.0
        elif done >= steps:
            level = self._level_after(done - steps)
        else:
            is_log = self.warmup_type == "log"
            level = self._level_within(math.log(done + 1, steps) if is_log else done / steps)
        return _between(self.min_lrs, self.max_lrs, level)

    def _level_within(self, warmth: float) -> float:
        return warmth

    def _level_after(self, steps: int) -> float:
        return 1.0


class WarmupLR(_Warming):
    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: _PerGroup = 0.0,
        warmup_max_lr: _PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        highs = _rates(optimizer) if warmup_max_lr is None else warmup_max_lr
        rates = (
            _per_group(optimizer, "warmup_min_lr", warmup_min_lr),
            _per_group(optimizer, "warmup_max_lr", highs),
        )
        super().__init__(optimizer, rates, warmup_num_steps, warmup_type, last_batch_iteration)


class WarmupDecayLR(WarmupLR):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: _PerGroup = 0.0,
        warmup_max_lr: _PerGroup = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = _number("total_num_steps", total_num_steps)
        warmup = warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type
        super().__init__(optimizer, *warmup, last_batch_iteration)

    def _level_after(self, steps: int) -> float:
        span = self.total_num_steps - self.warmup_num_steps
        return max(0.0, (span - steps) / max(1, span))


class WarmupCosineLR(_Warming):
    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = _number("total_num_steps", total_num_steps)
        self.warmup_min_ratio = _number("warmup_min_ratio", warmup_min_ratio)
        self.cos_min_ratio = _number("cos_min_ratio", cos_min_ratio)
        rates = [0.0] * len(optimizer.param_groups), _rates(optimizer)
        super().__init__(optimizer, rates, warmup_num_steps, warmup_type, last_batch_iteration)

    def _level_within(self, warmth: float) -> float:
        return self.warmup_min_ratio + (1 - self.warmup_min_ratio) * warmth

    def _level_after(self, steps: int) -> float:
        fraction = min(1, (steps + 1) / max(1, self.total_num_steps - self.warmup_num_steps))
        return (
            self.cos_min_ratio + (1 - self.cos_min_ratio) * (1 + math.cos(math.pi * fraction)) / 2
        )


class OneCycle(_Schedule):
    """Where the optimizer has betas it cycles the first, and sets the second to 0.99."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: _PerGroup,
        cycle_max_lr: _PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: float = 2000,
        cycle_second_step_size: float | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: float = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: _PerGroup = 0.8,
        cycle_max_mom: _PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        fall = cycle_first_step_size if cycle_second_step_size is None else cycle_second_step_size
        stairs = cycle_second_stair_count
        self._rise = _number("cycle_first_step_size", cycle_first_step_size)
        if self._rise == 0:
            raise ValueError("cycle_first_step_size is 0: expected more")
        self._fall = _number("cycle_second_step_size", fall)
        self._stairs_up = _count("cycle_first_stair_count", cycle_first_stair_count, 0)
        self._stairs_down = (
            self._stairs_up if stairs is None else _count("cycle_second_stair_count", stairs, 0)
        )
        self.min_lrs = _per_group(optimizer, "cycle_min_lr", cycle_min_lr)
        self.max_lrs = _per_group(optimizer, "cycle_max_lr", cycle_max_lr)
        self._min_moms = _per_group(optimizer, "cycle_min_mom", cycle_min_mom)
        self._max_moms = _per_group(optimizer, "cycle_max_mom", cycle_max_mom)
        self.decay_step_size = _number("decay_step_size", decay_step_size)
        self.decay_lr_rate = _number("decay_lr_rate", decay_lr_rate)
        self.decay_mom_rate = _number("decay_mom_rate", decay_mom_rate)
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults
        super().__init__(optimizer, last_batch_iteration)
        if self.cycle_momentum and last_batch_iteration == -1:
            self._set("betas", [(momentum, 0.99) for momentum in self._min_moms])

    def get_lr(self) -> list[float]:
        if (decay := self._decay()) is not None:
            return [low / (1 + self.decay_lr_rate * decay) for low in self.min_lrs]
        return _between(self.min_lrs, self.max_lrs, self._level())

    def get_mom(self) -> list[tuple[float, float]] | None:
        if not self.cycle_momentum:
            return None
        if (decay := self._decay()) is not None:
            return [(high * (1 + self.decay_mom_rate * decay), 0.99) for high in self._max_moms]
        return [(value, 0.99) for value in _between(self._max_moms, self._min_moms, self._level())]

    def step(self, last_batch_iteration: int | None = None) -> None:
        super().step(last_batch_iteration)
        self._set("betas", self.get_mom() or [])

    def _decay(self) -> float | None:
        """How many of `decay_step_size` lie behind the cycle; None within it."""
        beyond = self.last_batch_iteration - self._rise - self._fall
        if beyond < 0:
            return None
        return (beyond + 1) / self.decay_step_size if self.decay_step_size else 0

    def _level(self) -> float:
        at = (self.last_batch_iteration + 1) % (self._rise + self._fall)
        if at <= self._rise:
            height, length, stairs = at, self._rise, self._stairs_up
        else:
            height, length, stairs = self._rise + self._fall - at, self._fall, self._stairs_down
        return math.floor(height * stairs / length) / stairs if stairs else height / length


class LRRangeTest(_Schedule):
    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: _PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        self.min_lr = _per_group(optimizer, "lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size = _count("lr_range_test_step_size", lr_range_test_step_size, 1)
        self.step_rate = _number("lr_range_test_step_rate", lr_range_test_step_rate)
        self.staircase = lr_range_test_staircase
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        rise = self.step_rate * (math.floor(intervals) if self.staircase else intervals)
        return [low * (1 + rise) for low in self.min_lr]


def _between(starts: list[float], ends: list[float], level: float) -> list[float]:
    return [start + (end - start) * level for start, end in zip(starts, ends, strict=True)]


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


def _number(name: str, value: Any) -> float:
    if isinstance(value, str | Sequence | Mapping | None) or not 0 <= value < math.inf:
        raise ValueError(f"{name} is {value!r}: expected a number of at least 0")
    return float(value)


def _count(name: str, value: Any, least: int) -> int:
    if not (number := _number(name, value)).is_integer() or number < least:
        raise ValueError(f"{name} is {value!r}: expected a whole number of at least {least}")
    return int(number)


def _per_group(optimizer: Optimizer, name: str, value: _PerGroup) -> list[float]:
    groups = len(optimizer.param_groups)
    values = list(value) if isinstance(value, list | tuple) else [value] * groups
    if len(values) != groups:
        raise ValueError(f"{name} has {len(values)} values, for {groups} parameter groups")
    return [_number(name, each) for each in values]
