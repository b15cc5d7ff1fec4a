"""Measures how start-up grows with the data, at a usual size and at ten times it.

    python -m benchmarks.growth --scale 0.1

Start-up is a main's `plan` and its first training batch, with an empty cache. `predict` is the
whole command, and `scores` what one evaluation computes. Each figure comes from a process of its
own, and is counted from where that stood after the same job on a few rows.

SQuAD needs the most memory: its token ids are as large as its file, and TensorFlow copies them
twice.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import resource
import shutil
import string
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import tensorflow as tf
from PIL import Image

from official.bert import run_classifier, run_squad
from official.bert.classifier import heads
from official.models.bert import BertConfig
from official.qanet import qanet_main
from official.resnet import imagenet_main
from official.utils import ModeKeys, Recipe
from official.utils.commands import predict
from official.utils.data.datasets.record_index import RecordIndex
from official.utils.data.input_fn import without_autotuner
from official.utils.logs import per_class
from official.utils.training.devices import runtime

_WORDS, _KNOWN_WORDS = 100_000, 30_000
_QUESTIONS_ON_A_PASSAGE, _RECORDS_IN_A_SHARD = 5, 1251
_FEW = 40


def _lexicon() -> list[str]:
    """The commonest words are the shortest."""
    random, letters = np.random.default_rng(0), np.array(list(string.ascii_lowercase))
    lengths = (2 + int(np.log10(rank) * 1.1) for rank in range(1, _WORDS + 1))
    return ["".join(letters[random.integers(26, size=length)]) for length in lengths]


def _texts(length: int) -> Iterator[str]:
    """Endless texts of `length` words, whose frequencies follow Zipf's law."""
    random, words = np.random.default_rng(length), _lexicon()
    while True:
        ranks = (_WORDS ** random.random((1000, length))).astype(int) - 1
        yield from (" ".join(words[rank] for rank in row) for row in ranks.tolist())


def write_vocabulary(path: Path) -> None:
    letters = string.ascii_lowercase
    pieces = [f"##{first}{second}" for first in letters for second in ("", *letters)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *pieces, *_lexicon()[:_KNOWN_WORDS]]
    path.write_text("".join(f"{token}\n" for token in dict.fromkeys(tokens)))


def write_rows(folder: Path, count: int) -> None:
    """Rows as long as SST-2's."""
    with open(folder / "train.csv", "w") as file:
        file.write("text,label\n")
        rows = zip(range(count), _texts(10), strict=False)
        file.writelines(f"{text},{number % 2}\n" for number, text in rows)


def write_questions(folder: Path, count: int) -> None:
    """Passages and questions as long as SQuAD's."""
    passages, questions = _texts(135), _texts(11)
    with open(folder / "train-v1.1.json", "w") as file:
        file.write('{"data": [{"paragraphs": [')
        for first in range(0, count, _QUESTIONS_ON_A_PASSAGE):
            passage = next(passages)
            answer = {"text": passage[passage.index(" ", 100) + 1 :][:20], "answer_start": 0}
            answer["answer_start"] = passage.index(str(answer["text"]))
            own = [
                {"id": f"{number:024x}", "question": next(questions), "answers": [answer]}
                for number in range(first, min(first + _QUESTIONS_ON_A_PASSAGE, count))
            ]
            file.write("," * bool(first) + json.dumps({"context": passage, "qas": own}))
        file.write("]}]}")


def write_shards(folder: Path, count: int) -> None:
    """As many records in each as in ImageNet's, but of 100 bytes."""
    paths = [folder / f"train-{number:05d}-of-{count:05d}" for number in range(count)]
    with tf.io.TFRecordWriter(str(paths[0])) as writer:
        for number in range(_RECORDS_IN_A_SHARD):
            writer.write(b"%0100d" % number)
    for path in paths[1:]:
        shutil.copy(paths[0], path)


def write_images(folder: Path, count: int) -> None:
    """Small images, each with 3 of 1,000 labels."""
    random = np.random.default_rng(0)
    with open(folder / "train.csv", "w") as file:
        file.write("path,labels\n")
        for number in range(count):
            Image.fromarray(random.integers(256, size=(8, 8), dtype=np.uint8)).save(
                folder / f"{number}.jpg"
            )
            labels = random.choice(min(1000, count // 10), 3, replace=False)
            file.write(f"{number}.jpg,{'|'.join(f'tag{each}' for each in labels)}\n")


def _first_batch(recipe: Recipe[Any], folder: Path, **given: Any) -> None:
    given |= {"data_dir": str(folder), "model_dir": str(folder / "run")}
    experiment = recipe.plan(recipe.resolve(given))
    if not folder.name.startswith(f"{_FEW}-"):  # A main does so, and it cannot be undone.
        runtime.keep_freed_memory()
    assert experiment.train_input_fn
    next(iter(without_autotuner(experiment.train_input_fn())))  # as the driver reads it


def _bert(folder: Path) -> dict[str, Any]:
    vocabulary = str(folder.parent / "vocab.txt")
    return {"vocab_file": vocabulary, "bert_config": BertConfig(2**15), "do_train": True}


def start_classifier(folder: Path) -> None:
    _first_batch(run_classifier.recipe, folder, task_name="custom", **_bert(folder))


def start_squad(folder: Path) -> None:
    _first_batch(run_squad.recipe, folder, **_bert(folder))


def start_qanet(folder: Path) -> None:
    _first_batch(qanet_main.recipe, folder)


def start_images(folder: Path) -> None:
    _first_batch(imagenet_main.recipe, folder, multi_label=True, image_size=32)


def start_index(folder: Path) -> None:
    RecordIndex(sorted(map(str, folder.iterdir()))).read(0)


def write_texts_to_predict(folder: Path, count: int) -> None:
    """Rows of 650 bytes, and beside their folder a run with the smallest of BERTs."""
    with open(folder / "new.csv", "w") as file:
        file.write("text\n")
        file.writelines(f"{text}\n" for text in itertools.islice(_texts(140), count))
    if not (run := folder.parent / "trained").exists():
        write_rows(folder.parent, _FEW)
        config = BertConfig(2**15, 8, 1, 1, 8)
        given = _bert(folder) | {"bert_config": config, "max_seq_length": 256}
        given |= {"data_dir": str(folder.parent / "train.csv"), "model_dir": str(run)}
        run_classifier.recipe.run(given | {"task_name": "custom", "train_steps": 1})


def run_predict(folder: Path) -> None:
    paths = [folder.parent / "trained", folder / "new.csv", "--output", folder.parent / "out.csv"]
    with contextlib.redirect_stdout(None):
        predict.main(list(map(str, paths)))


def write_guesses(folder: Path, count: int) -> None:
    """The labels of five examples for each class, and guesses of which half are right."""
    random, labels = np.random.default_rng(0), np.arange(5 * count) % count
    guesses = np.where(random.random(len(labels)) < 0.5, labels, random.permutation(labels))
    np.save(folder / "guesses.npy", [labels, guesses])


def score_classes(folder: Path) -> None:
    """What an evaluation keeps of its batches, its scores, and the files about each class."""
    labels, guesses = np.load(folder / "guesses.npy")
    head, kept = heads.Head(tuple(map(str, range(labels.max() + 1))), 8), []
    for start in range(0, len(labels), 32):
        logits = tf.one_hot(guesses[start : start + 32], len(head.label_names))
        spec = head.spec(ModeKeys.EVAL, logits, labels[start : start + 32], {})
        kept.append(tf.nest.map_structure(np.array, [dict(spec.predictions), dict(spec.records)]))
    rows, records = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *kept)
    head.scores(rows)
    records["example"] = np.arange(len(labels))
    per_class.outputs(per_class.Classes(head.label_names), records, {})


class Job(NamedTuple):
    unit: str
    largest: int
    write: Callable[[Path, int], None]
    start: Callable[[Path], None]


JOBS = {
    "classifier": Job("rows", 3_600_000, write_rows, start_classifier),
    "squad": Job("questions", 900_000, write_questions, start_squad),
    "qanet": Job("questions", 900_000, write_questions, start_qanet),
    "labels": Job("images", 30_000, write_images, start_images),
    "shards": Job("shards", 1024, write_shards, start_index),
    "predict": Job("texts", 100_000, write_texts_to_predict, run_predict),
    "scores": Job("classes", 10_000, write_guesses, score_classes),
}


def measure(job: Job, few: Path, folder: Path) -> tuple[float, int]:
    """CPU seconds over all threads, and the peak resident bytes above the idle process."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        job.start(few)
        idle, began = psutil.Process().memory_info().rss, time.process_time()
        job.start(folder)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return time.process_time() - began, peak * (1 if sys.platform == "darwin" else 1024) - idle


def _in_a_child(function: Callable[..., Any], *arguments: Any) -> Any:
    """Forking spares the child TensorFlow's import, and is safe since this process runs no op."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def _written(root: Path, job: Job, count: int) -> Path:
    folder = root / f"{count}-{job.unit}"
    if not folder.exists():
        folder.mkdir()
        _in_a_child(job.write, folder, count)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="Multiply every size by this.")
    parser.add_argument(
        "--jobs", nargs="+", choices=JOBS, default=list(JOBS), help="Measure only these."
    )
    options = parser.parse_args()
    print("| Job | Size | Files | CPU seconds | Peak memory | Over the files |")
    print("|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        _in_a_child(write_vocabulary, root / "vocab.txt")
        for name in options.jobs:
            job = JOBS[name]
            few = _written(root, job, 1 if job.unit == "shards" else _FEW)
            for share in (0.1, 1):
                count = max(_FEW + 1, round(job.largest * options.scale * share))
                folder = _written(root, job, count)
                size = sum(path.stat().st_size for path in folder.iterdir() if path.is_file())
                seconds, peak = _in_a_child(measure, job, few, folder)
                print(
                    f"| {name} | {count:,} {job.unit} | {size / 1e6:.0f} MB | {seconds:.1f} | "
                    f"{peak / 1e6:.0f} MB | {peak / size:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
