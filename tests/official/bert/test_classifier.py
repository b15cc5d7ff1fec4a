import json
import shutil
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from official.bert import BertConfig, load_pretrained, tokenization
from official.bert import run_classifier as main
from official.bert.classifier import task_features
from official.bert.run_classifier import ClassifierSettings
from official.bert.sequences import truncated_lengths
from official.utils import Estimator, InputContext, InputError, Outcome
from official.utils.flags import command_line
from official.utils.training.weights import checkpoints
from tests import bert

REVIEWS = [
    (f"{noun} is {word}", word)
    for noun in ("film", "the cafe", "paris")
    for word in ("good", "bad")
]
TEST = 'id,text\nr1,film is bad\n=r2,"paris\nis good"\nr3,' + "the " * 30 + "\n"


def lines(path):
    return [line.split("\t") for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reviews")
    for name, rows in (("train", REVIEWS * 3), ("dev", REVIEWS[:5])):
        (folder / f"{name}.tsv").write_text("\n".join(map("\t".join, [("text", "label"), *rows])))
    (folder / "test.csv").write_text(TEST)
    return folder


@pytest.fixture(scope="module")
def given_settings(data_dir, pretrained):
    settings = {"task_name": "Custom", "data_dir": data_dir, "init_checkpoint": pretrained}
    return settings | {"max_seq_length": 16, "batch_size": 8, "learning_rate": 0.005}


@pytest.fixture(scope="module")
def run(tmp_path_factory, given_settings):
    folder = tmp_path_factory.mktemp("run")
    settings = {"do_train": True, "do_predict": True, "output_dir": folder}
    settings |= {"num_train_epochs": 200, "steps_per_eval": 50, "stop_threshold": 1.0}
    return folder, main.recipe.run(given_settings | settings | {"metric": "matthews"})


def plan(settings, **more):
    return main.plan(main.recipe.resolve(settings | more))


def test_a_custom_task_trains_to_its_threshold_and_writes_every_output(run):
    folder, result = run
    assert (result["stop_reason"], result["eval_examples"]) == ("threshold", 5)
    assert [result["metrics"][name] for name in ("accuracy", "f1", "matthews")] == [1, 1, 1]
    written = dict(
        line.split(" = ") for line in (folder / "eval_results.txt").read_text().splitlines()
    )
    assert (written["eval_accuracy"], written["rows_read"]) == ("1", "5")
    assert int(written["global_step"]) == result["global_step"]
    assert float(written["eval_loss"]) == pytest.approx(result["metrics"]["loss"])
    header, *rows = lines(folder / "predictions.tsv")
    assert header == ["id", "label", "probability"]
    assert [row[:2] for row in rows[:2]] == [["r1", "bad"], ["'=r2", "good"]]
    shares = np.array(lines(folder / "test_results.tsv"), float)
    assert shares.sum(1) == pytest.approx([1, 1, 1])
    assert [float(row[2]) for row in rows] == shares.max(1).tolist()


def test_the_export_is_a_saved_model_and_a_transformers_model(run):
    folder, result = run
    path = folder / "export" / result["export"]["path"]
    encoder, tokenizer = load_pretrained(folder / "export")
    ids = np.array([tokenizer.encode("film is bad").ids], np.int32)
    features = {"input_ids": ids, "input_mask": np.ones_like(ids), "segment_ids": 0 * ids}
    model = tf.saved_model.load(path)
    served = model.signatures["serving_default"](**features)
    expected = np.array(lines(folder / "test_results.tsv")[:1], float)
    assert served["labels"].numpy().tolist() == [b"bad"]
    np.testing.assert_allclose(served["probabilities"], expected, atol=1e-5)
    reference = bert.Reference(safetensors.numpy.load_file(path / "model.safetensors"))
    logits = reference.linear("classifier", reference.pooled(**features))
    np.testing.assert_allclose(softmax(logits, -1), expected, atol=1e-5)
    config = json.loads((path / "config.json").read_text())
    assert (config["id2label"], config["hidden_act"]) == ({"0": "bad", "1": "good"}, "gelu")
    for one, other in zip(encoder.weights, load_pretrained(folder)[0].weights, strict=True):
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.slow
def test_a_run_predicts_as_init_checkpoint_with_no_other_data(run, tmp_path, in_place):
    source = shutil.copytree(run[0], tmp_path / "source")
    folder = source if in_place else tmp_path / "new"
    (tmp_path / "test.csv").write_text(TEST)
    (source / "predictions.tsv").unlink()
    flags = ["--task_name=custom", "--do_predict=true", f"--data_dir={tmp_path}"]
    flags += [f"--init_checkpoint={source}", f"--output_dir={folder}", "--max_seq_length=16"]
    main.recipe.main([*flags, "--predict_batch_size=2", "--length_buckets=1"])
    found, expected = (np.array(lines(each / "predictions.tsv")[1:]) for each in (folder, run[0]))
    assert found[:, :2].tolist() == expected[:, :2].tolist()
    np.testing.assert_allclose(found[:, 2].astype(float), expected[:, 2].astype(float), atol=1e-5)
    result = json.loads((folder / "result.json").read_text())
    assert result["metrics"] == (run[1]["metrics"] if in_place else {})


def test_a_run_folder_keeps_its_vocabulary(run, given_settings, tmp_path):
    settings = given_settings | {"do_train": True, "output_dir": run[0], "init_checkpoint": None}
    assert plan(settings).params.bert_config.hidden_size == bert.SIZE
    other = bert.write_vocabulary(tmp_path / "vocab.txt", bert.VOCABULARY[::-1])
    with pytest.raises(InputError, match="is not the vocabulary of"):
        plan(settings, vocab_file=other)
    with pytest.raises(InputError, match="clean would remove init_checkpoint"):
        plan(settings, init_checkpoint=run[0] / "best", clean=True)


def test_a_run_that_ran_out_of_patience_is_a_source_of_its_best_weights(run, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "run")
    values = checkpoints.read(checkpoints.locate(str(folder)))
    values["networks/bert/pooler/bias"] = np.full(bert.SIZE, 7, np.float32)
    checkpoints.Checkpoints(str(folder / "checkpoints")).save(10_000, values)
    assert load_pretrained(folder)[0].pooler.bias[0] == 7
    (folder / "result.json").write_text('{"stop_reason": "patience"}')
    assert load_pretrained(folder)[0].pooler.bias[0] != 7


def test_applying_a_run_reads_columns_as_it_did(run, tmp_path):
    folder = shutil.copytree(run[0], tmp_path / "run")
    record = json.loads((folder / "settings.json").read_text())
    record["settings"] |= {"text_pair_column": "reply", "has_text_pairs": True, "id_column": "key"}
    (folder / "settings.json").write_text(json.dumps(record))
    for source in ({"output_dir": folder}, {"init_checkpoint": folder, "output_dir": tmp_path}):
        params = main.recipe.resolve({"task_name": "custom", "do_predict": True} | source)
        assert params.max_seq_length == 16
        assert (params.text_pair_column, params.has_text_pairs, params.id_column) == (
            "reply",
            True,
            "key",
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "give at least one of --do_train, --do_eval, --do_predict"),
        ({"do_train": True, "task_name": None}, "give task_name"),
        ({"do_train": True, "max_seq_length": 65}, "is 65, but the model has only 64 positions"),
        ({"do_train": True, "xnli_language": "en"}, "xnli_language would have no effect"),
        (
            {"do_train": True, "label_column": "stars"},
            "there is no column 'stars'. The columns are: text, label",
        ),
        ({"do_train": True, "init_checkpoint": None}, "give bert_config_file"),
        ({"do_train": True, "num_tpu_cores": 4}, "every core of the TPU is used"),
        ({"do_train": True, "do_eval": True, "positive_label": "ok"}, "'ok' is none of"),
        ({"do_eval": True, "clean": True}, "clean needs do_train"),
        ({"do_eval": True}, "2 missing or of another shape.*classifier"),
    ],
)
def test_bad_settings_are_named_before_the_folder_exists(
    given_settings, tmp_path, settings, message
):
    with pytest.raises(InputError, match=message):
        main.recipe.run(given_settings | {"output_dir": tmp_path / "run"} | settings)
    assert not (tmp_path / "run").exists()


def test_an_unknown_dev_label_is_named_and_unknown_tokens_warn(given_settings, tmp_path, log):
    (tmp_path / "train.tsv").write_text("text\tlabel\n中\tgood\n" + "film " * 15 + "\tbad\n")
    (tmp_path / "dev.tsv").write_text("text\tlabel\nfilm\tgood\nfilm\tfine\n")
    with pytest.raises(InputError, match="dev.tsv, line 3: unknown label 'fine'; .* bad, good"):
        plan(given_settings, data_dir=tmp_path, do_train=True, do_eval=True)
    assert "train: 2 rows read, 1 cut into windows of up to 16 tokens" in log.text
    assert "6% of the tokens of train are unknown" in log.text


def test_the_metric_and_the_batch_sizes_follow_their_flags(given_settings):
    asked = {"do_train": True, "do_eval": True, "do_predict": True}
    assert plan(given_settings | asked).metric == "accuracy"
    experiment = plan(given_settings | asked, metric="f1", eval_batch_size=4, predict_batch_size=2)
    sizes = []

    def predict(input_fn):
        sizes.append([len(batch["input_ids"]) for batch in input_fn()])
        return [{"classes": 0, "probabilities": np.ones(2)}] * 3

    predict(experiment.eval_input_fn)
    experiment.outputs(Outcome(None, predict))
    assert (experiment.metric, sizes) == ("f1", [[4, 1], [2, 1]])


def test_mnli_scores_and_predicts_both_sets(pretrained, tmp_path):
    for split, count in (("matched", 4), ("mismatched", 2)):
        row = "7\t" + "x\t" * 7 + "film\tgood\tneutral\n"
        for kind in ("dev", "test"):
            (tmp_path / f"{kind}_{split}.tsv").write_text(row * count)
    settings = {"task_name": "MNLI", "data_dir": tmp_path, "init_checkpoint": pretrained}
    experiment = plan(settings, do_eval=True, do_predict=True, max_seq_length=16, eval_batch_size=6)
    (batch,) = experiment.eval_input_fn().as_numpy_iterator()
    rows = batch | {"classes": np.array([2, 2, 2, 0, 2, 1]), "cross_entropy": np.arange(6)}
    scores = main.scores(rows, (), experiment.params)
    assert (scores["accuracy"], scores["mismatched_accuracy"]) == (0.75, 0.5)
    assert (experiment.eval_examples, experiment.accuracy_examples) == (6, 4)
    assert (scores["loss"], scores["f1"]) == pytest.approx((1.5, 3 / 7))
    assert main.scores(rows, (), experiment.params.replace(positive_label="neutral"))[
        "f1"
    ] == pytest.approx(6 / 7)
    row = {"classes": 1, "probabilities": np.array([0.2, 0.5, 0.3])}
    texts = experiment.outputs(Outcome(None, lambda input_fn: (row for _ in input_fn().unbatch())))
    assert texts["predictions_mismatched.tsv"].splitlines()[1:] == ["7\tentailment\t0.5"] * 2
    assert texts["test_results.tsv"] == "0.2\t0.5\t0.3\n" * 4


def test_the_originals_command_gives_its_schedule_and_optimizer():
    flags = ["--task_name=CoLA", "--do_train=true", "--train_batch_size=32", "--use_tpu=False"]
    flags += ["--learning_rate=2e-5", "--num_train_epochs=3.0", "--warmup_proportion=0.2"]
    params = main.recipe.resolve(command_line.overrides_from_arguments(ClassifierSettings, flags))
    assert (params.total_steps, params.steps_between_evals, params.do_eval) == (343, 115, False)
    optimizer = main.optimizers(params)["bert"]
    for step, share in ((0, 0), (34, 0.5), (68, 1 - 68 / 343), (342, 1 / 343)):
        optimizer.iterations.assign(step)
        assert float(optimizer.learning_rate) == pytest.approx(2e-5 * share)
    assert (type(optimizer).__name__, optimizer.global_clipnorm) == ("AdamWeightDecay", 1)
    other = params.replace(optimizer="lamb", weight_decay=0.1, beta_1=0.8, beta_2=0.7, epsilon=0.2)
    lamb = main.optimizers(other)["bert"]
    assert (lamb.name[:4], lamb.decay_rate, lamb.beta_1, lamb.beta_2, lamb.epsilon) == (
        "lamb",
        0.1,
        0.8,
        0.7,
        0.2,
    )
    assert params.replace(master="local").length_buckets == 1


@given(st.integers(0, 30), st.integers(0, 30), st.integers(2, 40))
def test_truncation_takes_a_token_at_a_time_from_the_longer_text(first, second, room):
    kept = truncated_lengths(first, second, room)
    while first + second > room:
        first, second = (first - 1, second) if first > second else (first, second - 1)
    assert kept == (first, second)


def test_buckets_change_only_the_padding_and_shards_resume(tokenizer):
    examples = [main.InputExample(str(n), "film " * n, "good" * (n % 2)) for n in range(1, 14)]
    rows, _ = task_features.convert(examples, tokenizer, 32)

    def batches(buckets, **context):
        params = ClassifierSettings(max_seq_length=32, length_buckets=buckets)
        dataset = rows.batches(True, 4, params, {"n": np.arange(13)}, InputContext(**context))
        return list(dataset.take(8 - context.get("start_step", 0)).as_numpy_iterator())

    short, full = batches(8), batches(1)
    assert {each["input_ids"].shape[1] for each in short} <= {8, 12, 16, 20}
    for one, other in zip(short, full, strict=True):
        for name in ("input_ids", "input_mask", "segment_ids"):
            padded = np.pad(one[name], [(0, 0), (0, 32 - one[name].shape[1])])
            np.testing.assert_array_equal(padded, other[name])
    order = np.concatenate([each["n"] for each in short])
    assert sorted(order[:13]) == sorted(order[13:26]) == list(range(13))
    resumed = batches(8, start_step=5, shard_index=1, num_shards=2)
    assert [each["n"].tolist() for each in resumed] == [
        each["n"][2:].tolist() for each in short[5:]
    ]
    first = rows.first(2, ClassifierSettings(max_seq_length=32))
    assert first["input_ids"].tolist() == [[2, 7, 3, 5, 3, 0, 0, 0], [2, 7, 7, 3, 0, 0, 0, 0]]
    assert first["segment_ids"].tolist() == [[0, 0, 0, 1, 1, 0, 0, 0], [0] * 8]


def test_features_are_cached_by_data_and_settings(tokenizer, monkeypatch):
    convert = partial(task_features.convert, [main.InputExample("0", "the cached film")])
    expected = convert(tokenizer, 16)[0].ids
    monkeypatch.setattr("official.bert.sequences.encode", None)
    assert convert(tokenizer, 16)[0].ids.tolist() == expected.tolist()
    other = tokenization.create(bert.VOCABULARY, {"do_lower_case": False})
    changed = partial(task_features.convert, [main.InputExample("0", "the cached cafe")])
    for miss in (
        lambda: convert(tokenizer, 17),
        lambda: convert(other, 16),
        lambda: changed(tokenizer, 16),
    ):
        with pytest.raises(TypeError):
            miss()


@pytest.mark.slow
def test_the_originals_builders_train_an_estimator(tokenizer, tmp_path, log):
    prefix = bert.write_original(tmp_path / "original")
    examples = [main.InputExample(str(n), text, None, y) for n, (text, y) in enumerate(REVIEWS)]
    path = tmp_path / "train.tf_record"
    main.file_based_convert_examples_to_features(examples, ["bad", "good"], 8, tokenizer, path)
    config = BertConfig.from_json_file(prefix.parent / "bert_config.json")
    model_fn = main.model_fn_builder(config, 2, str(prefix), 0.005, 150, 10, False, False)
    estimator = Estimator(model_fn, tmp_path / "run", params={"batch_size": 4})
    estimator.train(main.file_based_input_fn_builder(path, 8, True, True), max_steps=150)
    results = estimator.evaluate(main.file_based_input_fn_builder(path, 8, False, False))
    assert (results["accuracy"], results["f1"], results["eval_examples"]) == (1, 1, 6)
    assert "19 variables loaded, 0 missing, 2 reset" in log.text
    (batch,) = main.file_based_input_fn_builder(path, 8, False, True)({"batch_size": 4})
    assert batch["label_ids"].numpy().tolist() == [1, 0, 1, 0]
    with pytest.raises(InputError, match="record 1: input_ids has 8 values, not 9"):
        main.file_based_input_fn_builder(path, 9, False, True)({"batch_size": 4})


def batches_of(input_fn):
    batches = input_fn().take(3).as_numpy_iterator()
    return [{name: column.tolist() for name, column in each.items()} for each in batches]


def test_the_input_fn_alone_holds_out_what_the_command_does(given_settings, tmp_path):
    rows = [f"{text} {end},{label}" for text, label in REVIEWS for end in "abcde"]
    (path := tmp_path / "own.csv").write_text("\n".join(["text,label", *rows]))
    params = given_settings | {"data_dir": path, "holdout": 0.4, "split_seed": 3}
    experiment = plan(params, do_train=True, do_eval=True)
    assert experiment.eval_examples == 12
    for is_training, planned in enumerate([experiment.eval_input_fn, experiment.train_input_fn]):
        alone = partial(main.input_fn, bool(is_training), path, 8, params=params)
        assert batches_of(alone) == batches_of(planned)
    with pytest.raises(InputError, match="held out none of its rows"):
        main.input_fn(False, path, 8, params=given_settings | {"do_train": True})


@pytest.mark.parametrize(
    "given",
    [{"metric": "f1"}, {"id_column": "key"}, {"do_predict": True}, {"predict_batch_size": 2}],
)
def test_an_estimator_refuses_what_only_the_command_does(given_settings, tmp_path, given):
    with pytest.raises(InputError, match=f"{min(given)} is acted on by a main"):
        Estimator(main.model_fn, tmp_path, params=given_settings | given)


@pytest.mark.parametrize(("task_name", "outputs"), [("mnli", "probabilities"), ("stsb", "values")])
def test_a_standard_task_brings_its_head_without_the_command(pretrained, task_name, outputs):
    params = {"task_name": task_name, "init_checkpoint": pretrained, "eval_only": False}
    predictions = main.model_fn(bert.features(), None, "infer", params).predictions
    assert predictions[outputs].shape[1:] == ([3] if task_name == "mnli" else [])


def test_an_estimator_must_be_told_what_the_command_reads_from_the_data(
    given_settings, data_dir, tmp_path
):
    train = partial(main.input_fn, True, data_dir, 8)
    facts = {"label_names": ("bad", "good"), "num_train_examples": 18}
    with pytest.raises(InputError, match="add .*'bad', 'good'.*'num_train_examples': 18"):
        Estimator(main.model_fn, tmp_path, params=given_settings).train(train, steps=1)
    estimator = Estimator(main.model_fn, tmp_path, params=given_settings | facts)
    assert (
        estimator.train(train, steps=1).evaluate(partial(main.input_fn, False, data_dir, 8))[
            "eval_examples"
        ]
        == 5
    )
