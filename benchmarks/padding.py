"""The share of BERT's training tokens that are padding, on which only attention computes.

python -m benchmarks.padding --data_dir GLUE
"""

import argparse
import os

from official.bert import run_classifier

TASKS = {"mrpc": "MRPC", "sst2": "SST-2"}
BATCHES = 100


def padding_share(task: str, data_dir: str, buckets: int) -> float:
    given = {"task_name": task, "data_dir": data_dir, "length_buckets": buckets, "do_train": True}
    given |= {"init_checkpoint": "google/bert_uncased_L-2_H-128_A-2", "max_seq_length": 128}
    experiment = run_classifier.plan(run_classifier.recipe.resolve(given))
    assert experiment.train_input_fn
    batches = experiment.train_input_fn().take(BATCHES)
    masks = [batch["input_mask"].numpy() for batch in batches]
    return float(1 - sum(each.sum() for each in masks) / sum(each.size for each in masks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True)
    root = parser.parse_args().data_dir
    for task, folder in TASKS.items():
        for buckets in (1, 8, 16):
            share = padding_share(task, os.path.join(root, folder), buckets)
            print(f"{task}, --length_buckets {buckets}: {share:.0%} padding")


if __name__ == "__main__":
    main()
