"""Reads a pretrained BERT: in the Hugging Face format, in the original's, or from a run of ours."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tensorflow as tf

from official.bert.pretrained import variants, weight_names
from official.bert.pretrained.weight_names import Weights
from official.models.bert import BertConfig
from official.utils import InputError, files, hub_files, run_record
from official.utils.errors import first_line
from official.utils.training.weights import checkpoints
from official.utils.training.weights.trained_run import TrainedRun

CONFIG_FILE = "bert_config.json"
RUN_ASSETS = "assets"
"""The folder in which a run keeps its config and vocabulary."""

_BERT_MAINS = [f"official.bert.run_{name}" for name in ("classifier", "squad", "pretraining")]
_OPTIMIZER_STATE = r".*/(adam_[mv]|LAMB(_1)?)|global_step|beta[12]_power"
_MAY_DIFFER = {
    *("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"),
    *("initializer_range", "approximate_gelu"),
}


@dataclass(frozen=True)
class Source:
    """A pretrained model, whose files are read only when they are asked for."""

    folder: str
    """The folder, or the name on the hub, that has its config and vocabulary."""
    weights: Callable[[], Weights]
    """Reads its weights, under our names. A regression's head gives the labels' own units."""
    config_name: str = CONFIG_FILE
    label_names: tuple[str, ...] = ()
    """The labels of its classifier, if it names them."""
    problem_type: str = "classification"
    """The kind of task that its classifier or tagger is for, if it has one."""
    is_on_hub: bool = False

    def find(self, name: str) -> str | None:
        has_files = self.is_on_hub or files.is_dir(self.folder)
        return hub_files.find(self.folder, name) if has_files else None

    def json(self, name: str) -> dict[str, Any]:
        """The content of one of its JSON files, which is empty if there is no such file."""
        return hub_files.read_json(self.folder, name) if self.find(name) else {}

    def config(self) -> BertConfig | None:
        return _read_config(path) if (path := self.find(self.config_name)) else None


def choose_config(source: Source | None, config_file: str | None) -> BertConfig | None:
    """A given file may change the source's dropout, but not its architecture."""
    own = source.config() if source else None
    given = _read_config(config_file) if config_file else None
    if not (source and own and given):
        return given or own
    for name, value in given.to_dict().items():
        if name not in _MAY_DIFFER and value != getattr(own, name):
            raise InputError(
                f"{config_file}: {name} is {value}, but {source.folder} has {getattr(own, name)}"
            )
    return replace(given, approximate_gelu=own.approximate_gelu)


def _read_config(path: str) -> BertConfig:
    values = files.read_json(path)
    try:
        return BertConfig.from_dict(values)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def locate(name: str) -> Source:
    """Opens what --init_checkpoint names. The hub is asked only if that is no local path."""
    stem = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", name)
    if os.path.basename(name) == hub_files.WEIGHTS and files.exists(name):
        return _hugging_face(os.path.dirname(name) or ".")
    if files.exists(f"{stem}.index"):
        return _checkpoint(stem)
    if files.is_dir(name):
        return _folder(name)
    if full_name := variants.with_owner(name):
        return _hugging_face(full_name)
    if hub_files.is_hub_model(name) and ".ckpt" not in name:
        return _hugging_face(name)
    raise InputError(f"init_checkpoint {name} is no checkpoint, folder or Hugging Face name")


def of_run(run: TrainedRun) -> Source:
    run.refuse_other_mains("the run", *_BERT_MAINS)
    scale = run.settings.get("label_scale", weight_names.UNSCALED)
    return Source(
        run.file(RUN_ASSETS),
        lambda: weight_names.in_label_units(run.weights(), *scale),
        label_names=tuple(run.settings.get("label_names") or ()),
        problem_type=run.settings.get("problem_type", Source.problem_type),
    )


def _folder(folder: str) -> Source:
    """Takes the newest, if the folder holds several checkpoints or numbered exports."""
    entries, stores = files.list_dir(folder), (folder, files.join(folder, run_record.CHECKPOINTS))
    if run_record.is_run_folder(folder) or any(checkpoints.Checkpoints(s).steps() for s in stores):
        return _checkpoint(folder)
    if hub_files.WEIGHTS in entries or hub_files.SHARD_INDEX in entries:
        return _hugging_face(folder)
    if exports := [each for each in entries if each.isdecimal()]:
        return _folder(files.join(folder, max(exports, key=int)))
    prefixes = [each.removesuffix(".index") for each in entries if each.endswith(".index")]
    if prefixes and all(re.fullmatch(r"model\.ckpt-\d+", each) for each in prefixes):
        prefixes = [max(prefixes, key=lambda each: int(each.rpartition("-")[2]))]
    if len(prefixes) != 1:
        raise InputError(
            f"{folder} must hold {hub_files.WEIGHTS}, a run, or one checkpoint; it has "
            f"{len(prefixes)} checkpoints. PyTorch's .bin files are not read"
        )
    return _checkpoint(files.join(folder, prefixes[0]))


def _hugging_face(name: str) -> Source:
    config = hub_files.read_json(name, "config.json")
    by_id, problem_type = config.get("id2label") or {}, variants.problem_of(config)
    labels = tuple(str(by_id.get(str(number))) for number in range(len(by_id)))

    def weights() -> Weights:
        tensors, variant = hub_files.read_tensors(name), config.get("model_type", "bert")
        return weight_names.from_transformers(tensors, variant, tags=problem_type == "tagging")

    named = () if "LABEL_0" in labels else labels
    return Source(name, weights, "config.json", named, problem_type, not files.is_dir(name))


def _checkpoint(path: str) -> Source:
    """`path` is the prefix of a checkpoint, or a folder that a main or an Estimator wrote."""
    folder = path if files.is_dir(path) else os.path.dirname(path) or "."
    if folder != path and not re.fullmatch(r"ckpt-\d+", os.path.basename(path)):
        return Source(folder, partial(_read_original, path))
    if run := TrainedRun.find(path):
        return of_run(run)
    assets = files.join(folder, RUN_ASSETS)
    return Source(assets, lambda: checkpoints.inference_weights(checkpoints.load(path)[1]))


def _read_original(prefix: str) -> Weights:
    try:
        reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        tensors = {
            name: reader.get_tensor(name)
            for name, dtype in reader.get_variable_to_dtype_map().items()
            if dtype.is_floating and not re.fullmatch(_OPTIMIZER_STATE, name)
        }
    except (tf.errors.OpError, IndexError, ValueError, RuntimeError) as error:
        raise InputError(f"checkpoint {prefix} cannot be read: {first_line(error)}") from None
    return weight_names.from_original(tensors)
