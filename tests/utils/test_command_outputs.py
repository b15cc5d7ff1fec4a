"""What the commands write: nothing of a user's is lost or leaked, and scores can be judged."""

import csv
import json
import os
import shutil
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import matthews_corrcoef

import official.utils
from benchmarks import growth
from official.resnet import digits_main
from official.utils import InputError, files
from official.utils.commands import export, predict
from official.utils.errors import ZooError
from official.utils.export import formats
from official.utils.loaded import opening
from official.utils.loaded.rows import without_unsure_labels
from official.utils.loaded.texts import TextModel
from official.utils.logs import console, logger, per_class
from official.utils.report import command as report
from official.utils.run.finished import TextReader
from official.utils.training.classification import ClassCounts, wilson_interval
from tests import toy
from tests.helpers import ROOT
from tests.images import file_of


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    digits_main.recipe.run({"model_dir": folder, "train_steps": 2, "max_eval_steps": 1})
    return str(folder)


@pytest.fixture
def texts(monkeypatch, tmp_path):
    """Runs `predict` with a model that is sure of long texts only."""

    reader = TextReader(None)
    reader.label_names = ("long", "short")
    reader.outputs = lambda rows: (
        {"probabilities": [0.9, 0.1] if len(x) > 2 else [0.4, 0.6]} for (x,) in rows
    )
    monkeypatch.setattr(opening, "load", lambda *_: TextModel(reader))
    monkeypatch.chdir(tmp_path)
    return lambda *flags: predict.main(["run", *flags])


@pytest.mark.parametrize("name", ["labels.csv", "labels.tsv", "labels.jsonl"])
def test_predict_replaces_its_own_table(texts, name):
    for flags in (["first"], ["second", "--top_k", "2"], ["third"]):
        texts(*flags, "--output", name)
        assert flags[0] in Path(name).read_text()


@pytest.mark.parametrize(
    "own", ["file,label\na,b\n", "input,label\na,b\n", "input,label,probability,checked\na,b,1,y\n"]
)
def test_predict_spares_a_persons_table(texts, own):
    Path("labels.csv").write_text(own)
    with pytest.raises(InputError, match="--overwrite"):
        texts("a text", "--output", "labels.csv")
    assert Path("labels.csv").read_text() == own
    texts("a text", "--output", "labels.csv", "--overwrite")
    assert Path("labels.csv").read_text() == "input,label,probability\na text,long,0.9\n"


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("in.txt", "café, then\nb\n", "utf-16"),
        ("in.txt", "id\tText\n1\tcafé, then\n2\tb\n", "utf-8"),
        ("in.csv", "text\ncafé, then\nb\n", "utf-8"),
        ("in.csv", "Reviews\n\nid;text\n1;café, then\n2;b\n", "utf-8"),
    ],
)
def test_predict_reads_texts_as_people_save_them(texts, name, content, encoding):
    Path(name).write_text(content, encoding)
    assert [row["input"] for row in official.utils.predict("run", name)] == ["café, then", "b"]


def test_a_mistyped_folder_leaves_the_earlier_results(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("L", (8, 8)).save("good.png")
    Path("bad.png").write_text("not an image")
    predict.main([run, "good.png", "--output", "labels.csv"])
    before = Path("labels.csv").read_text()
    for given, error in ((["good.png", "phtos"], "phtos: no such"), (["bad.png"], "not written")):
        with pytest.raises(InputError, match=error):
            predict.main([run, *given, "--output", "labels.csv"])
    assert Path("labels.csv").read_text() == before and len(os.listdir()) == 3


@pytest.mark.parametrize("typo", ["reviews.xslx", "data/reviews"])
def test_a_mistyped_file_of_texts_leaves_the_earlier_results(texts, typo):
    texts("a text", "--output", "labels.csv")
    with pytest.raises(InputError, match="no such file"):
        texts(typo, "--output", "labels.csv")
    assert "a text" in Path("labels.csv").read_text()


def test_predict_finds_the_images_that_a_table_names(run, tmp_path):
    for folder in ("train_images", "test_images"):
        (tmp_path / folder).mkdir()
        for name in "ab":
            Image.new("L", (8, 8)).save(tmp_path / folder / f"{name}.PNG")
    (tmp_path / "test.csv").write_text("image_id\nb\na\n")
    rows = official.utils.predict(run, tmp_path / "test.csv")
    assert [row["input"] for row in rows] == [f"{tmp_path}/test_images/{n}.PNG" for n in "ba"]


def test_a_run_that_cannot_be_rebuilt_and_a_copy_of_its_export_predict_the_same(run, tmp_path):
    images = [np.arange(n, n + 120, dtype=np.uint8).reshape(10, 12) for n in (0, 99)]
    images.insert(1, file_of(images[0], "JPEG")[:-30])
    copy = shutil.copytree(run, tmp_path / "copy")
    record = json.loads((copy / "settings.json").read_text())
    (copy / "settings.json").write_text(json.dumps(record | {"recipe": "mine"}))
    expected = official.load(run).predict(images)
    assert ["error" in row for row in expected] == [False, True, False]
    for source, reason in ((copy, "--main"), (next(copy.glob("export/*")), "only a SavedModel")):
        model = official.load(source)
        assert model.predict(images) == [pytest.approx(row, abs=1e-5) for row in expected]
        with pytest.raises(InputError, match=reason):
            model.network.summary()


def test_an_unsure_row_gets_no_label(texts, capsys):
    texts("a", "a text", "--min_probability", "0.8", "--top_k", "2", "--output", "o.csv")
    unsure, sure = csv.DictReader(Path("o.csv").read_text().splitlines())
    assert (unsure["label"], unsure["label_2"], unsure["probability"]) == ("", "", "0.6")
    assert sure["label"] == "long"
    texts("a", "--min_probability", "0.8")
    assert "a: unsure (60.0%)" in capsys.readouterr().out
    rows = official.utils.predict("run", ["a", "a text"], min_probability=0.9)
    assert [row["label"] for row in rows] == ["", "long"]
    tagged = {"label": ["A", "B"], "probability": [0.5, 0.9], "spans": [1, 2]}
    kept = without_unsure_labels(tagged, 0.8)
    assert kept == {"label": ["B"], "probability": [0.9], "spans": [2]}
    for row, least in (({"probability": None}, 0.5), (tagged, 80)):
        with pytest.raises(InputError, match="min_probability"):
            without_unsure_labels(row, least)


def peak_bytes(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_predict_does_not_hold_its_input(texts):
    Path("in.csv").write_text("text\n" + f"{'word ' * 400}\n" * 8000)
    assert peak_bytes(texts, "in.csv", "--output", "o.csv") < os.path.getsize("in.csv") / 2
    assert len(Path("o.csv").read_text().splitlines()) == 8001


def test_scores_do_not_cost_the_square_of_the_classes(tmp_path):
    np.save(tmp_path / "guesses.npy", [np.arange(0, 10_000, 5)] * 2)
    assert peak_bytes(growth.score_classes, tmp_path) < 30e6


def test_matthews_and_the_interval_agree_with_the_libraries():
    labels, guesses = np.random.default_rng(0).integers(4, size=(2, 60))
    found = ClassCounts.of(labels, guesses, 5).matthews()
    assert found == pytest.approx(matthews_corrcoef(labels, guesses))
    assert ClassCounts.of(labels, 0 * labels, 5).matthews() == 0
    for right in (0, 1, 13, 20):
        expected = binomtest(right, 20).proportion_ci(method="wilson")
        assert wilson_interval(right / 20, 20) == pytest.approx(list(expected), abs=1e-6)


def test_coverage_is_what_min_probability_keeps():
    records = {"label": [0, 0, 1, 1], "guess": [0, 1, 1, 1], "probability": [0.95, 0.6, 0.85, 0.55]}
    records = {
        k: np.array(v) for k, v in (records | {"loss": [0.0] * 4, "example": range(4)}).items()
    }
    details = json.loads(per_class.outputs(per_class.Classes("ab"), records, {})[per_class.DETAILS])
    found = {x["min_probability"]: (x["coverage"], x["accuracy"]) for x in details["coverage"]}
    assert (found[0], found[0.7], found[0.9]) == ((1, 0.75), (0.5, 1), (0.25, 1))


def test_the_report_has_the_interval_and_the_coverage_and_spares_other_pages(run, tmp_path):
    result, page = json.loads(Path(run, "result.json").read_text()), tmp_path / "report.html"
    low, high = wilson_interval(result["metrics"]["accuracy"], result["eval_examples"])
    assert result["accuracy_interval"] == [low, high]
    page.write_text("<!doctype html><title>Mine</title>")
    with pytest.raises(InputError, match="--overwrite"):
        report.main([run, "-o", str(page)])
    report.main([run, "-o", str(page), "--overwrite"])
    assert f"{low:.3f} to {high:.3f}" in page.read_text()
    assert "Accuracy against coverage" in page.read_text()
    report.main([run, "-o", str(page)])


def test_an_export_that_differs_from_predict_leaves_nothing(run, tmp_path, monkeypatch):
    stub = formats.Format(".keras", lambda *_: b"wrong", lambda *_: {"probabilities": 0.0})
    monkeypatch.setitem(formats.FORMATS, "keras", stub)
    with pytest.raises(ZooError, match="nothing was written"):
        export.export(run, "keras", str(tmp_path / "model.keras"))
    assert not os.listdir(tmp_path)
    quantized = str(ROOT / "tests/stored/format_1_compressed")
    assert export.export(quantized, "keras", str(tmp_path / "model.keras")) > export.TOLERANCE
    (tmp_path / "model.keras.json").unlink()
    with pytest.raises(InputError, match="--overwrite"):
        export.export(run, "keras", str(tmp_path / "model.keras"))


def test_a_saved_model_is_copied_whole_and_again(run, tmp_path):
    (source,) = Path(run, "export").iterdir()
    for _ in range(2):
        assert "predict" in export.write_saved_model(f"{source}/", str(tmp_path / "out"))
    assert os.listdir(tmp_path) == ["out"]
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(source))


@pytest.mark.slow
def test_no_export_holds_a_training_example(run, tmp_path):
    settings = digits_main.recipe.resolve({"model_dir": run})
    experiment = digits_main.recipe.plan(settings)
    raw = np.asarray(experiment.raw_examples)
    trained, _ = next(iter(experiment.train_input_fn()))
    scored, _ = next(iter(experiment.eval_input_fn()))
    examples = [each.tobytes() for each in (*raw, *trained.numpy(), *scored.numpy())]
    for kind, chosen in formats.FORMATS.items():
        for _ in range(1 + (kind == "keras")):  # a second export replaces the first
            export.export(run, kind, str(tmp_path / f"model{chosen.suffix}"))
    zipfile.ZipFile(tmp_path / "model.keras").extractall(tmp_path)
    paths = [*tmp_path.rglob("*"), *Path(run, "export").rglob("*")]
    content = b"".join(each.read_bytes() for each in paths if each.is_file())
    assert len(examples) > 20 and not any(each in content for each in examples)


def test_a_url_loses_its_credentials_everywhere_and_the_run_resumes(tmp_path, capsys, log):
    toy.run(tmp_path / "first", train_steps=1)
    run, secret = tmp_path / "run", f"file://ann:hunter2@{tmp_path}"
    given = {"data_dir": secret, "pmcp": f"{secret}/first", "export_dir": f"{secret}/served"}
    with console.program():
        first = toy.run(run, train_steps=1, **given)
        assert toy.run(run, train_steps=2, **given)["global_step"] == 2
        (exported,) = (run / "export").iterdir()
        toy.run(run, eval_only=True, **given)
    assert exported.exists() and len(os.listdir(run / "export")) == 2
    stored = b"".join(each.read_bytes() for each in tmp_path.rglob("*") if each.is_file())
    shown = "".join(capsys.readouterr())
    assert b"hunter2" not in stored and "hunter2" not in shown
    assert f"file://{tmp_path}/first".encode() in stored
    assert f"95% interval of {first['accuracy_interval'][0]:.1%} to" in shown
    assert not any(row.tobytes() in stored for row in toy.examples(toy.TRAIN_SIZE)[0])


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("s3://AKIA:ab/c+d@bucket/x", "s3://bucket/x"),
        ("see https://token@host/a, or ftp://a:p@ss@host", "see https://host/a, or ftp://host"),
        ("https://h/a?v=1&X-Amz-Signature=f00&sig=x", "https://h/a?v=1&X-Amz-Signature=&sig="),
        *((same, same) for same in ("hdfs://h:9000/a@b", "gs://b/a-?.txt", "ann@host:a?key=1")),
    ],
)
def test_only_credentials_are_removed(text, public):
    assert files.without_credentials(text) == public


def test_only_named_variables_are_recorded(tmp_path, monkeypatch):
    for name in ("TF_VAR_db_password", "TF_TOKEN_x"):
        monkeypatch.setenv(name, "hunter2")
    monkeypatch.setenv("TF_GPU_THREAD_MODE", "gpu_private")
    logger.BenchmarkLogger(tmp_path).log_run_info("model")
    text = (tmp_path / logger.BENCHMARK_RUN_LOG_FILE_NAME).read_text()
    assert "hunter2" not in text and "gpu_private" in text
