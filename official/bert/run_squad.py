"""Fine-tunes BERT to find a question's answer in a passage: SQuAD 1.1 and 2.0.

    python -m official.bert.run_squad --init_checkpoint google-bert/bert-base-uncased \\
        --train_file train-v1.1.json --predict_file dev-v1.1.json --do_train --do_predict \\
        --train_batch_size 12 --learning_rate 3e-5 --num_train_epochs 2 --output_dir runs/squad

If predict_file has answers, the run reports exact match and F1.
"""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf
from tokenizers import Tokenizer

from official.bert import (
    export,
    pretrained,
    reports,
    squad_answers,
    squad_windows,
    synthetic,
    text_signature,
    variants,
)
from official.bert.optimization import optimizers
from official.bert.pretrained import Basis
from official.bert.raw_text import SquadReader
from official.bert.settings import SMALL, implied
from official.bert.squad_answers import Verdict
from official.bert.squad_settings import SquadSettings
from official.bert.squad_windows import Windows
from official.bert.weight_names import NETWORK
from official.models.bert import BertConfig, BertSpanLabeler, Features
from official.models.transformer import MASKED
from official.utils import (
    DataIdentity,
    EstimatorSpec,
    Experiment,
    InputError,
    ModeKeys,
    Networks,
    Outcome,
    Recipe,
    Serving,
    files,
    model,
)
from official.utils.data import squad
from official.utils.training.model_fn import ModelFn

_log = logging.getLogger("official.bert.run_squad")


def networks(params: SquadSettings) -> Networks:
    return {NETWORK: BertSpanLabeler(pretrained.config_of(params))}


def serving(
    params: SquadSettings, basis: Basis | None = None, texts: Sequence[str] = ()
) -> Serving:
    """`texts` are those on which a signature for strings is compared with the tokenizer."""
    basis = basis or Basis.of(params)
    strings = partial(text_signature.signatures, basis.tokenizer, params, True, texts)
    return export.serving(
        basis, "BertForQuestionAnswering", max_length=params.max_seq_length, other_inputs=strings
    )


@model(
    networks,
    optimizers,
    settings=SquadSettings,
    serving_fn=serving,
    warm_start_fn=pretrained.warm_start,
)
def squad_model_fn(
    features: Features, labels: None, mode: ModeKeys, params: SquadSettings, networks: Networks
) -> EstimatorSpec:
    """Scores each token as an answer's start and end.

    The labels are the features `start_positions` and `end_positions`.
    """
    tokens = {name: features[name] for name in export.TOKEN_INPUTS}
    starts, ends = networks[NETWORK](tokens, training=mode == ModeKeys.TRAIN)
    padding = [[0, 0], [0, tf.maximum(0, params.max_seq_length - tf.shape(starts)[1])]]
    predictions = {  # of one length, whatever the batch's bucket
        "start_logits": tf.pad(starts, padding, constant_values=MASKED),
        "end_logits": tf.pad(ends, padding, constant_values=MASKED),
    }
    passed_on = ["unique_ids"] if mode == ModeKeys.PREDICT else ["window"]
    predictions |= {name: features[name] for name in passed_on if name in features}
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions)
    start_loss = tf.nn.sparse_softmax_cross_entropy_with_logits(features["start_positions"], starts)
    end_loss = tf.nn.sparse_softmax_cross_entropy_with_logits(features["end_positions"], ends)
    return EstimatorSpec(mode, predictions, {NETWORK: (start_loss + end_loss) / 2})


def model_fn_builder(
    bert_config: BertConfig,
    init_checkpoint: files.PathLike | None,
    learning_rate: float,
    num_train_steps: int | None,
    num_warmup_steps: int | None,
    use_tpu: bool = False,
    use_one_hot_embeddings: bool = False,
) -> ModelFn:
    """Returns a model_fn, from google-research/bert's arguments. The last two change nothing."""
    return squad_model_fn.with_defaults(
        **pretrained.builder_defaults(
            bert_config, init_checkpoint, learning_rate, num_train_steps, num_warmup_steps
        )
    )


def convert_examples_to_features(*arguments: Any, **options: Any) -> NoReturn:
    """Refuses, since our windows have character offsets in place of the original's token maps."""
    raise InputError(
        "convert_examples_to_features is replaced: use official.bert.squad_windows.cut("
        "official.utils.data.squad.read(path), tokenizer, params), whose result has an input_fn"
    )


def _logits_by_window(rows: Mapping[str, np.ndarray]) -> squad_answers.Logits:
    both = zip(rows["start_logits"], rows["end_logits"], strict=True)
    return dict(zip(rows["window"], both, strict=True))


def scores(
    dev: Windows, rows: dict[str, np.ndarray], labels: Any, params: SquadSettings
) -> dict[str, float]:
    verdicts = squad_answers.verdicts(dev, _logits_by_window(rows), params)
    answered = [each for each in dev.questions if each.id in verdicts]
    if not answered:
        raise InputError("max_eval_steps ends before the last window of the first question")
    texts = {name: verdict.text for name, verdict in verdicts.items()}
    return squad.score_questions(answered, texts) | {"eval_examples": len(answered)}


def prediction_files(params: SquadSettings) -> dict[str, Callable[[Verdict], Any]]:
    """What each file says of a question."""
    contents: dict[str, Callable[[Verdict], Any]] = {
        "predictions.json": lambda verdict: verdict.text,
        "nbest_predictions.json": Verdict.n_best,
    }
    if params.version_2_with_negative:
        contents["null_odds.json"] = lambda verdict: verdict.null_odds
    return contents if params.do_predict else {}


def outputs(dev: Windows | None, params: SquadSettings, outcome: Outcome) -> dict[str, str]:
    texts = reports.eval_results(outcome.evaluation, outcome.data) if outcome.evaluation else {}
    if dev and prediction_files(params):
        logits = _logits_by_window(outcome.predictions) if outcome.predictions else {}
        if len(logits) < len(dev.sequences):  # no evaluation has just gone over every window
            rows = outcome.predict(dev.input_fn(False, params.predict_batch_size, params))
            logits = {n: (row["start_logits"], row["end_logits"]) for n, row in enumerate(rows)}
        verdicts = squad_answers.verdicts(dev, logits, params).items()
        for name, content in prediction_files(params).items():
            texts[name] = files.to_json({q: content(each) for q, each in verdicts}, indent=2) + "\n"
    return texts


def load(setting: str, tokenizer: Tokenizer, params: SquadSettings) -> Windows:
    """The windows of `train_file` or of `predict_file`."""
    is_train, path = setting == "train_file", getattr(params, setting)
    questions: Sequence[squad.Question]
    if params.use_synthetic_data:
        path, questions = (
            "synthetic text",
            synthetic.questions(tokenizer, 256 if is_train else 10, params.max_seq_length),
        )
    elif path or params.data_dir:
        name = f"{'train' if is_train else 'dev'}-v{2.0 if params.version_2_with_negative else 1.1}"
        path = path or files.join(params.data_dir, f"{name}.json")
        questions = squad.read_packed(path, verbose=params.verbose_logging)
    else:
        raise InputError(f"give {setting}")
    if is_train or params.do_eval or any(each.is_labelled for each in questions):
        squad.require_labels(questions, path)
    impossible = next((each for each in questions if each.is_impossible), None)
    if impossible and not params.version_2_with_negative:
        raise InputError(
            f"{path}, question {impossible.id}: has no answer; give version_2_with_negative"
        )
    windows = squad_windows.cut(questions, tokenizer, params)
    _log.info(
        "%s: %d questions read, %d truncated to %d tokens, in %d windows",
        *(path, len(questions), windows.truncated.sum(), params.max_query_length),
        len(windows.sequences),
    )
    if lost := windows.unreachable():
        _log.warning(
            "%s: %d answers, such as that of %s, are whole in no window; a shorter doc_stride or "
            "a longer max_seq_length would help",
            *(path, len(lost), lost[0].id),
        )
    windows.sequences.warn_of_unknowns(tokenizer, path)
    return windows


def plan(settings: SquadSettings) -> Experiment:
    basis = Basis.of(settings, resuming=True)
    params, tokenizer = settings, basis.require_tokenizer()
    has_dev = params.do_eval or params.do_predict or params.predict_file
    train = None if params.eval_only else load("train_file", tokenizer, params)
    dev = load("predict_file", tokenizer, params) if has_dev else None
    scored = dev if dev and dev.questions[0].is_labelled else None
    if train:  # the original counts an epoch in questions, and so ends before its last windows
        params = params.replace(num_train_examples=len(train.sequences))

    def identify(windows: Windows | None, path: str | None) -> DataIdentity | None:
        origin = params.data_origin(path or params.data_dir)
        return DataIdentity.of_questions(origin, windows.questions if windows else ())

    some = dev.questions[: text_signature.TEXTS_COMPARED] if dev else ()
    texts = {text for each in some for text in (each.text, each.passage)}
    return Experiment(
        model_fn=squad_model_fn.with_data(
            serving_fn=partial(serving, basis=basis, texts=sorted(texts)),
            score_fn=partial(scores, scored) if scored else None,
        ),
        params=params,
        train_input_fn=train.input_fn(True, params.batch_size, params) if train else None,
        eval_input_fn=scored.input_fn(False, params.eval_batch_size, params) if scored else None,
        dataset_name="SQuAD",
        metric="f1",
        eval_examples=len(scored.questions) if scored else None,
        train_data=identify(train, params.train_file),
        eval_data=identify(scored, params.predict_file),
        raw_examples=scored.sequences.first(3, params) if scored else None,
        files=basis.to_files(),
        outputs=partial(outputs, dev, params),
        output_names=[reports.EVAL_RESULTS, *prediction_files(params)],
    )


recipe = Recipe(
    SquadSettings,
    plan,
    small=SMALL | {"max_query_length": 8, "doc_stride": 8},
    implied=implied,
    model_fn=squad_model_fn,
    text_reader=SquadReader,
    choices={"--init_checkpoint": variants.TESTED},
)

if __name__ == "__main__":
    recipe.main()
