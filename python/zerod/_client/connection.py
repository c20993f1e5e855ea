"""Attaches a trainer to its job, and takes it out again."""

from contextlib import suppress
from dataclasses import astuple

import torch

from zerod import _native
from zerod._base.device import Accelerator
from zerod._base.locking import exclusive
from zerod._client.gpu_allowance import GpuAllowance, least_released_elements
from zerod._client.membership import Membership
from zerod._client.rank_monitor import RankMonitor, StorelessRankMonitor
from zerod._client.team_loss import TeamLoss
from zerod._client.transfers import Transfers
from zerod._config import Config
from zerod._launch.private_daemon import await_exit
from zerod._launch.ranks import Launch, TeamInfo
from zerod._launch.rendezvous import LaunchInfo, Rendezvous
from zerod._model.tensors import JobTensor
from zerod._optim.schema import Schema, specs_of
from zerod.errors import ConfigError, Unavailable, ZerodError


class Connection:
    """Meets the other ranks, attaches, and makes the objects through which others use the job.

    Those are the `membership`, the `transfers`, the `rank_monitor` and the `team_loss`.
    """

    def __init__(
        self,
        config: Config,
        launch: Launch,
        device: torch.device,
        tensors: list[JobTensor],
        description: bytes,
        schema: Schema,
        settings: str,
        group_settings: str,
    ) -> None:
        min_trainers = config.min_trainers or launch.world_size
        _check_launch(config, launch, min_trainers)
        self.device = device
        self.schema = schema
        self.local_trainers = launch.local_size
        self._precision = _native.StatePrecision[config.state]
        accelerator = _accelerator_of(device)
        # zerod's loader deals a void step again, and a private daemon never restarts.
        keeps_batches = config.loader is None and config.address is not None
        self._rendezvous = Rendezvous(config, launch)
        self._allowance: GpuAllowance | None = None
        self._withholds_gpu = False
        self._is_first_rank = launch.rank == 0
        try:
            trains = any(tensor.kind is _native.Kind.TRAINABLE for tensor in tensors)
            launch_info, credentials = self._rendezvous.join(
                accelerator, may_use_gpus=trains or config.stage3 is not None
            )
            self._launch_info = launch_info
            job = config.job or f"job-{launch_info.launch[:8]}"
            self.team_info = team_info = _form_team(config, launch, launch_info)
            self.rank_monitor = _rank_monitor(config, launch, launch_info, team_info, trains)
            # The ranks of a team keep partitions of what they release.
            released = least_released_elements(
                tensors, config.stage3 if team_info is None else None
            )
            if config.tier == "gpu" and accelerator is not None and accelerator.uuid:
                rule = max(schema.job_rules, key=lambda each: len(each[1]))
                self._allowance = GpuAllowance(accelerator, tensors, config, rule, released)
            # Over NCCL the daemons have GPUs of their own.
            self._is_beside = is_beside = config.transport != "nccl"
            trainer = _native.Trainer(
                tensors=specs_of(tensors, schema.states),
                rules=schema.job_rules,
                description=description,
                address=config.address or launch_info.private_address,
                job=job,
                ephemeral=config.job is None,
                launch=launch_info.launch if launch.has_store else "",
                elastic=config.elastic,
                rank=launch.rank,
                min_trainers=min_trainers,
                step_timeout_s=config.step_timeout_s,
                transport=_native.Transport[config.transport],
                settings=settings,
                group_settings=group_settings,
                tier=_native.Tier[
                    "cpu" if config.tier == "gpu" and not launch_info.gpus else config.tier
                ],
                periodic_save=astuple(config.periodic_save) if config.periodic_save else None,
                team="" if team_info is None else team_info.name,
                team_size=0 if team_info is None else len(team_info.launch_ranks),
                accelerator=accelerator,
                gpus=launch_info.gpus if is_beside else [],
                gpu_allowance_bytes=(
                    self._allowance.size_bytes if self._allowance and is_beside else 0
                ),
                least_released_elements=released,
                node_local_storage=config.node_local_storage,
                always_resumes=keeps_batches,
                cuda_ipc=config.cuda_ipc,
                deterministic=config.deterministic,
                credentials=credentials,
                replicas=config.replicas,
                state=self._precision,
            )
            schema.take_slots(trainer.admission.slots)
            self.team_loss = TeamLoss(None if team_info is None else trainer, config.elastic)
            self.membership = Membership(
                trainer, job, keeps_batches, self.rank_monitor, self.team_loss, self._on_resume
            )
            self.lock = self.membership.lock
            self.transfers = Transfers(self.membership, config.overlap_step, accelerator)
        except BaseException as error:
            self._rendezvous.leave()
            if isinstance(error, Unavailable) and config.address is None and launch.rank > 0:
                error.add_note("Rank 0 starts the private daemon; its error may tell the cause.")
            raise

    @property
    def trainer(self) -> _native.Trainer:
        return self.membership.trainer

    def amend(self, tensors: list[JobTensor], sources: list[int], description: bytes) -> None:
        """Gives the job these tensors, and what the optimizer needs for them."""
        schema = self.schema
        rules, states = schema.rules(), schema.list_states(tensors)
        specs = specs_of(tensors, states)
        self.review_gpu_memory(tensors)
        all_sources = sources + schema.sources_of(states, sources)
        self.trainer.amend(specs, rules, all_sources, description, self._precision)
        schema.adopt(rules, states)

    def _on_resume(self) -> None:
        self.transfers.follow_placement()

    @exclusive
    def review_gpu_memory(self, new_tensors: list[JobTensor] | None = None) -> None:
        """Call it after a step's last backward, when its need of memory is known.

        Call it also before the job gets `new_tensors`, which make that unknown again.
        """
        if (allowance := self._allowance) is None:
            return
        shards = self.membership.admission.shards
        if new_tensors is None:
            allowance.review(shards)
        else:
            allowance.start(new_tensors, shards)
        if self._is_beside:
            size_bytes = 1 if self._withholds_gpu else allowance.size_bytes  # 0 would mean half.
            self.trainer.set_gpu_allowance(size_bytes, allowance.uuid)

    def withhold_gpu_memory(self, withholds: bool) -> bool:
        """Returns whether the job may have to move chunks for that, at its next amendment."""
        before, self._withholds_gpu = self._withholds_gpu, withholds
        return before != withholds and self._allowance is not None and self._is_beside

    @exclusive
    def report_gpu_memory(self) -> None:
        """Call it after a step, at which chunks may have moved."""
        if self._allowance is not None:
            shards = self.membership.admission.shards
            self._allowance.end_step(shards)
            if self._is_first_rank:
                self._allowance.report(shards)

    def describe(self) -> str:
        admission = self.membership.admission
        shards = admission.shards
        private = "the private daemon " if self._launch_info.private_address else ""
        token = f" (token in {file})" if (file := self._launch_info.token_file) else ""
        places = [
            f"{_size(shard)} on {private}{shard.address}{token} over {shard.transport.name}"
            + " with CUDA IPC" * shard.uses_ipc
            for shard in shards[:4]
        ]
        others = f", and {len(shards) - 4} more daemons" if len(shards) > 4 else ""
        copies = f" with {admission.replicas} copies" if admission.replicas > 1 else ""
        return f"{admission.tier.name} tier{copies}, {', '.join(places)}{others}"

    def note_closing(self) -> None:
        """Call it before `close` if the script has asked for that, so that the others go on."""
        if self.membership.usable:
            self.rank_monitor.note_closing()

    @exclusive
    def close(self, client_state: bytes = b"") -> None:
        """Leaves the job. It never raises, since a job that is gone needs no leaving."""
        if not self.membership.usable:
            return
        trainer = self.membership.release()
        if self._allowance is not None:
            self._allowance.close()
        job_ended = False
        try:
            if self.rank_monitor.would_be_missed:
                with suppress(ZerodError):  # After a push, leaving makes the open step void.
                    trainer.push([], 0, 1, 1, 1, False, waits=False)
            with suppress(ZerodError):
                job_ended = trainer.leave(client_state)
        finally:
            was_last = self._rendezvous.leave()
        if job_ended and was_last and self._launch_info.private_pid:
            await_exit(self._launch_info.private_pid)


def _accelerator_of(device: torch.device) -> Accelerator | None:
    return None if device.type == "cpu" else Accelerator(device)


def _rank_monitor(
    config: Config,
    launch: Launch,
    launch_info: LaunchInfo,
    team_info: TeamInfo | None,
    trains: bool,
) -> RankMonitor:
    """zerod's loader deals a lost rank's data to the others, and a single team has `TeamLoss`."""
    is_one_team = team_info is not None and len(team_info.launch_ranks) == launch.world_size
    timeout_s = config.step_timeout_s
    if config.elastic or config.loader is not None or is_one_team or not trains:
        return RankMonitor(None, 0, 1, 1, timeout_s)
    least = config.min_trainers or launch.world_size
    if launch.world_size == 1:
        return StorelessRankMonitor(least, timeout_s)
    store = launch.store_for(f"{launch_info.launch}/rank-monitor", timeout_s)
    return RankMonitor(store, launch.rank, launch.world_size, least, timeout_s)


def _check_launch(config: Config, launch: Launch, min_trainers: int) -> None:
    if config.job is not None:
        return
    if launch.world_size > 1 and not launch.has_store:
        raise ConfigError(
            f"WORLD_SIZE is {launch.world_size}, but the trainers cannot find each other: use "
            "torchrun, or set MASTER_ADDR and MASTER_PORT, or name a job and an address"
        )
    if min_trainers > launch.world_size:
        raise ConfigError(
            f"zerod.min_trainers is {min_trainers}, but this launch has {launch.world_size}, and "
            "others cannot find a job that has no name: set zerod.job"
        )


def _form_team(config: Config, launch: Launch, launch_info: LaunchInfo) -> TeamInfo | None:
    """Returns None for a lone trainer. A tensor-parallel group comes and goes as a team does."""
    if (size := config.tensor_parallel) > 1:
        if launch_info.shares_a_gpu:
            raise ConfigError("tensor parallelism needs a GPU for each rank, but two share one")
        group, settings = str(launch.rank // size), f"autotp_size {size}"
        return launch.form_team(launch_info.launch, group, settings, config.step_timeout_s)
    if config.team == "none" or launch.world_size == 1:
        return None
    if config.team_is_optional and (launch_info.shares_a_gpu or not launch.has_store):
        return None
    if launch_info.shares_a_gpu:
        raise ConfigError(
            f'zerod.team is "{config.team}", but two ranks are on the same GPU, which NCCL cannot '
            'connect: give each its own, or set zerod.team to "none"'
        )
    if not launch.has_store:
        raise ConfigError(
            f'zerod.team is "{config.team}", but the trainers cannot find each other: use '
            "torchrun, or set MASTER_ADDR and MASTER_PORT"
        )
    settings = f"team {config.team} at stage {config.stage}, {config.teamwork}, {config.stage3}"
    host = launch.host if config.team == "host" else ""
    team_info = launch.form_team(launch_info.launch, host, settings, config.step_timeout_s)
    return team_info if len(team_info.launch_ranks) > 1 else None


def _size(shard: _native.Shard) -> str:
    memory = _native.format_bytes(shard.memory_bytes)
    if shard.gpu_bytes or shard.overflow_bytes:
        both = f"{_native.format_bytes(shard.gpu_bytes)} of GPU memory and {memory} of main memory"
        overflow = _native.format_bytes(shard.overflow_bytes)
        return both + f" ({overflow} of it waiting for room on a GPU)" * bool(shard.overflow_bytes)
    if not shard.disk_bytes:
        return memory
    return f"{_native.format_bytes(shard.disk_bytes)} of disk and at least {memory} of memory"
