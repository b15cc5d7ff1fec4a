"""A trained BERT run needs nothing outside its folder, and always stands for its export."""

import contextlib
import json
import shutil

import numpy as np
import pytest

from official.bert import (
    create_pretraining_data,
    load_pretrained,
    run_classifier,
    run_pretraining,
    run_squad,
)
from official.bert.pretrained import sources
from official.utils import InputError, predict
from official.utils.training.weights import checkpoints
from tests import bert
from tests.helpers import ROOT, write_squad

PASSAGE = "The cafe is in Paris."
TEXTS = {run_classifier: ["good film"], run_squad: ("Where?", PASSAGE)}
SHORT = {"max_seq_length": 16, "length_buckets": 1, "batch_size": 2, "learning_rate": 0.01}
FILES = {"bert_config_file": "given/bert_config.json", "vocab_file": "given/vocab.txt"}
GIVEN = FILES | {"init_checkpoint": "given/bert_model.ckpt"}


def write_data(main, folder):
    """Returns the settings that name the data."""
    folder.mkdir()
    if main is run_squad:
        question = {"question": "Where?", "answers": [{"text": "Paris", "answer_start": 15}]}
        path = write_squad(folder / "q.json", {PASSAGE: [question | {"id": n} for n in "ab"]})
        return {"train_file": path, "predict_file": path, "max_query_length": 4}
    if main is run_classifier:
        for name in ("train", "dev"):
            (folder / f"{name}.csv").write_text("text,label\ngood film,yes\nbad film,no\n")
        return {"task_name": "custom", "data_dir": folder}
    (folder / "text.txt").write_text("good film\nbad film\n\nthe play\nis good\n")
    given = {"input_file": folder / "text.txt", "output_file": folder / "records"}
    create_pretraining_data.create(
        given | {"vocab_file": FILES["vocab_file"], "max_seq_length": 16}
    )
    return {"input_file": folder / "records", "eval_file": folder / "records"}


def command(main, folder):
    """The settings of a run that is started in `folder`, with relative paths to its BERT."""
    bert.write_original(folder / "given")
    with contextlib.chdir(folder):
        return SHORT | GIVEN | write_data(main, folder / "data") | {"model_dir": folder / "run"}


@pytest.mark.parametrize("main", [run_classifier, run_squad, run_pretraining])
def test_a_run_opens_and_resumes_once_what_it_was_given_is_gone(main, tmp_path, monkeypatch):
    settings, run = command(main, tmp_path), tmp_path / "run"
    training = settings | {"do_train": True, "do_eval": True, "train_steps": 3}
    monkeypatch.chdir(tmp_path)
    first = main.recipe.run(training | {"max_train_steps": 2})
    answer = predict(run, TEXTS[main]) if main in TEXTS else None

    bert.write_vocabulary(tmp_path / FILES["vocab_file"], bert.VOCABULARY[::-1])
    with pytest.raises(InputError, match="is not the vocabulary of .*run/assets"):
        main.recipe.run(training)
    assert answer is None or predict(run, TEXTS[main]) == answer

    shutil.rmtree(tmp_path / "given")
    with contextlib.chdir(tmp_path / "data"):
        assert answer is None or predict(run, TEXTS[main]) == answer
        assert load_pretrained(run)[1].encode("good").ids == [2, 5, 3]
        evaluated = main.recipe.run({"model_dir": run, "eval_only": True})
    assert evaluated["metrics"] == pytest.approx(first["metrics"])
    resumed = main.recipe.run(training)
    assert resumed["global_step"] == 3
    exported = run / resumed["export"]["path"] / "vocab.txt"
    assert exported.read_text().split() == bert.VOCABULARY


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """A classifier that stopped on patience, and so exported weights that are not its last."""
    folder = tmp_path_factory.mktemp("stopped")
    settings = command(run_classifier, folder)
    settings |= {"do_train": True, "train_steps": 50, "steps_per_eval": 1, "patience": 2}
    with contextlib.chdir(folder):
        result = run_classifier.recipe.run(settings)
    assert result["stop_reason"] == "patience"
    assert result["export"]["global_step"] < result["global_step"]
    return folder, result


def test_a_run_that_stopped_on_patience_gives_its_exported_weights(stopped):
    folder, result = stopped
    weights = sources.locate(str(folder / "run")).weights()
    exported = sources.locate(result["export"]["path"]).weights()
    np.testing.assert_equal(dict(weights), exported)
    last = checkpoints.inference_weights(checkpoints.load(str(folder / "run/checkpoints"))[1])
    assert not np.array_equal(last["bert/classifier/kernel"], weights["bert/classifier/kernel"])


def test_a_run_that_only_evaluated_another_outlives_it(stopped, tmp_path):
    folder, result = stopped
    source, run = shutil.copytree(folder / "run", tmp_path / "source"), tmp_path / "run"
    settings = {"task_name": "custom", "data_dir": folder / "data", "do_eval": True}
    again = run_classifier.recipe.run(settings | {"init_checkpoint": source, "model_dir": run})
    assert again["metrics"] == pytest.approx(result["metrics"])
    (expected,) = predict(source, ["good film"])
    shutil.rmtree(source)
    assert predict(run, ["good film"]) == [pytest.approx(expected)]
    assert load_pretrained(run)[0].config.hidden_size == bert.SIZE


def test_a_run_without_checkpoints_never_answers_with_its_initial_weights(stopped, tmp_path):
    run = shutil.copytree(stopped[0] / "run", tmp_path / "run")
    answer = predict(run, ["good film"])
    shutil.rmtree(run / "checkpoints")
    assert predict(run, ["good film"]) == answer  # from best/, which it exported
    result = json.loads((run / "result.json").read_text())
    (run / "result.json").write_text(json.dumps(result | {"stop_reason": "completed"}))
    with contextlib.chdir(stopped[0]):  # where its init_checkpoint can be found
        for use in (lambda: predict(run, ["good film"]), lambda: load_pretrained(run)):
            with pytest.raises(InputError, match="has no weights: .*checkpoints holds no"):
                use()


def test_a_run_of_another_family_is_refused_by_name():
    given = {"init_checkpoint": ROOT / "tests/stored/format_1_mnist", "do_train": True}
    with pytest.raises(InputError, match="written by official.mnist.mnist_main, and not by"):
        run_squad.recipe.resolve(given)
