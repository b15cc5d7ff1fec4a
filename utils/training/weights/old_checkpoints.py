"""Reads the checkpoints that tf.estimator wrote, whose variables have other names than ours."""

import difflib
import re
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from official.utils import files, run_record
from official.utils.errors import InputError
from official.utils.training.contract import Networks
from official.utils.training.weights import checkpoints
from official.utils.training.weights.checkpoints import Values
from official.utils.training.weights.names import named_weights

_MANY_UPDATES = 1e6
"""The update count for imported batch norm, whose momentum then stays constant as in TF 1."""


def find(source: str) -> str | None:
    """Returns the prefix of the tf.estimator checkpoint at a folder, file or prefix, if any."""
    if files.is_dir(source):
        folders = (files.join(source, run_record.CHECKPOINTS), source)
        has_ours = any(checkpoints.Checkpoints(each).steps() for each in folders)
        return None if has_ours else checkpoints.of_tf_estimator(source)
    prefix = checkpoints.locate(source)
    is_old = files.exists(f"{prefix}.index") and not re.search(r"(^|/)ckpt-\d+$", prefix)
    return prefix if is_old and not any("networks/" in name for name in shapes(prefix)) else None


def shapes(prefix: str) -> dict[str, list[int]]:
    """Returns the shape of every variable in a checkpoint, by name."""
    with checkpoints.reading(prefix):
        return dict(tf.train.list_variables(prefix))


def weights(prefix: str, networks: Networks, names: Mapping[str, str] | None) -> Values:
    """Reads weights under our names. `names` maps old to new; the default is upstream's."""
    ours, stored = named_weights(networks), shapes(prefix)
    names = _upstream_names(prefix, networks, stored) if names is None else names
    for old, new in names.items():
        for name, known, place in ((old, stored, prefix), (new, ours, "the model")):
            if name not in known:
                alike = difflib.get_close_matches(name, list(known), 3, 0)
                raise InputError(f"{place} has no variable {name!r}; the closest names are {alike}")
    with checkpoints.reading(prefix):
        reader = tf.train.load_checkpoint(prefix)
        values = {new: np.asarray(reader.get_tensor(old)) for old, new in names.items()}
    counters = (n for n in ours if n.replace("/updates", "/moving_mean") in values.keys() - {n})
    return values | {name: np.array(_MANY_UPDATES, np.float32) for name in counters}


def _upstream_names(
    prefix: str, networks: Networks, stored: Mapping[str, list[int]]
) -> dict[str, str]:
    ours = {id(variable): name for name, variable in named_weights(networks).items()}
    names = {
        old: ours[id(variable)]
        for network in networks.values()
        for old, variable in getattr(network, "upstream_variables", dict)().items()
    }
    if not names:
        raise InputError(
            f"{prefix} was written by tf.estimator. To say which of its variables is which weight, "
            "give warm_start_from=WarmStart(source, names={OLD: 'network/layer/weight'})"
        )
    kinds = {name.rpartition("/")[2] for name in names}
    theirs = {name for name in stored if name.rpartition("/")[2] in kinds}
    if odd := sorted(theirs ^ names.keys()):
        side = "only there" if odd[0] in theirs else "not there"
        raise InputError(f"{prefix} is of another architecture than this model: {odd[0]} is {side}")
    return names
