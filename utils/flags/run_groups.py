"""The groups of settings that every run has: devices, computation, saving, logs and inspection."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from official.utils.errors import InputError
from official.utils.flags.fields import Decay, Group, Listed, Path, free, setting
from official.utils.flags.settings import Settings


def _short_dtype(value: Any) -> Any:
    """Accepts tf.float16 and "float16" for "fp16"."""
    name = getattr(value, "name", value)
    return {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}.get(str(name), name)


DType = Annotated[Literal["fp32", "fp16", "bf16"], BeforeValidator(_short_dtype)]
StrategyName = Literal["default", "off", "one_device", "mirrored", "multi_worker_mirrored", "tpu"]
_BIGQUERY_FLAGS = ("data_set", "run_table", "run_status_table", "metric_table")


@dataclass(frozen=True, kw_only=True)
class Devices(Group):
    """The devices, the cluster and the threads that a run uses."""

    help_topic: ClassVar[str] = "Devices and threads"

    num_gpus: Annotated[int, Field(ge=-1, le=256)] | None = free(
        None,
        "The number of GPUs on each worker, or -1 for all of them. Unset: one if there is any.",
        "ng",
    )
    multi_gpu: bool = free(False, "Use every GPU, as --num_gpus -1 does.")
    allow_soft_placement: bool = free(
        True, "On a machine with no GPU, run the replicas of --num_gpus on the CPU."
    )
    distribution_strategy: StrategyName = free(
        "default",
        "The tf.distribute strategy. default picks one. off, one_device, mirrored, "
        "multi_worker_mirrored and tpu fail if the devices do not fit them.",
        "ds",
    )
    turn_off_distribution_strategy: bool = free(
        False, "Insist on one device, as --distribution_strategy off does."
    )
    all_reduce_alg: Literal["nccl", "hierarchical_copy", "ring"] | None = free(
        None,
        "How replicas add up their gradients: nccl (GPUs), ring (CPUs or several workers), or "
        "hierarchical_copy (an even number of devices in one machine). Unset: nccl on GPUs, and "
        "ring on CPUs.",
        "ara",
    )
    slurm_port: Annotated[int, Field(ge=1, le=65535)] = free(
        8888, "Under Slurm, the port on which each node's first worker listens."
    )
    worker_timeout: Annotated[float, Field(ge=1, le=10**6)] = free(
        300.0,
        "End all workers if one has not come, has not answered, or hangs in a step or its input "
        "for this many seconds.",
    )
    trusted_addresses: Annotated[tuple[str, ...], Listed] = free(
        (),
        "IP addresses or subnets that may reach a worker's port, besides those of the workers' "
        "names. Hosts with several addresses may need this.",
    )
    trusted_network: bool = free(
        False, "Leave each worker's port open, so that any host that reaches it can run code."
    )
    tpu: str | None = free(
        None, "Train on the TPU with this name or address. On a TPU VM, give local.", "tpu_name"
    )
    use_tpu: bool = free(False, "Require --tpu. It exists for scripts that pass both.")
    tpu_zone: str | None = free(None, "The Google Cloud zone that the TPU is in.")
    gcp_project: str | None = free(None, "The Google Cloud project that the TPU belongs to.", "gp")
    inter_op_parallelism_threads: NonNegativeInt = free(
        0, "How many ops may run at once. With 0, a CPU runs two, or one for each replica.", "inter"
    )
    intra_op_parallelism_threads: NonNegativeInt = free(
        0, "How many threads one op may use. 0 means one for each core.", "intra"
    )
    tf_gpu_thread_mode: Literal["global", "gpu_private", "gpu_shared"] | None = free(
        None, "Which threads launch GPU kernels: global, gpu_private or gpu_shared.", "gt_mode"
    )
    datasets_num_private_threads: PositiveInt | None = free(
        None, "How many threads the input pipeline has. Unset: one for each core."
    )

    def validate(self, settings: Settings) -> None:
        if self.multi_gpu and self.num_gpus not in (None, -1):
            raise InputError(f"multi_gpu means every GPU, but num_gpus is {self.num_gpus}")
        if self.turn_off_distribution_strategy and self.distribution_strategy != "default":
            raise InputError("give turn_off_distribution_strategy or distribution_strategy")
        for address in self.trusted_addresses:
            try:
                ipaddress.ip_network(address, strict=False)
            except ValueError as error:
                raise InputError(f"trusted_addresses: {error}") from None
        if self.tpu is None:
            for name in ("use_tpu", "tpu_zone", "gcp_project"):
                if getattr(self, name):
                    raise InputError(f"{name} needs --tpu, a TPU's name or 'local'")
        elif self.num_gpus or self.multi_gpu:
            raise InputError("give tpu or num_gpus, not both")


@dataclass(frozen=True, kw_only=True)
class Computation(Group):
    """How a step is computed. `RunConfig` has the same fields."""

    help_topic: ClassVar[str] = "How a step is computed"

    dtype: DType = setting(
        "fp32",
        "The precision: fp32, or fp16 or bf16 for mixed precision with float32 weights.",
        "dt",
        "precision",
    )
    loss_scale: PositiveFloat | None = setting(
        None,
        "Multiply the loss by this at first, and change it as needed: an overflow skips the update "
        "and halves it, and 2,000 clean steps double it. Unset: 128 for fp16, and no scaling "
        "otherwise.",
        "ls",
    )
    tf32: bool = free(
        True,
        "On NVIDIA GPUs from Ampere on, let float32 products and convolutions round their inputs "
        "to 10 bits of mantissa, which is faster. --notf32 keeps all 23, as the commands predict "
        "and export always do.",
    )
    xla: bool = free(False, "Compile the forward and backward passes with XLA.", "enable_xla")
    run_eagerly: bool = free(
        False, "Run each step op by op, which is slow, so that a debugger sees the tensors' values."
    )
    iterations_per_loop: PositiveInt | None = free(
        None,
        "Take up to this many steps in each call from Python, which saves the host time. Unset: "
        "one on a CPU, and on a GPU or a TPU as many as fit in a second, up to 100, or 10 in a "
        "cluster.",
    )
    gradient_accumulation_steps: PositiveInt = setting(
        1, "Compute each batch in this many parts, to save memory. The batch does not grow."
    )
    sync_batch_norm: bool = setting(
        False, "Compute batch norm's statistics over all replicas, instead of on each alone."
    )
    bn_recompute_examples: NonNegativeInt = setting(
        0,
        "Before each checkpoint and evaluation, recompute batch norm's statistics on up to this "
        "many training examples, so that they fit the evaluated weights. It reads at most one "
        "epoch, and no more than training has. The checkpoint of a signal or an error goes "
        "without. 0 keeps the moving averages.",
    )
    ema_decay: Decay | None = setting(
        None,
        "Evaluate and export a moving average of the weights, with this decay for each step. The "
        "decay warms up as (1 + step) / (10 + step).",
    )

    def validate(self, settings: Settings) -> None:
        if self.xla and self.sync_batch_norm:
            raise InputError("xla cannot compile sync_batch_norm's reduction across replicas")


@dataclass(frozen=True, kw_only=True)
class Saving(Group):
    """When a run saves and reports. `RunConfig` has the same fields."""

    help_topic: ClassVar[str] = "Checkpoints and progress"

    save_checkpoints_steps: PositiveInt | None = free(
        None, "Save a checkpoint at every multiple of this many steps."
    )
    save_checkpoints_secs: PositiveFloat | None = free(
        None, "Save a checkpoint after this many seconds. Unset: 600, unless saving by steps."
    )
    keep_checkpoint_max: NonNegativeInt | None = free(
        5, "How many of the newest checkpoints to keep. 0 keeps all of them."
    )
    use_async_checkpointing: bool = free(False, "Write checkpoints while training goes on.")
    save_summary_steps: NonNegativeInt | None = free(
        100, "Write the training values for TensorBoard once in this many steps."
    )
    log_step_count_steps: NonNegativeInt | None = free(
        100, "Print a line of progress once in this many steps."
    )


@dataclass(frozen=True, kw_only=True)
class Logs(Group):
    """The hooks that a run has, and the logs that it writes."""

    help_topic: ClassVar[str] = "Hooks, benchmark logs and MLPerf logs"
    main_only: ClassVar[tuple[str, ...]] = (
        *("mlperf_log", "benchmark_logger_type", "benchmark_log_dir", "benchmark_test_id"),
    )
    refused: ClassVar[Mapping[str, str]] = dict.fromkeys(
        [*(f"bigquery_{name}" for name in _BIGQUERY_FLAGS), "bds", "brt", "brst", "bmt"],
        "nothing is uploaded; load metric.log, which is JSON lines, into BigQuery yourself",
    )

    hooks: Annotated[tuple[str, ...], Listed] = free(
        ("LoggingTensorHook",),
        "The hooks to run: any of LoggingTensorHook, LoggingMetricHook, ProfilerHook, "
        "ExamplesPerSecondHook, mlflow and wandb, or your own as FILE.py:NAME.",
        "hk",
    )
    benchmark_logger_type: Literal["BenchmarkFileLogger", "BaseBenchmarkLogger"] = free(
        "BenchmarkFileLogger",
        "BenchmarkFileLogger writes metric.log. BaseBenchmarkLogger also prints its lines.",
    )
    benchmark_log_dir: Path | None = free(
        None, "Also write metric.log and benchmark_run.log to this folder.", "bld"
    )
    benchmark_test_id: str | None = free(
        None, "A name for this run, which benchmark_run.log records as test_id.", "bti"
    )
    mlperf_log: Path | None = free(None, "Write an MLPerf log to this file.")
    mlperf_division: Literal["open", "closed"] = free(
        "open", "The division that the MLPerf log names: open or closed."
    )
    mlperf_org: str = free("unnamed", "The submitting organisation that the MLPerf log names.")
    mlperf_platform: str | None = free(
        None,
        "The system that the MLPerf log names. Unset: the number of replicas and the processor.",
    )
    mlperf_status: Literal["cloud", "onprem", "preview", "research"] = free(
        "research", "The system's status in the MLPerf log: cloud, onprem, preview or research."
    )
    mlperf_cache_cleared: bool = free(
        False, "State in the MLPerf log that you dropped the page cache before the run."
    )

    def validate(self, settings: Settings) -> None:
        if self.mlperf_log and settings.eval_only:
            raise InputError("mlperf_log times training, and eval_only does none")
        names = ("division", "org", "platform", "status", "cache_cleared")
        settings.require_effect(
            **{f"mlperf_{name}": (self.mlperf_log, "mlperf_log") for name in names}
        )


@dataclass(frozen=True, kw_only=True)
class Inspection(Group):
    """Which tensors a run saves, and which steps it profiles."""

    help_topic: ClassVar[str] = "Tensor capture and profiling"

    debug_dir: Path | None = free(
        None, "Save tensors in this folder, for `python -m official inspect`."
    )
    debug_collections: Annotated[tuple[str, ...], Listed] = free(
        (),
        "The tensors to save beside losses and metrics: any of weights, biases, gradients, "
        "optimizer_variables, inputs, outputs and layers, or all.",
    )
    debug_save_interval: PositiveInt = free(500, "Save tensors once in this many steps.")
    debug_rules: Annotated[tuple[str, ...], Listed] = free(
        (),
        "The rules that look for faults at each save, or all. The tensors that they need are "
        "saved too.",
    )
    debug_action: Literal["warn", "stop"] = free(
        "warn", "What to do when a rule finds a fault: warn, or stop the run."
    )
    profile_steps: Annotated[tuple[PositiveInt, ...], Listed] = free(
        (),
        "Trace the steps from A to B, given as A,B, for XProf, and print their most expensive ops.",
    )
    profile_every_n_steps: PositiveInt | None = free(
        None, "Trace one step in this many, for XProf."
    )

    def validate(self, settings: Settings) -> None:
        steps = self.profile_steps
        if steps and (len(steps) != 2 or steps[0] > steps[1]):
            raise InputError(f"profile_steps is a first and a last step, as in 10,12; got {steps}")
        if (steps or self.profile_every_n_steps) and settings.eval_only:
            raise InputError("the profiler traces training steps, and eval_only takes none")
        if (steps or self.profile_every_n_steps) and "profilerhook" in map(
            str.lower, settings.hooks
        ):
            raise InputError("one profiler can run at a time; leave ProfilerHook out of hooks")
        names = ("collections", "save_interval", "rules")
        settings.require_effect(
            **{f"debug_{name}": (self.debug_dir, "debug_dir") for name in names},
            debug_action=(self.debug_rules, "debug_rules"),
        )
