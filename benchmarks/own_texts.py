"""Scores the default settings on long texts, on words with punctuation, and on large labels.

    python -m benchmarks.own_texts --data_dir GLUE [long words prices]

`long` puts SST-2's sentences behind a neutral opening. `words` takes the tags that evaluation gives
MRPC's sentences as the truth, and counts the sentences on which `predict` finds those entities.
`prices` trains BERT-Tiny on made-up descriptions of houses.
"""

import argparse
import csv
import json
import random
import re
import statistics
import tempfile
from pathlib import Path
from typing import Any

from official.bert import run_classifier
from official.bert.classifier import tagging, tasks, words
from official.utils import predict
from official.utils.data import tables

OPENING = (
    "The film was shown on Tuesday at the cinema on the corner of the main street . It has a "
    "running time of two hours , and the cast list is printed in the programme . The story is set "
    "in a town in the north , where a family runs a shop . The director was born in that town and "
    "moved to the capital as a student . Filming took place between March and June of last year . "
    "Tickets are sold at the door and on the web site , and the doors open at seven . There is a "
    "car park behind the building , and the bus stops across the road . I sat in the tenth row , "
    "and here is my opinion . "
)


def apply(model: str, folder: Path, **more: Any) -> dict[str, Any]:
    given = {"task_name": "custom", "data_dir": folder, "init_checkpoint": model}
    return dict(run_classifier.recipe.run(given | {"output_dir": folder / "run"} | more))


def long(data_dir: Path, scratch: Path) -> None:
    examples = tasks.Sst2Processor().read(data_dir / "SST-2", "dev")[:32]
    labels = [("NEGATIVE", "POSITIVE")[each.label == "1"] for each in examples]
    rows = [(OPENING + each.text_a, label) for each, label in zip(examples, labels, strict=True)]
    with (scratch / "dev.csv").open("w") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    result = apply("distilbert-base-uncased-finetuned-sst-2-english", scratch, do_eval=True)
    print(f"Evaluation behind one opening: {result['metrics']['accuracy']:.1%}")
    for count in (0, 1, 4):
        answers = predict(scratch / "run", [OPENING * count + each.text_a for each in examples])
        right = sum(row["label"] == label for row, label in zip(answers, labels, strict=True))
        print(f"predict behind {count} openings: {right / len(labels):.1%}")
    verdicts = (
        "It is a wonderful film , and I loved it . ",
        "It is a dull film , and I hated it . ",
    )
    for size in (490, 770):
        texts = [" ".join((OPENING * 9 + each * 3).split()[-size:]) for each in verdicts]
        answers = predict(scratch / "run", texts)
        print(f"{size} words, praise and blame:", [(a["label"], a["probability"]) for a in answers])


def raw_words(data_dir: Path, scratch: Path) -> None:
    examples = tasks.MrpcProcessor().read(data_dir / "MRPC", "dev")[:150]
    sentences = [each.text_a.split() for each in examples]
    (scratch / "test.conll").write_text("\n\n".join(map("\n".join, sentences)))
    apply("dslim/bert-base-NER", scratch, do_predict=True)
    tags = [json.loads(row.cells[1]) for row in tables.read(f"{scratch}/run/predictions.tsv")[1:]]
    expected = [
        [(each.kind, "".join(own[each.start : each.end])) for each in tagging.entities(own_tags)]
        for own, own_tags in zip(sentences, tags, strict=True)
    ]

    def report(title: str, texts: list[str]) -> None:
        same = 0
        for row, entities in zip(predict(scratch / "run", texts), expected, strict=True):
            spans = [span["text"].replace(" ", "") for span in row["spans"]]
            same += list(zip(row["label"], spans, strict=True)) == entities
        print(f"{title}: {same} of {len(texts)} sentences agree")

    spaced = [" ".join(each) for each in sentences]
    prose = [re.sub(r" (?=[.,;:?!)]|'s )|(?<=\() ", "", each) for each in spaced]
    report("Words joined by spaces", spaced)
    report("With punctuation attached", prose)
    (scratch / "run" / words.RECORD).unlink()
    report("Split at every mark", spaced)


def prices(data_dir: Path, scratch: Path) -> None:
    kinds, draw = {"flat": 1e5, "cottage": 2e5, "house": 3e5, "villa": 5e5}, random.Random(0)
    places = {"village": 0.7, "suburb": 1.0, "capital": 2.0}
    for name, size in (("train", 1000), ("dev", 200)):
        houses = [(draw.choice([*kinds]), draw.choice([*places])) for _ in range(size)]
        labels = [kinds[kind] * places[place] * draw.gauss(1, 0.1) for kind, place in houses]
        texts = [f"A {kind} in the {place}" for kind, place in houses]
        with (scratch / f"{name}.csv").open("w") as file:
            csv.writer(file).writerows([("text", "label"), *zip(texts, labels, strict=True)])
    print(f"RMSE of the mean: {statistics.pstdev(labels):,.0f}")
    for seed in range(3):
        given = {"do_train": True, "do_eval": True, "seed": seed, "clean": True}
        result = apply("google/bert_uncased_L-2_H-128_A-2", scratch, **given)
        print(f"RMSE with seed {seed}: {result['metrics']['rmse']:,.0f}")


if __name__ == "__main__":
    parts = {"long": long, "words": raw_words, "prices": prices}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--data_dir", type=Path, required=True)
    arguments = parser.parse_args()
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](arguments.data_dir, Path(folder))
