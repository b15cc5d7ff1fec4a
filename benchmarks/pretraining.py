"""Pretrains BERT-Tiny's architecture from random weights, on SQuAD's passages.

    python -m benchmarks.pretraining --squad_dir SQUAD --output_dir runs/pretraining

The training articles are the text, and the dev articles, which are others, are held out. It prints
the accuracy beside those of two baselines, and then runs MLPerf's compliance checker on the log.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from official.bert import create_pretraining_data, run_pretraining, tokenization
from official.bert.pretrained import initial_model
from official.utils.logs import console

TINY = "google/bert_uncased_L-2_H-128_A-2"


def write_text(squad_file: Path, path: Path) -> None:
    """An article is a document."""
    articles = json.loads(squad_file.read_bytes())["data"]
    texts = (" ".join(each["context"] for each in article["paragraphs"]) for article in articles)
    path.write_text("\n\n".join(re.sub(r"(?<=[.?!]) ", "\n", " ".join(t.split())) for t in texts))


def hidden_and_shown(path: Path, params: run_pretraining.PretrainingSettings) -> np.ndarray:
    """For each masked place, the token that was there and the one that the model sees."""
    pairs = []
    batches = run_pretraining.input_fn(False, 1024, params=params.replace(eval_file=path))
    for batch in batches.as_numpy_iterator():
        shown = np.take_along_axis(batch["input_ids"], batch["masked_lm_positions"], 1)
        pairs.append(np.stack([batch["masked_lm_ids"], shown])[:, batch["masked_lm_weights"] > 0])
    return np.concatenate(pairs, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--squad_dir", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=600)
    options = parser.parse_args()
    folder: Path = options.output_dir
    folder.mkdir(parents=True, exist_ok=True)
    basis = initial_model.ConfigAndTokenizer.of(
        run_pretraining.PretrainingSettings.create({"init_checkpoint": TINY})
    )
    for name, text in basis.to_files().items():
        (folder / Path(name).name).write_text(text)
    vocabulary = {"vocab_file": folder / "vocab.txt"}
    for split in ("train", "dev"):
        write_text(options.squad_dir / f"{split}-v1.1.json", folder / f"{split}.txt")
        paths = {"input_file": folder / f"{split}.txt", "output_file": folder / f"{split}.tfrecord"}
        create_pretraining_data.create(paths | vocabulary | {"dupe_factor": 1})
    settings = vocabulary | {
        "recipe": "mlperf",
        "mlperf_division": "open",
        "mlperf_log": folder / "mlperf.txt",
        "bert_config_file": folder / "bert_config.json",
        "input_file": folder / "train.tfrecord",
        "eval_file": folder / "dev.tfrecord",
        "output_dir": folder / "run",
        "clean": True,
        "max_seq_length": 128,
        "max_predictions_per_seq": 20,
        "batch_size": 32,
        "eval_batch_size": 32,
        "learning_rate": 0.01,
        "num_train_steps": options.steps,
        "num_warmup_steps": options.steps // 10,
        "steps_per_eval": options.steps,
    }
    result = run_pretraining.recipe.run(settings)

    params = run_pretraining.recipe.resolve(settings)
    commonest = np.bincount(hidden_and_shown(folder / "train.tfrecord", params)[0]).argmax()
    hidden, shown = hidden_and_shown(folder / "dev.tfrecord", params)
    is_masked = shown == basis.require_tokenizer().token_to_id(tokenization.MASK)
    for title, accuracy in (
        ("the model", result["metrics"]["masked_lm_accuracy"]),
        ("always the most frequent token", np.mean(hidden == commonest)),
        (
            "that for [MASK], else the token shown",
            np.mean(hidden == np.where(is_masked, commonest, shown)),
        ),
    ):
        print(f"{title}: {accuracy:.2%} of {len(hidden):,} held-out tokens", flush=True)
    if result["metrics"]["masked_lm_accuracy"] <= np.mean(hidden == commonest):
        raise SystemExit("the model does not beat the most frequent token")
    checker = [sys.executable, "-m", "mlperf_logging.compliance_checker", "--usage=training"]
    subprocess.run([*checker, "--ruleset=5.0.0", "mlperf.txt"], cwd=folder, check=True)


if __name__ == "__main__":
    with console.program():
        main()
