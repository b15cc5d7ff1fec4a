"""Removes the channels with the smallest batch-norm scales from a trained ResNet.

    python -m official.resnet.prune RUN_DIR --slim_ratio 0.5 --output_dir OUT

Train RUN_DIR with --gap_train, and fine-tune the result with --gap_ft --pruned_dir OUT.

A layer that would be emptied keeps its best tenth. OUT/pruning.json records the trainable
parameters and the FLOPs, at two per multiply-add.
"""

import argparse
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from official import _arguments
from official.resnet.compression import pruning
from official.resnet.compression.trained import TrainedResNet
from official.resnet.networks import NETWORK
from official.utils import InputError, files, run_record, user_output
from official.utils.logs import console
from official.utils.run.records import run_folder

_log = logging.getLogger("official.resnet.prune")

REPORT = "pruning.json"


def prune(
    run_dir: str, slim_ratio: float, output_dir: str, overwrite: bool = False
) -> dict[str, Any]:
    """Writes a run folder whose one checkpoint has the smaller network, and returns its report."""
    if not 0 <= slim_ratio < 1:
        raise InputError(f"slim_ratio is a fraction under 1; got {slim_ratio}")
    trained = TrainedResNet(run_dir)
    record = trained.run.record
    is_pruned = user_output.holds(REPORT, r"checkpoints|(settings|result)\.json")
    output = user_output.Output(
        output_dir, is_pruned, overwrite, [trained.run.path], is_folder=True
    )
    if not record.settings.get("gap_train"):
        _log.warning(
            "%s was trained without --gap_train, so few of its scales will be small", run_dir
        )
    network = trained.network()
    smaller = pruning.pruned(network, slim_ratio)
    before, after = (
        pruning.cost(each, trained.classifier.input_size) for each in (network, smaller)
    )
    report = {"source": run_dir, "slim_ratio": slim_ratio, "before": before, "after": after}

    weights = {f"networks/{NETWORK}/{each.path}": each.numpy() for each in smaller.weights}
    # The new folder says nothing of how the run was compressed, or where its weights came from.
    cls = trained.recipe.settings
    dropped = {*cls.groups["compression"].types, *cls.source_paths}
    settings = {name: value for name, value in record.settings.items() if name not in dropped}
    settings |= {"model_dir": output_dir, "pruned_filters": smaller.architecture.filters}
    fresh: Any = {"given": [], "data": {}, "files": [], "outputs": []}
    with output.replacing() as draft:
        folder = run_folder.RunFolder(draft)
        folder.checkpoints.save(0, weights | {"global_step": np.array(0, np.int64)})
        folder.write(run_record.RESULT, {"stop_reason": "completed", "global_step": 0})
        dataclasses.replace(record, settings=settings, **fresh).write(draft)
        folder.write_files({REPORT: files.to_json(report, indent=2, is_record=True) + "\n"})
    for name, label in (("parameters", "Parameters"), ("flops", "FLOPs for an image")):
        old, new = before[name], after[name]
        _log.info("%s", f"{label}: {old:,} to {new:,}, {1 - new / old:.1%} fewer")
    _log.info("Fine-tune it with --gap_ft --pruned_dir %s", output_dir)
    return report


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m official.resnet.prune",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("run_dir")
    parser.add_argument(
        "--slim_ratio", type=float, default=0.5, help="the share of scales that count as small"
    )
    parser.add_argument("--output_dir", required=True, help="a folder for the pruned network alone")
    parser.add_argument("--overwrite", action="store_true", help=_arguments.OVERWRITE_HELP)
    with console.program():
        prune(**vars(parser.parse_args(arguments)))


if __name__ == "__main__":
    main()
