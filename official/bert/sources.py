"""Where pretrained BERTs come from: the Hugging Face format, the original's, or a run of ours."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import tensorflow as tf

from official.bert import variants, weight_names
from official.bert.weight_names import Weights
from official.utils import InputError, files, hub_files, run_record
from official.utils.errors import first_line
from official.utils.training import checkpoints, trained_run
from official.utils.training.checkpoints import inference_weights

CONFIG_FILE = "bert_config.json"
RUN_ASSETS = "assets"
"""The folder in which a run keeps its config and vocabulary."""

_OPTIMIZER_STATE = r".*/(adam_[mv]|LAMB(_1)?)|global_step|beta[12]_power"


@dataclass(frozen=True)
class Source:
    folder: str
    """Where its config and vocabulary would be: a folder, or a name on the hub."""
    config_name: str
    weights: Callable[[], Weights]
    """Reads them, in our names."""
    label_names: tuple[str, ...] = ()
    """Its classifier's, if it says."""
    is_ours: bool = False
    problem_type: str = "classification"
    """What its classifier or tagger is for, if it has one."""

    def find(self, name: str) -> str | None:
        if self.is_ours and not files.is_dir(self.folder):  # the Estimator alone keeps no assets
            return None
        return hub_files.find(self.folder, name)


def locate(name: str) -> Source:
    """Only a name that is no local path is looked up on the hub."""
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


def _folder(folder: str) -> Source:
    """Of several checkpoints or numbered exports, the newest."""
    entries = files.list_dir(folder)
    if any(
        checkpoints.Checkpoints(each).steps()
        for each in (folder, files.join(folder, run_record.CHECKPOINTS))
    ):
        return _checkpoint(folder)
    if hub_files.WEIGHTS in entries or hub_files.SHARD_INDEX in entries:
        return _hugging_face(folder)
    if exports := [each for each in entries if each.isdecimal()]:
        return _folder(files.join(folder, max(exports, key=int)))
    prefixes = [each.removesuffix(".index") for each in entries if each.endswith(".index")]
    steps = [re.fullmatch(r"model\.ckpt-(\d+)", each) for each in prefixes]
    if prefixes and all(steps):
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
    return Source(name, "config.json", weights, named, problem_type=problem_type)


def _checkpoint(path: str) -> Source:
    """`path` is a checkpoint's prefix, or a folder of ours."""
    if not (files.is_dir(path) or re.fullmatch(r"ckpt-\d+", os.path.basename(path))):
        return Source(os.path.dirname(path) or ".", CONFIG_FILE, partial(_read_original, path))
    run = run_record.folder_of(path) or (path if files.is_dir(path) else os.path.dirname(path))
    settings = run_record.settings_of(path)
    return Source(
        files.join(run, RUN_ASSETS),
        CONFIG_FILE,
        lambda: inference_weights(checkpoints.load(trained_run.checkpoint_of(path))[1]),
        tuple(settings.get("label_names") or ()),
        is_ours=True,
        problem_type=settings.get("problem_type", "classification"),
    )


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
