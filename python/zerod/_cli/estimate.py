"""Estimates a job's memory, disk and traffic, by the formulas that the daemons enforce."""

import math
from dataclasses import dataclass, replace

import torch

from zerod import _native
from zerod._config import Config
from zerod._optim.builder import build_optimizer
from zerod._optim.rules import RULES, rules_of
from zerod._optim.schedule import build_scheduler
from zerod.errors import ConfigError

_MASTER_BYTES = 4
# Every tensor has records of its own, and shards are equal only to within a stripe.
_ALLOWANCE = 1.01
# A GPU's scratch area, and a chunk that just does not fit.
_GPU_SPARE_BYTES = 16 << 20


@dataclass(frozen=True)
class Estimate:
    """Sizes are for one trainer or one daemon, and traffic is for one step."""

    parameters: int
    dtype: str
    rule: str
    stage: int
    tier: str
    trainers: int
    team_size: int
    daemons: int
    replicas: int
    trainer_memory_bytes: int  # Without activations, the gradient in flight, and PyTorch itself.
    daemon_memory_bytes: int
    daemon_budget_bytes: int
    daemon_least_budget_bytes: int
    daemon_disk_bytes: int
    daemon_gpu_bytes: int  # The daemon's state, over all its GPUs.
    daemon_least_gpu_budget_bytes: int  # The total budget at which nothing overflows.
    checkpoint_bytes: int
    trainer_push_bytes: int
    trainer_fetch_bytes: int
    trainer_team_bytes: int  # What it sends to its teammates, and as much comes back.
    daemon_forward_bytes: int  # Sent to backups, and received too. The next two include it.
    daemon_receive_bytes: int
    daemon_send_bytes: int
    disk_read_bytes: int
    disk_reread_bytes: int  # Extra, for each trainer that fetches well behind the update.
    disk_write_bytes: int
    left_to_auto: tuple[str, ...]  # Keys that count with their defaults here.


@dataclass(frozen=True)
class _TrainerCosts:
    memory_bytes: int
    pushes: int
    push_bytes: int
    fetch_bytes: int
    team_bytes: int


def estimate(
    config: Config,
    parameters: int,
    daemons: int,
    budget_bytes: int | None,
    hosts: int,
    state_bytes_each: float | None = None,
) -> Estimate:
    """Assumes that every parameter is trained. It refuses what `initialize` would refuse.

    `state_bytes_each` is the state for each parameter of an optimizer that runs in the trainers.
    """
    rule, slots = _rule(config)
    if state_bytes_each is not None:
        rule, slots = "assign", []
    elif rule == "assign":  # Muon has a momentum.
        state_bytes_each = _MASTER_BYTES
    words_each = (state_bytes_each or 0) / _MASTER_BYTES
    dtype = config.dtype or torch.float32
    dtype_name = str(dtype).removeprefix("torch.")
    if config.replicas > daemons:
        raise ConfigError(
            f"zerod.replicas is {config.replicas}, but --daemons is {daemons}, and each copy needs "
            "a daemon of its own"
        )
    trainers, shard_elements = config.world_size, math.ceil(parameters * config.replicas / daemons)
    peers = daemons - 1 if config.replicas > 1 else 0
    staging_bytes = _native.staging_bytes(trainers + peers)
    packed_bytes = math.ceil(parameters * words_each) * _MASTER_BYTES
    sums_bytes = parameters * _MASTER_BYTES + packed_bytes
    # Such an optimizer's trainers also fetch the masters, gradients and state, and push results.
    results_bytes = sums_bytes * (rule == "assign")
    inputs_bytes = results_bytes + parameters * _MASTER_BYTES * (rule == "assign")
    # Backups get the gradient's sums, and then any results.
    backup_bytes = parameters * _MASTER_BYTES + results_bytes
    forward_bytes = backup_bytes * (config.replicas - 1) // daemons

    def footprint(budget: int, tier: str = config.tier) -> _native.Footprint:
        precision, words = _native.StatePrecision[config.state], shard_elements * words_each
        state = rule, slots, precision, math.ceil(words)
        return _native.shard_footprint(
            shard_elements, dtype_name, *state, _native.Tier[tier], budget
        )

    # The nvme tier has all of the state on disk, and nothing else.
    gpu_bytes = int(footprint(0, "nvme").disk_bytes * config.gpu_share)

    least_bytes = 0
    for _ in range(4):  # The nvme tier has more buffers in a larger budget.
        state_bytes = math.ceil((footprint(least_bytes).memory_bytes - gpu_bytes) * _ALLOWANCE)
        least_bytes = math.ceil((state_bytes + staging_bytes) / 2**20) * 2**20
    if budget_bytes is None:
        default_bytes = _native.default_budget_bytes(config.address is None)
        budget_bytes = max(least_bytes, default_bytes if config.tier == "nvme" else 0)
    shard = footprint(budget_bytes)

    is_local = config.transport == "shm" or (config.transport == "auto" and daemons == 1)
    lanes_bytes = _native.lanes_bytes(_native.Transport["shm" if is_local else "grpc"])
    all_lanes_bytes = trainers * lanes_bytes + peers * _native.lanes_bytes(_native.Transport.grpc)
    taken_bytes = max(_native.headroom_bytes(budget_bytes), all_lanes_bytes)
    cache_bytes = max(0, min(shard.cached_bytes, budget_bytes - shard.memory_bytes - taken_bytes))

    if trainers % hosts != 0 and config.team == "host":
        raise ConfigError(f"{trainers} trainers cannot be spread evenly over {hosts} hosts")
    team_size = {"none": 1, "host": trainers // hosts, "world": trainers}[config.team]
    costs = _trainer_costs(config, parameters // config.tensor_parallel, dtype.itemsize, team_size)
    costs = replace(
        costs,
        push_bytes=costs.push_bytes + results_bytes // trainers,
        fetch_bytes=costs.fetch_bytes + inputs_bytes // trainers,
    )
    # A daemon keeps a chunk's only push as it is, and leaves the other half of its sum untouched.
    is_kept = trainers * costs.pushes == config.replicas == 1 and rule != "assign"
    is_kept &= config.tier == "cpu" and costs.push_bytes == parameters * torch.bfloat16.itemsize
    untouched_bytes = shard_elements * dtype.itemsize * (is_kept and dtype == torch.bfloat16)
    resident_bytes = shard.memory_bytes - gpu_bytes - untouched_bytes
    read_bytes, reread_bytes, write_bytes = _disk_traffic(
        shard,
        cache_bytes,
        shard_elements,
        dtype,
        costs.pushes,
        passes=1 + RULES[rule].needs_tensor_norms,
    )
    return Estimate(
        parameters=parameters,
        dtype=dtype_name,
        rule=rule,
        stage=config.stage,
        tier=config.tier,
        trainers=trainers,
        team_size=team_size,
        daemons=daemons,
        replicas=config.replicas,
        trainer_memory_bytes=costs.memory_bytes + daemons * lanes_bytes,
        daemon_memory_bytes=resident_bytes + cache_bytes + all_lanes_bytes,
        daemon_budget_bytes=budget_bytes,
        daemon_least_budget_bytes=least_bytes,
        daemon_disk_bytes=shard.disk_bytes,
        daemon_gpu_bytes=gpu_bytes,
        daemon_least_gpu_budget_bytes=gpu_bytes and _least_gpu_budget_bytes(gpu_bytes),
        checkpoint_bytes=parameters * _MASTER_BYTES * (1 + len(slots)) + packed_bytes,
        trainer_push_bytes=costs.push_bytes,
        trainer_fetch_bytes=costs.fetch_bytes,
        trainer_team_bytes=costs.team_bytes,
        daemon_forward_bytes=forward_bytes,
        daemon_receive_bytes=costs.push_bytes * trainers // daemons + forward_bytes,
        daemon_send_bytes=costs.fetch_bytes * trainers // daemons + forward_bytes,
        disk_read_bytes=read_bytes,
        disk_reread_bytes=reread_bytes,
        disk_write_bytes=write_bytes,
        left_to_auto=config.left_to_auto,
    )


def _least_gpu_budget_bytes(state_bytes: int) -> int:
    needed_bytes = budget_bytes = math.ceil(state_bytes * _ALLOWANCE) + _GPU_SPARE_BYTES
    for _ in range(8):  # The part for buffers grows with the budget.
        budget_bytes = needed_bytes + _native.gpu_buffers_bytes(budget_bytes)
    return math.ceil(budget_bytes / 2**20) * 2**20


def _trainer_costs(config: Config, parameters: int, width: int, team_size: int) -> _TrainerCosts:
    """`width` is the bytes of a weight. At stage 3, every weight is taken to be needed in both
    passes, and each module to be small beside the limits."""
    accumulation = config.gradient_accumulation_steps
    sums_locally = config.stage < 2 and accumulation > 1
    sends = 1 if sums_locally else accumulation
    live = needed = parameters
    if (limits := config.stage3) is not None:
        live = min(parameters, limits.max_live, limits.max_reuse_distance // 2 + limits.prefetch)
        # What stays from one pass to the next is not fetched again.
        kept = (
            live
            if live == parameters <= limits.max_reuse_distance // 2
            else max(0, live - limits.prefetch)
        )
        needed = 2 * accumulation * parameters - (2 * accumulation - 1) * kept
    memory_bytes = live * width + parameters * _MASTER_BYTES * sums_locally
    if team_size == 1:
        push_bytes = parameters * (_MASTER_BYTES if sums_locally else width * sends)
        return _TrainerCosts(memory_bytes, sends, push_bytes, needed * width, 0)

    partition, teamwork = parameters // team_size, config.teamwork.sized_for(parameters)
    keeps_partition = limits is None or not limits.offloads
    pushes = 1 if keeps_partition else sends
    wire = teamwork.reduce_dtype.itemsize
    # One bucket of gradients fills while another travels. Weights travel in buckets of their own:
    # two at a time, or at stage 3 all that are prefetched.
    reduce_bytes = min(parameters, teamwork.reduce_bucket) * (width + wire)
    travelling = 2 * teamwork.gather_bucket if limits is None else limits.prefetch
    gather_bytes = min(live, travelling) * width
    # With overlap_step they have a stream of their own, whose memory no other stream reuses.
    is_reused = limits is None and not teamwork.overlaps
    memory_bytes += max(reduce_bytes, gather_bytes) if is_reused else reduce_bytes + gather_bytes
    memory_bytes += partition * _MASTER_BYTES * (pushes < sends)
    memory_bytes += partition * width * (limits is not None and keeps_partition)
    return _TrainerCosts(
        memory_bytes,
        pushes,
        push_bytes=partition * _MASTER_BYTES * pushes,
        fetch_bytes=(partition if keeps_partition else needed // team_size) * width,
        team_bytes=(parameters * wire * sends + needed * width) * (team_size - 1) // team_size,
    )


def _rule(config: Config) -> tuple[str, list[str]]:
    """Returns the configuration's rule and slots, or Adam's if it has no optimizer."""
    model = torch.nn.Linear(1, 1)  # Muon takes its matrix, which comes first.
    given = None if config.optimizer else torch.optim.AdamW(model.parameters())
    optimizer = build_optimizer(config, model, None, given)
    assert optimizer is not None
    build_scheduler(config, optimizer, None)
    return rules_of(optimizer)[0]


def _disk_traffic(
    shard: _native.Footprint,
    cache_bytes: int,
    elements: int,
    dtype: torch.dtype,
    pushes: int,
    passes: int,
) -> tuple[int, int, int]:
    """Returns the bytes read, read again and written, if trainers push at the same pace."""
    if not shard.disk_bytes:
        return 0, 0, 0
    sums_bytes = max(0, elements * _MASTER_BYTES - cache_bytes)
    weights_bytes = max(0, shard.cached_bytes - cache_bytes - sums_bytes)
    pass_bytes = shard.disk_bytes - shard.cached_bytes + sums_bytes
    push_bytes = sums_bytes * (pushes - 1)
    read_bytes = (pass_bytes + weights_bytes * (dtype != torch.float16)) * passes + push_bytes
    return read_bytes, weights_bytes, pass_bytes + push_bytes + weights_bytes
