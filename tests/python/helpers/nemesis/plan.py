"""What a seed decides: the shape of each episode, and its faults. Nothing here runs anything."""

import random
from dataclasses import dataclass
from enum import Enum

LEASE_S = 3
BURSTS_IN_AN_EPISODE = 8


@dataclass(frozen=True)
class Workload:
    name: str
    stage: int = 2
    transport: str = "auto"
    is_bf16_on_nvme: bool = False
    overlaps: bool = False
    edits_weights: bool = False
    saves_by_itself: bool = False
    loader_workers: int = 0
    is_team: bool = False


WORKLOADS = (
    Workload("stage2", loader_workers=1),
    Workload("grpc", stage=1, transport="grpc"),
    Workload("stage3", stage=3),
    Workload("nvme", is_bf16_on_nvme=True),
    Workload("overlap", overlaps=True),
    Workload("edits", edits_weights=True),
    Workload("saves", saves_by_itself=True),
    Workload("team", is_team=True),
    Workload("team3", stage=3, is_team=True),
)


@dataclass(frozen=True)
class Shape:
    workload: Workload
    has_etcd: bool
    replicas: int
    keep: int

    def __str__(self):
        return f"{self.workload.name}-x{self.replicas}" + "-etcd" * self.has_etcd


class Moment(Enum):
    """What a fault waits for, before its own delay."""

    NOW = "now"
    SAVE = "as a save begins"
    RECOVERY = "as the daemons log their recovery"


# For each target, what may be done to it and how often. To replace a daemon is to kill it and
# empty its disks. To resize the trainers is to add a third, or to take it away again.
FREQUENCIES = {
    "daemon": {"kill": 10, "stop": 8, "pause": 6, "drain": 5, "add": 4, "replace": 2},
    "trainer": {"kill": 4, "stop": 2, "pause": 4, "resize": 2},
    "etcd": {"kill": 2, "stop": 2, "pause": 4},
    "cluster": {"kill": 2, "stop": 2},
}


@dataclass(frozen=True)
class Fault:
    action: str
    target: str
    # Of a daemon, its name or "coordinator". Of a trainer, its place among those that run.
    victim: str | int | None = None
    lasts_s: float = 0
    moment: Moment = Moment.NOW
    log_lines: int = 1  # That make a `Moment.RECOVERY`.
    delay_s: float = 0


@dataclass(frozen=True)
class Plan:
    shape: Shape
    bursts: tuple[tuple[Fault, ...], ...]
    strikes_the_creation: bool = False  # The first burst does not wait for the job to exist.


def draw_plan(seed, episode):
    draw = random.Random(f"{seed}/{episode}")
    shape = Shape(
        draw.choice(WORKLOADS),
        has_etcd=draw.random() < 0.65,
        replicas=2 if draw.random() < 0.65 else 1,
        keep=draw.randint(1, 3),
    )
    bursts = tuple(_draw_burst(draw, shape) for _ in range(BURSTS_IN_AN_EPISODE))
    return Plan(shape, bursts, strikes_the_creation=draw.random() < 0.4)


def _draw_burst(draw, shape):
    frequencies = {
        (action, target): frequency
        for target, actions in FREQUENCIES.items()
        for action, frequency in actions.items()
        if (shape.has_etcd or target != "etcd")
        and not (shape.workload.is_team and action == "resize")
    }
    kinds = draw.choices(list(frequencies), list(frequencies.values()), k=draw.randint(1, 3))
    # A suspended job waits for its daemons' files until an operator deletes it, as the manual
    # says. So a disk is emptied only in a burst that suspends nothing.
    if (replace := ("replace", "daemon")) in kinds:
        kinds = [replace, *(kind for kind in kinds if kind[1] == "trainer")]
    return tuple(_draw_fault(draw, shape, *kind, index == 0) for index, kind in enumerate(kinds))


def _draw_fault(draw, shape, action, target, is_first):
    victims = {"daemon": [*"abcd", "coordinator"], "trainer": range(6)}.get(target, [None])
    if action == "replace" and not shape.has_etcd:  # The disk of "a" has the only records.
        victims = "bcd"
    moment = draw.choice([Moment.NOW, Moment.SAVE if is_first else Moment.RECOVERY])
    longest_delay_s = 0.02
    if moment is Moment.NOW:
        longest_delay_s = 0.5 if is_first else draw.choice([0.02, 0.5, 2 * LEASE_S])
    return Fault(
        action,
        target,
        draw.choice(victims),
        lasts_s=round(LEASE_S * draw.choice([0.03, 0.25, 1.1, 2.5]) + draw.random() / 4, 2),
        moment=moment,
        log_lines=draw.randint(1, 6),
        delay_s=round(draw.uniform(0, longest_delay_s), 3),
    )
