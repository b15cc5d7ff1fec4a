"""Builds the CreateTrainingJob requests for the jobs that a user asks for."""

import json
import logging
import os
import posixpath
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from official.utils.errors import InputError
from official.utils.flags.run_settings import RunSettings
from official.utils.sagemaker import bundle

_log = logging.getLogger(__name__)

Request = dict[str, Any]

RUN_FOLDER = "/opt/ml/checkpoints"
"""A job's model_dir. SageMaker copies it to S3 as it changes, and back when a spot job restarts."""
DEFAULT_HYPERPARAMETERS = {"save_checkpoints_secs": 300, "keep_checkpoint_max": 2}
_OUTPUTS = ("export_dir", "debug_dir", "benchmark_log_dir", "mlperf_log", "predict_path")
_MODEL_FOLDER = "/opt/ml/model"
_KEPT_FOLDERS = (RUN_FOLDER, _MODEL_FOLDER, "/opt/ml/output/data")
_MAX_NAME = 63
_ROLE = re.compile(r"arn:(aws[a-z-]*):iam::(\d{12}):role/.+")


def _stamp() -> str:
    return f"{time.strftime('%y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(2)}"


@dataclass(frozen=True, kw_only=True)
class Launch:
    """Describes the jobs to start: one for each instance type and Python version."""

    module: str
    settings: Mapping[str, Any]
    """The settings that were given as flags of the main."""
    instance_types: Sequence[str]
    py_versions: Sequence[str]
    role: str
    region: str
    checkpoint_path: str
    channels: Mapping[str, str]
    image: str
    instance_count: int
    volume_size: int
    max_run: int
    spot: bool
    max_wait: int | None
    stamp: str = field(default_factory=_stamp)
    resume_uri: str | None = None
    """The run folder of an earlier job, which the single job of this launch resumes."""
    is_folder: Mapping[str, bool] = field(default_factory=dict)
    """Whether S3 lists each input as a folder. For an input that is missing, its name decides."""

    def __post_init__(self) -> None:
        if not _ROLE.fullmatch(self.role):
            raise InputError(f"{self.role} is not an ARN like arn:aws:iam::ACCOUNT:role/NAME")
        for path in (self.checkpoint_path, *self.channels.values()):
            if not re.fullmatch(r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/.*)?", path):
                raise InputError(f"{path!r} must have the form s3://BUCKET/PREFIX")
        for version in self.py_versions:
            if not re.fullmatch(r"py3(1[1-9]|[2-9]\d)?", version):
                raise InputError(f"--py-versions takes py3, or py311 and later; got {version}")
        if self.max_wait is not None and not (self.spot and self.max_wait >= self.max_run):
            raise InputError("--max-wait needs --spot, and must be --max-run or more")
        if "model_dir" in self.settings:
            raise InputError(
                "each job has a model_dir of its own, under --checkpoint-path. To resume an "
                "earlier job, give --resume JOB"
            )
        for name, uri in self._settings_in_s3().items():
            if re.search(r"[*?,]", uri):
                raise InputError(f"{name} must be one S3 prefix, with no pattern; got {uri}")
        if self.spot and self.settings.get("clean") is True:
            raise InputError("with --clean, a spot job would lose its work at each interruption")
        if self.resume_uri and self.settings.get("clean") is True:
            raise InputError("--clean would remove the checkpoints that --resume needs")
        if self.resume_uri and len({*self.instance_types}) * len({*self.py_versions}) > 1:
            raise InputError("--resume starts one job: give one instance type and Python version")

    @property
    def inputs(self) -> dict[str, str]:
        """Maps each channel's name to its S3 URI, as that was given."""
        return {**self._settings_in_s3(), **self.channels}

    @property
    def bundle_uri(self) -> str:
        return self.uri(f"source/{self.stamp}/sourcedir.tar.gz")

    def uri(self, name: str) -> str:
        return f"{self.checkpoint_path.rstrip('/')}/{name}"

    def requests(self) -> list[Request]:
        return [
            self._request(instance_type, version)
            for instance_type in dict.fromkeys(self.instance_types)
            for version in dict.fromkeys(self.py_versions)
        ]

    def _request(self, instance_type: str, version: str) -> Request:
        name = self._job_name(instance_type, version)
        stopping = {"MaxRuntimeInSeconds": self.max_run}
        stopping |= {"MaxWaitTimeInSeconds": self.max_wait or 2 * self.max_run} if self.spot else {}
        inputs = [_channel(key, self._prefix(key, uri)) for key, uri in self.inputs.items()]
        return {
            "TrainingJobName": name,
            "RoleArn": self.role,
            "AlgorithmSpecification": {
                "TrainingImage": self._image(instance_type, version),
                "TrainingInputMode": "File",
                "MetricDefinitions": [
                    {"Name": "train:loss", "Regex": "step [0-9/]+: loss (-?[0-9.]+)"},
                    {"Name": "validation:accuracy", "Regex": "Evaluation .* accuracy ([0-9.]+)"},
                ],
            },
            "HyperParameters": self._hyperparameters(name),
            **({"InputDataConfig": inputs} if inputs else {}),
            "OutputDataConfig": {"S3OutputPath": self.uri("output")},
            "CheckpointConfig": {
                "S3Uri": self.resume_uri or self.uri(name),
                "LocalPath": RUN_FOLDER,
            },
            "ResourceConfig": {
                "InstanceType": instance_type,
                "InstanceCount": self.instance_count,
                "VolumeSizeInGB": self.volume_size,
            },
            "StoppingCondition": stopping,
            "EnableManagedSpotTraining": self.spot,
        }

    def _prefix(self, channel: str, uri: str) -> str:
        """Ends a folder with a slash. Otherwise the prefix cifar would also fetch cifar100."""
        looks_like_file = channel.endswith("_file") or re.search(r"//.*/.*\.[a-zA-Z][^/]*$", uri)
        return f"{uri.rstrip('/')}/" if self.is_folder.get(uri, not looks_like_file) else uri

    def _job_name(self, instance_type: str, version: str) -> str:
        """Returns a unique job name. If it is too long, only the main's name is shortened."""
        main = os.path.basename(self.module).removesuffix(".py").rpartition(".")[2]
        tail = f"{instance_type.removeprefix('ml.')}-{version}-{self.stamp}"
        name = f"{main[: max(0, _MAX_NAME - len(tail) - 1)]}-{tail}"
        return re.sub(r"[^a-zA-Z0-9]+", "-", name).strip("-")

    def _image(self, instance_type: str, version: str) -> str:
        _, partition, _, _, account, _ = self.role.split(":", 5)
        parts = {
            "account": account,
            "region": self.region,
            "domain": "amazonaws.com.cn" if partition == "aws-cn" else "amazonaws.com",
            "device": "gpu" if re.match(r"ml\.[gp]\d", instance_type) else "cpu",
            "py_version": version,
        }
        if unknown := set(re.findall(r"\{(.*?)\}", self.image)) - parts.keys():
            raise InputError(f"--image has {{{unknown.pop()}}}; it may have {', '.join(parts)}")
        return re.sub(r"\{(.*?)\}", lambda match: parts[match[1]], self.image)

    def _settings_in_s3(self) -> dict[str, str]:
        """Returns the settings that are S3 paths. Each reaches the job as a channel of its name."""
        return {k: v for k, v in self.settings.items() if isinstance(v, str) and v[:5] == "s3://"}

    def _hyperparameters(self, name: str) -> dict[str, str]:
        """Returns the settings as JSON, which the container decodes and passes as flags."""
        values = {**DEFAULT_HYPERPARAMETERS, **self.settings, "model_dir": RUN_FOLDER}
        if self.settings.get("save_checkpoints_steps"):  # which rules out the default in seconds
            values["save_checkpoints_secs"] = self.settings.get("save_checkpoints_secs")
        flags = {
            k: _as_flag_value(k, v) for k, v in values.items() if k not in self._settings_in_s3()
        }
        flags |= {
            "sagemaker_program": bundle.ENTRY,
            "sagemaker_submit_directory": self.bundle_uri,
            "sagemaker_job_name": name,
            "sagemaker_region": self.region,
        }
        return {key: json.dumps(value) for key, value in flags.items()}


def with_outputs_kept(cls: type[RunSettings], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `settings`, with each output path moved into a folder that SageMaker uploads.

    A settings class names any output paths of its own in `output_paths`.
    """
    values, moved = {**cls.recipes.get(settings.get("recipe") or "", {}), **settings}, {}
    for name in dict.fromkeys((*_OUTPUTS, *cls.output_paths)):
        path = str(values.get(name, getattr(cls, name, None)) or "")
        if path.startswith("s3://"):
            raise InputError(f"{name} cannot be in S3; give a relative path, which the job uploads")
        if not path or "://" in path:
            continue
        if not any(_is_in(folder, path) for folder in _KEPT_FOLDERS):
            # The run folder has the SavedModel anyway, and model.tar.gz only gets it this way.
            folder = _MODEL_FOLDER if name == "export_dir" else RUN_FOLDER
            inner = posixpath.normpath(f"/{path.lstrip('~/')}")
            moved[name] = (folder + inner).rstrip("/")
            _log.info("%s is %s in the job, so that SageMaker keeps it", name, moved[name])
        elif name == "export_dir" and not _is_in(_MODEL_FOLDER, path):
            _log.warning("model.tar.gz will be empty, since export_dir is not in %s", _MODEL_FOLDER)
    return {**settings, **moved}


def _is_in(folder: str, path: str) -> bool:
    return f"{posixpath.normpath(path)}/".startswith(f"{folder}/")


def warn_of_local_data(cls: type[RunSettings], settings: Mapping[str, Any]) -> None:
    for name in cls.data_paths:
        if (path := settings.get(name)) and not str(path).startswith(("s3://", "/opt/ml/")):
            _log.warning("%s is not uploaded, and must be in the image; or give s3://...", path)


def _as_flag_value(name: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        raise InputError(f"{name} holds several values, and cannot be a hyperparameter")
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return value if isinstance(value, int | float) else str(value)


def _channel(name: str, uri: str) -> dict[str, Any]:
    source = {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}
    return {"ChannelName": name, "DataSource": {"S3DataSource": source}}
