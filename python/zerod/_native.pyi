"""The C++ client. zerod/trainer.h has the contracts. Calls release the GIL, and heed signals."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, TypeAlias

# A DLPack capsule, or an object that has __dlpack__: contiguous, in main memory.
_Array: TypeAlias = object
_Arrays: TypeAlias = Sequence[tuple[int, _Array]]

class Kind(enum.Enum):
    TRAINABLE = ...
    FROZEN = ...
    BUFFER = ...

class Transport(enum.Enum):
    auto = ...
    shm = ...
    grpc = ...

class Shard:
    address: str
    transport: Transport
    size_bytes: int

class Admission:
    trainers: int
    needs_weights: bool
    step: int
    skipped_steps: int
    last_outcome: Literal["applied", "skipped"] | None
    client_state: bytes
    shards: list[Shard]

class Decision:
    outcome: Literal["applied", "skipped", "void"]
    step: int
    grad_norm: float
    trainers: int
    changed: list[int]
    reason: str
    def raise_error(self) -> None: ...

class Trainer:
    admission: Admission
    def __init__(
        self,
        *,
        # name, aliases, kind, dtype, shape, group
        tensors: Sequence[tuple[str, Sequence[str], Kind, str, Sequence[int], int]],
        rule: str,
        slots: Sequence[str],
        groups: int,
        address: str,
        job: str,
        ephemeral: bool,
        launch: str,
        elastic: bool,
        rank: int,
        min_trainers: int,
        step_timeout_s: float,
        transport: Transport,
        settings: str,
    ) -> None: ...
    def push(
        self,
        arrays: _Arrays,
        first_micro_batch: int = 0,
        micro_batches: int = 1,
        weight: float = 1.0,
        scale: float = 1.0,
    ) -> None: ...
    def flush(self) -> None: ...
    def abandon(self, reason: str, /) -> None: ...
    def seal(
        self,
        weight: float,
        groups: Sequence[Mapping[str, float | bool]],
        max_norm: float,
        client_state: bytes,
        /,
    ) -> None: ...
    def decision(self) -> Decision | None:
        """Waits for the last seal's decision, and gives it until `forget_decision`."""
    def forget_decision(self) -> None: ...
    def fetch(self, arrays: _Arrays, slot: str = "") -> None: ...
    def edited(self, arrays: _Arrays) -> list[int]: ...
    def write(
        self, tensors: Sequence[int], produce: Callable[[int], tuple[str, _Array]], /
    ) -> list[int]:
        """Goes on with an interrupted write, and gives its result until `forget_written`."""
    def forget_written(self) -> None: ...
    def leave(self, client_state: bytes, /) -> bool: ...

def fingerprint(array: _Array) -> int: ...
