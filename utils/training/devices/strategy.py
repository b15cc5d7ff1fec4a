"""Chooses the devices and the distribution strategy. It must run before TensorFlow's first op."""

import importlib.util
import itertools
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from typing import TypeAlias

import tensorflow as tf

from official.utils.errors import InputError, first_line
from official.utils.flags.run_settings import RunSettings
from official.utils.training.devices import forming
from official.utils.training.devices.cluster import require_two_equal_groups

Resolver: TypeAlias = tf.distribute.cluster_resolver.ClusterResolver


@dataclass(frozen=True)
class Placement:
    """Where this process's replicas go, before anything is set up there."""

    kind: str
    count: int = 1
    resolver: Resolver | None = None
    """The other workers, if there are any."""
    warning: str | None = None


def choose_placement(settings: RunSettings) -> Placement:
    if settings.tpu:
        placement = Placement("TPU")
    else:
        placement = _local_placement(settings, _cluster_resolver(settings))
    _require_named_strategy(settings, placement)
    return placement


def count_replicas(settings: RunSettings) -> int | None:
    """How many replicas these settings will give, without setting any up. A TPU's are unknown."""
    placement = choose_placement(settings)
    jobs = placement.resolver.cluster_spec().as_dict().values() if placement.resolver else [[0]]
    return None if placement.kind == "TPU" else placement.count * sum(map(len, jobs))


def create_strategy(settings: RunSettings, placement: Placement) -> tf.distribute.Strategy:
    if placement.kind == "TPU":
        return _tpu_strategy(settings)
    if placement.resolver:
        return _multi_worker_strategy(settings, placement)
    if placement.kind == "CPU":
        use_logical_cpus(placement.count)
    devices = [f"{placement.kind}:{index}" for index in range(placement.count)]
    if len(devices) == 1 and settings.distribution_strategy != "mirrored":
        return tf.distribute.OneDeviceStrategy(devices[0])
    # Without cross_device_ops it runs collective ops: over NCCL on GPUs, and over a ring on CPUs.
    copies = settings.all_reduce_alg == "hierarchical_copy"
    reduction = tf.distribute.HierarchicalCopyAllReduce() if copies else None
    return tf.distribute.MirroredStrategy(devices, cross_device_ops=reduction)


def unusable_gpu_warning() -> str | None:
    """Says what to install, if NVIDIA's driver lists a GPU and TensorFlow has found none."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or tf.config.list_physical_devices("GPU") or not shutil.which("nvidia-smi"):
        return None
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if not (gpus := [line for line in listing.stdout.splitlines() if line.startswith("GPU ")]):
        return None
    version = "2.22.*" if tf.__version__.startswith("2.21.") else tf.__version__  # see setup.py
    return (
        f"TensorFlow cannot use this machine's {gpus[0].partition(' (UUID')[0]}. To install CUDA's "
        f"libraries, as the gpu extra does, run: {sys.executable} -m pip install "
        f"'tensorflow[and-cuda]=={version}'. If they are installed, rerun with "
        "TF_CPP_MIN_LOG_LEVEL=0 to see TensorFlow's reason."
    )


def use_logical_cpus(count: int) -> None:
    """Makes sure that there are CPU:0 to CPU:`count - 1`."""
    if count == 1:
        return
    cpu = tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(cpu) or ()) < count:
        try:
            tf.config.set_logical_device_configuration(
                cpu, [tf.config.LogicalDeviceConfiguration()] * count
            )
        except RuntimeError:
            raise InputError(
                f"{count} CPU replicas must be set up before TensorFlow runs its first op"
            ) from None


def _local_placement(settings: RunSettings, resolver: Resolver | None) -> Placement:
    available = len(tf.config.get_visible_devices("GPU"))
    wanted = -1 if settings.multi_gpu else settings.num_gpus
    if wanted == 0:
        return Placement("CPU", 1, resolver)
    if wanted is None:
        if not available:
            return Placement("CPU", 1, resolver, unusable_gpu_warning())
        wanted = 1
    if 0 < available < wanted:
        raise InputError(f"num_gpus is {wanted}, but this machine has only {available}")
    if available:
        return Placement("GPU", available if wanted == -1 else wanted, resolver)
    advice = f" {unusable}" if (unusable := unusable_gpu_warning()) else ""
    if not settings.allow_soft_placement:
        raise InputError(
            f"num_gpus is {wanted}, but there is no GPU and soft placement is off.{advice}"
        )
    count = 1 if resolver else max(wanted, 1)  # a worker without GPUs has one replica
    warning = (
        f"NO GPU FOUND for num_gpus={wanted}: running {count} replica{'s' * (count > 1)} on the "
        f"CPU instead. --noallow_soft_placement makes this an error.{advice}"
    )
    return Placement("CPU", count, resolver, warning)


def _require_named_strategy(settings: RunSettings, placement: Placement) -> None:
    name = "off" if settings.turn_off_distribution_strategy else settings.distribution_strategy
    if placement.kind == "TPU":
        fitting, algorithms, found = ["tpu"], [], "a TPU"
    elif placement.resolver:
        fitting, found = ["multi_worker_mirrored"], "several workers"
        algorithms = ["ring", "nccl"] if placement.kind == "GPU" else ["ring"]
    elif placement.count > 1:
        fitting, found = ["mirrored"], f"{placement.count} {placement.kind} replicas"
        algorithms = ["nccl" if placement.kind == "GPU" else "ring", "hierarchical_copy"]
    else:
        fitting, algorithms, found = ["off", "one_device", "mirrored"], [], "one device"
    if name not in ("default", *fitting):
        raise InputError(f"distribution_strategy {name} does not fit this run, which has {found}")
    if settings.all_reduce_alg not in (None, *algorithms):
        raise InputError(f"all_reduce_alg {settings.all_reduce_alg} does not apply to {found}")
    if settings.all_reduce_alg == "hierarchical_copy":
        require_two_equal_groups(placement.count)


def _cluster_resolver(settings: RunSettings) -> Resolver | None:
    """The workers that TF_CONFIG or Slurm names, if there is more than one."""
    resolvers = tf.distribute.cluster_resolver
    source = "TF_CONFIG" if os.environ.get("TF_CONFIG") else "Slurm's environment"
    try:
        if source == "TF_CONFIG":
            resolver = resolvers.TFConfigClusterResolver()
        elif (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
            # srun binds the GPUs. Claiming one for each task only stops the resolver from looking.
            resolver = resolvers.SlurmClusterResolver(
                port_base=settings.slurm_port,
                gpus_per_node=tasks,
                gpus_per_task=1,
                auto_set_gpu=False,
            )
        else:
            return None
        jobs = resolver.cluster_spec().as_dict()
        if unsupported := sorted(set(jobs) - {"chief", "worker"}):
            raise ValueError(f"job {unsupported[0]!r} is not supported, only chief and worker")
        if sum(map(len, jobs.values())) <= 1:
            return None
        if resolver.task_id not in range(len(jobs.get(resolver.task_type, ()))):
            raise ValueError(f"task {resolver.task_type} {resolver.task_id} is not in the cluster")
        for address in itertools.chain(*jobs.values()):
            if not re.fullmatch(r".+:\d+", address) or int(address.rpartition(":")[2]) >= 2**16:
                raise ValueError(f"{address!r} is not HOST:PORT")
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"{source} does not describe a cluster: {first_line(error)}") from None
    return resolver


def _multi_worker_strategy(settings: RunSettings, where: Placement) -> tf.distribute.Strategy:
    assert where.resolver
    gpus = tf.config.get_visible_devices("GPU")[: where.count if where.kind == "GPU" else 0]
    tf.config.set_visible_devices(gpus, "GPU")
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        where.resolver.cluster_spec(),
        task_type=where.resolver.task_type,
        task_id=where.resolver.task_id,
        num_accelerators={"GPU": len(gpus)},
        rpc_layer=where.resolver.rpc_layer or "grpc",
    )
    algorithm = settings.all_reduce_alg or ("nccl" if gpus else "ring")
    implementations = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=implementations[algorithm.upper()]
    )
    return forming.join(resolver, options, settings)


def _tpu_strategy(settings: RunSettings) -> tf.distribute.Strategy:
    """Never run on a TPU. Only built on request, since the resolver may call Google Cloud."""
    if settings.tpu == "local" and not importlib.util.find_spec("libtpu"):
        raise InputError(
            "--tpu local needs TensorFlow's TPU build, whose last release is 2.20. To install it, "
            "run: pip uninstall -y tensorflow && pip install tensorflow-tpu==2.20.0"
        )
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(
            tpu=settings.tpu, zone=settings.tpu_zone, project=settings.gcp_project
        )
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except (ValueError, RuntimeError, ImportError, tf.errors.OpError) as error:
        raise InputError(f"tpu {settings.tpu} cannot be used: {first_line(error)}") from None
    return tf.distribute.TPUStrategy(resolver)
