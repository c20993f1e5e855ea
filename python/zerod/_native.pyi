"""The C++ client. Its headers have the contracts. Calls release the GIL, and heed signals."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, Protocol, TypeAlias

from zerod._base.device import Accelerator

# A DLPack capsule, or an object that has __dlpack__: contiguous, in main memory or on the
# trainer's accelerator.
_Array: TypeAlias = object
# A tensor's id; or that, and the first and the number of some of its chunks; or that, and the
# offset and the extent of a box.
_Target: TypeAlias = int | tuple[int, int, int] | tuple[int, list[int], list[int]]
_Arrays: TypeAlias = Sequence[tuple[_Target, _Array]]
# name, aliases, kind, dtype, shape, group
_Tensors: TypeAlias = Sequence[tuple[str, Sequence[str], Kind, str, Sequence[int], int]]
# name, slots
_Rule: TypeAlias = tuple[str, Sequence[str]]
# Groups' rules and values, max_norm, client_state, description, factors, ignored, kept, restates
_Commit: TypeAlias = tuple[
    Sequence[tuple[str, Mapping[str, float | bool]]],
    float,
    bytes,
    bytes,
    Sequence[float],
    Sequence[int],
    Sequence[int],
    bool,
]

class Foreign(Protocol):
    """A checkpoint in another format. An Exception from either call fails the load."""

    def open(self) -> object:
        """Has path, tensors, rule, update_counts, has_values, step, skipped_steps, client_state,
        user_state and warnings."""
    def read(self, tensor: int, slot: str, /) -> _Array: ...

class StorageCall:
    """A worker thread calls `begin` and `end`, and another waits for it."""

    def __init__(self, directory: str, step_timeout_s: float, /) -> None: ...
    def begin(self) -> None: ...
    def end(self) -> None: ...
    def wait(self) -> None: ...

def admit_to_storage(directory: str, /) -> None: ...

class Kind(enum.Enum):
    TRAINABLE = ...
    FROZEN = ...
    BUFFER = ...
    STATE = ...

class Transport(enum.Enum):
    auto = ...
    shm = ...
    grpc = ...
    nccl = ...

class StatePrecision(enum.Enum):
    fp32 = ...
    bf16 = ...
    int8 = ...

class Tier(enum.Enum):
    cpu = ...
    nvme = ...
    gpu = ...

class Shard:
    address: str
    host: str
    transport: Transport
    memory_bytes: int
    disk_bytes: int
    gpu_bytes: int
    gpus: list[str]
    bytes_on_gpus: list[int]
    overflow_bytes: int
    uses_ipc: bool

class ChunkPlace:
    elements: int
    shard: int
    gpu: int

class Progress:
    step: int
    skipped_steps: int
    last_outcome: Literal["applied", "skipped"] | None
    client_state: bytes

class Admission:
    job_id: str
    restored_from: str
    trainers: int
    needs_weights: bool
    is_resumed: bool
    must_follow: bool
    unwritten: list[int]
    progress: Progress
    last_grad_norm: float
    own_step: tuple[float, int] | None  # Its gradient's norm, and its trainers.
    tier: Tier
    replicas: int
    shards: list[Shard]
    slots: list[str]

class Loaded:
    path: str
    tensors: list[int]
    progress: Progress
    user_state: bytes
    warnings: list[str]
    lacking_slots: list[str]
    other_shapes: dict[str, list[int]]
    def raise_error(self) -> None: ...

class Save:
    def wanted_edits(self) -> list[int]: ...
    def put_edit(self, array: _Array) -> None: ...
    def wait(self, timeout_s: float, /) -> str | None:
        """Does not heed signals."""
    def headway(self) -> tuple[str, int, int]:
        """The path, and the bytes done and in all."""

class Credentials:
    token: str
    tls_ca: str
    tls_cert: str
    tls_key: str
    tls_name: str
    def __init__(self, token: str, ca: str, cert: str, key: str, name: str, /) -> None: ...

def read_credentials(
    token_file: str, ca: str, cert: str, key: str, name: str, daemon_user: str, /
) -> Credentials: ...
def generate_credentials() -> Credentials: ...
def encrypt_for(certificate: str, secret: str, /) -> str: ...
def decrypt_as(recipient: Credentials, envelope: str, /) -> str: ...

class Snapshot:
    step: int
    # name, aliases, kind, dtype, shape
    tensors: list[tuple[str, list[str], Kind, str, list[int]]]
    def __init__(
        self,
        address: str,
        job: str,
        transport: Transport,
        timeout_s: float,
        credentials: Credentials,
        masters: bool,
        /,
    ) -> None: ...
    def fetch(self, arrays: _Arrays) -> None: ...

class Norms:
    total: float
    weight: float
    of_tensor: dict[int, float]
    seat: tuple[int, int]

class Decision:
    outcome: Literal["applied", "skipped", "void"]
    step: int
    grad_norm: float
    trainers: int
    changed: list[int]
    reason: str
    warning: str
    moved: bool
    keeps_sums: bool
    def raise_error(self) -> None: ...

class Trainer:
    seat: tuple[int, int]
    admission: Admission
    # A step is "measured" from a seal without a commit, or "void" if the decision came in place of
    # the norms. It is "committed" from `commit` until `finish_step`, and "reopening" if `reopen`
    # was interrupted. A lost step passes through the same phases. Any thread may ask, at any time.
    # A push, hold, write, load or amendment reopens a measured step by itself.
    phase: Literal["computing", "measured", "reopening", "void", "committed"]
    def __init__(
        self,
        *,
        tensors: _Tensors,
        rules: Sequence[_Rule],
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
        group_settings: str,
        tier: Tier,
        # directory, every_steps, keep
        periodic_save: tuple[str, int, int] | None,
        team: str,
        team_size: int,
        accelerator: Accelerator | None = None,
        gpus: Sequence[str] = (),
        cuda_ipc: bool = True,
        deterministic: bool = False,
        credentials: Credentials = ...,
        replicas: int = 1,
        gpu_allowance_bytes: int = 0,
        least_released_elements: int = 0,
        node_local_storage: bool = False,
        always_resumes: bool = False,
        description: bytes = ...,
        state: StatePrecision = ...,
    ) -> None: ...
    def chunks(self, tensor: int, /) -> list[ChunkPlace]: ...
    def push(
        self,
        arrays: _Arrays,
        first_micro_batch: int,
        micro_batches: int,
        weight: float,
        scale: float,
        in_order: bool,
        waits: bool,
        replaces: bool = False,
    ) -> None:
        """Unless it `waits`, it blocks only while earlier pushes still keep too many bytes."""
    def take_fallbacks(self) -> list[str]: ...
    def is_cut_off(self) -> bool:
        """Any thread may ask, at any time."""
    def may_rejoin(self) -> bool:
        """Like `is_step_lost`, it must not run during another thread's rejoin."""
    def rejoin(self) -> None:
        """From this call until `end_catch_up`, the trainer `is_behind` its job."""
    def note_interrupt(self) -> None:
        """An exception has cut a call short. It `is_interrupted` until `end_interrupt`."""
    def is_interrupted(self) -> bool: ...
    def end_interrupt(self) -> None: ...
    def is_behind(self) -> bool: ...
    def is_step_lost(self) -> bool:
        """Whether it `is_behind` or `may_rejoin`."""
    def lost_step_to_stop(self) -> bool:
        """Whether a daemon's orderly stop has sent it away since it last caught up or resumed."""
    def begin_catch_up(self) -> None:
        """Makes the phase "committed", so that the work goes on after an interrupt."""
    def end_catch_up(self) -> None: ...
    def hold(self) -> None: ...
    def has_pushed(self) -> bool: ...
    def was_sent_away(self) -> bool:
        """Any thread may ask, at any time."""
    def team_loss(self) -> str:
        """Any thread may ask, at any time."""
    def resume(self) -> bool: ...
    def end_micro_batch(self, number: int, /) -> None: ...
    def await_pushes(self) -> None: ...
    def flush(self) -> None: ...
    def forecast(self, groups: Sequence[tuple[str, dict[str, float | bool]]], /) -> None: ...
    def note_wait(self, seconds: float, /) -> None: ...
    def set_gpu_allowance(self, size_bytes: int, uuid: str, /) -> None: ...
    def abandon(self, reason: str, /) -> None: ...
    def seal(
        self,
        weight: float,
        commit: _Commit | None,
        dealt_in_all: int,
        dealt: Sequence[tuple[int, float]],
        /,
    ) -> None: ...
    def norms(self) -> Norms | None:
        """After a seal without a commit. None if the attempt is void."""
    def reopen(
        self,
        continues: bool,
        restarts: bool,
        cleared: Sequence[int],
        edits: Sequence[tuple[Sequence[int], float, float, float]],
        /,
    ) -> None:
        """An edit has tensors, a factor and two bounds. It does nothing unless measured."""
    def raise_void_error(self) -> None:
        """Raises the error of a "void" step, if it has one."""
    def update_count(self, tensor: int, /) -> int: ...
    def commit(self, commit: _Commit, /) -> None:
        """Does nothing unless one is owed."""
    def decision(self) -> Decision | None:
        """Waits for the last seal's decision, and gives it until `finish_step`."""
    def restate(self, client_state: bytes, is_last: bool, /) -> None: ...
    def finish_step(self) -> None: ...
    def fetch(self, arrays: _Arrays, slot: str = "") -> None: ...
    def start_fetch(self, arrays: _Arrays, remember: bool) -> int: ...
    def await_fetch(self, ticket: int, /) -> None: ...
    def drop_fetch(self, ticket: int, /) -> None: ...
    def remember(self, arrays: _Arrays) -> None: ...
    def amend(
        self,
        tensors: _Tensors,
        rules: Sequence[_Rule],
        sources: Sequence[int],
        description: bytes,
        state: StatePrecision,
        /,
    ) -> None: ...
    def edited(self, arrays: _Arrays) -> list[int]: ...
    def write(
        self,
        tensors: Sequence[int],
        produce: Callable[[int], Sequence[tuple[str, _Array]]],
        update_counts: Mapping[int, int],
        /,
        is_negligible: bool = False,
        proposal: int = 0,
    ) -> list[int]:
        """Goes on with an interrupted write, and gives its result until `forget_written`."""
    def is_proposal_shared(self) -> bool: ...
    def forget_written(self) -> None: ...
    def start_save(
        self,
        directory: str,
        tag: str,
        latest: bool,
        without_frozen: bool,
        client_state: bytes,
        user_state: bytes,
        description: bytes,
        buffers: list[tuple[int, bytes]],
        tensors: Sequence[tuple[str, list[str], Kind, str, list[int], int]],
        origins: Sequence[tuple[int, bool]],  # Each tensor's source, and whether it is edited.
        /,
    ) -> Save: ...
    def watch_saves(self) -> Save: ...
    def load(
        self,
        directory: str,
        tag: str,
        strict: bool,
        optimizer_state: bool,
        progress: bool,
        settings: str,
        on_headway: Callable[[bool, str, int, int], None],
        foreign: Foreign | None,
        /,
    ) -> Loaded:
        """Goes on with an interrupted load, and gives its result until `forget_loaded`."""
    def forget_loaded(self) -> None: ...
    def leave(self, client_state: bytes, /) -> bool: ...

def cuda_uuid(ordinal: int, /) -> str:
    """Makes a CUDA context there, and raises if zerod's kernels cannot run on that GPU."""

def cuda_gpus() -> list[tuple[str, str]]:
    """The UUID and the PCI address of each, by ordinal. It makes no context."""

def fingerprint(array: _Array) -> int: ...

# common/footprint.h and common/text.h have the contracts of the rest.

MAX_CLIENT_STATE_BYTES: int
MAX_CHANGED_BUFFERS_BYTES: int
MAX_DESCRIPTION_BYTES: int
MIN_WEIGHT: float
MAX_WEIGHT: float
MAX_REPLICAS: int

class Footprint:
    memory_bytes: int
    disk_bytes: int
    cached_bytes: int

def describe_rules() -> dict[str, tuple[dict[str, float | bool], dict[str, str], bool]]: ...
def usable_cpus() -> int: ...
def shard_footprint(
    elements: int,
    dtype: str,
    rule: str,
    slots: Sequence[str],
    precision: StatePrecision,
    state_words: int,
    tier: Tier,
    budget_bytes: int,
    /,
) -> Footprint: ...
def staging_bytes(trainers: int, /) -> int: ...
def lanes_bytes(transport: Transport, /) -> int:
    """At each end, between one trainer and one daemon."""

def gpu_buffers_bytes(budget_bytes: int, /) -> int: ...
def headroom_bytes(budget_bytes: int, /) -> int: ...
def default_budget_bytes(frugal: bool, /) -> int: ...
def check_tensor_names(count: int, size_bytes: int, /) -> None:
    """Raises ConfigError if no job may have so many names, or names so long in all."""

def without_wrappers(name: str, /) -> str: ...
def format_bytes(size_bytes: int, /) -> str: ...
def format_progress(done_bytes: int, total_bytes: int, /) -> str: ...
def parse_bytes(text: str, /) -> int: ...
def fail_at_exit() -> None: ...
