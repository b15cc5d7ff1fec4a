"""Texts that the model reads alike: one side of a hold-out has all, and a dev file is told."""

import pytest

from official.bert import run_classifier as main
from official.bert.classifier import task_data
from tests.official.bert.test_own_tasks import SENTENCE, TEXTS


def rows_of(texts):
    return "text,label\n" + "".join(f"{text},{'good' in text.lower():d}\n" for text in texts)


def given_for(data_dir, pretrained):
    given = {"task_name": "custom", "data_dir": data_dir, "init_checkpoint": pretrained}
    given |= {"output_dir": data_dir / "run", "max_seq_length": 16, "length_buckets": 1}
    return given | {"do_train": True, "do_eval": True, "batch_size": 8, "train_steps": 1}


def test_a_text_stays_on_one_side_whatever_its_case_and_spaces(tmp_path, pretrained):
    copies = [text.upper().replace(" ", "  ") for text in TEXTS]
    (tmp_path / "train.csv").write_text(rows_of(TEXTS + copies))
    data = task_data.load(main.recipe.resolve(given_for(tmp_path, pretrained)))
    train, dev = (
        {str(e.text_a.lower().split()) for e in s.examples} for s in (data.train, data.dev)
    )
    assert len(data.dev.examples) == 8 and not train & dev and not data.overlap.count


@pytest.mark.slow
@pytest.mark.parametrize(
    ("end", "metric", "write", "train", "repeats", "new"),
    [
        ("csv", "accuracy", rows_of, TEXTS, [TEXTS[0].upper(), TEXTS[1]], ["good", "bad", "bad a"]),
        (
            "conll",
            "f1",
            lambda own: "".join(map(SENTENCE.format, own)),
            "abcdefgh",
            ["A", "b"],
            ["x"],
        ),
    ],
    ids=["classes", "tags"],
)
def test_repeats_in_dev_are_counted_and_the_score_is_given_without_them(
    tmp_path, pretrained, no_export, end, metric, write, train, repeats, new
):
    (tmp_path / f"train.{end}").write_text(write(train))
    (tmp_path / f"dev.{end}").write_text(write(repeats + new))
    result = main.recipe.run(given := given_for(tmp_path, pretrained))
    assert result["overlap_examples"] == 2
    (tmp_path / f"dev.{end}").write_text(write(new))
    alone = main.recipe.run(given | {"do_train": False})["metrics"]
    assert result["metrics"][f"{metric}_without_overlap"] == pytest.approx(alone[metric])
