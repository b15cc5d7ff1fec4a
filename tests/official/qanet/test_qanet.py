"""One small run, in each of the modes."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

from official.qanet import qanet_main
from official.utils import Estimator, InputError, predict
from official.utils.data import squad
from tests.helpers import ROOT, write_squad

PEOPLE = {"Ann": "red", "Bob": "blue", "Cem": "green"}
MODEL = {"recipe": "small", "char_dim": 0, "highway_layers": 0, "hidden_size": 16}
MODEL |= {"embedding_convs": 0, "model_convs": 1, "model_passes": 2, "max_length": 12}
MODEL |= {"length_buckets": 1, "batch_size": 6, "warmup_steps": 0, "learning_rate": 5e-3}


def questions(names, labelled=True, filler=""):
    passage = filler + " ".join(f"{name} likes {PEOPLE[name]} ." for name in names)
    qas = [
        {"id": f"{names}{len(filler)}{name}", "question": f"What does {name} like?"}
        for name in names
    ]
    for each, name in zip(qas, names, strict=True):
        answer = {"text": PEOPLE[name], "answer_start": passage.index(PEOPLE[name])}
        each |= {"answers": [answer]} if labelled else {}
    return {passage: qas}


def run(root, **overrides):
    return qanet_main.recipe.run({"model_dir": root / "run", "hooks": ()} | overrides)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("qanet")
    seen = questions(("Ann", "Bob", "Cem")) | questions(("Cem", "Ann", "Bob"))
    write_squad(root / "train-v1.1.json", seen)
    write_squad(root / "dev-v1.1.json", seen | questions(("Bob",), filler="so " * 500))
    words = ["likes", *PEOPLE, *PEOPLE.values()]
    rows = (
        f"{word.lower()} {' '.join(map(str, row))}\n"
        for word, row in zip(words, 2 * np.eye(7), strict=True)
    )
    (root / "vectors.txt").write_text("7 7\n" + "".join(rows))
    result = run(root, **MODEL, data_path=root, vectors_file=root / "vectors.txt", train_steps=100)
    assert (result["global_step"], result["metrics"]) == (100, {})
    (root / "vectors.txt").rename(root / "moved.txt")  # the run folder has all that it needs
    return root


@pytest.mark.slow
def test_it_learns_to_read_the_question_and_every_question_counts(root):
    result = run(root, mode="eval", predict_path=root / "out/answers.json")
    assert result["eval_examples"] == 7
    assert result["metrics"]["em"] >= 6 / 7 and "acc_span" in result["metrics"]
    scores = squad.score(root / "dev-v1.1.json", root / "out/answers.json")
    assert scores == pytest.approx({name: result["metrics"][name] for name in scores})
    assert json.loads((root / "run/config.json").read_text())["model"]["word_dim"] == 7
    stored = tf.train.load_checkpoint(str(root / "run/checkpoints/ckpt-100"))
    (name,) = [each for each in stored.get_variable_to_shape_map() if "words" in each]
    np.testing.assert_array_equal(stored.get_tensor(name)[2:], 2 * np.eye(7))


@pytest.mark.slow
def test_predict_answers_unlabelled_questions_even_of_an_empty_passage(root):
    asked = questions(("Ann", "Bob", "Cem"), labelled=False) | {
        "": [{"id": "none", "question": ""}]
    }
    path = write_squad(root / "new.json", asked)
    result = run(root, mode="predict", predict_file=path, eval_batch_size=1)
    answers = json.loads((root / "run/predictions.json").read_text())
    assert list(answers.values()) == [*PEOPLE.values(), ""]
    passage = next(iter(asked))
    row, nothing = predict(root / "run", [("What does Bob like?", passage), ("", "")])
    assert row["label"] == PEOPLE["Bob"] == passage[row["start"] : row["end"]]
    assert 0.3 < row["probability"] <= 1 and nothing["label"] == ""
    assert "\nann\n" in tf.io.gfile.GFile(result["export"]["path"] + "/vocab.txt").read()
    with pytest.raises(InputError, match="no answers"):
        run(root, mode="eval", predict_file=path)


@pytest.mark.slow
def test_a_run_answers_from_its_folder_alone_and_not_without_weights(root, tmp_path, monkeypatch):
    shutil.copytree(root / "run", tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    asked = [("What does Bob like?", next(iter(questions(tuple(PEOPLE)))))]
    assert [row["label"] for row in predict("copy", asked)] == [PEOPLE["Bob"]]
    shutil.rmtree("copy/checkpoints")
    with pytest.raises(InputError, match="copy has no weights"):
        list(predict("copy", asked))
    with pytest.raises(InputError, match="copy has no weights"):
        run(tmp_path, **MODEL, data_path=root, pmcp="copy")


@pytest.mark.slow
def test_an_estimator_gets_the_commands_vectors_scores_and_vocabulary(root, tmp_path, log):
    data = shutil.copytree(root, tmp_path / "data", ignore=shutil.ignore_patterns("run"))
    (data / "moved.txt").rename(data / "vocab.vec")
    params = MODEL | {"data_path": data, "train_steps": 2}
    result = run(tmp_path, **params, mode="train_and_eval")
    estimator = Estimator(qanet_main.model_fn, tmp_path / "own", params=params)
    estimator.train(partial(qanet_main.input_fn, True), steps=2)
    assert estimator.state.weights_sha256() == result["weights_sha256"]
    scores = estimator.evaluate(partial(qanet_main.input_fn, False))
    assert scores == pytest.approx(result["evaluations"][-1]) and "f1" in scores
    path = write_squad(tmp_path / "other.json", questions(("Bob",), filler="so "))
    other = partial(qanet_main.input_fn, False, params | {"predict_file": path})
    assert "f1" not in estimator.evaluate(other) and "F1 and exact match are left out" in log.text
    (data / "vocab.vec").unlink()
    with pytest.raises(InputError, match="the input's vocabulary has .* words, and the model's 9"):
        estimator.evaluate(other)
    export = estimator.export_saved_model(tmp_path / "export")
    assert "\nann\n" in tf.io.gfile.GFile(export + "/vocab.txt").read()


def test_a_run_of_another_recipe_is_refused_as_initial_weights(tmp_path):
    with pytest.raises(InputError, match="was written by official.bert.run_classifier"):
        run(tmp_path, use_synthetic_data=True, pmcp=ROOT / "tests/stored/format_1_bert")


@pytest.mark.slow
def test_a_stored_run_without_warmup_resumes_with_the_logarithm(tmp_path, no_export):
    def resumed(name, **stored):
        folder = shutil.copytree(ROOT / "tests/stored/format_1_qanet", tmp_path / name / "run")
        record = json.loads((folder / "settings.json").read_text())
        assert "warmup" not in record["settings"]
        record["settings"] |= {"recipe": "upstream", "warmup_steps": 50} | stored
        (folder / "settings.json").write_text(json.dumps(record))
        return run(tmp_path / name, recipe="upstream", train_steps=3)["weights_sha256"]

    assert resumed("old") == resumed("log", warmup="log") != resumed("linear", warmup="linear")


def test_bad_input_is_named_before_anything_is_written(tmp_path):
    path = tmp_path / "train-v1.1.json"
    path.write_text('{"data":\n [}')
    with pytest.raises(InputError, match="train-v1.1.json, line 2: not valid JSON"):
        run(tmp_path, data_path=tmp_path)
    write_squad(path, {"a": [{"id": "x", "question": "?", "is_impossible": True}]})
    with pytest.raises(InputError, match="question x: has no answer"):
        run(tmp_path, train_file=path)
    write_squad(path, questions(("Ann",)))
    (tmp_path / "v.txt").write_text("ann 1 2\n")
    with pytest.raises(InputError, match="word_dim would have no effect.*v.txt brings, which is 2"):
        run(tmp_path, train_file=path, vectors_file=tmp_path / "v.txt", word_dim=5)
    with pytest.raises(InputError, match="--mode eval needs a checkpoint"):
        run(tmp_path, predict_file=path, mode="eval")
    with pytest.raises(InputError, match="holds something other than answers"):
        run(tmp_path, train_file=path, predict_path=path)
    with pytest.raises(InputError, match="max_eval_steps would have no effect"):
        run(tmp_path, train_file=path, mode="train", max_eval_steps=1)
    assert not (tmp_path / "run").exists()
