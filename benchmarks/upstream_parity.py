"""Compares our BERT classifier with Google's own code, which runs through `legacy`.

    python -m benchmarks.upstream_parity --data_dir GLUE/MRPC

It installs `bert-tensorflow` from PyPI in an environment of its own, under runs/. Both sides take
ten steps from the same weights and batches, with dropout off. Then Google's run_classifier trains
and evaluates unchanged, and ours predicts from its checkpoint. It exits with 1 if a loss or a
probability differs by 1e-4.

Google's graph is fed its global step, because it otherwise sometimes uses the next step's learning
rate.
"""

import argparse
import dataclasses
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from official.bert import load_pretrained, run_classifier, tokenization
from official.bert.pretrained import sources, weight_names
from official.models.bert import BertConfig
from official.utils import Estimator, Hook, StepReport

# isort: split
import tensorflow as tf  # after `official`

ROOT = Path(__file__).parent.parent
WORK = Path("runs/upstream_parity")
STEPS, WARMUP_STEPS, BATCH_SIZE, LENGTH, RATE, TOLERANCE = 10, 2, 32, 128, 1e-4, 1e-4
_TRANSFORMERS_TO_ORIGINAL = (
    (r"_embeddings\.weight$", "_embeddings"),
    (r"LayerNorm\.weight$", "LayerNorm.gamma"),
    (r"LayerNorm\.bias$", "LayerNorm.beta"),
    (r"weight$", "kernel"),
    (r"layer\.(\d+)", r"layer_\1"),
    (r"\.", "/"),
)


def install() -> list[str]:
    """Makes Google's environment, and returns the command that runs an old program in it."""
    python, uv = WORK / "environment/bin/python", [sys.executable, "-m", "uv", "--quiet"]
    if not python.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, WORK / "environment"], check=True)
    packages = ["--editable", f"{ROOT}[legacy]", "bert-tensorflow==1.0.4"]
    pinned = ["--constraint", str(ROOT / "constraints.txt")]
    subprocess.run([*uv, "pip", "install", "--python", python, *pinned, *packages], check=True)
    return [str(python), "-m", "official", "legacy", "--v1"]


def write_model(name: str, folder: Path) -> BertConfig:
    """Writes a pretrained encoder and a random classifier in Google's format."""
    encoder, tokenizer = load_pretrained(name)
    config = dataclasses.replace(encoder.config, approximate_gelu=True)
    (folder / "bert_config.json").write_text(config.to_json_string())
    (folder / "vocab.txt").write_text(tokenization.to_files(tokenizer)["vocab.txt"])
    head = np.random.default_rng(0).normal(0, 0.02, (2, config.hidden_size)).astype(np.float32)
    tensors = {"output_weights": head, "output_bias": np.zeros(2, np.float32)}
    for key, tensor in weight_names.to_transformers(sources.locate(name).weights()).items():
        for pattern, replacement in _TRANSFORMERS_TO_ORIGINAL:
            key = re.sub(pattern, replacement, key)
        if key.startswith("bert/"):
            tensors[key] = tensor.T if key.endswith("kernel") else tensor
    tf.raw_ops.SaveV2(
        prefix=f"{folder}/bert_model.ckpt",
        tensor_names=list(tensors),
        shape_and_slices=[""] * len(tensors),
        tensors=list(tensors.values()),
    )
    return config


class _Losses(Hook):
    def __init__(self) -> None:
        self.values: list[float] = []

    def after_step(self, report: StepReport) -> None:
        self.values.append(report.values["loss"])


def compare_steps(legacy: list[str], config: BertConfig, folder: Path, data_dir: str) -> float:
    """The largest difference between the two sides' losses."""
    examples = run_classifier.MrpcProcessor().read(data_dir, "train")[: STEPS * BATCH_SIZE]
    tokenizer = tokenization.FullTokenizer(folder / "vocab.txt")
    rows = run_classifier.convert_examples_to_features(examples, ["0", "1"], LENGTH, tokenizer)
    names = ("input_ids", "input_mask", "segment_ids", "label_ids")
    columns = (np.array(each, np.int32) for each in zip(*rows, strict=True))
    batches = {n: np.stack(np.split(each, STEPS)) for n, each in zip(names, columns, strict=False)}
    np.savez(folder / "batches.npz", allow_pickle=False, **batches)
    peer = [ROOT / "benchmarks/peers/google_bert.py", folder, RATE, WARMUP_STEPS]
    _run([*legacy, *map(str, peer)])

    config = dataclasses.replace(config, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model_fn = run_classifier.model_fn_builder(
        config, 2, folder / "bert_model.ckpt", RATE, STEPS, WARMUP_STEPS
    )
    Estimator(model_fn).train(
        lambda: tf.data.Dataset.from_tensor_slices(batches), [ours := _Losses()], STEPS
    )
    theirs = np.load(folder / "losses.npy")
    for step, pair in enumerate(zip(theirs, ours.values, strict=True), 1):
        print("step {}: Google's loss {:.7f}, ours {:.7f}".format(step, *pair))
    return float(np.abs(theirs - ours.values).max())


def compare_predictions(legacy: list[str], folder: Path, data_dir: str) -> float:
    """The largest difference between the probabilities for the test set."""
    flags = [
        *(f"--data_dir={data_dir}", "--task_name=mrpc", "--do_eval", "--do_predict"),
        *(f"--vocab_file={folder}/vocab.txt", f"--bert_config_file={folder}/bert_config.json"),
    ]
    theirs = [f"--init_checkpoint={folder}/bert_model.ckpt", f"--output_dir={folder}/google"]
    training = ["--do_train", f"--learning_rate={RATE}"]
    _run([*legacy, "-m", "bert.run_classifier", *flags, *theirs, *training])
    ours = [f"--init_checkpoint={folder}/google", f"--output_dir={folder}/ours"]
    _run([sys.executable, "-m", "official.bert.run_classifier", *flags, *ours])
    for side in ("google", "ours"):
        print(f"{side}:", "; ".join((folder / side / "eval_results.txt").read_text().splitlines()))
    first, second = (np.loadtxt(folder / side / "test_results.tsv") for side in ("google", "ours"))
    print(f"{np.sum(first.argmax(1) == second.argmax(1))} of {len(first)} test rows have one class")
    return float(np.abs(first - second).max())


def _run(command: list[str]) -> None:
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr[-4000:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", required=True, help="The folder of MRPC.")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2")
    options = parser.parse_args()
    shutil.rmtree(folder := WORK / "model", ignore_errors=True)
    folder.mkdir(parents=True)
    legacy, config = install(), write_model(options.model, folder)
    differences = {
        "losses": compare_steps(legacy, config, folder, options.data_dir),
        "probabilities": compare_predictions(legacy, folder, options.data_dir),
    }
    for name, difference in differences.items():
        print(f"The {name} differ by at most {difference:.1e}")
    raise SystemExit(not all(each < TOLERANCE for each in differences.values()))


if __name__ == "__main__":
    main()
