"""What a run of run_classifier writes: its export, its scores and its predictions."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from official.bert import reports, stages, tokenization
from official.bert.classifier import tagging, windows
from official.bert.classifier.heads import Rows, stacked
from official.bert.classifier.task_data import Split, TaskData
from official.bert.pretrained.initial_model import ConfigAndTokenizer
from official.bert.serving import export, text_signature, tokenized
from official.bert.settings import BertSettings
from official.utils import Classes, InputError, Outcome, Serving
from official.utils.data import tables
from official.utils.data.input_fn import InputFn
from official.utils.logs import per_class

_log = logging.getLogger(__name__)

_TEST_FILES = [(f"test_results{end}.tsv", f"predictions{end}.tsv") for end in ("", "_mismatched")]


def serving(params: BertSettings, data: TaskData | None = None) -> Serving:
    """The export. Its signature for strings is compared with the tokenizer on the dev texts."""
    bert = data.bert if data else ConfigAndTokenizer.of(params)
    if bert.tokenizer and params.head.tags_words:  # every word was tokenized as after a space
        bert = replace(bert, tokenizer=tokenization.with_prefix_space(bert.tokenizer, True))
    some = data.dev.examples[: text_signature.TEXTS_COMPARED] if data and data.dev else ()
    texts = [text for each in some for text in (each.text_a, each.text_b) if text]
    is_pair = params.task.takes_pairs
    reading = (bert.tokenizer, params, is_pair, texts, params.truncate or params.head.tags_words)
    reads_cls = params.pooling == "cls" or params.head.tags_words  # as transformers' heads do
    exported = export.serving(
        bert,
        params.head.architecture if reads_cls else export.ENCODER,
        params.head.output_names,
        problem_type=params.problem_type,
        max_length=params.max_seq_length,
        label_scale=params.label_scale,
        other_inputs=partial(text_signature.signatures, *reading),
    )
    for_onnx = partial(tokenized.classifier, bert, params)
    return replace(exported, label_names=params.head.class_names, tokenized=for_onnx)


def experiment_fields(data: TaskData, params: BertSettings, input_fn: InputFn) -> dict[str, Any]:
    """The fields of the Experiment that say what is scored, recorded and written."""
    head, dev = params.head, data.dev
    if params.metric not in (None, *head.metrics):
        known = ", ".join(head.metrics)
        raise InputError(f"metric must be one of {known} for {params.problem_type}")
    if dev and head.positive_class is not None:
        _log.info("F1 is that of the label %s", params.label_names[head.positive_class])
    tag_files: Sequence[str] = (per_class.TABLE, per_class.DETAILS) if head.tags_words else ()
    test_files = [name for both in _TEST_FILES[: len(data.tests)] for name in both]
    fits_export = dev and windows.TEXT_LENGTHS not in dev.columns
    dev_sets = dev.columns.get("dev_set") if dev else None
    return stages.experiment_fields(data, params, input_fn) | {
        "metric": params.metric or data.processor.metric or head.metrics[0],
        "eval_examples": dev and len(dev.examples),
        "accuracy_examples": None if dev_sets is None else int((dev_sets == 0).sum()),
        "train_data": data.train and data.train.identify(),
        "eval_data": dev and dev.identify(),
        "raw_examples": dev.sequences.first(3, params) if dev and fits_export else None,
        "files": data.files,
        "overlap": data.overlap,
        "classes": Classes(head.class_names, dev.text) if dev and not head.tags_words else None,
        "outputs": partial(_outputs, data, params, input_fn),
        "output_names": [reports.EVAL_RESULTS, *tag_files, *test_files],
    }


def _outputs(
    data: TaskData, params: BertSettings, input_fn: InputFn, outcome: Outcome
) -> dict[str, str]:
    def predict(split: Split) -> Rows:
        given = {"batch_size": params.predict_batch_size, "data": replace(data, dev=split)}
        return stacked(outcome.predict(partial(input_fn, False, params=params, **given)))

    texts: dict[str, str] = {}
    if data.dev and (evaluation := outcome.evaluation):
        renamed = {name.removeprefix("eval_"): value for name, value in evaluation.items()}
        texts |= reports.eval_results(
            {f"eval_{name}": value for name, value in renamed.items() if name != "global_step"}
            | {name: evaluation[name] for name in ("global_step", "loss")}
            | {"rows_read": len(data.dev.examples), "rows_truncated": data.dev.truncated},
            outcome.data,
        )
        if params.head.tags_words:
            rows = outcome.predictions or predict(data.dev)
            texts |= tagging.Comparison(rows, params.label_names).to_files(
                data.dev.examples, outcome.data
            )
    for test, (shares_file, labels_file) in zip(data.tests, _TEST_FILES, strict=False):
        shares, answers = params.head.answers(predict(test))
        lines = [(each.guid, *answer) for each, answer in zip(test.examples, answers, strict=True)]
        texts |= {shares_file: tables.to_tsv(shares)} if len(shares) else {}
        texts[labels_file] = tables.to_tsv([("id", "label", "probability"), *lines])
        _log.info("%s: %d rows scored", labels_file, len(lines))
    return texts
