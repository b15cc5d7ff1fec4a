"""The settings that the driver reads. Every recipe's settings extend `RunSettings`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from official.utils.errors import InputError
from official.utils.flags.settings import Listed, Path, Scope, Settings, setting

free = partial(setting, scope=Scope.FREE)


def _short_dtype(value: Any) -> Any:
    """Accepts tf.float16 and "float16" for "fp16"."""
    name = getattr(value, "name", value)
    return {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}.get(str(name), name)


DType = Annotated[Literal["fp32", "fp16", "bf16"], BeforeValidator(_short_dtype)]
Decay = Annotated[float, Field(gt=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
StrategyName = Literal["default", "off", "one_device", "mirrored", "multi_worker_mirrored", "tpu"]


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Settings):
    num_gpus: Annotated[int, Field(ge=-1, le=256)] | None = free(
        None, "GPUs on each worker; -1 is all. Unset: one if there is any.", "ng"
    )
    multi_gpu: bool = free(False, "The same as --num_gpus -1.")
    allow_soft_placement: bool = free(True, "With no GPU at all, run the replicas on the CPU.")
    distribution_strategy: StrategyName = free(
        "default",
        "default follows the devices and the cluster; off, one_device, mirrored, "
        "multi_worker_mirrored and tpu insist.",
        "ds",
    )
    turn_off_distribution_strategy: bool = free(False, "The same as --distribution_strategy off.")
    all_reduce_alg: Literal["nccl", "hierarchical_copy", "ring"] | None = free(
        None,
        "How replicas add up their gradients: nccl (GPUs), ring (CPUs or several workers), or "
        "hierarchical_copy (an even number of devices in one machine). Unset: nccl on GPUs, and "
        "ring on CPUs.",
        "ara",
    )
    slurm_port: Annotated[int, Field(ge=1, le=65535)] = free(
        8888, "Under Slurm, the port of each node's first worker."
    )
    tpu: str | None = free(None, "A TPU's name or address, or 'local'.", "tpu_name")
    use_tpu: bool = free(False, "Train on the TPU that --tpu names.")
    tpu_zone: str | None = free(None, "The TPU's zone.")
    gcp_project: str | None = free(None, "The TPU's project.", "gp")
    inter_op_parallelism_threads: NonNegativeInt = free(
        0, "Ops that run at once. 0: on CPUs, two or one a replica.", "inter"
    )
    intra_op_parallelism_threads: NonNegativeInt = free(
        0, "Threads within one op. 0: one for each core.", "intra"
    )
    tf_gpu_thread_mode: Literal["global", "gpu_private", "gpu_shared"] | None = free(
        None, "Which threads launch GPU kernels: global, gpu_private or gpu_shared.", "gt_mode"
    )
    datasets_num_private_threads: PositiveInt | None = free(
        None, "Threads of the input pipeline. Unset: one for each core."
    )

    def validate(self) -> None:
        super().validate()
        if self.multi_gpu and self.num_gpus not in (None, -1):
            raise InputError(f"multi_gpu means every GPU, but num_gpus is {self.num_gpus}")
        if self.turn_off_distribution_strategy and self.distribution_strategy != "default":
            raise InputError("give turn_off_distribution_strategy or distribution_strategy")
        if self.tpu is None:
            for name in ("use_tpu", "tpu_zone", "gcp_project"):
                if getattr(self, name):
                    raise InputError(f"{name} needs --tpu, a TPU's name or 'local'")
        elif self.num_gpus or self.multi_gpu:
            raise InputError("give tpu or num_gpus, not both")


@dataclass(frozen=True, kw_only=True)
class StepSettings(Settings):
    """How a step is computed. `RunConfig` has the same fields."""

    dtype: DType = setting("fp32", "fp32, or mixed precision: fp16 or bf16.", "dt", "precision")
    loss_scale: PositiveFloat | None = setting(
        None, "First loss scale; it halves on overflow. Unset: 128 for fp16, else none.", "ls"
    )
    tf32: bool = free(
        True,
        "On NVIDIA GPUs from Ampere on, let float32 products and convolutions round their inputs "
        "to 10 bits of mantissa, which is faster. --notf32 keeps all 23.",
    )
    xla: bool = free(False, "Compile the forward and backward passes with XLA.", "enable_xla")
    iterations_per_loop: PositiveInt = free(1, "Steps in each call from Python.")
    gradient_accumulation_steps: PositiveInt = setting(
        1, "Compute each batch in this many parts, to save memory."
    )
    sync_batch_norm: bool = setting(False, "Take batch statistics over all replicas.")
    ema_decay: Decay | None = setting(
        None, "Evaluate and export a moving average of the weights, with this decay."
    )

    def validate(self) -> None:
        super().validate()
        if self.xla and self.sync_batch_norm:
            raise InputError("xla cannot compile sync_batch_norm's reduction across replicas")


@dataclass(frozen=True, kw_only=True)
class CadenceSettings(Settings):
    """When a run saves and reports. `RunConfig` has the same fields."""

    save_checkpoints_steps: PositiveInt | None = free(None, "Save at multiples of this step.")
    save_checkpoints_secs: PositiveFloat | None = free(
        None, "Save this often. Unset: 600, unless saving by steps."
    )
    keep_checkpoint_max: NonNegativeInt | None = free(5, "Checkpoints to keep; 0 keeps all.")
    use_async_checkpointing: bool = free(False, "Write checkpoints while training goes on.")
    save_summary_steps: NonNegativeInt | None = free(100, "Steps between TensorBoard points.")
    log_step_count_steps: NonNegativeInt | None = free(100, "Steps between progress lines.")


@dataclass(frozen=True, kw_only=True)
class LogSettings(Settings):
    hooks: Annotated[tuple[str, ...], Listed] = free(
        ("LoggingTensorHook",),
        "Any of LoggingTensorHook, LoggingMetricHook, ProfilerHook, ExamplesPerSecondHook.",
        "hk",
    )
    benchmark_logger_type: Literal["BenchmarkFileLogger", "BaseBenchmarkLogger"] = free(
        "BenchmarkFileLogger", "BaseBenchmarkLogger also prints what goes into metric.log."
    )
    benchmark_log_dir: Path | None = free(
        None, "A second folder for metric.log and benchmark_run.log.", "bld"
    )
    benchmark_test_id: str | None = free(None, "A name for benchmark_run.log.", "bti")
    mlperf_log: Path | None = free(None, "Write an MLPerf log to this file.")
    mlperf_division: Literal["open", "closed"] = free("open", "The log's division: open or closed.")
    mlperf_org: str = free("unnamed", "The log's submitting organisation.")
    mlperf_platform: str | None = free(
        None, "The log's system name. Unset: replicas and processor."
    )
    mlperf_status: Literal["cloud", "onprem", "preview", "research"] = free(
        "research", "The log's system status: cloud, onprem, preview or research."
    )
    mlperf_cache_cleared: bool = free(False, "Log that you dropped the page cache before the run.")


@dataclass(frozen=True, kw_only=True)
class WatchSettings(Settings):
    """Tensor capture and profiling."""

    debug_dir: Path | None = free(None, "Save tensors here, for `python -m official inspect`.")
    debug_collections: Annotated[tuple[str, ...], Listed] = free(
        (),
        "What to save beside losses and metrics: weights, biases, gradients, "
        "optimizer_variables, inputs, outputs, layers, or all.",
    )
    debug_save_interval: PositiveInt = free(500, "Steps between saves.")
    debug_rules: Annotated[tuple[str, ...], Listed] = free(
        (), "Rules to apply at each save, or all. What they need is saved too."
    )
    debug_action: Literal["warn", "stop"] = free("warn", "When a rule fires: warn or stop.")
    profile_steps: Annotated[tuple[PositiveInt, ...], Listed] = free(
        (), "Trace steps A,B, both included, for XProf, and print the most expensive ops."
    )
    profile_every_n_steps: PositiveInt | None = free(None, "Trace one step in this many.")

    def validate(self) -> None:
        super().validate()
        steps = self.profile_steps
        if steps and (len(steps) != 2 or steps[0] > steps[1]):
            raise InputError(f"profile_steps is a first and a last step, as in 10,12; got {steps}")
        names = ("collections", "save_interval", "rules")
        self.require_effect(
            **{f"debug_{name}": (self.debug_dir, "debug_dir") for name in names},
            debug_action=(self.debug_rules, "debug_rules"),
        )


_BIGQUERY_FLAGS = ("data_set", "run_table", "run_status_table", "metric_table")


@dataclass(frozen=True, kw_only=True)
class RunSettings(WatchSettings, LogSettings, CadenceSettings, StepSettings, DeviceSettings):
    refused: ClassVar[Mapping[str, str]] = dict.fromkeys(
        [*(f"bigquery_{name}" for name in _BIGQUERY_FLAGS), "bds", "brt", "brst", "bmt"],
        "nothing is uploaded; load metric.log, which is JSON lines, into BigQuery yourself",
    )
    data_paths: ClassVar[tuple[str, ...]] = ("data_dir",)
    """The settings that say where the data is."""
    remembered: ClassVar[tuple[str, ...]] = ()
    """Other FREE settings that eval_only takes from the run folder, unless they are given."""

    recipe: str | None = free(None, "A named set of defaults.")
    model_dir: Path = free("runs/model", "The run folder. Rerunning on it resumes.", "md")
    clean: bool = free(False, "First remove what an earlier run wrote to the run folder.")
    export_dir: Path | None = free(None, "Also put the SavedModel in a new folder here.", "ed")
    data_dir: Path | None = free(None, "Where the data is.", "dd")
    use_synthetic_data: bool = setting(False, "Train on random data, to measure speed.", "synth")
    seed: Seed = setting(0, "Seeds the weights, the data order, augmentation and dropout.")
    batch_size: PositiveInt = setting(
        32, "Examples in a step, over all replicas.", "bs", "train_batch_size"
    )
    train_epochs: PositiveInt | PositiveFloat = free(
        1, "The run's length, which the learning-rate schedule follows.", "te"
    )
    train_steps: PositiveInt | None = free(None, "The length in steps; replaces train_epochs.")
    max_train_steps: PositiveInt | None = free(
        None, "Stop at this step, without changing the schedule.", "mts"
    )
    epochs_between_evals: PositiveInt | PositiveFloat = free(1, "Evaluate this often.", "ebe")
    eval_offset_epochs: NonNegativeFloat = free(0.0, "Shift the evaluations by this much.")
    steps_per_eval: PositiveInt | None = free(None, "Replaces epochs_between_evals.")
    max_eval_steps: PositiveInt | None = free(None, "Evaluate on this many batches at most.")
    eval_only: bool = free(False, "Evaluate the newest checkpoint and train nothing.")
    stop_threshold: float | None = free(None, "Stop once an evaluation reaches this.", "st")
    patience: PositiveInt | None = free(
        None, "Stop after this many evaluations without a new best score."
    )
    pretrained_model_checkpoint_path: Path | None = free(
        None,
        "First weights, but for a classifier's last layer: a run folder or checkpoint.",
        "pmcp",
    )
    num_train_examples: PositiveInt | None = setting(None, "The size of an epoch.", flag=False)

    def validate(self) -> None:
        super().validate()
        if self.clean and self.eval_only:
            raise InputError("clean would remove the checkpoint that eval_only is to evaluate")
        if self.mlperf_log and self.eval_only:
            raise InputError("mlperf_log times training, and eval_only does none")
        if self.profile_steps or self.profile_every_n_steps:
            if self.eval_only:
                raise InputError("the profiler traces training steps, and eval_only takes none")
            if "profilerhook" in map(str.lower, self.hooks):
                raise InputError("one profiler can run at a time; leave ProfilerHook out of hooks")
        names = ("division", "org", "platform", "status", "cache_cleared")
        self.require_effect(
            train_epochs=(not self.train_steps, "--train_steps None"),
            epochs_between_evals=(not self.steps_per_eval, "--steps_per_eval None"),
            **{f"mlperf_{name}": (self.mlperf_log, "mlperf_log") for name in names},
        )

    @property
    def steps_per_epoch(self) -> int:
        """Whole batches only: a replica left with no example turns batch norm into NaN."""
        if self.num_train_examples is None:
            raise InputError("num_train_examples is needed to count in epochs")
        return max(1, self.num_train_examples // self.batch_size)

    @property
    def total_steps(self) -> int:
        return self.train_steps or self._in_steps(self.train_epochs)

    @property
    def last_step(self) -> int:
        return min(self.total_steps, self.max_train_steps or self.total_steps)

    @property
    def steps_between_evals(self) -> int:
        return self.steps_per_eval or self._in_steps(self.epochs_between_evals)

    def next_evaluation(self, step: int) -> int:
        """The first step after `step` at which the cadence calls for an evaluation."""
        offset = self._in_steps(self.eval_offset_epochs) if self.eval_offset_epochs else 0
        return step + 1 + (offset - step - 1) % self.steps_between_evals

    def evaluates_at(self, step: int) -> bool:
        return step > 0 and self.next_evaluation(step - 1) == step

    def _in_steps(self, epochs: float) -> int:
        return max(1, round(epochs * self.steps_per_epoch))
