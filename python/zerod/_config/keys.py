"""The one table of configuration keys: each is honoured, has no effect here, or is refused.

A key that would change the result of training by more than rounding is never `NoEffect`.
docs/configuration.md lists the same keys, and a test compares the two.
"""

from dataclasses import dataclass
from typing import Any

from torch.optim import lr_scheduler

from zerod import _native
from zerod._config.optimizers import FLAGS, NUMBERS, OPTIMIZERS, OPTIONS
from zerod._config.values import (
    Kind,
    any_text,
    anything,
    arguments,
    betas,
    boolean,
    fraction,
    half_dtype,
    integer,
    non_negative,
    one_of,
    path,
    period,
    positive,
    size_in_bytes,
    text,
)


@dataclass(frozen=True)
class Honoured:
    kind: Kind
    default: Any = None


@dataclass(frozen=True)
class NoEffect:
    """With `members`, a section that may hold those keys, with any values."""

    kind: Kind = anything
    members: tuple[str, ...] = ()


@dataclass(frozen=True)
class Refused:
    """Accepted only at one of the `off` values, or as a section that is not `enabled`."""

    off: tuple[object, ...] = ()
    reason: str = "not supported"


Key = Honoured | NoEffect | Refused

DEEPSPEED_SCHEDULERS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest")
# The others in torch.optim.lr_scheduler take functions or schedulers, which JSON cannot spell.
_TORCH_SCHEDULERS = sorted(
    set(lr_scheduler.__all__)
    - {"LRScheduler", "LambdaLR", "MultiplicativeLR", "SequentialLR", "ChainedScheduler"}
)
# The sections that each name a place for the values of every step.
RECORDERS = ("tensorboard", "csv_monitor", "wandb", "comet")
ZENFLOW = "zero_optimization.zenflow"
_size = integer(0)
_offload_device = one_of("none", "cpu", "nvme")


def _each(prefix: str, names: str, key: Key) -> dict[str, Key]:
    return {prefix + name: key for name in names.split()}


def _idle_section(members: str) -> NoEffect:
    return NoEffect(members=tuple(members.split()))


_TRAINING: dict[str, Key] = {
    "train_batch_size": Honoured(integer(1)),
    "train_micro_batch_size_per_gpu": Honoured(integer(1)),
    "gradient_accumulation_steps": Honoured(integer(1)),
    "gradient_clipping": Honoured(non_negative, 1.0),
    "gradient_allreduce_op": Refused(("mean",)),
    "managed_gradient_accumulation": Honoured(boolean, True),
    "dataloader_drop_last": Honoured(boolean, False),
    "optimizer.type": Honoured(one_of(*OPTIMIZERS, any_case=True)),
    "optimizer.legacy_fusion": NoEffect(boolean),
    "optimizer.params.betas": Honoured(betas),
    **_each("optimizer.params.", " ".join(OPTIONS), Refused((False,))),
    **_each("optimizer.params.", NUMBERS, Honoured(non_negative)),
    **_each("optimizer.params.", FLAGS, Honoured(boolean)),
    **_each(
        "optimizer.params.",
        "foreach fused capturable set_grad_none fp32_optimizer_states",
        NoEffect(boolean),
    ),
    "optimizer.params.ns_method": NoEffect(one_of("gram", "standard")),
    "optimizer.params.per_head_muon": Refused((False,)),
    "optimizer.params.max_grad_norm": Refused(reason="gradient_clipping sets this limit"),
    "scheduler.type": Honoured(one_of(*DEEPSPEED_SCHEDULERS, *_TORCH_SCHEDULERS)),
    "scheduler.params": Honoured(arguments),
}

_PRECISION: dict[str, Key] = {
    "fp16.enabled": Honoured(boolean, False),
    "fp16.auto_cast": Honoured(boolean, False),
    "fp16.loss_scale": Honoured(non_negative, 0.0),
    "fp16.initial_scale_power": Honoured(integer(0, 127), 16),
    "fp16.loss_scale_window": Honoured(integer(1), 1000),
    "fp16.hysteresis": Honoured(integer(1), 2),
    "fp16.consecutive_hysteresis": Honoured(boolean, False),
    "fp16.min_loss_scale": Honoured(positive, 1.0),
    "fp16.fp16_master_weights_and_grads": Refused((False,), "zerod.state makes state smaller"),
    "bf16.enabled": Honoured(boolean, False),
    "bf16.immediate_grad_update": NoEffect(boolean),
    "bf16.check_grad_overflow": Refused((True,), "a non-finite gradient always skips the step"),
    **_each("bf16.bf16_", "master_weights_and_grads optimizer_states", Honoured(boolean, False)),
    **_each("data_types.", "param_dtype buffer_dtype", Refused()),
    "data_types.keep_in_fp32_modules": Refused(reason="the model's own lists decide this"),
    "amp": Refused(),
    "torch_autocast.enabled": Honoured(boolean, False),
    "torch_autocast.dtype": Honoured(half_dtype),
    "torch_autocast.lower_precision_safe_modules": NoEffect(),
    # Gradients are summed and scaled in fp32, unless a team is told to reduce them in bf16.
    "data_types.grad_accum_dtype": NoEffect(text),
    "communication_data_type": Honoured(text),
    "seq_parallel_communication_data_type": NoEffect(text),
    "prescale_gradients": NoEffect(boolean),
    "gradient_predivide_factor": NoEffect(positive),
}

# DeepSpeed takes these with or without the prefix "stage3_".
_STAGE3_SIZES = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold
    max_live_parameters max_reuse_distance module_granularity_threshold"""
_STAGE3_FLAGS = "use_all_reduce_for_fetch_params allgather_sequential"

_ZERO: dict[str, Key] = {
    "zero_optimization.stage": Honoured(one_of(0, 1, 2, 3), 0),
    "zero_optimization.gather_16bit_weights_on_model_save": Honoured(boolean, True),
    "zero_optimization.prefetch_bucket_size": Honoured(_size, 5 * 10**7),
    "zero_optimization.param_persistence_threshold": Honoured(_size, 10**5),
    "zero_optimization.model_persistence_threshold": Honoured(_size, 2**63),
    **_each("zero_optimization.", "max_live_parameters max_reuse_distance", Honoured(_size, 10**9)),
    **_each(
        "zero_optimization.", "reduce_bucket_size allgather_bucket_size", Honoured(_size, 5 * 10**8)
    ),
    # "none" means the gpu tier for a trainer on a GPU, and otherwise the cpu tier.
    "zero_optimization.offload_optimizer.device": Honoured(_offload_device, "none"),
    "zero_optimization.offload_optimizer.nvme_path": Honoured(path),
    "zero_optimization.offload_optimizer.ratio": Honoured(fraction, 1.0),
    "zero_optimization.cpu_offload": Honoured(boolean, False),
    **_each(
        "zero_optimization.offload_optimizer.",
        """buffer_count pin_memory pipeline_read pipeline_write fast_init
        super_offload cpuadam_cores_perc""",
        NoEffect(),
    ),
    "zero_optimization.offload_param.device": Honoured(_offload_device, "none"),
    "zero_optimization.offload_param.nvme_path": Honoured(path),
    "zero_optimization.cpu_offload_param": Honoured(boolean, False),
    **_each(
        "zero_optimization.offload_param.",
        "buffer_count buffer_size max_in_cpu pin_memory",
        NoEffect(),
    ),
    **_each(
        "zero_optimization.",
        "sub_group_size zero_hpz_partition_size module_granularity_threshold",
        NoEffect(_size),
    ),
    **_each(
        "zero_optimization.",
        f"""contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce
        allgather_partitions overlap_comm compute_grad_norm retain_gpu_grad_partition_until_step
        load_from_fp32_weights elastic_checkpoint cpu_offload_use_pin_memory
        ignore_unused_parameters legacy_stage1 round_robin_gradients parameter_alignment
        mics_hierarchical_params_gather memory_efficient_linear pipeline_loading_checkpoint
        override_module_apply log_trace_cache_warnings enable_sanity_checks
        save_muon_momentum_buffer_in_memory {_STAGE3_FLAGS}""",
        NoEffect(boolean),
    ),
    "zero_optimization.mics_shard_size": NoEffect(integer(-1)),
    "zero_optimization.leaf_module": _idle_section("classes names name_suffixes"),
    **_each(
        "zero_optimization.",
        """zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients
        zeropp_loco_param""",
        Refused((False,)),
    ),
    "zero_optimization.reflow": _idle_section(
        """num_threads enable_cpu_affinity main_thread_cores main_thread_core_type pin_main_thread
        worker_core_type bucketwise_worker_affinity bucketwise_cores_per_worker h2d_chunk_size_mib
        state_update_cores state_update_backward_cores"""
    ),
    ZENFLOW: _idle_section(
        """topk_ratio select_strategy select_interval update_interval overlap_step offload
        auto_ratio full_warm_up_rounds pt_reserved_cores_perc steps_per_epoch"""
    ),
    **_each("", "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer", NoEffect(boolean)),
}

_TUNING_AND_REPORTS: dict[str, Key] = {
    "steps_per_print": Honoured(period, 0),
    "wall_clock_breakdown": Honoured(boolean, False),
    **{f"{section}.enabled": Honoured(boolean, False) for section in RECORDERS},
    **_each("", "tensorboard.output_path csv_monitor.output_path", Honoured(any_text, "")),
    **_each(
        "", "tensorboard.job_name csv_monitor.job_name", Honoured(any_text, "DeepSpeedJobName")
    ),
    **_each("wandb.", "group team", Honoured(any_text)),
    "wandb.project": Honoured(any_text, "deepspeed"),
    **_each(
        "comet.", "project workspace api_key experiment_name experiment_key", Honoured(any_text)
    ),
    "comet.mode": Honoured(one_of("get", "create", "get_or_create")),
    "comet.online": Honoured(boolean),
    "comet.samples_log_interval": Honoured(integer(0), 100),
    "log_level": NoEffect(),
    **_each(
        "",
        """memory_breakdown dump_state disable_allgather disable_python_gc
        sparse_gradients graph_harvesting use_data_before_expert_parallelism""",
        NoEffect(boolean),
    ),
    "activation_checkpointing": _idle_section(
        """partition_activations cpu_checkpointing contiguous_memory_optimization
        number_checkpoints synchronize_checkpoint_boundary profile"""
    ),
    "aio": _idle_section(
        """block_size queue_depth thread_count intra_op_parallelism single_submit overlap_events
        use_gds"""
    ),
    "checkpoint.load_universal": Honoured(boolean, False),
    "checkpoint.use_node_local_storage": Honoured(boolean, False),
    **_each(
        "checkpoint.",
        "tag_validation parallel_write writer checkpoint_serialization",
        NoEffect(),
    ),
    "comms_logger": _idle_section("enabled verbose prof_all prof_ops debug"),
    "flops_profiler": _idle_section(
        "enabled recompute_fwd_factor profile_step module_depth top_modules detailed output_file"
    ),
    "timers": _idle_section("throughput"),
}

_OTHER_FEATURES: dict[str, Key] = {
    "tensor_parallel.autotp_size": Honoured(integer(0), 1),
    **_each(
        "tensor_parallel.",
        """tp_overlap_comm keep_module_on_host preset_model vocab_parallel_embedding
        vocab_parallel_lm_head vocab_parallel_ce_backend tp dtype""",
        NoEffect(),
    ),
    **_each(
        "tensor_parallel.",
        "partition_config injection_policy_tuple",
        Refused(reason="the model's tp_plan says how to split it"),
    ),
    "tensor_parallel.replace_with_kernel_inject": Refused((False,)),
    "sequence_parallel_size": Refused((1,)),
    "compile": Refused(({},)),
    **_each(
        "",
        """autotuning compression_training curriculum_learning data_efficiency datastates
        eigenvalue elasticity expert_parallel hybrid_engine nebula pipeline progressive_layer_drop
        quantization quantize_training sparse_attention weight_quantization""",
        Refused(({},)),
    ),
}

_ZEROD: dict[str, Key] = {
    "zerod.address": Honoured(text),
    "zerod.job": Honoured(text),
    **_each("zerod.", "token_file tls_ca tls_cert tls_key", Honoured(path)),
    **_each("zerod.", "tls_name daemon_user", Honoured(text)),
    "zerod.elastic": Honoured(boolean, False),
    "zerod.transport": Honoured(one_of("auto", "shm", "grpc", "nccl"), "auto"),
    "zerod.device": Honoured(one_of("auto", "cpu"), "auto"),
    "zerod.state": Honoured(one_of("fp32", "bf16", "int8"), "fp32"),
    "zerod.gpu_memory": Honoured(size_in_bytes),
    "zerod.cuda_ipc": Honoured(boolean, True),
    "zerod.team": Honoured(one_of("auto", "none", "host", "world"), "auto"),
    "zerod.min_trainers": Honoured(integer(1)),
    "zerod.step_timeout_s": Honoured(positive, 1800.0),
    "zerod.deterministic": Honoured(boolean, False),
    "zerod.loader.seed": Honoured(integer(0, 2**63), 0),
    "zerod.loader.shuffle": Honoured(boolean, True),
    "zerod.loader.workers": Honoured(integer(0, 1024), 0),
    "zerod.loader.prefetch": Honoured(integer(1, 1024), 2),
    "zerod.overlap_step": Honoured(boolean, False),
    "zerod.replicas": Honoured(integer(1, _native.MAX_REPLICAS), 1),
    "zerod.checkpoint.dir": Honoured(path),
    "zerod.checkpoint.every_steps": Honoured(integer(1, 2**63)),
    "zerod.checkpoint.keep": Honoured(integer(1, 2**31)),
}

# By dotted path. Every proper prefix of a path is a section.
KEYS = _TRAINING | _PRECISION | _ZERO | _TUNING_AND_REPORTS | _OTHER_FEATURES | _ZEROD

ALIASES = {
    "bfloat16": "bf16",
    "zero_optimization.stage3_gather_fp16_weights_on_model_save": (
        "zero_optimization.gather_16bit_weights_on_model_save"
    ),
    **{
        f"zero_optimization.stage3_{name}": f"zero_optimization.{name}"
        for name in f"{_STAGE3_SIZES} {_STAGE3_FLAGS} gather_16bit_weights_on_model_save".split()
    },
}

# "auto" means a key's default, except under these paths: only Hugging Face knows their values.
NO_AUTO = ("gradient_clipping", "optimizer.", "scheduler.")
